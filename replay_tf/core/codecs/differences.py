"""Rendered and camera images, as what is left after a prediction from nearby pixels or a dictionary."""

import functools
import math
from typing import NamedTuple

import numpy as np

from replay_tf.core.codecs import difference_kernels
from replay_tf.core.codecs.codec import Codec, Dictionary, StagedFrame
from replay_tf.core.codecs.residuals import GREY, KINDS, RGB, RGB_PLANES, RGBA, WORDS
from replay_tf.core.spec.arrays import ArraySpec

_MOST_CHANNELS = 16  # A longer last axis is a row.
_encoder = functools.cache(difference_kernels.encoder)


class _Differences(Codec):
    dictionary: Dictionary
    kind: int
    spills = False

    def __init__(self, dictionary: Dictionary) -> None:
        self.dictionary = dictionary

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        _, planes, unit = KINDS[self.kind]
        fits = self.dictionary.frame_bytes == size and size % (planes * unit) == 0
        return fits and not difference_kernels.count_invalid(
            payload_refs, self.dictionary.count, size, planes, unit
        )


def _codec_for(pixels: int) -> type[_Differences]:
    class Differences(_Differences):
        name, kind = f"differences, {KINDS[pixels].name}", pixels
        decode = staticmethod(difference_kernels.decoder(pixels))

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
        stride = row * math.ceil(difference_kernels.least_stride(KINDS[kind].unit) / row)
        longest = min(spec.nbytes // KINDS[kind].planes // 4, difference_kernels.MAX_STRIDE)
        return cls(kind, stride) if stride <= longest else None

    def codec(self, dictionary: Dictionary) -> Codec:
        return dictionary.codec(CODECS[self.kind])

    def encode(self, frame: StagedFrame, references: np.ndarray, limit: int) -> int:
        """As `Codec.encode`."""
        where = frame.address, frame.size, self.stride
        return _encoder(self.kind)(*where, references, frame.payload_address, limit)
