"""Calls Zstandard's C library from kernels.

The library is the one inside the `zstandard` package. Kernels are cached on disk, so they know
its functions only by name. Call `is_linked` before any of them is compiled or loaded.
"""

import ctypes
import functools
import importlib.util
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from replay_tf.core.jit.decorators import nogil_kernel, subroutine
from replay_tf.core.jit.vectors import SLACK, address_of

_PREFIX = "replay_tf_"  # The process may hold other copies of the library, such as TensorFlow's.
_WORD = types.int64  # A pointer, or a size_t.
_SIGNATURES = {
    "ZSTD_createDCtx": _WORD(),
    "ZSTD_freeDCtx": _WORD(_WORD),
    "ZSTD_decompressDCtx": _WORD(_WORD, _WORD, _WORD, _WORD, _WORD),
}
_create_context, _free_context, _decompress_with_context = (
    types.ExternalFunction(_PREFIX + name, signature) for name, signature in _SIGNATURES.items()
)

# To make a context can take longer than to decompress a frame, so idle ones wait in a pool.
_POOL_NAME = _PREFIX + "idle_zstd_contexts"
_POOL_SIZE = 64
_pool = np.zeros(_POOL_SIZE, np.int64)


@functools.cache
def is_linked() -> bool:
    """Tells the compiler where the library's functions are, and returns whether it found them."""
    extension = importlib.util.find_spec("zstandard._cffi")
    if extension is None:
        return False
    try:
        library = ctypes.CDLL(extension.origin)
        functions = {name: library[name] for name in _SIGNATURES}
    except (OSError, AttributeError):
        return False
    for name, function in functions.items():
        llvmlite.binding.add_symbol(_PREFIX + name, ctypes.cast(function, ctypes.c_void_p).value)
    llvmlite.binding.add_symbol(_POOL_NAME, _pool.ctypes.data)
    return True


@intrinsic
def _exchange(_: Any, place: Any, context_address: Any) -> Any:
    """Atomically puts a context, or 0, at a place in the pool, and returns what was there."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pool = builder.module.globals.get(_POOL_NAME)
        if pool is None:
            pool = ir.GlobalVariable(builder.module, ir.IntType(64), _POOL_NAME)
        return builder.atomic_rmw("xchg", builder.gep(pool, arguments[:1]), arguments[1], "acq_rel")

    return _WORD(types.int64, _WORD), emit


@subroutine
def _borrow_context() -> int:
    for place in range(_POOL_SIZE):
        context = _exchange(place, 0)
        if context:
            return context
    context = _create_context()
    if not context:
        raise MemoryError("could not allocate a context for zstd")
    return context


@subroutine
def _return_context(context: int) -> None:
    for place in range(_POOL_SIZE):
        context = _exchange(place, context)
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


def decode(payload: np.ndarray, dictionary: np.ndarray, frame: np.ndarray, size: int) -> None:
    """Decodes a payload that zstd wrote or `count_invalid` passed."""
    _decompress(address_of(payload), len(payload) - SLACK, frame, size)


@nogil_kernel
def count_invalid(payload_refs: np.ndarray, scratch: np.ndarray) -> int:
    """Counts the payloads that do not decompress to exactly the length of `scratch`."""
    size = len(scratch)
    invalid = 0
    for source in payload_refs:
        invalid += _decompress(source.address, source.length, scratch, size) != size
    return invalid
