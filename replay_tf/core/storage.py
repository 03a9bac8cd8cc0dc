"""Steps and their frames together, within a capacity and a memory budget."""

import dataclasses
import math
from typing import Any

import numpy as np

from replay_tf.core import limits
from replay_tf.core.books import LARGEST_BUDGET
from replay_tf.core.codecs import CodecSet
from replay_tf.core.encoders import FrameEncoder
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.frames import LARGEST_PAGE, FrameStore
from replay_tf.core.kernels import rows as kernels
from replay_tf.core.kernels.index import IDS_ISSUED
from replay_tf.core.kernels.rows import NEXT, ROOM_END
from replay_tf.core.layout import Layout
from replay_tf.core.steps import LARGEST_BLOCK, StepTable

_SMALLEST_BUDGET = 1 << 16
_ALL_OPEN_BLOCKS = 1 << 23
_BUDGET_SHARES = 64  # A page, and a block for every stream, each take at most one share.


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
        sizes = max(len(set(shape.layout.slot_sizes())), 1)
        encoder = FrameEncoder(codecs, shape.share(LARGEST_BUDGET, 12 / sizes))
        self.frames = FrameStore(encoder, shape.share(LARGEST_PAGE))
        block_bytes = min(LARGEST_BLOCK, shape.share(_ALL_OPEN_BLOCKS) // shape.streams)
        self.steps = StepTable(
            shape.layout, shape.streams, shape.stream_capacity, prioritized, block_bytes
        )
        # A step can add at most its bytes as payloads, as references, and their index entries.
        self._worst_step_bytes = 2 * shape.layout.step_bytes + 64 * shape.layout.slots
        self._headroom = math.inf if shape.max_bytes is None else 0.0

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
        self._headroom -= self._worst_step_bytes * len(staged) * staged.shape[1]
        if kernels.commit(self.steps.rows, self.frames.holdings.index, *arguments):
            return keys, self._headroom < 0
        self.frames.reserve(payloads)
        cursors = self.steps.rows.cursors[stream : stream + len(staged)]
        for full in np.flatnonzero(cursors[:, NEXT] + staged.shape[1] > cursors[:, ROOM_END]):
            self.steps.reserve(stream + int(full), staged.shape[1])
        stored = kernels.commit(self.steps.rows, self.frames.holdings.index, *arguments)
        assert stored, "room was reserved"
        return keys, True

    def keep_newest(self, steps: int) -> None:
        kernels.evict(self.steps.rows, self.frames.holdings.index, steps)
        self.steps.tidy()
        self.frames.tidy(thoroughly=True)

    def tidy(self, other_bytes: int) -> None:
        """Wins back dead space, then shortens the longest streams until `max_bytes` holds."""
        self.frames.tidy()
        if self.shape.max_bytes is None:
            return
        allowed = self.shape.max_bytes - other_bytes
        while (used := self.bytes_used()) > allowed and (longest := self.steps.lengths().max()) > 1:
            self.keep_newest(max(int(longest * max(allowed / used - 2 / _BUDGET_SHARES, 0.5)), 1))
        self._headroom = allowed - used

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
