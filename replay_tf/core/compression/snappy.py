"""Snappy, which Python runs on one frame at a time."""

from typing import Any

from replay_tf.core.compression.codec import Codec
from replay_tf.core.errors import InvalidArgumentError


class Snappy(Codec):
    name = "snappy"

    def __init__(self) -> None:
        try:
            import cramjam
        except ImportError:
            raise InvalidArgumentError(
                "the snappy codec needs the package cramjam: pip install cramjam"
            ) from None
        self._snappy: Any = cramjam.snappy

    def compress(self, frame: memoryview) -> bytes:
        return bytes(self._snappy.compress_raw(bytes(frame)))

    def decompress(self, payload: Any, size: int) -> bytes:
        payload = bytes(payload)
        self.check_size(self._snappy.decompress_raw_len(payload), size)
        return bytes(self._snappy.decompress_raw(payload))
