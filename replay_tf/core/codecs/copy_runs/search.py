"""The copy-run encoder, which searches for runs greedily. `tokens.py` describes what it writes.

At each offset it tries the two remembered shifts, and what three tables suggest:

    cells    For every CELL bytes of a frame, a one-byte hash from each reference, side by side.
             They show which reference agrees with the frame for longest in the same place.
    offsets  A hash table from six bytes to WAYS offsets in the dictionary that start with them.
    recent   The same for the frame's own offsets. If it is empty, the frame is not searched.
"""

from typing import NamedTuple

import numpy as np

from replay_tf.core.codecs.copy_runs.tokens import (
    ANYWHERE,
    EARLIER,
    FRAME_SHIFT,
    MAX_DISTANCE,
    MAX_LITERALS,
    MAX_RUN,
    PREVIOUS_SHIFT,
    SAME_PLACE,
    SAME_SHIFT,
    extra_bytes,
)
from replay_tf.core.jit.decorators import inline_subroutine, nogil_kernel, subroutine
from replay_tf.core.jit.vectors import (
    LANES,
    SLACK,
    bytes_at,
    copy16,
    equal_lanes,
    lanes_holding,
    load4,
    load8,
    store4,
    trailing_zeros,
)

CELL = 8
WAYS = 2
_LEAST_GAIN = 7  # Shorter runs save next to nothing, and each costs a token's time to decode.
_MOST_INDEXED = 256  # Of the offsets that a long run passes over, so many go into `recent`.
_MULTIPLIER = -0x61C8864680B583EB  # It is 2**64 over the golden ratio.
_ALL_LANES = (1 << LANES) - 1


class _Match(NamedTuple):
    """A run that the frame could go on with."""

    mode: int
    shift: int
    run: int
    gain: int  # The run's length, less its mode's extra bytes.


@subroutine
def _cell_hash(array: np.ndarray, at: int) -> int:
    return ((load8(array, at) * _MULTIPLIER) >> 56) & 0xFF


@subroutine
def _bucket(array: np.ndarray, at: int, table: np.ndarray) -> int:
    """Returns the first of the WAYS entries of a hash table for the six bytes at `at`."""
    return (((load8(array, at) << 16) * _MULTIPLIER) >> 40) & (len(table) - WAYS)


@inline_subroutine
def _index_offset(array: np.ndarray, at: int, table: np.ndarray) -> None:
    """Puts an offset first in its bucket, and drops the bucket's oldest."""
    bucket = _bucket(array, at, table)
    for way in range(WAYS - 1, 0, -1):
        table[bucket + way] = table[bucket + way - 1]
    table[bucket] = at


@subroutine
def _capacity(cells: np.ndarray, size: int) -> int:
    """Returns how many references `cells` has room for."""
    return (len(cells) - SLACK) // (size // CELL)


@nogil_kernel
def index_reference(
    dictionary: np.ndarray, number: int, size: int, cells: np.ndarray, offsets: np.ndarray
) -> None:
    """Enters the reference with this number in `cells` and `offsets`."""
    start = number * size
    capacity = _capacity(cells, size)
    for cell in range(size // CELL):
        cells[cell * capacity + number] = _cell_hash(dictionary, start + cell * CELL)
    for at in range(start, start + size - CELL):
        word = load8(dictionary, at)
        if word == load8(dictionary, at + 1) and word == load8(dictionary, max(at - 1, 0)):
            continue  # Of a stretch of equal bytes, the start offers the longest run.
        if number and word == load8(dictionary, at - size):
            continue  # The previous reference has these bytes in the same place.
        _index_offset(dictionary, at, offsets)


@subroutine
def _run_length(frame: np.ndarray, size: int, at: int, dictionary: np.ndarray, shift: int) -> int:
    """Returns how many bytes from `at` on a run with this shift would get right."""
    source, offset = (frame, shift - FRAME_SHIFT) if shift < FRAME_SHIFT else (dictionary, shift)
    stop = min(size, len(source) - SLACK - offset)
    end = at
    while end < stop:
        different = equal_lanes(frame, end, source, end + offset) ^ _ALL_LANES
        if different:
            end += trailing_zeros(different)
            break
        end += LANES
    return max(min(end, stop) - at, 0)


@inline_subroutine
def _better(best: _Match, mode: int, shift: int, run: int) -> _Match:
    """Returns the match with this mode, shift and run if it gains more, and otherwise `best`."""
    gain = run - extra_bytes(mode)
    return _Match(mode, shift, run, gain) if gain > best.gain else best


@subroutine
def _references_with_hash(cells: np.ndarray, at: int, value: int) -> int:
    """Returns a mask of those of the 64 hashes from `at` on that equal `value`."""
    return lanes_holding(cells, at, value) | lanes_holding(cells, at + LANES, value) << LANES


@subroutine
def _closest_reference(
    frame: np.ndarray, size: int, first_cell: int, cells: np.ndarray, count: int, capacity: int
) -> int:
    """Returns the reference that seems to agree with the frame longest from a cell on, or -1."""
    # These two masks have a bit for each of the `count` references that has agreed so far.
    low = (1 << count) - 1 if count < 64 else -1
    high = (1 << max(count - 64, 0)) - 1 if count < 128 else -1
    cell = first_cell
    while cell < size // CELL:
        value = _cell_hash(frame, cell * CELL)
        next_low = low & _references_with_hash(cells, cell * capacity, value)
        next_high = high & _references_with_hash(cells, cell * capacity + 64, value)
        if not next_low | next_high:
            break
        low, high = next_low, next_high
        cell += 1
    if cell == first_cell:
        return -1
    return trailing_zeros(low) if low else 64 + trailing_zeros(high)


@inline_subroutine
def _search_dictionary(
    best: _Match, frame: np.ndarray, size: int, at: int, dictionary: np.ndarray, offsets: np.ndarray
) -> _Match:
    """Returns the best of `best` and the runs that `offsets` suggests."""
    bucket = _bucket(frame, at, offsets)
    for way in range(WAYS):
        offset = int(offsets[bucket + way])
        if load4(dictionary, offset) == load4(frame, at):
            run = _run_length(frame, size, at, dictionary, offset - at)
            best = _better(best, ANYWHERE, offset - at, run)
    return best


@inline_subroutine
def _search_frame(
    best: _Match, frame: np.ndarray, size: int, at: int, recent: np.ndarray
) -> _Match:
    """Returns the best of `best` and the runs that `recent` suggests."""
    bucket = _bucket(frame, at, recent)
    for way in range(WAYS):
        distance = (at - int(recent[bucket + way])) & MAX_DISTANCE
        if 0 < distance <= at and load4(frame, at - distance) == load4(frame, at):
            run = _run_length(frame, size, at, frame, FRAME_SHIFT - distance)
            best = _better(best, EARLIER, FRAME_SHIFT - distance, run)
    return best


@inline_subroutine
def _literals_to_resume(
    best: _Match, frame: np.ndarray, size: int, at: int, dictionary: np.ndarray, shift: int
) -> int:
    """Returns after how many literals the current shift would beat `best`, or 0 if it would not."""
    if best.mode == SAME_SHIFT or shift <= FRAME_SHIFT:
        return 0
    if at + shift + LANES > len(dictionary) - SLACK:
        return 0
    same = equal_lanes(frame, at, dictionary, at + shift)
    gap = trailing_zeros(same & same >> 1 & same >> 2 & same >> 3 | 1 << LANES)  # To four alike.
    if not 0 < gap <= extra_bytes(best.mode) + 3:
        return 0
    return gap if gap + _run_length(frame, size, at + gap, dictionary, shift) > best.run else 0


@subroutine
def _write_tokens(
    payload: np.ndarray,
    to: int,
    frame: np.ndarray,
    start: int,
    stop: int,
    run: int,
    mode: int,
    extra: int,
) -> int:
    """Writes the literals frame[start:stop] and one run, and returns the payload's new length.

    `extra` holds the mode's extra bytes. Many literals, or a long run, take several tokens.
    """
    while True:
        literals = min(stop - start, MAX_LITERALS)
        if start + literals < stop:
            token_mode, token_run = SAME_SHIFT, 0
        else:
            token_mode, token_run = mode, min(run, MAX_RUN)
            mode = SAME_SHIFT  # The rest of a long run goes on from there.
        store4(payload, to, literals | (token_mode & 3) << 4 | token_run << 6)
        store4(payload, to + 2, extra)
        to += 2 + extra_bytes(token_mode)
        copy16(payload, to, frame, start)
        to += literals
        start += literals
        run -= token_run
        if start == stop and run == 0:
            return to


@nogil_kernel
def encode(
    address: int,
    size: int,
    dictionary: np.ndarray,
    cells: np.ndarray,
    offsets: np.ndarray,
    recent: np.ndarray,
    payload_address: int,
    limit: int,
) -> int:
    """Encodes the frame at `address`, and returns the payload's length or -1 past `limit`.

    `dictionary` and `cells` end in SLACK bytes of padding. The payload needs room for `size` +
    SLACK bytes.
    """
    frame = bytes_at(address, size + SLACK)
    payload = bytes_at(payload_address, size + SLACK)
    dictionary_bytes = len(dictionary) - SLACK
    count = dictionary_bytes // size
    capacity = _capacity(cells, size)
    at = start = 0  # The bytes from `start` to `at` are literals that are still to be written.
    length = shift = previous = 0
    indexed = 0  # The frame is in `recent` up to here.
    cell = closest = -1  # From this cell on, this reference is the closest.
    while at < size:
        if length + (at - start) * 8 // 7 + size // 256 > limit:
            return -1

        # Find the best run that starts here.
        run = _run_length(frame, size, at, dictionary, shift)
        best = _Match(SAME_SHIFT, shift, run, run)
        run = _run_length(frame, size, at, dictionary, previous)
        best = _better(best, PREVIOUS_SHIFT, previous, run)
        if at // CELL != cell:
            cell = at // CELL
            closest = _closest_reference(frame, size, cell, cells, count, capacity)
        if closest >= 0:
            run = _run_length(frame, size, at, dictionary, closest * size)
            best = _better(best, SAME_PLACE, closest * size, run)
        best = _search_dictionary(best, frame, size, at, dictionary, offsets)
        if len(recent):
            for earlier in range(max(indexed, at - _MOST_INDEXED), at):
                _index_offset(frame, earlier, recent)
            indexed = max(indexed, at)
            best = _search_frame(best, frame, size, at, recent)

        # Take literals instead, if they cost less.
        if best.gain < _LEAST_GAIN:
            at += 1
            continue
        literals = _literals_to_resume(best, frame, size, at, dictionary, shift)
        if literals:
            at += literals
            continue

        # Extend the run backwards over the literals.
        mode, chosen, run, _ = best
        is_earlier = chosen < FRAME_SHIFT
        source, offset = (frame, chosen - FRAME_SHIFT) if is_earlier else (dictionary, chosen)
        while at > start and at + offset > 0 and frame[at - 1] == source[at + offset - 1]:
            at -= 1
            run += 1

        # Even a token without a run reads at the current shift, which must be in the dictionary.
        if at + shift > dictionary_bytes:
            length = _write_tokens(payload, length, frame, start, start, 0, SAME_PLACE, 0)
            shift, previous = 0, shift
            mode = EARLIER if is_earlier else ANYWHERE
        extra = chosen // size if mode == SAME_PLACE else at + chosen
        if mode == EARLIER:
            extra = 0x80 | (-offset & 0x7F) | (-offset >> 7 << 8)
        length = _write_tokens(payload, length, frame, start, at, run, mode, extra)
        if mode != SAME_SHIFT:
            shift, previous = chosen, shift
        at = start = at + run
    if start < size:
        if size + shift > dictionary_bytes:
            length = _write_tokens(payload, length, frame, start, start, 0, SAME_PLACE, 0)
        length = _write_tokens(payload, length, frame, start, size, 0, SAME_SHIFT, 0)
    return length if length <= limit else -1
