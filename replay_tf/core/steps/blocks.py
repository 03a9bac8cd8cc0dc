"""Places rows in memory.

A *block* holds a power of two of one stream's consecutive rows. Blocks are cut from pages that all
streams share, each from the *open* page. Every stream has a *ring*, a circular list of where its
blocks are, from the block of its oldest row up to its `room_end`.
"""

from typing import NamedTuple

import numba
import numpy as np

from replay_tf.core.frames.index_kernels import PAGE
from replay_tf.core.jit.decorators import (
    inline_subroutine,
    inlined,
    kernel,
    nogil_kernel,
    record,
    subroutine,
)
from replay_tf.core.jit.vectors import bytes_at, copy_bytes
from replay_tf.core.steps import priority_sum
from replay_tf.core.steps.keys import stream_and_position

# The state of one stream. All but the last three fields are positions in it.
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
    room_end="i8",  # Where the stream's last block ends.
    cuts_next_add="i8",  # A restore has replaced the step that the next one would follow.
    ring="i8",  # Where the stream's ring starts in `Rows.rings`.
    ring_mask="i8",  # The ring's length, which is a power of two, less 1.
)


class Rows(NamedTuple):
    """A step table as kernels take it: where its rows are, and where their fields are."""

    cursors: np.ndarray  # CURSOR [stream]
    rings: np.ndarray  # int64: for each block, its page << _PAGE_SHIFT | its offset there
    pages: np.ndarray  # PAGE [page]
    top_priority: np.ndarray  # float64 [1]: the largest priority so far
    priority_sum: np.ndarray  # The sum of the stored priorities, as `priority_sum.py` keeps it.
    open_page: int = 0
    block_shift: int = 0  # A block holds 2**block_shift rows.
    capacity: int = 0  # The most steps that one stream keeps.
    row_bytes: int = 0
    slots: int = 0
    # These four say where a field is in a row, and are 0 if there is no such field.
    step_type_offset: int = 0
    next_step_type_offset: int = 0
    discount_offset: int = 0
    priority_offset: int = 0
    discount_bytes: int = 0  # The size of all the discount's numbers.
    discount_size: int = 0  # The size of each.


def empty_rows(streams: int) -> Rows:
    """Returns the arrays of a table without rows, in which each stream has a ring of one block."""
    cursors = np.zeros(streams, CURSOR)
    cursors["ring"] = np.arange(streams)
    rings = np.zeros(streams, np.int64)
    return Rows(cursors, rings, np.zeros(1, PAGE), np.ones(1), priority_sum.new_sum())


NO_ROWS = empty_rows(0)
ROWS_TYPE = numba.typeof(NO_ROWS)

_PAGE_SHIFT = 40
_OFFSET_MASK = (1 << _PAGE_SHIFT) - 1


@inline_subroutine
def _cell(cursors: np.ndarray, stream: int, block: int) -> int:
    """Returns the index in `Rows.rings` that lists one of a stream's blocks."""
    return cursors[stream].ring + (block & cursors[stream].ring_mask)


@inline_subroutine
def _address(rows: Rows, cell: int) -> int:
    return rows.pages[rows.rings[cell] >> _PAGE_SHIFT].address + (rows.rings[cell] & _OFFSET_MASK)


@inlined
def row_at(rows: Rows, stream: int, position: int) -> np.ndarray:
    block = _address(rows, _cell(rows.cursors, stream, position >> rows.block_shift))
    offset = (position & ((1 << rows.block_shift) - 1)) * rows.row_bytes
    return bytes_at(block + offset, rows.row_bytes)


@inline_subroutine
def _cut_block(rows: Rows, cell: int) -> None:
    """Takes a new block from the open page, and lists it at rings[cell]."""
    page = rows.pages[rows.open_page]
    size = rows.row_bytes << rows.block_shift
    rows.rings[cell] = rows.open_page << _PAGE_SHIFT | page.filled
    page.filled += size
    page.live += size


@subroutine
def has_room(rows: Rows, streams: np.ndarray, count: int) -> bool:
    """Tells whether `extend` can give each of these streams room for `count` more rows."""
    shift = rows.block_shift
    new_blocks = 0
    for stream in streams:
        cursor = rows.cursors[stream]
        last_block = (cursor.next + count - 1) >> shift
        if last_block - (cursor.oldest >> shift) > cursor.ring_mask:
            return False
        new_blocks += last_block + 1 - (cursor.room_end >> shift)
    page = rows.pages[rows.open_page]
    return page.filled + new_blocks * (rows.row_bytes << shift) <= page.room


@inline_subroutine
def extend(rows: Rows, stream: int) -> None:
    """Gives the stream its next block."""
    cursor = rows.cursors[stream]
    _cut_block(rows, _cell(rows.cursors, stream, cursor.room_end >> rows.block_shift))
    cursor.room_end += 1 << rows.block_shift


@inline_subroutine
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
    shift = rows.block_shift
    size = rows.row_bytes << shift
    for stream in range(len(rows.cursors)):
        cursor = rows.cursors[stream]
        for block in range(cursor.oldest >> shift, cursor.room_end >> shift):
            cell = _cell(rows.cursors, stream, block)
            if rows.rings[cell] >> _PAGE_SHIFT == page:
                old_block = bytes_at(_address(rows, cell), size)
                _cut_block(rows, cell)
                copy_bytes(bytes_at(_address(rows, cell), size), 0, old_block, 0, size)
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
    """Lists every block in new `rings`, which are divided among the streams as `cursors` say."""
    shift = rows.block_shift
    for stream in range(len(cursors)):
        for block in range(cursors[stream].oldest >> shift, cursors[stream].room_end >> shift):
            rings[_cell(cursors, stream, block)] = rows.rings[_cell(rows.cursors, stream, block)]


@nogil_kernel
def transfer(
    rows: Rows, progress: np.ndarray, packed: np.ndarray, start: int, into_rows: bool
) -> None:
    """Copies the next rows, from byte `start` on, to packed[row, byte], or the other way.

    It goes stream by stream, oldest first. `progress` holds a stream and how many of its rows are
    done, and is moved on for the next call.
    """
    stream, done = progress[0], progress[1]
    for packed_row in packed:
        while rows.cursors[stream].oldest + done == rows.cursors[stream].next:
            stream, done = stream + 1, 0
        row = row_at(rows, stream, rows.cursors[stream].oldest + done)
        if into_rows:
            copy_bytes(row, start, packed_row, 0, len(packed_row))
        else:
            copy_bytes(packed_row, 0, row, start, len(packed_row))
        done += 1
    progress[0], progress[1] = stream, done
