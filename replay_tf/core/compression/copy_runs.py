"""Frames as runs copied from a book, or from earlier in themselves."""

import numpy as np

from replay_tf.core.compression.codec import Book, Codec, StagedFrame
from replay_tf.core.kernels import runs
from replay_tf.core.kernels.vectors import SLACK
from replay_tf.core.support import memory

_MOST_RECENT = 1 << 13


class CopyRuns(Codec):
    """The side that reads, which outlives its book's `RunFinder`."""

    name = "runs"
    book: Book
    decode = staticmethod(runs.decode)

    def __init__(self, book: Book) -> None:
        self.book = book

    def is_sound(self, sources: np.ndarray, size: int) -> bool:
        book = self.book
        return book.frame_bytes == size and not runs.count_invalid(sources, book.nbytes, size)


class RunFinder:
    """Encodes frames against one book, with tables of 5/8 of its size at most, and two frames."""

    def __init__(self, book: Book) -> None:
        self.codec, size = book.codec(CopyRuns), book.frame_bytes
        self._cells = memory.lazy_zeros(size // runs.CELL * book.capacity + SLACK)
        buckets = memory.power_of_two(max(size * book.capacity // 16, 64))
        self._offsets = memory.lazy_zeros(buckets, np.int32)
        self._recent = np.zeros(0, np.uint16)
        self.table_bytes = self._cells.nbytes + self._offsets.nbytes

    def search_frames_too(self) -> None:
        """From now on. It takes time, and pays where pictures are made of tiles."""
        if not len(self._recent):
            places = min(memory.power_of_two(self.codec.book.frame_bytes // 2), _MOST_RECENT)
            self._recent = np.zeros(places, np.uint16)
            self.table_bytes += self._recent.nbytes

    def study(self, references: np.ndarray) -> None:
        """Takes in the book's newest reference."""
        book = self.codec.book
        runs.study(references, book.count - 1, book.frame_bytes, self._cells, self._offsets)

    def encode(self, frame: StagedFrame, references: np.ndarray, limit: int) -> int:
        """As `Codec.encode`."""
        tables = references, self._cells, self._offsets, self._recent
        return runs.encode(frame.address, frame.size, *tables, frame.payload_address, limit)
