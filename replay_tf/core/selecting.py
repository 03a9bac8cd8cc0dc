"""Reads a state by key or by position, where `sampling/draws.py` reads it at random.

Call these under the gate, through `Buffer.with_state`. A `Selection` is built into arrays later.
"""

import numpy as np

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.sampling import starts
from replay_tf.core.sampling.gathering import gather
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.state import State
from replay_tf.core.steps.keys import key_of, stream_and_position


def list_starts(state: State, plan: BatchPlan) -> np.ndarray:
    """Returns the keys of a view's starts: stream by stream, oldest first."""
    keys = np.empty(len(state.steps), np.int64)
    count = starts.list_starts(state.steps.rows, plan.start_rule, keys)
    return keys[:count]


def select(
    state: State, plan: BatchPlan, keys: np.ndarray, probabilities: np.ndarray | float = 1.0
) -> Selection:
    """Selects the items at keys that are known to be stored. It does not check them."""
    if plan.cache_key:
        state.distribution.build_cache(plan.cache_key)
    tables = state.tables()
    selection = Selection(plan.sample_layout, len(keys))
    selection.headers["key"] = keys
    selection.headers["probability"] = probabilities
    gather(tables.address, plan.draw_arguments.address, selection.address, len(keys))
    selection.stores = [tables.frames]
    return selection


def select_starts(
    state: State, plan: BatchPlan, keys: np.ndarray, given_keys: np.ndarray | None = None
) -> Selection:
    """Selects the items at a user's keys, with their probabilities. Each must be a start.

    An error names one of the `given_keys`, if the user knows the steps by other keys.
    """
    plan.checked_size(len(keys), least=0)
    probabilities = state.distribution.probabilities(plan.start_rule, keys)
    bad = np.flatnonzero(probabilities < 0)
    if len(bad):
        names = keys if given_keys is None else given_keys
        raise _not_a_start(state, plan, keys[bad[0]], names[bad[0]])
    return select(state, plan, keys, probabilities)


def select_stored(
    state: State, plan: BatchPlan, streams: np.ndarray | int, positions: np.ndarray | int
) -> Selection:
    """Selects steps or windows as they are stored, whether or not they could be drawn.

    Each item starts at a stream and a position. One of the two may be the same for all.
    """
    cursors = state.steps.rows.cursors
    keys = key_of(streams, positions, len(cursors))
    plan.checked_size(len(keys))
    oldest, end = cursors["oldest"][streams], cursors["next"][streams]
    is_stored = (oldest <= positions) & (positions + plan.rules.width <= end)
    if not is_stored.all():
        key = keys[~is_stored][0]
        raise _not_a_start(state, plan, key, name=key)
    return select(state, plan, keys)


def _not_a_start(state: State, plan: BatchPlan, key: int, name: int) -> InvalidArgumentError:
    oldest, end = state.steps.bounds()
    stream, position = stream_and_position(key, len(end))
    if position < oldest[stream]:
        return InvalidArgumentError(f"key {name} has been evicted")
    if position >= end[stream]:
        return InvalidArgumentError(f"key {name} has not been given to any step")
    return InvalidArgumentError(
        f"{plan.view} cannot start at key {name}: it needs the start of {plan.rules.needs}"
    )
