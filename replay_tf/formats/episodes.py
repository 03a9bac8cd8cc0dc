"""From a recorded episode to the fields of a `Trajectory`."""

from typing import Any

import numpy as np

from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.nests import known_type
from replay_tf.core.spec.trajectories import Trajectory
from replay_tf.core.steps.rows import FIRST, LAST, MID
from replay_tf.formats.reader import Leaves

STEP_TYPE, NUMBER = ArraySpec((), np.int32), ArraySpec((), np.float32)


def trajectory_class() -> Any:
    return known_type("tf_agents", "Trajectory") or Trajectory


def trajectory_spec(
    observation: Any, action: Any, policy_info: Any, reward: Any = NUMBER, discount: Any = NUMBER
) -> Any:
    fields = observation, action, policy_info or (), STEP_TYPE, reward, discount
    return trajectory_class()(STEP_TYPE, *fields)


def episode_fields(steps: int, terminates: np.ndarray, discounts: Leaves) -> Leaves:
    """The step types and discounts of an episode whose last step is its boundary step.

    `terminates` says of each of the others whether it led to a terminal state.
    """
    step_types = np.full(steps, MID, STEP_TYPE.dtype)
    following = step_types.copy()
    step_types[0], following[-2:] = FIRST, LAST
    step_types[-1], following[-1] = LAST, FIRST  # A lone step has no outcome, so it is LAST.
    discounts = {path: array.astype(NUMBER.dtype) for path, array in discounts.items()}
    for array in discounts.values():
        array[:-1][terminates] = 0
    return {"step_type": step_types, "next_step_type": following, **discounts}
