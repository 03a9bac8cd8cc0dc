"""What a codec is, what it works on, and the one that leaves a frame as it is."""

import secrets
import weakref
from collections.abc import Callable
from typing import Any, Final, TypeVar

import numpy as np

from replay_tf.core import memory
from replay_tf.core.codecs.palettes.palette import Palette
from replay_tf.core.errors import ReplayError
from replay_tf.core.jit.structs import locate_array
from replay_tf.core.jit.vectors import SLACK

_Codec = TypeVar("_Codec", bound="Codec")
TOO_LONG = -1  # An encoder gives this for a length when the payload would pass its limit.

# A payload's address, its length and its codec. Every add makes these, so they are plain tuples.
Encoded = tuple[int, int, "Codec"]
LENGTH: Final = 1  # The index of the length in one.


class StagedFrame:
    """A frame that is to be stored, and room for its payload. Each ends in SLACK more bytes."""

    __slots__ = ("address", "data", "payload", "payload_address", "size")

    def __init__(self, data: np.ndarray, payload: np.ndarray) -> None:
        self.size = len(data)
        self.data, self.address = data.data, locate_array(data)
        self.payload, self.payload_address = payload.data, locate_array(payload)

    @classmethod
    def blank(cls, size: int) -> "StagedFrame":
        return cls(memory.lazy_zeros(size + SLACK)[:size], memory.lazy_zeros(size + SLACK))


class Dictionary:
    """Uncompressed frames of one size, end to end, which payloads copy or predict from.

    Those frames are its *references*. It holds `count` of them, and has room for `capacity`. It
    only ever grows, so payloads stay valid.
    """

    def __init__(self, frame_bytes: int, capacity: int, id: str | None = None) -> None:
        self.frame_bytes = frame_bytes
        self.capacity = capacity
        self.id = id or secrets.token_hex(8)  # Its copies in other processes have the same one.
        self.count = 0
        self.palette: Palette | None = None  # With one, the references are frames of its codes.
        self.array = memory.lazy_zeros(frame_bytes * capacity + SLACK)
        self.address = locate_array(self.array)
        self._codecs: weakref.WeakValueDictionary[Callable, Any] = weakref.WeakValueDictionary()

    def codec(self, make: Callable[["Dictionary"], _Codec]) -> _Codec:
        """Returns `make(self)`, which is the same object for as long as anything uses it."""
        return self._codecs.get(make) or self._codecs.setdefault(make, make(self))

    @property
    def nbytes(self) -> int:
        """The size of the references that it holds."""
        return self.count * self.frame_bytes

    @property
    def bytes_used(self) -> int:
        return self.nbytes + (self.palette.entries.nbytes if self.palette else 0)

    @property
    def decoded_bytes(self) -> int:
        """The size of the frames that its codecs give."""
        return self.frame_bytes * (self.palette.format.width if self.palette else 1)


class Codec:
    """Turns frames into payloads and back, exactly. Several threads may decode at once.

    A subclass gives `compress`, or `encode` to write in place. It also gives `decompress`, or else
    `decode` and `is_sound`.

    Attributes:
        name: What snapshots call it.
        dictionary: What its payloads refer to, if anything. `Dictionary.codec` makes such a codec.
        decode: A static method `decode(payload, dictionary, frame, size)`, which fills the first
            `size` bytes of `frame`. It is compiled, and runs without the GIL. Each of its arrays
            ends in SLACK bytes of padding. It may raise if the payload is damaged.
        spills: Whether `decode` may write past `size` bytes, into the frame's padding.
        is_slow: Whether decoding waits for the processor rather than for memory, so that even a
            small batch is worth sharing among all cores.
    """

    name: str
    dictionary: Dictionary | None = None
    decode: Any = None
    spills = True
    is_slow = False

    def __init_subclass__(cls) -> None:
        if cls.decode and cls.is_sound is Codec.is_sound:
            raise TypeError(f"{cls.__name__} has a compiled `decode`, and so needs `is_sound`")

    @property
    def dictionary_address(self) -> int:
        """The address of the `dictionary` that `decode` gets. It is valid while the codec lives."""
        return self.dictionary.address if self.dictionary else 0

    def compress(self, frame: memoryview) -> bytes:
        raise NotImplementedError

    def decompress(self, payload: bytes, size: int) -> bytes | memoryview:
        """Returns exactly `size` bytes, or raises."""
        raise NotImplementedError

    def encode(self, frame: StagedFrame, limit: int) -> int:
        """Writes the frame's payload and returns its length, or TOO_LONG if that passes `limit`."""
        payload = self.compress(frame.data)
        if not 0 < len(payload) <= limit:
            return TOO_LONG
        frame.payload[: len(payload)] = payload
        return len(payload)

    def encode_or_keep(self, frame: StagedFrame, limit: int) -> Encoded:
        """Encodes a frame, or leaves it uncompressed if its payload would pass `limit`."""
        length = self.encode(frame, limit)
        if length < 0:
            return frame.address, frame.size, UNCOMPRESSED
        return frame.payload_address, length, self

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        """Returns whether payloads from a file or an actor are safe to decode to `size` bytes."""
        return True

    def check_size(self, got: int, size: int) -> None:
        if got != size:
            raise ReplayError(f"the codec {self.name!r} gave {got:,} bytes for a frame of {size:,}")


class Uncompressed(Codec):
    """The codec whose payload is the frame itself. It is the first in every list of codecs."""

    name = "none"

    def encode(self, frame: StagedFrame, limit: int) -> int:
        return TOO_LONG

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        return bool((payload_refs["length"] == size).all())


UNCOMPRESSED = Uncompressed()
MakeCodec = Callable[[Dictionary], Codec]
