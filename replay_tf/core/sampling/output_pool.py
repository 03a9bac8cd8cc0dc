"""Python's side of the memory that ops reuse for their outputs."""

import os

from replay_tf.core.kernels.output_blocks import POOL, RETURNERS, free_blocks, return_block


def deallocator() -> int:
    """Returns the address of the C function that takes a block back, and puts the pool to use."""
    free_blocks.compile(())  # Here, so that no finalizer has to compile it.
    return RETURNERS.address_of(return_block)


def release() -> None:
    """Gives the memory back to the system. Ops that go on will take new memory."""
    if free_blocks.overloads:
        free_blocks()


def _start_child() -> None:
    if POOL.records["is_locked"].any():  # A thread that is gone was changing the list.
        POOL.records.fill(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_child)
