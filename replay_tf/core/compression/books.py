"""How large a book may be, and which frames become its references."""

from replay_tf.core.compression.codec import Book, StagedFrame
from replay_tf.core.compression.copy_runs import RunFinder
from replay_tf.core.kernels.stacks import MAX_BOOK_BYTES, MAX_REFERENCES
from replay_tf.core.kernels.vectors import SLACK

LARGEST_BUDGET = 1 << 25
_BOOK_BYTES = 1 << 20
_FEWEST_REFERENCES = 16  # Large frames get a larger book, within the budget.
# A reference is bought once payloads have cost as much as it will, and this much more of that
# for each reference that is already there.
_RENT_GROWTH = 0.06


def largest_book_bytes(frame_bytes: int) -> int:
    return frame_bytes * book_capacity(frame_bytes, LARGEST_BUDGET)


def book_capacity(frame_bytes: int, budget: int) -> int:
    """How many references fit in `budget` with the `RunFinder`'s tables. With 0, use no book."""
    room = min((budget - 2 * frame_bytes) * 8 // 13, MAX_BOOK_BYTES)
    wanted = max(_BOOK_BYTES // frame_bytes, _FEWEST_REFERENCES)
    return max(min(wanted, MAX_REFERENCES, room // frame_bytes), 0)


class BookWriter:
    """Adds to one book the frames that look worth their own size."""

    def __init__(self, frame_bytes: int, capacity: int) -> None:
        self.book = Book(frame_bytes, capacity)
        self.runs = RunFinder(self.book)
        self.references = self.book.array[:SLACK]  # As encoders take them.
        self._rent_paid = 0
        self._usual_length = 0.0

    @property
    def is_full(self) -> bool:
        return self.book.count == self.book.capacity

    def add_reference(self, frame: StagedFrame) -> None:
        book = self.book
        book.array.data[book.nbytes : book.nbytes + frame.size] = frame.data
        book.count += 1
        self.references = book.array[: book.nbytes + SLACK]
        self.runs.study(self.references)
        self._rent_paid = 0

    def wants(self, length: int) -> bool:
        """Whether a frame whose runs came to `length` should become a reference."""
        book = self.book
        self._rent_paid += length
        self._usual_length += (length - self._usual_length) / 32
        rent = book.frame_bytes * (1 + _RENT_GROWTH * book.count)
        return self._rent_paid > rent and length >= self._usual_length
