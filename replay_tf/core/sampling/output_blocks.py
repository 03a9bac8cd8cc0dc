"""Memory for an op's large outputs. It is used again, since fresh pages cost more than decoding.

A tensor may outlive its buffer, so one pool serves the whole process and is never freed.
"""

import sys

from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import Record, kernel, record, subroutine
from replay_tf.core.jit.structs import new_global, record_reader
from replay_tf.core.jit.system import (
    atomic_add,
    atomic_swap,
    back_off,
    compare_and_swap,
    free,
    malloc,
)
from replay_tf.core.jit.vectors import LINE

SMALLEST_BLOCK = 1 << 16  # The system's allocator reuses less than this well enough.
RETURNERS = Callbacks(types.void(types.int64, types.int64, types.int64), is_for_c=True)

_MOST_IDLE = 32  # A traced loop has up to ten batches under way, and a prefetching dataset more.
_MOST_IDLE_BYTES = 1 << 28  # Two blocks are kept even if they take more.
_HUGE_PAGE, _ADVISE_HUGE_PAGES = 1 << 21, 14
_HAS_HUGE_PAGES = sys.platform == "linux"

_POOL = record(
    is_locked="i8",
    generation="i8",  # Blocks of earlier ones are freed when they come back.
    lent_bytes="i8",
    idle_count="i8",
    idle_bytes="i8",
    idle=f"({_MOST_IDLE},)i8",  # The addresses of the blocks that are not in use, the oldest first.
)
_HEADER = record(allocation="i8", size="i8", generation="i8")  # It lies a LINE before its block.
POOL = new_global("replay_tf_output_pool", _POOL)
_pool_address, _pool_at, _header_at = POOL.address, record_reader(_POOL), record_reader(_HEADER)
_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


@subroutine
def _lock(pool: Record) -> None:
    waited = 0
    while not compare_and_swap(pool, "is_locked", 0, 1):
        waited = back_off(waited)


@subroutine
def _remove_idle(pool: Record, place: int) -> int:
    block = pool.idle[place]
    pool.idle_count -= 1
    pool.idle_bytes -= _header_at(block - LINE).size
    for later in range(place, pool.idle_count):
        pool.idle[later] = pool.idle[later + 1]
    return block


@subroutine
def _new_block(size: int, generation: int) -> int:
    alignment = _HUGE_PAGE if _HAS_HUGE_PAGES and size >= _HUGE_PAGE // 2 else LINE
    room = size + -size % alignment
    allocation = malloc(LINE + alignment + room)
    if not allocation:
        return 0
    block = allocation + LINE + -(allocation + LINE) % alignment
    if _HAS_HUGE_PAGES and alignment == _HUGE_PAGE:
        _madvise(block, room, _ADVISE_HUGE_PAGES)
    header = _header_at(block - LINE)
    header.allocation, header.size, header.generation = allocation, size, generation
    return block


@subroutine
def take_block(size: int) -> int:
    """Returns the address of `size` aligned bytes, or 0 if there is no memory."""
    pool, block = _pool_at(_pool_address()), 0
    _lock(pool)
    # The one that came back last is the likeliest to be in the processor's cache still.
    for place in range(pool.idle_count - 1, -1, -1):
        if _header_at(pool.idle[place] - LINE).size == size:
            block = _remove_idle(pool, place)
            break
    atomic_swap(pool, "is_locked", 0)
    block = block or _new_block(size, pool.generation)
    atomic_add(pool, "lent_bytes", size if block else 0)
    return block


@subroutine
def lent_bytes() -> int:
    """Returns the size of all the blocks that tensors hold."""
    return _pool_at(_pool_address()).lent_bytes


def return_block(block: int, size: int, _unused: int) -> None:
    """Takes a block back. It has the form of a TensorFlow tensor's deallocator."""
    pool, header = _pool_at(_pool_address()), _header_at(block - LINE)
    atomic_add(pool, "lent_bytes", -size)
    _lock(pool)
    if header.generation != pool.generation:
        free(header.allocation)
    else:
        while pool.idle_count == _MOST_IDLE or (
            pool.idle_count > 1 and pool.idle_bytes + size > _MOST_IDLE_BYTES
        ):
            free(_header_at(_remove_idle(pool, 0) - LINE).allocation)
        pool.idle[pool.idle_count] = block
        pool.idle_count += 1
        pool.idle_bytes += size
    atomic_swap(pool, "is_locked", 0)


@kernel
def free_blocks() -> None:
    """Frees the idle blocks now, and the others as they come back."""
    pool = _pool_at(_pool_address())
    _lock(pool)
    pool.generation += 1
    while pool.idle_count:
        free(_header_at(_remove_idle(pool, pool.idle_count - 1) - LINE).allocation)
    atomic_swap(pool, "is_locked", 0)
