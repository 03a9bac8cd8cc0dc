"""Plays an environment one step at a time, stores the steps and keeps the score of whole games."""

from collections.abc import Callable
from typing import Any

from replay_tf.core.gymnasium_writer import GymnasiumWriter


class Player:
    def __init__(self) -> None:
        self._score = 0.0

    def step(self) -> float | None:
        """Takes one action. Returns the game's score if that ended it."""
        reward, is_game_over = self._act()
        self._score += reward
        if not is_game_over:
            return None
        score, self._score = self._score, 0.0
        return score

    def _act(self) -> tuple[float, bool]:
        raise NotImplementedError


class GymnasiumPlayer(Player):
    """For a Gymnasium environment, and a policy that is a function from observation to action."""

    def __init__(self, writer: GymnasiumWriter, environment: Any, policy: Callable) -> None:
        super().__init__()
        self._writer, self._environment, self._policy = writer, environment, policy
        self._observation: Any = None

    def _act(self) -> tuple[float, bool]:
        if self._observation is None:
            self._observation = self._writer.reset(self._environment.reset()[0])
        action = self._policy(self._observation)
        observation, reward, terminated, truncated, info = self._environment.step(action)
        acting = self._writer.step(action, reward, observation, terminated, truncated)
        self._observation = None if terminated or truncated else acting
        return float(reward), bool(truncated or terminated and self._is_game_over(info))

    def _is_game_over(self, info: dict[str, Any]) -> bool:
        """An episode may be only one life."""
        if "game_over" in info:
            return info["game_over"]
        emulator = getattr(getattr(self._environment, "unwrapped", None), "ale", None)
        return emulator.game_over() if emulator else not info.get("lives")
