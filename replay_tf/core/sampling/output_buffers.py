"""Where the frames of a batch are written."""

import weakref
from collections.abc import Callable

import numpy as np

from replay_tf.core import memory
from replay_tf.core.threads.locks import new_lock

Allocate = Callable[[int], np.ndarray]
_LARGEST_FRESH = 1 << 22  # The system's allocator reuses smaller ones well enough.


def fresh_output_buffer(size: int) -> np.ndarray:
    return memory.aligned(np.empty(size + memory.ALIGNMENT, np.uint8), size)


class OutputBufferPool:
    """Hands out a output_buffer again once no array or tensor uses it, which saves its page faults.

    A pool serves batches of one size. Thread-safe.
    """

    def __init__(self, kept: int = 8) -> None:
        self._kept, self._lock = kept, new_lock()
        # Polled, since a weak reference's callback would swallow a Ctrl-C that arrived in it.
        self._leases: list[tuple[np.ndarray, weakref.ref]] = []

    def __call__(self, size: int) -> np.ndarray:
        with self._lock:
            leases = self._leases
            # The one used last is the likeliest to be in the cache still.
            for at in range(len(leases) - 1, -1, -1):
                if leases[at][1]() is None:
                    output_buffer = leases.pop(at)[0]
                    break
            else:
                output_buffer = memory.huge_paged(size)
                del leases[: 1 - self._kept]
            # An array made from a memoryview is the base of every view of it, so it outlives them.
            lent = np.frombuffer(output_buffer.data, np.uint8)
            leases.append((output_buffer, weakref.ref(lent)))
            return lent


class RecurringOutputBuffers:
    """For batches of any size. The last two large sizes get a small pool when they come again."""

    def __init__(self) -> None:
        self._pools: list[tuple[int, OutputBufferPool]] = []  # Replaced whole, so it needs no lock.

    def release(self) -> None:
        self._pools = []

    def __call__(self, size: int) -> np.ndarray:
        if size <= _LARGEST_FRESH:
            return fresh_output_buffer(size)
        if pool := dict(self._pools).get(size):
            return pool(size)
        self._pools = [*self._pools[-1:], (size, OutputBufferPool(kept=2))]
        return fresh_output_buffer(size)
