"""Plays an environment one step at a time, stores the steps and keeps the score of whole games."""

import copy
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from replay_tf.collect.gymnasium_writer import GymnasiumWriter


class Loop(Protocol):
    def play(self) -> tuple[int, list[float]]:
        """Acts once. Returns how many steps that took, and the scores of the games it ended."""


class EnvironmentLoop(Loop):
    """For one environment."""

    def __init__(self) -> None:
        self._score = 0.0

    def play(self) -> tuple[int, list[float]]:
        score = self.step()
        return 1, [] if score is None else [score]

    def step(self) -> float | None:
        """Takes one action. Returns the game's score if that ended it."""
        try:
            reward, is_game_over = self._act()
        except BaseException:
            # The environment may have taken a step that was not stored.
            self._score = 0.0
            self._abandon_episode()
            raise
        self._score += reward
        if not is_game_over:
            return None
        score, self._score = self._score, 0.0
        return score

    def _act(self) -> tuple[float, bool]:
        raise NotImplementedError

    def _abandon_episode(self) -> None:
        """Has the next action begin with a reset."""
        raise NotImplementedError


class GymnasiumLoop(EnvironmentLoop):
    """For a Gymnasium environment, and a policy that is a function from observation to action."""

    def __init__(self, writer: GymnasiumWriter, environment: Any, policy: Callable) -> None:
        super().__init__()
        self._writer, self._environment, self._policy = writer, environment, policy
        self._observation: Any = None
        self._lives: int | None = None  # As of the step before, in this episode.

    def _act(self) -> tuple[float, bool]:
        if self._observation is None:
            self._reset()
        action = self._policy(self._observation)
        observation, reward, terminated, truncated, info = self._environment.step(action)
        acting = self._writer.step(action, reward, observation, bool(terminated), bool(truncated))
        self._observation = None if terminated or truncated else acting
        is_game_over = bool(truncated or terminated and self._is_game_over(info))
        self._lives = None if terminated or truncated else info.get("lives")
        return float(np.sum(reward)), is_game_over

    def _abandon_episode(self) -> None:
        self._observation = self._lives = None

    def _reset(self) -> dict[str, Any]:
        observation, info = self._environment.reset()
        # With a copy, and bools in `step`, the writer never takes this for a slice of a vector.
        self._observation = self._writer.reset(copy.deepcopy(observation))
        return info

    def _is_game_over(self, info: dict[str, Any]) -> bool:
        """An episode may be only one life. Then only a reset shows whether the game goes on."""
        if "game_over" in info:
            return info["game_over"]
        emulator = emulator_of(self._environment)
        if emulator:
            return emulator.game_over() or restarts(emulator, self._reset)
        lives = info.get("lives")
        if not lives or lives == self._lives:  # It has ended for another reason than a lost life.
            return True
        return self._reset().get("lives", lives) > lives


def emulator_of(environment: Any) -> Any:
    """The Arcade Learning Environment beneath any wrappers, or None."""
    return getattr(getattr(environment, "unwrapped", None), "ale", None)


def restarts(emulator: Any, reset: Callable[[], Any]) -> bool:
    """Calls `reset`. Some wrappers then play on with the next life, and others start a new game."""
    total, in_game = emulator.getFrameNumber(), emulator.getEpisodeFrameNumber()
    reset()
    played = emulator.getEpisodeFrameNumber() - in_game
    return played < 0 or played != emulator.getFrameNumber() - total
