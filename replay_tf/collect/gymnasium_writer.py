"""Turns a plain Gymnasium loop's resets and steps into stored steps. Imports no Gymnasium."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replay_tf.collect.claims import Claim
from replay_tf.collect.slices import SliceDetector
from replay_tf.collect.step_format import Preprocessor, StepFormat, check_preprocessors
from replay_tf.core.acting import next_stack
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.interfaces import sink_of
from replay_tf.core.spec.arrays import ArraySpec, blank, spec_of
from replay_tf.core.spec.nests import Nest
from replay_tf.core.spec.trajectories import Trajectory
from replay_tf.core.steps.rows import FIRST, LAST, MID

_USE_VECTOR_WRITER = "GymnasiumWriter takes a single environment, and VectorWriter a vector of them"


def gymnasium_spec(
    observation_space: Any, action_space: Any, preprocess_observation: Preprocessor | None = None
) -> Trajectory:
    """The data spec for the Gymnasium writers, from Box, Discrete, Multi*, Text, Dict, Tuple."""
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
    `history`. An environment that resets itself, as a vector's do, needs `VectorWriter`.

    Args:
        buffer: A buffer, or an actor's writer.
        stream: The stream to write, which no other writer may use meanwhile. By default, the first.
        preprocess_observation: A function that is applied to each observation before it is stored.
        preprocess_reward: The same for each reward.

    Raises:
        InvalidArgumentError: The buffer's spec does not have the fields of a `Trajectory`.
    """

    def __init__(
        self,
        buffer: Any,
        stream: int | None = None,
        *,
        preprocess_observation: Preprocessor | None = None,
        preprocess_reward: Preprocessor | None = None,
    ) -> None:
        self._core = sink_of(buffer)
        self._stream = self._core.one_stream(stream)
        self._format = form = StepFormat(self._core.layout, 1, "GymnasiumWriter")
        self._types, self._next_types = (
            [form.spread(field, kind) for kind in (FIRST, MID, LAST)]
            for field in ("step_type", "next_step_type")
        )
        self._discounts = [form.spread("discount", number) for number in (0, 1)]
        self._preprocess_observation = preprocess_observation or _unchanged
        self._preprocess_reward = preprocess_reward or _unchanged
        check_preprocessors(self._preprocess_observation, self._preprocess_reward)
        self._claim = Claim(self._core)
        # A step is stored once its outcome is known, so the latest observation waits here.
        self._waiting: list[np.ndarray] | None = None
        self._step_type = FIRST
        self._stacks: list[np.ndarray] = []
        # It watches until one reset has brought a new observation, as a sound loop's does.
        self._detector: SliceDetector | None = None
        self._is_loop_sound = False

    def reset(self, observation: Any) -> Any:
        """Starts an episode. One that is under way ends here, as truncated.

        Args:
            observation: What the environment's `reset` returned.

        Returns:
            The observation to act on.

        Raises:
            InvalidStepError: The observation does not fit the spec, or is a vector environment's.
        """
        leaves = self._prepared(observation)
        if self._detector and self._step_type == LAST:
            self._check_was_reset(self._detector, leaves)
        is_unfinished = self._waiting is not None and self._step_type != FIRST
        if is_unfinished and self._claim.holds(self._stream):
            self._add_boundary()
        self._claim.take([self._stream])
        self._detector = None if self._is_loop_sound else SliceDetector(observation, leaves)
        self._waiting, self._step_type = leaves, FIRST
        return self._for_acting(leaves)

    def step(
        self,
        action: Any,
        reward: Any,
        observation: Any,
        terminated: bool,
        truncated: bool,
        *,
        policy_info: Any = None,
    ) -> Any:
        """Records that `action` earned `reward` and led to `observation`.

        Args:
            action: What the environment's `step` was given.
            reward: The reward that it returned.
            observation: The observation that it returned.
            terminated: Whether the episode reached a terminal state, which makes the discount 0.
            truncated: Whether the episode ended for another reason.
            policy_info: The step's `policy_info`. It is required if the spec has one.

        Returns:
            The observation to act on.

        Raises:
            InvalidStepError: A value does not fit the spec or is a vector environment's, no episode
                is under way, or another writer has taken the stream. Nothing is stored.
        """
        if np.ndim(terminated) or np.ndim(truncated):
            raise InvalidStepError(
                f"terminated and truncated must each be one bool. {_USE_VECTOR_WRITER}"
            )
        if self._waiting is None or self._step_type == LAST:
            raise InvalidStepError(
                "no episode is under way: reset the environment, and call reset(observation). "
                + _USE_VECTOR_WRITER
            )
        self._claim.check([self._stream])
        form, leaves = self._format, self._prepared(observation)
        following = LAST if terminated or truncated else MID
        self._add(
            following,
            action=form.flat("action", action),
            reward=form.flat("reward", self._preprocess_reward(reward)),
            discount=self._discounts[not terminated],
            **form.policy_info(policy_info),
        )
        self._waiting, self._step_type = leaves, following
        acting = self._for_acting(leaves)
        if self._detector:
            self._detector.see(observation, leaves, terminated, truncated)
        # A vector may already have reset, so its final observation waits for `reset` to confirm it.
        if following == LAST and not (self._detector and self._detector.surely_sees_a_vector):
            self._add_boundary()
        return acting

    def _check_was_reset(self, detector: SliceDetector, leaves: list[np.ndarray]) -> None:
        """Refuses a reset that only passes on the observation of a vector's ending step."""
        if not detector.is_repeat(leaves):
            self._is_loop_sound = True
        elif detector.may_see_a_vector:
            self._waiting = None
            raise InvalidStepError(
                "reset got the observation that ended the last episode, from what looks like a "
                "slice of a vector environment, whose own reset would be stored as a transition. "
                f"{_USE_VECTOR_WRITER}. If a single one really starts where it ended, pass copies "
                "of its observations, and Python bools"
            )

    def _prepared(self, observation: Any) -> list[np.ndarray]:
        """Checked copies, since an environment may reuse its arrays."""
        observation = self._preprocess_observation(observation)
        try:
            leaves = self._format.checked("observation", observation)
        except InvalidStepError as error:
            raise InvalidStepError(f"{error}. {_USE_VECTOR_WRITER}") from None
        return [leaf[0, ...].copy() for leaf in leaves]

    def _for_acting(self, leaves: list[np.ndarray]) -> Any:
        if depth := self._format.history:
            if self._step_type == FIRST:
                self._stacks = [blank((*leaf.shape, depth), leaf.dtype) for leaf in leaves]
            leaves = self._stacks = list(map(next_stack, self._stacks, leaves))
        return self._format.observed.pack(leaf.copy() for leaf in leaves)

    def _add_boundary(self) -> None:
        self._step_type = LAST
        self._add(FIRST, discount=self._discounts[1])
        self._waiting = None

    def _add(self, following: int, **fields: Any) -> None:
        fields.update(step_type=self._types[self._step_type], observation=self._waiting)
        leaves = self._format.leaves(next_step_type=self._next_types[following], **fields)
        self._core.add(leaves, self._stream)


def _unchanged(value: Any) -> Any:
    return value


def _member_of(space: Any) -> Any:
    """Found without `sample`, which would move the space's random generator."""
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return {key: _member_of(part) for key, part in parts.items()}
    if isinstance(parts, tuple) and type(space).__name__ != "OneOf":
        return tuple(map(_member_of, parts))
    if hasattr(space, "character_list"):  # Text.
        return "".join(space.character_list[:1]) * space.min_length
    if getattr(space, "shape", None) is None or getattr(space, "dtype", None) is None:
        raise InvalidArgumentError(f"the space {space!r} has no fixed shape and dtype")
    spec = ArraySpec(space.shape, space.dtype)
    member = np.zeros(spec.shape, spec.dtype)
    if hasattr(space, "low") and hasattr(space, "high"):
        member[...] = np.clip(member, space.low, space.high)
        return member
    member[...] = getattr(space, "start", 0)
    return member[()]  # A Discrete's members are scalars, which can be looked up in a dict.
