"""Splits stacks into frames, and rebuilds whole batches of stacks from stored payloads.

A stack is `count` frames of `size` bytes, interleaved in pieces of `piece` bytes. A piece is one
number when the stack axis is last, and the whole frame when it is first. Where each `channels`
of them are joined into one image, it is a shorter stack of larger frames, in larger pieces.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from replay_tf.core.codecs import copy_run_kernels, interleaving, line_tables
from replay_tf.core.codecs.payload_refs import CODEC, JOINED, RAW
from replay_tf.core.jit import vectors
from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import nogil_kernel, per_row, record, subroutine
from replay_tf.core.jit.structs import record_reader
from replay_tf.core.jit.vectors import BYTES, LINE, SLACK, address_of, bytes_at

# Which frames of each sample go to one output array.
TARGET = record(
    first_time="i8",
    times="i8",
    first_slot="i8",
    count="i8",
    size="i8",
    piece="i8",
    interleaver="i8",  # The address of the vector code for slices, or 0.
    channels="i8",
    image_interleaver="i8",  # The same for images of so many channels. Others are interleaved slowly.
    is_streamed="i8",  # Its stacks are written past the cache.
    runs_decoder="i8",  # If `interleaver` takes line tables, the address of `runs.decode`. Or 0.
)

# What one place in the scratch space holds, and the address that a interleaver takes for it.
HELD_FRAME = record(tag="i8", last_use="i8", address="i8")

# The places in the scratch space share these. A frame whose table would not fit is decoded whole.
_LINE_TABLE_WORDS = 4000
_BY_LINES = 1 << 62  # In a tag: the frame may have a line table.

MAX_DICTIONARY_BYTES, MAX_REFERENCES = 1 << 24, 128
DECODERS = Callbacks(types.void(BYTES, BYTES, BYTES, types.int64))  # As `Codec.decode`.
_decode, _interleave_vectors = DECODERS.caller(), interleaving.INTERLEAVERS.caller()
_CODEC_BYTES, _codec_at = CODEC.itemsize, record_reader(CODEC)


def target_of(
    is_streamed: bool,
    first_time: int,
    times: int,
    first_slot: int,
    count: int,
    size: int,
    piece: int,
    channels: int,
) -> tuple:
    """A TARGET, whose vector code this compiles."""
    of_slices = interleaving.interleaver(count, size, piece, is_streamed)
    of_images = interleaving.interleaver(
        count // channels, size * channels, piece * channels, is_streamed
    )
    takes_tables = interleaving.takes_line_tables(count, size, piece)
    return (
        first_time,
        times,
        first_slot,
        count,
        size,
        piece,
        of_slices,
        channels,
        of_images,
        is_streamed,
        DECODERS.address_of(copy_run_kernels.decode if takes_tables else None),
    )


def frame_sizes(payload_refs: np.ndarray, slot_sizes: np.ndarray) -> np.ndarray:
    """The size of the frame at each of payload_refs[..., slot] that has one."""
    sizes = np.broadcast_to(slot_sizes, payload_refs.shape).flatten()
    firsts = np.flatnonzero(payload_refs["address"] != JOINED)
    if len(firsts) < len(sizes):
        sizes[firsts] = np.add.reduceat(sizes, firsts)
    return sizes.reshape(payload_refs.shape)


def splitter(count: int, size: int, piece: int) -> Callable[[np.ndarray, np.ndarray, int], None]:
    """A function `split(stacks, frames, size)`, which deals out every stack in `stacks`."""
    return interleaving.splitter(count, size, piece) or functools.partial(_split, count, piece)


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
def _split(count: int, piece: int, stacks: np.ndarray, frames: np.ndarray, size: int) -> None:
    for start in range(0, len(stacks), count * size):
        for plane in range(count):
            to, at = start + plane * size, start + plane * piece
            _copy_pieces(frames, to, piece, stacks, at, count * piece, piece, size // piece)


@subroutine
def _interleave(
    stack: Any, planes: Any, count: int, size: int, piece: int, interleaver: int
) -> None:
    """Interleaves the frames at the addresses in `planes`."""
    if interleaver:
        _interleave_vectors(interleaver, (stack, planes, size))
        return
    piece = piece if count > 1 else size
    for plane in range(count):
        frame = bytes_at(planes[plane], size)
        _copy_pieces(stack, plane * piece, count * piece, frame, 0, piece, piece, size // piece)


@per_row
def _payload_and_dictionary(source: Any, codec: Any) -> tuple[np.ndarray, np.ndarray]:
    payload = bytes_at(source.address, source.length + SLACK)
    return payload, bytes_at(codec.dictionary, MAX_DICTIONARY_BYTES + SLACK)


@subroutine
def _decode_into(frame: Any, size: int, source: Any, codec: Any) -> None:
    payload, dictionary = _payload_and_dictionary(source, codec)
    _decode(codec.decoder, (payload, dictionary, frame, size))


@subroutine
def _stream(address: int, source: Any) -> None:
    target, head = bytes_at(address, len(source)), min(-address % LINE, len(source))
    tail = len(source) - (len(source) - head) % LINE
    vectors.copy_bytes(target, 0, source, 0, head)
    for at in range(head, tail, LINE):
        vectors.stream_line(target, at, source, at)
    vectors.copy_bytes(target, tail, source, tail, len(source) - tail)


@per_row
def _decoded(
    source: Any,
    codecs: int,
    size: int,
    scratch: Any,
    held: Any,
    places: int,
    now: int,
    tables: Any,
    runs_decoder: int,
) -> int:
    """The frame's address for a interleaver. It is decoded unless the scratch space holds it.

    If its codec has `runs_decoder`, it may get a line table, in its place's share of `tables`.
    """
    address = source.address
    if address and source.codec == RAW:
        return address
    codec = _codec_at(codecs + source.codec * _CODEC_BYTES)
    table_room = len(tables) // len(held) * 8
    is_by_lines = codec.decoder == runs_decoder and line_tables.table_bytes(size) <= table_room
    tag = address + _BY_LINES * is_by_lines if address else -size
    place = 0
    for other in range(places):
        if held[other].tag == tag:
            place = other
            break
        if held[other].last_use < held[place].last_use:
            place = other
    room = len(scratch) // len(held)
    frame = bytes_at(address_of(scratch) + place * room, size + SLACK)
    held[place].last_use = now
    if held[place].tag != tag:
        held[place].tag, held[place].address = tag, address_of(frame)
        table = bytes_at(address_of(tables) + place * table_room, table_room)
        payload, dictionary = _payload_and_dictionary(source, codec)
        if not address:
            frame[:size] = 0
        elif is_by_lines and copy_run_kernels.decode_lines(payload, dictionary, frame, size, table):
            held[place].address = -address_of(table)
        else:
            _decode_into(frame, size, source, codec)
    return held[place].address


@subroutine
def _prefetch_sample(payload_refs: Any, sample: int) -> None:
    for time in range(min(payload_refs.shape[1], 2)):
        for source in payload_refs[sample, time]:
            for at in range(0, 8 * LINE, LINE):  # A count that varied would be mispredicted.
                vectors.prefetch(source.address + min(at, source.length))


@subroutine
def _claim(claimed: np.ndarray, total: int, threads: int) -> tuple[int, int]:
    """Takes on a range of samples. A claim is slow, so they are long at first and short at last."""
    wanted = max((total - claimed[0]) // (2 * threads - 1), 1)
    first = vectors.fetch_and_add(claimed, wanted)
    return first, min(first + wanted, total)


@subroutine
def rebuild(
    payload_refs: np.ndarray,
    codec_tables: np.ndarray,
    targets: np.ndarray,
    outputs: np.ndarray,
    claimed: np.ndarray,
    threads: int,
    scratch: np.ndarray,
    held: np.ndarray,
    planes: np.ndarray,
) -> None:
    """Builds the stacks of payload_refs[sample, time, slot], each target's at its address in `outputs`.

    Each sample has the address of a CODEC table. Up to so many `threads` run this on one batch:
    claimed[0] counts the samples that they have taken on.
    """
    for place in held:
        place.tag = place.last_use = 0
    tables, now = vectors.local_words(_LINE_TABLE_WORDS), 0
    sample = stop = -1
    while True:
        sample += 1
        if sample >= stop:
            sample, stop = _claim(claimed, len(payload_refs), threads)
            if sample >= stop:
                return
            _prefetch_sample(payload_refs, sample)
        if sample + 1 < stop:
            _prefetch_sample(payload_refs, sample + 1)
        codecs = codec_tables[sample]
        for time in range(payload_refs.shape[1]):
            for target, output in zip(targets, outputs):
                row, slots, first = time - target.first_time, target.count, target.first_slot
                if not 0 <= row < target.times:
                    continue
                own, channels = payload_refs[sample, time], 1
                while channels < slots and own[first + channels].address == JOINED:
                    channels += 1
                count, size, places, interleaver = slots, target.size, len(held), target.interleaver
                if channels > 1:  # Fewer places keep the larger frames in the processor's cache.
                    count, size, places = count // channels, size * channels, places // channels
                    interleaver = target.image_interleaver if channels == target.channels else 0
                start = output + (sample * target.times + row) * count * size
                if count == 1 and own[first].codec != RAW and not target.is_streamed:
                    # What spills may fall only on this sample's later frames, which come next.
                    codec = _codec_at(codecs + own[first].codec * _CODEC_BYTES)
                    room = (target.times - row) * size
                    if room >= size + SLACK * codec.spills:
                        _decode_into(bytes_at(start, room), size, own[first], codec)
                        continue
                runs_decoder = target.runs_decoder if channels == 1 else 0
                for plane in range(count):
                    now += 1
                    source = own[first + plane * channels]
                    planes[plane] = _decoded(
                        source, codecs, size, scratch, held, places, now, tables, runs_decoder
                    )
                piece = target.piece * channels
                if target.is_streamed and (count == 1 or piece == size):
                    for plane in range(count):
                        _stream(start + plane * size, bytes_at(planes[plane], size))
                else:
                    _interleave(
                        bytes_at(start, count * size), planes, count, size, piece, interleaver
                    )


@nogil_kernel
def join_payloads(payload_refs: np.ndarray, joined: np.ndarray) -> None:
    """Copies the payloads of a list of payload_refs into `joined`, end to end."""
    to = 0
    for source in payload_refs:
        vectors.copy_bytes(joined, to, bytes_at(source.address, source.length), 0, source.length)
        to += source.length
