"""The decorators that compile a function with Numba.

A *kernel* is compiled code that Python calls, and is cached on disk. A *subroutine* is compiled
into the kernels that call it. Neither may allocate arrays.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.types import unliteral
from numba.extending import register_jitable
from numpy.typing import DTypeLike

from replay_tf.core.jit.cache import KernelCache
from replay_tf.core.jit.vectors import IS_CHECKED

Kernel = Callable[..., Any]
Record = Any  # An element of a `record` dtype. No type checker can know its fields.

# Kernels allocate nothing, so they can do without reference counting on every array argument.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def _compile(function: Kernel, **options: bool) -> Kernel:
    compiled = numba.jit(nopython=True, **_OPTIONS | options)(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in every process.
        # This is where `cache=True` would put Numba's own cache.
        compiled._cache = KernelCache(function, (IS_CHECKED, *options.items()))
    return compiled


def _compile_subroutine(function: Kernel, **options: bool) -> Kernel:
    compiled = numba.jit(nopython=True, no_cpython_wrapper=True, **_OPTIONS, **options)(function)
    # Numba would otherwise compile it anew for each constant that a caller passes.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda kinds, named: resolve([*map(unliteral, kinds)], named)
    return compiled


def record(**fields: DTypeLike) -> np.dtype:
    """Returns a structured dtype. Kernels write `table[n].field`, and Python `table["field"]`."""
    return np.dtype(list(fields.items()))


def kernel(function: Kernel) -> Kernel:
    """Compiles a short kernel. It keeps the GIL, which can take milliseconds to win back."""
    return _compile(function)


def nogil_kernel(function: Kernel) -> Kernel:
    """Compiles a kernel that lets other threads run, as one that works on whole frames should."""
    return _compile(function, nogil=True)


def address_kernel(function: Kernel, is_for_c: bool = False) -> Kernel:
    """Compiles code that is called only by its address: by kernels, or else by a C library."""
    return _compile(function, no_cpython_wrapper=True, no_cfunc_wrapper=not is_for_c)


def specialized(closure: Kernel, *constants: object) -> Kernel:
    """Names a closure after the constants that it was made for, and returns it.

    The closures of one `def` would otherwise share their cache files and their symbol's name.
    """
    closure.__qualname__ += "".join(f"_{constant}" for constant in constants).replace(" ", "_")
    return closure


def compile_now(compiled: Dispatcher, signature: str) -> None:
    """Compiles or loads a kernel before its first call, which may come at a bad time for that."""
    compiled.compile(signature)


def subroutine(function: Kernel) -> Kernel:
    """Compiles a function that only kernels call."""
    return _compile_subroutine(function, forceinline=False)


def inline_subroutine(function: Kernel) -> Kernel:
    """Compiles a subroutine that LLVM always inlines, for a tight loop such as one over rows."""
    return _compile_subroutine(function, forceinline=True)


def inlined(function: Kernel) -> Kernel:
    """Compiles a subroutine that Numba itself inlines, which lets it return an array.

    Numba would otherwise want to count the references to that array.
    """
    return numba.jit(nopython=True, inline="always", **_OPTIONS)(function)


def also_in_kernels(function: Kernel) -> Kernel:
    """Lets kernels call a plain Python function, which stays plain for Python's own calls."""
    return register_jitable(**_OPTIONS)(function)
