"""Snappy's raw format, which the package cramjam writes and a kernel reads.

A payload starts with the frame's size, seven bits to a byte. Then come elements: literals, and
copies from earlier in the frame. The two low bits of an element's first byte say which it is.
"""

import numpy as np

from replay_tf.core.codecs.codec import Codec
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.jit.decorators import nogil_kernel, subroutine
from replay_tf.core.jit.vectors import LANES, SLACK, bytes_at, copy32, load8

_LITERAL, _NEAR_COPY, _COPY = 0, 1, 2  # The fourth kind is a copy with a distance of four bytes.
_LONGEST_SHORT_LITERAL = 60  # A longer one gives its length in one to four more bytes.
_LONGEST_PREAMBLE = 5
_NO_DISTANCE = -1


@subroutine
def _preamble(payload: np.ndarray) -> tuple[int, int]:
    """Returns the size that a payload claims, or -1, and where its first element is."""
    size = 0
    for at in range(_LONGEST_PREAMBLE):
        size |= (payload[at] & 0x7F) << 7 * at
        if payload[at] < 0x80:
            return size, at + 1
    return -1, _LONGEST_PREAMBLE


@subroutine
def _element(payload: np.ndarray, read: int) -> tuple[int, int, int]:
    """Returns the bytes in an element's header, the bytes that it gives, and a copy's distance."""
    word = load8(payload, read)
    kind = word & 3
    upper_bits = word >> 2 & 0x3F
    following = word >> 8
    if kind == _LITERAL:
        if upper_bits < _LONGEST_SHORT_LITERAL:
            return 1, upper_bits + 1, _NO_DISTANCE
        extra = upper_bits + 1 - _LONGEST_SHORT_LITERAL
        return 1 + extra, (following & (1 << 8 * extra) - 1) + 1, _NO_DISTANCE
    if kind == _NEAR_COPY:
        return 2, (upper_bits & 7) + 4, upper_bits >> 3 << 8 | following & 0xFF
    if kind == _COPY:
        return 3, upper_bits + 1, following & 0xFFFF
    return 5, upper_bits + 1, following & 0xFFFFFFFF


def _decode(payload: np.ndarray, dictionary: np.ndarray, frame: np.ndarray, size: int) -> None:
    """Decodes a payload that Snappy wrote or `_is_valid` passed."""
    _, read = _preamble(payload)
    at = 0
    while at < size:
        header, count, distance = _element(payload, read)
        read += header
        if distance == _NO_DISTANCE:
            for done in range(0, count, LANES):
                copy32(frame, at + done, payload, read + done)
            read += count
        else:
            done = 0
            while done < count:  # A copy may overlap its source, whose bytes then repeat.
                copy32(frame, at + done, frame, at + done - distance)
                done += min(distance, LANES)
                if distance < LANES:
                    distance *= 2
        at += count


@subroutine
def _is_valid(payload: np.ndarray, length: int, size: int) -> bool:
    """Returns whether decoding stays inside the payload and the frame, and fills the frame."""
    claimed, read = _preamble(payload)
    at = 0
    while at < size and read < length:
        header, count, distance = _element(payload, read)
        read += header
        if distance == _NO_DISTANCE:
            read += count
        elif not 0 < distance <= at:
            return False
        at += count
    return claimed == size and at == size and read == length


@nogil_kernel
def _are_valid(payload_refs: np.ndarray, size: int) -> bool:
    for ref in payload_refs:
        if not _is_valid(bytes_at(ref.address, ref.length + SLACK), ref.length, size):
            return False
    return True


class Snappy(Codec):
    """Compresses with cramjam, and decodes in compiled code."""

    name = "snappy"
    decode = staticmethod(_decode)

    def __init__(self) -> None:
        try:
            import cramjam
        except ImportError:
            raise InvalidArgumentError(
                "the snappy codec needs the package cramjam: pip install cramjam"
            ) from None
        self._compress_raw = cramjam.snappy.compress_raw

    def compress(self, frame: memoryview) -> bytes:
        return bytes(self._compress_raw(bytes(frame)))

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        return _are_valid(payload_refs, size)
