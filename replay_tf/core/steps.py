"""The rows of every stream, in blocks that are made as they are needed and dropped when passed."""

from collections.abc import Iterator

import numpy as np

from replay_tf.core import memory
from replay_tf.core.kernels.rows import NEXT, OLDEST, OPEN_START, ROOM_END, Rows
from replay_tf.core.kernels.stacks import locate_array
from replay_tf.core.layout import Layout
from replay_tf.core.staging import PRIORITY_BYTES

LARGEST_BLOCK = 1 << 17
_BLOCKS_WANTED = 32
_BLOCK_OVERHEAD = 200  # The array object and its dict entry.
_FIRST_PRIORITY = 1.0


class StepTable:
    """Not thread-safe. Rows are never overwritten, so a snapshot just holds their blocks."""

    def __init__(
        self, layout: Layout, streams: int, capacity: int, prioritized: bool, largest_block: int
    ) -> None:
        row_bytes = layout.row_bytes + PRIORITY_BYTES * prioritized
        block_rows = max(min(largest_block // row_bytes, max(capacity // _BLOCKS_WANTED, 16)), 1)
        step_type, next_step_type, discount = (
            layout.offsets[field] if layout.scalar(field) else 0
            for field in ("step_type", "next_step_type", "discount")
        )
        self.rows = Rows(
            cursors=np.zeros((streams, 4), np.int64),
            blocks=np.zeros((streams, 2), np.int64),
            top_priority=np.array([_FIRST_PRIORITY]),
            block_shift=block_rows.bit_length() - 1,
            capacity=capacity,
            row_bytes=row_bytes,
            slots=layout.slots,
            step_type=step_type,
            next_step_type=next_step_type,
            discount=discount,
            discount_bytes=layout.under("discount")[0].spec.nbytes if discount else 0,
            priority=layout.row_bytes * prioritized,
        )
        self._blocks: list[dict[int, np.ndarray]] = [{} for _ in range(streams)]
        self._block_count = 0

    def __len__(self) -> int:
        return int(self.lengths().sum())

    def lengths(self) -> np.ndarray:
        return self.rows.cursors[:, NEXT] - self.rows.cursors[:, OLDEST]

    def bytes_used(self) -> int:
        block_bytes = (self.rows.row_bytes << self.rows.block_shift) + _BLOCK_OVERHEAD
        return self._block_count * block_bytes + self.rows.cursors.nbytes + self.rows.blocks.nbytes

    def cut(self, streams: slice) -> None:
        self.rows.cursors[streams, OPEN_START] = self.rows.cursors[streams, NEXT]

    def reserve(self, stream: int, count: int) -> None:
        """Makes room for `count` more rows."""
        shift, cursor = self.rows.block_shift, self.rows.cursors[stream]
        self._drop_passed(stream)
        while cursor[ROOM_END] < cursor[NEXT] + count:
            number = int(max(cursor[ROOM_END], cursor[NEXT])) >> shift
            if number - (cursor[OLDEST] >> shift) >= self.rows.blocks.shape[1]:
                self._widen()
            block = memory.lazy_zeros(self.rows.row_bytes << shift)
            self._block_count += number not in self._blocks[stream]
            self._blocks[stream][number] = block
            self.rows.blocks[stream, number % self.rows.blocks.shape[1]] = locate_array(block)
            cursor[ROOM_END] = number + 1 << shift

    def tidy(self) -> None:
        for stream in range(len(self._blocks)):
            self._drop_passed(stream)
        self._block_count = sum(map(len, self._blocks))

    def stretches(self, stream: int) -> Iterator[np.ndarray]:
        """The stream's rows, oldest first, as [row, byte] views of its blocks."""
        position, end = self.rows.cursors[stream, [OLDEST, NEXT]].tolist()
        while position < end:
            number, start = divmod(position, 1 << self.rows.block_shift)
            rows = self._blocks[stream][number].reshape(-1, self.rows.row_bytes)
            stretch = rows[start : start + end - position]
            yield stretch
            position += len(stretch)

    def lay_out(self, stream: int, oldest: int, end: int, open_start: int) -> None:
        """Gives an unused stream blank rows at these positions, for a snapshot to fill."""
        self.rows.cursors[stream] = oldest, oldest, open_start, oldest
        self.reserve(stream, end - oldest)
        self.rows.cursors[stream, NEXT] = end

    def _drop_passed(self, stream: int) -> None:
        blocks = self._blocks[stream]
        first_kept = int(self.rows.cursors[stream, OLDEST]) >> self.rows.block_shift
        while blocks and (number := next(iter(blocks))) < first_kept:
            del blocks[number]
            self._block_count -= 1

    def _widen(self) -> None:
        # Doubling by repetition keeps every block at its number modulo the width.
        self.rows = self.rows._replace(blocks=np.tile(self.rows.blocks, 2))
