"""Maps files into memory, and has the system read them ahead of a batch."""

import ctypes
import functools
import mmap
import os
from typing import Any

import numpy as np
from numba import types

from replay_tf.core.kernels.jit import kernel, nogil_kernel, subroutine
from replay_tf.core.kernels.stacks import locate_array
from replay_tf.core.kernels.vectors import SLACK, address_of

_MAP_FIXED, _WILL_NEED = 0x10, 3  # The same on Linux, macOS and the BSDs.
_LARGEST_REQUEST = 1 << 17  # By default, Linux reads no more for one call.
_PROBES = 4
_BATCHES_AFTER_A_MISS = 256
_STRIDE = 2_147_483_647  # A prime, so that the probes come to every slot in turn.

_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))
_mincore = types.ExternalFunction("mincore", types.intc(types.intp, types.intp, types.intp))


def map_over(space: np.ndarray, handle: int) -> None:
    """Puts a file, read-only, in place of a whole mapping. It goes when that does.

    The address stays, so readers need not know. Python's own `mmap` can't do that, and would keep
    a descriptor open for every file.
    """
    # A refusal of the fixed mapping could leave a hole, so the file is tried elsewhere first.
    mmap.mmap(handle, 0, access=mmap.ACCESS_READ).close()
    address, flags = locate_array(space), mmap.MAP_SHARED | _MAP_FIXED
    if _system_mmap()(address, len(space), mmap.PROT_READ, flags, handle, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class ReadAhead:
    """Asks for all of a batch's payloads at once, so that the disk reads them side by side.

    That takes a system call for each, so it is done only while a few probes have lately found a
    payload that was not in memory. Threads may share it.
    """

    def __init__(self) -> None:
        self._batches = self._cold_until = 0
        self._answer = np.zeros(1, np.uint8)

    def __call__(self, sources: np.ndarray) -> None:
        self._batches += 1
        if _finds_a_miss(flat := sources.reshape(-1), self._batches, mmap.PAGESIZE, self._answer):
            self._cold_until = self._batches + _BATCHES_AFTER_A_MISS
        if self._batches < self._cold_until:
            _request_all(flat, mmap.PAGESIZE)


@functools.cache
def _system_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return function


@kernel
def _finds_a_miss(sources: np.ndarray, turn: int, unit: int, answer: np.ndarray) -> bool:
    for probe in range(min(_PROBES, len(sources))):
        at = (turn * _PROBES + probe) % len(sources) * _STRIDE % len(sources)
        while at and not sources[at].length:
            at -= 1
        if sources[at].length:
            middle = sources[at].address + sources[at].length // 2
            if _mincore(middle & -unit, 1, address_of(answer)) or not answer[0] & 1:
                return True
    return False


@nogil_kernel
def _request_all(sources: np.ndarray, unit: int) -> None:
    start = stop = 0
    for source in sources:
        if source.length:
            first, end = source.address & -unit, source.address + source.length + SLACK
            if not start <= first <= stop:
                _request(start, stop)
                start = stop = first
            stop = max(stop, end)
    _request(start, stop)


@subroutine
def _request(start: int, stop: int) -> None:
    for at in range(start, stop, _LARGEST_REQUEST):
        _madvise(at, min(stop - at, _LARGEST_REQUEST), _WILL_NEED)
