"""Maps files into memory, and has the system read them ahead of a batch."""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable

import numpy as np
from numba import types

from replay_tf.core.codecs.payload_refs import PAYLOAD_REF, READERS_AHEAD
from replay_tf.core.jit.decorators import nogil_kernel, record, subroutine
from replay_tf.core.jit.structs import (
    address_of_array,
    locate_array,
    new_record,
    record_reader,
    strided_array_reader,
)
from replay_tf.core.jit.vectors import SLACK, address_of, load1, local_words

_MAP_FIXED, _WILL_NEED = 0x10, 3  # The same on Linux, macOS and the BSDs.
_LARGEST_REQUEST = 1 << 17  # By default, Linux reads no more for one call.
_PROBES = 4
_BATCHES_AFTER_A_MISS = 256
_STRIDE = 2_147_483_647  # A prime, so that the probes come to every slot in turn.
_STATE = record(
    function="i8",  # The address of `read_ahead`, by which other kernels call it.
    page_size="i8",  # The size of the system's pages of memory.
    batches="i8",
    cold_until="i8",  # Payloads are asked for until so many batches have been seen.
)

_state_at = record_reader(_STATE)
_payload_refs_at = strided_array_reader(PAYLOAD_REF, 2)
_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))
_mincore = types.ExternalFunction("mincore", types.intc(types.intp, types.intp, types.intp))


def map_over(space: np.ndarray, descriptor: int) -> None:
    """Maps a file, read-only, in the place of an array that is a whole mapping, and for as long.

    The address stays, so readers need not know. Python's own `mmap` can't do that, and would keep
    a descriptor open for every file.
    """
    # A refusal of the fixed mapping could leave a hole, so the file is tried elsewhere first.
    mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ).close()
    address = locate_array(space)
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if _system_mmap()(address, len(space), mmap.PROT_READ, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class ReadAhead:
    """Asks for all of a batch's payloads at once, so that the disk reads them side by side.

    That takes a system call for each, so it is done only while a few probes have lately found a
    payload that was not in memory. Threads may share it.
    """

    def __init__(self) -> None:
        self.state = new_record(_STATE)
        self.state.function = READERS_AHEAD.address_of(read_ahead)
        self.state.page_size = mmap.PAGESIZE
        self.address = ctypes.addressof(self.state)

    def __call__(self, payload_refs: np.ndarray) -> None:
        flat = np.ascontiguousarray(payload_refs).reshape(-1)
        read_ahead(self.address, address_of_array(flat), 1, len(flat), 0)


@functools.cache
def _system_mmap() -> Callable[..., int]:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return function


@nogil_kernel
def read_ahead(state_address: int, address: int, count: int, each: int, stride: int) -> None:
    """Does a `ReadAhead`'s work, for `count` groups of `each` refs, `stride` bytes apart."""
    state = _state_at(state_address)
    payload_refs = _payload_refs_at(address, (count, each), stride)
    state.batches += 1
    if _finds_a_miss(payload_refs, state.batches, state.page_size):
        state.cold_until = state.batches + _BATCHES_AFTER_A_MISS
    if state.batches < state.cold_until:
        _request_all(payload_refs, state.page_size)


@subroutine
def _finds_a_miss(payload_refs: np.ndarray, batch: int, page_size: int) -> bool:
    """Tells whether one of a few payloads, which differ from batch to batch, is not in memory."""
    is_resident = local_words(1)
    each = payload_refs.shape[1]
    for probe in range(min(_PROBES, payload_refs.size)):
        at = (batch * _PROBES + probe) % payload_refs.size * _STRIDE % payload_refs.size
        while at and not payload_refs[at // each, at % each].length:
            at -= 1
        ref = payload_refs[at // each, at % each]
        if ref.length:
            middle_page = (ref.address + ref.length // 2) & -page_size
            if _mincore(middle_page, 1, address_of(is_resident)) or not load1(is_resident, 0) & 1:
                return True
    return False


@subroutine
def _request_all(payload_refs: np.ndarray, page_size: int) -> None:
    """Asks for every payload, with one request for those that follow each other in memory."""
    start = stop = 0
    for group in payload_refs:
        for ref in group:
            if ref.length:
                first_page = ref.address & -page_size
                if not start <= first_page <= stop:
                    _request(start, stop)
                    start = stop = first_page
                stop = max(stop, ref.address + ref.length + SLACK)
    _request(start, stop)


@subroutine
def _request(start: int, stop: int) -> None:
    for at in range(start, stop, _LARGEST_REQUEST):
        _madvise(at, min(stop - at, _LARGEST_REQUEST), _WILL_NEED)
