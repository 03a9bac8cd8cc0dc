"""Arrays that take memory only where they are written, and give it back when dropped."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np

from replay_tf.core.jit.structs import locate_array

ALIGNMENT = 64  # TensorFlow adopts an array without a copy only if it is aligned to this.
_SMALLEST_MAPPING = 1 << 15
_HUGE_PAGE = 1 << 21


def lazy_zeros(shape: int | tuple[int, ...], dtype: Any = np.uint8) -> np.ndarray:
    """Zeros mapped straight from the system: malloc would keep freed arrays resident."""
    size = math.prod(shape if isinstance(shape, tuple) else (shape,)) * np.dtype(dtype).itemsize
    if size < _SMALLEST_MAPPING:
        return np.zeros(shape, dtype)
    return np.frombuffer(_mapping(size, "MADV_NOHUGEPAGE"), dtype).reshape(shape)


def mapped_zeros(size: int) -> np.ndarray:
    """Bytes that are a whole mapping, however few."""
    return np.frombuffer(_mapping(size, "MADV_NOHUGEPAGE"), np.uint8)


def huge_paged(size: int) -> np.ndarray:
    """Aligned bytes that will all be written again and again."""
    if size < _HUGE_PAGE // 2:
        return aligned(lazy_zeros(size + ALIGNMENT), size)
    mapping = _mapping(size + 2 * _HUGE_PAGE, "MADV_HUGEPAGE")
    return aligned(np.frombuffer(mapping, np.uint8), size, _HUGE_PAGE)


def bytes_to_fill(size: int) -> np.ndarray:
    """Bytes that are about to be written, in as many huge pages as lie wholly within them."""
    whole = size - size % _HUGE_PAGE
    mapping = _mapping(size + _HUGE_PAGE, "MADV_NOHUGEPAGE")
    array = np.frombuffer(mapping, np.uint8)
    start = -locate_array(array) % _HUGE_PAGE
    _advise(mapping, "MADV_HUGEPAGE", start, whole)
    return array[start : start + size]


def aligned(array: np.ndarray, size: int, alignment: int = ALIGNMENT) -> np.ndarray:
    """The first `size` bytes of `array` that start at a multiple of `alignment`."""
    start = -locate_array(array) % alignment
    return array[start : start + size]


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def grown(array: np.ndarray, length: int, used: int) -> np.ndarray:
    larger = lazy_zeros(length, array.dtype)
    larger[:used].view(np.uint8)[:] = array[:used].view(np.uint8)  # Faster than field by field.
    return larger


def power_of_two(at_least: float) -> int:
    return 1 << (max(math.ceil(at_least), 1) - 1).bit_length()


def _mapping(size: int, advice: str) -> mmap.mmap:
    try:
        mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"could not allocate {size:,} bytes: {error}") from error
    _advise(mapping, advice, 0, size)
    return mapping


def _advise(mapping: mmap.mmap, advice: str, start: int, size: int) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Only Linux takes this advice.
        mapping.madvise(getattr(mmap, advice), start, size)
