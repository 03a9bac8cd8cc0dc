"""The rows of every stream, and the pages that hold them."""

from collections.abc import Iterator

import numpy as np

from replay_tf.core.kernels import blocks, sums
from replay_tf.core.kernels.blocks import NEXT, OLDEST, OPEN_START, RING, RING_MASK, ROOM_END, Rows
from replay_tf.core.kernels.index import BASE, FILLED, LIVE, ROOM, filled_bytes
from replay_tf.core.kernels.rows import read_priorities
from replay_tf.core.kernels.stacks import locate_array
from replay_tf.core.spec.layout import Layout
from replay_tf.core.store import pages
from replay_tf.core.store.staging import PRIORITY_BYTES
from replay_tf.core.support import memory

_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 8, 1 << 17
_ALL_OPEN_BLOCKS = 1 << 23
_BLOCKS_WANTED = 32
_PORTION_BYTES = 1 << 20
_WIDE_ADD_BYTES = 1 << 20  # Fresh memory for this much takes longer to map than to fill.
_NO_PAGE = np.zeros(0, np.uint8)
_FIRST_PRIORITY = 1.0


class StepTable:
    """Not thread-safe. Stored rows are never overwritten, so a snapshot just holds their pages."""

    def __init__(
        self, layout: Layout, streams: int, capacity: int, prioritized: bool, largest_page: int
    ) -> None:
        row_bytes = layout.row_bytes + PRIORITY_BYTES * prioritized
        block_bytes = max(min(largest_page, _ALL_OPEN_BLOCKS) // streams, _SMALLEST_BLOCK)
        block_rows = min(
            min(block_bytes, _LARGEST_BLOCK) // row_bytes,
            max(capacity // _BLOCKS_WANTED, 16),
            capacity,
        )
        step_type, next_step_type, discount = (
            layout.offsets[field] if layout.scalar(field) else 0
            for field in ("step_type", "next_step_type", "discount")
        )
        cursors = np.zeros((streams, blocks.CURSOR_FIELDS), np.int64)
        cursors[:, RING] = np.arange(streams)
        self.rows = Rows(
            cursors=cursors,
            rings=np.zeros(streams, np.int64),
            pages=np.zeros((1, 4), np.int64),
            top_priority=np.array([_FIRST_PRIORITY]),
            priority_sum=sums.new_sum(),
            open_page=0,
            block_shift=max(block_rows, 1).bit_length() - 1,
            capacity=capacity,
            row_bytes=row_bytes,
            slots=layout.slots,
            step_type=step_type,
            next_step_type=next_step_type,
            discount=discount,
            discount_bytes=layout.under("discount")[0].spec.nbytes if discount else 0,
            priority=layout.row_bytes * prioritized,
        )
        self._block_bytes = row_bytes << self.rows.block_shift
        self._largest_page = largest_page
        self._pages: dict[int, np.ndarray] = {}  # By address.
        self._reusable: set[int] = set()  # The pages of wide adds that no snapshot holds.
        self._spare = _NO_PAGE

    def __len__(self) -> int:
        return int(self.lengths().sum())

    def lengths(self) -> np.ndarray:
        return self.rows.cursors[:, NEXT] - self.rows.cursors[:, OLDEST]

    def bytes_used(self) -> int:
        """Counts the open page as far as it is cut into blocks."""
        rows = self.rows
        return filled_bytes(rows.pages) + len(self._spare) + rows.cursors.nbytes + rows.rings.nbytes

    def priorities(self) -> np.ndarray:
        """Stream by stream, oldest first. Empty unless the buffer is prioritized."""
        priorities = np.empty(len(self) if self.rows.priority else 0)
        if self.rows.priority:
            read_priorities(self.rows, priorities)
        return priorities

    def cut(self, streams: slice) -> None:
        self.rows.cursors[streams, OPEN_START] = self.rows.cursors[streams, NEXT]

    def reserve(self, streams: slice, count: int) -> None:
        """Makes room for `count` more rows in each of these streams."""
        shift, cursors = self.rows.block_shift, self.rows.cursors[streams]
        ends = (cursors[:, NEXT] + count - 1 >> shift) + 1
        if (ends - (cursors[:, OLDEST] >> shift) > cursors[:, RING_MASK] + 1).any():
            held = self._held_blocks()
            held[streams] = ends - (cursors[:, OLDEST] >> shift)
            self._divide_rings(_ring_sizes(held))
        self._reserve_page(int((ends - (cursors[:, ROOM_END] >> shift)).sum()) * self._block_bytes)

    def tidy(self, *, thoroughly: bool = False) -> None:
        """Wins back dead space. The blocks of slow streams are moved out of its way."""
        self._drop_unused()
        for _ in range(len(self.rows.pages) if thoroughly else pages.MOVES_AT_ONCE):
            page = pages.page_to_empty(self.rows.pages, self.rows.open_page, thoroughly)
            if page is None:
                break
            self._reserve_page(int(self.rows.pages[page, LIVE]), page)
            blocks.empty_page(self.rows, page)
            self._drop_unused()
        if thoroughly:
            self._spare, sizes = _NO_PAGE, _ring_sizes(self._held_blocks())
            if 2 * sizes.sum() <= len(self.rows.rings):
                self._divide_rings(sizes)

    def unshare(self) -> None:
        """Copies every page, so that rows can be changed under the snapshots that hold them."""
        self._reusable.clear()
        for page in self.rows.pages:
            if old_address := int(page[BASE]):
                copy = memory.grown(self._pages[old_address], page[ROOM], page[FILLED])
                self._pages[address := locate_array(copy)] = copy
                page[BASE] = address
                del self._pages[old_address]

    def read_later(self, width: int) -> Iterator[np.ndarray]:
        """The first `width` bytes of each row that is stored now, in portions of [row, byte].

        They come stream by stream, oldest first, and can be read without a lock.
        """
        self._reusable.clear()
        cursors, rings, table = (array.copy() for array in self.rows[:3])
        frozen = self.rows._replace(cursors=cursors, rings=rings, pages=table)
        return _read(frozen, len(self), width, [*self._pages.values()])

    def lay_out(self, positions: np.ndarray) -> None:
        """Gives an unused table blank rows at [stream, (oldest, next, open start)], for `fill`."""
        shift, cursors = self.rows.block_shift, self.rows.cursors
        oldest, end, _ = positions.T
        cursors[:, [OLDEST, NEXT, OPEN_START]] = positions
        cursors[:, ROOM_END] = oldest >> shift << shift
        counts = ((end - 1 >> shift) + 1 - (oldest >> shift)) * (end > oldest)
        self._divide_rings(_powers_of_two(counts))  # No more than the saved table can have had.
        streams = np.repeat(np.arange(len(counts)), counts)
        # Blocks that will leave at the same time share a page.
        ages = (np.arange(len(streams)) - (np.cumsum(counts) - counts)[streams]) / counts[streams]
        streams = streams[np.argsort(ages, kind="stable")]
        size = pages.page_bytes(len(streams) * self._block_bytes, self._largest_page)
        step = max(size // self._block_bytes, 1)
        for part in (streams[start : start + step] for start in range(0, len(streams), step)):
            self._reserve_page(len(part) * self._block_bytes)
            blocks.extend_all(self.rows, part)

    def fill(self, width: int) -> Iterator[np.ndarray]:
        """Yields arrays to be filled with what `read_later` gave."""
        place = np.zeros(2, np.int64)
        for portion in _portions(len(self), width):
            yield portion
            blocks.transfer(self.rows, place, portion, True)

    def check_invariants(self) -> None:
        rows, held = self.rows, self._held_blocks()
        assert (held <= rows.cursors[:, RING_MASK] + 1).all(), "a ring is too short"
        assert held.sum() * self._block_bytes == rows.pages[:, LIVE].sum(), "wrong page totals"
        assert (rows.pages[:, FILLED] <= rows.pages[:, ROOM]).all(), "a page overflows"
        assert set(rows.pages[:, BASE].tolist()) <= {0, *self._pages}, "a lost page"

    def _held_blocks(self) -> np.ndarray:
        shift, cursors = self.rows.block_shift, self.rows.cursors
        return (cursors[:, ROOM_END] >> shift) - (cursors[:, OLDEST] >> shift)

    def _divide_rings(self, sizes: np.ndarray) -> None:
        cursors, rings = self.rows.cursors.copy(), memory.lazy_zeros(int(sizes.sum()), np.int64)
        cursors[:, RING], cursors[:, RING_MASK] = np.cumsum(sizes) - sizes, sizes - 1
        blocks.copy_rings(self.rows, cursors, rings)
        self.rows = self.rows._replace(cursors=cursors, rings=rings)

    def _reserve_page(self, size: int, emptied: int | None = None) -> None:
        table = self.rows.pages
        if pages.has_room(table, self.rows.open_page, size, emptied):
            return
        unit = max(size, self._block_bytes)
        room = (
            max(pages.page_bytes(int(table[:, LIVE].sum()), self._largest_page) // unit, 1) * unit
        )
        page, self._spare = self._spare, _NO_PAGE
        if len(page) != room:
            page = memory.lazy_zeros(room) if size < _WIDE_ADD_BYTES else memory.bytes_to_fill(room)
        self._pages[address := locate_array(page)] = page
        if size >= _WIDE_ADD_BYTES:
            self._reusable.add(address)
        number = int(np.argmin(np.append(table[:, ROOM], 0)))
        table = pages.with_row(table, number, [address, len(page), 0, 0])
        self.rows = self.rows._replace(pages=table, open_page=number)

    def _drop_unused(self) -> None:
        table = self.rows.pages
        table[~pages.pages_in_use(table, self.rows.open_page)] = 0
        for address in self._pages.keys() - table[:, BASE].tolist():
            page = self._pages.pop(address)
            if address in self._reusable:
                self._reusable.remove(address)
                self._spare = page


def _ring_sizes(held: np.ndarray) -> np.ndarray:
    """With room to grow for all, so that one new division serves many streams."""
    return _powers_of_two(1.25 * np.maximum(held, held.mean()) + 1)


def _powers_of_two(at_least: np.ndarray) -> np.ndarray:
    return 1 << np.ceil(np.log2(np.maximum(at_least, 1))).astype(np.int64)


def _portions(count: int, width: int) -> Iterator[np.ndarray]:
    step = max(_PORTION_BYTES // width, 1)
    for start in range(0, count, step):
        yield np.empty((min(step, count - start), width), np.uint8)


def _read(rows: Rows, count: int, width: int, _pages: list) -> Iterator[np.ndarray]:
    """`_pages` is held here so that the rows outlive their eviction."""
    place = np.zeros(2, np.int64)
    for portion in _portions(count, width):
        blocks.transfer(rows, place, portion, False)
        yield portion
