"""Real TF-Agents parts for the tests."""

import numpy as np
import tensorflow as tf
from tf_agents.agents.dqn import dqn_agent
from tf_agents.drivers import py_driver
from tf_agents.environments import py_environment
from tf_agents.networks import q_network, q_rnn_network
from tf_agents.policies import random_py_policy
from tf_agents.specs import BoundedArraySpec, tensor_spec
from tf_agents.trajectories import time_step

from tests.helpers import STACK, sliding

SMALL_RNN = {"input_fc_layer_params": (8,), "output_fc_layer_params": (8,)}


class Corridor(py_environment.PyEnvironment):
    """Episodes of four actions, whose observations are sliding stacks that never repeat."""

    def __init__(self):
        super().__init__(handle_auto_reset=True)
        self._time = -1

    def observation_spec(self):
        return BoundedArraySpec(STACK.shape, STACK.dtype, 0, [255])  # As install.md says.

    def action_spec(self):
        return BoundedArraySpec((), "int32", 0, 2)

    def _reset(self):
        self._time += 1
        self._left = 4
        return time_step.restart(sliding(self._time))

    def _step(self, action):
        self._time += 1
        self._left -= 1
        return (time_step.transition if self._left else time_step.termination)(
            sliding(self._time), float(action)
        )


def dqn(kind=dqn_agent.DqnAgent, is_recurrent=False, **options):
    tf.keras.utils.set_random_seed(0)
    environment = Corridor()
    specs = tensor_spec.from_spec((environment.time_step_spec(), environment.action_spec()))
    network = q_network.QNetwork(specs[0].observation, specs[1], fc_layer_params=(8,))
    if is_recurrent:
        network = q_rnn_network.QRnnNetwork(
            specs[0].observation, specs[1], lstm_size=(4,), **SMALL_RNN
        )
    counter = tf.Variable(0, dtype=tf.int64)
    agent = kind(*specs, network, tf.keras.optimizers.Adam(), train_step_counter=counter, **options)
    agent.initialize()
    return agent


def play(observers, steps):
    environment = Corridor()
    policy = random_py_policy.RandomPyPolicy(
        environment.time_step_spec(), environment.action_spec(), seed=0
    )
    py_driver.PyDriver(environment, policy, observers, max_steps=steps).run(environment.reset())


def batched(step):
    return tf.nest.map_structure(lambda value: np.asarray(value)[None], step)


def played(steps):
    trajectories = []
    play([trajectories.append], steps)
    return trajectories


def step_spec(as_tensors=False):
    environment = Corridor()
    spec = random_py_policy.RandomPyPolicy(
        environment.time_step_spec(), environment.action_spec()
    ).trajectory_spec
    return tensor_spec.from_spec(spec) if as_tensors else spec
