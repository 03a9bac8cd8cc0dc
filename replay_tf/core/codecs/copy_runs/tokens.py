"""The copy-run codec's payloads, and the kernels that check and decode them.

A payload is a sequence of *tokens*. Each writes a few *literals*, which are bytes of the payload,
and then copies a *run* of bytes from the dictionary or from earlier in the frame. A token is a
little-endian uint16, then its mode's extra bytes, and then its literals:

    bits 0-3   how many literals there are
    bits 4-5   the mode, which says where the run comes from
    bits 6-15  the length of the run

A run's *shift* is its offset in the dictionary minus its offset in the frame. A decoder remembers
the current shift and the previous one, which both start at 0.
"""

import numpy as np

from replay_tf.core.jit.decorators import nogil_kernel, subroutine
from replay_tf.core.jit.vectors import (
    IS_CHECKED,
    LINE,
    SLACK,
    address_of,
    bytes_at,
    copy16,
    copy64,
    copy128,
    fill128,
    keep_out_of_line,
    load8,
    local_words,
    prefetch,
    select,
    store8,
)

# These are the modes.
SAME_SHIFT = 0
PREVIOUS_SHIFT = 1
SAME_PLACE = 2  # One extra byte numbers a reference, which has the run where the frame does.
ANYWHERE = 3  # Three extra bytes are an offset in the dictionary.
# A run from earlier in the frame is written as SAME_PLACE, with the extra byte's top bit set. That
# byte's other bits and a second byte are the distance back.
EARLIER = 6

# The frame counts as lying at this offset from the dictionary. So a shift below it is that of a
# run from the frame itself, and is less by the distance back.
FRAME_SHIFT = -(1 << 40)
MAX_DISTANCE = (1 << 15) - 1
MAX_LITERALS = 15
MAX_RUN = 1023

_COPY_BYTES = 128  # `decode` copies so many at once, however short the run.
_COPY_WORDS = _COPY_BYTES // 8
_PREFETCH_LEAD = 512

# Below, a `word` is the eight bytes that start with a token. Modes follow no pattern that a
# processor could predict, so a word is read without a branch, and some tables are the digits of a
# constant.


@subroutine
def extra_bytes(mode: int) -> int:
    return (0x2003100 >> (4 * mode)) & 15


@subroutine
def _literals_and_run(word: int) -> tuple[int, int]:
    return word & MAX_LITERALS, (word >> 6) & MAX_RUN


@subroutine
def _is_earlier(word: int) -> bool:
    return word & 0x800030 == 0x800000 | SAME_PLACE << 4


@subroutine
def _token_bytes(word: int) -> int:
    """Returns a token's length without its literals. EARLIER has a byte more than SAME_PLACE."""
    return (0x0005_0003_0002_0002 >> (word & 0x30) & 0xFFFF) + _is_earlier(word)


@subroutine
def _next_shifts(
    word: int,
    at: int,
    size: int,
    shift: int,
    previous: int,
    dictionary_start: int,
    frame_start: int,
) -> tuple[int, int]:
    """Returns the two shifts after a token, if the dictionary and frame start at these offsets."""
    is_odd_mode = word & 0x10 != 0  # It is PREVIOUS_SHIFT or ANYWHERE.
    has_extra_bytes = word & 0x20 != 0
    in_dictionary = select(is_odd_mode, (word >> 16 & 0xFFFFFF) - at, (word >> 16 & 0xFF) * size)
    distance = word >> 16 & 0x7F | word >> 17 & 0x7F80
    given = select(_is_earlier(word), frame_start - distance, dictionary_start + in_dictionary)
    remembered = select(is_odd_mode, previous, shift)
    return select(has_extra_bytes, given, remembered), select(word & 0x30 != 0, shift, previous)


@subroutine
def _copy_from_either(
    target: np.ndarray, to: int, frame: np.ndarray, at: int, dictionary: np.ndarray
) -> None:
    """Copies 128 bytes from `at`, which counts from the frame but may lie in the dictionary."""
    if IS_CHECKED and not 0 <= at < len(frame):
        copy128(target, to, dictionary, at + address_of(frame) - address_of(dictionary))
    else:
        copy128(target, to, frame, at)


def decode(payload: np.ndarray, dictionary: np.ndarray, frame: np.ndarray, size: int) -> None:
    """Decodes a payload that `search.encode` wrote or `are_valid` passed.

    Shifts are distances in memory here, so that one copy serves both the dictionary and the frame.
    """
    shift = previous = dictionary_start = address_of(dictionary) - address_of(frame)
    run_start = bytes_at(address_of(local_words(_COPY_WORDS)), _COPY_BYTES)  # It is in registers.
    read = at = 0
    while at < size:
        word = load8(payload, read)
        literals, run = _literals_and_run(word)
        read += _token_bytes(word)
        copy16(frame, at, payload, read)
        read += literals
        at += literals
        shift, previous = _next_shifts(word, at, size, shift, previous, dictionary_start, 0)
        prefetch(address_of(payload) + read + _PREFETCH_LEAD)
        prefetch(address_of(frame) + at + _PREFETCH_LEAD)
        _copy_from_either(run_start, 0, frame, at + shift, dictionary)
        copy128(frame, at, run_start, 0)
        end = at + run
        distance = np.uint64(-shift)  # Unsigned, a dictionary after the frame counts as far back.
        if run > _COPY_BYTES or np.uint64(run) > distance:  # That one copy was not enough.
            if distance < np.uint64(_COPY_BYTES):  # The run repeats its first bytes.
                period = -shift
                while period < 16:  # A longer period takes fewer copies.
                    copy16(frame, at + period, run_start, 0)
                    copy128(run_start, 0, frame, at)
                    period *= 2
                while (at := at + period) < end:
                    copy128(frame, at, run_start, 0)
            else:
                while (at := at + _COPY_BYTES) < end:
                    _copy_from_either(frame, at, frame, at + shift, dictionary)
        at = end


@subroutine
def decode_lines(
    payload: np.ndarray, dictionary: np.ndarray, frame: np.ndarray, size: int, table: np.ndarray
) -> bool:
    """Decodes only the cache lines in which a token starts, and leaves the rest in the dictionary.

    It fills the frame's line table (see `line_tables.py`), and returns True. If a run comes from
    the frame itself, it returns False, and the frame is still to be decoded.
    """
    keep_out_of_line()
    dictionary_start, frame_start = address_of(dictionary), address_of(frame)
    shift = previous = dictionary_start
    read = at = 0
    while at < size:
        word = load8(payload, read)
        if _is_earlier(word):
            return False
        literals, run = _literals_and_run(word)
        read += _token_bytes(word)
        copy16(frame, at, payload, read)
        store8(table, at // LINE * 8, frame_start)
        read += literals
        at += literals
        shift, previous = _next_shifts(word, at, size, shift, previous, dictionary_start, 0)
        source = bytes_at(shift, dictionary_start + len(dictionary) - shift)
        copy64(frame, at, source, at)  # This completes the line in which the run starts.
        store8(table, at // LINE * 8, frame_start)
        fill128(table, at // LINE * 8 + 8, shift)  # It covers any run. Later tokens overwrite it.
        last_line = max(at, (at + run) & -LINE)
        copy64(frame, last_line, source, last_line)  # This is the line in which the run ends.
        at += run
    store8(table, size // LINE * 8, frame_start)
    return True


@subroutine
def _is_valid(payload: np.ndarray, length: int, dictionary_bytes: int, size: int) -> bool:
    """Returns whether decoding fills the frame, and stays in it, the payload and the dictionary."""
    read = at = shift = previous = 0
    while at < size and read < length:
        word = load8(payload, read)
        literals, run = _literals_and_run(word)
        read += _token_bytes(word) + literals
        at += literals
        shift, previous = _next_shifts(word, at, size, shift, previous, 0, FRAME_SHIFT)
        lowest = FRAME_SHIFT if shift < FRAME_SHIFT else 0
        if at + shift < lowest or at + shift + run > dictionary_bytes:
            return False
        at += run
    return at == size and read == length


@nogil_kernel
def are_valid(payload_refs: np.ndarray, dictionary_bytes: int, size: int) -> bool:
    for ref in payload_refs:
        payload = bytes_at(ref.address, ref.length + SLACK)
        if not _is_valid(payload, ref.length, dictionary_bytes, size):
            return False
    return True
