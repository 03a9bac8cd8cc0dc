"""Splits stacks into frames, and rebuilds whole batches of stacks from stored payloads.

A stack is `count` frames of `size` bytes, interleaved in pieces of `piece` bytes. A piece is one
number when the stack axis is last, and the whole frame when it is first.
"""

from typing import Any

import numpy as np

from replay_tf.core.kernels import runs
from replay_tf.core.kernels.jit import kernel, nogil_kernel, subroutine
from replay_tf.core.kernels.vectors import (
    LANES,
    LINE,
    address_of,
    bytes_at,
    copy1,
    copy2,
    copy4,
    copy8,
    copy_bytes,
    fetch_and_add,
    prefetch,
    unweave2,
    unweave3,
    unweave4,
    weave2,
    weave3,
    weave4,
)

# A source says where a frame's payload is. An ADDRESS of 0 stands for a frame of zeros.
ADDRESS, LENGTH, BOOK = range(3)
SOURCE_FIELDS = 3
RAW = 0  # As a BOOK: the payload is the frame. A negative BOOK names a codec that Python runs.

# A target says which frames of each sample go to one output array.
FIRST_TIME, TIMES, FIRST_SLOT, COUNT, SIZE, PIECE, OUTPUT = range(7)

SPARE_BYTES = 4 * LANES  # The last bytes of the scratch space hold words between two shuffles.
_KEY, _STAMP, _PLANE = range(3)  # The rows of the table of what the scratch space holds.
CACHE_ROWS = 3


@subroutine
def _copy_pieces(
    target: Any, to: int, to_step: int, source: Any, at: int, at_step: int, piece: int, count: int
) -> None:
    if piece == 1:
        for index in range(count):
            copy1(target, to + index * to_step, source, at + index * at_step)
    elif piece == 2:
        for index in range(count):
            copy2(target, to + index * to_step, source, at + index * at_step)
    elif piece == 4:
        for index in range(count):
            copy4(target, to + index * to_step, source, at + index * at_step)
    elif piece == 8:
        for index in range(count):
            copy8(target, to + index * to_step, source, at + index * at_step)
    else:
        for index in range(count):
            copy_bytes(target, to + index * to_step, source, at + index * at_step, piece)


@nogil_kernel
def split(stacks: np.ndarray, frames: np.ndarray, count: int, size: int, piece: int) -> None:
    """Deals out every stack in `stacks`, whose last SPARE_BYTES are scratch space."""
    spare = len(stacks) - SPARE_BYTES
    for start in range(0, spare, count * size):
        if piece != 1 or size < LANES:
            for plane in range(count):
                to, at = start + plane * size, start + plane * piece
                _copy_pieces(frames, to, piece, stacks, at, count * piece, piece, size // piece)
            continue
        for step in range(0, size, LANES):
            pixel = min(step, size - LANES)
            to, at = start + pixel, start + pixel * count
            if count == 4:
                unweave4(frames, to, stacks, at, size)
            elif count == 3:
                unweave3(frames, to, stacks, at, size)
            elif count == 2:
                unweave2(frames, to, stacks, at, size)
            else:
                for group in range(0, count, 4):
                    plane = min(group, count - 4)
                    for lane in range(LANES):
                        copy4(stacks, spare + 4 * lane, stacks, at + lane * count + plane)
                    unweave4(frames, to + plane * size, stacks, spare, size)


@subroutine
def _four_planes(cache: Any, first: int, count: int, size: int) -> Any:
    return (
        bytes_at(cache[_PLANE, first], size),
        bytes_at(cache[_PLANE, first + 1], size),
        bytes_at(cache[_PLANE, min(first + 2, count - 1)], size),
        bytes_at(cache[_PLANE, min(first + 3, count - 1)], size),
    )


@subroutine
def _weave(stack: Any, cache: Any, count: int, size: int, piece: int, scratch: Any) -> None:
    if piece != 1 or size < LANES or count == 1:
        for plane in range(count):
            frame = bytes_at(cache[_PLANE, plane], size)
            _copy_pieces(stack, plane * piece, count * piece, frame, 0, piece, piece, size // piece)
        return
    planes = _four_planes(cache, 0, count, size)
    last = size - LANES
    if count == 4:
        for pixel in range(0, last, LANES):
            weave4(stack, 4 * pixel, planes, pixel)
        weave4(stack, 4 * last, planes, last)
        return
    spare = len(scratch) - SPARE_BYTES
    for step in range(0, size, LANES):
        pixel = min(step, last)
        if count == 3:
            weave3(stack, 3 * pixel, planes, pixel)
        elif count == 2:
            weave2(stack, 2 * pixel, planes, pixel)
        else:
            for group in range(0, count, 4):
                plane = min(group, count - 4)
                weave4(scratch, spare, _four_planes(cache, plane, count, size), pixel)
                for lane in range(LANES):
                    copy4(stack, (pixel + lane) * count + plane, scratch, spare + 4 * lane)


@subroutine
def _decoded(source: Any, size: int, scratch: Any, cache: Any, stamp: int) -> int:
    """The address of the frame's bytes, which are decoded unless the scratch space holds them."""
    address = source[ADDRESS]
    if address and source[BOOK] == RAW:
        return address
    key = address if address else -size
    place = 0
    for other in range(cache.shape[1]):
        if cache[_KEY, other] == key:
            place = other
            break
        if cache[_STAMP, other] < cache[_STAMP, place]:
            place = other
    room = (len(scratch) - SPARE_BYTES) // cache.shape[1]
    frame = bytes_at(address_of(scratch) + place * room, size + runs.SLACK)
    cache[_STAMP, place] = stamp
    if cache[_KEY, place] != key:
        cache[_KEY, place] = key
        if address:
            payload = bytes_at(address, source[LENGTH] + runs.SLACK)
            runs.decode(
                payload, bytes_at(source[BOOK], runs.MAX_BOOK_BYTES + runs.SLACK), frame, size
            )
        else:
            for at in range(size):
                frame[at] = 0
    return address_of(frame)


@subroutine
def _prefetch_sample(sources: Any, sample: int) -> None:
    for time in range(min(sources.shape[1], 2)):
        for slot in range(sources.shape[2]):
            address = sources[sample, time, slot, ADDRESS]
            for at in range(0, min(sources[sample, time, slot, LENGTH], 7 * LINE) + LINE, LINE):
                prefetch(address + at)


@nogil_kernel
def rebuild(
    sources: np.ndarray,
    targets: np.ndarray,
    claimed: np.ndarray,
    scratch: np.ndarray,
    cache: np.ndarray,
) -> None:
    """Builds the stacks of sources[sample, time, slot].

    Several threads may run this on one batch: each claims its next sample from `claimed`.
    """
    for place in range(cache.shape[1]):
        cache[_KEY, place] = cache[_STAMP, place] = 0
    stamp = 0
    following = fetch_and_add(claimed, 1)
    while following < len(sources):
        sample, following = following, fetch_and_add(claimed, 1)
        if following < len(sources):
            _prefetch_sample(sources, following)
        for time in range(sources.shape[1]):
            for target in targets:
                row = time - target[FIRST_TIME]
                if not 0 <= row < target[TIMES]:
                    continue
                count, size = target[COUNT], target[SIZE]
                for plane in range(count):
                    stamp += 1
                    source = sources[sample, time, target[FIRST_SLOT] + plane]
                    cache[_PLANE, plane] = _decoded(source, size, scratch, cache, stamp)
                start = target[OUTPUT] + (sample * target[TIMES] + row) * count * size
                _weave(bytes_at(start, count * size), cache, count, size, target[PIECE], scratch)


@kernel
def locate_array(array: np.ndarray) -> int:
    """The address of a byte array, several times faster than `array.ctypes.data`."""
    return address_of(array)


@nogil_kernel
def pack_payloads(sources: np.ndarray, packed: np.ndarray) -> None:
    """Copies the payloads of a list of sources into `packed`, end to end."""
    to = 0
    for source in sources:
        copy_bytes(packed, to, bytes_at(source[ADDRESS], source[LENGTH]), 0, source[LENGTH])
        to += source[LENGTH]


@nogil_kernel
def count_invalid(sources: np.ndarray, book_bytes: int, size: int) -> int:
    """How many of a list of sources could not be decoded safely against a book of that length."""
    invalid = 0
    for source in sources:
        payload = bytes_at(source[ADDRESS], source[LENGTH] + runs.SLACK)
        invalid += not runs.is_valid(payload, source[LENGTH], book_bytes, size)
    return invalid
