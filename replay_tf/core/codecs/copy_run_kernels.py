"""The copy-run codec: a frame as literals, and runs copied from a dictionary or from earlier in itself.

A payload is a sequence of tokens. Each is a little-endian uint16, then its mode's extra bytes,
then its literals:

    bits 0-3   how many literal bytes to write
    bits 4-5   the mode, which says where the run comes from
    bits 6-15  how many bytes to copy after the literals

A shift is a run's offset in the dictionary minus its offset in the frame. Both shifts start at 0. For a
run from the frame itself, it is _OWN less the distance back.
"""

from typing import Any

import numpy as np

from replay_tf.core.jit.decorators import nogil_kernel, subroutine
from replay_tf.core.jit.vectors import (
    IS_CHECKED,
    LANES,
    LINE,
    SLACK,
    address_of,
    bytes_at,
    copy16,
    copy64,
    copy128,
    equal_lanes,
    fill128,
    keep_out_of_line,
    lanes_holding,
    load4,
    load8,
    local_words,
    prefetch,
    select,
    store4,
    store8,
    trailing_zeros,
)

_SAME_SHIFT = 0
_PREVIOUS_SHIFT = 1
_SAME_PLACE = 2  # One extra byte: the number of a reference.
_ANYWHERE = 3  # Three extra bytes: an offset in the dictionary.
# As _SAME_PLACE, but the byte's top bit is set, and its others and a second byte are a distance.
_EARLIER = 6
_OWN, _FURTHEST = -(1 << 40), (1 << 15) - 1

_MAX_LITERALS, _MAX_RUN = 15, 1023
_COPY = 128  # Bytes that `decode` copies at once, however short the run.
_COPY_WORDS = _COPY // 8
_LEAD = 512  # How many bytes ahead it prefetches.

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
def _token_bytes(word: int) -> int:
    """Without its literals."""
    return (0x0005_0003_0002_0002 >> (word & 0x30) & 0xFFFF) + _is_earlier(word)


@subroutine
def _next_shift(
    word: int,
    at: int,
    size: int,
    shift: int,
    previous: int,
    dictionary_start: int,
    frame_start: int,
) -> tuple[int, int]:
    """The two shifts after a token, as if the dictionary and the frame started at these places."""
    is_odd_mode, has_extra_bytes = word & 0x10 != 0, word & 0x20 != 0
    in_dictionary = select(is_odd_mode, (word >> 16 & 0xFFFFFF) - at, (word >> 16 & 0xFF) * size)
    back = word >> 16 & 0x7F | word >> 17 & 0x7F80
    given = select(_is_earlier(word), frame_start - back, dictionary_start + in_dictionary)
    kept = select(is_odd_mode, previous, shift)
    return select(has_extra_bytes, given, kept), select(word & 0x30 != 0, shift, previous)


@subroutine
def _copy_from_either(target: Any, to: int, frame: Any, at: int, dictionary: Any) -> None:
    """Copies _COPY bytes from `at`, which counts from the frame's start but may lie in the dictionary."""
    if IS_CHECKED and not 0 <= at < len(frame):
        copy128(target, to, dictionary, at + address_of(frame) - address_of(dictionary))
    else:
        copy128(target, to, frame, at)


def decode(payload: Any, dictionary: Any, frame: Any, size: int) -> None:
    """Decodes a payload that `encode` wrote or `count_invalid` passed.

    Shifts are distances in memory here, so that one copy serves both the dictionary and the frame.
    """
    shift = previous = dictionary_start = address_of(dictionary) - address_of(frame)
    first_bytes = bytes_at(address_of(local_words(_COPY_WORDS)), _COPY)  # They stay in registers.
    read = at = 0
    while at < size:
        word = load8(payload, read)
        literals, run = word & 15, (word >> 6) & _MAX_RUN
        read += _token_bytes(word)
        copy16(frame, at, payload, read)
        read += literals
        at += literals
        shift, previous = _next_shift(word, at, size, shift, previous, dictionary_start, 0)
        prefetch(address_of(payload) + read + _LEAD)
        prefetch(address_of(frame) + at + _LEAD)
        _copy_from_either(first_bytes, 0, frame, at + shift, dictionary)
        copy128(frame, at, first_bytes, 0)
        end, back = at + run, np.uint64(-shift)
        # `back` is unsigned, so that a dictionary which lies after the frame counts as far back.
        if run > _COPY or np.uint64(run) > back:
            if back < np.uint64(_COPY):  # The run repeats its first bytes.
                period = -shift
                while period < 16:  # A longer period takes fewer copies.
                    copy16(frame, at + period, first_bytes, 0)
                    copy128(first_bytes, 0, frame, at)
                    period *= 2
                while (at := at + period) < end:
                    copy128(frame, at, first_bytes, 0)
            else:
                while (at := at + _COPY) < end:
                    _copy_from_either(frame, at, frame, at + shift, dictionary)
        at = end


@subroutine
def decode_lines(payload: Any, dictionary: Any, frame: Any, size: int, lines: Any) -> bool:
    """Decodes only the lines in which a token starts, and leaves the others in the dictionary.

    It fills `lines`, the frame's line table (see `line_tables.py`), and returns True. If a run
    comes from the frame itself, it returns False, and the frame is still to be decoded.
    """
    keep_out_of_line()
    dictionary_start, frame_start = address_of(dictionary), address_of(frame)
    shift = previous = dictionary_start
    read = at = 0
    while at < size:
        word = load8(payload, read)
        if _is_earlier(word):
            return False
        literals, run = word & 15, (word >> 6) & _MAX_RUN
        read += _token_bytes(word)
        copy16(frame, at, payload, read)
        store8(lines, at // LINE * 8, frame_start)
        read += literals
        at += literals
        shift, previous = _next_shift(word, at, size, shift, previous, dictionary_start, 0)
        source = bytes_at(shift, dictionary_start + len(dictionary) - shift)
        copy64(frame, at, source, at)  # The rest of the line in which the run starts.
        store8(lines, at // LINE * 8, frame_start)
        fill128(lines, at // LINE * 8 + 8, shift)  # Enough for any run. Later tokens overwrite it.
        last_line = max(at, (at + run) & -LINE)
        copy64(frame, last_line, source, last_line)  # The line in which it ends.
        at += run
    store8(lines, size // LINE * 8, frame_start)
    return True


@subroutine
def _is_valid(payload: Any, length: int, dictionary_bytes: int, size: int) -> bool:
    """Whether decoding stays inside the payload, the dictionary and the frame, and fills the frame."""
    read = at = shift = previous = 0
    while at < size and read < length:
        word = load8(payload, read)
        literals, run = word & 15, (word >> 6) & _MAX_RUN
        read += _token_bytes(word) + literals
        at += literals
        shift, previous = _next_shift(word, at, size, shift, previous, 0, _OWN)
        if at + shift - _OWN * (shift < _OWN) < 0 or at + shift + run > dictionary_bytes:
            return False
        at += run
    return at == size and read == length


@nogil_kernel
def count_invalid(payload_refs: np.ndarray, dictionary_bytes: int, size: int) -> int:
    invalid = 0
    for source in payload_refs:
        payload = bytes_at(source.address, source.length + SLACK)
        invalid += not _is_valid(payload, source.length, dictionary_bytes, size)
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
def study(
    dictionary: np.ndarray, number: int, size: int, cells: np.ndarray, offsets: np.ndarray
) -> None:
    """Enters reference `number` in the encoder's two tables."""
    start, capacity = number * size, _capacity(cells, size)
    for cell in range(size // CELL):
        cells[cell * capacity + number] = _cell_hash(dictionary, start + cell * CELL)
    for at in range(start, start + size - CELL):
        word = load8(dictionary, at)
        if word == load8(dictionary, at + 1) and word == load8(dictionary, max(at - 1, 0)):
            continue  # The start of a flat stretch offers the longest run.
        if number and word == load8(dictionary, at - size):
            continue
        bucket = _bucket(dictionary, at, offsets)
        for way in range(WAYS - 1, 0, -1):
            offsets[bucket + way] = offsets[bucket + way - 1]
        offsets[bucket] = at


@subroutine
def _run_length(frame: Any, size: int, at: int, dictionary: Any, shift: int) -> int:
    if shift < _OWN:
        dictionary, shift = frame, shift - _OWN
    stop = min(size, len(dictionary) - SLACK - shift)
    end = at
    while end < stop:
        different = equal_lanes(frame, end, dictionary, end + shift) ^ _ALL_LANES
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
    dictionary: np.ndarray,
    cells: np.ndarray,
    offsets: np.ndarray,
    recent: np.ndarray,
    out_address: int,
    limit: int,
) -> int:
    """Encodes the frame at `address`. Returns the payload's length, or -1 if it passes `limit`.

    `dictionary` and `cells` end in SLACK spare bytes. The output needs room for `size` + SLACK bytes.
    `recent` is a hash table of the frame's own places. If it is empty, only the dictionary is searched.
    """
    frame, out = bytes_at(address, size + SLACK), bytes_at(out_address, size + SLACK)
    dictionary_bytes, capacity = len(dictionary) - SLACK, _capacity(cells, size)
    count = dictionary_bytes // size
    at = start = length = shift = previous = listed = 0
    searched_cell = likest = -1
    while at < size:
        if length + (at - start) * 8 // 7 + size // 256 > limit:
            return -1
        run, mode, chosen = _run_length(frame, size, at, dictionary, shift), _SAME_SHIFT, shift
        gain = run
        other = _run_length(frame, size, at, dictionary, previous)
        if other > gain:
            run, mode, chosen, gain = other, _PREVIOUS_SHIFT, previous, other
        if at // CELL != searched_cell:
            searched_cell = at // CELL
            likest = _likest_reference(frame, size, searched_cell, cells, count, capacity)
        if likest >= 0:
            other = _run_length(frame, size, at, dictionary, likest * size)
            if other - 1 > gain:
                run, mode, chosen, gain = other, _SAME_PLACE, likest * size, other - 1
        bucket = _bucket(frame, at, offsets)
        for way in range(WAYS):
            offset = int(offsets[bucket + way])
            if load4(dictionary, offset) == load4(frame, at):
                other = _run_length(frame, size, at, dictionary, offset - at)
                if other - 3 > gain:
                    run, mode, chosen, gain = other, _ANYWHERE, offset - at, other - 3
        if len(recent):
            listed = _list_places(frame, listed, at, recent)
            bucket = _bucket(frame, at, recent)
            for way in range(WAYS):
                back = at - int(recent[bucket + way]) & _FURTHEST
                if 0 < back <= at and load4(frame, at - back) == load4(frame, at):
                    other = _run_length(frame, size, at, dictionary, _OWN - back)
                    if other - 2 > gain:
                        run, mode, chosen, gain = other, _EARLIER, _OWN - back, other - 2
        if gain < _LEAST_GAIN:
            at += 1
            continue
        if mode != _SAME_SHIFT and shift > _OWN and at + shift + LANES <= dictionary_bytes:
            # A few literals may bring the current shift back in step, for less than a detour.
            same = equal_lanes(frame, at, dictionary, at + shift)
            gap = trailing_zeros(same & same >> 1 & same >> 2 & same >> 3 | 1 << LANES)
            if 0 < gap <= _extra_bytes(mode) + 3:
                if gap + _run_length(frame, size, at + gap, dictionary, shift) > run:
                    at += gap
                    continue
        source, offset = (frame, chosen - _OWN) if chosen < _OWN else (dictionary, chosen)
        while at > start and at + offset > 0 and frame[at - 1] == source[at + offset - 1]:
            at -= 1
            run += 1
        if at + shift > dictionary_bytes:
            # Tokens of literals alone still touch the dictionary at the current shift.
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
        if size + shift > dictionary_bytes:
            length = _emit(out, length, frame, start, start, 0, _SAME_PLACE, 0)
        length = _emit(out, length, frame, start, size, 0, _SAME_SHIFT, 0)
    return length if length <= limit else -1
