"""Plays a TF-Agents environment one step at a time."""

from typing import Any

import numpy as np
from tf_agents.trajectories import trajectory

from replay_tf.core.gymnasium_writer import one_stream_of
from replay_tf.core.players import Player


class TimeStepPlayer(Player):
    """For a TF-Agents `PyEnvironment` of one environment, and a `PyPolicy`."""

    def __init__(self, target: Any, stream: int | None, environment: Any, policy: Any) -> None:
        super().__init__()
        self._core, self._stream = one_stream_of(target, stream)
        self._environment, self._policy = environment, policy
        self._time_step: Any = None

    def _act(self) -> tuple[float, bool]:
        if self._time_step is None:
            self._time_step = self._environment.reset()
            self._state = self._policy.get_initial_state(self._environment.batch_size)
        if np.all(self._time_step.is_last()):
            self._advance()  # The boundary step, which takes no real action.
        self._advance()
        is_last = bool(np.all(self._time_step.is_last()))
        # TF-Agents' Atari wrappers tell a lost life from a lost game by this attribute.
        is_over = is_last and (
            np.any(self._time_step.discount) or getattr(self._environment, "game_over", True)
        )
        return float(np.sum(self._time_step.reward)), bool(is_over)

    def _advance(self) -> None:
        decision = self._policy.action(self._time_step, self._state)
        following = self._environment.step(decision.action)
        step = trajectory.from_transition(self._time_step, decision, following)
        self._core.add(self._core.layout.nest.flatten(step), self._stream)
        self._time_step, self._state = following, decision.state
