"""Reads a number of any dtype from a row, and writes a float of any dtype."""

import math

import numpy as np

from replay_tf.core.jit.decorators import Record, record, subroutine
from replay_tf.core.jit.vectors import load1, load_float32, load_float64, store1

UNSIGNED, SIGNED, FLOAT, BFLOAT = range(4)
NUMBER = record(offset="i8", size="i8", kind="i8")  # Where and how a number is stored in a row.
# For each 16-bit float: the bits of its fraction, and its largest exponent field.
_FLOAT16, _BFLOAT16 = (10, 31), (7, 255)


def kind_of_float(dtype: np.dtype) -> int:
    return FLOAT if dtype.kind == "f" else BFLOAT


@subroutine
def number_in(row: np.ndarray, number: Record) -> float:
    """Returns the value that a NUMBER points at in a row."""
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
    digits, top = _FLOAT16 if kind == FLOAT else _BFLOAT16
    exponent = (bits >> digits) & top
    fraction = (bits & (1 << digits) - 1) / (1 << digits)
    if exponent == top:
        value = np.nan if fraction else np.inf
    else:
        value = (fraction + 1 if exponent else fraction) * 2.0 ** (max(exponent, 1) - top // 2)
    return -value if bits >> 15 else value


@subroutine
def _rounded_to_16_bits(value: float, digits: int, top: int) -> int:
    """Returns the bits of the nearest 16-bit float, or of the even one in a tie."""
    infinity = top << digits
    sign = 1 << 15 if math.copysign(1.0, value) < 0 else 0
    if not math.isfinite(value):
        return sign | infinity | (1 << digits - 1 if math.isnan(value) else 0)
    least_exponent = 1 - top // 2
    exponent = max(math.frexp(value)[1] - 1, least_exponent) if value else least_exponent
    mantissa = int(np.rint(math.ldexp(abs(value), digits - exponent)))
    return sign | min((exponent - least_exponent << digits) + mantissa, infinity)


@subroutine
def store_float(out: np.ndarray, number: int, size: int, kind: int, value: float) -> None:
    """Writes `value` as element `number` of the bytes `out`, which are floats of `size` bytes."""
    if size == 8:
        bits = np.float64(value).view(np.int64)
    elif size == 4:
        bits = np.int64(np.float32(value).view(np.int32))
    else:
        digits, top = _FLOAT16 if kind == FLOAT else _BFLOAT16
        bits = _rounded_to_16_bits(value, digits, top)
    for byte in range(size):
        store1(out, number * size + byte, bits >> 8 * byte)
