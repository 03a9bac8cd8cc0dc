"""Memory for the large outputs of the native ops. `output_buffers.py` has that of NumPy batches.

Blocks are used again, since the page faults of new memory cost more than decoding into it. A tensor
may outlive its buffer, so one pool serves the whole process. It works without Python.

It keeps up to 32 idle blocks or 256 MB. It is emptied when a buffer or a dataset goes, and by
`clear` and `close`.
"""

import os
import sys

from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import Record, compile_now, kernel, record, subroutine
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
_MOST_IDLE = 32  # A traced loop has up to ten batches under way, and a prefetching dataset more.
_MOST_IDLE_BYTES = 1 << 28  # Two blocks are kept even if they take more.
_HUGE_PAGE = 1 << 21
_MADV_HUGEPAGE = 14
_HAS_HUGE_PAGES = sys.platform == "linux"

_POOL = record(
    is_locked="i8",
    generation="i8",  # Blocks of earlier generations are freed when they come back.
    bytes_in_use="i8",
    idle_count="i8",
    idle_bytes="i8",
    idle=f"({_MOST_IDLE},)i8",  # The addresses of the blocks that are not in use, the oldest first.
)
POOL = new_global("replay_tf_output_pool", _POOL)
_pool_address = POOL.address
_pool_at = record_reader(_POOL)
# A block's header lies one cache line before it.
_header_at = record_reader(record(allocation="i8", size="i8", generation="i8"))
_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))
_DEALLOCATORS = Callbacks(types.void(types.int64, types.int64, types.int64), is_for_c=True)


@subroutine
def _locked_pool() -> Record:
    """Takes the pool's spin lock, which the caller must free, and returns the pool."""
    pool = _pool_at(_pool_address())
    waited = 0
    while not compare_and_swap(pool, "is_locked", 0, 1):
        waited = back_off(waited)
    return pool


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
        _madvise(block, room, _MADV_HUGEPAGE)
    header = _header_at(block - LINE)
    header.allocation, header.size, header.generation = allocation, size, generation
    return block


@subroutine
def take_block(size: int) -> int:
    """Returns the address of `size` aligned bytes, or 0 if there is no memory."""
    pool = _locked_pool()
    block = 0
    # The one that came back last is the likeliest to be in the processor's cache still.
    for place in range(pool.idle_count - 1, -1, -1):
        if _header_at(pool.idle[place] - LINE).size == size:
            block = _remove_idle(pool, place)
            break
    atomic_swap(pool, "is_locked", 0)
    block = block or _new_block(size, pool.generation)
    atomic_add(pool, "bytes_in_use", size if block else 0)
    return block


@subroutine
def bytes_in_use() -> int:
    """Returns the size of all the blocks that tensors hold."""
    return _pool_at(_pool_address()).bytes_in_use


def return_block(block: int, size: int, _unused: int) -> None:
    """Takes a block back. It has the signature of a TensorFlow tensor's deallocator."""
    header = _header_at(block - LINE)
    pool = _locked_pool()
    atomic_add(pool, "bytes_in_use", -size)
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
    pool = _locked_pool()
    pool.generation += 1
    while pool.idle_count:
        free(_header_at(_remove_idle(pool, pool.idle_count - 1) - LINE).allocation)
    atomic_swap(pool, "is_locked", 0)


def deallocator() -> int:
    """Returns the address of `return_block` as a C function, and puts the pool to use."""
    compile_now(free_blocks, "()")  # Finalizers call it, and must not have to compile it.
    return _DEALLOCATORS.address_of(return_block)


def release() -> None:
    """Gives the memory back to the system. Ops that go on will take new memory."""
    if free_blocks.overloads:  # type: ignore[attr-defined]  # Otherwise no op has used the pool.
        free_blocks()


def _reset_after_fork() -> None:
    if POOL.records["is_locked"].any():  # A thread that is gone was changing the list.
        POOL.records.fill(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
