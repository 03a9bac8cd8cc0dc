"""Rendered and camera images, as what is left after a prediction from nearby pixels or a book."""

import functools
import math
from typing import NamedTuple

import numpy as np

from replay_tf.core.compression.codec import Book, Codec, StagedFrame
from replay_tf.core.kernels import differences
from replay_tf.core.kernels.residuals import GREY, KINDS, RGB, RGB_PLANES, RGBA, WORDS
from replay_tf.core.spec.arrays import ArraySpec

_MOST_CHANNELS = 16  # A longer last axis is a row.
_encoder = functools.cache(differences.encoder)


class _Differences(Codec):
    book: Book
    kind: int
    spills = False

    def __init__(self, book: Book) -> None:
        self.book = book

    def is_sound(self, sources: np.ndarray, size: int) -> bool:
        _, planes, unit = KINDS[self.kind]
        fits = self.book.frame_bytes == size and size % (planes * unit) == 0
        return fits and not differences.count_invalid(sources, self.book.count, size, planes, unit)


def _codec_for(pixels: int) -> type[_Differences]:
    class Differences(_Differences):
        name, kind = f"differences, {KINDS[pixels].name}", pixels
        decode = staticmethod(differences.decoder(pixels))

    return Differences


CODECS = [_codec_for(kind) for kind in range(len(KINDS))]


class Predictor(NamedTuple):
    """Encodes images of one shape."""

    kind: int
    stride: int

    @classmethod
    def of(cls, spec: ArraySpec) -> "Predictor | None":
        """If it is that of an image, in whole numbers of 8 or 16 bits."""
        shape, width = [length for length in spec.shape if length != 1], spec.dtype.itemsize
        if len(shape) < 2 or width > 2 or spec.dtype.kind not in "biu":
            return None
        channels = shape.pop() if len(shape) > 2 and shape[-1] <= _MOST_CHANNELS else 1
        kind = WORDS if width == 2 else {3: RGB, 4: RGBA}.get(channels, GREY)
        if (kind, channels, shape[:-2]) == (GREY, 1, [3]):
            kind = RGB_PLANES
        row = shape[-1] * channels * width
        stride = row * math.ceil(differences.least_stride(KINDS[kind].unit) / row)
        longest = min(spec.nbytes // KINDS[kind].planes // 4, differences.MAX_STRIDE)
        return cls(kind, stride) if stride <= longest else None

    def codec(self, book: Book) -> Codec:
        return book.codec(CODECS[self.kind])

    def encode(self, frame: StagedFrame, references: np.ndarray, limit: int) -> int:
        """As `Codec.encode`."""
        where = frame.address, frame.size, self.stride
        return _encoder(self.kind)(*where, references, frame.payload_address, limit)
