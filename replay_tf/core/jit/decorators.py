"""The decorators that compile a kernel and cache it on disk."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.types import unliteral
from numba.extending import register_jitable

from replay_tf.core.jit.cache import KernelCache, fingerprint
from replay_tf.core.jit.vectors import IS_CHECKED

Kernel = Callable[..., Any]
Record = Any  # One row of a `record`, whose fields are attributes that no type checker can know.

# Kernels allocate nothing, so they can do without reference counting on every array argument.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def _compile(function: Kernel, **options: Any) -> Kernel:
    ending = f"_{fingerprint(Path(function.__code__.co_filename))}{int(IS_CHECKED)}"
    function.__qualname__ = function.__qualname__.removesuffix(ending) + ending
    compiled = numba.jit(nopython=True, **_OPTIONS | options)(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in every process.
        compiled._cache = KernelCache(function)  # Where `cache=True` would put Numba's own.
    return compiled


def _compile_for_kernels(function: Kernel, **options: bool) -> Kernel:
    compiled = numba.jit(nopython=True, no_cpython_wrapper=True, **_OPTIONS, **options)(function)
    # Numba would compile it anew for each constant that a caller passes.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda kinds, named: resolve([*map(unliteral, kinds)], named)
    return compiled


def record(**fields: Any) -> np.dtype:
    """A table's row. Kernels write `table[n].field`, and Python `table["field"][n]`."""
    return np.dtype(list(fields.items()))


def kernel(function: Kernel) -> Kernel:
    """For microseconds of work. It keeps the GIL, which can take milliseconds to win back."""
    return _compile(function)


def nogil_kernel(function: Kernel) -> Kernel:
    """For work on whole frames, during which other threads should run."""
    return _compile(function, nogil=True)


def address_kernel(function: Kernel, is_for_c: bool = False) -> Kernel:
    """For code that is called only by its address: by other kernels, or else by a C library."""
    return _compile(function, no_cpython_wrapper=True, no_cfunc_wrapper=not is_for_c)


def compile_now(compiled: Dispatcher, signature: str) -> None:
    """Compiles or loads a kernel before its first call, which may come at a bad time for that."""
    compiled.compile(signature)


def subroutine(function: Kernel) -> Kernel:
    """For code that only kernels call."""
    return _compile_for_kernels(function, forceinline=False)


def per_row(function: Kernel) -> Kernel:
    """For a subroutine in a loop over rows, where passing the tables would cost the most."""
    return _compile_for_kernels(function, forceinline=True)


def inlined(function: Kernel) -> Kernel:
    """For a subroutine that returns an array, which Numba otherwise counts references to."""
    return numba.jit(nopython=True, inline="always", **_OPTIONS)(function)


def also_in_kernels(function: Kernel) -> Kernel:
    """For a plain Python function that kernels call too."""
    return register_jitable(**_OPTIONS)(function)
