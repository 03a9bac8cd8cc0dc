"""Keeps a writer from continuing, after a restore, an episode that the buffer no longer has.

If a writer's episode is no longer the stored one, its stream is cut at the next add.
"""

import numpy as np

from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.selecting import select_stored
from replay_tf.core.state import State


def cut_interrupted_streams(restored: State, replaced: State, step_plan: BatchPlan) -> None:
    """Has a stream cut at its next add, if its writer would go on from a step that is gone.

    The cut waits for that add, so that the next draws are still those of the saved buffer.
    """
    new = restored.steps.rows.cursors
    old = replaced.steps.rows.cursors
    # Any stream that has had steps may have a writer. A reset of the keys hides which have.
    has_reset_keys = replaced.counters.steps_before_key_reset > 0
    is_cut_pending = old["cuts_next_add"] > 0
    new["cuts_next_add"] = (old["next"] > 0) | has_reset_keys | is_cut_pending

    # A writer can go on after all, if its episode's newest step is the restored one too.
    is_open = new["open_start"] < new["next"]
    was_open = old["open_start"] < old["next"]
    streams = np.flatnonzero(is_open & was_open & ~is_cut_pending)
    if len(streams):
        newest = [_newest_steps(state, streams, step_plan) for state in (restored, replaced)]
        differences = [(one != other).reshape(len(streams), -1) for one, other in zip(*newest)]
        new["cuts_next_add"][streams] = np.hstack(differences).any(axis=1)


def _newest_steps(state: State, streams: np.ndarray, step_plan: BatchPlan) -> list[np.ndarray]:
    _, end = state.steps.bounds()
    return step_plan.build_leaves(select_stored(state, step_plan, streams, end[streams] - 1))
