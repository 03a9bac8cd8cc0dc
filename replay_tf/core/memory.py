"""Arrays that take memory only where they are written, and give it back when they are dropped.

They are mapped straight from the system, since malloc would keep freed arrays resident.
"""

import contextlib
import math
import mmap

import numpy as np
from numpy.typing import DTypeLike

from replay_tf.core.jit.structs import locate_array

ALIGNMENT = 64  # TensorFlow adopts an array without a copy only if it is aligned to this.
_SMALLEST_MAPPING = 1 << 15
_HUGE_PAGE = 1 << 21


def lazy_zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Returns an array of zeros, which is mapped unless it is small."""
    size = math.prod(shape if isinstance(shape, tuple) else (shape,)) * np.dtype(dtype).itemsize
    if size < _SMALLEST_MAPPING:
        return np.zeros(shape, dtype)
    return np.frombuffer(new_mapping(size), dtype).reshape(shape)


def new_mapping(size: int) -> mmap.mmap:
    """Maps zeros in small pages, so that a byte that is written does not take a huge one."""
    try:
        mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"could not allocate {size:,} bytes: {error}") from error
    _advise(mapping, "MADV_NOHUGEPAGE", 0, size)
    return mapping


def bytes_to_fill(size: int) -> np.ndarray:
    """Returns bytes that will all be written, in as many huge pages as lie wholly within them."""
    mapping = new_mapping(size + _HUGE_PAGE)
    array = np.frombuffer(mapping, np.uint8)
    start = -locate_array(array) % _HUGE_PAGE
    _advise(mapping, "MADV_HUGEPAGE", start, size - size % _HUGE_PAGE)
    return array[start : start + size]


def huge_paged(size: int) -> np.ndarray:
    """Returns aligned bytes that will be written again and again, in huge pages unless few."""
    if size < _HUGE_PAGE // 2:
        return aligned(lazy_zeros(size + ALIGNMENT), size)
    return bytes_to_fill(size + -size % _HUGE_PAGE)[:size]


def aligned(array: np.ndarray, size: int) -> np.ndarray:
    """Returns the first `size` bytes of an array that start at a multiple of ALIGNMENT."""
    start = -locate_array(array) % ALIGNMENT
    return array[start : start + size]


def padded(size: int) -> int:
    """Rounds a size up to a multiple of ALIGNMENT."""
    return size + -size % ALIGNMENT


def grown(array: np.ndarray, length: int, used: int) -> np.ndarray:
    """Returns an array of `length` items: a copy of the first `used`, and then zeros."""
    larger = lazy_zeros(length, array.dtype)
    larger[:used].view(np.uint8)[:] = array[:used].view(np.uint8)  # Field by field is slower.
    return larger


def power_of_two(at_least: float) -> int:
    return 1 << (max(math.ceil(at_least), 1) - 1).bit_length()


def _advise(mapping: mmap.mmap, advice: str, start: int, size: int) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Only Linux takes this advice.
        mapping.madvise(getattr(mmap, advice), start, size)
