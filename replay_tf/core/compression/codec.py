"""General-purpose compressors, which Python runs on one frame at a time."""

import dataclasses
import importlib
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import zstandard

from replay_tf.core.errors import InvalidArgumentError, ReplayError, nearest
from replay_tf.core.support.locks import new_lock

AUTO, NONE, ZSTD, SNAPPY = "auto", "none", "zstd", "snappy"
BUILT_IN = (AUTO, NONE, ZSTD, SNAPPY)
_USER_PREFIX = "user:"


class Codec(Protocol):
    name: str

    def compress(self, frame: memoryview) -> Any: ...

    def decompress(self, payload: Any, size: int) -> Any:
        """Returns exactly `size` bytes, or raises."""


class Zstd:
    name = ZSTD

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
        _check_size(self, zstandard.frame_content_size(payload), size)
        try:
            decompressor = self._idle_decompressors.pop()
        except IndexError:
            decompressor = zstandard.ZstdDecompressor()
        frame = decompressor.decompress(payload)
        self._idle_decompressors.append(decompressor)
        return frame


class Snappy:
    name = SNAPPY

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
        _check_size(self, self._snappy.decompress_raw_len(payload), size)
        return bytes(self._snappy.decompress_raw(payload))


class UserCodec:
    """Any object with `compress` and `decompress` from bytes to bytes, such as the zlib module.

    It may have state, so it serves one thread at a time, however many buffers share it.
    """

    _locks: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()

    def __init__(self, codec: Any) -> None:
        self._codec = codec
        self._lock = self._locks.setdefault(id(codec), new_lock())
        name = getattr(codec, "name", getattr(codec, "__name__", type(codec).__name__))
        self.name = f"{_USER_PREFIX}{name}"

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
        _check_size(self, len(frame), size)
        return frame


_GENERAL: dict[str, Callable[[], Codec]] = {ZSTD: Zstd, SNAPPY: Snappy}


class CodecSet:
    """The codec that new frames get, and the built-in ones, which can always be read."""

    def __init__(self, choice: Any) -> None:
        self.choice = choice
        self._made: dict[str, Codec] = {}
        if isinstance(choice, str):
            if choice not in BUILT_IN:
                meant = nearest(choice, BUILT_IN)
                raise InvalidArgumentError(
                    f"codec must be one of {BUILT_IN} or an object; got {choice!r}. "
                    f"Did you mean {meant!r}?"
                )
            self.name = choice
        elif all(callable(getattr(choice, verb, None)) for verb in ("compress", "decompress")):
            codec = UserCodec(choice)
            self.name, self._made = codec.name, {codec.name: codec}
        else:
            raise InvalidArgumentError(
                f"codec must be one of {BUILT_IN}, or have compress(bytes) and "
                f"decompress(bytes); got {choice!r}"
            )
        self.general = (
            None if self.name == NONE else self.named(ZSTD if choice == AUTO else self.name)
        )

    def named(self, name: str) -> Codec:
        if name not in self._made:
            if name not in _GENERAL:
                raise missing_codec(name)
            self._made[name] = _GENERAL[name]()
        return self._made[name]


@dataclasses.dataclass(frozen=True)
class _ModuleName:
    name: str


def portable_codec(choice: Any) -> Any:
    """A choice of codec that can be sent to another process, as a module cannot."""
    return _ModuleName(choice.__name__) if isinstance(choice, types.ModuleType) else choice


def restored_codec(portable: Any) -> Any:
    return importlib.import_module(portable.name) if isinstance(portable, _ModuleName) else portable


def missing_codec(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the frames were compressed by the codec {name.removeprefix(_USER_PREFIX)!r}; "
        "pass it again as codec="
    )


def _check_size(codec: Codec, got: int, size: int) -> None:
    if got != size:
        raise ReplayError(f"the codec {codec.name!r} gave {got:,} bytes for a frame of {size:,}")
