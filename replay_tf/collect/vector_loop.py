"""Plays a vector environment, stores the steps and keeps the score of whole games."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replay_tf.collect.autoreset import DISABLED, NEXT_STEP, SAME_STEP, by_key, certain_mode
from replay_tf.collect.loops import Loop
from replay_tf.collect.vector_writer import VectorWriter


class VectorLoop(Loop):
    """For a policy that is a function from a batch of observations to a batch of actions."""

    def __init__(self, writer: VectorWriter, envs: Any, policy: Callable) -> None:
        self._writer, self._envs, self._policy = writer, envs, policy
        self._mode = writer.autoreset
        self._observations: Any = None
        self._scores, self._lives = np.zeros((2, envs.num_envs))
        self._is_resetting = np.zeros(envs.num_envs, bool)
        # Where an episode ended with a lost life: how many are left. Its reset shows whether the
        # game goes on. Elsewhere 0.
        self._lives_left = np.zeros(envs.num_envs)

    def play(self) -> tuple[int, list[float]]:
        if self._observations is None:
            self._reset()
        actions = self._policy(self._observations)
        self._observations = None  # If this step is not stored, the episodes cannot go on.
        observations, rewards, terminated, truncated, infos = _five_values(self._envs.step(actions))
        outcome = rewards, observations, terminated, truncated, infos
        acting = self._writer.step(actions, *outcome)
        is_live = self._writer.has_acted
        self._scores += np.asarray(rewards).reshape(len(is_live), -1).sum(1) * is_live
        truncated = np.asarray(truncated, bool)
        has_ended = (np.asarray(terminated, bool) | truncated) & is_live
        final = by_key(infos)
        final = by_key(final.get("final_info", final)) if self._mode == SAME_STEP else final
        is_over = has_ended & (truncated | ~self._may_go_on(final))
        if "game_over" not in final:
            self._lives_left += self._lives_in(final) * (has_ended & ~is_over)
        self._lives, is_reset = self._lives_in(infos), has_ended
        if self._mode == NEXT_STEP:
            is_reset, self._is_resetting = self._is_resetting, has_ended
        elif self._mode == DISABLED and has_ended.any():
            acting, infos = self._reset_ended(has_ended)
            self._lives = np.where(has_ended, self._lives_in(infos), self._lives)
        is_over |= is_reset & (0 < self._lives_left) & (self._lives_left < self._lives)
        self._lives_left[is_reset] = 0
        scores = self._scores[is_over].tolist()
        self._scores[is_over] = 0
        self._observations = acting
        return int(is_live.sum()), scores

    def _reset(self) -> None:
        observations, infos = _with_infos(self._envs.reset())
        self._observations = self._writer.reset(observations, mask=np.ones_like(self._is_resetting))
        self._lives = self._lives_in(infos)
        for state in (self._scores, self._lives_left, self._is_resetting):
            state.fill(0)

    def _reset_ended(self, has_ended: np.ndarray) -> tuple[object, object]:
        """Returns the observations to act on, and the infos."""
        observations, infos = _with_infos(
            self._envs.reset(options={"reset_mask": has_ended.copy()})
        )
        # A vector that is not Gymnasium's may ignore the mask. The writer then sees what was reset.
        mask = has_ended if certain_mode(self._envs) else None
        return self._writer.reset(observations, mask=mask), infos

    def _may_go_on(self, infos: Any) -> np.ndarray:
        if "game_over" in infos:
            return ~np.asarray(infos["game_over"], bool)
        lives = self._lives_in(infos)
        return (0 < lives) & (lives < self._lives)

    def _lives_in(self, infos: Any) -> np.ndarray:
        return np.zeros(len(self._scores)) + by_key(infos).get("lives", 0)


def _with_infos(result: object) -> tuple:
    """Before 0.26, Gym's `reset` returns the observations alone."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | list):
        return result
    return result, {}


def _five_values(result: tuple) -> tuple:
    """Before 0.26, Gym's `step` has one flag for both kinds of end, and its infos say which."""
    if len(result) != 4:
        return result
    observations, rewards, dones, infos = result
    truncated = np.logical_and(dones, by_key(infos).get("TimeLimit.truncated", False))
    return observations, rewards, np.logical_and(dones, ~truncated), truncated, infos
