"""Keeps the rows of every stream, and the pages that hold them. `blocks.py` has their places."""

import copy
import weakref
from collections.abc import Callable, Generator, Iterator

import numpy as np

from replay_tf.core import memory
from replay_tf.core.frames import pages
from replay_tf.core.frames.index_kernels import filled_bytes
from replay_tf.core.jit.structs import locate_array
from replay_tf.core.snapshots.saving import Body, Manifest, Part, damaged
from replay_tf.core.spec.layout import PRIORITY_BYTES, Layout
from replay_tf.core.steps import blocks
from replay_tf.core.steps.rows import write_priorities

_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 8, 1 << 17
_ALL_OPEN_BLOCKS = 1 << 23  # The bytes that the streams' unfilled blocks may take together.
_BLOCKS_WANTED = 32  # A full stream should have so many, since its first and last are partly idle.
_PORTION_BYTES = 1 << 20  # Rows are saved and restored so many bytes at a time.
_WIDE_ADD_BYTES = 1 << 20  # Fresh memory for this much takes longer to map than to fill.
_NO_PAGE = np.zeros(0, np.uint8)
_SAVED_POSITIONS = ["oldest", "next", "open_start", "evicted_start"]


class StepTable:
    """The rows of all streams, and the memory that they lie in. It is not thread-safe.

    Kernels append and evict through `rows`, and this class makes room for them. A snapshot shares
    the pages without copying them, so call `unshare` before changing a stored row.
    """

    def __init__(
        self, layout: Layout, streams: int, capacity: int, prioritized: bool, largest_page: int
    ) -> None:
        row_bytes = layout.row_bytes + (PRIORITY_BYTES if prioritized else 0)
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
        self.rows = blocks.empty_rows(streams)._replace(
            block_shift=max(block_rows, 1).bit_length() - 1,
            capacity=capacity,
            row_bytes=row_bytes,
            slots=layout.slots,
            step_type_offset=step_type,
            next_step_type_offset=next_step_type,
            discount_offset=layout.offsets[discounts[0].path] if discounts else 0,
            priority_offset=layout.row_bytes if prioritized else 0,
            discount_bytes=sum(leaf.spec.nbytes for leaf in discounts),
            discount_size=discounts[0].spec.dtype.itemsize if discounts else 0,
        )
        self._block_bytes = row_bytes << self.rows.block_shift
        self._saved_row_bytes = layout.row_bytes
        self._largest_page = largest_page
        self._pages: dict[int, np.ndarray] = {}  # The memory of each page, by its address.
        self._reusable: set[int] = set()  # The pages of wide adds that no snapshot holds.
        self._free_page = _NO_PAGE  # The latest of those to be emptied, kept for the next wide add.
        self._readers: list[weakref.ref[StepTable]] = []  # The tables that `frozen` has returned.

    def __len__(self) -> int:
        return int(self.lengths().sum())

    @property
    def top_priority(self) -> float:
        """Returns the largest priority so far, which a step gets if it is added without one."""
        return self.rows.top_priority.item()

    def raise_top_priority(self, least: float) -> None:
        self.rows.top_priority[0] = max(self.top_priority, least)

    def lengths(self) -> np.ndarray:
        return self.rows.cursors["next"] - self.rows.cursors["oldest"]

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the position of each stream's oldest step, and that of its next."""
        return self.rows.cursors["oldest"].copy(), self.rows.cursors["next"].copy()

    def bytes_used(self) -> int:
        """Returns the memory in use, with the open page as far as it is cut into blocks."""
        rows = self.rows
        page_bytes = filled_bytes(rows.pages) + len(self._free_page)
        return page_bytes + rows.cursors.nbytes + rows.rings.nbytes

    def priorities(self) -> np.ndarray:
        """Returns the priorities, if the rows have any, stream by stream and oldest first."""
        packed = np.empty((len(self) if self.rows.priority_offset else 0, PRIORITY_BYTES), np.uint8)
        progress = np.zeros(2, np.int64)
        blocks.transfer(
            self.rows, progress, packed, start=self.rows.priority_offset, into_rows=False
        )
        return packed.view(np.float64)[:, 0]

    def cut(self, streams: np.ndarray) -> None:
        self.rows.cursors["open_start"][streams] = self.rows.cursors["next"][streams]

    def reserve(self, streams: np.ndarray, count: int) -> None:
        """Makes room for `count` more rows in each of these streams."""
        shift = self.rows.block_shift
        cursors = self.rows.cursors.take(streams)  # Indexing would copy field by field.
        end_blocks = ((cursors["next"] + count - 1) >> shift) + 1
        needed = end_blocks - (cursors["oldest"] >> shift)
        if (needed > cursors["ring_mask"] + 1).any():
            held = self._held_blocks()
            held[streams] = needed
            self._resize_rings(_ring_sizes(held))
        new_blocks = int((end_blocks - (cursors["room_end"] >> shift)).sum())
        self._reserve_page(new_blocks * self._block_bytes)

    def compact(self, *, thoroughly: bool = False) -> None:
        """Frees dead space, by moving the blocks of slow streams out of mostly dead pages."""
        self._drop_unused()
        for _ in range(len(self.rows.pages) if thoroughly else pages.MOVES_AT_ONCE):
            page = pages.page_to_empty(self.rows.pages, self.rows.open_page, thoroughly)
            if page is None:
                break
            self._reserve_page(int(self.rows.pages["live"][page]), emptied=page)
            blocks.empty_page(self.rows, page)
            self._drop_unused()
        if thoroughly:
            self._free_page = _NO_PAGE
            sizes = _ring_sizes(self._held_blocks())
            if 2 * sizes.sum() <= len(self.rows.rings):
                self._resize_rings(sizes)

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
                self._pages[locate_array(own)] = own
                page["address"] = locate_array(own)
                del self._pages[old_address]

    def frozen(self) -> "StepTable":
        """Returns a table, only for reading, that keeps the rows that are stored now."""
        self._reusable.clear()
        rows = self.rows
        frozen = copy.copy(self)
        frozen.rows = rows._replace(
            cursors=rows.cursors.copy(), rings=rows.rings.copy(), pages=rows.pages.copy()
        )
        frozen._pages = dict(self._pages)
        frozen._free_page = _NO_PAGE
        self._readers = [weakref.ref(reader) for reader in (*self._live_readers(), frozen)]
        return frozen

    def read_later(self) -> Iterator[np.ndarray]:
        """Returns the rows that are stored now, less their priorities, in portions of [row, byte].

        They come stream by stream, oldest first, and can be read without a lock.
        """
        return self.frozen()._read_portions()

    def get_state(self) -> tuple[Part, Part, Part]:
        """Returns the streams' positions, the rows, and their priorities."""
        positions = np.stack([self.rows.cursors[field] for field in _SAVED_POSITIONS], axis=1)
        rows = Part(self._saved_row_bytes * len(self), self.read_later())
        return Part.of(positions), rows, Part.of(self.priorities())

    def read_positions(
        self, manifest: Manifest, body: Body, row_bytes: int
    ) -> Generator[np.ndarray, None, None]:
        """Reads the streams' positions into a new table. The saved rows have `row_bytes` each."""
        is_format_1 = "span" in manifest  # It lacks the last, so episodes count from the oldest.
        positions = body.array(
            (len(self.rows.cursors), 3 if is_format_1 else 4), np.int64, "cursors"
        )
        yield positions
        oldest, end, open_start = positions.T[:3]
        evicted_start = oldest if is_format_1 else positions.T[3]
        is_sound = (0 <= oldest) & (oldest <= end) & (end < (1 << 62) // len(positions))
        is_sound &= (0 <= open_start) & (open_start <= end) & ((oldest < end) | (open_start == end))
        is_sound &= (0 <= evicted_start) & (evicted_start <= oldest)
        if not is_sound.all():
            raise damaged("a stream's positions are out of range")
        body.claim(int((end - oldest).sum()) * row_bytes, "steps")
        self.lay_out(oldest, end, open_start)
        self.rows.cursors["evicted_start"] = np.where(
            open_start < oldest, open_start, evicted_start
        )

    def read_rows(
        self, row_bytes: int, convert: Callable[[np.ndarray], np.ndarray] | None
    ) -> Iterator[np.ndarray]:
        """Reads the rows, after `read_positions`. `convert` turns saved rows into our layout."""
        progress = np.zeros(2, np.int64)
        for portion in _empty_portions(len(self), row_bytes):
            yield portion
            packed = convert(portion) if convert else portion
            blocks.transfer(self.rows, progress, packed, start=0, into_rows=True)

    def restore_priorities(self, priorities: np.ndarray, top: float) -> None:
        self.rows.top_priority[0] = top
        write_priorities(self.rows, priorities)

    def lay_out(self, oldest: np.ndarray, end: np.ndarray, open_start: np.ndarray) -> None:
        """Gives each stream of a new table blank rows, from `oldest` up to `end`."""
        shift = self.rows.block_shift
        cursors = self.rows.cursors
        cursors["oldest"], cursors["next"], cursors["open_start"] = oldest, end, open_start
        cursors["latest_cut"] = end - 1  # The rows are not known yet, so any may follow a cut.
        cursors["room_end"] = oldest >> shift << shift
        counts = np.where(end > oldest, ((end - 1) >> shift) + 1 - (oldest >> shift), 0)
        self._resize_rings(_powers_of_two(counts))  # A saved table's were at least as long.

        # Blocks are cut in the order in which they will be evicted, so that pages empty whole.
        streams = np.repeat(np.arange(len(counts)), counts)  # The stream of each block.
        places = np.arange(len(streams)) - (np.cumsum(counts) - counts)[streams]
        streams = streams[np.argsort(places / counts[streams], kind="stable")]
        page_bytes = pages.page_bytes(len(streams) * self._block_bytes, self._largest_page)
        per_page = max(page_bytes // self._block_bytes, 1)
        for start in range(0, len(streams), per_page):
            part = streams[start : start + per_page]
            self._reserve_page(len(part) * self._block_bytes)
            blocks.extend_all(self.rows, part)

    def _read_portions(self) -> Iterator[np.ndarray]:
        progress = np.zeros(2, np.int64)
        for portion in _empty_portions(len(self), self._saved_row_bytes):
            blocks.transfer(self.rows, progress, portion, start=0, into_rows=False)
            yield portion

    def _live_readers(self) -> list["StepTable"]:
        readers = (reference() for reference in self._readers)
        return [reader for reader in readers if reader is not None]

    def _held_blocks(self) -> np.ndarray:
        """Returns how many blocks each stream has."""
        shift = self.rows.block_shift
        return (self.rows.cursors["room_end"] >> shift) - (self.rows.cursors["oldest"] >> shift)

    def _resize_rings(self, sizes: np.ndarray) -> None:
        cursors = self.rows.cursors.copy()
        cursors["ring"] = np.cumsum(sizes) - sizes
        cursors["ring_mask"] = sizes - 1
        rings = memory.lazy_zeros(int(sizes.sum()), np.int64)
        blocks.copy_rings(self.rows, cursors, rings)
        self.rows = self.rows._replace(cursors=cursors, rings=rings)

    def _reserve_page(self, size: int, emptied: int | None = None) -> None:
        """Opens a new page, unless the open one has `size` bytes free and is not being emptied."""
        table = self.rows.pages
        if pages.has_room(table, self.rows.open_page, size, emptied):
            return
        unit = max(size, self._block_bytes)  # A page holds a whole number of such requests.
        room = max(pages.page_bytes(int(table["live"].sum()), self._largest_page) // unit, 1) * unit
        page, self._free_page = self._free_page, _NO_PAGE
        if len(page) != room:
            page = memory.lazy_zeros(room) if size < _WIDE_ADD_BYTES else memory.bytes_to_fill(room)
        address = locate_array(page)
        self._pages[address] = page
        if size >= _WIDE_ADD_BYTES:
            self._reusable.add(address)
        number = int(np.argmin(np.append(table["room"], 0)))  # The first that is unused.
        table = pages.with_row(table, number, (address, len(page), 0, 0))
        self.rows = self.rows._replace(pages=table, open_page=number)

    def _drop_unused(self) -> None:
        table = self.rows.pages
        table[~pages.pages_in_use(table, self.rows.open_page)] = 0
        for address in self._pages.keys() - table["address"].tolist():
            page = self._pages.pop(address)
            if address in self._reusable:
                self._reusable.remove(address)
                self._free_page = page


def _ring_sizes(held: np.ndarray) -> np.ndarray:
    """Returns sizes that leave every stream room to grow, so that one resizing serves many."""
    return _powers_of_two(1.25 * np.maximum(held, held.mean()) + 1)


def _powers_of_two(at_least: np.ndarray) -> np.ndarray:
    return 1 << np.ceil(np.log2(np.maximum(at_least, 1))).astype(np.int64)


def _empty_portions(count: int, row_bytes: int) -> Iterator[np.ndarray]:
    step = max(_PORTION_BYTES // row_bytes, 1)
    for start in range(0, count, step):
        yield np.empty((min(step, count - start), row_bytes), np.uint8)
