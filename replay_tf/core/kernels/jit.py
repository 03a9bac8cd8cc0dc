"""The decorators that compile a kernel and cache it on disk."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import xxhash

from replay_tf.core.kernels.cache import KernelCache

Kernel = Callable[..., Any]

# Numba drops a cached kernel only when its own file changes, though it inlines kernels from other
# files. Naming every kernel after all the sources keeps an upgrade from running stale code.
_FINGERPRINT = xxhash.xxh32_hexdigest(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    + bytes([bool(getattr(numba.config, "BOUNDSCHECK", False))])
)

# Kernels allocate nothing, so they can do without reference counting on every array argument.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def _compile(function: Kernel, **options: Any) -> Kernel:
    function.__qualname__ += f"_{_FINGERPRINT}"
    compiled = numba.jit(nopython=True, **_OPTIONS, **options)(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in every process.
        compiled._cache = KernelCache(function)  # Where `cache=True` would put Numba's own.
    return compiled


def kernel(function: Kernel) -> Kernel:
    """For microseconds of work. It keeps the GIL, which can take milliseconds to win back."""
    return _compile(function)


def nogil_kernel(function: Kernel) -> Kernel:
    """For work on whole frames, during which other threads should run."""
    return _compile(function, nogil=True)


def subroutine(function: Kernel) -> Kernel:
    """For code that only kernels call."""
    return numba.jit(nopython=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def per_row(function: Kernel) -> Kernel:
    """For a subroutine in a loop over rows, where passing the tables would cost the most."""
    return numba.jit(nopython=True, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def inlined(function: Kernel) -> Kernel:
    """For a subroutine that returns an array, which Numba otherwise counts references to."""
    return numba.jit(nopython=True, inline="always", **_OPTIONS)(function)
