"""The copy-run codec: a frame as literals, and runs copied from a book or from earlier in itself.

A payload is a sequence of tokens. Each is a little-endian uint16, then its mode's extra bytes,
then its literals:

    bits 0-3   how many literal bytes to write
    bits 4-5   the mode, which says where the run comes from
    bits 6-15  how many bytes to copy after the literals

A shift is a run's offset in the book minus its offset in the frame. Both shifts start at 0. For a
run from the frame itself, it is _OWN less the distance back.
"""

from typing import Any

import numpy as np

from replay_tf.core.kernels.jit import nogil_kernel, subroutine
from replay_tf.core.kernels.vectors import (
    LANES,
    SLACK,
    bytes_at,
    copy16,
    copy32,
    copy128,
    equal_lanes,
    lanes_holding,
    load4,
    load8,
    store4,
    trailing_zeros,
)

_SAME_SHIFT = 0
_PREVIOUS_SHIFT = 1
_SAME_PLACE = 2  # One extra byte: the number of a reference.
_ANYWHERE = 3  # Three extra bytes: an offset in the book.
# As _SAME_PLACE, but the byte's top bit is set, and its others and a second byte are a distance.
_EARLIER = 6
_OWN, _FURTHEST = -(1 << 40), (1 << 15) - 1

_MAX_LITERALS, _MAX_RUN = 15, 1023

CELL = 8  # The encoder keeps a one-byte hash of every CELL bytes of every reference.
WAYS = 2  # Offsets kept for each hash of a few bytes.
_LEAST_GAIN = 7  # Shorter runs save next to nothing, and each costs a token's time to decode.
_MOST_LISTED = 256  # Of the places that a long run passes over.
_MULTIPLIER = -0x61C8864680B583EB  # 2**64 over the golden ratio.
_ALL_LANES = (1 << LANES) - 1


@subroutine
def _extra_bytes(mode: int) -> int:
    return (0x2003100 >> (4 * mode)) & 15


@subroutine
def _is_earlier(word: int) -> bool:
    return word & 0x800030 == 0x800000 | _SAME_PLACE << 4


@subroutine
def _next_shift(word: int, at: int, size: int, shift: int, previous: int) -> tuple[int, int]:
    mode = (word >> 4) & 3
    given = ((word >> 16) & 0xFFFFFF) - at if mode & 1 else ((word >> 16) & 0xFF) * size
    if _is_earlier(word):
        given = _OWN - (word >> 16 & 0x7F | word >> 17 & 0x7F80)
    kept = previous if mode & 1 else shift
    return (given if mode & 2 else kept), (shift if mode else previous)


def decode(payload: Any, book: Any, frame: Any, size: int) -> None:
    """Decodes a payload that `encode` wrote or `count_invalid` passed."""
    read = at = shift = previous = 0
    while at < size:
        word = load8(payload, read)
        literals, run = word & 15, (word >> 6) & _MAX_RUN
        read += 2 + _extra_bytes((word >> 4) & 3) + _is_earlier(word)
        copy16(frame, at, payload, read)
        read += literals
        at += literals
        shift, previous = _next_shift(word, at, size, shift, previous)
        end = at + run
        if shift < _OWN:
            start = at + shift - _OWN
            while at < end:  # A run may overlap its source: each round doubles what there is.
                back, stop = at - start, min(end, 2 * at - start)
                while at < stop:
                    copy32(frame, at, frame, at - back)
                    at += LANES
                at = stop
            continue
        copy128(frame, at, book, at + shift)
        at += 128
        while at < end:
            copy128(frame, at, book, at + shift)
            at += 128
        at = end


@subroutine
def _is_valid(payload: Any, length: int, book_bytes: int, size: int) -> bool:
    """Whether decoding stays inside the payload, the book and the frame, and fills the frame."""
    read = at = shift = previous = 0
    while at < size and read < length:
        word = load8(payload, read)
        literals, run = word & 15, (word >> 6) & _MAX_RUN
        read += 2 + _extra_bytes((word >> 4) & 3) + _is_earlier(word) + literals
        at += literals
        shift, previous = _next_shift(word, at, size, shift, previous)
        if at + shift - _OWN * (shift < _OWN) < 0 or at + shift + run > book_bytes:
            return False
        at += run
    return at == size and read == length


@nogil_kernel
def count_invalid(sources: np.ndarray, book_bytes: int, size: int) -> int:
    invalid = 0
    for source in sources:
        payload = bytes_at(source.address, source.length + SLACK)
        invalid += not _is_valid(payload, source.length, book_bytes, size)
    return invalid


@subroutine
def _cell_hash(array: Any, at: int) -> int:
    return ((load8(array, at) * _MULTIPLIER) >> 56) & 0xFF


@subroutine
def _bucket(array: Any, at: int, offsets: Any) -> int:
    return (((load8(array, at) << 16) * _MULTIPLIER) >> 40) & (len(offsets) - WAYS)


@subroutine
def _capacity(cells: Any, size: int) -> int:
    return (len(cells) - SLACK) // (size // CELL)


@nogil_kernel
def study(book: np.ndarray, number: int, size: int, cells: np.ndarray, offsets: np.ndarray) -> None:
    """Enters reference `number` in the encoder's two tables."""
    start, capacity = number * size, _capacity(cells, size)
    for cell in range(size // CELL):
        cells[cell * capacity + number] = _cell_hash(book, start + cell * CELL)
    for at in range(start, start + size - CELL):
        word = load8(book, at)
        if word == load8(book, at + 1) and word == load8(book, max(at - 1, 0)):
            continue  # The start of a flat stretch offers the longest run.
        if number and word == load8(book, at - size):
            continue
        bucket = _bucket(book, at, offsets)
        for way in range(WAYS - 1, 0, -1):
            offsets[bucket + way] = offsets[bucket + way - 1]
        offsets[bucket] = at


@subroutine
def _run_length(frame: Any, size: int, at: int, book: Any, shift: int) -> int:
    if shift < _OWN:
        book, shift = frame, shift - _OWN
    stop = min(size, len(book) - SLACK - shift)
    end = at
    while end < stop:
        different = equal_lanes(frame, end, book, end + shift) ^ _ALL_LANES
        if different:
            end += trailing_zeros(different)
            break
        end += LANES
    return max(min(end, stop) - at, 0)


@subroutine
def _list_places(frame: Any, listed: int, stop: int, recent: Any) -> int:
    """Enters the places from `listed` to `stop`, and returns where to go on."""
    for at in range(max(listed, stop - _MOST_LISTED), stop):
        bucket = _bucket(frame, at, recent)
        for way in range(WAYS - 1, 0, -1):
            recent[bucket + way] = recent[bucket + way - 1]
        recent[bucket] = at
    return max(listed, stop)


@subroutine
def _holders(cells: Any, at: int, value: int) -> int:
    return lanes_holding(cells, at, value) | lanes_holding(cells, at + LANES, value) << LANES


@subroutine
def _likest_reference(frame: Any, size: int, cell: int, cells: Any, count: int, width: int) -> int:
    """The reference that seems to agree with the frame longest from `cell` on, or -1."""
    low = (1 << count) - 1 if count < 64 else -1
    high = 0 if count <= 64 else (1 << (count - 64)) - 1 if count < 128 else -1
    first = cell
    while cell < size // CELL:
        value = _cell_hash(frame, cell * CELL)
        next_low = low & _holders(cells, cell * width, value)
        next_high = high & _holders(cells, cell * width + 64, value)
        if not next_low | next_high:
            break
        low, high = next_low, next_high
        cell += 1
    if cell == first:
        return -1
    return trailing_zeros(low) if low else 64 + trailing_zeros(high)


@subroutine
def _emit(
    out: Any, to: int, frame: Any, start: int, at: int, run: int, mode: int, to_add: int
) -> int:
    """Writes the tokens for the literals frame[start:at] and one run. Returns the new end."""
    while True:
        literals = min(at - start, _MAX_LITERALS)
        if start + literals < at:
            token_mode = copied = 0
        else:
            token_mode, copied, mode = mode, min(run, _MAX_RUN), _SAME_SHIFT
        store4(out, to, literals | (token_mode & 3) << 4 | copied << 6)
        store4(out, to + 2, to_add)
        to += 2 + _extra_bytes(token_mode)
        copy16(out, to, frame, start)
        to += literals
        start += literals
        run -= copied
        if start == at and run == 0:
            return to


@nogil_kernel
def encode(
    address: int,
    size: int,
    book: np.ndarray,
    cells: np.ndarray,
    offsets: np.ndarray,
    recent: np.ndarray,
    out_address: int,
    limit: int,
) -> int:
    """Encodes the frame at `address`. Returns the payload's length, or -1 if it passes `limit`.

    `book` and `cells` end in SLACK spare bytes. The output needs room for `size` + SLACK bytes.
    `recent` is a hash table of the frame's own places. If it is empty, only the book is searched.
    """
    frame, out = bytes_at(address, size + SLACK), bytes_at(out_address, size + SLACK)
    book_bytes, capacity = len(book) - SLACK, _capacity(cells, size)
    count = book_bytes // size
    at = start = length = shift = previous = listed = 0
    searched_cell = likest = -1
    while at < size:
        if length + (at - start) * 8 // 7 + size // 256 > limit:
            return -1
        run, mode, chosen = _run_length(frame, size, at, book, shift), _SAME_SHIFT, shift
        gain = run
        other = _run_length(frame, size, at, book, previous)
        if other > gain:
            run, mode, chosen, gain = other, _PREVIOUS_SHIFT, previous, other
        if at // CELL != searched_cell:
            searched_cell = at // CELL
            likest = _likest_reference(frame, size, searched_cell, cells, count, capacity)
        if likest >= 0:
            other = _run_length(frame, size, at, book, likest * size)
            if other - 1 > gain:
                run, mode, chosen, gain = other, _SAME_PLACE, likest * size, other - 1
        bucket = _bucket(frame, at, offsets)
        for way in range(WAYS):
            offset = int(offsets[bucket + way])
            if load4(book, offset) == load4(frame, at):
                other = _run_length(frame, size, at, book, offset - at)
                if other - 3 > gain:
                    run, mode, chosen, gain = other, _ANYWHERE, offset - at, other - 3
        if len(recent):
            listed = _list_places(frame, listed, at, recent)
            bucket = _bucket(frame, at, recent)
            for way in range(WAYS):
                back = at - int(recent[bucket + way]) & _FURTHEST
                if 0 < back <= at and load4(frame, at - back) == load4(frame, at):
                    other = _run_length(frame, size, at, book, _OWN - back)
                    if other - 2 > gain:
                        run, mode, chosen, gain = other, _EARLIER, _OWN - back, other - 2
        if gain < _LEAST_GAIN:
            at += 1
            continue
        if mode != _SAME_SHIFT and shift > _OWN and at + shift + LANES <= book_bytes:
            # A few literals may bring the current shift back in step, for less than a detour.
            same = equal_lanes(frame, at, book, at + shift)
            gap = trailing_zeros(same & same >> 1 & same >> 2 & same >> 3 | 1 << LANES)
            if 0 < gap <= _extra_bytes(mode) + 3:
                if gap + _run_length(frame, size, at + gap, book, shift) > run:
                    at += gap
                    continue
        source, offset = (frame, chosen - _OWN) if chosen < _OWN else (book, chosen)
        while at > start and at + offset > 0 and frame[at - 1] == source[at + offset - 1]:
            at -= 1
            run += 1
        if at + shift > book_bytes:
            # Tokens of literals alone still touch the book at the current shift.
            length = _emit(out, length, frame, start, start, 0, _SAME_PLACE, 0)
            shift, previous = 0, shift
            mode = _EARLIER if chosen < _OWN else _ANYWHERE
        to_add = chosen // size if mode == _SAME_PLACE else at + chosen
        if mode == _EARLIER:
            to_add = 0x80 | -offset & 0x7F | -offset >> 7 << 8
        length = _emit(out, length, frame, start, at, run, mode, to_add)
        if mode != _SAME_SHIFT:
            shift, previous = chosen, shift
        at += run
        start = at
    if start < size:
        if size + shift > book_bytes:
            length = _emit(out, length, frame, start, start, 0, _SAME_PLACE, 0)
        length = _emit(out, length, frame, start, size, 0, _SAME_SHIFT, 0)
    return length if length <= limit else -1
