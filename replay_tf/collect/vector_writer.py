"""Turns a Gymnasium vector environment's resets and steps into stored steps."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.collect import vectors
from replay_tf.collect.claims import Claim
from replay_tf.collect.step_format import Leaves, VectorFormat, are_same
from replay_tf.collect.types import Infos, LocalBuffer, Preprocessor, VectorEnvironment
from replay_tf.core.acting import next_stack
from replay_tf.core.buffer import buffer_of
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.memory import power_of_two
from replay_tf.core.spec.arrays import blank
from replay_tf.core.spec.types import NestedArray, Steps
from replay_tf.core.steps.rows import FIRST, LAST, MID

_UNKNOWN_START = -1  # It stands for the frame at which a game began, until a step's infos tell.


class VectorWriter:
    """A writer of each of a vector's environments to a stream of its own, in any autoreset mode.

    Each stream gets the steps that `GymnasiumWriter` would write. `reset` and `step` return the
    observations to act on: preprocessed, and stacked if the buffer has `history`. A refused call
    changes nothing. So that none is left half done, boundary steps count towards a rate limiter but
    do not wait for it.

    | `autoreset` | An episode's first observation comes from | The writer |
    |---|---|---|
    | "next_step" | the step after the end | stores nothing for that step |
    | "same_step" | the step that ends the last episode | finds the final observation in `infos` |
    | "disabled" | your own `envs.reset` | refuses a step until you call `reset` |

    The mode is read from `envs`, and Gymnasium 1.0's own vectors are known to be "next_step". The
    final observation may be under `final_obs`, `final_observation` or `terminal_observation`.

    Before 0.26, Gym returns one `done`. Pass it as `truncated` where `info["TimeLimit.truncated"]`
    is true, and otherwise as `terminated`; `Collector` does that for you. With
    `life_loss_info=True`, ale-py's `AtariVectorEnv` reports a lost life as an end and plays on, so
    that final observation is also the next episode's first.

    Args:
        buffer: A buffer in this process. `gymnasium_spec` gives its spec.
        envs: The vector environment.
        stream: The first environment's stream. It is required if the buffer has more streams than
            there are environments.
        autoreset: When `envs` resets an environment whose episode has ended: "next_step",
            "same_step" or "disabled". It is required if `envs` declares no mode. The vectors of Gym
            and of Gymnasium 0.29 need "same_step", as does ManiSkill's where it declares nothing.
        preprocess_observation: A function that is applied to one environment's observation at a
            time, before it is stored.
        preprocess_reward: A function that is applied to one environment's reward at a time, before
            it is stored.

    Attributes:
        autoreset: The mode, as it was given or declared.
        has_acted: For each environment, whether its latest step was an action, and not a reset.

    Raises:
        InvalidArgumentError: The mode is unknown or contradicts that of `envs`, the buffer's
            streams or spec do not suit, or a preprocessor is not a function.

    Example:
        >>> import gymnasium
        >>> envs = gymnasium.make_vec("CartPole-v1", 4, "sync")
        >>> spec = replay_tf.gymnasium_spec(envs.single_observation_space, envs.single_action_space)
        >>> buffer = replay_tf.ReplayBuffer(spec, 1000, num_streams=4)
        >>> writer = replay_tf.VectorWriter(buffer, envs)
        >>> seen = writer.reset(envs.reset(seed=0)[0])
        >>> for _ in range(3):
        ...     actions = (seen[:, 2] > 0).astype(int)
        ...     observations, rewards, terminated, truncated, infos = envs.step(actions)
        ...     seen = writer.step(actions, rewards, observations, terminated, truncated, infos)
        >>> len(buffer)
        12
    """

    def __init__(
        self,
        buffer: LocalBuffer,
        envs: VectorEnvironment,
        stream: int | None = None,
        *,
        autoreset: str | None = None,
        preprocess_observation: Preprocessor | None = None,
        preprocess_reward: Preprocessor | None = None,
    ) -> None:
        self._core = buffer_of(buffer, "VectorWriter")
        if not vectors.is_vector(envs):
            raise InvalidArgumentError(f"VectorWriter takes a Gymnasium VectorEnv; got {envs!r}")
        self.autoreset = vectors.autoreset_mode(envs, autoreset)
        self._is_mode_certain = vectors.certain_mode(envs) is not None
        self._space = envs.single_observation_space
        count = envs.num_envs
        first = self._core.one_stream(stream)
        num_streams = self._core.options.num_streams
        if first + count > num_streams or (stream is None and count < num_streams):
            raise InvalidArgumentError(
                f"{count} environment(s) from stream {first} on need a buffer with "
                f"num_streams={first + count}; it has {num_streams}"
            )
        self._streams = range(first, first + count)
        self._claim = Claim(self._core)
        self._format = VectorFormat(
            self._core.layout,
            count,
            user="VectorWriter",
            observation=preprocess_observation,
            reward=preprocess_reward,
        )
        # A step is stored once its outcome is known, so the latest observations wait here. An
        # environment whose type is LAST has stored all of its episode, and waits for a reset.
        self._waiting = self._format.zeros("observation")
        self._types = np.full(count, LAST)
        self._has_begun = False
        self._stacks: Leaves = []
        if depth := self._format.history:
            self._stacks = [blank((*leaf.shape, depth), leaf.dtype) for leaf in self._waiting]
        self.has_acted = np.zeros(count, bool)
        # With `life_loss_info`, ale-py's vector reports a lost life as an end, and plays on.
        self._is_atari = hasattr(getattr(envs, "unwrapped", envs), "ale")
        self._game_starts = np.full(count, _UNKNOWN_START)

    def reset(self, observations: NestedArray, *, mask: ArrayLike | None = None) -> Steps:
        """Starts episodes, and ends those under way as truncated.

        Args:
            observations: The observations that `envs.reset` returned.
            mask: The `reset_mask` of a partial reset. Without it, all were reset; but where
                autoreset is disabled, only the ended ones if the others' observations are the same.

        Returns:
            The observations to act on.

        Raises:
            InvalidStepError: A value does not fit the spec, or the first reset is partial.
            ClosedError: A boundary step is due, but the buffer is closed.
        """
        observed = self._format.observations(observations, self._space)
        is_reset = self._guess_mask(observed) if mask is None else self._format.flags("mask", mask)
        if not (self._has_begun or is_reset.all()):
            raise InvalidStepError("the first reset must be of every environment")
        is_own = np.array([self._claim.holds(stream) for stream in self._streams])
        self._add_boundaries(self._waiting, is_reset & is_own & (self._types == MID))
        self._claim.take(itertools.compress(self._streams, is_reset))
        self._game_starts[is_reset] = _UNKNOWN_START
        self._types[is_reset] = FIRST
        self._has_begun = True
        for waiting, new in zip(self._waiting, observed):
            waiting[is_reset] = new[is_reset]
        for stack, new in zip(self._stacks, observed):
            stack[is_reset] = next_stack(blank(stack[is_reset].shape, stack.dtype), new[is_reset])
        to_act_on = self._stacks or self._waiting
        return self._format.nests["observation"].pack(leaf.copy() for leaf in to_act_on)

    def step(
        self,
        actions: NestedArray,
        rewards: NestedArray,
        observations: NestedArray,
        terminated: ArrayLike,
        truncated: ArrayLike,
        infos: Infos | None = None,
        *,
        policy_info: NestedArray | None = None,
    ) -> Steps:
        """Records what `envs.step(actions)` returned.

        Args:
            actions: What `envs.step` was given.
            rewards: The rewards that it returned.
            observations: The observations that it returned.
            terminated: For each environment, whether it reached a terminal state.
            truncated: For each environment, whether its episode ended for another reason.
            infos: The infos that it returned. They are required in the same-step mode, and from an
                `AtariVectorEnv`.
            policy_info: The steps' `policy_info`. It is required if the spec has one.

        Returns:
            The observations to act on.

        Raises:
            InvalidStepError: A value is missing or does not fit the spec, a reset is due, the infos
                contradict the mode, or another writer has taken a stream.
            ReplayTimeoutError: The rate limiter did not admit the steps in time. The call can be
                repeated.
            ClosedError: The buffer is closed.
        """
        self._check_may_step()
        format = self._format
        types = self._types
        game_starts = self._game_starts
        if self._is_atari:
            game_starts = vectors.atari_game_starts(vectors.merged_infos(infos))
            format.check_count("infos['frame_number']", game_starts)
            # Where no reset has followed an end, the final observation began the next episode.
            types = np.where((game_starts == self._game_starts) & (types == LAST), FIRST, types)
        has_acted = types != LAST  # The other environments have spent this step on their resets.
        acting = has_acted.nonzero()[0]
        terminated = format.flags("terminated", terminated)
        has_ended = (terminated | format.flags("truncated", truncated)) & has_acted
        has_any_ended = np.count_nonzero(has_ended) > 0
        observed = format.observations(observations, self._space)

        next_types = np.full(format.count, MID)
        next_type_leaves = format.constants["next_step_type"][MID]
        discounts = format.constants["discount"][1]
        if has_any_ended:
            next_types[has_ended] = LAST
            next_type_leaves = format.filled("next_step_type", next_types)
            discounts = format.filled("discount", ~terminated)
            was_reset = has_ended
            if self._is_atari:
                was_reset = has_ended & (game_starts != self._game_starts)
            finals = self._final_observations(observed, infos, was_reset)
            if self.autoreset == vectors.SAME_STEP:
                next_types[has_ended] = FIRST
        steps = format.leaves(
            step_type=format.filled("step_type", types),
            observation=self._waiting,
            action=format.checked("action", actions),
            reward=format.rewards(rewards, acting),
            policy_info=format.policy_info(policy_info),
            next_step_type=next_type_leaves,
            discount=discounts,
        )
        self._add(steps, acting)

        # The steps are stored, so the call can no longer be refused.
        if len(acting) < format.count:
            next_types[~has_acted] = FIRST
        for number, stack in enumerate(self._stacks):
            stack[types != self._types, ..., :-1] = blank((), stack.dtype)  # Atari has played on.
            stack[next_types == FIRST] = blank((), stack.dtype)
            self._stacks[number] = next_stack(stack, observed[number])
        self._types = next_types
        self._game_starts = game_starts
        self.has_acted = has_acted
        for waiting, new in zip(self._waiting, observed):
            waiting[...] = new
        if has_any_ended:
            self._add_boundaries(finals, has_ended)
        to_act_on = [stack.copy() for stack in self._stacks] if self._stacks else observed
        return format.nests["observation"].pack(to_act_on)

    def _guess_mask(self, observed: Leaves) -> np.ndarray:
        """Returns which environments a reset without a mask has reset."""
        is_playing = self._types != LAST
        if self.autoreset == vectors.DISABLED and not is_playing.all():
            before = (leaf[is_playing] for leaf in self._waiting)
            if are_same(before, (leaf[is_playing] for leaf in observed)):
                return ~is_playing
        return np.ones_like(is_playing)

    def _check_may_step(self) -> None:
        if not self._has_begun:
            raise InvalidStepError("no episode is under way: call reset(observations) first")
        if self.autoreset == vectors.DISABLED and LAST in self._types:
            raise InvalidStepError(
                f"environment {np.argmax(self._types == LAST)} has ended, and autoreset is "
                "disabled: reset it, and call reset(observations)"
            )
        self._claim.check(self._streams)

    def _final_observations(
        self, observed: Leaves, infos: Infos | None, was_reset: np.ndarray
    ) -> Leaves:
        """Returns the observations, with the final one wherever a reset has taken its place."""
        infos = vectors.merged_infos(infos, missing=None)
        key = next((key for key in vectors.FINAL_OBSERVATION_KEYS if key in infos), None)
        if self.autoreset != vectors.SAME_STEP and key and not self._is_mode_certain:
            raise InvalidStepError(
                f"the mode was said to be {self.autoreset!r}, but infos[{key!r}] shows a reset in "
                'the step that ends an episode: pass autoreset="same_step"'
            )
        if self.autoreset != vectors.SAME_STEP or not was_reset.any():
            return observed
        if key is None:
            raise InvalidStepError(
                "an episode has ended, and in the same-step mode its final observation is in "
                "infos['final_obs'] or infos['final_observation']: pass the infos of that step"
            )
        name = f"infos[{key!r}]"
        members = infos[key]
        if isinstance(members, Mapping | tuple):  # ManiSkill batches them leaf by leaf.
            members = self._format.unbatched(name, members, self._space)
        self._format.check_count(name, members)
        is_given = self._format.flags(f"infos['_{key}']", infos.get(f"_{key}", was_reset))
        ended = was_reset.nonzero()[0].tolist()
        for number in ended:
            if members[number] is None or not is_given[number]:
                raise InvalidStepError(f"{name} lacks environment {number}'s final observation")
        finals = self._format.batched("observation", members, ended)
        for leaf, new in zip(finals, observed):
            leaf[~was_reset] = new[~was_reset]
        return finals

    def _add_boundaries(self, finals: Leaves, has_ended: np.ndarray) -> None:
        """Stores boundary steps without waiting, since a timeout would leave a call half done."""
        self._add(self._format.leaves(observation=finals), has_ended.nonzero()[0], may_wait=False)

    def _add(self, steps: Leaves, environments: np.ndarray, may_wait: bool = True) -> None:
        """Stores the steps of some environments, whose numbers ascend."""
        if not len(environments):
            return
        count = self._format.count
        if len(environments) < count:
            # The last is repeated up to a power of two, so that a few stages serve every number.
            count = min(power_of_two(len(environments)), count)
            padded = environments.take(np.arange(count), mode="clip")
            steps = [leaf.take(padded, 0) for leaf in steps]
        self._core.add_to_streams(steps, count, self._streams.start + environments, None, may_wait)
