"""Where the frames of a batch are written."""

import weakref

import numpy as np

from replay_tf.core import memory

_KEPT_SLABS = 4


def fresh_slab(size: int) -> np.ndarray:
    return memory.aligned(np.empty(size + memory.ALIGNMENT, np.uint8), size)


class SlabPool:
    """Hands out a slab again once no array or tensor uses it, which saves its page faults.

    A pool serves batches of one size. Thread-safe.
    """

    def __init__(self) -> None:
        self._idle: list[np.ndarray] = []

    def __call__(self, size: int) -> np.ndarray:
        try:
            slab = self._idle.pop()
        except IndexError:
            slab = memory.huge_paged(size)
        # An array made from a memoryview is the base of every view of it, so it outlives them.
        lease = np.frombuffer(slab.data, np.uint8)
        weakref.finalize(lease, _give_back, weakref.ref(self), slab).atexit = False
        return lease


def _give_back(pool_reference: "weakref.ref[SlabPool]", slab: np.ndarray) -> None:
    pool = pool_reference()
    if pool is not None and len(pool._idle) < _KEPT_SLABS:
        pool._idle.append(slab)
