"""Reads TFRecord files of `tf.train.Example`s, many steps in each op."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core.spec.arrays import ArraySpec, is_float
from replay_tf.formats.errors import blaming
from replay_tf.formats.images import decoded_images
from replay_tf.formats.reader import existing

PLAIN, BYTES, ZLIB, IMAGE = "none", "bytes", "zlib", "image"  # The first three as TFDS says them.
MISMATCH = "a record does not match the dataset's description"


@dataclasses.dataclass(frozen=True)
class Feature:
    """How one leaf lies in a record."""

    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    encoding: str
    values: int  # How many numbers or strings make one step's leaf.
    default: Any = dataclasses.field(default=None, compare=False)  # If a record may lack it.

    @functools.cached_property
    def spec(self) -> ArraySpec:
        return ArraySpec(self.shape, self.dtype)

    @property
    def listed_as(self) -> tf.DType:
        if self.encoding != PLAIN or self.spec.is_string:
            return tf.string
        return tf.float32 if is_float(self.dtype) else tf.int64

    def decoded(self, values: np.ndarray) -> np.ndarray:
        """From [time, values] to [time, *shape]."""
        shape = (len(values), *self.shape)
        if not math.prod(shape):
            return np.zeros(shape, self.dtype)
        if self.encoding == PLAIN:
            return values.astype(self.dtype, copy=False).reshape(shape)
        if self.encoding == IMAGE:
            return self._images(values.ravel()).reshape(shape)
        parts = values.ravel().tolist()
        if self.encoding == ZLIB:
            parts = map(zlib.decompress, parts)
        return np.frombuffer(b"".join(parts), self.dtype).reshape(shape)

    def _images(self, files: np.ndarray) -> np.ndarray:
        # TFDS keeps the four bytes of a float32 as the channels of a PNG.
        stored = (4, np.uint8) if self.dtype == np.float32 else (self.shape[-1], self.dtype)
        images = decoded_images(files, *stored).view(self.dtype)
        if images.shape[1:] != self.shape[-3:]:
            raise ValueError(f"{self.key} has images of {images.shape[1:]}, not {self.shape}")
        return images


def records_in(file: str, batch_size: int) -> Iterator[tf.Tensor]:
    options = tf.data.Options()
    options.autotune.enabled = False  # Or it would read ahead as far as memory allows.
    records = tf.data.TFRecordDataset(existing(file))
    with blaming(file, "it is cut short, or a record fails its checksum"):
        yield from records.batch(batch_size).with_options(options)


def parser(features: Iterable[Feature]) -> Callable[[tf.Tensor], dict[str, tuple]]:
    """For a batch of records. By key, it gives all their values and where each record's start."""
    wanted = {feature.key: tf.io.RaggedFeature(feature.listed_as) for feature in features}

    @tf.function(autograph=False)
    def parse(records: tf.Tensor) -> dict[str, tuple]:
        parsed = tf.io.parse_example(records, wanted)
        return {key: (ragged.values, ragged.row_splits) for key, ragged in parsed.items()}

    traced = parse.get_concrete_function(tf.TensorSpec([None], tf.string))
    return lambda records: {
        key: (values.numpy(), starts.numpy()) for key, (values, starts) in traced(records).items()
    }
