"""A compressor of the user's own."""

import weakref
from typing import Any

from replay_tf.core.codecs.codec import Codec
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.threads.locks import new_lock

USER_PREFIX = "user:"


class UserCodec(Codec):
    """Any object with `compress` and `decompress` from bytes to bytes, such as the zlib module.

    It may have state, so it serves one thread at a time, however many buffers share it.
    """

    _locks: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()

    def __init__(self, codec: Any) -> None:
        self._codec = codec
        self._lock = self._locks.setdefault(id(codec), new_lock())
        name = getattr(codec, "name", getattr(codec, "__name__", type(codec).__name__))
        self.name = f"{USER_PREFIX}{name}"

    def compress(self, frame: memoryview) -> bytes:
        original = bytes(frame)
        with self._lock:
            payload = bytes(self._codec.compress(original))
            returned = bytes(self._codec.decompress(payload))
        if returned != original:
            raise InvalidArgumentError(
                f"the codec {self.name!r} did not give a frame back exactly; it must be lossless"
            )
        return payload

    def decompress(self, payload: Any, size: int) -> bytes:
        with self._lock:
            frame = bytes(self._codec.decompress(bytes(payload)))
        self.check_size(len(frame), size)
        return frame
