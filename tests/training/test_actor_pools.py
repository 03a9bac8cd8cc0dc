import concurrent.futures

import numpy as np
import pytest

import replay_tf
from replay_tf.training import actor_pools
from replay_tf.training.config_files import load_settings
from tests.helpers import everything

pytestmark = pytest.mark.tf_agents


class ThreadWorker:
    """Runs an actor on a thread, which saves a process's import of TensorFlow."""

    def __init__(self, settings, writer, seed):
        from replay_tf.training.actor import Actor

        self._actor = Actor(settings, writer, seed)
        self._pool = concurrent.futures.ThreadPoolExecutor(1)
        self.stop = self._pool.shutdown

    def submit(self, steps, epsilon):
        return self._pool.submit(self._actor.play, steps, 0.0)


def test_each_job_is_played_with_the_learners_newest_weights(monkeypatch):
    from replay_tf.training.environments import make_environment
    from replay_tf.training.networks import make_network

    monkeypatch.setattr(actor_pools, "_ProcessWorker", ThreadWorker)
    settings = load_settings("dqn_cartpole", ["actors.count=1", "network.dueling=False"])
    environment = make_environment(settings.environment, 0)
    network = make_network(environment, settings.network)
    spec = replay_tf.gymnasium_spec(environment.observation_space, environment.action_space)
    buffer = replay_tf.ReplayBuffer(spec, 99)
    with actor_pools.started_actors(settings, buffer, network, 0) as actors:
        for best in (0, 1, 0):
            *others, _ = map(np.zeros_like, network.get_weights())
            network.set_weights([*others, np.eye(2)[best]])
            while not actors.play(2, 0.0)[0]:
                pass
    assert everything(buffer).action.tolist() == [0, 0, 1, 1, 0, 0]
