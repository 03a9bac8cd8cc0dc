"""Turns a plain Gymnasium loop's resets and steps into stored steps. It imports no Gymnasium."""

from __future__ import annotations

from collections.abc import Mapping
from typing import SupportsFloat

import numpy as np

from replay_tf.collect.claims import Claim
from replay_tf.collect.step_format import StepFormat, are_same
from replay_tf.collect.types import Preprocessor, StepTarget
from replay_tf.core.acting import next_stack
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.interfaces import sink_of
from replay_tf.core.spec.arrays import ArraySpec, blank, spec_of
from replay_tf.core.spec.nests import Nest
from replay_tf.core.spec.trajectories import Trajectory
from replay_tf.core.spec.types import NestedArray, Spec, Steps
from replay_tf.core.steps.rows import FIRST, LAST, MID

_USE_VECTOR_WRITER = "A vector of environments needs VectorWriter"
# The usual causes of an observation that does not fit.
_RESET_ADVICE = "Pass the observation alone, as in writer.reset(env.reset()[0])"
_STEP_ADVICE = "The arguments are action, reward, observation, terminated and truncated"


def gymnasium_spec(
    observation_space: Spec, action_space: Spec, preprocess_observation: Preprocessor | None = None
) -> Trajectory:
    """Returns the data spec of a buffer for `GymnasiumWriter`, `VectorWriter` or `Collector`.

    The spaces may be Box, Discrete, MultiDiscrete, MultiBinary and Text, or Dict and Tuple of
    those. No random number is drawn from them.

    Args:
        observation_space: One environment's observation space.
        action_space: One environment's action space.
        preprocess_observation: The function that the writer will be given. It is called once, with
            a member of the space, to find the shape and dtype of what is stored.

    Returns:
        A `Trajectory` of `ArraySpec`s, with int32 step types, a float32 reward and discount, and no
        `policy_info`. Use its `_replace` to add one.

    Raises:
        InvalidArgumentError: A space has no fixed shape and dtype.

    Example:
        >>> from gymnasium import spaces
        >>> spec = replay_tf.gymnasium_spec(spaces.Box(0, 1, (4,)), spaces.Discrete(2))
        >>> spec.observation.shape, spec.action.shape
        ((4,), ())
    """
    observation = _member_of(observation_space)
    if preprocess_observation is not None:
        observation = preprocess_observation(observation)
    example = Trajectory(
        step_type=np.int32(0),
        observation=observation,
        action=_member_of(action_space),
        policy_info=(),
        next_step_type=np.int32(0),
        reward=np.float32(0),
        discount=np.float32(0),
    )
    leaves: list = []
    nest = Nest.of(example, leaves)
    return nest.pack(spec_of(path, np.asarray(leaf)) for path, leaf in zip(nest.paths(), leaves))


class GymnasiumWriter:
    """A writer of one environment's episodes to one stream of a buffer, or to an actor's `Writer`.

    It stores the steps that a TF-Agents driver would, including a boundary step that holds each
    episode's final observation. `reset` and `step` return the observation to act on: preprocessed,
    and stacked if the buffer has `history`. That stack starts anew at the writer's own `reset`, but
    not at the buffer's `cut` or `clear`. Text is returned as `bytes`, as it is sampled.

    An environment that resets itself, as a vector's do, needs `VectorWriter`. This writer refuses a
    vector's batches, even of one. It also refuses a loop that gives each writer a slice and passes
    an episode's last observation on to `reset`, which would store the vector's reset as a
    transition.

    It is not told the environment, so it goes by how the values look: observations that are rows of
    a batch, and flags that are NumPy bools, suggest a vector. If it mistakes your single
    environment for one, pass it copies of the observations, and Python bools.

    So that it can refuse in time, the first episode's boundary step may wait for the next `reset`.
    One wrong final observation can still have been stored, if a vector resets in the same step and
    the only sign of it is a batch of one, or NumPy bools.

    Args:
        buffer: A buffer in this process, or an actor's `Writer`. `gymnasium_spec` gives its spec.
        stream: The stream to write. It is a buffer's first by default. A stream belongs to the
            writer that last called `reset` there.
        preprocess_observation: A function that is applied to each observation before it is stored.
        preprocess_reward: A function that is applied to each reward before it is stored.

    Raises:
        InvalidArgumentError: The spec does not have just the fields of a `Trajectory`, there is no
            such stream, or a preprocessor is not a function.

    Example:
        >>> import gymnasium
        >>> env = gymnasium.make("CartPole-v1")
        >>> spec = replay_tf.gymnasium_spec(env.observation_space, env.action_space)
        >>> buffer = replay_tf.ReplayBuffer(spec, 1000)
        >>> writer = replay_tf.GymnasiumWriter(buffer)
        >>> seen = writer.reset(env.reset(seed=0)[0])
        >>> for _ in range(3):
        ...     action = int(seen[2] > 0)
        ...     observation, reward, terminated, truncated, _ = env.step(action)
        ...     seen = writer.step(action, reward, observation, terminated, truncated)
        >>> len(buffer)
        3
    """

    def __init__(
        self,
        buffer: StepTarget,
        stream: int | None = None,
        *,
        preprocess_observation: Preprocessor | None = None,
        preprocess_reward: Preprocessor | None = None,
    ) -> None:
        self._core = sink_of(buffer)
        self._stream = self._core.one_stream(stream)
        self._format = StepFormat(
            self._core.layout,
            count=1,
            user="GymnasiumWriter",
            observation=preprocess_observation,
            reward=preprocess_reward,
        )
        self._claim = Claim(self._core)
        # A step is stored once its outcome is known, so the latest observation waits here.
        self._waiting: list[np.ndarray] | None = None
        self._step_type = FIRST
        # Episodes are watched until one reset has brought a new observation, as a sound loop's do.
        self._detector: _SliceDetector | None = None
        self._is_loop_sound = False

    def reset(self, observation: NestedArray) -> Steps:
        """Starts an episode. One that is under way ends here, as truncated.

        Args:
            observation: The observation that the environment's `reset` returned.

        Returns:
            The observation to act on.

        Raises:
            InvalidStepError: The observation does not fit the spec, or is a vector environment's.
            ReplayTimeoutError: The rate limiter did not admit the last episode's boundary step.
            ClosedError: That step is due, but the buffer or the actor's connection is closed.
        """
        leaves = self._observation_leaves(observation, _RESET_ADVICE)
        if self._detector and self._step_type == LAST:
            if not are_same(self._detector.latest, leaves):
                self._is_loop_sound = True
            elif self._detector.may_be_slice:
                self._waiting = None
                raise InvalidStepError(
                    "reset got the observation that ended the last episode, from what looks like a "
                    "slice of a vector environment, whose own reset would be stored as a "
                    f"transition. {_USE_VECTOR_WRITER}. If a single one really starts where it "
                    "ended, pass copies of its observations, and Python bools"
                )
        if (
            self._waiting is not None
            and self._step_type != FIRST
            and self._claim.holds(self._stream)
        ):
            self._add_boundary(self._waiting)
        self._claim.take([self._stream])
        self._detector = None if self._is_loop_sound else _SliceDetector(observation, leaves)
        return self._advance(leaves, FIRST)

    def step(
        self,
        action: NestedArray,
        reward: SupportsFloat | NestedArray,
        observation: NestedArray,
        terminated: bool | np.bool_,
        truncated: bool | np.bool_,
        *,
        policy_info: NestedArray | None = None,
    ) -> Steps:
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
            ReplayTimeoutError: The rate limiter did not admit a step in time. If that was the
                boundary step, the next `reset` stores it.
            ClosedError: The buffer or the actor's connection is closed.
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
        leaves = self._observation_leaves(observation, _STEP_ADVICE)
        next_type = LAST if terminated or truncated else MID
        format = self._format
        step = format.leaves(  # The add checks the action and the reward.
            step_type=format.constants["step_type"][self._step_type],
            observation=self._waiting,
            action=format.nests["action"].flatten(action),
            reward=format.nests["reward"].flatten(format.preprocessed("reward", reward)),
            policy_info=format.policy_info(policy_info),
            next_step_type=format.constants["next_step_type"][next_type],
            discount=format.constants["discount"][0 if terminated else 1],
        )
        self._core.add(step, self._stream)
        to_act_on = self._advance(leaves, next_type)
        if self._detector:
            has_numpy_flags = isinstance(terminated, np.bool_) and isinstance(truncated, np.bool_)
            self._detector.observe(observation, leaves, has_numpy_flags)
        # A vector may already have reset, so its final observation waits for `reset` to confirm it.
        if next_type == LAST and not (self._detector and self._detector.is_surely_slice):
            self._add_boundary(leaves)
        return to_act_on

    def _observation_leaves(self, observation: NestedArray, advice: str) -> list[np.ndarray]:
        """Returns checked copies of the leaves, since an environment may reuse its arrays."""
        preprocessed = self._format.preprocessed("observation", observation)
        try:
            leaves = self._format.checked("observation", preprocessed)
        except InvalidStepError as error:
            raise InvalidStepError(f"{error}. {advice}. {_USE_VECTOR_WRITER}") from None
        return [leaf[0, ...].copy() for leaf in leaves]

    def _advance(self, leaves: list[np.ndarray], step_type: int) -> Steps:
        """Makes this observation the waiting one, and returns it as the policy should see it."""
        self._waiting = leaves
        self._step_type = step_type
        if depth := self._format.history:
            if step_type == FIRST:
                self._stacks = [blank((*leaf.shape, depth), leaf.dtype) for leaf in leaves]
            leaves = self._stacks = list(map(next_stack, self._stacks, leaves))
        return self._format.nests["observation"].pack(leaf.copy() for leaf in leaves)

    def _add_boundary(self, final_observation: list[np.ndarray]) -> None:
        self._step_type = LAST  # Should the add fail, the episode is over all the same.
        self._core.add(self._format.leaves(observation=final_observation), self._stream)
        self._waiting = None


class _SliceDetector:
    """A check of one episode for signs that its loop passes on one environment of a vector.

    Such a loop has no reset of its own. So when an episode ends it passes one observation twice, as
    the final one and as the next first one, and one of the two is false. A single environment can
    also start where it ended, so the values must also look sliced from batches.

    Attributes:
        latest: The leaves of the latest observation.
        may_be_slice: Whether the observations or the flags look sliced from batches.
        is_surely_slice: Whether the observations were one row of a batch of several, or of a batch
            of one whose flags look sliced too.
    """

    def __init__(self, observation: object, leaves: list[np.ndarray]) -> None:
        self.latest = leaves
        self._batch_rows = _batch_rows_in(observation)
        self._has_changed = self.may_be_slice = self.is_surely_slice = False

    def observe(self, observation: object, leaves: list[np.ndarray], has_numpy_flags: bool) -> None:
        """Takes note of a step's observation, as it was given and as it is stored."""
        self._batch_rows &= _batch_rows_in(observation)
        self._has_changed = self._has_changed or not are_same(self.latest, leaves)
        self.latest = leaves
        if self._has_changed:  # A constant may well be a row of a table.
            self.may_be_slice = has_numpy_flags or bool(self._batch_rows)
            self.is_surely_slice = any(
                has_numpy_flags or batch_shape[0] > 1 for batch_shape, _ in self._batch_rows
            )


def _batch_rows_in(observation: object) -> set[tuple[tuple[int, ...], int]]:
    """Returns, for each array that is a row of a batch, that batch's shape and the row's offset."""
    if isinstance(observation, Mapping | tuple):
        parts = observation.values() if isinstance(observation, Mapping) else observation
        return {row for part in parts for row in _batch_rows_in(part)}
    if isinstance(observation, np.ndarray):
        batch = observation.base
        if isinstance(batch, np.ndarray) and batch.shape[1:] == observation.shape:
            return {(batch.shape, observation.ctypes.data - batch.ctypes.data)}
    return set()


def _member_of(space: Spec) -> NestedArray:
    """Returns a member of the space without `sample`, which would move its random generator."""
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return {key: _member_of(part) for key, part in parts.items()}
    if isinstance(parts, tuple) and type(space).__name__ != "OneOf":
        return tuple(map(_member_of, parts))
    if hasattr(space, "character_list") and hasattr(space, "min_length"):  # It is a Text space.
        return "".join(space.character_list[:1]) * space.min_length
    if getattr(space, "shape", None) is None or getattr(space, "dtype", None) is None:
        raise InvalidArgumentError(f"the space {space!r} has no fixed shape and dtype")
    spec = ArraySpec(space.shape, space.dtype)  # type: ignore[arg-type]
    member = np.zeros(spec.shape, spec.dtype)
    if hasattr(space, "low") and hasattr(space, "high"):
        member[...] = np.clip(member, space.low, space.high)
        return member
    member[...] = getattr(space, "start", 0)
    return member[()]  # A Discrete's members are scalars, which can be looked up in a dict.
