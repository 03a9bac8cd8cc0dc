"""What `codec=` may be, and the codecs that a name in a snapshot may mean."""

import dataclasses
import importlib
import types
from collections.abc import Callable
from typing import Any, Protocol, SupportsBytes

from replay_tf.core.codecs import differences
from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec, Dictionary
from replay_tf.core.codecs.copy_runs import CopyRuns
from replay_tf.core.codecs.snappy import Snappy
from replay_tf.core.codecs.user import USER_PREFIX, UserCodec
from replay_tf.core.codecs.zstd import Zstd
from replay_tf.core.errors import InvalidArgumentError, nearest

_PLAIN: dict[str, Callable[[], Codec]] = {kind.name: kind for kind in (Zstd, Snappy)}
WITH_DICTIONARIES: dict[str, Callable[[Dictionary], Codec]] = {
    kind.name: kind for kind in differences.CODECS
}
WITH_DICTIONARIES[CopyRuns.name] = CopyRuns
AUTO = "auto"
BUILT_IN = (AUTO, UNCOMPRESSED.name, *_PLAIN)


class Compressor(Protocol):
    """An object or a module, such as `zlib`, that compresses bytes without loss."""

    def compress(self, data: bytes, /) -> bytes | bytearray | memoryview | SupportsBytes: ...

    def decompress(self, data: bytes, /) -> bytes | bytearray | memoryview | SupportsBytes: ...


# The type of the public `codec=` argument. A string is one of the names in BUILT_IN.
CodecLike = str | Codec | Compressor


class CodecChoice:
    """The codec that new frames get, and the built-in ones, which can always be read."""

    def __init__(self, choice: Any) -> None:
        self._made: dict[str, Codec] = {}
        if isinstance(choice, str):
            if choice not in BUILT_IN:
                meant = nearest(choice, BUILT_IN)
                raise InvalidArgumentError(
                    f"codec must be one of {BUILT_IN} or an object; got {choice!r}. "
                    f"Did you mean {meant!r}?"
                )
            name = Zstd.name if choice == AUTO else choice
            codec = UNCOMPRESSED if name == UNCOMPRESSED.name else self.named(name)
        elif all(callable(getattr(choice, verb, None)) for verb in ("compress", "decompress")):
            codec = choice if isinstance(choice, Codec) else UserCodec(choice)
            self._made[codec.name] = codec
        else:
            raise InvalidArgumentError(
                f"codec must be one of {BUILT_IN}, or have compress(bytes) and "
                f"decompress(bytes); got {choice!r}"
            )
        self.name = choice if isinstance(choice, str) else codec.name
        self.general = codec  # With "auto", for the frames that no better one suits.

    def named(self, name: str) -> Codec:
        if name not in self._made:
            if name not in _PLAIN:
                raise missing_codec(name)
            self._made[name] = _PLAIN[name]()
        return self._made[name]


@dataclasses.dataclass
class _ModuleName:
    name: str

    def __reduce__(self) -> tuple:
        return importlib.import_module, (self.name,)


def picklable(choice: Any) -> Any:
    """What unpickles as this choice of codec, even if that is a module."""
    return _ModuleName(choice.__name__) if isinstance(choice, types.ModuleType) else choice


def missing_codec(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the frames were compressed by the codec {name.removeprefix(USER_PREFIX)!r}; "
        "pass it again as codec="
    )
