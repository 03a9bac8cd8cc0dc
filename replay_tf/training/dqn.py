"""Trains TF-Agents' DQN agent from a buffer, through the stock `Learner`."""

from collections.abc import Callable
from typing import Any

import gymnasium
import tensorflow as tf
from tf_agents.agents.dqn import dqn_agent
from tf_agents.specs import BoundedTensorSpec
from tf_agents.train import learner
from tf_agents.trajectories import time_step

import replay_tf
from replay_tf.training.networks import make_network
from replay_tf.training.settings import Settings


class Dqn:
    """A Q-network with its agent, its optimizer and the `Learner` that updates it."""

    def __init__(
        self,
        settings: Settings,
        environment: gymnasium.Env,
        buffer: "replay_tf.ReplayBuffer | replay_tf.RayReplayBuffer",
        root: str,
    ) -> None:
        options = settings.agent
        self.network = make_network(environment, settings.network)
        self.updates = tf.Variable(0, dtype=tf.int64, trainable=False)
        rate: Any = options.learning_rate
        if options.final_learning_rate is not None:
            rate = tf.keras.optimizers.schedules.PolynomialDecay(
                rate, options.learning_rate_updates, options.final_learning_rate
            )
        optimizer = tf.keras.optimizers.Adam(rate, epsilon=options.adam_epsilon, jit_compile=False)
        optimizer.build(self.network.trainable_weights)  # Then a restore can be checked at once.
        self.agent = (dqn_agent.DdqnAgent if options.double else dqn_agent.DqnAgent)(
            time_step.time_step_spec(self.network.input_tensor_spec),
            BoundedTensorSpec((), tf.int64, 0, int(environment.action_space.n) - 1),
            self.network,
            optimizer,
            target_q_network=make_network(environment, settings.network),
            n_step_update=options.n_step,
            gamma=options.gamma,
            target_update_period=options.target_update_period,
            train_step_counter=self.updates,
        )
        self.view = replay_tf.NStep(options.n_step, options.gamma)
        # No read-ahead: a batch takes far less than an update, and is then as fresh as can be.
        arguments = replay_tf.learner_arguments(
            buffer, settings.train.batch_size, self.view, prefetch=0
        )
        self._batches = _TimedIterator(arguments.pop("experience_dataset_fn")())
        arguments["run_optimizer_variable_init"] = False
        if write_back := arguments.get("after_train_strategy_step_fn"):
            arguments["after_train_strategy_step_fn"] = self._batches.before_next_draw(write_back)
        self._learner = learner.Learner(
            root,
            self.updates,
            self.agent,
            checkpoint_interval=0,
            summary_interval=0,
            **arguments,
        )

    @property
    def wait_seconds(self) -> float:
        """The time that the learner has spent waiting for batches."""
        return float(self._batches.seconds)

    def learn(self, updates: int) -> float:
        """Makes this many updates, and returns the loss of the last."""
        return float(self._learner.run(updates, self._batches, parallel_iterations=1).loss)


class _TimedIterator:
    """An iterator for use in a graph, which adds up how long its elements take to arrive."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        options = tf.data.Options()
        options.autotune.enabled = False  # Its thread can hold up the end of a run for a minute.
        self._iterator = iter(dataset.with_options(options))
        self.seconds = tf.Variable(0, dtype=tf.float64, trainable=False)

    def before_next_draw(self, hook: Callable[..., None]) -> Callable[..., None]:
        """Wraps a hook so that it finishes before the next draw, which keeps a run repeatable."""

        def ordered_hook(**arguments: Any) -> None:
            hook(**arguments)
            # TensorFlow orders the clock after the hook, but the Learner's loop only by variables.
            with tf.control_dependencies([tf.timestamp()]):
                self.seconds.assign_add(0)

        return ordered_hook

    def __next__(self) -> Any:
        started = tf.timestamp()
        with tf.control_dependencies([started]):
            element = next(self._iterator)
        with tf.control_dependencies(tf.nest.flatten(element)):
            counted = self.seconds.assign_add(tf.timestamp() - started)
        # Without this, the second reading could be put off until after the update.
        with tf.control_dependencies([counted]):
            return tf.nest.map_structure(tf.identity, element)
