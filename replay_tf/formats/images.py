"""Tells which of a dataset's leaves are images."""

import numpy as np

from replay_tf.core.spec.arrays import ArraySpec

_CHANNELS = 1, 3, 4
_MIN_COLOUR_SIDE = 8  # Grid worlds have smaller arrays of this shape, which hold symbols.
_MIN_SIDE = 32


def image_axis(spec: ArraySpec, is_declared: bool = False) -> int | None:
    """Returns the axis of an image's height, counted from the end, or None for any other leaf.

    An image has axes of (height, width, channels) last, or if it is uint8, of (height, width). It
    `is_declared` if the dataset's format calls it an image, and then it may have any size.
    """
    shape = spec.shape
    is_uint8 = spec.dtype == np.uint8
    if len(shape) >= 3 and is_declared:
        return -3
    if len(shape) >= 3 and shape[-1] in _CHANNELS and spec.dtype.kind in "uf":
        return -3 if min(shape[-3:-1]) >= (_MIN_COLOUR_SIDE if is_uint8 else _MIN_SIDE) else None
    return -2 if is_uint8 and len(shape) >= 2 and min(shape[-2:]) >= _MIN_SIDE else None
