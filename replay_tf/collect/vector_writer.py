"""Turns a Gymnasium vector environment's resets and steps into stored steps."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector.utils import iterate

from replay_tf.collect.step_format import Preprocessor, StepFormat, check_preprocessors
from replay_tf.core.acting import next_stack
from replay_tf.core.buffer import buffer_of
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.kernels.rows import FIRST, LAST, MID
from replay_tf.core.spec.arrays import blank

# The values of Gymnasium's `AutoresetMode`. Version 1.0 lacks it, and has only the first.
NEXT_STEP, SAME_STEP, DISABLED = _MODES = "NextStep", "SameStep", "Disabled"


class VectorWriter:
    """Writes each of a vector's environments to a stream, in any of the autoreset modes.

    With `stream`, they take the streams from that one on. The preprocessors get one environment's
    observation or reward at a time. `reset` and `step` return the observations to act on.
    """

    def __init__(
        self,
        buffer: Any,
        envs: Any,
        stream: int | None = None,
        *,
        preprocess_observation: Preprocessor | None = None,
        preprocess_reward: Preprocessor | None = None,
    ) -> None:
        self._core = buffer_of(buffer, "VectorWriter")
        if not is_vector(envs):
            raise InvalidArgumentError(f"VectorWriter takes a Gymnasium VectorEnv; got {envs!r}")
        self._mode, self._space, count = autoreset_mode(envs), envs.observation_space, envs.num_envs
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

    def reset(self, observations: Any, *, mask: Any = None) -> Any:
        """Starts episodes, and ends those under way as truncated.

        `mask` is the `reset_mask` of a partial reset. Without it, all were reset; but where
        autoreset is disabled, only the ended ones if the others' observations are unchanged.
        """
        observed, is_live = self._observed(observations), self._types != LAST
        if mask is not None:
            mask = self._flags("mask", mask)
            if not (self._has_begun or mask.all()):
                raise InvalidStepError("the first reset must be of every environment")
        elif (
            self._mode == DISABLED
            and not is_live.all()
            and all(_same(old[is_live], new[is_live]) for old, new in zip(self._waiting, observed))
        ):
            mask = ~is_live
        else:
            mask = np.ones_like(is_live)
        self._add_boundaries(self._waiting, mask & (self._types == MID))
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
        """Records what `envs.step(actions)` returned. A refused call changes nothing."""
        form, is_live = self._format, self._types != LAST
        live = is_live.nonzero()[0]
        if not self._has_begun:
            raise InvalidStepError("no episode is under way: call reset(observations) first")
        if self._mode == DISABLED and len(live) < len(is_live):
            raise InvalidStepError(
                f"environment {is_live.argmin()} has ended, and autoreset is disabled: reset it, "
                "and call reset(observations)"
            )
        terminated = self._flags("terminated", terminated)
        has_ended = (terminated | self._flags("truncated", truncated)) & is_live
        finals = observed = self._observed(observations)
        following, outcome = np.full(len(is_live), MID), self._uneventful
        if any_ended := np.count_nonzero(has_ended):
            following[has_ended] = LAST
            outcome = self._outcome(following, ~terminated)
            if self._mode == SAME_STEP:
                finals = self._finals(infos, has_ended)
                following[has_ended] = FIRST
        leaves = form.leaves(
            step_type=form.spread("step_type", self._types),
            observation=self._waiting,
            action=form.checked("action", actions),
            reward=self._rewards(rewards, live),
            **outcome,
            **form.policy_info(policy_info),
        )
        if len(live):
            self._core.add_chosen(leaves, self._first, live)
        if len(live) < len(is_live):
            following[~is_live] = FIRST
        self._types = following
        for waiting, new in zip(self._waiting, observed):
            waiting[...] = new
        if form.history:
            for stack in self._stacks:
                stack[following == FIRST] = blank((), stack.dtype)
            self._stacks = list(map(next_stack, self._stacks, observed))
            observed = [stack.copy() for stack in self._stacks]
        if any_ended:
            self._add_boundaries(finals, has_ended)
        return form.observed.pack(observed)

    def _outcome(self, following: Any, goes_on: Any) -> dict[str, list[np.ndarray]]:
        fields = {"next_step_type": following, "discount": goes_on}
        return {field: self._format.spread(field, value) for field, value in fields.items()}

    def _add_boundaries(self, observed: list[np.ndarray], has_ended: np.ndarray) -> None:
        """They never wait: a timeout would leave a call half done."""
        if len(ended := has_ended.nonzero()[0]):
            form = self._format
            kinds, discounts = form.spread("step_type", LAST), form.spread("discount", 1)
            leaves = form.leaves(step_type=kinds, observation=observed, discount=discounts)
            self._core.add_chosen(leaves, self._first, ended, waits=False)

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
        try:
            each = list(iterate(self._space, observations))
        except (TypeError, LookupError, ValueError) as error:
            raise InvalidStepError(f"observations must be of {self._space}: {error!r}") from None
        self._check_count("observations", each)
        return self._gathered("observation", dict(enumerate(each)), self._preprocess_observation)

    def _finals(self, infos: Any, has_ended: np.ndarray) -> list[np.ndarray]:
        if "final_obs" not in (infos := by_key(infos)):
            raise InvalidStepError(
                "an episode has ended, and in the same-step mode its final observation is in "
                "infos['final_obs']: pass the infos of that step"
            )
        self._check_count("infos['final_obs']", finals := infos["final_obs"])
        ended = {number: finals[number] for number in has_ended.nonzero()[0]}
        return self._gathered("observation", ended, self._preprocess_observation)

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


def _same(old: np.ndarray, new: np.ndarray) -> bool:
    """By their bits, so that a NaN is its own equal."""
    return np.array_equal(old, new) if old.dtype.hasobject else old.tobytes() == new.tobytes()


def by_key(infos: Any) -> Mapping:
    """A vector's infos as it gives them, also from the list that `DictInfoToList` makes of them."""
    if not isinstance(infos, list | tuple):
        return infos if isinstance(infos, Mapping) else {}
    each = [info if isinstance(info, Mapping) else {} for info in infos]
    return {key: [info.get(key, 0) for info in each] for key in set().union(*each)}


def is_vector(environment: Any) -> bool:
    return hasattr(environment, "num_envs") and hasattr(environment, "single_observation_space")


def autoreset_mode(envs: Any) -> str:
    # The attribute comes first: vectors of one kind of environment share their metadata, and
    # each overwrites the mode there.
    declared = getattr(envs, "metadata", {}).get("autoreset_mode", NEXT_STEP)
    mode = getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", declared)
    if (name := getattr(mode, "value", mode)) not in _MODES:
        raise InvalidArgumentError(f"the autoreset mode must be one of {_MODES}; got {mode!r}")
    return name
