"""Plays a TF-Agents environment one step at a time."""

import numpy as np
import tensorflow as tf
from tf_agents.environments.batched_py_environment import BatchedPyEnvironment
from tf_agents.trajectories import trajectory

from replay_tf.collect.claims import Claim
from replay_tf.collect.loops import EnvironmentLoop, emulator_of, starts_new_game
from replay_tf.collect.types import Environment, PyPolicy
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError


class TimeStepLoop(EnvironmentLoop):
    """A loop over a TF-Agents `PyEnvironment`, unbatched or a batch of one, with a `PyPolicy`."""

    def __init__(
        self, buffer: Buffer, stream: int | None, environment: Environment, policy: PyPolicy
    ) -> None:
        super().__init__(environment, policy)
        if (self._environment.batch_size or 1) != 1:
            raise InvalidArgumentError(
                f"one stream takes one environment; got a batch of {self._environment.batch_size}"
            )
        self._buffer = buffer
        self._stream = buffer.one_stream(stream)
        self._claim = Claim(buffer)
        is_batch = isinstance(environment, BatchedPyEnvironment)  # It forwards no attributes.
        self._game = self._environment.envs[0] if is_batch else environment
        self._emulator = emulator_of(self._game)

    def _act(self) -> bool:
        if self._to_act_on is None:
            self._claim.take([self._stream])
            self._to_act_on = self._environment.reset()
            self._reset_policy()
        if self._is_last():
            self._advance()  # This stores the boundary step, which is no action.
        self._advance()
        return self._is_last() and self._is_game_over()

    def _advance(self) -> None:
        decision = self._policy.action(self._to_act_on, self._policy_state)
        time_step = self._environment.step(decision.action)
        step = trajectory.from_transition(self._to_act_on, decision, time_step)
        self._claim.check([self._stream])
        self._buffer.add(self._buffer.layout.nest.flatten(step), self._stream)
        self._to_act_on = time_step
        self._policy_state: object = decision.state
        self._score += float(np.sum(time_step.reward))
        # `PyDriver` too leaves a batched environment's policy to reset itself.
        if not self._environment.batched and time_step.is_first():
            self._reset_policy()

    def _reset_policy(self) -> None:
        state = self._policy.get_initial_state(self._environment.batch_size)
        # A TensorFlow policy always needs a batch, and takes no batch size for one of 0.
        if any(tf.is_tensor(leaf) and leaf.shape[:1] == [0] for leaf in tf.nest.flatten(state)):
            state = self._policy.get_initial_state(1)
        self._policy_state = state

    def _is_last(self) -> bool:
        return bool(np.all(self._to_act_on.is_last()))

    def _is_game_over(self) -> bool:
        """Returns whether the episode's end ended the game. That may take the boundary step."""
        if self._is_surely_over():
            return True
        if self._emulator:
            return starts_new_game(self._emulator, self._advance) or self._is_surely_over()
        # A wrapper that splits a game has a `game_over` of its own. Gym's Box2D environments have
        # one too, but it means a crash, and they end in other ways as well.
        unwrapped = getattr(self._game, "unwrapped", None)
        return hasattr(unwrapped, "game_over") or not hasattr(self._game, "game_over")

    def _is_surely_over(self) -> bool:
        return self._is_last() and bool(
            np.any(self._to_act_on.discount)
            or getattr(self._game, "game_over", False)
            or (self._emulator and self._emulator.game_over())
        )
