"""What a codec is, what it works on, and the one that leaves a frame as it is."""

import secrets
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from replay_tf.core import memory
from replay_tf.core.codecs.palettes.palette import Palette
from replay_tf.core.errors import ReplayError
from replay_tf.core.jit.structs import locate_array
from replay_tf.core.jit.vectors import SLACK

_Codec = TypeVar("_Codec", bound="Codec")


class StagedFrame:
    """A frame's bytes, with SLACK bytes after them, and as much room for its payload."""

    __slots__ = ("address", "data", "payload", "payload_address", "size")

    def __init__(self, data: np.ndarray, payload: np.ndarray) -> None:
        self.size = len(data)
        self.data, self.address = data.data, locate_array(data)
        self.payload, self.payload_address = payload.data, locate_array(payload)

    @classmethod
    def blank(cls, size: int) -> "StagedFrame":
        return cls(memory.lazy_zeros(size + SLACK)[:size], memory.lazy_zeros(size + SLACK))


class Dictionary:
    """Raw reference frames of one size, end to end. It only grows, so payloads stay valid."""

    def __init__(self, frame_bytes: int, capacity: int, id: str | None = None) -> None:
        self.frame_bytes, self.capacity = frame_bytes, capacity
        self.id = id or secrets.token_hex(8)  # Its copies in other processes have the same.
        self.count = 0
        self.palette: Palette | None = None  # With one, the references are frames of its codes.
        self.array = memory.lazy_zeros(frame_bytes * capacity + SLACK)
        self.address = locate_array(self.array)
        self._codecs: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()

    def codec(self, kind: Callable[["Dictionary"], _Codec]) -> _Codec:
        """Its one codec of this kind. Codecs of several kinds may share a dictionary."""
        return self._codecs.get(kind) or self._codecs.setdefault(kind, kind(self))

    @property
    def nbytes(self) -> int:
        return self.count * self.frame_bytes

    @property
    def bytes_used(self) -> int:
        return self.nbytes + (self.palette.entries.nbytes if self.palette else 0)

    @property
    def decoded_bytes(self) -> int:
        """The size of the frames that its codecs give."""
        return self.frame_bytes * (self.palette.format.width if self.palette else 1)


class Codec:
    """Turns frames into payloads and back, exactly. Several threads may decode at once."""

    name: str  # Snapshots keep it.
    dictionary: Dictionary | None = (
        None  # What its payloads refer to. Such a codec comes from `dictionary.codec`.
    )

    # A static method `decode(payload, dictionary, frame, size)`, which is compiled and runs without the
    # GIL. It fills `size` bytes. Each array ends in SLACK spare bytes. Without it, `decompress`.
    decode: Any = None
    spills = True  # Whether `decode` may write to the frame's spare bytes.

    def __init_subclass__(cls) -> None:
        if cls.decode and cls.is_sound is Codec.is_sound:
            raise TypeError(f"{cls.__name__} has a compiled `decode`, and so needs `is_sound`")

    @property
    def dictionary_address(self) -> int:
        """Where the `dictionary` that `decode` gets is. It is valid for as long as the codec lives."""
        return self.dictionary.address if self.dictionary else 0

    def compress(self, frame: memoryview) -> Any:
        raise NotImplementedError

    def decompress(self, payload: Any, size: int) -> Any:
        """Returns exactly `size` bytes, or raises."""
        raise NotImplementedError

    def encode(self, frame: StagedFrame, limit: int) -> int:
        """Writes the frame's payload and returns its length, or -1 if it would pass `limit`."""
        payload = self.compress(frame.data)
        if not 0 < len(payload) <= limit:
            return -1
        frame.payload[: len(payload)] = payload
        return len(payload)

    def encoded(self, frame: StagedFrame, limit: int) -> "Encoded":
        """The frame as it is, if its payload would pass `limit`."""
        length = self.encode(frame, limit)
        if length < 0:
            return frame.address, frame.size, UNCOMPRESSED
        return frame.payload_address, length, self

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        """Whether the payloads at a list of PAYLOAD_REFs, from a file or an actor, decode safely."""
        return True

    def check_size(self, got: int, size: int) -> None:
        if got != size:
            raise ReplayError(f"the codec {self.name!r} gave {got:,} bytes for a frame of {size:,}")


class Uncompressed(Codec):
    """Always number 0 in a list of codecs. Its payloads are read where they lie."""

    name = "none"

    def encode(self, frame: StagedFrame, limit: int) -> int:
        return -1

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        return bool((payload_refs["length"] == size).all())


UNCOMPRESSED = Uncompressed()
Encoded = tuple[int, int, Codec]  # A payload's address and length, and its codec.
