"""Decodes many images in one call, which does not hold the GIL."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf


def decoded_images(files: Any, channels: int, dtype: Any, as_pillow: bool = False) -> np.ndarray:
    """TensorFlow's default rounds a JPEG otherwise than Pillow, and each format has its own."""
    return np.asarray(_decoder(channels, np.dtype(dtype), as_pillow)(tf.constant(files)))


@functools.cache
def _decoder(channels: int, dtype: np.dtype, as_pillow: bool) -> Callable:
    def decode(file: tf.Tensor) -> tf.Tensor:
        if as_pillow:
            return tf.io.decode_jpeg(file, channels, dct_method="INTEGER_ACCURATE")
        return tf.io.decode_image(file, channels, dtype, expand_animations=False)

    @tf.function(autograph=False)
    def decode_all(files: tf.Tensor) -> tf.Tensor:
        return tf.map_fn(decode, files, fn_output_signature=tf.as_dtype(dtype))

    return decode_all.get_concrete_function(tf.TensorSpec([None], tf.string))
