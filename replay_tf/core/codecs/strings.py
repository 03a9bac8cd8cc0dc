"""Strings as payloads: their bytes as they are, and a zero, so that none is empty.

Where a frame has its size, a string has `STRING`, and its payload gives its length.
"""

import ctypes
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from xxhash import xxh3_128_digest

from replay_tf.core import limits
from replay_tf.core.codecs.payload_refs import RAW
from replay_tf.core.jit.decorators import kernel
from replay_tf.core.jit.vectors import SLACK, address_of

# With a seed of its own, a string never matches a frame of the same bytes, which may be compressed.
_SEED = 1


def digests_of(strings: Iterable[bytes]) -> Iterator[bytes]:
    return map(xxh3_128_digest, strings, itertools.repeat(_SEED))


def lay_out(strings: list[bytes], numbers: np.ndarray, payload_refs: np.ndarray) -> np.ndarray:
    """Points payload_refs[numbers] at new payloads for the strings, and returns their owner."""
    owner = np.frombuffer(bytearray(1).join([*strings, bytes(SLACK)]), np.uint8)
    _point(owner, np.fromiter(map(len, strings), np.int64, len(strings)), numbers, payload_refs)
    return owner


def string_at(address: int, length: int) -> bytes:
    """Returns the string in a payload. Padding has no payload, and gives an empty one."""
    return ctypes.string_at(address, length - 1) if length else b""


def read(payload_refs: np.ndarray) -> np.ndarray:
    """Returns the strings as a flat array of objects, in which equal strings are one object."""
    addresses, lengths = (payload_refs[field].ravel().tolist() for field in ("address", "length"))
    found = {at: string_at(at, length) for at, length in dict(zip(addresses, lengths)).items()}
    return np.fromiter(map(found.get, addresses), object, len(addresses))


def are_sound(payload_refs: np.ndarray) -> bool:
    longest = limits.MAX_STRING_BYTES + 1
    return bool(((payload_refs["codec"] == RAW) & (payload_refs["length"] <= longest)).all())


@kernel
def _point(
    owner: np.ndarray, lengths: np.ndarray, numbers: np.ndarray, payload_refs: np.ndarray
) -> None:
    address = address_of(owner)
    for number, length in zip(numbers, lengths):
        payload_refs[number].address = address
        payload_refs[number].length = length + 1
        address += length + 1
