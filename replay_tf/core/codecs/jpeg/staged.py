"""Staged frames that are stored as JPEGs, whatever codec the others get."""

import io

import numpy as np
from xxhash import xxh3_128_digest

from replay_tf.core.codecs.codec import UNCOMPRESSED, Encoded, StagedFrame
from replay_tf.core.codecs.jpeg.stored import LIKE_PILLOW, StoredJpeg
from replay_tf.core.jit.structs import locate_array
from replay_tf.core.spec.arrays import ArraySpec

_LONGEST_SIDE = 65_500
_SHORTEST_SIDE = 8
# With a seed of its own, an image that may lose detail never stands for an exact leaf's frame.
_SEED = 4


class StagedJpeg(StagedFrame):
    """A frame that has its own digest and payload, in place of those of its `data`."""

    __slots__ = ()

    def digest(self) -> bytes:
        raise NotImplementedError

    def encode_itself(self) -> Encoded:
        raise NotImplementedError


class StagedFile(StagedJpeg):
    """A frame that arrives as a JPEG, in `files[index]`, and has no pixels here."""

    __slots__ = ("_codec", "_files", "_index")

    def __init__(self, files: np.ndarray, index: int, codec: StoredJpeg) -> None:
        super().__init__(np.zeros(0, np.uint8), np.zeros(0, np.uint8))
        self._files = files
        self._index = index
        self._codec = codec

    def digest(self) -> bytes:
        return self._codec.digest(self._files[self._index])

    def encode_itself(self) -> Encoded:
        file = self._files[self._index]
        return locate_array(np.frombuffer(file, np.uint8)), len(file), self._codec


class StagedImage(StagedJpeg):
    """A frame of pixels, from which a JPEG is made if it is new."""

    __slots__ = ("_pixels", "_quality")

    def __init__(
        self, data: np.ndarray, payload: np.ndarray, shape: tuple[int, ...], quality: int
    ) -> None:
        super().__init__(data, payload)
        self._pixels = data.reshape(shape)
        self._quality = quality

    def digest(self) -> bytes:
        return xxh3_128_digest(self.data, _SEED)

    def encode_itself(self) -> Encoded:
        from PIL import Image

        file = io.BytesIO()
        Image.fromarray(self._pixels).save(file, "JPEG", quality=self._quality)
        length = file.tell()
        if length >= self.size:
            return self.address, self.size, UNCOMPRESSED
        self.payload[:length] = file.getbuffer()
        return self.payload_address, length, LIKE_PILLOW


def image_shape(frame: ArraySpec) -> tuple[int, ...] | None:
    """Returns a frame's shape as a grey or RGB image, or None if it is to stay exact.

    Where channels or images come first, they lie one below the other in the JPEG.
    """
    shape = frame.shape[:-1] if frame.shape[-1:] == (1,) else frame.shape
    channels = (3,) if len(shape) > 2 and shape[-1] == 3 else ()
    sides = shape[: len(shape) - len(channels)]
    if frame.dtype != np.uint8 or len(sides) < 2 or min(sides[-2:]) < _SHORTEST_SIDE:
        return None
    height = int(np.prod(sides[:-1]))
    width = sides[-1]
    return (height, width, *channels) if max(height, width) <= _LONGEST_SIDE else None
