"""Tells which of a dataset's leaves are images, and resizes them."""

import math

import numpy as np
import tensorflow as tf

from replay_tf.core.errors import DatasetError
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.formats.reader import Values

Size = tuple[int, int]  # A height and a width.

_MAX_CHANNELS = 4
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
    if len(shape) >= 3 and 0 < shape[-1] <= _MAX_CHANNELS and spec.dtype.kind in "uf":
        return -3 if min(shape[-3:-1]) >= (_MIN_COLOUR_SIDE if is_uint8 else _MIN_SIDE) else None
    return -2 if is_uint8 and len(shape) >= 2 and min(shape[-2:]) >= _MIN_SIDE else None


def as_pixels(images: Values) -> np.ndarray:
    """Decodes images that are still JPEGs. If one is damaged, it raises ValueError."""
    try:
        return np.asarray(images)
    except DatasetError as error:  # As such it would pass for one that names its file already.
        raise ValueError(error) from error


def resized_spec(spec: ArraySpec, axis: int, size: Size) -> ArraySpec:
    """Returns the spec of images whose height, which is at `axis`, and width become `size`."""
    return ArraySpec((*spec.shape[:axis], *size, *spec.shape[axis:][2:]), spec.dtype)


def resize_images(images: Values, axis: int, size: Size) -> np.ndarray:
    """Resizes images bilinearly, with antialiasing. Integers are rounded to the nearest."""
    pixels = as_pixels(images)
    outer, (height, width, *channels) = pixels.shape[:axis], pixels.shape[axis:]
    batch = pixels.reshape(math.prod(outer), height, width, math.prod(channels))
    resized = tf.image.resize(batch, size, tf.image.ResizeMethod.BILINEAR, antialias=True)
    if pixels.dtype.kind in "iu":
        resized = tf.saturate_cast(tf.round(resized), pixels.dtype)
    return np.asarray(resized, pixels.dtype).reshape(*outer, *size, *channels)
