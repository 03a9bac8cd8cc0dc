"""The difference codec's payloads, and the kernels that write, check and decode them.

Pixels are predicted from one of the dictionary's references, or from the row above. They are taken
in groups of 32, which `residuals.py` describes. The last group ends with the image, and so may
overlap the one before it.

A payload starts with a uint32. Its low byte is the reference's number, and the others are the
*stride*: how many bytes back the row above is. Then come *stretches*. Each has a byte that counts
groups which equal the reference's, a byte that counts packed groups, and then those packed groups.
"""

import functools

import numpy as np

from replay_tf.core.codecs.differences import residuals
from replay_tf.core.codecs.differences.residuals import BLOCKS, KINDS, MOST_MODES, SIXTEEN_BIT
from replay_tf.core.jit.decorators import (
    Kernel,
    also_in_kernels,
    nogil_kernel,
    specialized,
    subroutine,
)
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
_HEADER_BYTES = 4
_LONGEST_STRETCH = 255
_FURTHEST_SIDEWAYS = 3  # A prediction from the row above is shifted by up to so many pixels.
_EVERY_BLOCK = 0x1111  # Times a mode, it gives that mode to all four blocks.
_ALL_LANES = (1 << LANES) - 1
_ORIGINS = 3 * MOST_MODES  # A prediction has up to three terms.
_PROBES = 48  # A frame is compared with every reference at so many places.
# The decoder prefetches so many bytes ahead.
_PAYLOAD_LEAD, _REFERENCE_LEAD = 2048, 1024


@also_in_kernels
def least_stride(pixel_bytes: int) -> int:
    """Returns the shortest stride with which no group is predicted from itself."""
    return (LANES + _FURTHEST_SIDEWAYS) * pixel_bytes


@subroutine
def _fill_origins(
    origins: np.ndarray, pixel_bytes: int, is_16_bit: bool, to_reference: int, stride: int
) -> int:
    """Sets each mode's origin, and returns the first offset that has all of them in the image.

    Mode 0 is the reference, which lies `to_reference` bytes from the frame.
    """
    origins[:] = to_reference
    if is_16_bit:
        # The prediction is a + b - c. Modes 0 and 1 are the reference and the row above, as b and
        # c cancel. Mode 2 extends the slope of the two rows above, and mode 3 the reference's.
        b, c = MOST_MODES, 2 * MOST_MODES
        origins[1] = origins[2] = origins[b + 2] = origins[b + 3] = -stride
        origins[c + 2] = -2 * stride
        origins[c + 3] = to_reference - stride
        return 2 * stride
    for mode in range(1, MOST_MODES):  # Straight above, and then ever further to either side.
        origins[mode] = -stride + mode // 2 * (pixel_bytes if mode & 1 else -pixel_bytes)
    return stride + _FURTHEST_SIDEWAYS * pixel_bytes


@functools.cache
def decoder(kind: int) -> Kernel:
    """Returns a `Codec.decode` for payloads that `encoder` wrote or `are_valid` passed."""
    _, planes, pixel_bytes = KINDS[kind]
    step = LANES * pixel_bytes  # The distance from one group to the next.

    def decode(payload: np.ndarray, dictionary: np.ndarray, frame: np.ndarray, size: int) -> None:
        plane_bytes = size // planes
        reference_start = payload[0] * size
        stride = load4(payload, 0) >> 8
        reference = address_of(dictionary) + reference_start
        origins = local_words(_ORIGINS)
        to_reference = reference - address_of(frame)
        below_top = _fill_origins(origins, pixel_bytes, kind == SIXTEEN_BIT, to_reference, stride)
        last = plane_bytes - step  # Where the last group starts.
        for ahead in range(0, min(len(payload), _PAYLOAD_LEAD), LINE):
            prefetch(address_of(payload) + ahead)
        read = _HEADER_BYTES
        at = 0
        while at < plane_bytes:
            same, packed = load1(payload, read), load1(payload, read + 1)
            read += 2
            for _ in range(same):
                for plane in range(planes):
                    for vector in range(pixel_bytes):
                        to = plane * plane_bytes + min(at, last) + vector * LANES
                        copy32(frame, to, dictionary, reference_start + to)
                at += step
            stop = at + packed * step
            # The top rows and the last group are special. Each turn of this loop takes groups that
            # are alike, so that the inner one tests nothing.
            while at < stop:
                first = place = min(at, last)
                mode_mask = -1 if first >= below_top else 0
                until = min(stop, last + 1 if mode_mask else min(below_top, last + 1))
                while place < until:
                    prefetch(address_of(payload) + read + _PAYLOAD_LEAD)
                    for plane in range(planes):
                        for line in range(0, step, LINE):
                            prefetch(
                                reference + plane * plane_bytes + place + line + _REFERENCE_LEAD
                            )
                    read += residuals.unpack(
                        kind, frame, place, plane_bytes, origins, mode_mask, payload, read
                    )
                    place += step
                at += place - first

    return specialized(decode, kind)


@subroutine
def _is_valid(
    payload: np.ndarray, references: int, plane_bytes: int, pixel_bytes: int, channels: int
) -> bool:
    """Returns whether decoding fills the frame, and stays in it, the payload and the dictionary."""
    length = len(payload) - SLACK
    step = LANES * pixel_bytes
    stride = load4(payload, 0) >> 8
    if plane_bytes < step or payload[0] >= references or stride < least_stride(pixel_bytes):
        return False
    read = _HEADER_BYTES
    groups_left = (plane_bytes + step - 1) // step
    while groups_left > 0 and read < length:
        same, packed = load1(payload, read), load1(payload, read + 1)
        read += 2
        groups_left -= same + packed
        for _ in range(packed):
            if read >= length:
                return False
            header = load8(payload, read)
            read += 2 * channels
            for nibble in range(BLOCKS * channels):
                code = header >> 4 * nibble & 7
                read += code + 1 if code else 0
    return groups_left == 0 and read == length


@nogil_kernel
def are_valid(
    payload_refs: np.ndarray, references: int, size: int, planes: int, pixel_bytes: int
) -> bool:
    for ref in payload_refs:
        payload = bytes_at(ref.address, ref.length + SLACK)
        if not _is_valid(payload, references, size // planes, pixel_bytes, planes * pixel_bytes):
            return False
    return True


@subroutine
def _closest_reference(frame: np.ndarray, size: int, dictionary: np.ndarray) -> int:
    """Returns the number of the reference that has the most bytes in common with the frame."""
    best = best_score = 0
    for number in range((len(dictionary) - SLACK) // size):
        score = 0
        for probe in range(_PROBES):
            at = (size - LANES) * (probe * 40503 & 0xFFFF) >> 16  # The golden ratio spreads them.
            score += count_ones(equal_lanes(frame, at, dictionary, number * size + at))
        if score >= best_score:
            best, best_score = number, score
    return best


@subroutine
def _keep_cheaper(best: int, widths: int, mode: int) -> int:
    """Returns `best` with this mode for each block whose widths it makes smaller.

    `best` has 16 bits for each block: the least sum of its widths, and then three bits of mode.
    """
    cheaper = 0
    for block in range(BLOCKS):
        # The product sums the block's widths over the channels.
        cost = (widths >> 4 * block & 0x000F000F000F000F) * 0x0001000100010001 >> 48
        cheaper |= min(best >> 16 * block & 0xFFFF, cost << 3 | mode) << 16 * block
    return cheaper


@functools.cache
def encoder(kind: int) -> Kernel:
    """Returns a kernel that encodes a frame, and gives the payload's length or -1 past `limit`.

    Its `dictionary` ends in SLACK bytes of padding. The payload needs room for `size` + SLACK.
    """
    _, planes, pixel_bytes = KINDS[kind]
    step = LANES * pixel_bytes
    mode_count = min(1 << planes * pixel_bytes, MOST_MODES)  # Each channel has a bit of the mode.

    def encode(
        address: int,
        size: int,
        stride: int,
        dictionary: np.ndarray,
        payload_address: int,
        limit: int,
    ) -> int:
        frame = bytes_at(address, size + SLACK)
        payload = bytes_at(payload_address, size + SLACK)
        plane_bytes = size // planes
        number = _closest_reference(frame, size, dictionary)
        origins = local_words(_ORIGINS)
        to_reference = address_of(dictionary) + number * size - address
        below_top = _fill_origins(origins, pixel_bytes, kind == SIXTEEN_BIT, to_reference, stride)
        limit = min(limit, size - 2 * LANES)  # One more group must fit.
        store4(payload, 0, number | stride << 8)
        store4(payload, _HEADER_BYTES, 0)
        stretch = _HEADER_BYTES  # Where the two counts of the current stretch are.
        length = stretch + 2
        for at in range(0, plane_bytes, step):
            place = min(at, plane_bytes - step)
            same_lanes = _ALL_LANES
            for plane in range(planes):
                for vector in range(pixel_bytes):
                    to = plane * plane_bytes + place + vector * LANES
                    same_lanes &= equal_lanes(frame, to, dictionary, number * size + to)
            is_same = same_lanes == _ALL_LANES
            counter = 0 if is_same else 1
            if payload[stretch + counter] == _LONGEST_STRETCH or (payload[stretch + 1] and is_same):
                stretch = length
                store4(payload, stretch, 0)
                length += 2
            payload[stretch + counter] += 1
            if not is_same:
                best = 0x7FFF7FFF7FFF7FFF
                for mode in range(mode_count if place >= below_top else 1):
                    widths = residuals.measure(
                        kind, frame, place, plane_bytes, origins, mode * _EVERY_BLOCK
                    )
                    best = _keep_cheaper(best, widths, mode)
                modes = best & 7 | best >> 12 & 0x70 | best >> 24 & 0x700 | best >> 36 & 0x7000
                length += residuals.pack(
                    kind, frame, place, plane_bytes, origins, modes, payload, length
                )
            if length > limit:
                return -1
        return length

    return nogil_kernel(specialized(encode, kind))
