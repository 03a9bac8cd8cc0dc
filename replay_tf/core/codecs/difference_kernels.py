"""The predictive codec: pixels as their differences from the row above, or from a reference.

A payload starts with a uint32, whose low byte is the number of its reference in the dictionary and whose
others are the stride: how many bytes back the row above is. Then come stretches. Each is a byte
that counts groups which equal the reference's, a byte that counts coded groups, and those groups
(see `residuals.py`). The last group ends with the image, and so may overlap the one before.
"""

from typing import Any

import numpy as np

from replay_tf.core.codecs import residuals
from replay_tf.core.codecs.residuals import BLOCKS, KINDS, MOST_MODES, WORDS, unpack
from replay_tf.core.jit.decorators import Kernel, also_in_kernels, nogil_kernel, subroutine
from replay_tf.core.jit.vectors import (
    LANES,
    LINE,
    SLACK,
    address_of,
    bytes_at,
    copy32,
    count_ones,
    equal_lanes,
    load1,
    load4,
    load8,
    local_words,
    prefetch,
    store4,
)

MAX_STRIDE = (1 << 24) - 1
_HEADER_BYTES, _LONGEST_STRETCH = 4, 255
_FURTHEST_SIDEWAYS = 3  # Pixels.
_ALL_BLOCKS, _ALL_LANES = 0x1111, (1 << LANES) - 1
_ORIGINS = 3 * MOST_MODES
_PAYLOAD_LEAD, _REFERENCE_LEAD = 2048, 1024  # How many bytes ahead the decoder prefetches.
_PROBES = 48  # Places at which a frame is compared with every reference.


@also_in_kernels
def least_stride(unit: int) -> int:
    """With a shorter one, a group would be predicted from itself."""
    return (LANES + _FURTHEST_SIDEWAYS) * unit


@subroutine
def _aim(origins: Any, unit: int, is_words: bool, reference: int, stride: int) -> int:
    """Fills in the modes' origins. Returns the first place that has all of them in the image."""
    origins[:] = reference
    if is_words:  # The reference and the row above, each as it is and with a slope.
        above, below = MOST_MODES, 2 * MOST_MODES
        origins[1] = origins[2] = origins[above + 2] = origins[above + 3] = -stride
        origins[below + 2], origins[below + 3] = -2 * stride, reference - stride
        return 2 * stride
    for mode in range(1, MOST_MODES):  # Straight above, and then ever further to either side.
        origins[mode] = -stride + mode // 2 * (unit if mode & 1 else -unit)
    return stride + _FURTHEST_SIDEWAYS * unit


def decoder(kind: int) -> Kernel:
    """`Codec.decode`, for payloads that `encoder(kind)` wrote or `count_invalid` passed."""
    _, planes, unit = KINDS[kind]
    step = LANES * unit  # From one group to the next.

    def decode(payload: Any, dictionary: Any, frame: Any, size: int) -> None:
        plane, start, stride = size // planes, payload[0] * size, load4(payload, 0) >> 8
        origins, reference = local_words(_ORIGINS), address_of(dictionary) + start
        inside = _aim(origins, unit, kind == WORDS, reference - address_of(frame), stride)
        read, at, last = _HEADER_BYTES, 0, plane - step
        for ahead in range(0, min(len(payload), _PAYLOAD_LEAD), LINE):
            prefetch(address_of(payload) + ahead)
        while at < plane:
            same, coded = load1(payload, read), load1(payload, read + 1)
            read += 2
            for _ in range(same):
                place = min(at, last)
                for number in range(planes):
                    for part in range(unit):
                        to = number * plane + place + part * LANES
                        copy32(frame, to, dictionary, start + to)
                at += step
            stop = at + coded * step
            while at < stop:  # The edge cases are settled here, and not for each group.
                first = place = min(at, last)
                mask = -(first >= inside)
                until = min(stop, last + 1 if mask else min(inside, last + 1))
                while place < until:
                    prefetch(address_of(payload) + read + _PAYLOAD_LEAD)
                    for number in range(planes):
                        for part in range(0, step, LINE):
                            prefetch(reference + number * plane + place + part + _REFERENCE_LEAD)
                    read += unpack(kind, frame, place, plane, origins, mask, payload, read)
                    place += step
                at += place - first

    decode.__qualname__ += str(kind)
    return decode


@subroutine
def _is_valid(payload: Any, length: int, count: int, plane: int, unit: int, channels: int) -> bool:
    if plane < LANES * unit or payload[0] >= count or load4(payload, 0) >> 8 < least_stride(unit):
        return False
    read, left = _HEADER_BYTES, -(-plane // (LANES * unit))
    while left > 0 and read < length:
        same, coded = payload[read], payload[read + 1]
        read, left = read + 2, left - same - coded
        for _ in range(coded):
            if read >= length:
                return False
            header = load8(payload, read)
            read += 2 * channels
            for nibble in range(BLOCKS * channels):
                code = header >> 4 * nibble & 7
                read += code + (code > 0)
    return left == 0 and read == length


@nogil_kernel
def count_invalid(
    payload_refs: np.ndarray, references: int, size: int, planes: int, unit: int
) -> int:
    """Of payloads that would leave themselves, the dictionary or the frame, or not fill the frame."""
    invalid = 0
    for source in payload_refs:
        payload, shape = bytes_at(source.address, source.length + SLACK), (unit, planes * unit)
        invalid += not _is_valid(payload, source.length, references, size // planes, *shape)
    return invalid


@subroutine
def _likest_reference(frame: Any, size: int, dictionary: Any) -> int:
    best = most = 0
    for number in range((len(dictionary) - SLACK) // size):
        score = 0
        for probe in range(_PROBES):
            at = (size - LANES) * (probe * 40503 & 0xFFFF) >> 16  # Spread by the golden ratio.
            score += count_ones(equal_lanes(frame, at, dictionary, number * size + at))
        if score >= most:
            best, most = number, score
    return best


def encoder(kind: int) -> Kernel:
    """A kernel that returns the payload's length, or -1 if that passes `limit`.

    `dictionary` ends in SLACK spare bytes. The output needs room for `size` + SLACK bytes.
    """
    _, planes, unit = KINDS[kind]
    channels = planes * unit
    mode_count = min(1 << channels, MOST_MODES)

    def encode(
        address: int, size: int, stride: int, dictionary: Any, out_address: int, limit: int
    ) -> int:
        frame, out = bytes_at(address, size + SLACK), bytes_at(out_address, size + SLACK)
        plane, number = size // planes, _likest_reference(frame, size, dictionary)
        origins, start = local_words(_ORIGINS), number * size
        inside = _aim(
            origins, unit, kind == WORDS, address_of(dictionary) + start - address, stride
        )
        limit = min(limit, size - 2 * LANES)  # So that one more group fits.
        store4(out, 0, number | stride << 8)
        store4(out, _HEADER_BYTES, 0)
        stretch, length = _HEADER_BYTES, _HEADER_BYTES + 2
        for at in range(0, plane, LANES * unit):
            place, agreed = min(at, plane - LANES * unit), _ALL_LANES
            for part in range(channels):
                to = part // unit * plane + place + part % unit * LANES
                agreed &= equal_lanes(frame, to, dictionary, start + to)
            is_coded = agreed != _ALL_LANES
            if out[stretch + is_coded] == _LONGEST_STRETCH or (out[stretch + 1] and not is_coded):
                store4(out, length, 0)
                stretch, length = length, length + 2
            out[stretch + is_coded] += 1
            if is_coded:
                best = 0x7FFF7FFF7FFF7FFF  # For each block, 16 bits: its least cost, and that mode.
                for mode in range(mode_count if place >= inside else 1):
                    widths = residuals.measure(
                        kind, frame, place, plane, origins, mode * _ALL_BLOCKS
                    )
                    best = _cheapest(best, widths, mode)
                modes = best & 7 | best >> 12 & 0x70 | best >> 24 & 0x700 | best >> 36 & 0x7000
                length += residuals.pack(kind, frame, place, plane, origins, modes, out, length)
            if length > limit:
                return -1
        return length

    encode.__qualname__ += str(kind)
    return nogil_kernel(encode)


@subroutine
def _cheapest(best: int, widths: int, mode: int) -> int:
    cheapest = 0
    for block in range(BLOCKS):
        cost = (widths >> 4 * block & 0x000F000F000F000F) * 0x0001000100010001 >> 48
        cheapest |= min(best >> 16 * block & 0xFFFF, cost << 3 | mode) << 16 * block
    return cheapest
