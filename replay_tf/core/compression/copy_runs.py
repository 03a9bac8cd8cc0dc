"""Frames as runs copied from a book, and the choice of which frames become its references."""

import numpy as np

from replay_tf.core.compression.codec import Book, Codec, StagedFrame
from replay_tf.core.kernels import runs
from replay_tf.core.kernels.stacks import MAX_BOOK_BYTES, MAX_REFERENCES
from replay_tf.core.kernels.vectors import SLACK
from replay_tf.core.support import memory

LARGEST_BUDGET = 1 << 25
_BOOK_BYTES = 1 << 20
_FEWEST_REFERENCES = 16  # Large frames get a larger book, within the budget.
# A reference is bought once payloads have cost as much as it will, and this much more of that
# for each reference that is already there.
_RENT_GROWTH = 0.06


class CopyRuns(Codec):
    """The side that reads, which outlives its book's `BookWriter`."""

    name = "runs"
    book: Book
    decode = staticmethod(runs.decode)

    def __init__(self, book: Book) -> None:
        self.book = book

    def is_sound(self, sources: np.ndarray, size: int) -> bool:
        book = self.book
        return book.frame_bytes == size and not runs.count_invalid(sources, book.nbytes, size)


def largest_book_bytes(frame_bytes: int) -> int:
    return frame_bytes * book_capacity(frame_bytes, LARGEST_BUDGET)


def book_capacity(frame_bytes: int, budget: int) -> int:
    """How many references fit in `budget` with their tables. With 0, use no book."""
    cell_bytes = frame_bytes // runs.CELL * MAX_REFERENCES
    room = min((budget - cell_bytes) * 2 // 3, MAX_BOOK_BYTES)
    wanted = max(_BOOK_BYTES // frame_bytes, _FEWEST_REFERENCES)
    return max(min(wanted, MAX_REFERENCES, room // frame_bytes), 0)


class BookWriter:
    """Encodes frames against one book, and adds those that look worth their own size."""

    def __init__(self, frame_bytes: int, capacity: int) -> None:
        self.book = Book(frame_bytes, capacity)
        self.codec = CopyRuns(self.book)
        self._cells = memory.lazy_zeros(frame_bytes // runs.CELL * MAX_REFERENCES)
        buckets = memory.power_of_two(max(frame_bytes * capacity // 16, 64))
        self._offsets = memory.lazy_zeros(buckets, np.int32)
        self._references = self.book.array[:SLACK]
        self.table_bytes = self._cells.nbytes + self._offsets.nbytes
        self._rent_paid = 0
        self._usual_length = 0.0

    @property
    def is_full(self) -> bool:
        return self.book.count == self.book.capacity

    def add_reference(self, frame: StagedFrame) -> None:
        book = self.book
        book.array.data[book.nbytes : book.nbytes + frame.size] = frame.data
        book.count += 1
        self._references = book.array[: book.nbytes + SLACK]
        runs.study(self._references, book.count - 1, frame.size, self._cells, self._offsets)
        self._rent_paid = 0

    def encode(self, frame: StagedFrame, limit: int) -> int:
        """As `Codec.encode`."""
        tables = self._references, self._cells, self._offsets
        return runs.encode(frame.address, frame.size, *tables, frame.payload_address, limit)

    def wants(self, length: int) -> bool:
        """Whether a frame whose payload came to `length` should become a reference."""
        book = self.book
        self._rent_paid += length
        self._usual_length += (length - self._usual_length) / 32
        rent = book.frame_bytes * (1 + _RENT_GROWTH * book.count)
        return self._rent_paid > rent and length >= self._usual_length
