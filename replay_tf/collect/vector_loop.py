"""Plays a vector environment, stores the steps and keeps the score of whole games."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replay_tf.collect.loops import Loop
from replay_tf.collect.vector_writer import (
    DISABLED,
    NEXT_STEP,
    SAME_STEP,
    VectorWriter,
    autoreset_mode,
    by_key,
)


class VectorLoop(Loop):
    """For a policy that is a function from a batch of observations to a batch of actions."""

    def __init__(self, writer: VectorWriter, envs: Any, policy: Callable) -> None:
        self._writer, self._envs, self._policy = writer, envs, policy
        self._mode = autoreset_mode(envs)
        self._observations: Any = None
        self._scores, self._lives = np.zeros((2, envs.num_envs))
        self._is_resetting = np.zeros(envs.num_envs, bool)
        # Where an episode ended with a lost life: how many are left. Its reset shows whether the
        # game goes on. Elsewhere 0.
        self._lives_left = np.zeros(envs.num_envs)

    def play(self) -> tuple[int, list[float]]:
        if self._observations is None:
            observations, infos = self._envs.reset()
            self._observations = self._writer.reset(observations)
            self._lives = self._lives_in(infos)
        actions, is_live = self._policy(self._observations), ~self._is_resetting
        observations, rewards, terminated, truncated, infos = self._envs.step(actions)
        outcome = rewards, observations, terminated, truncated, infos
        self._observations = self._writer.step(actions, *outcome)
        self._scores += np.reshape(rewards, (len(is_live), -1)).sum(1) * is_live
        has_ended = np.logical_or(terminated, truncated) & is_live
        final = by_key(infos)
        final = by_key(final.get("final_info", final)) if self._mode == SAME_STEP else final
        is_over = has_ended & (np.asarray(truncated, bool) | ~self._may_go_on(final))
        if "game_over" not in final:
            self._lives_left += self._lives_in(final) * (has_ended & ~is_over)
        self._lives, is_reset = self._lives_in(infos), has_ended
        if self._mode == NEXT_STEP:
            is_reset, self._is_resetting = self._is_resetting, has_ended
        elif self._mode == DISABLED and has_ended.any():
            observations, infos = self._envs.reset(options={"reset_mask": has_ended.copy()})
            self._observations = self._writer.reset(observations, mask=has_ended)
            self._lives = np.where(has_ended, self._lives_in(infos), self._lives)
        is_over |= is_reset & (0 < self._lives_left) & (self._lives_left < self._lives)
        self._lives_left[is_reset] = 0
        scores = self._scores[is_over].tolist()
        self._scores[is_over] = 0
        return int(is_live.sum()), scores

    def _may_go_on(self, infos: Any) -> np.ndarray:
        if "game_over" in infos:
            return ~np.asarray(infos["game_over"], bool)
        lives = self._lives_in(infos)
        return (0 < lives) & (lives < self._lives)

    def _lives_in(self, infos: Any) -> np.ndarray:
        return np.zeros(len(self._scores)) + by_key(infos).get("lives", 0)
