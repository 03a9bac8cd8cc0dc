"""Decides which steps are starts of a view, and says what every table of starts provides."""

from typing import NamedTuple

import numpy as np
from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import inline_subroutine, nogil_kernel, subroutine
from replay_tf.core.steps.blocks import ROWS_TYPE, Rows
from replay_tf.core.steps.gaps import is_gapless
from replay_tf.core.steps.keys import key_of
from replay_tf.core.steps.rows import BEGINS, episode_start, flags_at

# The signature of `View.is_start`.
START_TESTS = Callbacks(types.boolean(ROWS_TYPE, types.int64, types.int64, types.int64))
_test_start = START_TESTS.caller()

# A table of starts is a sum tree or a window table. Its module has two functions, which a draw
# calls by address.
# `follow(rows, table)` catches up with the adds and evictions. It returns how many starts can be
# drawn, or OUTGROWN if Python must first make the table larger.
FOLLOWERS = Callbacks(types.int64(ROWS_TYPE, types.int64))
OUTGROWN = -1
# `find(table, fractions, keys_out, probabilities_out)` then gives the starts that lie at these
# fractions of their total weight.
FINDERS = Callbacks(types.void(types.int64, types.float64[:], types.int64[:], types.float64[:]))


class StartRule(NamedTuple):
    """The part of a view and its `Rules` that decides its starts. Equal rules share a table."""

    test: int  # The address of the view's `is_start`, or 0 if it has none.
    setting: int
    lookahead: int  # It is 0 if only finished episodes have starts.
    lookback: int
    within_episode: bool
    whole: bool


@subroutine
def first_candidate(rows: Rows, stream: int, rule: StartRule, least: int) -> int:
    """Returns the first position, from `least` on, that has lost none of its lookback."""
    cursor = rows.cursors[stream]
    position = max(least, cursor.oldest)
    end = min(cursor.oldest + rule.lookback, cursor.next)
    while position < end and not flags_at(rows, stream, position) & BEGINS:
        position += 1
    return position


@subroutine
def end_of_candidates(rows: Rows, stream: int, rule: StartRule) -> int:
    """Returns the first position that must wait for more steps before it can be a start."""
    cursor = rows.cursors[stream]
    end = max(cursor.oldest, cursor.open_start) if rule.within_episode else cursor.oldest
    return max(end, cursor.next - rule.lookahead + 1) if rule.lookahead else end


@subroutine
def _is_whole(rows: Rows, stream: int, position: int, rule: StartRule) -> bool:
    """Tells whether a candidate's episode has all the steps of its lookback and its lookahead."""
    last = position + rule.lookahead - 1
    if last >= rows.cursors[stream].next:
        return False
    return episode_start(rows, stream, last) <= position - rule.lookback


@inline_subroutine
def is_start(rows: Rows, stream: int, position: int, rule: StartRule) -> bool:
    """Tells whether a candidate, which is a position between those two bounds, is a start."""
    if not (rule.within_episode or is_gapless(rows, stream, position, position + rule.lookahead)):
        return False
    if rule.whole and not _is_whole(rows, stream, position, rule):
        return False
    return not rule.test or _test_start(rule.test, (rows, stream, position, rule.setting))


@nogil_kernel
def list_starts(rows: Rows, rule: StartRule, keys_out: np.ndarray) -> int:
    """Writes the keys of all starts, stream by stream, and returns how many there are."""
    count = 0
    for stream in range(len(rows.cursors)):
        first = first_candidate(rows, stream, rule, 0)
        for position in range(first, end_of_candidates(rows, stream, rule)):
            if is_start(rows, stream, position, rule):
                keys_out[count] = key_of(stream, position, len(rows.cursors))
                count += 1
    return count
