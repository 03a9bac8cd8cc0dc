"""Python's side of the memory that ops reuse for their outputs."""

import os

from replay_tf.core.jit.decorators import compile_now
from replay_tf.core.sampling.output_blocks import POOL, RETURNERS, free_blocks, return_block

_is_in_use = False


def deallocator() -> int:
    """Returns the address of the C function that takes a block back, and puts the pool to use."""
    global _is_in_use
    compile_now(free_blocks, "()")  # Finalizers call it.
    _is_in_use = True
    return RETURNERS.address_of(return_block)


def release() -> None:
    """Gives the memory back to the system. Ops that go on will take new memory."""
    if _is_in_use:
        free_blocks()


def _start_child() -> None:
    if POOL.records["is_locked"].any():  # A thread that is gone was changing the list.
        POOL.records.fill(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_child)
