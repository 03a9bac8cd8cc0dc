"""Keeps an exact running sum of priorities.

A float would keep the rounding error of every priority that has left. So the sum is an array of
int64, with a row for each group of eight exponents. A priority's mantissa is added to its group's
row in three parts of 20 bits, or *limbs*, which leaves room for any number of priorities.
"""

import numpy as np

from replay_tf.core.jit.decorators import inline_subroutine
from replay_tf.core.jit.vectors import load8

_GROUPS = (1023 + 128) // 8 + 1  # Priorities are below 2**128.
_LIMBS, _LIMB_BITS = 3, 20
_UNITS = np.ldexp(1.0, 8 * np.arange(_GROUPS)[:, None] + _LIMB_BITS * np.arange(_LIMBS) - 1074)


def new_sum() -> np.ndarray:
    return np.zeros((_GROUPS, _LIMBS), np.int64)


def value_of(total: np.ndarray) -> float:
    return float((total * _UNITS).sum())


@inline_subroutine
def accumulate(total: np.ndarray, row: np.ndarray, offset: int, sign: int) -> None:
    """Adds the float64 at row[offset], or with a `sign` of -1 takes it away."""
    bits = load8(row, offset)
    exponent, mantissa = (bits >> 52) & 0x7FF, bits & ((1 << 52) - 1)
    if exponent:  # A normal float has a leading 1 that is not stored.
        exponent -= 1
        mantissa |= 1 << 52
    mantissa <<= exponent & 7
    for limb in range(_LIMBS):
        part = (mantissa >> limb * _LIMB_BITS) & ((1 << _LIMB_BITS) - 1)
        total[exponent >> 3, limb] += sign * part
