"""Zstandard, on one frame at a time."""

from typing import Any

import numpy as np
import zstandard

from replay_tf.core.codecs import zstd_library
from replay_tf.core.codecs.codec import Codec
from replay_tf.core.jit.decorators import Kernel


class Zstd(Codec):
    """Decodes in compiled code where the C library can be found, and otherwise through Python."""

    name = "zstd"
    spills = False

    def __init__(self) -> None:
        # A context serves one thread at a time, so it is off its list while it works.
        self._idle_compressors: list[zstandard.ZstdCompressor] = []
        self._idle_decompressors: list[zstandard.ZstdDecompressor] = []

    @property
    def decode(self) -> Kernel | None:
        """Looks for the library only when a buffer first holds such a frame."""
        return zstd_library.decode if zstd_library.is_linked() else None

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        if not self.decode:
            return True  # `decompress` raises for a damaged payload.
        return not zstd_library.count_invalid(payload_refs, np.empty(size, np.uint8))

    def compress(self, frame: memoryview) -> bytes:
        try:
            compressor = self._idle_compressors.pop()
        except IndexError:
            compressor = zstandard.ZstdCompressor(level=3)
        payload = compressor.compress(frame)
        self._idle_compressors.append(compressor)
        return payload

    def decompress(self, payload: Any, size: int) -> bytes:
        self.check_size(zstandard.frame_content_size(payload), size)
        try:
            decompressor = self._idle_decompressors.pop()
        except IndexError:
            decompressor = zstandard.ZstdDecompressor()
        frame = decompressor.decompress(payload)
        self._idle_decompressors.append(decompressor)
        return frame
