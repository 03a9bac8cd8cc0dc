"""Splits stacks into frames, and rebuilds whole batches of stacks from stored payloads.

A stack is `count` frames of `size` bytes, interleaved in pieces of `piece` bytes. A piece is one
number when the stack axis is last, and the whole frame when it is first.
"""

from typing import Any

import numpy as np
from numba import types

from replay_tf.core.kernels import vectors
from replay_tf.core.kernels.callbacks import Callbacks
from replay_tf.core.kernels.jit import kernel, nogil_kernel, record, subroutine
from replay_tf.core.kernels.vectors import BYTES, LANES, LINE, SLACK, address_of, bytes_at

# Where a frame's payload is, and its codec's number. With no payload, all three are 0.
SOURCE = record(address="i8", length="i4", codec="i4")
RAW = 0  # The number of the codec whose payload is the frame.

# Which frames of each sample go to one output array.
TARGET = record(first_time="i8", times="i8", first_slot="i8", count="i8", size="i8", piece="i8")

HELD_FRAME = record(tag="i8", last_use="i8")  # What one place in the scratch space holds.
SPARE_BYTES = 4 * LANES  # The last bytes of the scratch space hold words between two shuffles.

MAX_BOOK_BYTES, MAX_REFERENCES = 1 << 24, 128
DECODERS = Callbacks(types.void(BYTES, BYTES, BYTES, types.int64))  # As `Codec.decode`.
_decode = DECODERS.caller()


@subroutine
def _copy_pieces(
    target: Any, to: int, to_step: int, source: Any, at: int, at_step: int, piece: int, count: int
) -> None:
    if piece == 1:
        for index in range(count):
            vectors.copy1(target, to + index * to_step, source, at + index * at_step)
    elif piece == 2:
        for index in range(count):
            vectors.copy2(target, to + index * to_step, source, at + index * at_step)
    elif piece == 4:
        for index in range(count):
            vectors.copy4(target, to + index * to_step, source, at + index * at_step)
    elif piece == 8:
        for index in range(count):
            vectors.copy8(target, to + index * to_step, source, at + index * at_step)
    else:
        for index in range(count):
            vectors.copy_bytes(target, to + index * to_step, source, at + index * at_step, piece)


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
                vectors.unweave4(frames, to, stacks, at, size)
            elif count == 3:
                vectors.unweave3(frames, to, stacks, at, size)
            elif count == 2:
                vectors.unweave2(frames, to, stacks, at, size)
            else:
                for group in range(0, count, 4):
                    plane = min(group, count - 4)
                    for lane in range(LANES):
                        vectors.copy4(stacks, spare + 4 * lane, stacks, at + lane * count + plane)
                    vectors.unweave4(frames, to + plane * size, stacks, spare, size)


@subroutine
def _four(planes: Any, first: int, count: int, size: int) -> Any:
    return (
        bytes_at(planes[first], size),
        bytes_at(planes[first + 1], size),
        bytes_at(planes[min(first + 2, count - 1)], size),
        bytes_at(planes[min(first + 3, count - 1)], size),
    )


@subroutine
def _weave(stack: Any, planes: Any, count: int, size: int, piece: int, scratch: Any) -> None:
    """Interleaves the frames at the addresses in `planes`."""
    if piece != 1 or size < LANES or count == 1:
        for plane in range(count):
            frame = bytes_at(planes[plane], size)
            _copy_pieces(stack, plane * piece, count * piece, frame, 0, piece, piece, size // piece)
        return
    four = _four(planes, 0, count, size)
    last = size - LANES
    if count == 4:
        for pixel in range(0, last, LANES):
            vectors.weave4(stack, 4 * pixel, four, pixel)
        vectors.weave4(stack, 4 * last, four, last)
        return
    spare = len(scratch) - SPARE_BYTES
    for step in range(0, size, LANES):
        pixel = min(step, last)
        if count == 3:
            vectors.weave3(stack, 3 * pixel, four, pixel)
        elif count == 2:
            vectors.weave2(stack, 2 * pixel, four, pixel)
        else:
            for group in range(0, count, 4):
                plane = min(group, count - 4)
                vectors.weave4(scratch, spare, _four(planes, plane, count, size), pixel)
                for lane in range(LANES):
                    vectors.copy4(stack, (pixel + lane) * count + plane, scratch, spare + 4 * lane)


@subroutine
def _decoded(source: Any, codecs: Any, size: int, scratch: Any, held: Any, now: int) -> int:
    """The address of the frame's bytes, which are decoded unless the scratch space holds them."""
    address = source.address
    if address and source.codec == RAW:
        return address
    tag = address if address else -size
    place = 0
    for other in range(len(held)):
        if held[other].tag == tag:
            place = other
            break
        if held[other].last_use < held[place].last_use:
            place = other
    room = (len(scratch) - SPARE_BYTES) // len(held)
    frame = bytes_at(address_of(scratch) + place * room, size + SLACK)
    held[place].last_use = now
    if held[place].tag != tag:
        held[place].tag = tag
        if address:
            codec, payload = codecs[source.codec], bytes_at(address, source.length + SLACK)
            book = bytes_at(codec.book, MAX_BOOK_BYTES + SLACK)
            _decode(codec.decoder, (payload, book, frame, size))
        else:
            frame[:size] = 0
    return address_of(frame)


@subroutine
def _prefetch_sample(sources: Any, sample: int) -> None:
    for time in range(min(sources.shape[1], 2)):
        for source in sources[sample, time]:
            for at in range(0, min(source.length, 7 * LINE) + LINE, LINE):
                vectors.prefetch(source.address + at)


@nogil_kernel
def rebuild(
    sources: np.ndarray,
    codecs: np.ndarray,
    targets: np.ndarray,
    slab: np.ndarray,
    offsets: np.ndarray,
    claimed: np.ndarray,
    scratch: np.ndarray,
    held: np.ndarray,
    planes: np.ndarray,
) -> None:
    """Builds the stacks of sources[sample, time, slot], each target's at its offset in `slab`.

    Several threads may run this on one batch: each claims its next sample from `claimed`.
    """
    for place in held:
        place.tag = place.last_use = 0
    now = 0
    following = vectors.fetch_and_add(claimed, 1)
    while following < len(sources):
        sample, following = following, vectors.fetch_and_add(claimed, 1)
        if following < len(sources):
            _prefetch_sample(sources, following)
        for time in range(sources.shape[1]):
            for target, offset in zip(targets, offsets):
                row, count, size = time - target.first_time, target.count, target.size
                if not 0 <= row < target.times:
                    continue
                for plane in range(count):
                    now += 1
                    source = sources[sample, time, target.first_slot + plane]
                    planes[plane] = _decoded(source, codecs, size, scratch, held, now)
                start = address_of(slab) + offset + (sample * target.times + row) * count * size
                _weave(bytes_at(start, count * size), planes, count, size, target.piece, scratch)


@kernel
def locate_array(array: np.ndarray) -> int:
    """The address of a byte array, several times faster than `array.ctypes.data`."""
    return address_of(array)


@nogil_kernel
def join_payloads(sources: np.ndarray, joined: np.ndarray) -> None:
    """Copies the payloads of a list of sources into `joined`, end to end."""
    to = 0
    for source in sources:
        vectors.copy_bytes(joined, to, bytes_at(source.address, source.length), 0, source.length)
        to += source.length
