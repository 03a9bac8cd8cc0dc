"""Reads TFRecord files and decodes what they hold, many steps in each TensorFlow op."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike

from replay_tf.core.spec.arrays import ArraySpec, is_float
from replay_tf.formats.errors import parsing, require_file

# These are the encodings of a feature. TFDS has the same names for the first three.
PLAIN, BYTES, ZLIB, IMAGE = "none", "bytes", "zlib", "image"
RECORD_MISMATCH = "a record does not match the dataset's description"

# It maps a feature's key to its values in a batch of records, and the offset of each record's.
ParsedBatch = dict[str, tuple[np.ndarray, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Feature:
    """The description of how one leaf is stored in a `tf.train.Example`."""

    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    encoding: str
    values_per_step: int  # One step's leaf takes this many numbers or strings of the record.
    default: ArrayLike | None = dataclasses.field(default=None, compare=False)

    @functools.cached_property
    def spec(self) -> ArraySpec:
        return ArraySpec(self.shape, self.dtype)

    @property
    def stored_dtype(self) -> tf.DType:
        """Says which of an example's three kinds of list holds the values."""
        if self.encoding != PLAIN or self.spec.is_string:
            return tf.string
        return tf.float32 if is_float(self.dtype) else tf.int64

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Turns stored values of [time, values_per_step] into the leaf, of [time, *shape]."""
        shape = (len(values), *self.shape)
        if not math.prod(shape):
            return np.zeros(shape, self.dtype)
        if self.encoding == PLAIN:
            return values.astype(self.dtype, copy=False).reshape(shape)
        if self.encoding == IMAGE:
            return self._decode_images(values.ravel()).reshape(shape)
        strings = values.ravel().tolist()
        if self.encoding == ZLIB:
            strings = map(zlib.decompress, strings)
        return np.frombuffer(b"".join(strings), self.dtype).reshape(shape)

    def _decode_images(self, files: np.ndarray) -> np.ndarray:
        if self.dtype == np.float32:  # TFDS keeps a float's four bytes as the channels of a PNG.
            images = decode_images(files, 4, np.uint8).view(np.float32)
        else:
            images = decode_images(files, self.shape[-1], self.dtype)
        if images.shape[1:] != self.shape[-3:]:
            raise ValueError(f"{self.key} has images of {images.shape[1:]}, not {self.shape}")
        return images


def read_records(file: str, batch_size: int, skip: int = 0, count: int = -1) -> Iterator[tf.Tensor]:
    """Yields a TFRecord file's records in batches: after `skip` of them, `count` or all others."""
    options = tf.data.Options()
    options.autotune.enabled = False  # Otherwise it reads ahead as far as memory allows.
    records = tf.data.TFRecordDataset(require_file(file)).skip(skip).take(count)
    with parsing(file, "it is cut short, or a record fails its checksum"):
        yield from records.batch(batch_size).with_options(options)


def make_parser(features: Iterable[Feature]) -> Callable[[tf.Tensor], ParsedBatch]:
    """Returns a function that extracts these features from a batch of serialized examples."""
    wanted = {feature.key: tf.io.RaggedFeature(feature.stored_dtype) for feature in features}

    @tf.function(autograph=False)
    def parse(records: tf.Tensor) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
        parsed = tf.io.parse_example(records, wanted)
        return {key: (ragged.values, ragged.row_splits) for key, ragged in parsed.items()}

    traced = parse.get_concrete_function(tf.TensorSpec([None], tf.string))
    return lambda records: {
        key: (values.numpy(), offsets.numpy()) for key, (values, offsets) in traced(records).items()
    }


def decode_images(
    files: ArrayLike, channels: int, dtype: DTypeLike, like_pillow: bool = False
) -> np.ndarray:
    """Decodes many images of one size in one call, which does not hold the GIL.

    TensorFlow's default rounds a JPEG differently from Pillow. A dataset whose own library uses
    Pillow needs `like_pillow` to get the same pixels.
    """
    return np.asarray(_image_decoder(channels, np.dtype(dtype), like_pillow)(tf.constant(files)))


@functools.cache
def _image_decoder(channels: int, dtype: np.dtype, like_pillow: bool) -> Callable:
    def decode(file: tf.Tensor) -> tf.Tensor:
        if like_pillow:
            return tf.io.decode_jpeg(file, channels, dct_method="INTEGER_ACCURATE")
        return tf.io.decode_image(file, channels, dtype, expand_animations=False)

    @tf.function(autograph=False)
    def decode_all(files: tf.Tensor) -> tf.Tensor:
        return tf.map_fn(decode, files, fn_output_signature=tf.as_dtype(dtype))

    return decode_all.get_concrete_function(tf.TensorSpec([None], tf.string))
