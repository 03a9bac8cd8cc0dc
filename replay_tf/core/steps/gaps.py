"""Finds gaps: the cuts that a window must not pass.

An agent takes two neighbouring steps for a transition. Across a cut that transition never happened,
which is harmless only if the first step says that nothing follows from it.
"""

import numpy as np

from replay_tf.core.jit.decorators import inline_subroutine, kernel, subroutine
from replay_tf.core.jit.vectors import load1
from replay_tf.core.steps.blocks import Rows, row_at
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.core.steps.rows import BEGINS, FIRST, IS_BOUNDARY, flags_at, is_terminal


@inline_subroutine
def _is_cut_off(rows: Rows, stream: int, position: int) -> bool:
    """Tells whether a step's episode ends with it, though its step types do not say so."""
    if not flags_at(rows, stream, position + 1) & BEGINS:
        return False
    row = row_at(rows, stream, position)
    if load1(row, 0) & IS_BOUNDARY:
        return False
    return not (rows.next_step_type_offset and load1(row, rows.next_step_type_offset) == FIRST)


@inline_subroutine
def has_gap_after(rows: Rows, stream: int, position: int) -> bool:
    """Tells whether a gap lies between this stored step and the next, which is stored too."""
    if not _is_cut_off(rows, stream, position):
        return False
    return not is_terminal(rows, row_at(rows, stream, position))


@subroutine
def is_gapless(rows: Rows, stream: int, start: int, stop: int) -> bool:
    """Tells whether these stored steps have no gap among them. It is quickest in order."""
    cursor = rows.cursors[stream]
    if not cursor.gapless_start <= start < cursor.gapless_stop:
        cursor.gapless_start = start
        cursor.gapless_stop = start + 1
    while cursor.gapless_stop < stop:
        if has_gap_after(rows, stream, cursor.gapless_stop - 1):
            return False
        cursor.gapless_stop += 1
    return True


@kernel
def is_any_cut_off(rows: Rows, keys: np.ndarray) -> bool:
    """Tells whether a new discount for one of these steps could open or close a gap."""
    for key in keys:
        stream, position = stream_and_position(key, len(rows.cursors))
        cursor = rows.cursors[stream]
        if cursor.oldest <= position < cursor.next - 1 and _is_cut_off(rows, stream, position):
            return True
    return False
