"""Where rows lie: in blocks of one stream's consecutive rows, which are cut from shared pages.

Each stream has a ring that lists its blocks, from that of its oldest row up to its `room_end`.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from replay_tf.core.frames.index_kernels import PAGE
from replay_tf.core.jit.decorators import inlined, kernel, nogil_kernel, per_row, record, subroutine
from replay_tf.core.jit.vectors import bytes_at, copy_bytes
from replay_tf.core.steps import priority_sum
from replay_tf.core.steps.keys import stream_and_position

CURSOR = record(
    oldest="i8",
    next="i8",
    open_start="i8",  # Where the unfinished episode began, or else `next`.
    evicted_start="i8",  # Where the latest episode began whose first row is gone.
    known_start="i8",  # An episode began here, and goes on at least to before `known_end`.
    known_end="i8",
    latest_cut="i8",  # No later step follows a cut.
    gapless_start="i8",  # The steps from here to before `gapless_stop` have no gap among them.
    gapless_stop="i8",
    cuts_next_add="i8",  # A restore has replaced the step that the next one would follow.
    room_end="i8",
    ring="i8",  # Where the stream's ring starts in `Rows.rings`.
    ring_mask="i8",  # Its length, a power of two, less 1.
)


class Rows(NamedTuple):
    """The busiest kernels take it as a plain tuple, which Numba passes a microsecond sooner."""

    cursors: np.ndarray  # CURSOR [stream]
    rings: np.ndarray  # int64: for each block, its page << _PAGE_SHIFT | its offset there
    pages: np.ndarray  # PAGE [page]
    top_priority: np.ndarray  # float64 [1]
    priority_sum: np.ndarray  # As kernels/priority_sum.py keeps it.
    open_page: int
    block_shift: int  # A block holds 2**block_shift rows.
    capacity: int  # Of one stream.
    row_bytes: int
    slots: int
    # Offsets in a row, or 0 where there is no such field.
    step_type: int
    next_step_type: int
    discount: int
    discount_bytes: int  # Of all its numbers, and then of each.
    discount_size: int
    priority: int


_NO_TABLES = np.zeros(0, CURSOR), np.zeros(0, np.int64), np.zeros(0, PAGE), np.zeros(0)
NO_ROWS = Rows._make([*_NO_TABLES, priority_sum.new_sum(), *[0] * 11])
ROWS_TYPE = numba.typeof(NO_ROWS)

_PAGE_SHIFT = 40
_OFFSET_MASK = (1 << _PAGE_SHIFT) - 1


@per_row
def _cell(cursors: Any, stream: int, block: int) -> int:
    return cursors[stream].ring + (block & cursors[stream].ring_mask)


@per_row
def _address(rows: Rows, cell: int) -> int:
    return rows.pages[rows.rings[cell] >> _PAGE_SHIFT].address + (rows.rings[cell] & _OFFSET_MASK)


@inlined
def row_at(rows: Rows, stream: int, position: int) -> Any:
    block = _address(rows, _cell(rows.cursors, stream, position >> rows.block_shift))
    offset = (position & ((1 << rows.block_shift) - 1)) * rows.row_bytes
    return bytes_at(block + offset, rows.row_bytes)


@per_row
def _cut_block(rows: Rows, cell: int) -> None:
    page, size = rows.pages[rows.open_page], rows.row_bytes << rows.block_shift
    rows.rings[cell] = rows.open_page << _PAGE_SHIFT | page.filled
    page.filled += size
    page.live += size


@subroutine
def has_room(rows: Rows, streams: Any, count: int) -> bool:
    """Whether `extend` can give each of these streams room for `count` more rows."""
    blocks, shift = 0, rows.block_shift
    for stream in streams:
        last = (rows.cursors[stream].next + count - 1) >> shift
        if last - (rows.cursors[stream].oldest >> shift) > rows.cursors[stream].ring_mask:
            return False
        blocks += last + 1 - (rows.cursors[stream].room_end >> shift)
    page = rows.pages[rows.open_page]
    return page.filled + blocks * (rows.row_bytes << shift) <= page.room


@per_row
def extend(rows: Rows, stream: int) -> None:
    """Gives the stream its next block."""
    cursor = rows.cursors[stream]
    _cut_block(rows, _cell(rows.cursors, stream, cursor.room_end >> rows.block_shift))
    cursor.room_end += 1 << rows.block_shift


@per_row
def advance(rows: Rows, stream: int, oldest: int) -> None:
    """Makes `oldest` the stream's oldest row, and gives up the blocks before it."""
    shift = rows.block_shift
    for block in range(rows.cursors[stream].oldest >> shift, oldest >> shift):
        page = rows.rings[_cell(rows.cursors, stream, block)] >> _PAGE_SHIFT
        rows.pages[page].live -= rows.row_bytes << shift
    rows.cursors[stream].oldest = oldest


@kernel
def extend_all(rows: Rows, streams: np.ndarray) -> None:
    for stream in streams:
        extend(rows, stream)


@kernel
def empty_page(rows: Rows, page: int) -> None:
    """Moves the page's blocks to the open one, which has room for them."""
    shift, size = rows.block_shift, rows.row_bytes << rows.block_shift
    for stream in range(len(rows.cursors)):
        cursor = rows.cursors[stream]
        for block in range(cursor.oldest >> shift, cursor.room_end >> shift):
            cell = _cell(rows.cursors, stream, block)
            if rows.rings[cell] >> _PAGE_SHIFT == page:
                source = bytes_at(_address(rows, cell), size)
                _cut_block(rows, cell)
                copy_bytes(bytes_at(_address(rows, cell), size), 0, source, 0, size)
                rows.pages[page].live -= size


@kernel
def mark_pages(rows: Rows, keys: np.ndarray, marks: np.ndarray) -> None:
    """Marks the page of each of these steps that is stored."""
    for key in keys:
        stream, position = stream_and_position(key, len(rows.cursors))
        if rows.cursors[stream].oldest <= position < rows.cursors[stream].next:
            cell = _cell(rows.cursors, stream, position >> rows.block_shift)
            marks[rows.rings[cell] >> _PAGE_SHIFT] = True


@kernel
def copy_rings(rows: Rows, cursors: np.ndarray, rings: np.ndarray) -> None:
    """Lists every block in `rings`, which is divided as `cursors` says."""
    shift = rows.block_shift
    for stream in range(len(cursors)):
        for block in range(cursors[stream].oldest >> shift, cursors[stream].room_end >> shift):
            rings[_cell(cursors, stream, block)] = rows.rings[_cell(rows.cursors, stream, block)]


@nogil_kernel
def transfer(rows: Rows, place: np.ndarray, packed: np.ndarray, start: int, inwards: bool) -> None:
    """Copies the next rows, from byte `start` on, to packed[row, byte], or from it.

    Rows count stream by stream, oldest first. `place` is a stream and how many of its rows are
    done, and moves on.
    """
    stream, done, width = place[0], place[1], packed.shape[1]
    for number in range(len(packed)):
        while rows.cursors[stream].oldest + done == rows.cursors[stream].next:
            stream, done = stream + 1, 0
        row = row_at(rows, stream, rows.cursors[stream].oldest + done)
        if inwards:
            copy_bytes(row, start, packed[number], 0, width)
        else:
            copy_bytes(packed[number], 0, row, start, width)
        done += 1
    place[0], place[1] = stream, done
