"""Strings as payloads: their bytes as they are, and a zero, so that none is empty."""

import ctypes
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from xxhash import xxh3_128_digest

from replay_tf.core.kernels.jit import kernel
from replay_tf.core.kernels.stacks import RAW
from replay_tf.core.kernels.vectors import SLACK, address_of
from replay_tf.core.support import limits

_SEED = 1  # A string never stands for a frame of the same bytes, which may be compressed.


def digests_of(strings: Iterable[bytes]) -> Iterator[bytes]:
    return map(xxh3_128_digest, strings, itertools.repeat(_SEED))


def lay_out(strings: list[bytes], numbers: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Points sources[numbers] at payloads for the strings, and returns their owner."""
    owner = np.frombuffer(bytearray(1).join([*strings, bytes(SLACK)]), np.uint8)
    _point(owner, np.fromiter(map(len, strings), np.int64, len(strings)), numbers, sources)
    return owner


def string_at(address: int, length: int) -> bytes:
    """Padding, which has no payload, is empty."""
    return ctypes.string_at(address, length - 1) if length else b""


def read(sources: np.ndarray) -> np.ndarray:
    """An array of bytes objects, in which equal strings are one object."""
    addresses, lengths = (sources[field].ravel().tolist() for field in ("address", "length"))
    found = {at: string_at(at, length) for at, length in dict(zip(addresses, lengths)).items()}
    return np.fromiter(map(found.get, addresses), object, len(addresses))


def are_sound(sources: np.ndarray) -> bool:
    longest = limits.MAX_STRING_BYTES + 1
    return bool(((sources["codec"] == RAW) & (sources["length"] <= longest)).all())


@kernel
def _point(
    owner: np.ndarray, lengths: np.ndarray, numbers: np.ndarray, sources: np.ndarray
) -> None:
    address = address_of(owner)
    for number, length in zip(numbers, lengths):
        sources[number].address, sources[number].length = address, length + 1
        address += length + 1
