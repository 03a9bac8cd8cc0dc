"""Builds a serialized `tf.train.Example` in little more memory than the result takes.

Protobuf holds a message and several copies of its serialized form, which is too much for an episode
of images. So the values are kept in the wire format, and the messages around them are added in
place.
"""

import collections
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3  # The numbers of a `tf.train.Feature`'s fields.
_LENGTH_DELIMITED = 2  # The wire type of strings, messages and packed numbers.
_MORE_BYTES = 0x80  # This bit is set in each byte of a varint but the last.


class ExampleBuilder:
    """Collects the values of an example's features, a few at a time."""

    def __init__(self) -> None:
        # It maps a feature's key, and its kind of list, to the serialized values.
        self._lists: dict[tuple[str, int], bytearray] = collections.defaultdict(bytearray)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._lists.values()))

    def add_strings(self, key: str, strings: Iterable[bytes]) -> None:
        self._lists[key, _BYTES_LIST] += tf.train.BytesList(value=strings).SerializeToString()

    def add_floats(self, key: str, floats: np.ndarray) -> None:
        """Appends float32 values bit for bit. Python's floats would change a signalling NaN."""
        self._lists[key, _FLOAT_LIST] += floats.tobytes()

    def add_integers(self, key: str, integers: np.ndarray) -> None:
        values = integers.astype(np.int64).ravel().tolist()
        field = tf.train.Int64List(value=values).SerializeToString()
        self._lists[key, _INT64_LIST] += _content_of(field)

    def take(self) -> bytearray:
        """Returns the serialized example, and leaves the builder empty. It must have a feature."""
        entries = [_map_entry(key, kind, values) for (key, kind), values in self._lists.items()]
        self._lists.clear()
        entries.sort(key=len)
        features = entries.pop()  # The largest is not copied, and each other is freed once it is.
        while entries:
            features += entries.pop()
        _make_field(1, features)
        return features


def _map_entry(key: str, kind: int, values: bytearray) -> bytearray:
    """Turns a feature's values into an entry of `tf.train.Features`, in place."""
    if kind != _BYTES_LIST:  # Each string is a field already, but the numbers share one.
        _make_field(1, values)
    _make_field(kind, values)
    _make_field(2, values)
    name = bytearray(key.encode())
    _make_field(1, name)
    values[:0] = name
    _make_field(1, values)
    return values


def _make_field(number: int, content: bytearray) -> None:
    """Puts the tag and the length of a field before its content."""
    header = bytearray([number << 3 | _LENGTH_DELIMITED])
    length = len(content)
    while length >= _MORE_BYTES:
        length, low_bits = divmod(length, _MORE_BYTES)
        header.append(low_bits | _MORE_BYTES)
    header.append(length)
    content[:0] = header


def _content_of(field: bytes) -> bytes:
    """Returns a serialized field without its tag, which takes one byte, and its length."""
    end_of_length = 1
    while field[end_of_length] & _MORE_BYTES:
        end_of_length += 1
    return field[end_of_length + 1 :]
