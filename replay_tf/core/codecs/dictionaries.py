"""How large a dictionary may be, and which frames become its references."""

from replay_tf.core.codecs.codec import Dictionary, StagedFrame
from replay_tf.core.codecs.copy_runs import RunFinder
from replay_tf.core.codecs.stacks import MAX_DICTIONARY_BYTES, MAX_REFERENCES
from replay_tf.core.jit.vectors import SLACK

LARGEST_BUDGET = 1 << 25
_DICTIONARY_BYTES = 1 << 20
_FEWEST_REFERENCES = 16  # Large frames get a larger dictionary, within the budget.
# A reference is bought once payloads have cost as much as it will, and this much more of that
# for each reference that is already there.
_RENT_GROWTH = 0.06


def largest_dictionary_bytes(frame_bytes: int) -> int:
    return frame_bytes * dictionary_capacity(frame_bytes, LARGEST_BUDGET)


def dictionary_capacity(frame_bytes: int, budget: int) -> int:
    """How many references fit in `budget` with the `RunFinder`'s tables. With 0, use no dictionary."""
    room = min((budget - 2 * frame_bytes) * 8 // 13, MAX_DICTIONARY_BYTES)
    wanted = max(_DICTIONARY_BYTES // frame_bytes, _FEWEST_REFERENCES)
    return max(min(wanted, MAX_REFERENCES, room // frame_bytes), 0)


class DictionaryWriter:
    """Adds to one dictionary the frames that look worth their own size."""

    def __init__(self, frame_bytes: int, capacity: int) -> None:
        self.dictionary = Dictionary(frame_bytes, capacity)
        self.runs = RunFinder(self.dictionary)
        self.references = self.dictionary.array[:SLACK]  # As encoders take them.
        self._rent_paid = 0
        self._usual_length = 0.0

    @property
    def is_full(self) -> bool:
        return self.dictionary.count == self.dictionary.capacity

    def add_reference(self, frame: StagedFrame) -> None:
        dictionary = self.dictionary
        dictionary.array.data[dictionary.nbytes : dictionary.nbytes + frame.size] = frame.data
        dictionary.count += 1
        self.references = dictionary.array[: dictionary.nbytes + SLACK]
        self.runs.study(self.references)
        self._rent_paid = 0

    def wants(self, length: int) -> bool:
        """Whether a frame whose runs came to `length` should become a reference."""
        dictionary = self.dictionary
        self._rent_paid += length
        self._usual_length += (length - self._usual_length) / 32
        rent = dictionary.frame_bytes * (1 + _RENT_GROWTH * dictionary.count)
        return self._rent_paid > rent and length >= self._usual_length
