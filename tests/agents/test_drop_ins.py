import itertools
import logging

import gin
import numpy as np
import pytest
import tensorflow as tf
from tf_agents.drivers import dynamic_episode_driver, dynamic_step_driver, tf_driver
from tf_agents.environments import batched_py_environment, tf_py_environment
from tf_agents.policies import random_tf_policy
from tf_agents.replay_buffers import replay_buffer
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.specs import BoundedArraySpec
from tf_agents.utils import common

from replay_tf import PyHashedReplayBuffer, ReplayBuffer, TFHashedReplayBuffer
from tests.agents.parts import Corridor, batched, dqn, play, played, step_spec
from tests.helpers import LAST, assert_same, everything, filled, stacked

NUMBER = tf.TensorSpec([], tf.int32)


def listed(dataset):
    return [tf.nest.map_structure(lambda x: x.numpy().tolist(), element) for element in dataset]


def two_streams(kind=TFHashedReplayBuffer, **options):
    return filled(kind(NUMBER, 2, 4, **options), (tf.constant([t, 100 + t]) for t in range(6)))


@pytest.mark.parametrize("added", [0, 3, 12])
def test_the_python_gather_all_gives_the_stored_steps_oldest_first(added):
    buffer = filled(PyHashedReplayBuffer(NUMBER, 5), range(added))
    assert isinstance(buffer, replay_buffer.ReplayBuffer)
    assert buffer.gather_all().tolist() == [list(range(added))[-5:]]
    assert buffer.size == buffer.num_frames() == min(added, 5)


def test_both_streams_come_oldest_first():
    buffer, expected = two_streams(), [[2, 3, 4, 5], [102, 103, 104, 105]]
    assert tf.function(buffer.gather_all)().numpy().tolist() == expected
    assert [item for item, _ in listed(buffer.as_dataset(None, 4, None, True))] == expected


@pytest.mark.parametrize(
    ("batch", "steps", "shift", "drop"),
    list(itertools.product([None, 2], [None, 3], [None, 1], [False, True])),
)
def test_the_single_pass_equals_the_originals_until_that_wraps(batch, steps, shift, drop):
    passes, streams = [], 2 if batch and steps and not drop else 3  # See the next test.
    for kind in (TFHashedReplayBuffer, TFUniformReplayBuffer):
        buffer = kind(NUMBER, streams, 9, dataset_drop_remainder=drop, dataset_window_shift=shift)
        dataset = buffer.as_dataset(batch, steps, single_deterministic_pass=True)
        filled(buffer, (100 * tf.range(streams) + t for t in range(7)))
        passes.append(listed(dataset))
    assert passes[0] == passes[1]


def test_no_window_of_a_single_pass_spans_two_groups_of_streams():
    buffer = filled(TFHashedReplayBuffer(NUMBER, 3, 9), ([t, 10 + t, 20 + t] for t in range(3)))
    windows = [item for item, _ in listed(buffer.as_dataset(2, 2, single_deterministic_pass=True))]
    assert windows == [[[0, 1], [10, 11]], [[20, 21]]]


def test_each_drop_in_keeps_its_originals_argument_order():
    python = filled(PyHashedReplayBuffer(NUMBER, 9), range(5))
    assert listed(python.as_dataset(None, 2, 2, tf.negative, True)) == [[0, -1], [-2, -3], [-4]]
    assert listed(python.as_dataset(2, None, None, None, True)) == [[0, 1], [2, 3], [4]]
    assert len(listed(two_streams().as_dataset(2, 2, 2, True))) == 2


def test_preprocessing_is_applied_to_each_window():
    python = filled(PyHashedReplayBuffer((NUMBER, NUMBER), 9), [(1, 10), (2, 20)])
    dataset = python.as_dataset(3, 2, sequence_preprocess_fn=lambda pair: tf.reduce_sum(pair[1]))
    assert (dataset.element_spec.shape, listed(dataset.take(1))) == ([3], [[30, 30, 30]])
    buffer = two_streams()
    items, info = next(iter(buffer.as_dataset(5, 4, sequence_preprocess_fn=tf.reduce_max)))
    assert set(items.numpy()) <= {5, 105} and info.ids.numpy().tolist() == [[2, 3, 4, 5]] * 5


def test_samples_have_the_originals_structure():
    for arguments in ((), (3,), (None, 2), (3, 2), (3, 2, False)):
        ours, theirs = (
            two_streams(kind).get_next(*arguments)
            for kind in (TFHashedReplayBuffer, TFUniformReplayBuffer)
        )
        assert tf.nest.map_structure(tf.TensorSpec.from_tensor, ours) == tf.nest.map_structure(
            tf.TensorSpec.from_tensor, theirs
        )
        assert_same(ours[1].probabilities, theirs[1].probabilities)


@pytest.mark.parametrize("traced", [False, True])
def test_clear_and_num_frames(traced):
    buffer = TFHashedReplayBuffer(NUMBER, 2, 4)
    count, clear = (
        tf.function(call) if traced else call for call in (buffer.num_frames, buffer.clear)
    )
    counts = [int(count())]
    for t in range(5):
        buffer.add_batch([t, t])
        counts.append(int(count()))
    clear()
    assert (counts, int(count()), buffer.gather_all().shape) == ([0, 2, 4, 6, 8, 8], 0, (2, 0))
    with pytest.raises(tf.errors.InvalidArgumentError, match="is empty"):
        buffer.get_next()
    buffer.add_batch([7, 7])
    item, info = buffer.get_next()
    assert (int(item), int(info.ids)) == (7, 0)


def test_the_empty_python_buffer_gives_zeros_marked_last_and_warns_once(caplog):
    buffer = PyHashedReplayBuffer(step_spec(), 9)
    iterator = iter(buffer.as_dataset(2, 2))
    for batch in (next(iterator), buffer.get_next(2, 2)):
        assert (np.all(batch.step_type == LAST), np.any(batch.observation)) == (True, False)
    assert caplog.text.count("is empty") == 1
    filled(buffer, played(2))
    assert np.any(next(iterator).observation)


def test_a_value_outside_its_bounds_is_accepted_and_frames_are_logged(caplog):
    with caplog.at_level(logging.INFO, "replay_tf"):
        buffer = filled(PyHashedReplayBuffer(BoundedArraySpec((), "float32", -1, 1), 9, 2), [5] * 4)
    assert buffer.get_next() == 5
    assert caplog.text.count("frame count") == 2


def test_they_are_gin_configurable():
    gin.parse_config("PyHashedReplayBuffer.capacity = 7\nTFHashedReplayBuffer.max_length = 3")
    try:
        assert PyHashedReplayBuffer(NUMBER).capacity == 7
        assert int(TFHashedReplayBuffer(NUMBER, 2).capacity) == 6
    finally:
        gin.clear_config()


def test_the_python_driver_feeds_every_buffer():
    spec, expected = step_spec(), stacked(played(20))
    buffers = PyHashedReplayBuffer(spec, 99), TFHashedReplayBuffer(spec, 1), ReplayBuffer(spec, 99)
    play([buffer.add_batch for buffer in buffers], 20)
    for buffer in buffers[:2]:
        assert_same(buffer.gather_all(), batched(expected))
    assert_same(everything(buffers[2]), expected)


@pytest.mark.parametrize("driver", ["steps", "episodes", "tf"])
def test_traced_drivers_store_what_the_original_stores(driver):
    corridors = batched_py_environment.BatchedPyEnvironment([Corridor(), Corridor()], False)
    environment = tf_py_environment.TFPyEnvironment(corridors)
    policy = random_tf_policy.RandomTFPolicy(
        environment.time_step_spec(), environment.action_spec()
    )
    spec = policy.trajectory_spec
    ours, theirs = TFHashedReplayBuffer(spec, 2, 7), TFUniformReplayBuffer(spec, 2, 7)
    full = ReplayBuffer(spec, 14, num_streams=2)
    arguments = environment, policy, [buffer.add_batch for buffer in (ours, theirs, full)]
    run = {
        "steps": lambda: dynamic_step_driver.DynamicStepDriver(*arguments, num_steps=20),
        "episodes": lambda: dynamic_episode_driver.DynamicEpisodeDriver(*arguments, num_episodes=4),
        "tf": lambda: tf_driver.TFDriver(*arguments, max_steps=20),
    }[driver]().run
    common.function(run)(environment.reset())
    assert_same(ours.gather_all(), theirs.gather_all())
    assert_same(everything(full).observation, np.concatenate(theirs.gather_all().observation))


def test_in_a_v1_graph_numpy_is_stored_at_once_and_tensors_when_run():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        python, graph = PyHashedReplayBuffer(NUMBER, 9), TFHashedReplayBuffer(NUMBER, 1)
        python.add_batch(np.int32([1]))
        adds = [graph.add_batch(np.int32([2])), python.add_batch(tf.constant([3]))]
        assert (python.size, graph.size) == (1, 0)
        session.run(adds)
        assert python.gather_all().tolist() == [[1, 3]]
        assert session.run(graph.gather_all()).tolist() == [[2]]


def test_the_same_batches_give_dqn_the_same_losses():
    losses = []
    for kind in (TFHashedReplayBuffer, TFUniformReplayBuffer):
        agent, buffer = dqn(), filled(kind(step_spec(True), 1, 30), map(batched, played(40)))
        windows = buffer.as_dataset(num_steps=2, single_deterministic_pass=True).batch(5, True)
        losses.append([float(agent.train(batch).loss) for batch, _ in windows])
    assert losses[0] == losses[1] and len(set(losses[0])) == 3


def test_the_checkpointer_of_tf_agents_restores_in_place(tmp_path):
    common.Checkpointer(str(tmp_path), replay=two_streams()).save(1)
    restored = TFHashedReplayBuffer(NUMBER, 2, 4)
    common.Checkpointer(str(tmp_path), replay=restored)
    assert_same(restored.gather_all(), two_streams().gather_all())
