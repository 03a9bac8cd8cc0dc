"""JPEG files on their way from a dataset into a buffer, and out again, without being decoded."""

import copy
import ctypes
import math

import numpy as np
from numpy.typing import DTypeLike

from replay_tf.core import limits
from replay_tf.core.codecs.decoding import decoded_frames
from replay_tf.core.codecs.jpeg import header
from replay_tf.core.codecs.jpeg.stored import LIKE_PILLOW, LIKE_TENSORFLOW, StoredJpeg
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.spec.layout import Leaf


class JpegFiles:
    """Stands for an array of uint8 images. `Buffer.extend` takes it in place of that array.

    `np.asarray` decodes it, and raises `DatasetError` if a file is damaged.

    Args:
        files: An array of `bytes`, whose first axis is time.
        image_shape: The height, width and channels (1 or 3) that each is decoded to.
        like_pillow: Whether to round as Pillow does, rather than as TensorFlow's default does.

    Raises:
        ValueError: A file is no JPEG, is cut short or too long, or claims another size.
    """

    dtype = np.dtype(np.uint8)

    def __init__(
        self, files: np.ndarray, image_shape: tuple[int, ...], like_pillow: bool = False
    ) -> None:
        self.files = files
        self.image_shape = tuple(image_shape)
        self.like_pillow = like_pillow
        for file in files.flat:
            _check(file, self.image_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.files.shape + self.image_shape

    @property
    def nbytes(self) -> int:
        """The size of the files."""
        return sum(map(len, self.files.flat))

    @property
    def codec(self) -> StoredJpeg:
        return LIKE_PILLOW if self.like_pillow else LIKE_TENSORFLOW

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, steps: slice) -> "JpegFiles":
        return self.with_files(self.files[steps])

    def with_files(self, files: np.ndarray) -> "JpegFiles":
        """Returns images like these from other files, which must have been checked already."""
        others = copy.copy(self)
        others.files = files
        return others

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        frames = Payloads.of([(file, self.codec) for file in self.files.flat])
        size = math.prod(self.image_shape)
        portions = [np.empty((0, size), np.uint8), *decoded_frames(frames, size)]
        return np.concatenate(portions, dtype=dtype).reshape(self.shape)

    def suits(self, leaf: Leaf) -> bool:
        """Tells whether these are steps of a leaf that keeps each of the images as one frame."""
        return (
            leaf.is_compressed
            and (leaf.spec.shape, leaf.spec.dtype) == (self.shape[1:], self.dtype)
            and leaf.frame_bytes * leaf.channels == math.prod(self.image_shape)
            and (leaf.added_slices == leaf.channels or leaf.storage == 0)
        )


def is_jpeg(file: bytes) -> bool:
    return file.startswith(b"\xff\xd8\xff")


def jpeg_size(file: bytes) -> tuple[int, int]:
    """Returns the height and the width in a JPEG's header, or raises a ValueError."""
    height, width = header.height_and_width(np.frombuffer(file, np.uint8))
    if not (height and width):
        raise ValueError("an image is no JPEG, or its header is damaged")
    return height, width


def stored_files(frames: Payloads, image_shape: tuple[int, ...]) -> list[tuple[bytes, bool] | None]:
    """Returns `(file, like_pillow)` for each frame that is a JPEG of this height and width.

    Other frames give None. The list is flat, whatever shape the payload refs have.
    """
    frames.check()
    found: list[tuple[bytes, bool] | None] = []
    for address, length, number in frames.payload_refs.ravel().tolist():
        codec = frames.codecs[number]
        file = ctypes.string_at(address, length) if isinstance(codec, StoredJpeg) else None
        fits = file is not None and jpeg_size(file) == image_shape[:2]
        found.append((file, codec is LIKE_PILLOW) if file and fits else None)
    return found


def _check(file: bytes, image_shape: tuple[int, ...]) -> None:
    height, width = jpeg_size(file)
    if (height, width) != image_shape[:2]:
        expected = "{} by {}".format(*image_shape)
        raise ValueError(f"a JPEG claims {height} by {width} pixels, and not {expected}")
    if len(file) > limits.MAX_STRING_BYTES:
        raise ValueError(
            f"a JPEG has {len(file):,} bytes; the limit is {limits.MAX_STRING_BYTES:,}"
        )
    if not header.has_end(np.frombuffer(file, np.uint8)):
        raise ValueError("a JPEG is cut short")
