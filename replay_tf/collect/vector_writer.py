"""Turns a Gymnasium vector environment's resets and steps into stored steps."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from replay_tf.collect.autoreset import (
    DISABLED,
    SAME_STEP,
    atari_game_starts,
    autoreset_mode,
    by_key,
    certain_mode,
    final_key,
)
from replay_tf.collect.claims import Claim
from replay_tf.collect.step_format import Preprocessor, StepFormat, are_same, check_preprocessors
from replay_tf.core.acting import next_stack
from replay_tf.core.buffer import buffer_of
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.memory import power_of_two
from replay_tf.core.spec.arrays import blank
from replay_tf.core.steps.rows import FIRST, LAST, MID

_UNKNOWN = -1  # In the place of the frame at which a game began.


class VectorWriter:
    """Writes each of a vector's environments to a stream, in any of the autoreset modes.

    `reset` and `step` return the observations to act on.

    Args:
        buffer: A buffer in this process.
        envs: The vector environment.
        stream: The first environment's stream, if the buffer has more streams than environments.
        autoreset: When `envs` resets an environment whose episode has ended: "next_step",
            "same_step" or "disabled". It is required if `envs` declares no mode.
        preprocess_observation: A function that is applied to one environment's observation at a
            time, before it is stored.
        preprocess_reward: The same for rewards.

    Attributes:
        autoreset: The mode, as it was given or declared.
        has_acted: For each environment, whether its latest step was an action, and not a reset.

    Raises:
        InvalidArgumentError: The mode is unknown or contradicts that of `envs`, or the buffer's
            streams or spec do not suit.
    """

    def __init__(
        self,
        buffer: Any,
        envs: Any,
        stream: int | None = None,
        *,
        autoreset: str | None = None,
        preprocess_observation: Preprocessor | None = None,
        preprocess_reward: Preprocessor | None = None,
    ) -> None:
        self._core = buffer_of(buffer, "VectorWriter")
        if not is_vector(envs):
            raise InvalidArgumentError(f"VectorWriter takes a Gymnasium VectorEnv; got {envs!r}")
        self.autoreset = autoreset_mode(envs, autoreset)
        self._is_mode_certain = certain_mode(envs) is not None
        self._space, count = envs.single_observation_space, envs.num_envs
        self._first, streams = self._core.one_stream(stream), self._core.options.num_streams
        if self._first + count > streams or stream is None and count < streams:
            raise InvalidArgumentError(
                f"{count} environment(s) from stream {self._first} on need a buffer with "
                f"num_streams={self._first + count}; it has {streams}"
            )
        self._format = StepFormat(self._core.layout, count, "VectorWriter")
        check_preprocessors(preprocess_observation, preprocess_reward)
        self._preprocess_observation = preprocess_observation
        self._preprocess_reward = preprocess_reward
        # A step is stored once its outcome is known, so the latest observations wait here. An
        # environment whose type is LAST has stored all of its episode, and waits for a reset.
        self._waiting = self._format.zeros("observation")
        self._types = np.full(count, LAST)
        self._has_begun, self._uneventful = False, self._outcome(MID, 1)
        depth = self._format.history
        self._stacks = [blank((*one.shape, depth or 0), one.dtype) for one in self._waiting]
        self._claim, self._streams = Claim(self._core), range(self._first, self._first + count)
        self.has_acted = np.zeros(count, bool)
        # With `life_loss_info`, ale-py's vector reports a lost life as an end, and plays on.
        self._is_atari = hasattr(getattr(envs, "unwrapped", envs), "ale")
        self._game_starts = np.full(count, _UNKNOWN)

    def reset(self, observations: Any, *, mask: Any = None) -> Any:
        """Starts episodes, and ends those under way as truncated.

        Args:
            observations: What `envs.reset` returned.
            mask: The `reset_mask` of a partial reset. Without it, all were reset; but where
                autoreset is disabled, only the ended ones if the others' observations are the same.

        Returns:
            The observations to act on.

        Raises:
            InvalidStepError: A value does not fit the spec, or the first reset is partial.
        """
        observed, is_live = self._observed(observations), self._types != LAST
        if mask is not None:
            mask = self._flags("mask", mask)
            if not (self._has_begun or mask.all()):
                raise InvalidStepError("the first reset must be of every environment")
        elif (
            self.autoreset == DISABLED
            and not is_live.all()
            and are_same(
                (old[is_live] for old in self._waiting), (new[is_live] for new in observed)
            )
        ):
            mask = ~is_live
        else:
            mask = np.ones_like(is_live)
        is_own = np.array([self._claim.holds(stream) for stream in self._streams])
        self._add_boundaries(self._waiting, mask & is_own & (self._types == MID))
        self._claim.take(itertools.compress(self._streams, mask))
        self._game_starts[mask] = _UNKNOWN
        self._types[mask], self._has_begun = FIRST, True
        for waiting, stack, new in zip(self._waiting, self._stacks, observed):
            waiting[mask] = new[mask]
            if self._format.history:
                stack[mask] = next_stack(blank(stack[mask].shape, stack.dtype), new[mask])
        acting = self._stacks if self._format.history else self._waiting
        return self._format.observed.pack(leaf.copy() for leaf in acting)

    def step(
        self,
        actions: Any,
        rewards: Any,
        observations: Any,
        terminated: Any,
        truncated: Any,
        infos: Any = None,
        *,
        policy_info: Any = None,
    ) -> Any:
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
            InvalidStepError: A value is missing or does not fit the spec, a reset is due, or
                another writer has taken a stream. A refused call changes nothing.
        """
        self._check_may_step()
        form, types, game_starts = self._format, self._types, self._game_starts
        plays_on = None
        if self._is_atari:
            game_starts = atari_game_starts(by_key(infos))
            self._check_count("infos['frame_number']", game_starts)
            plays_on = game_starts == self._game_starts
            # No reset has followed the end, so the final observation began the next episode.
            types = np.where(plays_on & (types == LAST), FIRST, types)
        is_live = types != LAST
        live = is_live.nonzero()[0]
        terminated = self._flags("terminated", terminated)
        has_ended = (terminated | self._flags("truncated", truncated)) & is_live
        finals = observed = self._observed(observations)
        following, outcome = np.full(len(is_live), MID), self._uneventful
        if any_ended := np.count_nonzero(has_ended):
            following[has_ended] = LAST
            outcome = self._outcome(following, ~terminated)
            was_reset = has_ended if plays_on is None else has_ended & ~plays_on
            finals = self._finals(observed, infos, was_reset)
            if self.autoreset == SAME_STEP:
                following[has_ended] = FIRST
        leaves = form.leaves(
            step_type=form.spread("step_type", types),
            observation=self._waiting,
            action=form.checked("action", actions),
            reward=self._rewards(rewards, live),
            **outcome,
            **form.policy_info(policy_info),
        )
        if len(live):
            self._add(leaves, live)
        if len(live) < len(is_live):
            following[~is_live] = FIRST
        if form.history:
            for stack in self._stacks:
                stack[types != self._types, ..., :-1] = blank((), stack.dtype)
                stack[following == FIRST] = blank((), stack.dtype)
            self._stacks = list(map(next_stack, self._stacks, observed))
        self._types, self._game_starts, self.has_acted = following, game_starts, is_live
        for waiting, new in zip(self._waiting, observed):
            waiting[...] = new
        if any_ended:
            self._add_boundaries(finals, has_ended)
        acting = [stack.copy() for stack in self._stacks] if form.history else observed
        return form.observed.pack(acting)

    def _check_may_step(self) -> None:
        if not self._has_begun:
            raise InvalidStepError("no episode is under way: call reset(observations) first")
        if self.autoreset == DISABLED and (has_ended := self._types == LAST).any():
            raise InvalidStepError(
                f"environment {has_ended.argmax()} has ended, and autoreset is disabled: reset it, "
                "and call reset(observations)"
            )
        self._claim.check(self._streams)

    def _outcome(self, following: Any, goes_on: Any) -> dict[str, list[np.ndarray]]:
        fields = {"next_step_type": following, "discount": goes_on}
        return {field: self._format.spread(field, value) for field, value in fields.items()}

    def _add_boundaries(self, observed: list[np.ndarray], has_ended: np.ndarray) -> None:
        """They never wait: a timeout would leave a call half done."""
        if len(ended := has_ended.nonzero()[0]):
            form = self._format
            kinds, discounts = form.spread("step_type", LAST), form.spread("discount", 1)
            leaves = form.leaves(step_type=kinds, observation=observed, discount=discounts)
            self._add(leaves, ended, may_wait=False)

    def _add(self, leaves: list[np.ndarray], chosen: np.ndarray, may_wait: bool = True) -> None:
        """Stores the steps of the chosen environments, whose numbers ascend."""
        count = len(leaves[0])
        if len(chosen) < count:
            # The last is repeated up to a power of two, so that a few stages serve every number.
            count = min(power_of_two(len(chosen)), count)
            padded = chosen.take(np.arange(count), mode="clip")
            leaves = [leaf.take(padded, 0) for leaf in leaves]
        self._core.add_to_streams(leaves, count, self._first + chosen, None, may_wait)

    def _flags(self, name: str, value: Any) -> np.ndarray:
        flags = np.asarray(value)
        kind = flags.dtype.kind
        are_flags = kind == "b" or kind in "iuf" and ((flags == 0) | (flags == 1)).all()
        if flags.shape != self._types.shape or not are_flags:
            raise InvalidStepError(
                f"{name} must be a bool for each of {len(self._types)} environment(s); "
                f"got {value!r:.80}"
            )
        return flags.astype(bool, copy=False)

    def _observed(self, observations: Any) -> list[np.ndarray]:
        if self._preprocess_observation is None:
            return self._format.checked("observation", observations)
        each = dict(enumerate(self._unbatched("observations", observations)))
        return self._gathered("observation", each, self._preprocess_observation)

    def _unbatched(self, name: str, batch: object) -> list:
        try:
            each = _split(self._space, batch)
        except (TypeError, LookupError, ValueError) as error:
            raise InvalidStepError(f"{name} must be a batch of {self._space}: {error!r}") from None
        self._check_count(name, each)
        return each

    def _finals(
        self, observed: list[np.ndarray], infos: object, was_reset: np.ndarray
    ) -> list[np.ndarray]:
        """Returns the observations, with the final one wherever a reset has taken its place."""
        found = by_key(infos, missing=None)
        key = final_key(found)
        if self.autoreset != SAME_STEP and key and not self._is_mode_certain:
            raise InvalidStepError(
                f"the mode was said to be {self.autoreset!r}, but infos[{key!r}] shows a reset in "
                'the step that ends an episode: pass autoreset="same_step"'
            )
        if self.autoreset != SAME_STEP or not was_reset.any():
            return observed
        if key is None:
            raise InvalidStepError(
                "an episode has ended, and in the same-step mode its final observation is in "
                "infos['final_obs'] or infos['final_observation']: pass the infos of that step"
            )
        name, each = f"infos[{key!r}]", found[key]
        if isinstance(each, Mapping | tuple):  # They are batched leaf by leaf, as ManiSkill's are.
            each = self._unbatched(name, each)
        self._check_count(name, each)
        is_given = self._flags(f"infos['_{key}']", found.get(f"_{key}", was_reset))
        ended = {number: each[number] for number in was_reset.nonzero()[0].tolist()}
        for number, final in ended.items():
            if final is None or not is_given[number]:
                raise InvalidStepError(f"{name} lacks environment {number}'s final observation")
        finals = self._gathered("observation", ended, self._preprocess_observation)
        for leaf, new in zip(finals, observed):
            leaf[~was_reset] = new[~was_reset]
        return finals

    def _rewards(self, rewards: Any, live: np.ndarray) -> list[np.ndarray]:
        if self._preprocess_reward is None:
            return self._format.checked("reward", rewards)
        self._check_count("rewards", rewards)
        earned = {number: rewards[number] for number in live}
        return self._gathered("reward", earned, self._preprocess_reward)

    def _check_count(self, name: str, values: Any) -> None:
        if (count := operator.length_hint(values, 0)) != len(self._types):
            raise InvalidStepError(
                f"{name} must be for {len(self._types)} environment(s); got {count}"
            )

    def _gathered(
        self, field: str, values: dict[int, Any], preprocess: Preprocessor | None
    ) -> list[np.ndarray]:
        """From the values of some environments, with zeros for the others."""
        arrays = self._format.zeros(field)
        for number, value in values.items():
            own = self._format.checked(field, preprocess(value) if preprocess else value, 1)
            for array, leaf in zip(arrays, own):
                array[number] = leaf[0]
        return arrays


def _split(space: object, batch: Any) -> list:
    """Returns each environment's member of `space`, which may be Gym's as well as Gymnasium's."""
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        columns = [_split(part, batch[key]) for key, part in parts.items()]
        return [dict(zip(parts, row)) for row in zip(*columns, strict=True)]
    if isinstance(parts, tuple) and type(space).__name__ != "OneOf":
        columns = [_split(part, own) for part, own in zip(parts, batch, strict=True)]
        return list(zip(*columns, strict=True))
    return list(batch)


def is_vector(environment: Any) -> bool:
    return hasattr(environment, "num_envs") and hasattr(environment, "single_observation_space")
