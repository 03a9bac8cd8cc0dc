"""How large a dictionary may be, which frames become its references, and when it is replaced.

A frame joins the dictionary when runs have cost about as much as it will, or when they fail. While
they keep failing, `auto.py` lets frames join ever more rarely, down to one in 65. While differences
fail too, or do not apply, the frames are taken for noise, and it is one in about 4,000.

A full dictionary is replaced when payloads average more than any of these:

- a quarter more than just after it filled;
- 2.5 times what they did while it filled, if that took 2,048 frames;
- 45% of the frame, or a sixth while grey frames are not searched within themselves.

So new screens that are cheaper than that go unnoticed. A dictionary is freed with the last frame
that uses it. If only a few long-lived frames hold it, they are encoded anew.
"""

import dataclasses

from replay_tf.core.codecs.codec import Dictionary, StagedFrame
from replay_tf.core.codecs.copy_runs.codec import RunFinder
from replay_tf.core.codecs.payload_refs import MAX_DICTIONARY_BYTES, MAX_REFERENCES
from replay_tf.core.jit.vectors import SLACK

LARGEST_BUDGET = 1 << 25
_USUAL_DICTIONARY_BYTES = 1 << 20
_FEWEST_REFERENCES = 16  # Large frames get a larger dictionary, within the budget.

# A reference is added once payloads have taken as many bytes as it will, and this share more for
# each reference that is already there.
_PRICE_GROWTH = 0.06
_AVERAGED_FRAMES = 32

_BASELINE_FRAMES = 2048  # After a dictionary fills, so many frames show what payloads should take.
_OVER_BASELINE = 1.25  # Payloads may take this many times that.
_OVER_FILLING = 2.5  # They may take this many times what they did while the dictionary filled.
_MOST_CAUTION = 64


def largest_dictionary_bytes(frame_bytes: int) -> int:
    return frame_bytes * dictionary_capacity(frame_bytes, LARGEST_BUDGET)


def dictionary_capacity(frame_bytes: int, budget: int) -> int:
    """Returns how many references fit in `budget` beside a `RunFinder`'s tables. It may be 0."""
    room = min((budget - 2 * frame_bytes) * 8 // 13, MAX_DICTIONARY_BYTES)
    wanted = max(_USUAL_DICTIONARY_BYTES // frame_bytes, _FEWEST_REFERENCES)
    return max(min(wanted, MAX_REFERENCES, room // frame_bytes), 0)


class DictionaryWriter:
    """Adds references to one dictionary, and keeps the `RunFinder` that searches them."""

    def __init__(self, frame_bytes: int, capacity: int) -> None:
        self.dictionary = Dictionary(frame_bytes, capacity)
        self.runs = RunFinder(self.dictionary)
        self.references = self.dictionary.array[:SLACK]  # The filled part, with its padding.
        self._bytes_since_reference = 0
        self._average_length = 0.0

    @property
    def is_full(self) -> bool:
        return self.dictionary.count == self.dictionary.capacity

    def add_reference(self, frame: StagedFrame) -> None:
        dictionary = self.dictionary
        dictionary.array.data[dictionary.nbytes : dictionary.nbytes + frame.size] = frame.data
        dictionary.count += 1
        self.references = dictionary.array[: dictionary.nbytes + SLACK]
        self.runs.index_newest(self.references)
        self._bytes_since_reference = 0

    def is_worth_adding(self, length: int) -> bool:
        """Counts a frame whose runs took `length` bytes, and returns whether to add it.

        Once the next reference is paid for, it picks a frame that compresses worse than usual.
        """
        dictionary = self.dictionary
        self._bytes_since_reference += length
        self._average_length += (length - self._average_length) / _AVERAGED_FRAMES
        price = dictionary.frame_bytes * (1 + _PRICE_GROWTH * dictionary.count)
        return self._bytes_since_reference > price and length >= self._average_length


@dataclasses.dataclass
class DriftDetector:
    """Detects that one full dictionary no longer suits the frames, from their payloads' lengths.

    It is a cumulative-sum test. It adds up what payloads take beyond a fair length, and asks for a
    new dictionary once that excess would have paid for one.
    """

    dictionary_bytes: int
    caution: int = 1  # The excess must pay for so many dictionaries.
    is_new: bool = True  # The dictionary is still filling, or its baseline is being measured.
    _filling_frames: int = 0
    _filling_bytes: int = 0
    _full_frames: int = 0
    _baseline: float = 0.0  # The mean length just after the dictionary filled.
    _excess: float = 0.0

    def record_while_filling(self, length: int) -> None:
        self._filling_frames += 1
        self._filling_bytes += length

    def record_when_full(self, length: int, worst_acceptable: float) -> bool:
        """Counts a payload, and returns whether the dictionary should be replaced."""
        self._full_frames += 1
        if self.is_new:
            self._baseline += (length - self._baseline) / self._full_frames
            self.is_new = self._full_frames < _BASELINE_FRAMES
        # The baseline is itself too high if the screens changed while the dictionary filled.
        fair = min(self._baseline * _OVER_BASELINE, worst_acceptable)
        if self._filling_frames >= _BASELINE_FRAMES:
            fair = min(fair, self._filling_bytes / self._filling_frames * _OVER_FILLING)
        self._excess = max(self._excess + length - fair, 0.0)
        return self._excess > self.dictionary_bytes * self.caution

    def for_next_dictionary(self, longest_useful: int) -> "DriftDetector":
        """Returns a new detector, which waits twice as long if this dictionary was never useful."""
        was_useful = self._baseline <= longest_useful
        caution = 1 if was_useful else min(2 * self.caution, _MOST_CAUTION)
        return DriftDetector(self.dictionary_bytes, caution)
