import functools

import numpy as np
import pytest
import tensorflow as tf
from tf_agents import trajectories
from tf_agents.drivers import dynamic_episode_driver, dynamic_step_driver, tf_driver
from tf_agents.environments import tf_py_environment
from tf_agents.policies import fixed_policy, random_py_policy
from tf_agents.train import learner

from replay_tf import (
    Collector,
    InvalidArgumentError,
    Mixture,
    MonteCarlo,
    NStep,
    Observer,
    Prioritized,
    PyHashedReplayBuffer,
    ReplayBuffer,
    Sequence,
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


def trained_once(folder, agent, *arguments, **options):
    glue = learner_arguments(*arguments, prefetch=0, **options)
    return learner.Learner(str(folder), agent.train_step_counter, agent, **glue).run(1)


def priorities_of(buffer, view):
    keys = buffer.starts(view)
    chances = buffer.get(keys, view)[1].probabilities
    return keys, chances / chances.min()


def test_priority_fn_gets_the_items_and_the_loss_and_sets_the_priorities(tmp_path):
    def priority_fn(items, loss_info):
        return 1 + items.next_time_step.reward + 0 * loss_info.extra.td_loss

    buffer, view = ReplayBuffer(step_spec(), 99, sampler=Prioritized(1, 1)), NStep(1, 1.0)
    trained_once(tmp_path, dqn(), filled(buffer, played(17)), 64, view, priority_fn=priority_fn)
    keys, priorities = priorities_of(buffer, view)
    rewards = buffer.get(keys, view)[0].next_time_step.reward
    assert set(rewards) == {0, 1, 2}
    np.testing.assert_allclose(priorities, 1 + rewards, 1e-6)


def test_a_recurrent_agent_trains_on_sequences_whose_starts_get_its_largest_errors(tmp_path):
    buffer, view = ReplayBuffer(step_spec(), 99, sampler=Prioritized(1, 1)), Sequence(3, burn_in=1)
    steps = filled(buffer, played(9)[:10]).get(buffer.starts(view), view)[0].trajectory
    agent = dqn(is_recurrent=True)
    errors = abs(agent.loss(tf.nest.map_structure(tf.constant, steps)).extra.td_error.numpy())
    trained_once(tmp_path, agent, buffer, 8, view)
    largest = errors.max(1)
    np.testing.assert_allclose(priorities_of(buffer, view)[1], largest / largest.min(), 1e-4)


def test_priority_fn_gets_a_sequence_s_mask_and_keys_from_a_mixture(tmp_path):
    def priority_fn(items, _):
        lengths = tf.reduce_sum(tf.cast(items.mask & (items.keys >= 0), tf.float32), 1)
        return lengths + 0 * items.trajectory.reward[:, 0]

    shown, online = (
        filled(ReplayBuffer(step_spec(), 99, **options), played(5)[:5])
        for options in ({}, {"sampler": Prioritized(1, 1)})
    )
    mixture, view = Mixture([shown, online], [0.5, 0.5]), Sequence(6)
    trained_once(tmp_path, dqn(is_recurrent=True), mixture, 8, view, priority_fn=priority_fn)
    np.testing.assert_allclose(2 * priorities_of(online, view)[1], [5, 4, 3, 2], 1e-6)


def test_a_wrong_priority_fn_is_refused_and_changes_no_priority(tmp_path):
    view = NStep(1, 1.0)
    with pytest.raises(InvalidArgumentError, match="priority_fn.*Prioritized"):
        learner_arguments(ReplayBuffer(step_spec(), 99), 4, view, priority_fn=max)
    buffer = filled(ReplayBuffer(step_spec(), 99, sampler=Prioritized()), played(8))
    with pytest.raises(InvalidArgumentError, match="priority_fn must be a function; got 3"):
        learner_arguments(buffer, 4, view, priority_fn=3)
    with pytest.raises(Exception, match=r"one priority for each item, of shape \(4,\); got \(\)"):
        trained_once(tmp_path, dqn(), buffer, 4, view, priority_fn=lambda _, info: info.loss)
    assert set(priorities_of(buffer, view)[1]) == {1}


def test_the_python_drop_in_feeds_a_learner_once_its_items_are_pairs(tmp_path):
    agent, buffer = dqn(), filled(PyHashedReplayBuffer(step_spec(), 99), played(9))

    def trained(dataset):
        return learner.Learner(str(tmp_path), agent.train_step_counter, agent, dataset).run(1)

    with pytest.raises(ValueError, match="too many values to unpack"):
        trained(lambda: buffer.as_dataset(4, 2))
    assert np.isfinite(trained(lambda: buffer.as_dataset(4, 2).map(lambda x: (x, ()))).loss)


def test_an_observer_s_reset_keeps_the_steps_and_no_view_crosses_it():
    buffer = ReplayBuffer(step_spec(), 99)
    observer, steps = Observer(buffer), played(3)
    observer(steps[0]), observer(steps[1])
    observer.reset(write_cached_steps=False)
    observer(steps[2])
    assert_same(everything(buffer), stacked(steps[:3]))
    assert buffer.starts(Window(2)).tolist() == [0]
    assert buffer.starts(NStep(1, 1)).tolist() == [0]


@pytest.mark.parametrize("kind", ["steps", "episodes", "tf_driver"])
@pytest.mark.parametrize("stream", [None, 1])
def test_an_observer_in_a_traced_driver_stores_what_it_does_eagerly(kind, stream):
    def stored(wrap):
        environment = tf_py_environment.TFPyEnvironment(Corridor())
        specs = environment.time_step_spec(), environment.action_spec()
        policy = fixed_policy.FixedPolicy(tf.constant(1, specs[1].dtype), *specs)
        buffer = ReplayBuffer(policy.trajectory_spec, 99, num_streams=1 if stream is None else 2)
        observer = Observer(buffer, stream)
        driver = {
            "steps": functools.partial(dynamic_step_driver.DynamicStepDriver, num_steps=12),
            "episodes": functools.partial(
                dynamic_episode_driver.DynamicEpisodeDriver, num_episodes=2
            ),
            "tf_driver": functools.partial(
                tf_driver.TFDriver, max_steps=12, disable_tf_function=wrap is not tf.function
            ),
        }[kind](environment, policy, [observer])
        wrap(driver.run)(environment.reset())
        wrap(observer.reset)()
        return everything(buffer), buffer.starts(MonteCarlo(1))

    eager = stored(lambda function: function)
    assert len(eager[1]) > 5
    assert_same(stored(tf.function), eager)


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
