"""Zstandard, on one frame at a time.

Kernels decode it with the C library that is inside the `zstandard` package. Call `is_linked` before
any of them is compiled or loaded.
"""

import ctypes
import functools
import importlib.util

import numpy as np
import zstandard
from numba import types

from replay_tf.core.codecs.codec import Codec
from replay_tf.core.jit.decorators import Kernel, nogil_kernel, subroutine
from replay_tf.core.jit.structs import new_global
from replay_tf.core.jit.system import (
    COUNTER,
    atomic_swap,
    counter_at,
    declare_c_function,
    link_c_function,
)
from replay_tf.core.jit.vectors import SLACK, address_of

_WORD = types.int64  # It stands for a pointer or a size_t.
_SIGNATURES = {
    "ZSTD_createDCtx": _WORD(),
    "ZSTD_freeDCtx": _WORD(_WORD),
    "ZSTD_decompressDCtx": _WORD(_WORD, _WORD, _WORD, _WORD, _WORD),
}
_create_context, _free_context, _decompress_with_context = (
    declare_c_function(name, signature) for name, signature in _SIGNATURES.items()
)

# To make a context can take longer than to decompress a frame, so idle ones wait in a pool. Each of
# its entries holds a context's address, or 0.
_POOL_SIZE = 64
_pool_address = new_global("replay_tf_idle_zstd_contexts", COUNTER, _POOL_SIZE).address


class Zstd(Codec):
    """Decodes in compiled code where the C library can be found, and otherwise through Python."""

    name = "zstd"
    spills = False

    def __init__(self) -> None:
        # A context serves one thread at a time, so it is off its list while it works.
        self._idle_compressors: list[zstandard.ZstdCompressor] = []
        self._idle_decompressors: list[zstandard.ZstdDecompressor] = []

    @property
    def decode(self) -> Kernel | None:
        """The compiled decoder. The library is sought only once a buffer holds such a frame."""
        return _decode if is_linked() else None

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        if not self.decode:
            return True  # `decompress` raises for a damaged payload.
        return _are_valid(payload_refs, np.empty(size, np.uint8))

    def compress(self, frame: memoryview) -> bytes:
        try:
            compressor = self._idle_compressors.pop()
        except IndexError:
            compressor = zstandard.ZstdCompressor(level=3)
        payload = compressor.compress(frame)
        self._idle_compressors.append(compressor)
        return payload

    def decompress(self, payload: bytes, size: int) -> bytes:
        self.check_size(zstandard.frame_content_size(payload), size)
        try:
            decompressor = self._idle_decompressors.pop()
        except IndexError:
            decompressor = zstandard.ZstdDecompressor()
        frame = decompressor.decompress(payload)
        self._idle_decompressors.append(decompressor)
        return frame


@functools.cache
def is_linked() -> bool:
    """Tells the linker where the C library's functions are, and returns whether it found them."""
    extension = importlib.util.find_spec("zstandard._cffi")
    if extension is None:
        return False
    try:
        library = ctypes.CDLL(extension.origin)
        for name in _SIGNATURES:
            link_c_function(library, name)
    except (OSError, AttributeError):
        return False
    return True


@subroutine
def _swap_in_pool(entry: int, context: int) -> int:
    """Atomically puts a context, or 0, in an entry of the pool, and returns what was there."""
    return atomic_swap(counter_at(_pool_address() + 8 * entry), "value", context)


@subroutine
def _borrow_context() -> int:
    for entry in range(_POOL_SIZE):
        context = _swap_in_pool(entry, 0)
        if context:
            return context
    context = _create_context()
    if not context:
        raise MemoryError("could not allocate a context for zstd")
    return context


@subroutine
def _return_context(context: int) -> None:
    for entry in range(_POOL_SIZE):
        context = _swap_in_pool(entry, context)
        if not context:
            return
    _free_context(context)


@subroutine
def _decompress(address: int, length: int, frame: np.ndarray, size: int) -> int:
    """Writes at most `size` bytes and returns how many, or a negative number for an error."""
    context = _borrow_context()
    written = _decompress_with_context(context, address_of(frame), size, address, length)
    _return_context(context)
    return written


def _decode(payload: np.ndarray, dictionary: np.ndarray, frame: np.ndarray, size: int) -> None:
    """Decodes a payload that zstd wrote or `_are_valid` passed."""
    _decompress(address_of(payload), len(payload) - SLACK, frame, size)


@nogil_kernel
def _are_valid(payload_refs: np.ndarray, scratch: np.ndarray) -> bool:
    """Returns whether every payload decompresses to exactly the length of `scratch`."""
    for ref in payload_refs:
        if _decompress(ref.address, ref.length, scratch, len(scratch)) != len(scratch):
            return False
    return True
