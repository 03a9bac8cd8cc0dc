"""Steps and their frames together, within a capacity and a memory budget."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_tf.core.compression.codec import CodecSet
from replay_tf.core.compression.copy_runs import LARGEST_BUDGET, Book, largest_book_bytes
from replay_tf.core.compression.encoder import FrameEncoder
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.kernels import rows as kernels
from replay_tf.core.kernels import sums
from replay_tf.core.kernels.index import IDS_ISSUED
from replay_tf.core.spec.layout import Layout
from replay_tf.core.store.frame_store import FrameStore
from replay_tf.core.store.pages import LARGEST_PAGE
from replay_tf.core.store.step_table import StepTable
from replay_tf.core.support import limits

_SMALLEST_BUDGET = 1 << 16
_BUDGET_SHARES = 64  # A page, and a block for every stream, each take at most one share.
_BOOK_SHARES = 12  # For the books that are being written, and as many for a snapshot's.
_ACTORS_BOOK_SHARES = 4
_SPARE_INDEX_SHARES = 3
_MOST_IN_A_CHUNK = 1 << 16  # Frames that arrive before those that they replace are evicted.


@dataclasses.dataclass(frozen=True)
class Shape:
    """What a buffer holds, and how much of it."""

    layout: Layout
    streams: int
    stream_capacity: int
    max_bytes: int | None

    @classmethod
    def checked(cls, layout: Layout, capacity: Any, num_streams: Any, max_bytes: Any) -> "Shape":
        streams = limits.whole_number("num_streams", num_streams, 1, limits.MAX_STREAMS)
        steps = limits.whole_number("capacity", capacity, 1, limits.MAX_CAPACITY)
        if steps < streams:
            raise InvalidArgumentError(
                f"capacity must be at least one step for each of {streams:,} streams; got {steps:,}"
            )
        layout.check_add_size(streams)
        if max_bytes is not None:
            sampled = sum(leaf.sampled_spec.nbytes for leaf in layout.leaves) + 64 * layout.slots
            least = _SMALLEST_BUDGET + 4 * streams * (sampled + 256)
            max_bytes = limits.whole_number("max_bytes", max_bytes, least, 1 << 62)
        return cls(layout, streams, steps // streams, max_bytes)

    @property
    def capacity(self) -> int:
        return self.streams * self.stream_capacity

    def share(self, most: int, shares: float = 1) -> int:
        """`most` bytes, or so many shares of the budget if that is less."""
        if self.max_bytes is None:
            return most
        return min(most, int(self.max_bytes * shares / _BUDGET_SHARES))


class Storage:
    """Not thread-safe."""

    def __init__(self, shape: Shape, codecs: CodecSet, prioritized: bool) -> None:
        self.shape = shape
        sizes = set(shape.layout.slot_sizes().tolist())
        encoder = FrameEncoder(
            codecs, shape.share(LARGEST_BUDGET, _BOOK_SHARES / max(len(sizes), 1))
        )
        most_frames = (shape.capacity + shape.streams) * shape.layout.slots + _MOST_IN_A_CHUNK
        page_bytes = shape.share(LARGEST_PAGE)
        self.frames = FrameStore(encoder, page_bytes, shape.share(most_frames, 2))
        self.steps = StepTable(
            shape.layout, shape.streams, shape.stream_capacity, prioritized, page_bytes
        )
        # Each stream's actor writes books of its own, for which a small budget has no room.
        needed = shape.streams * sum(map(largest_book_bytes, sizes))
        self.takes_actors_books = shape.share(needed, _ACTORS_BOOK_SHARES) == needed

    def bytes_used(self) -> int:
        return self.frames.bytes_used() + self.steps.bytes_used()

    def commit(
        self, stream: int, staged: np.ndarray, digests: np.ndarray, payloads: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        """Stores staged[stream, time] from `stream` on, all or nothing.

        Returns each stream's last key, and whether it is time to call `tidy`.
        """
        keys = np.empty(len(staged), np.int64)
        arguments = (stream, staged, digests, payloads, keys)
        if kernels.commit(self.steps.rows, self.frames.holdings.index, *arguments):
            return keys, False
        self.frames.reserve(payloads)
        self.steps.reserve(slice(stream, stream + len(staged)), staged.shape[1])
        stored = kernels.commit(self.steps.rows, self.frames.holdings.index, *arguments)
        assert stored, "room was reserved"
        return keys, True

    def tidy(self, *, thoroughly: bool = False) -> None:
        """Wins back dead space and, `thoroughly`, the index's spare room."""
        self.steps.tidy(thoroughly=thoroughly)
        self.frames.tidy(thoroughly=thoroughly)
        if thoroughly and (
            self.frames.spare_index_bytes()
            > self.bytes_used() * _SPARE_INDEX_SHARES / _BUDGET_SHARES
        ):
            self.steps.unshare()
            index = self.frames.holdings.index
            numbers = np.empty(index.totals[IDS_ISSUED], np.int32)
            kernels.renumber_frames(self.steps.rows, index, numbers)
            self.frames.shrink_index()

    def keep_newest(self, steps: int) -> None:
        """Of each stream."""
        kernels.evict(self.steps.rows, self.frames.holdings.index, steps)
        self.tidy(thoroughly=True)

    def shed(self, used: int, budget: int, inherited: Sequence[Book]) -> bool:
        """Takes one step from `used` bytes towards the budget. Returns whether there was one.

        `inherited` are the books of a snapshot, which may have been made for a larger budget.
        """
        users = {book: count for book, count, _ in self.frames.closed_books() if book in inherited}
        excess = sum(book.nbytes for book in users) - budget * _BOOK_SHARES / _BUDGET_SHARES
        longest = int(self.steps.lengths().max())
        # Books go once the steps are few enough, since every frame of theirs is encoded anew.
        if excess > 0 and (used - excess <= 2 * budget or longest <= 1):
            self.frames.retire(min(users, key=lambda book: users[book] / book.nbytes))
            self.tidy(thoroughly=True)
        elif longest > 1:
            share = budget / used - 2 / _BUDGET_SHARES
            self.keep_newest(max(int(longest * max(share, 0.5)), 1))
        return excess > 0 or longest > 1

    def count_references(self, frame_ids: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Each frame id's reference count and size by the rows, unless they are unsound."""
        references, sizes = np.zeros((2, frame_ids), np.int64)
        slot_sizes = self.shape.layout.slot_sizes()
        is_sound = kernels.count_references(self.steps.rows, slot_sizes, references, sizes)
        return (references, sizes) if is_sound else None

    def check_invariants(self) -> None:
        lengths = self.steps.lengths()
        assert ((0 <= lengths) & (lengths <= self.shape.stream_capacity)).all(), "a wrong length"
        counted = self.count_references(self.frames.holdings.index.totals[IDS_ISSUED])
        assert counted is not None, "an unsound row"
        self.frames.check_invariants(counted[0])
        self.steps.check_invariants()
        total = sums.value_of(self.steps.rows.priority_sum)
        assert np.isclose(total, self.steps.priorities().sum(), 1e-9, 0), "a wrong priority sum"
