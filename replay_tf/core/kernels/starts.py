"""Finds a view's starts and copies their rows, by calling the view's own compiled functions."""

from typing import NamedTuple

import numpy as np
from numba import types

from replay_tf.core.kernels import index as lookup
from replay_tf.core.kernels.blocks import ROWS_TYPE, Rows, row_at
from replay_tf.core.kernels.callbacks import Callbacks
from replay_tf.core.kernels.gaps import is_gapless
from replay_tf.core.kernels.index import Index
from replay_tf.core.kernels.jit import kernel, nogil_kernel, per_row, subroutine
from replay_tf.core.kernels.keys import key_of, stream_and_position
from replay_tf.core.kernels.rows import BEGINS, BLANK, copy_row, flags_at, frame_ids
from replay_tf.core.kernels.stacks import RAW
from replay_tf.core.kernels.vectors import LINE, address_of, prefetch

_ARGUMENTS = ROWS_TYPE, types.int64, types.int64, types.int64  # And stream, position, setting.
START_TESTS = Callbacks(types.boolean(*_ARGUMENTS))
ROW_COPIERS = Callbacks(types.int64(*_ARGUMENTS, types.uint8[:, ::1]))
_test_start, _copy_rows = START_TESTS.caller(), ROW_COPIERS.caller()


class StartRule(NamedTuple):
    """Views with equal rules share a tree. `views.base.Rules` says what the numbers mean."""

    test: int  # The address of the view's `is_start`, or 0 if every step is one.
    setting: int
    reach: int
    by_episodes: bool
    lead: int


@subroutine
def first_whole(rows: Rows, stream: int, rule: StartRule, least: int) -> int:
    """Steps before this position have lost rows that lead up to them. It is `least` or more."""
    cursor = rows.cursors[stream]
    position, end = max(least, cursor.oldest), min(cursor.oldest + rule.lead, cursor.next)
    while position < end and not flags_at(rows, stream, position) & BEGINS:
        position += 1
    return position


@subroutine
def settled_end(rows: Rows, stream: int, rule: StartRule) -> int:
    """Before this position it is known for good which steps are starts. None after it is yet."""
    cursor = rows.cursors[stream]
    end = max(cursor.oldest, cursor.open_start) if rule.by_episodes else cursor.oldest
    return max(end, cursor.next - rule.reach + 1) if rule.reach else end


@per_row
def is_start(rows: Rows, stream: int, position: int, rule: StartRule) -> bool:
    """For a position before the settled end."""
    if not (rule.by_episodes or is_gapless(rows, stream, position, position + rule.reach)):
        return False
    return not rule.test or _test_start(rule.test, (rows, stream, position, rule.setting))


@nogil_kernel
def list_starts(rows: Rows, rule: StartRule, keys: np.ndarray) -> int:
    count = 0
    for stream in range(len(rows.cursors)):
        for position in range(first_whole(rows, stream, rule, 0), settled_end(rows, stream, rule)):
            if is_start(rows, stream, position, rule):
                keys[count] = key_of(stream, position, len(rows.cursors))
                count += 1
    return count


@per_row
def _place_of(rows: Rows, key: int) -> tuple[int, int]:
    """Returns a key's stream and position, without a slow division where there is one stream."""
    return (0, key) if len(rows.cursors) == 1 else stream_and_position(key, len(rows.cursors))


@kernel
def gather(
    tables: tuple,
    copier: int,
    setting: int,
    frame_times: np.ndarray,
    keys: np.ndarray,
    out: np.ndarray,
    lengths: np.ndarray,
    sources: np.ndarray,
) -> bool:
    """Copies each start's rows into the zeros of out[sample, time], and finds their frames.

    It returns what `find_frames` does.
    """
    rows, index = Rows(*tables[0]), Index(*tables[1])
    for key in keys:
        stream, position = _place_of(rows, key)
        first = address_of(row_at(rows, stream, position))
        for at in range(0, min(out.shape[1] * rows.row_bytes, 3 * LINE) + LINE, LINE):
            prefetch(first + at)
    for sample in range(len(keys)):
        stream, position = _place_of(rows, keys[sample])
        if copier:
            for row in out[sample]:
                frame_ids(rows, row)[:] = BLANK
            lengths[sample] = _copy_rows(copier, (rows, stream, position, setting, out[sample]))
        else:
            lengths[sample] = out.shape[1]
            for time in range(out.shape[1]):
                copy_row(rows, stream, position + time, out[sample, time])
        if rows.slots:  # A stream's frames mostly have consecutive ids, so these two lead to all.
            lookup.prefetch_place(index, frame_ids(rows, out[sample, 0])[0])
            lookup.prefetch_place(index, frame_ids(rows, out[sample, -1])[-1])
    return rows.slots == 0 or find_frames(tables, frame_times, out, sources)


@kernel
def find_frames(
    tables: tuple, frame_times: np.ndarray, out: np.ndarray, sources: np.ndarray
) -> bool:
    """sources[sample, n, slot] gets those of the row out[sample, frame_times[n]], or else at n.

    Returns whether all of them can be decoded without Python.
    """
    rows, index, is_compiled = Rows(*tables[0]), Index(*tables[1]), True
    for sample in range(len(out)):
        for number in range(sources.shape[1]):
            time = frame_times[number] if len(frame_times) else number
            for slot, frame in enumerate(frame_ids(rows, out[sample, time])):
                lookup.describe(index, frame, sources[sample, number, slot])
                codec = sources[sample, number, slot].codec
                is_compiled &= codec == RAW or index.codecs[codec].decoder != 0
    return is_compiled
