"""Resizes grey screens by averaging over areas, as the standard Atari preprocessing does."""

import functools

import numpy as np

from replay_tf.core.jit.decorators import kernel


def shrink(screen: np.ndarray, size: int) -> np.ndarray:
    """Returns a frame of `size` x `size`, whose pixels are the rounded means of what they cover."""
    rows, row_weights = _overlaps(screen.shape[0], size)
    columns, column_weights = _overlaps(screen.shape[1], size)
    frame = np.empty((size, size), np.uint8)
    line = np.empty(screen.shape[1], np.int32)
    _average(screen, rows, row_weights, columns, column_weights, line, frame)
    return frame


@functools.cache
def _overlaps(length: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the old pixels that each new one covers along an axis, and how much of each.

    In the units used here an old pixel is `size` long and a new one `length`, so all is whole.
    """
    new = np.arange(size)[:, None] * length
    old = np.arange(length) * size
    overlaps = (np.minimum(new + length, old + size) - np.maximum(new, old)).clip(0)
    pixels = np.argsort(-overlaps)[:, : np.count_nonzero(overlaps, axis=1).max()]
    return pixels.astype(np.uint32), np.take_along_axis(overlaps, pixels, 1).astype(np.int32)


@kernel
def _average(
    screen: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
    line: np.ndarray,
    frame: np.ndarray,
) -> None:
    for y in range(frame.shape[0]):
        # `line` gets the weighted sum of the screen's rows, and then its columns are summed.
        for x in range(len(line)):
            line[x] = 0
        for tap in range(rows.shape[1]):
            row = rows[y, tap]
            weight = row_weights[y, tap]
            for x in range(len(line)):
                line[x] += weight * screen[row, x]
        for x in range(frame.shape[1]):
            total = 0
            for tap in range(columns.shape[1]):
                total += column_weights[x, tap] * line[columns[x, tap]]
            frame[y, x] = np.rint(total / screen.size)
