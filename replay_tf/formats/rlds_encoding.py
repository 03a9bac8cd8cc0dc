"""How each leaf is written, so that TFDS gives it back bit for bit."""

import zlib
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue

from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.formats.errors import needing_extra
from replay_tf.formats.records import BYTES, IMAGE, PLAIN, ZLIB

with needing_extra():
    import tensorflow_datasets as tfds

_LEVEL = 1  # Higher ones take several times as long, to save little.


def encoding_of(spec: ArraySpec, is_large: bool) -> str:
    """Plain lists hold strings, float32 and int64. TFDS would round other floats to fit."""
    if spec.is_string or spec.dtype == np.uint32:  # TensorFlow decodes no uint32 from bytes.
        return PLAIN
    if is_large and spec.dtype == np.uint8 and spec.shape[2:] in ((1,), (3,)):
        return IMAGE
    if is_large and (len(spec.shape) > 1 or spec.dtype != np.float32):
        return ZLIB
    return PLAIN if spec.dtype == np.float32 or spec.dtype.kind in "biu" else BYTES


def connector_of(spec: ArraySpec, encoding: str) -> Any:
    if encoding == IMAGE:
        return tfds.features.Image(shape=spec.shape, encoding_format="png")
    if spec.is_string and not spec.shape:
        return tfds.features.Text()
    return tfds.features.Tensor(shape=spec.shape, dtype=spec.dtype, encoding=encoding)


def append(feature: Any, array: np.ndarray, encoding: str) -> int:
    """Adds steps to a `tf.train.Feature`, and returns about how many bytes they take."""
    if encoding == PLAIN and array.dtype == np.float32:
        # Python's floats would change a signalling NaN. Both messages are one field of bytes.
        feature.float_list.MergeFromString(BytesValue(value=array.tobytes()).SerializeToString())
        return array.nbytes
    if encoding == PLAIN and array.dtype != object:
        feature.int64_list.value.extend(array.astype(np.int64).ravel().tolist())
        return array.size * 8
    if encoding == PLAIN:
        strings = array.ravel().tolist()
    elif encoding == IMAGE:
        strings = tf.io.encode_png(array, _LEVEL).numpy().tolist()
    else:
        strings = [array[time : time + 1].tobytes() for time in range(len(array))]
        if encoding == ZLIB:
            strings = [zlib.compress(string, _LEVEL) for string in strings]
    feature.bytes_list.value.extend(strings)
    return sum(map(len, strings)) + 16 * len(strings)
