"""The `rlds` package, and TF-Agents' CQL-SAC example that needs it, on the stand-in."""

import importlib.util
import os
import sys
import types

import numpy as np
import pytest

from replay_tf.benchmarks.isolation import isolated, loopback_prefix
from replay_tf.benchmarks.robot_data import offline_tfds

pytestmark = pytest.mark.tf_agents


def run_cql_sac(folder):
    import replay_tf.reverb

    replay_tf.reverb.install()
    offline_tfds()
    sys.modules["d4rl"] = types.ModuleType("d4rl")  # It only registers environments with Gym.
    import rlds

    rlds.load = None  # The example's default for an argument, which rlds 0.1.8 does not have.
    import tensorflow as tf
    from tf_agents.examples.cql_sac.kumar20.cql_sac_train_eval import train_eval
    from tf_agents.train.learner import Learner

    random, times, losses, run = np.random.default_rng(0), np.arange(20), [], Learner.run
    steps = {
        rlds.OBSERVATION: random.random((20, 3), np.float32),
        rlds.ACTION: random.random((20, 1), np.float32),
        rlds.REWARD: random.random(20, np.float32),
        rlds.DISCOUNT: np.ones(20, np.float32),
        rlds.IS_FIRST: times == 0,
        rlds.IS_LAST: times == 19,
        rlds.IS_TERMINAL: times == 19,
    }
    episode = {rlds.STEPS: tf.data.Dataset.from_tensor_slices(steps)}
    episodes = tf.data.Dataset.from_tensors(episode).repeat(3)
    Learner.run = lambda self, **options: losses.append(float(run(self, **options).loss))
    small = {"actor_fc_layers": (8,), "critic_joint_fc_layers": (8,), "batch_size": 8}
    train_eval(folder, "Pendulum-v1", "", lambda _: episodes, num_gradient_updates=5, **small)
    return losses


def test_rlds_imports_and_the_cql_sac_example_trains(tmp_path):
    if not importlib.util.find_spec("rlds"):
        pytest.skip("rlds is not installed")
    if loopback_prefix() is None:
        pytest.skip("rlds imports TFDS, which is run only in a loopback-only network namespace")
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "NO_GCE_CHECK": "true"}
    losses = isolated(run_cql_sac, str(tmp_path), loopback_only=True, **environment)
    assert len(set(losses)) == 5 and np.isfinite(losses).all()
