"""Finds a view's starts, by calling the view's own compiled test."""

from typing import NamedTuple

import numpy as np
from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import nogil_kernel, per_row, subroutine
from replay_tf.core.steps.blocks import ROWS_TYPE, Rows
from replay_tf.core.steps.gaps import is_gapless
from replay_tf.core.steps.keys import key_of
from replay_tf.core.steps.rows import BEGINS, flags_at

# As `View.is_start`.
START_TESTS = Callbacks(types.boolean(ROWS_TYPE, types.int64, types.int64, types.int64))
_test_start = START_TESTS.caller()

# A table of starts has two functions, which take its address.
# `follow(rows, table)` catches up with the adds and evictions. It returns how many starts can be
# drawn, or OUTGROWN if Python must first make the table larger.
FOLLOWERS = Callbacks(types.int64(ROWS_TYPE, types.int64))
OUTGROWN = -1
# `find(table, fractions, keys)` then gives the starts at these fractions of the total mass, and
# replaces each fraction by its start's probability.
FINDERS = Callbacks(types.void(types.int64, types.float64[:], types.int64[:]))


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
