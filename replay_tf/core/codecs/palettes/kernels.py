"""Compiled code that turns a frame's values into a palette's codes, and back.

Each format has kernels of its own, which are compiled at its first use.
"""

import functools

import numpy as np

from replay_tf.core.codecs.palettes import vectors as palette_vectors
from replay_tf.core.codecs.palettes.palette import CODES, PaletteFormat
from replay_tf.core.codecs.payload_refs import DECODERS, MAX_DICTIONARY_BYTES
from replay_tf.core.jit.decorators import (
    Kernel,
    inline_subroutine,
    kernel,
    nogil_kernel,
    record,
    specialized,
)
from replay_tf.core.jit.vectors import (
    SLACK,
    bytes_at,
    copy_bytes,
    load1,
    load4,
    load8,
    store1,
)

# A hash table finds a value's code. It is mostly empty, so that a search seldom takes two steps.
_HASH_BITS = 12
HASH_CELLS = 1 << _HASH_BITS
EMPTY = -1
_MULTIPLIER = -0x61C8864680B583EB  # It is 2**64 over the golden ratio.

_CODES_AT_ONCE = 24  # The loop over so many is unrolled. It is a multiple of any number of tables.

# A `decoder` takes this in place of a dictionary. Without an inner decoder, a payload is the codes.
ADDRESSES = record(inner_decoder="i8", references="i8", entries="i8")
_INNER_DECODER, _REFERENCES, _ENTRIES = range(0, ADDRESSES.itemsize, 8)
_call_decoder = DECODERS.caller()


@inline_subroutine
def _first_cell(value: int) -> int:
    return (value * _MULTIPLIER >> 64 - _HASH_BITS) & HASH_CELLS - 1


@kernel
def enter(cells: np.ndarray, values: np.ndarray, codes: np.ndarray) -> None:
    """Enters the codes of values in one hash table, unless they are there already."""
    for value, code in zip(values, codes):
        cell = _first_cell(value)
        while cells[cell] != EMPTY and cells[cell] != code:
            cell = (cell + 1) % HASH_CELLS
        cells[cell] = code


@functools.cache
def encoder(format: PaletteFormat) -> Kernel:
    """Returns a kernel that writes a frame's codes, and tells whether every value had one."""
    _, width, tables, is_planar = format
    is_split = format.is_split
    mask = (1 << 8 * width) - 1 if width < 8 else -1

    def encode(address: int, cells: np.ndarray, entries: np.ndarray, codes: np.ndarray) -> bool:
        count = len(codes)
        frame = bytes_at(address, count * width + SLACK)
        pixels = count // tables
        for pixel in range(pixels):
            for table in range(tables):
                at = table * pixels + pixel if is_planar else pixel * tables + table
                if is_split:
                    value = frame[at] | frame[count + at] << 8 | frame[2 * count + at] << 16
                else:
                    value = load8(frame, at * width) & mask
                cell = _first_cell(value)
                while True:
                    code = cells[table, cell]
                    if code == EMPTY:
                        return False
                    if np.int64(entries[table, code]) == value:
                        break
                    cell = (cell + 1) % HASH_CELLS
                codes[at] = code
        return True

    return nogil_kernel(specialized(encode, format.name))


@inline_subroutine
def _look_up(
    frame: np.ndarray, codes: np.ndarray, entries: np.ndarray, width: int, tables: int
) -> None:
    """Writes the codes' values side by side, taking each from the next table in turn.

    Once it is inlined, `width` is a constant, so LLVM turns each copy into plain moves.
    """
    entry_bytes = width + width % 2
    whole = max(len(codes) - 1, 0) // _CODES_AT_ONCE * _CODES_AT_ONCE
    for first in range(0, whole, _CODES_AT_ONCE):
        for step in range(_CODES_AT_ONCE):
            at = first + step
            entry = step % tables * CODES + load1(codes, at)
            # To copy a colour's whole entry is quicker, and the next value covers its last byte.
            copy_bytes(frame, at * width, entries, entry * entry_bytes, entry_bytes)
    for at in range(whole, len(codes)):
        entry = at % tables * CODES + load1(codes, at)
        copy_bytes(frame, at * width, entries, entry * entry_bytes, width)


@inline_subroutine
def _look_up_planes(frame: np.ndarray, codes: np.ndarray, entries: np.ndarray, first: int) -> None:
    """Writes the colour of each code from `first` on, as a byte in each of three planes."""
    count = len(codes)
    for at in range(first, count):
        colour = load4(entries, 4 * load1(codes, at))
        for plane in range(3):
            store1(frame, plane * count + at, colour >> 8 * plane)


@functools.cache
def decoder(format: PaletteFormat) -> Kernel:
    """Returns a `Codec.decode` whose `dictionary` is the bytes of one ADDRESSES.

    It decodes the codes into the end of the frame. Values are then written from the frame's start,
    and so overwrite only codes that have been read.
    """
    width, is_split = format.width, format.is_split
    planes = format.tables if format.is_planar else 1
    tables = format.tables // planes  # Each plane has so many.
    table_bytes = CODES * format.entry_dtype.itemsize

    def decode(payload: np.ndarray, dictionary: np.ndarray, frame: np.ndarray, size: int) -> None:
        inner_decoder = load8(dictionary, _INNER_DECODER)
        references = bytes_at(load8(dictionary, _REFERENCES), MAX_DICTIONARY_BYTES + SLACK)
        entries = bytes_at(load8(dictionary, _ENTRIES), planes * tables * table_bytes)
        codes = payload
        if inner_decoder:
            codes = frame[size - size // width :]
            _call_decoder(inner_decoder, (payload, references, codes, size // width))
        count = size // width // planes
        for plane in range(planes):
            at = plane * count
            table = plane * table_bytes
            done = palette_vectors.look_up(
                frame, at * width, codes, at, entries, table, count, width, tables, is_split
            )
            if is_split:
                _look_up_planes(frame, codes[:count], entries, done)
            else:
                rest = codes[at + done : at + count]
                _look_up(frame[(at + done) * width :], rest, entries[table:], width, tables)

    return specialized(decode, format.name)
