"""Resizes grey screens by averaging over areas, as the standard Atari preprocessing does."""

import numpy as np

from replay_tf.core.jit.decorators import kernel


class Shrinker:
    """Each new pixel is the rounded mean of the rectangle that it covers."""

    def __init__(self, screen_shape: tuple[int, int], size: int) -> None:
        height, width = screen_shape
        self._size = size
        self._taps = (*_taps(height, size), *_taps(width, size))
        self._line = np.empty(width, np.int32)

    def __call__(self, screen: np.ndarray) -> np.ndarray:
        frame = np.empty((self._size, self._size), np.uint8)
        _average(screen, *self._taps, self._line, frame)
        return frame


def _taps(length: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each new pixel along an axis: old pixels, and how many `size`-ths of each it covers."""
    new, old = np.arange(size)[:, None] * length, np.arange(length) * size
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
        for x in range(len(line)):
            line[x] = 0
        for tap in range(rows.shape[1]):
            row, weight = rows[y, tap], row_weights[y, tap]
            for x in range(len(line)):
                line[x] += weight * screen[row, x]
        for x in range(frame.shape[1]):
            total = 0
            for tap in range(columns.shape[1]):
                total += column_weights[x, tap] * line[columns[x, tap]]
            frame[y, x] = np.rint(total / screen.size)
