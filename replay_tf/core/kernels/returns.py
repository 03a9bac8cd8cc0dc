"""Discounted sums of rewards."""

from typing import Any

import numpy as np

from replay_tf.core.kernels.blocks import OLDEST, Rows, row_at
from replay_tf.core.kernels.jit import kernel, subroutine
from replay_tf.core.kernels.rows import BEGINS, IS_BOUNDARY, IS_TERMINAL, flags_at
from replay_tf.core.kernels.starts import has_successor
from replay_tf.core.kernels.trees import cell_of
from replay_tf.core.kernels.vectors import load1, load_float32, load_float64

# How a number is stored in a row. A field is (offset, bytes, one of these).
UNSIGNED, SIGNED, FLOAT, BFLOAT = range(4)


@subroutine
def _number(row: Any, field: tuple[int, int, int]) -> float:
    offset, size, kind = field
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


@kernel
def episode_returns(
    rows: Rows,
    reward: tuple[int, int, int],
    discount: tuple[int, int, int],
    gamma: float,
    firsts: np.ndarray,
    known: np.ndarray,
    tags: np.ndarray,
    keys: np.ndarray,
    returns: np.ndarray,
    truncated: np.ndarray,
) -> None:
    """Looks up returns in the steps' cells of `known`, working out an episode on a miss.

    A tag is twice (position + 1), plus 1 if the episode was truncated.
    """
    for sample in range(len(keys)):
        position, stream = divmod(keys[sample], len(rows.cursors))
        cell = cell_of(firsts, stream, position)
        if tags[cell] >> 1 != position + 1:
            step = position
            while has_successor(rows, stream, step):
                step += 1
            if flags_at(rows, stream, step) & IS_BOUNDARY:
                step -= 1
            cut_short = not flags_at(rows, stream, step) & IS_TERMINAL
            total = 0.0
            while step >= rows.cursors[stream, OLDEST]:
                row = row_at(rows, stream, step)
                total = _number(row, reward) + gamma * _number(row, discount) * total
                known[cell_of(firsts, stream, step)] = total
                tags[cell_of(firsts, stream, step)] = 2 * (step + 1) + cut_short
                if load1(row, 0) & BEGINS:
                    break
                step -= 1
        returns[sample] = known[cell]
        truncated[sample] = tags[cell] & 1


@kernel
def sum_rewards(
    rows: np.ndarray,
    lengths: np.ndarray,
    reward: tuple[int, int, int],
    discount: tuple[int, int, int],
    gamma: float,
    totals: np.ndarray,
) -> None:
    """Sums each part of the rewards in rows[sample, :length]. It rounds as TF-Agents does."""
    real = totals.dtype.type
    offset, size, kind = reward
    for sample in range(len(lengths)):
        for part in range(totals.shape[1]):
            field, last = (offset + part * size, size, kind), lengths[sample] - 1
            total = real(_number(rows[sample, last], field))
            for time in range(last - 1, -1, -1):
                row = rows[sample, time]
                kept = real(gamma) * real(_number(row, discount))
                total = total * kept + real(_number(row, field))
            totals[sample, part] = total


@kernel
def multiply_discounts(
    rows: np.ndarray,
    lengths: np.ndarray,
    discount: tuple[int, int, int],
    gamma: float,
    products: np.ndarray,
) -> None:
    for sample in range(len(lengths)):
        product = _number(rows[sample, 0], discount)
        for time in range(1, lengths[sample]):
            product *= gamma * _number(rows[sample, time], discount)
        products[sample, 0] = product
