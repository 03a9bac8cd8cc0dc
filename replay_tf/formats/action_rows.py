"""Makes episodes of formats in which every row has an action: LeRobot, D4RL and robomimic."""

from collections.abc import Mapping

import numpy as np

from replay_tf.core import limits
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.trajectories import Trajectory
from replay_tf.formats.errors import dataset_error
from replay_tf.formats.reader import (
    FLOAT_SPEC,
    LeafSpec,
    Leaves,
    step_types_and_discounts,
    trajectory_spec,
    unflatten,
)


def spec_of_rows(file: str, specs: Mapping[str, LeafSpec]) -> Trajectory:
    """Returns the spec with these leaves, by path, and with a float32 reward and discount.

    Raises:
        DatasetError: If one step of a leaf is larger than the limit.
    """
    for path, spec in specs.items():
        if isinstance(spec, ArraySpec) and spec.nbytes > limits.MAX_FRAME_BYTES:
            limit = f"{limits.MAX_FRAME_BYTES:,} bytes"
            raise dataset_error(file, f"one step of {path!r} is {spec}, and the limit is {limit}")
    nest = unflatten({tuple(path.split("/")): spec for path, spec in specs.items()})
    observation, action, info = (
        nest.get(field, ()) for field in ("observation", "action", "policy_info")
    )
    return trajectory_spec(observation, action, info, FLOAT_SPEC)


def outcomes_of_rows(rewards: np.ndarray, terminates: np.ndarray, has_boundary: bool) -> Leaves:
    """Returns the step types, rewards and discounts of a whole episode.

    Args:
        rewards: The reward of each row.
        terminates: For each row, whether it led to a terminal state.
        has_boundary: Whether a boundary step follows the rows. Either way the last row's next step
            type is LAST, since the episode ended there.
    """
    num_rows = len(rewards)
    leaves = step_types_and_discounts(terminates, {"discount": np.ones(num_rows + 1)})
    leaves["reward"] = np.zeros(num_rows + 1, FLOAT_SPEC.dtype)
    leaves["reward"][:num_rows] = rewards
    return {path: array[: num_rows + has_boundary] for path, array in leaves.items()}
