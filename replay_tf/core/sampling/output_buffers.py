"""Memory for the frames of NumPy batches. `output_pool.py` has that of the native ops."""

import weakref
from collections.abc import Callable

import numpy as np

from replay_tf.core import memory
from replay_tf.core.threads.locks import new_lock

Allocate = Callable[[int], np.ndarray]  # It returns so many aligned bytes.
_LARGEST_FRESH = 1 << 22  # The system's allocator reuses smaller buffers well enough.


def fresh_output_buffer(size: int) -> np.ndarray:
    return memory.aligned(np.empty(size + memory.ALIGNMENT, np.uint8), size)


class OutputBufferPool:
    """A thread-safe `Allocate` for batches of one size, which saves the page faults of new memory.

    It hands a buffer out again once no array or tensor uses it.
    """

    def __init__(self, kept: int = 8) -> None:
        self._kept = kept
        self._lock = new_lock()
        # Each buffer, with a weak reference to the array that was last handed out for it. These
        # are polled, since a weak reference's callback would swallow a Ctrl-C that arrived in it.
        self._buffers: list[tuple[np.ndarray, weakref.ref]] = []

    def __call__(self, size: int) -> np.ndarray:
        with self._lock:
            # The one used last is the likeliest to be in the cache still.
            for index in reversed(range(len(self._buffers))):
                buffer, user = self._buffers[index]
                if user() is None:
                    del self._buffers[index]
                    break
            else:
                buffer = memory.huge_paged(size)
                del self._buffers[: 1 - self._kept]
            # An array made from a memoryview is the base of every view of it, so it outlives them.
            array = np.frombuffer(buffer.data, np.uint8)
            self._buffers.append((buffer, weakref.ref(array)))
            return array


class RecurringOutputBuffers:
    """An `Allocate` for batches of any size. The last two large sizes each have a small pool."""

    def __init__(self) -> None:
        self._pools: list[tuple[int, OutputBufferPool]] = []  # Replaced whole, so it needs no lock.

    def release(self) -> None:
        self._pools = []

    def __call__(self, size: int) -> np.ndarray:
        if size > _LARGEST_FRESH:
            if pool := dict(self._pools).get(size):
                return pool(size)
            # The pool takes memory only if this size comes again.
            self._pools = [*self._pools[-1:], (size, OutputBufferPool(kept=2))]
        return fresh_output_buffer(size)
