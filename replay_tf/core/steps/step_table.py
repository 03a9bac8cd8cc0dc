"""The rows of every stream, and the pages that hold them."""

import copy
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from replay_tf.core import memory
from replay_tf.core.frames import pages
from replay_tf.core.frames.index_kernels import PAGE, filled_bytes
from replay_tf.core.jit.structs import locate_array
from replay_tf.core.snapshots.saving import Body, Manifest, Part, damaged
from replay_tf.core.spec.layout import PRIORITY_BYTES, Layout
from replay_tf.core.steps import blocks, priority_sum
from replay_tf.core.steps.blocks import CURSOR, Rows
from replay_tf.core.steps.rows import write_priorities

_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 8, 1 << 17
_ALL_OPEN_BLOCKS = 1 << 23
_BLOCKS_WANTED = 32
_PORTION_BYTES = 1 << 20
_WIDE_ADD_BYTES = 1 << 20  # Fresh memory for this much takes longer to map than to fill.
_NO_PAGE = np.zeros(0, np.uint8)
_FIRST_PRIORITY = 1.0
_SAVED_POSITIONS = ["oldest", "next", "open_start", "evicted_start"]


class StepTable:
    """Not thread-safe. A snapshot just holds the pages, so `unshare` them to change a row."""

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
        step_type, next_step_type = (
            layout.offsets[field] if layout.scalar(field) else 0
            for field in ("step_type", "next_step_type")
        )
        discounts = layout.discounts()
        cursors = np.zeros(streams, CURSOR)
        cursors["ring"] = np.arange(streams)
        self.rows = Rows(
            cursors=cursors,
            rings=np.zeros(streams, np.int64),
            pages=np.zeros(1, PAGE),
            top_priority=np.array([_FIRST_PRIORITY]),
            priority_sum=priority_sum.new_sum(),
            open_page=0,
            block_shift=max(block_rows, 1).bit_length() - 1,
            capacity=capacity,
            row_bytes=row_bytes,
            slots=layout.slots,
            step_type=step_type,
            next_step_type=next_step_type,
            discount=layout.offsets[discounts[0].path] if discounts else 0,
            discount_bytes=sum(leaf.spec.nbytes for leaf in discounts),
            discount_size=discounts[0].spec.dtype.itemsize if discounts else 0,
            priority=layout.row_bytes * prioritized,
        )
        self._block_bytes = row_bytes << self.rows.block_shift
        self._largest_page, self._saved_row_bytes = largest_page, layout.row_bytes
        self._pages: dict[int, np.ndarray] = {}  # By address.
        self._reusable: set[int] = set()  # The pages of wide adds that no snapshot holds.
        self._spare = _NO_PAGE
        self._readers: list[weakref.ref[StepTable]] = []  # Those that `frozen` gave.

    def __len__(self) -> int:
        return int(self.lengths().sum())

    @property
    def top_priority(self) -> float:
        """What a step gets that is added without one."""
        return self.rows.top_priority.item()

    def raise_top_priority(self, least: float) -> None:
        self.rows.top_priority[0] = max(self.top_priority, least)

    def lengths(self) -> np.ndarray:
        return self.rows.cursors["next"] - self.rows.cursors["oldest"]

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """For each stream, the position of its oldest step, and that of its next."""
        return self.rows.cursors["oldest"].copy(), self.rows.cursors["next"].copy()

    def bytes_used(self) -> int:
        """Counts the open page as far as it is cut into blocks."""
        rows = self.rows
        return filled_bytes(rows.pages) + len(self._spare) + rows.cursors.nbytes + rows.rings.nbytes

    def priorities(self) -> np.ndarray:
        """Stream by stream, oldest first. Empty unless the buffer is prioritized."""
        packed = np.empty((len(self) if self.rows.priority else 0, PRIORITY_BYTES), np.uint8)
        blocks.transfer(self.rows, np.zeros(2, np.int64), packed, self.rows.priority, False)
        return packed.view(np.float64)[:, 0]

    def cut(self, streams: np.ndarray) -> None:
        self.rows.cursors["open_start"][streams] = self.rows.cursors["next"][streams]

    def reserve(self, streams: np.ndarray, count: int) -> None:
        """Makes room for `count` more rows in each of these streams."""
        # `take` copies whole records, where an index copies them field by field.
        shift, cursors = self.rows.block_shift, self.rows.cursors.take(streams)
        ends = (cursors["next"] + count - 1 >> shift) + 1
        if (ends - (cursors["oldest"] >> shift) > cursors["ring_mask"] + 1).any():
            held = self._held_blocks()
            held[streams] = ends - (cursors["oldest"] >> shift)
            self._divide_rings(_ring_sizes(held))
        self._reserve_page(int((ends - (cursors["room_end"] >> shift)).sum()) * self._block_bytes)

    def compact(self, *, thoroughly: bool = False) -> None:
        """Wins back dead space. The blocks of slow streams are moved out of its way."""
        self._drop_unused()
        for _ in range(len(self.rows.pages) if thoroughly else pages.MOVES_AT_ONCE):
            page = pages.page_to_empty(self.rows.pages, self.rows.open_page, thoroughly)
            if page is None:
                break
            self._reserve_page(int(self.rows.pages["live"][page]), page)
            blocks.empty_page(self.rows, page)
            self._drop_unused()
        if thoroughly:
            self._spare, sizes = _NO_PAGE, _ring_sizes(self._held_blocks())
            if 2 * sizes.sum() <= len(self.rows.rings):
                self._divide_rings(sizes)

    def unshare(self, keys: np.ndarray | None = None) -> None:
        """Copies the pages, of these steps or of all, that a snapshot has yet to read."""
        readers = self._live_readers()
        if not readers:
            return
        is_wanted = np.full(len(self.rows.pages), keys is None)
        if keys is not None:
            blocks.mark_pages(self.rows, keys, is_wanted)
        for number in np.flatnonzero(is_wanted):
            page = self.rows.pages[number]
            old_address = int(page["address"])
            if any(old_address in reader._pages for reader in readers):
                own = memory.grown(self._pages[old_address], page["room"], page["filled"])
                self._pages[address := locate_array(own)] = own
                page["address"] = address
                del self._pages[old_address]

    def frozen(self) -> "StepTable":
        """Returns a table, only for reading, that keeps the rows that are stored now."""
        self._reusable.clear()
        cursors, rings, table = (array.copy() for array in self.rows[:3])
        frozen = copy.copy(self)
        frozen.rows = self.rows._replace(cursors=cursors, rings=rings, pages=table)
        frozen._pages, frozen._reusable, frozen._spare = dict(self._pages), set(), _NO_PAGE
        self._readers = [*map(weakref.ref, [*self._live_readers(), frozen])]
        return frozen

    def read_later(self) -> Iterator[np.ndarray]:
        """The rows that are stored now, less their priorities, in portions of [row, byte].

        They come stream by stream, oldest first, and can be read without a lock.
        """
        return _read(self.frozen(), self._saved_row_bytes)

    def get_state(self) -> tuple[Part, Part, Part]:
        """The streams' positions, the rows, and their priorities."""
        positions = np.stack([self.rows.cursors[field] for field in _SAVED_POSITIONS], axis=1)
        rows = Part(self._saved_row_bytes * len(self), self.read_later())
        return Part.of(positions), rows, Part.of(self.priorities())

    def read_positions(
        self, manifest: Manifest, body: Body, row_bytes: int
    ) -> Generator[np.ndarray, None, None]:
        """Into a new table, as is `read_rows` after it. The saved rows have `row_bytes`."""
        # Format 1, which has a span, lacks the last, so episodes count from the oldest step.
        fields = len(_SAVED_POSITIONS) - ("span" in manifest)
        yield (positions := body.array((len(self.rows.cursors), fields), np.int64, "cursors"))
        oldest, end, open_start, evicted_start = positions.T[np.arange(4) % fields]
        is_sound = (0 <= oldest) & (oldest <= end) & (end < (1 << 62) // len(positions))
        is_sound &= (0 <= open_start) & (open_start <= end) & ((oldest < end) | (open_start == end))
        is_sound &= (0 <= evicted_start) & (evicted_start <= oldest)
        if not is_sound.all():
            raise damaged("a stream's positions are out of range")
        body.claim(int((end - oldest).sum()) * row_bytes, "steps")
        self.lay_out(oldest, end, open_start)
        evicted_start = np.where(open_start < oldest, open_start, evicted_start)
        self.rows.cursors["evicted_start"] = evicted_start

    def read_rows(self, row_bytes: int, convert: Callable | None) -> Iterator[np.ndarray]:
        place = np.zeros(2, np.int64)
        for portion in _portions(len(self), row_bytes):
            yield portion
            blocks.transfer(self.rows, place, convert(portion) if convert else portion, 0, True)

    def restore_priorities(self, priorities: np.ndarray, top: float) -> None:
        self.rows.top_priority[0] = top
        write_priorities(self.rows, priorities)

    def lay_out(self, oldest: Any, end: Any, open_start: Any) -> None:
        """Gives a new table's streams blank rows at these positions."""
        shift, cursors = self.rows.block_shift, self.rows.cursors
        cursors["oldest"], cursors["next"], cursors["open_start"] = oldest, end, open_start
        cursors["latest_cut"] = end - 1  # The rows are not known yet, so any may follow a cut.
        cursors["room_end"] = oldest >> shift << shift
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

    def check_invariants(self) -> None:
        rows, held = self.rows, self._held_blocks()
        assert (held <= rows.cursors["ring_mask"] + 1).all(), "a ring is too short"
        assert held.sum() * self._block_bytes == rows.pages["live"].sum(), "wrong page totals"
        assert (rows.pages["filled"] <= rows.pages["room"]).all(), "a page overflows"
        assert set(rows.pages["address"].tolist()) <= {0, *self._pages}, "a lost page"

    def _live_readers(self) -> list["StepTable"]:
        return [reader for reference in self._readers if (reader := reference()) is not None]

    def _held_blocks(self) -> np.ndarray:
        shift, cursors = self.rows.block_shift, self.rows.cursors
        return (cursors["room_end"] >> shift) - (cursors["oldest"] >> shift)

    def _divide_rings(self, sizes: np.ndarray) -> None:
        cursors, rings = self.rows.cursors.copy(), memory.lazy_zeros(int(sizes.sum()), np.int64)
        cursors["ring"], cursors["ring_mask"] = np.cumsum(sizes) - sizes, sizes - 1
        blocks.copy_rings(self.rows, cursors, rings)
        self.rows = self.rows._replace(cursors=cursors, rings=rings)

    def _reserve_page(self, size: int, emptied: int | None = None) -> None:
        table = self.rows.pages
        if pages.has_room(table, self.rows.open_page, size, emptied):
            return
        unit = max(size, self._block_bytes)
        room = max(pages.page_bytes(int(table["live"].sum()), self._largest_page) // unit, 1) * unit
        page, self._spare = self._spare, _NO_PAGE
        if len(page) != room:
            page = memory.lazy_zeros(room) if size < _WIDE_ADD_BYTES else memory.bytes_to_fill(room)
        self._pages[address := locate_array(page)] = page
        if size >= _WIDE_ADD_BYTES:
            self._reusable.add(address)
        number = int(np.argmin(np.append(table["room"], 0)))
        table = pages.with_row(table, number, (address, len(page), 0, 0))
        self.rows = self.rows._replace(pages=table, open_page=number)

    def _drop_unused(self) -> None:
        table = self.rows.pages
        table[~pages.pages_in_use(table, self.rows.open_page)] = 0
        for address in self._pages.keys() - table["address"].tolist():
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


def _read(table: StepTable, width: int) -> Iterator[np.ndarray]:
    place = np.zeros(2, np.int64)
    for portion in _portions(len(table), width):
        blocks.transfer(table.rows, place, portion, 0, False)
        yield portion
