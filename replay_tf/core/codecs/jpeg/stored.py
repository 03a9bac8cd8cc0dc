"""The codecs of stored JPEGs, which differ in how they round."""

import functools

import numpy as np
from xxhash import xxh3_128_digest

from replay_tf.core.codecs.codec import Codec
from replay_tf.core.codecs.jpeg import decoder, header
from replay_tf.core.errors import DatasetError
from replay_tf.core.jit.decorators import Kernel
from replay_tf.core.jit.structs import address_of_array


class StoredJpeg(Codec):
    """Decodes JPEG files. It encodes none, since `staged.py` has their payloads ready."""

    spills = False
    is_slow = True

    def __init__(self, name: str, dct_method: str, seed: int) -> None:
        self.name = name
        self._dct_method = dct_method
        self._seed = seed

    @property
    def decode(self) -> Kernel | None:
        """The compiled decoder. TensorFlow is loaded only once a buffer holds such a frame."""
        return decoder.decode if decoder.is_linked() else None

    @property
    def dictionary_address(self) -> int:
        return address_of_array(self._settings) if self.decode else 0

    def digest(self, file: bytes) -> bytes:
        """Returns what a file is stored under. To hash its pixels would mean decoding it."""
        return xxh3_128_digest(file, self._seed)

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        return header.all_fit(payload_refs, size)

    def decompress(self, payload: bytes, size: int) -> bytes:
        import tensorflow as tf

        height, width = header.height_and_width(np.frombuffer(payload, np.uint8))
        try:
            image = tf.io.decode_jpeg(
                payload, size // (height * width), dct_method=self._dct_method
            )
        except tf.errors.InvalidArgumentError:
            raise DatasetError("a JPEG is damaged") from None
        return image.numpy().tobytes()

    @functools.cached_property
    def _settings(self) -> np.ndarray:
        return decoder.new_settings(self._dct_method)


# Strings are hashed with the seed 1, and images that are yet to be made JPEGs with 4.
LIKE_TENSORFLOW = StoredJpeg("jpeg-fast", "INTEGER_FAST", seed=2)
LIKE_PILLOW = StoredJpeg("jpeg-accurate", "INTEGER_ACCURATE", seed=3)
STORED_JPEGS = {codec.name: codec for codec in (LIKE_TENSORFLOW, LIKE_PILLOW)}
