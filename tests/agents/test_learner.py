import numpy as np
import pytest
import tensorflow as tf
from tf_agents import trajectories
from tf_agents.policies import random_py_policy
from tf_agents.train import learner

from replay_tf import (
    Collector,
    NStep,
    Observer,
    Prioritized,
    PyHashedReplayBuffer,
    ReplayBuffer,
    Window,
    learner_arguments,
)
from tests.agents.parts import Corridor, dqn, played, step_spec
from tests.helpers import assert_same, everything, filled, stacked


@pytest.mark.parametrize("n", [1, 2, 4])
def test_n_step_equals_tf_agents_where_no_episode_ends(n):
    random = np.random.default_rng(n)
    steps = [
        one._replace(reward=np.float32(random.normal()), discount=np.float32(random.random()))
        for one in played(40)
    ]
    buffer = filled(ReplayBuffer(step_spec(), 99), steps)
    keys = [key for key in buffer.starts(Window(n + 1)) if key % 5 + n < 5]
    windows = tf.nest.map_structure(tf.constant, buffer.get(keys, Window(n + 1))[0])
    ours, theirs = (
        buffer.get(keys, NStep(n, 0.9))[0],
        trajectories.to_n_step_transition(windows, 0.9),
    )
    assert type(ours) is trajectories.Transition
    tf.nest.map_structure(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), ours, theirs)


def test_load_gives_back_the_classes_of_tf_agents(tmp_path):
    filled(ReplayBuffer(step_spec(), 9), played(3)).save(tmp_path / "file")
    assert type(everything(ReplayBuffer.load(tmp_path / "file"))) is trajectories.Trajectory


def test_weights_reach_the_loss_and_errors_come_back_as_priorities_after_a_resume(tmp_path):
    def started():
        agent, buffer = dqn(gamma=0.9), ReplayBuffer(step_spec(), 99, sampler=Prioritized(1, 1))
        arguments = learner_arguments(buffer, 8, NStep(2, 0.9), prefetch=0)
        stock = learner.Learner(
            str(tmp_path), agent.train_step_counter, agent, checkpoint_interval=3, **arguments
        )
        return agent, buffer, stock

    agent, buffer, stock = started()
    filled(buffer, played(40))
    stock.run(3)
    path = tf.train.Checkpoint(replay=buffer).save(str(tmp_path / "replay"))
    batch, info = buffer.sample(8, NStep(2, 0.9))
    batch = tf.nest.map_structure(tf.constant, batch)
    unweighted, expected = agent.loss(batch), agent.train(batch, weights=info.weights)
    assert info.weights.min() < 0.5 and expected.loss != unweighted.loss

    resumed, buffer, stock = started()
    tf.train.Checkpoint(replay=buffer).restore(path)
    assert float(stock.run(1).loss) == pytest.approx(float(expected.loss))
    for ours, theirs in zip(resumed._q_network.variables, agent._q_network.variables):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)  # So Adam's state came back too.
    chances = buffer.get(info.keys, NStep(2, 0.9))[1].probabilities
    errors = abs(expected.extra.td_error.numpy())
    np.testing.assert_allclose(chances / chances.sum(), errors / errors.sum(), rtol=1e-4)


def test_the_python_drop_in_feeds_a_learner_once_its_items_are_pairs(tmp_path):
    agent, buffer = dqn(), filled(PyHashedReplayBuffer(step_spec(), 99), played(9))

    def trained(dataset):
        return learner.Learner(str(tmp_path), agent.train_step_counter, agent, dataset).run(1)

    with pytest.raises(ValueError, match="too many values to unpack"):
        trained(lambda: buffer.as_dataset(4, 2))
    assert np.isfinite(trained(lambda: buffer.as_dataset(4, 2).map(lambda x: (x, ()))).loss)


def test_an_observer_s_reset_keeps_the_steps_and_only_a_window_crosses_it():
    buffer = ReplayBuffer(step_spec(), 99)
    observer, steps = Observer(buffer), played(3)
    observer(steps[0]), observer(steps[1])
    observer.reset(write_cached_steps=False)
    observer(steps[2])
    assert_same(everything(buffer), stacked(steps[:3]))
    assert buffer.starts(Window(2)).tolist() == [0, 1]
    assert buffer.starts(NStep(1, 1)).tolist() == [0]


def test_the_collector_stores_what_a_driver_would():
    environment, buffer = Corridor(), ReplayBuffer(step_spec(), 99)
    policy = random_py_policy.RandomPyPolicy(
        environment.time_step_spec(), environment.action_spec(), seed=0
    )
    collector = Collector(buffer, environment, policy)
    collector.warm_up(10, progress=False)
    expected = stacked(played(10))
    assert_same(everything(buffer), expected)
    assert (collector.episodes, collector.mean_score) == (2, expected.reward[:10].sum() / 2)
