"""JSON and arrays as bytes, for another process. Nothing here unpickles.

A message is the length of its JSON, the JSON, and then each array. The JSON holds the header, and
the arrays' shapes and dtypes. An array of strings is their lengths, and then their bytes.
"""

import io
import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from replay_tf.core.errors import ReplayError
from replay_tf.core.snapshots.saving import MALFORMED, as_bytes
from replay_tf.core.spec.arrays import ArraySpec, cast_to

JsonValue: TypeAlias = (
    bool | int | float | str | Sequence["JsonValue"] | Mapping[str, "JsonValue"] | None
)

_JSON_LENGTH = struct.Struct("<I")
_STRING_LENGTH = np.dtype("<u8")
_ALIGNMENT = 16  # Every array begins at a multiple of this, so that it can be used where it lies.


def encode(header: JsonValue, arrays: Sequence[np.ndarray] = ()) -> bytes:
    """Returns a message that holds a header and a copy of some arrays.

    The arrays may have any dtype that an `ArraySpec` allows. Text becomes UTF-8 bytes.
    """
    specs = [ArraySpec(array.shape, array.dtype) for array in arrays]
    text = json.dumps([header, [spec.to_dict() for spec in specs]], separators=(",", ":")).encode()
    sections: list[bytes | memoryview] = [_JSON_LENGTH.pack(len(text)) + text]
    for spec, array in zip(specs, arrays):
        values = cast_to("", spec, array, is_image=False)
        if spec.is_string:
            strings = values.ravel().tolist()
            lengths = np.fromiter(map(len, strings), _STRING_LENGTH, len(strings))
            sections += [as_bytes(lengths), b"".join(strings)]
        else:
            sections.append(as_bytes(values))
    return b"".join(part for section in sections for part in (section, _padding(len(section))))


def decode(message: bytes) -> tuple[JsonValue, list[np.ndarray]]:
    """Returns a message's header and arrays, or raises a `ReplayError` if it is malformed.

    The arrays are read-only. Those of numbers share the message's memory.
    """
    try:
        reader = _Reader(message)
        (length,) = _JSON_LENGTH.unpack_from(message)
        text = reader.section(_JSON_LENGTH.size + length)[_JSON_LENGTH.size :]
        header, specs = json.loads(bytes(text))
        arrays = [reader.array(ArraySpec.from_dict(spec)) for spec in specs]
        if reader.rest:
            raise ValueError("it goes on after its last array")
    except (*MALFORMED, struct.error) as error:
        raise ReplayError(f"another process sent a malformed message: {error}") from error
    return header, arrays


class _Reader:
    """Reads a message from its start, and raises `ValueError` where that is not sound."""

    def __init__(self, message: bytes) -> None:
        self.rest = memoryview(message)

    def section(self, size: int) -> memoryview:
        padded_size = size + len(_padding(size))
        if padded_size > len(self.rest):
            raise ValueError("it is shorter than it claims")
        section = self.rest[:size]
        self.rest = self.rest[padded_size:]
        return section

    def array(self, spec: ArraySpec) -> np.ndarray:
        if spec.is_string:
            values = self._strings(math.prod(spec.shape))
        else:
            values = np.frombuffer(self.section(spec.nbytes), spec.dtype)
        if spec.dtype == bool and values.view(np.uint8).max(initial=0) > 1:
            raise ValueError("a bool is neither 0 nor 1")
        values.flags.writeable = False
        return values.reshape(spec.shape)

    def _strings(self, count: int) -> np.ndarray:
        section = self.section(count * _STRING_LENGTH.itemsize)
        lengths = np.frombuffer(section, _STRING_LENGTH).tolist()
        joined = io.BytesIO(self.section(sum(lengths)))
        return np.fromiter(map(joined.read, lengths), object, count)


def _padding(size: int) -> bytes:
    return bytes(-size % _ALIGNMENT)
