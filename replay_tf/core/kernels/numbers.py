"""Reads a number of any dtype from a row."""

from typing import Any

import numpy as np

from replay_tf.core.kernels.jit import record, subroutine
from replay_tf.core.kernels.vectors import load1, load_float32, load_float64

UNSIGNED, SIGNED, FLOAT, BFLOAT = range(4)
NUMBER = record(offset="i8", size="i8", kind="i8")  # Where and how one is stored in a row.


@subroutine
def number_in(row: Any, number: Any) -> float:
    offset, size, kind = number.offset, number.size, number.kind
    if kind == FLOAT and size > 2:
        return load_float32(row, offset) if size == 4 else load_float64(row, offset)
    bits = 0
    for byte in range(size):
        bits |= load1(row, offset + byte) << 8 * byte
    if kind == UNSIGNED:
        return float(np.uint64(bits))
    if kind == SIGNED:
        return float((bits << 64 - 8 * size) >> 64 - 8 * size)
    digits, top = (10, 31) if kind == FLOAT else (7, 255)
    exponent, fraction = (bits >> digits) & top, (bits & (1 << digits) - 1) / (1 << digits)
    if exponent == top:
        value = np.nan if fraction else np.inf
    else:
        value = (fraction + (exponent > 0)) * 2.0 ** (max(exponent, 1) - top // 2)
    return -value if bits >> 15 else value
