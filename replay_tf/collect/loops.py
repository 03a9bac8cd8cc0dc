"""Plays environments one step at a time, stores the steps and keeps the scores of whole games.

A game is not always an episode: some environments end an episode at each lost life.
"""

import abc
import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replay_tf.collect import vectors
from replay_tf.collect.gymnasium_writer import GymnasiumWriter
from replay_tf.collect.types import Environment, Infos, VectorEnvironment
from replay_tf.collect.vector_writer import VectorWriter


class EnvironmentLoop(abc.ABC):
    """A loop over a single environment. A subclass says how to take one action."""

    def __init__(self, environment: Environment, policy: Any) -> None:
        self._environment: Any = environment
        self._policy = policy
        self._score = 0.0
        self._to_act_on: Any = None  # With None, the next action begins with a reset.

    def play(self) -> tuple[int, list[float]]:
        """Acts once, and returns the number of actions and the scores of the games that ended."""
        try:
            is_game_over = self._act()
        except BaseException:
            # The environment may have taken a step that was not stored.
            self._score = 0.0
            self._to_act_on = None
            raise
        if not is_game_over:
            return 1, []
        score, self._score = self._score, 0.0
        return 1, [score]

    def step(self) -> float | None:
        """Acts once, and returns the game's score if that ended it."""
        _, scores = self.play()
        return scores[0] if scores else None

    @abc.abstractmethod
    def _act(self) -> bool:
        """Takes one action, adds its reward to the score, and returns whether the game is over."""


class GymnasiumLoop(EnvironmentLoop):
    """A loop over a Gymnasium environment, whose policy is a function of the observation."""

    def __init__(self, writer: GymnasiumWriter, environment: Environment, policy: Callable) -> None:
        super().__init__(environment, policy)
        self._writer = writer

    def _act(self) -> bool:
        if self._to_act_on is None:
            self._reset()
        action = self._policy(self._to_act_on)
        observation, reward, terminated, truncated, info = self._environment.step(action)
        self._to_act_on = self._writer.step(
            action, reward, observation, bool(terminated), bool(truncated)
        )
        self._score += float(np.sum(reward))
        if terminated or truncated:
            self._to_act_on = None
            return bool(truncated or self._is_game_over(info))
        self._lives = info.get("lives")
        return False

    def _reset(self) -> dict[str, Any]:
        observation, info = self._environment.reset()
        # With a copy, and bools in `step`, the writer never takes this for a slice of a vector.
        self._to_act_on = self._writer.reset(copy.deepcopy(observation))
        self._lives = None  # It is the count after this episode's latest step.
        return info

    def _is_game_over(self, info: dict[str, Any]) -> bool:
        """Returns whether a termination ended the game. Finding out may take a reset."""
        if "game_over" in info:
            return info["game_over"]
        if emulator := emulator_of(self._environment):
            return emulator.game_over() or starts_new_game(emulator, self._reset)
        lives = info.get("lives")
        if not lives or lives == self._lives:  # It has ended for another reason than a lost life.
            return True
        return self._reset().get("lives", lives) > lives


class VectorLoop:
    """A loop over a vector environment, whose policy is a function of a batch of observations."""

    def __init__(self, writer: VectorWriter, envs: VectorEnvironment, policy: Callable) -> None:
        self._writer = writer
        self._envs = envs
        self._policy = policy
        self._to_act_on: Any = None  # With None, the next actions begin with a reset.

    def _start_games(self) -> None:
        count = self._envs.num_envs
        observations, infos = self._reset()
        self._scores = np.zeros(count)
        self._lives = self._lives_in(infos)
        # Between a lost life and its reset, this is the number of lives left. Otherwise it is 0.
        self._lives_left = np.zeros(count)
        self._is_reset_due = np.zeros(count, bool)
        self._to_act_on = self._writer.reset(observations, mask=np.ones(count, bool))

    def play(self) -> tuple[int, list[float]]:
        """Acts once, and returns the number of actions and the scores of the games that ended."""
        if self._to_act_on is None:
            self._start_games()
        actions = self._policy(self._to_act_on)
        self._to_act_on = None  # If this step is not stored, the episodes cannot go on.
        observations, rewards, terminated, truncated, infos = self._step(actions)
        to_act_on = self._writer.step(actions, rewards, observations, terminated, truncated, infos)
        has_acted = self._writer.has_acted
        rewards = np.asarray(rewards).reshape(len(has_acted), -1).sum(1)
        self._scores += np.where(has_acted, rewards, 0)
        truncated = np.asarray(truncated, bool)
        has_ended = (np.asarray(terminated, bool) | truncated) & has_acted
        is_over = has_ended & ~self._may_go_on(has_ended & ~truncated, infos)

        self._lives = self._lives_in(infos)
        was_reset = has_ended
        if self._writer.autoreset == vectors.NEXT_STEP:
            was_reset, self._is_reset_due = self._is_reset_due, has_ended
        elif self._writer.autoreset == vectors.DISABLED and has_ended.any():
            observations, infos = self._reset(options={"reset_mask": has_ended.copy()})
            # A vector that is not Gymnasium's may ignore the mask. The writer sees what was reset.
            mask = has_ended if vectors.certain_mode(self._envs) else None
            to_act_on = self._writer.reset(observations, mask=mask)
            self._lives = np.where(has_ended, self._lives_in(infos), self._lives)
        # A reset that gives lives back has started a new game.
        is_over |= was_reset & (0 < self._lives_left) & (self._lives_left < self._lives)
        self._lives_left[was_reset] = 0

        scores = self._scores[is_over].tolist()
        self._scores[is_over] = 0
        self._to_act_on = to_act_on
        return int(has_acted.sum()), scores

    def _may_go_on(self, terminated: np.ndarray, infos: Infos) -> np.ndarray:
        """Returns which terminations may have ended only a life, and notes the lives left."""
        infos = vectors.merged_infos(infos)
        if self._writer.autoreset == vectors.SAME_STEP:
            infos = vectors.merged_infos(infos.get("final_info", infos))
        if "game_over" in infos:
            return terminated & ~np.asarray(infos["game_over"], bool)
        lives = self._lives_in(infos)
        has_lost_a_life = terminated & (0 < lives) & (lives < self._lives)
        self._lives_left[has_lost_a_life] += lives[has_lost_a_life]
        return has_lost_a_life

    def _lives_in(self, infos: Infos) -> np.ndarray:
        return np.zeros(self._envs.num_envs) + vectors.merged_infos(infos).get("lives", 0)

    def _reset(self, **arguments: object) -> tuple[Any, Infos]:
        """Resets the vector. Before 0.26, Gym returns the observations without infos."""
        result = self._envs.reset(**arguments)
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | list):
            return result
        return result, {}

    def _step(self, actions: object) -> tuple:
        """Steps the vector. Before 0.26, Gym has one flag for both kinds of end."""
        result = self._envs.step(actions)
        if len(result) != 4:
            return result
        observations, rewards, dones, infos = result
        truncated = np.logical_and(dones, vectors.merged_infos(infos).get("TimeLimit.truncated", 0))
        return observations, rewards, np.logical_and(dones, ~truncated), truncated, infos


def emulator_of(environment: object) -> Any:
    """Returns the Arcade Learning Environment beneath any wrappers, or None."""
    return getattr(getattr(environment, "unwrapped", None), "ale", None)


def starts_new_game(emulator: Any, reset: Callable[[], object]) -> bool:
    """Calls `reset`, and returns whether it started a new game or went on with the next life."""
    frames_in_all = emulator.getFrameNumber()
    frames_in_game = emulator.getEpisodeFrameNumber()
    reset()
    played = emulator.getEpisodeFrameNumber() - frames_in_game
    return played < 0 or played != emulator.getFrameNumber() - frames_in_all
