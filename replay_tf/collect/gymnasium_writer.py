"""Turns a plain Gymnasium loop's resets and steps into stored steps. Imports no Gymnasium."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replay_tf.core.acting import next_stack
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.interfaces import sink_of
from replay_tf.core.kernels.rows import FIRST, LAST, MID
from replay_tf.core.spec.arrays import ArraySpec, conformed, spec_of
from replay_tf.core.spec.nests import Nest
from replay_tf.core.spec.trajectories import Trajectory

_Function = Callable[[Any], Any]


def gymnasium_spec(
    observation_space: Any, action_space: Any, preprocess_observation: _Function | None = None
) -> Trajectory:
    """The data spec for a `GymnasiumWriter`, from Box, Discrete, Multi*, Dict and Tuple spaces."""
    observation = _member_of(observation_space)
    if preprocess_observation is not None:
        observation = preprocess_observation(observation)
    step_type, number = np.int32(0), np.float32(0)
    action = _member_of(action_space)
    example = Trajectory(step_type, observation, action, (), step_type, number, number)
    leaves: list = []
    nest = Nest.of(example, leaves)
    return nest.pack(spec_of(path, np.asarray(leaf)) for path, leaf in zip(nest.paths(), leaves))


class GymnasiumWriter:
    """Writes one environment's episodes to one stream of a buffer, or to an actor's writer.

    `reset` and `step` return the observation to act on: preprocessed, and stacked if the buffer has
    `history`.
    """

    def __init__(
        self,
        buffer: Any,
        stream: int | None = None,
        *,
        preprocess_observation: _Function | None = None,
        preprocess_reward: _Function | None = None,
    ) -> None:
        self._core = sink_of(buffer)
        self._stream = self._core.one_stream(stream)
        layout = self._core.layout
        needed = (field for field in Trajectory._fields if field != "policy_info")
        layout.require("GymnasiumWriter", *needed)
        self._observed = layout.nest.children["observation"]
        self._blank = {
            field: nest.pack(
                np.zeros(leaf.spec.shape, leaf.spec.dtype) for leaf in layout.under(field)
            )
            for field, nest in layout.nest.children.items()
        }
        self._preprocess_observation = preprocess_observation or _unchanged
        self._preprocess_reward = preprocess_reward or _unchanged
        # A step is stored once its outcome is known, so the latest observation waits here.
        self._waiting: list[np.ndarray] | None = None
        self._step_type = FIRST
        self._stacks: list[np.ndarray] = []

    def reset(self, observation: Any) -> Any:
        """Starts an episode. One that is under way ends here, as truncated."""
        leaves = self._prepared(observation)
        if self._waiting is not None and self._step_type == MID:
            self._add_boundary()
        self._waiting, self._step_type = leaves, FIRST
        return self._for_acting(leaves)

    def step(
        self, action: Any, reward: Any, observation: Any, terminated: bool, truncated: bool
    ) -> Any:
        """Records that `action` earned `reward` and led to `observation`."""
        if self._waiting is None:
            raise InvalidStepError("no episode is under way: call reset(observation) first")
        if np.size(terminated) != 1 or np.size(truncated) != 1:
            raise InvalidStepError("terminated and truncated must each be one bool, for one stream")
        leaves = self._prepared(observation)
        following = LAST if terminated or truncated else MID
        reward = self._preprocess_reward(reward)
        self._add(following, action=action, reward=reward, discount=np.float32(not terminated))
        self._waiting, self._step_type = leaves, following
        acting = self._for_acting(leaves)
        if following == LAST:
            self._add_boundary()
        return acting

    def _prepared(self, observation: Any) -> list[np.ndarray]:
        """Checked copies, since an environment may reuse its arrays."""
        values = self._observed.flatten(self._preprocess_observation(observation))
        return [
            conformed(leaf.path, leaf.spec, value, 1, leaf.is_image).reshape(leaf.spec.shape).copy()
            for leaf, value in zip(self._core.layout.under("observation"), values)
        ]

    def _for_acting(self, leaves: list[np.ndarray]) -> Any:
        depth = self._core.layout.history
        if depth:
            if self._step_type == FIRST:
                self._stacks = [np.zeros((*leaf.shape, depth), leaf.dtype) for leaf in leaves]
            leaves = self._stacks = list(map(next_stack, self._stacks, leaves))
        return self._observed.pack(leaf.copy() for leaf in leaves)

    def _add_boundary(self) -> None:
        self._step_type = LAST
        self._add(FIRST, discount=np.float32(1))
        self._waiting = None

    def _add(self, next_step_type: int, **fields: Any) -> None:
        step = {
            **self._blank,
            "step_type": np.int32(self._step_type),
            "observation": self._observed.pack(self._waiting or ()),
            "next_step_type": np.int32(next_step_type),
            **fields,
        }
        self._core.add(self._core.layout.nest.flatten(step), self._stream)


def _unchanged(value: Any) -> Any:
    return value


def _member_of(space: Any) -> Any:
    """Found without `sample`, which would move the space's random generator."""
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return {key: _member_of(part) for key, part in parts.items()}
    if isinstance(parts, tuple) and type(space).__name__ != "OneOf":
        return tuple(map(_member_of, parts))
    if getattr(space, "shape", None) is None or getattr(space, "dtype", None) is None:
        raise InvalidArgumentError(f"the space {space!r} has no fixed shape and dtype")
    spec = ArraySpec(space.shape, space.dtype)
    member = np.zeros(spec.shape, spec.dtype)
    if hasattr(space, "low") and hasattr(space, "high"):
        member[...] = np.clip(member, space.low, space.high)
        return member
    member[...] = getattr(space, "start", 0)
    return member[()]  # A Discrete's members are scalars, which can be looked up in a dict.
