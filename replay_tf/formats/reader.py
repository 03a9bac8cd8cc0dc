"""The interface that each format implements, and the helpers that the readers share."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.nests import Nest, known_type
from replay_tf.core.spec.trajectories import Trajectory
from replay_tf.core.steps.rows import FIRST, LAST, MID

BLOCK_BYTES = 8 << 20
FLOAT_SPEC = ArraySpec((), np.float32)
_STEP_TYPE_SPEC = ArraySpec((), np.int32)
_ASSUMED_STRING_BYTES = 16 << 10  # This is generous, since a string may be an encoded image.

Leaves = dict[str, np.ndarray]  # It maps each leaf's path to an array of [time, ...].


class Block(NamedTuple):
    """One or more consecutive steps of a stream, on their way into or out of a buffer."""

    leaves: Leaves
    continues: bool  # If this is false, no episode runs on from the stream's previous block.
    stream: int = 0

    @property
    def num_steps(self) -> int:
        return len(self.leaves["step_type"])

    def slice(self, start: int, stop: int) -> "Block":
        leaves = {path: array[start:stop] for path, array in self.leaves.items()}
        return Block(leaves, self.continues or start > 0, self.stream)


class Reader:
    """An open dataset. A subclass sets `spec` and implements `read`; the rest is optional.

    Attributes:
        spec: The nest of one step, usually from `trajectory_spec`. Each leaf is an `ArraySpec`, or
            else a string that says why a buffer cannot hold that field.
        skipped: The reason, by path, for leaving out each field that has no place in `spec`.
        num_streams: How many environments were recorded side by side.
        num_steps: The total of steps, or None if the loader must count them.
        frames: The buffer's `frames=` by path, if the dataset says how its leaves were stored.
    """

    spec: Any
    skipped: Mapping[str, str] = {}
    num_streams = 1
    num_steps: int | None = None
    frames: Mapping[str, Any] = {}

    def read(self, paths: Collection[str]) -> Iterator[Block]:
        """Yields all steps in the files' order, with at least "step_type" and these leaves.

        The loader may call it several times, such as once with no paths to count the steps.
        """
        raise NotImplementedError


def trajectory_class() -> type:
    """Returns TF-Agents' `Trajectory` if that is installed, and otherwise ours."""
    return known_type("tf_agents", "Trajectory") or Trajectory


def trajectory_spec(
    observation: Any, action: Any, policy_info: Any, reward: Any, discount: Any = FLOAT_SPEC
) -> Any:
    """Returns a `Trajectory` of these nests and the specs of the two step types."""
    return trajectory_class()(
        step_type=_STEP_TYPE_SPEC,
        observation=observation,
        action=action,
        policy_info=policy_info or (),
        next_step_type=_STEP_TYPE_SPEC,
        reward=reward,
        discount=discount,
    )


def step_types_and_discounts(terminates: np.ndarray, discounts: Leaves) -> Leaves:
    """Returns the step types and float32 discounts of an episode that ends in its boundary step.

    `terminates` says of each step before that one whether it led to a terminal state. Where it did,
    the discounts become 0.
    """
    step_types = np.full(len(terminates) + 1, MID, _STEP_TYPE_SPEC.dtype)
    step_types[0] = FIRST
    step_types[-1] = LAST  # A lone step has no outcome, so it is LAST rather than FIRST.
    next_step_types = np.append(step_types[1:], np.int32(FIRST))
    discounts = {path: array.astype(FLOAT_SPEC.dtype) for path, array in discounts.items()}
    for array in discounts.values():
        array[:-1][terminates] = 0
    return {"step_type": step_types, "next_step_type": next_step_types, **discounts}


def steps_per_block(specs: Iterable[ArraySpec]) -> int:
    """Returns how many steps with these leaves take about `BLOCK_BYTES` once they are decoded."""
    step_bytes = sum(
        math.prod(spec.shape) * _ASSUMED_STRING_BYTES if spec.is_string else spec.nbytes
        for spec in specs
    )
    return max(BLOCK_BYTES // max(step_bytes, 1), 1)


def by_path(nest: Any) -> dict[str, Any]:
    """Returns a nest's leaves by their paths, such as "observation/image"."""
    leaves: list = []
    return dict(zip(Nest.of(nest, leaves).paths(), leaves))


def unflatten(leaves: Mapping[tuple[str, ...], Any]) -> dict[str, Any]:
    """Returns nested dicts of leaves, each of which is given under the keys that lead to it."""
    root: dict[str, Any] = {}
    for (*parents, name), leaf in leaves.items():
        node = root
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = leaf
    return root


def is_under(path: str, *fields: str) -> bool:
    """Returns whether the path is one of these fields, or lies inside one."""
    return any(path == field or path.startswith(f"{field}/") for field in fields)
