"""Zstandard, which Python runs on one frame at a time."""

from typing import Any

import zstandard

from replay_tf.core.compression.codec import Codec


class Zstd(Codec):
    name = "zstd"

    def __init__(self) -> None:
        # A context serves one thread at a time, so it is off its list while it works.
        self._idle_compressors: list[zstandard.ZstdCompressor] = []
        self._idle_decompressors: list[zstandard.ZstdDecompressor] = []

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
