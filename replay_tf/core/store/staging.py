"""Checks a step and copies it into the form that is committed: rows, frames and digests."""

from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from replay_tf.core.compression.codec import StagedFrame
from replay_tf.core.compression.payloads import Payloads
from replay_tf.core.kernels import stacks
from replay_tf.core.kernels.rows import CARRIED, IDS_OFFSET, TOP_PRIORITY
from replay_tf.core.kernels.vectors import SLACK
from replay_tf.core.spec.arrays import conformed
from replay_tf.core.spec.layout import PRIORITY_BYTES, Layout, Leaf
from replay_tf.core.support import memory


class EncodedSteps(NamedTuple):
    """Steps of one stream that were staged, hashed and compressed elsewhere."""

    rows: np.ndarray  # uint8 [time, byte], whose slots hold numbers into the other two.
    digests: np.ndarray
    frames: Payloads


class Stage:
    """Reusable space for one step of each of `count` streams. Not thread-safe."""

    def __init__(self, layout: Layout, count: int) -> None:
        self._layout, self._count = layout, count
        self.rows = np.zeros((count, 1, layout.row_bytes + PRIORITY_BYTES), np.uint8)
        self.priorities = priorities_in(self.rows)[:, 0]
        self.priorities[:] = TOP_PRIORITY
        columns = self.rows.view(layout.row_dtype(with_priority=True))[:, 0, 0]
        self._splits: list[tuple] = []
        self._inlets: list[tuple] = []
        by_stream: list[list[StagedFrame]] = [[] for _ in range(count)]
        for leaf in layout.leaves:
            inlet = columns[leaf.field] if leaf.is_column else self._inlet(leaf, by_stream)
            plain = leaf.spec.shape if count == 1 else None
            scalar_type = leaf.spec.dtype.type if plain == () else None
            self._inlets.append((inlet, leaf.spec.dtype, inlet.shape, plain, scalar_type, leaf))
        self.frames = [frame for frames in by_stream for frame in frames]
        self._frame_data = [frame.data for frame in self.frames]
        ids = frame_ids_in(self.rows, layout)[:, 0]
        ids[:] = CARRIED
        ids[:, layout.added_slots] = np.arange(len(self.frames)).reshape(count, -1)
        self._digest_bytes = bytearray(16 * len(self.frames))
        self.digests = np.frombuffer(self._digest_bytes, np.int64).reshape(-1, 2)
        self.sources = np.zeros(len(self.frames), stacks.SOURCE)

    def fill(self, values: list) -> list[bytes]:
        """Takes the leaves of a step, in order. Returns the digests that `digests` also holds."""
        for value, (inlet, dtype, batched, plain, scalar_type, leaf) in zip(values, self._inlets):
            kind = type(value)
            if kind is not scalar_type and not (
                kind is np.ndarray
                and value.dtype is dtype
                and (value.shape == plain or value.shape == batched)
            ):
                value = conformed(leaf.path, leaf.spec, value, self._count, leaf.is_image)
            inlet[...] = value
        for split, woven, planes, size in self._splits:
            split(woven, planes, size)
        self._digest_bytes[:] = b"".join(digests := [*map(xxh3_128_digest, self._frame_data)])
        return digests

    def _inlet(self, leaf: Leaf, by_stream: list[list[StagedFrame]]) -> np.ndarray:
        """Makes room for a leaf's frames, and returns the array that its values are put in."""
        size, total = leaf.frame_bytes, self._count * leaf.spec.nbytes
        planes = memory.lazy_zeros(total + SLACK)[:total]
        payloads = memory.lazy_zeros((total // size, size + SLACK))
        for number, plane in enumerate(planes.reshape(-1, size)):
            by_stream[number // leaf.added_frames].append(StagedFrame(plane, payloads[number]))
        inlet = planes
        if leaf.added_frames > 1 and leaf.piece_bytes < size:
            inlet = memory.lazy_zeros(total)
            split = stacks.splitter(leaf.added_frames, size, leaf.piece_bytes)
            self._splits.append((split, inlet, planes, size))
        return inlet[:total].view(leaf.spec.dtype).reshape(self._count, *leaf.spec.shape)


def frame_ids_in(rows: np.ndarray, layout: Layout) -> np.ndarray:
    return rows[..., IDS_OFFSET : IDS_OFFSET + 4 * layout.slots].view(np.int32)


def priorities_in(rows: np.ndarray) -> np.ndarray:
    return rows[..., -PRIORITY_BYTES:].view(np.float64)[..., 0]
