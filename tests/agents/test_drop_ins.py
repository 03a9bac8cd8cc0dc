import copy
import functools
import gc
import itertools
import logging
import pickle
import types
import weakref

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

from replay_tf import (
    InvalidStepError,
    NotEnoughDataError,
    PyHashedReplayBuffer,
    ReplayBuffer,
    TFHashedReplayBuffer,
)
from tests.agents.parts import Corridor, batched, dqn, play, played, step_spec
from tests.helpers import STACK, assert_same, everything, filled, run_python, sliding, stacked

NUMBER = tf.TensorSpec([], tf.int32)
ONES = np.ones((84, 84, 4), np.uint8)
KINDS = [PyHashedReplayBuffer, TFHashedReplayBuffer]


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


def test_the_empty_python_buffer_raises_and_works_once_there_is_data():
    buffer = PyHashedReplayBuffer(step_spec(), 9)
    iterator = iter(buffer.as_dataset(2, 2))
    with pytest.raises(NotEnoughDataError, match="have 0 steps, need 2"):
        buffer.get_next(2, 2)
    with pytest.raises(tf.errors.OpError, match="have 0 steps, need 2"):
        next(iterator)
    filled(buffer, steps := played(2))
    assert_same(next(iterator), stacked([stacked(steps)] * 2))


@pytest.mark.parametrize("kind", [PyHashedReplayBuffer, TFHashedReplayBuffer])
def test_only_what_is_drawn_stops_at_a_reset(kind):
    steps = [*played(2), *played(2)]
    buffer = filled(python_or_tf(kind, step_spec(as_tensors=True)), map(batched, steps))
    bare = (lambda item: item) if kind is PyHashedReplayBuffer else (lambda pair: pair[0])
    drawn = bare(next(iter(buffer.as_dataset(50, 2))))
    assert_same(drawn, stacked([stacked(steps[:2])] * 50))
    (whole,) = buffer.as_dataset(num_steps=4, single_deterministic_pass=True)
    assert_same(bare(whole), stacked(steps))
    assert_same(buffer.gather_all(), stacked([stacked(steps)]))


def test_clearing_starts_the_ids_again_but_not_the_count_of_steps():
    buffer = TFHashedReplayBuffer(NUMBER, 2)
    for _ in range(2):
        buffer.add_batch([1, 2])
        buffer.clear()
    buffer.add_batch([3, 4])
    for one in (buffer, copy.deepcopy(buffer)):
        assert (one.stats().steps_added, one.get_next()[1].ids) == (6, 0)


def test_a_value_outside_its_bounds_is_accepted_and_frames_are_logged(caplog):
    with caplog.at_level(logging.INFO, "replay_tf"):
        buffer = filled(PyHashedReplayBuffer(BoundedArraySpec((), "float32", -1, 1), 9, 2), [5] * 4)
    assert buffer.get_next() == 5
    assert caplog.text.count("frame count") == 2


def python_or_tf(kind, spec=NUMBER, **options):
    return kind(spec, 99 if kind is PyHashedReplayBuffer else 1, **options)


def first_leaf(element):
    return np.asarray(tf.nest.flatten(element)[0]).tolist()


@pytest.mark.parametrize("draw", ["eager", "dataset", "traced"])
@pytest.mark.parametrize("kind", KINDS)
def test_draws_follow_the_originals_global_seed_unless_a_seed_is_given(kind, draw):
    own_seed = np.random.seed if kind is PyHashedReplayBuffer else tf.random.set_seed

    def draws(set_seed, number, made_first=False, **options):
        early = python_or_tf(kind, **options)
        set_seed(number)
        buffers = [early if made_first else python_or_tf(kind, **options), python_or_tf(kind)]
        call = {
            "eager": lambda buffer: buffer.get_next(20),
            "dataset": lambda buffer: next(iter(buffer.as_dataset(20))),
            "traced": lambda buffer: tf.function(buffer.get_next, autograph=False)(20),
        }[draw]
        one, other = (first_leaf(call(filled(buffer, range(30)))) for buffer in buffers)
        assert one != other
        return one

    try:
        expected = draws(tf.keras.utils.set_random_seed, 7)
        assert draws(tf.keras.utils.set_random_seed, 7) == expected
        assert draws(own_seed, 7, made_first=True) == expected != draws(own_seed, 8)
        assert draws(own_seed, 7, seed=1) == draws(own_seed, 8, seed=1) != expected
    finally:
        tf.random.set_seed(None)


@pytest.mark.parametrize("kind", KINDS)
def test_a_restore_or_a_copy_goes_on_with_the_same_draws(kind, tmp_path):
    original, restored = filled(python_or_tf(kind), range(30)), python_or_tf(kind)
    copies = [copy.deepcopy(original), pickle.loads(pickle.dumps(original)), restored]
    path = tf.train.Checkpoint(replay=original).save(str(tmp_path / "ckpt"))
    tf.train.Checkpoint(replay=restored).restore(path).assert_consumed()
    expected = original.get_next(20)
    for other in copies:
        assert type(other) is kind and int(other.capacity) == int(original.capacity)
        assert_same(other.get_next(20), expected)
        other.add_batch(30)
        assert (other.size, original.size) == (31, 30)


@pytest.fixture
def bind():
    yield gin.parse_config
    gin.clear_config()


def test_they_are_gin_configurable(bind):
    bind("PyHashedReplayBuffer.capacity = 7\nTFHashedReplayBuffer.max_length = 3")
    assert PyHashedReplayBuffer(NUMBER).capacity == 7
    assert int(TFHashedReplayBuffer(NUMBER, 2).capacity) == 6


def test_the_originals_bindings_hold_unless_passed_or_bound_under_our_name(bind):
    def capacity(*arguments, **options):
        return int(TFHashedReplayBuffer(NUMBER, *arguments, **options).capacity)

    bind("LENGTH = 7\nTFUniformReplayBuffer.max_length = %LENGTH")
    assert (capacity(1), capacity(1, 3), capacity(1, max_length=4)) == (7, 3, 4)
    bind("TFUniformReplayBuffer.batch_size = 2\ntrain/TFUniformReplayBuffer.max_length = 8")
    assert capacity() == capacity(gin.REQUIRED) == capacity(max_length=gin.REQUIRED) == 14
    with gin.config_scope("train"):
        assert capacity() == 16
        bind("TFHashedReplayBuffer.max_length = 5")
        assert capacity() == capacity(2, gin.REQUIRED) == 10


def test_the_bindings_of_the_originals_dataset_hold(bind):
    def shape(*arguments):
        return two_streams().as_dataset(*arguments).element_spec[0].shape

    bind("TFUniformReplayBuffer.as_dataset.sample_batch_size = 5")
    bind("TFUniformReplayBuffer.as_dataset.num_steps = 2")
    assert (shape(), shape(None)) == ([5, 2], [2])
    bind("replay_tf.TFHashedReplayBuffer.as_dataset.num_steps = 3")
    assert shape() == [5, 3]


def test_bindings_hold_that_were_finalized_before_the_drop_ins_were_loaded():
    code = """
        import gin, tensorflow as tf, replay_tf
        from tf_agents.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer
        gin.external_configurable(PyUniformReplayBuffer)
        bindings = ["TFUniformReplayBuffer.max_length = 7", "PyUniformReplayBuffer.capacity = 8"]
        gin.parse_config_files_and_bindings([], bindings)
        spec = tf.TensorSpec([], tf.int32)
        print(int(replay_tf.TFHashedReplayBuffer(spec, 1).capacity))
        print(replay_tf.PyHashedReplayBuffer(spec).capacity, gin.config_is_locked())
    """
    assert run_python(code).split() == ["7", "8", "True"]


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_dataset_keeps_its_buffer_alive_and_no_longer(kind, once):
    buffer = filled(python_or_tf(kind), [1, 1])
    core = weakref.ref(buffer._core)
    dataset = buffer.as_dataset(None, 2, single_deterministic_pass=once).batch(1)
    del buffer
    gc.collect()
    assert first_leaf(next(iter(dataset))) == [[1, 1]]
    del dataset
    gc.collect()
    assert core() is None


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize("preprocess", [None, lambda item: item])
@pytest.mark.parametrize("kind", KINDS)
def test_a_list_comes_out_of_a_dataset_with_its_leaves_apart(kind, preprocess, once):
    buffer = filled(python_or_tf(kind, {"state": [NUMBER, NUMBER]}), [{"state": [1, 2]}])
    dataset = buffer.as_dataset(
        1, single_deterministic_pass=once, sequence_preprocess_fn=preprocess
    )
    for way in (dataset, dataset.map(lambda *parts: parts)):
        (element,) = listed(way.take(1))
        assert (element if isinstance(element, dict) else element[0]) == {"state": ([1], [2])}


@pytest.mark.parametrize("kind", KINDS)
def test_a_traced_single_pass_of_num_frames_steps_gives_every_step(kind):
    buffer = filled(python_or_tf(kind), [0])

    @tf.function
    def everything_stored():
        dataset = buffer.as_dataset(1, buffer.num_frames(), single_deterministic_pass=True)
        return next(iter(dataset))

    for size in (2, 3):
        buffer.add_batch(size - 1)
        assert first_leaf(everything_stored()) == [list(range(size))]


@pytest.mark.parametrize("kind", KINDS)
def test_a_size_in_a_variable_is_read_for_each_batch(kind):
    size, image = tf.Variable(1), sliding(0)
    buffer = filled(python_or_tf(kind, STACK), [image])
    iterator = iter(buffer.as_dataset(size, sequence_preprocess_fn=tf.identity))
    for count in (1, 40, 2):
        size.assign(count)
        for batch in (next(iterator), buffer.get_next(size), tf.function(buffer.get_next)(size)):
            assert_same(tf.nest.flatten(batch)[0], np.stack([image] * count))
    size.assign(-1)
    with pytest.raises(tf.errors.OpError, match="sample_batch_size must be at least 0"):
        next(iterator)


@pytest.mark.parametrize("steps", [1_000_000, 1 << 40])
@pytest.mark.parametrize("kind", KINDS)
def test_a_single_pass_of_very_long_windows_gives_a_short_one(kind, steps):
    buffer = filled(python_or_tf(kind, tf.TensorSpec((84, 84, 4), tf.uint8)), [ONES])
    (element,) = buffer.as_dataset(num_steps=steps, single_deterministic_pass=True)
    assert_same(tf.nest.flatten(element)[0], ONES[None])


def test_a_single_pass_works_where_numpy_counts_in_int32(monkeypatch):
    def narrow(*arguments, arange=np.arange, **options):
        return arange(*arguments, **{"dtype": np.int32, **options})

    dataset = two_streams().as_dataset(2, 2, single_deterministic_pass=True)
    expected = list(dataset)
    numpy = types.SimpleNamespace(**{**vars(np), "arange": narrow})
    monkeypatch.setattr("replay_tf.agents.single_pass.np", numpy)
    assert_same(list(dataset), expected)


trace = functools.partial(tf.function, autograph=False)
ADDS = {
    "eager": lambda buffer, step: buffer.add_batch(step),
    "traced constants": lambda buffer, step: trace(lambda: buffer.add_batch(step))(),
    "traced tensors": lambda buffer, step: trace(buffer.add_batch)(tf.constant(step)),
    "traced with no shape": lambda buffer, step: trace(
        buffer.add_batch, input_signature=[tf.TensorSpec(None, step.dtype)]
    )(step),
}


@pytest.mark.parametrize("add", ADDS.values(), ids=ADDS)
def test_a_step_is_taken_in_another_shape_or_dtype_if_no_value_changes(add):
    for buffer, step, expected in (
        (TFHashedReplayBuffer(NUMBER, 3), np.int32(7), np.int32([[7]] * 3)),
        *((python_or_tf(kind), np.int32([[7]]), np.int32([[7]])) for kind in KINDS),
        *(
            (python_or_tf(kind, STACK), np.float32([sliding(0)]), sliding(0)[None, None])
            for kind in KINDS
        ),
    ):
        add(buffer, step)
        assert_same(buffer.gather_all(), expected)


def test_a_bfloat16_scalar_tensor_is_taken():
    buffer = TFHashedReplayBuffer(tf.TensorSpec([], tf.bfloat16), 2)
    buffer.add_batch(tf.constant(1.5, tf.bfloat16))
    assert_same(buffer.gather_all(), tf.constant([[1.5], [1.5]], tf.bfloat16))


@pytest.mark.parametrize("add", ADDS.values(), ids=ADDS)
def test_any_other_step_is_refused(add):
    image = sliding(0)
    for buffer, step, message in (
        (TFHashedReplayBuffer(NUMBER, 3), np.int32([7]), "must have shape"),
        (TFHashedReplayBuffer(STACK, 3), image, "must have shape"),
        (TFHashedReplayBuffer(STACK, 1), image[None, ..., :1], "must have shape"),
        (PyHashedReplayBuffer(STACK, 9), image.T[None], "must have shape"),
        (PyHashedReplayBuffer(STACK, 9), image[None] / 255, "uint8 cannot hold"),
        (ReplayBuffer(STACK, 9), np.float32(image), "Convert it yourself"),
        (ReplayBuffer(NUMBER, 9, num_streams=3), np.int32(7), "must have shape"),
    ):
        with pytest.raises((InvalidStepError, tf.errors.InvalidArgumentError), match=message):
            add(buffer, step)
        assert buffer.size == 0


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


def test_a_bandit_can_have_ninety_thousand_streams(tmp_path):
    ours, restored = (TFHashedReplayBuffer(NUMBER, 90_000, 2) for _ in range(2))
    filled(ours, (tf.range(90_000) + t for t in range(3)))
    path = tf.train.Checkpoint(replay=ours).write(str(tmp_path / "ckpt"))
    tf.train.Checkpoint(replay=restored).read(path).assert_consumed()
    assert_same(restored.gather_all(), tf.range(90_000)[:, None] + [1, 2])
