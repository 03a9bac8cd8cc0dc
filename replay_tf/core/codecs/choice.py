"""What `codec=` may be, and the codecs that a name in a snapshot may mean."""

import dataclasses
import importlib
import re
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol, SupportsBytes, TypeGuard

from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec, MakeCodec
from replay_tf.core.codecs.copy_runs.codec import CopyRuns
from replay_tf.core.codecs.differences.codec import DIFFERENCES
from replay_tf.core.codecs.jpeg.codec import Jpeg
from replay_tf.core.codecs.jpeg.stored import STORED_JPEGS
from replay_tf.core.codecs.snappy import Snappy
from replay_tf.core.codecs.zstd import Zstd
from replay_tf.core.errors import InvalidArgumentError, nearest
from replay_tf.core.threads.locks import new_lock

# These give the built-in codecs by name.
_WITHOUT_DICTIONARIES: dict[str, Callable[[], Codec]] = {Zstd.name: Zstd, Snappy.name: Snappy}
WITH_DICTIONARIES: dict[str, MakeCodec] = {**DIFFERENCES, CopyRuns.name: CopyRuns}

AUTO = "auto"
BUILT_IN = (AUTO, UNCOMPRESSED.name, *_WITHOUT_DICTIONARIES)
_USER_PREFIX = "user:"
_JPEG_NAME = re.compile(r"jpeg:([0-9]{1,9})")


class Compressor(Protocol):
    """An object or a module, such as `zlib`, that compresses bytes without loss."""

    def compress(self, data: bytes, /) -> bytes | bytearray | memoryview | SupportsBytes: ...

    def decompress(self, data: bytes, /) -> bytes | bytearray | memoryview | SupportsBytes: ...


# The type of the public `codec=` argument. A string is in BUILT_IN, or is like "jpeg:90".
CodecLike = str | Jpeg | Codec | Compressor


class CodecChoice:
    """The codec that new frames get, and the built-in ones, which can always be read.

    Attributes:
        name: What a snapshot calls the choice.
        jpeg_quality: The quality of new images, if they are to be JPEGs.
        is_automatic: Whether "auto" chooses the codec of each frame that is to be exact.
        general_codec: The chosen codec, or else zstd, for the frames that no better one suits.
    """

    def __init__(self, choice: CodecLike) -> None:
        self._by_name: dict[str, Codec] = {**STORED_JPEGS}
        if isinstance(choice, str) and (match := _JPEG_NAME.fullmatch(choice)):
            choice = Jpeg(int(match[1]))
        self.jpeg_quality = choice.quality if isinstance(choice, Jpeg) else None
        self.is_automatic = isinstance(choice, Jpeg) or choice == AUTO
        if self.is_automatic:
            self.name = f"jpeg:{self.jpeg_quality}" if self.jpeg_quality else AUTO
            self.general_codec = self.named(Zstd.name)
        elif isinstance(choice, str):
            if choice not in BUILT_IN:
                raise InvalidArgumentError(
                    f"codec must be one of {BUILT_IN} or an object; got {choice!r}. "
                    f"Did you mean {nearest(choice, [*BUILT_IN, 'jpeg:90'])!r}?"
                )
            self.name = choice
            self.general_codec = UNCOMPRESSED if choice == UNCOMPRESSED.name else self.named(choice)
        elif _is_compressor(choice):
            self.general_codec = choice if isinstance(choice, Codec) else _UserCodec(choice)
            self.name = self.general_codec.name
            self._by_name[self.name] = self.general_codec
        else:
            raise InvalidArgumentError(
                f"codec must be one of {BUILT_IN} or a Jpeg(quality), or have compress(bytes) and "
                f"decompress(bytes); got {choice!r}"
            )

    def named(self, name: str) -> Codec:
        """Returns the codec that has this name and no dictionary, or raises if there is none."""
        if name not in self._by_name:
            if name not in _WITHOUT_DICTIONARIES:
                raise missing_codec(name)
            self._by_name[name] = _WITHOUT_DICTIONARIES[name]()
        return self._by_name[name]


def is_built_in(name: str) -> bool:
    """Tells whether a `CodecChoice` can be made again from its name alone."""
    return name in BUILT_IN or bool(_JPEG_NAME.fullmatch(name))


def _is_compressor(choice: object) -> TypeGuard[Compressor]:
    return all(callable(getattr(choice, verb, None)) for verb in ("compress", "decompress"))


class _UserCodec(Codec):
    """The codec for a user's `Compressor`.

    That may have state, so it serves one thread at a time, however many buffers share it.
    """

    _locks: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()

    def __init__(self, compressor: Compressor) -> None:
        self._compressor = compressor
        self._lock = self._locks.setdefault(id(compressor), new_lock())
        default_name = getattr(compressor, "__name__", type(compressor).__name__)
        self.name = f"{_USER_PREFIX}{getattr(compressor, 'name', default_name)}"

    def compress(self, frame: memoryview) -> bytes:
        original = bytes(frame)
        with self._lock:
            payload = bytes(self._compressor.compress(original))
            returned = bytes(self._compressor.decompress(payload))
        if returned != original:
            raise InvalidArgumentError(
                f"the codec {self.name!r} did not give a frame back exactly; it must be lossless"
            )
        return payload

    def decompress(self, payload: bytes, size: int) -> bytes:
        with self._lock:
            frame = bytes(self._compressor.decompress(payload))
        self.check_size(len(frame), size)
        return frame


@dataclasses.dataclass
class _ModuleName:
    """Unpickles as the module of this name."""

    name: str

    def __reduce__(self) -> tuple:
        return importlib.import_module, (self.name,)


def picklable(choice: Any) -> Any:
    """Returns something that unpickles as this choice of codec, even if that is a module."""
    return _ModuleName(choice.__name__) if isinstance(choice, types.ModuleType) else choice


def missing_codec(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the frames were compressed by the codec {name.removeprefix(_USER_PREFIX)!r}; "
        "pass it again as codec="
    )
