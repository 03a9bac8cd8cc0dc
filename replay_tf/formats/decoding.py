"""Reads TFRecord files and decodes what they hold, many steps in each TensorFlow op."""

import dataclasses
import functools
import io
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike
from PIL import Image

from replay_tf.core import limits
from replay_tf.core.codecs.jpeg.files import JpegFiles, is_jpeg, jpeg_size
from replay_tf.core.spec.arrays import ArraySpec, is_float
from replay_tf.formats.errors import parsing, require_file
from replay_tf.formats.images import Size
from replay_tf.formats.reader import Values

# These are the encodings of a feature. TFDS has the same names for the first three.
PLAIN, BYTES, ZLIB, IMAGE = "none", "bytes", "zlib", "image"
RECORD_MISMATCH = "a record does not match the dataset's description"
UNREADABLE_RECORD = "it is cut short, or a record fails its checksum"
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"  # The width and the height follow it.
_OTHER_FORMATS = "BMP", "GIF", "WEBP"  # TensorFlow decodes these too, the last in later versions.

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
    like_pillow: bool = False  # Whether its JPEGs are rounded as Pillow does it.
    has_size: bool = True  # If not, the height and width in its shape are only a guess.

    @functools.cached_property
    def spec(self) -> ArraySpec:
        return ArraySpec(self.shape, self.dtype)

    @functools.cached_property
    def is_of_steps(self) -> bool:
        """Says whether each step has a value, rather than the episode one for all."""
        return self.key.startswith("steps/")

    @property
    def stored_dtype(self) -> tf.DType:
        """Says which of an example's three kinds of list holds the values."""
        if self.encoding != PLAIN or self.spec.is_string:
            return tf.string
        return tf.float32 if is_float(self.dtype) else tf.int64

    def decode(self, values: np.ndarray) -> Values:
        """Turns stored values of [time, values_per_step] into the leaf, of [time, *shape]."""
        shape = (len(values), *self.shape)
        if not math.prod(shape):
            return np.zeros(shape, self.dtype)
        if self.encoding == PLAIN:
            return values.astype(self.dtype, copy=False).reshape(shape)
        if self.encoding == IMAGE:
            files = values.reshape(len(values), *self.shape[:-3])
            return read_images(files, self.spec, self.like_pillow)
        strings = values.ravel().tolist()
        if self.encoding == ZLIB:
            strings = map(zlib.decompress, strings)
        return np.frombuffer(b"".join(strings), self.dtype).reshape(shape)


def read_records(file: str, batch_size: int, skip: int = 0, count: int = -1) -> Iterator[tf.Tensor]:
    """Yields a TFRecord file's records in batches: after `skip` of them, `count` or all others."""
    options = tf.data.Options()
    options.autotune.enabled = False  # Otherwise it reads ahead as far as memory allows.
    options.experimental_optimization.apply_default_optimizations = False  # They only cost time.
    records = tf.data.TFRecordDataset(require_file(file)).skip(skip).take(count)
    with parsing(file, UNREADABLE_RECORD):
        yield from records.batch(batch_size).with_options(options)


def make_parser(features: Iterable[Feature]) -> Callable[[tf.Tensor], ParsedBatch]:
    """Returns a function that extracts these features from a batch of serialized examples."""
    dtypes = {feature.key: feature.stored_dtype for feature in features}
    keys = tf.constant(list(dtypes), tf.string)
    nothing = tf.constant([], tf.string)

    def parse(records: tf.Tensor) -> ParsedBatch:
        # `tf.io.parse_example` would take longer to wrap the results than this takes to parse.
        parsed = tf.raw_ops.ParseExampleV2(
            serialized=records,
            names=nothing,
            sparse_keys=nothing,
            dense_keys=nothing,
            ragged_keys=keys,
            dense_defaults=[],
            num_sparse=0,
            sparse_types=[],
            ragged_value_types=list(dtypes.values()),
            ragged_split_types=[tf.int64] * len(dtypes),
            dense_shapes=[],
        )
        return {
            key: (values.numpy(), offsets.numpy())
            for key, values, offsets in zip(dtypes, parsed.ragged_values, parsed.ragged_row_splits)
        }

    return parse


def read_images(files: np.ndarray, spec: ArraySpec, like_pillow: bool = False) -> Values:
    """Returns some steps of a leaf from its image files, undecoded if they are all JPEGs.

    Args:
        files: An array of `bytes`, of [time], or of [time, n] if a step has n images.
        spec: The spec of one step. An image in it has two axes, or a third for its channels.
        like_pillow: Whether to round JPEGs as Pillow does, and not as TensorFlow's default does.

    Raises:
        ValueError: If a header claims another size than the spec's, or more than the limit.
    """
    image_shape = spec.shape[files.ndim - 1 :]
    check_image_bytes(image_shape, spec.dtype)
    channels = math.prod(image_shape[2:])
    if spec.dtype == np.uint8 and channels in (1, 3) and all(map(is_jpeg, files.flat)):
        return JpegFiles(files, image_shape, like_pillow)
    for size in map(image_size, files.flat):
        if size != image_shape[:2]:
            expected = "{} by {}".format(*image_shape)
            raise ValueError(f"an image claims {size[0]} by {size[1]} pixels, and not {expected}")
    if spec.dtype == np.float32:  # TFDS keeps a float's four bytes as the channels of a PNG.
        images = decode_images(files.ravel(), 4, np.uint8).view(np.float32)
    else:
        images = decode_images(files.ravel(), channels, spec.dtype, like_pillow)
    return images.reshape(len(files), *spec.shape)


def image_size(file: bytes) -> Size:
    """Returns the size in an image's header, or raises if there is none."""
    if is_jpeg(file):
        return jpeg_size(file)
    if file.startswith(_PNG_START):  # Pillow takes as long to open a small one as we do to load it.
        width, height = struct.unpack_from(">II", file, len(_PNG_START))
    else:
        width, height = Image.open(io.BytesIO(file), formats=_OTHER_FORMATS).size
    return height, width


def check_image_bytes(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Raises ValueError if an image of this shape is empty, or too large to decode."""
    if not 0 < math.prod(shape) * dtype.itemsize <= limits.MAX_FRAME_BYTES:
        raise ValueError(
            f"an image claims {shape[0]} by {shape[1]} pixels; "
            f"the limit is 1 to {limits.MAX_FRAME_BYTES:,} bytes"
        )


def decode_images(
    files: ArrayLike, channels: int, dtype: DTypeLike, like_pillow: bool = False
) -> np.ndarray:
    """Decodes many images of one size in one call, which does not hold the GIL.

    TensorFlow's default rounds a JPEG differently from Pillow. A dataset whose own library uses
    Pillow needs `like_pillow` to get the same pixels.
    """
    decode = _image_decoder(channels, np.dtype(dtype), like_pillow)
    try:
        return np.asarray(decode(tf.constant(files)))
    except tf.errors.InvalidArgumentError as error:
        raise ValueError("an image is damaged, or of a kind that cannot be decoded") from error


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
