"""Plays a TF-Agents environment one step at a time."""

from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.environments.batched_py_environment import BatchedPyEnvironment
from tf_agents.trajectories import trajectory

from replay_tf.collect.claims import Claim
from replay_tf.collect.loops import EnvironmentLoop, emulator_of, restarts
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.interfaces import sink_of


class TimeStepLoop(EnvironmentLoop):
    """For a TF-Agents `PyEnvironment` of one environment, and a `PyPolicy`."""

    def __init__(self, target: Any, stream: int | None, environment: Any, policy: Any) -> None:
        super().__init__()
        if (environment.batch_size or 1) != 1:
            raise InvalidArgumentError(
                f"one stream takes one environment; got a batch of {environment.batch_size}"
            )
        self._core = sink_of(target)
        self._stream = self._core.one_stream(stream)
        self._claim = Claim(self._core)
        self._environment, self._policy = environment, policy
        is_batch = isinstance(environment, BatchedPyEnvironment)  # It forwards no attributes.
        self._game = environment.envs[0] if is_batch else environment
        self._emulator = emulator_of(self._game)
        self._time_step: Any = None

    def _act(self) -> tuple[float, bool]:
        if self._time_step is None:
            self._claim.take([self._stream])
            self._time_step = self._environment.reset()
            self._state = self._initial_state()
        self._reward = 0.0
        if self._is_last():
            self._advance()  # The boundary step.
        self._advance()
        is_game_over = self._is_last() and self._is_game_over()
        return self._reward, is_game_over

    def _abandon_episode(self) -> None:
        self._time_step = None

    def _initial_state(self) -> Any:
        state = self._policy.get_initial_state(self._environment.batch_size)
        # A TensorFlow policy always needs a batch, and takes no batch size for one of 0.
        is_empty = any(
            tf.is_tensor(leaf) and leaf.shape[:1] == [0] for leaf in tf.nest.flatten(state)
        )
        return self._policy.get_initial_state(1) if is_empty else state

    def _is_last(self) -> bool:
        return bool(np.all(self._time_step.is_last()))

    def _is_game_over(self) -> bool:
        """An episode may be only one life. With an emulator, the boundary step shows if it was."""
        if self._is_surely_over():
            return True
        if self._emulator:
            return restarts(self._emulator, self._advance) or self._is_surely_over()
        # A wrapper that splits a game has a `game_over` of its own. Gym's Box2D environments have
        # one too, but it means a crash, and they end in other ways as well.
        bare = getattr(self._game, "unwrapped", None)
        return hasattr(bare, "game_over") or not hasattr(self._game, "game_over")

    def _is_surely_over(self) -> bool:
        return self._is_last() and bool(
            np.any(self._time_step.discount)
            or getattr(self._game, "game_over", False)
            or (self._emulator and self._emulator.game_over())
        )

    def _advance(self) -> None:
        decision = self._policy.action(self._time_step, self._state)
        following = self._environment.step(decision.action)
        step = trajectory.from_transition(self._time_step, decision, following)
        self._claim.check([self._stream])
        self._core.add(self._core.layout.nest.flatten(step), self._stream)
        self._time_step, self._state = following, decision.state
        self._reward += float(np.sum(following.reward))
        # As in `PyDriver`, which leaves a batched environment's policy to reset itself.
        if not self._environment.batched and following.is_first():
            self._state = self._initial_state()
