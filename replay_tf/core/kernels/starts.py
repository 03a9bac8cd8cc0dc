"""Which steps each kind of view can start from, and which rows it then reads."""

from typing import Any

import numpy as np

from replay_tf.core.kernels import index as frames
from replay_tf.core.kernels.blocks import NEXT, OLDEST, OPEN_START, Rows, row_at
from replay_tf.core.kernels.index import Index
from replay_tf.core.kernels.jit import kernel, nogil_kernel, subroutine
from replay_tf.core.kernels.rows import (
    BEGINS,
    BLANK,
    IDS_OFFSET,
    IS_BOUNDARY,
    IS_FIRST,
    IS_TERMINAL,
    LAST,
    flags_at,
    frame_in,
)
from replay_tf.core.kernels.stacks import BOOK
from replay_tf.core.kernels.vectors import LINE, address_of, copy_bytes, prefetch, store1, store4

# A view's kind, and what its `width` counts.
WINDOW = 0  # Consecutive rows.
N_STEP = 1  # The start, the rows whose rewards count, and last the row to bootstrap from.
FINISHED_STEP = 2  # As N_STEP, in finished episodes only.
EPISODE = 3  # Rows from a FIRST step on, padded.


@subroutine
def settled_end(rows: Rows, stream: int, kind: int, width: int) -> int:
    """Before this position it is known for good which steps are starts. None after it is yet."""
    cursor = rows.cursors[stream]
    end = cursor[OPEN_START]
    if kind == WINDOW:
        end = cursor[NEXT] - width + 1
    elif kind == N_STEP:
        end = max(end, cursor[NEXT] - width + 1)
    return max(end, cursor[OLDEST])


@subroutine
def has_successor(rows: Rows, stream: int, position: int) -> bool:
    following = position + 1
    return following < rows.cursors[stream, NEXT] and not flags_at(rows, stream, following) & BEGINS


@subroutine
def is_start(rows: Rows, stream: int, position: int, kind: int) -> bool:
    """For a position before the settled end."""
    if kind == WINDOW:
        return True
    flags = flags_at(rows, stream, position)
    if kind == EPISODE:
        return flags & IS_FIRST != 0
    if flags & IS_BOUNDARY:
        return False
    return flags & IS_TERMINAL != 0 or has_successor(rows, stream, position)


@nogil_kernel
def list_starts(rows: Rows, kind: int, width: int, keys: np.ndarray) -> int:
    count = 0
    for stream in range(len(rows.cursors)):
        for position in range(rows.cursors[stream, OLDEST], settled_end(rows, stream, kind, width)):
            if is_start(rows, stream, position, kind):
                keys[count] = position * len(rows.cursors) + stream
                count += 1
    return count


@kernel
def find_non_start(rows: Rows, kind: int, width: int, keys: np.ndarray) -> int:
    """The index of the first key that the view cannot start from, or -1."""
    for number in range(len(keys)):
        position, stream = divmod(keys[number], len(rows.cursors))
        if not rows.cursors[stream, OLDEST] <= position < settled_end(rows, stream, kind, width):
            return number
        if not is_start(rows, stream, position, kind):
            return number
    return -1


@subroutine
def stream_at(firsts: Any, rank: int) -> int:
    """The stream whose range holds `rank`, given where each starts and where the last ends."""
    stream, last = 0, len(firsts) - 2
    while stream < last:
        middle = (stream + last) // 2
        stream, last = (middle + 1, last) if firsts[middle + 1] <= rank else (stream, middle)
    return stream


@kernel
def draw_windows(
    rows: Rows, width: int, uniforms: np.ndarray, firsts: np.ndarray, keys: np.ndarray
) -> int:
    """Draws evenly from all windows, and returns how many there are. `firsts` is scratch space."""
    total = firsts[0] = 0
    for stream in range(len(rows.cursors)):
        total += settled_end(rows, stream, WINDOW, width) - rows.cursors[stream, OLDEST]
        firsts[stream + 1] = total
    for number in range(len(keys) if total else 0):
        rank = min(int(uniforms[number] * total), total - 1)
        stream = stream_at(firsts, rank)
        position = rows.cursors[stream, OLDEST] + rank - firsts[stream]
        keys[number] = position * len(rows.cursors) + stream
    return total


@subroutine
def _copy_row(rows: Rows, stream: int, position: int, out: Any) -> None:
    copy_bytes(out, 0, row_at(rows, stream, position), 0, rows.row_bytes)


@subroutine
def _copy_horizon(rows: Rows, stream: int, position: int, out: Any) -> int:
    last = len(out) - 1
    length = 0
    while length < last and has_successor(rows, stream, position + length):
        _copy_row(rows, stream, position + length, out[length])
        length += 1
    _copy_row(rows, stream, position + length, out[last])
    if length < last and out[last, 0] & (IS_TERMINAL | IS_BOUNDARY) == IS_TERMINAL:
        # The stream was cut after a terminal step, which stands in for its own boundary row.
        _copy_row(rows, stream, position + length, out[length])
        store1(out[last], rows.step_type, LAST)
        length += 1
    return length


@subroutine
def _copy_episode(rows: Rows, stream: int, position: int, out: Any) -> int:
    length = 1
    while length < len(out) and has_successor(rows, stream, position + length - 1):
        length += 1
    for time in range(length):
        _copy_row(rows, stream, position + time, out[time])
    for time in range(length, len(out)):
        for slot in range(rows.slots):
            store4(out[time], IDS_OFFSET + 4 * slot, BLANK)
    return length


@kernel
def gather(
    rows: Rows,
    index: Index,
    kind: int,
    keys: np.ndarray,
    out: np.ndarray,
    lengths: np.ndarray,
    sources: np.ndarray,
) -> bool:
    """Copies each start's rows into the zeros of out[sample, time], and finds their frames.

    If `sources` has fewer times than `out`, it gets those of the first row and the last. Returns
    whether any frame needs a codec that Python runs.
    """
    for key in keys:
        position, stream = divmod(key, len(rows.cursors))
        first = address_of(row_at(rows, stream, position))
        for at in range(0, min(out.shape[1] * rows.row_bytes, 3 * LINE) + LINE, LINE):
            prefetch(first + at)
    for sample in range(len(keys)):
        position, stream = divmod(keys[sample], len(rows.cursors))
        if kind == WINDOW:
            lengths[sample] = out.shape[1]
            for time in range(out.shape[1]):
                _copy_row(rows, stream, position + time, out[sample, time])
        elif kind == EPISODE:
            lengths[sample] = _copy_episode(rows, stream, position, out[sample])
        else:
            lengths[sample] = _copy_horizon(rows, stream, position, out[sample])
        if rows.slots:  # A stream's frames mostly have consecutive ids, so these two lead to all.
            frames.prefetch_place(index, frame_in(out[sample, 0], 0))
            frames.prefetch_place(index, frame_in(out[sample, out.shape[1] - 1], rows.slots - 1))
    books = 0
    for sample in range(len(keys)):
        for time in range(sources.shape[1]):
            row = out[sample, time if time < sources.shape[1] - 1 else out.shape[1] - 1]
            for slot in range(rows.slots):
                frames.describe(index, frame_in(row, slot), sources[sample, time, slot])
                books |= sources[sample, time, slot, BOOK]
    return books < 0
