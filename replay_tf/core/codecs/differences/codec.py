"""The difference codec, which suits rendered and camera images, and the shapes that it takes."""

import functools
import math
from typing import NamedTuple

import numpy as np

from replay_tf.core.codecs.codec import Codec, Dictionary, StagedFrame
from replay_tf.core.codecs.differences import kernels
from replay_tf.core.codecs.differences.residuals import (
    GREY,
    KINDS,
    RGB,
    RGB_PLANES,
    RGBA,
    SIXTEEN_BIT,
)
from replay_tf.core.spec.arrays import ArraySpec

_MOST_CHANNELS = 16  # A longer last axis is taken for a row of pixels.
NAMES = [f"differences, {kind.name}" for kind in KINDS]


class Differences(Codec):
    """Decodes the payloads of a `Predictor` that has this kind of pixels."""

    dictionary: Dictionary
    spills = False

    def __init__(self, kind: int, dictionary: Dictionary) -> None:
        self._kind = kind
        self.name = NAMES[kind]
        self.dictionary = dictionary
        self.decode = kernels.decoder(kind)

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        pixels = KINDS[self._kind]
        fits = self.dictionary.frame_bytes == size and size % pixels.channels == 0
        return fits and kernels.are_valid(
            payload_refs, self.dictionary.count, size, pixels.planes, pixels.pixel_bytes
        )


# For each codec's name, this has the function that makes it from a dictionary.
DIFFERENCES = {name: functools.partial(Differences, kind) for kind, name in enumerate(NAMES)}


class Predictor(NamedTuple):
    """Encodes images of one shape as differences."""

    kind: int  # An index into KINDS.
    stride: int  # How many bytes back the row above is. If rows are short, it is several rows.

    @classmethod
    def of(cls, spec: ArraySpec) -> "Predictor | None":
        """Returns the predictor for an image of 8-bit or 16-bit integers, and otherwise None."""
        shape = [length for length in spec.shape if length != 1]
        itemsize = spec.dtype.itemsize
        if len(shape) < 2 or itemsize > 2 or spec.dtype.kind not in "biu":
            return None
        channels = shape.pop() if len(shape) > 2 and shape[-1] <= _MOST_CHANNELS else 1
        kind = SIXTEEN_BIT if itemsize == 2 else {3: RGB, 4: RGBA}.get(channels, GREY)
        if kind == GREY and channels == 1 and shape[:-2] == [3]:
            kind = RGB_PLANES
        row_bytes = shape[-1] * channels * itemsize
        stride = row_bytes * math.ceil(kernels.least_stride(KINDS[kind].pixel_bytes) / row_bytes)
        longest = min(spec.nbytes // KINDS[kind].planes // 4, kernels.MAX_STRIDE)
        return cls(kind, stride) if stride <= longest else None

    def codec(self, dictionary: Dictionary) -> Codec:
        """Returns the codec that decodes what it encodes against this dictionary."""
        return dictionary.codec(DIFFERENCES[NAMES[self.kind]])

    def encode(self, frame: StagedFrame, references: np.ndarray, limit: int) -> int:
        """Writes the frame's payload and returns its length, or TOO_LONG if that passes `limit`."""
        return kernels.encoder(self.kind)(
            frame.address, frame.size, self.stride, references, frame.payload_address, limit
        )
