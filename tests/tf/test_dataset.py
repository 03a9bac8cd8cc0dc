import gc
import inspect
import itertools
import runpy
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import tensorflow as tf

import replay_tf
from replay_tf import (
    Episode,
    InvalidStepError,
    MonteCarlo,
    NotEnoughDataError,
    NStep,
    Prioritized,
    RateLimiter,
    ReplayBuffer,
    Step,
    Window,
)
from replay_tf.tf import shortcuts
from tests.helpers import (
    FLOAT,
    HAS_TF_AGENTS,
    INT,
    STACK,
    assert_same,
    episode,
    everything,
    filled,
    run_python,
    sliding,
    spec_like,
    stacked,
    trajectory_spec,
)

VIEWS = [Step(), Window(2), NStep(3, 0.9), MonteCarlo(0.9), Episode(9)]
DERIVED = [
    lambda dataset: dataset,
    lambda dataset: dataset.map(lambda items, _: items).unbatch().batch(2),
    lambda dataset: tf.data.Dataset.range(1).flat_map(lambda _: dataset),
]


def played():
    buffer = ReplayBuffer(trajectory_spec(STACK), 99, sampler=Prioritized(), history=2, seed=0)
    return filled(
        buffer, (s._replace(observation=sliding(s.observation)) for s in episode([1] * 6))
    )


@pytest.mark.parametrize("view", VIEWS)
def test_every_way_of_sampling_gives_the_same_batches_with_static_shapes(view):
    expected = played().sample(4, view)
    signature = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), expected)
    ways = [
        lambda b: next(b.batches(4, view)),
        lambda b: next(iter(b.as_dataset(4, view))),
        lambda b: next(iter(b.as_dataset(4, view).prefetch(2))),
        lambda b: next(iter(b.as_dataset(4, view).unbatch().batch(4))),
        lambda b: tf.function(lambda it: next(it))(iter(b.as_dataset(4, view))),
        lambda b: tf.function(lambda: b.sample(4, view))(),
        lambda b: tf.function(lambda keys: b.get(keys, view))(tf.constant(expected[1].keys)),
        lambda b: next(
            iter(
                tf.data.Dataset.from_generator(
                    lambda: b.batches(4, view), output_signature=signature
                )
            )
        ),
    ]
    for way in ways:
        assert_same(way(played()), expected)
    buffer = played()
    assert buffer.as_dataset(4, view).element_spec == signature
    assert buffer.sample_spec(view) == tf.nest.map_structure(
        lambda s: tf.TensorSpec(s.shape[1:], s.dtype), signature[0]
    )


def test_dicts_keep_their_fields_apart_whatever_their_order():
    buffer = filled(ReplayBuffer({"z": INT, "a": INT}, 9), [{"a": 1, "z": 2}])
    items, _ = next(iter(buffer.as_dataset(1)))
    assert (int(items["a"][0]), int(items["z"][0])) == (1, 2)


@pytest.mark.parametrize("calls", [None, 3])
def test_batches_that_are_kept_stay_as_they_were(seaquest, calls):
    buffer = filled(ReplayBuffer(spec_like(seaquest[0]), 2000), seaquest)
    dataset = buffer.as_dataset(64, Window(2), num_parallel_calls=calls).prefetch(2)
    kept = [
        (items.observation[1:], info)
        for number, (items, info) in zip(range(30), dataset)
        if number % 3
    ]
    for observations, info in kept:
        assert_same(
            observations[:, 1], np.stack([seaquest[key + 1].observation for key in info.keys[1:]])
        )


def test_autotune_is_accepted():
    buffer, auto = filled(ReplayBuffer(INT, 9), [3]), tf.data.AUTOTUNE
    batches = buffer.as_dataset(2, num_parallel_calls=auto).map(lambda x, _: x, auto).prefetch(auto)
    assert next(iter(batches)).numpy().tolist() == [3, 3]


@pytest.mark.parametrize("limiter", [None, RateLimiter()])
def test_a_batch_is_drawn_only_when_it_is_asked_for_even_after_a_map(limiter):
    buffer = filled(ReplayBuffer(INT, 9, rate_limiter=limiter), [3])
    iterator = iter(buffer.as_dataset(2).map(lambda items, _: items + 1))
    next(iterator)
    time.sleep(0.1)
    assert buffer.stats().steps_sampled == 2


@pytest.mark.parametrize("limiter", [None, RateLimiter()])
@pytest.mark.parametrize("calls", [None, 2])
def test_a_restored_iterator_draws_from_the_buffer_of_its_own_dataset(tmp_path, limiter, calls):
    def iterator_of(value):
        buffer = filled(ReplayBuffer(INT, 9, rate_limiter=limiter), [value])
        return iter(buffer.as_dataset(1, num_parallel_calls=calls).map(lambda x, _: x).take(9))

    saved, restored = iterator_of(3), iterator_of(5)
    next(saved)
    path = tf.train.Checkpoint(iterator=saved).write(str(tmp_path / "ckpt"))
    del saved
    gc.collect()
    tf.train.Checkpoint(iterator=restored).read(path).assert_consumed()
    values = [int(batch[0]) for batch in restored]
    read_ahead = values.count(3)  # The checkpoint holds those.
    assert read_ahead <= (calls or 0)
    assert values[read_ahead:] == [5] * (8 - read_ahead)


def test_a_dataset_made_before_any_data_recovers_once_there_is_some():
    buffer = ReplayBuffer(INT, 9)
    iterator, unused = iter(buffer.as_dataset(2)), iter(buffer.as_dataset(2).prefetch(2))
    with pytest.raises(tf.errors.OpError, match="have 0 steps, need 1"):
        next(iterator)
    buffer.add_batch(5)
    assert next(iterator)[0].numpy().tolist() == next(unused)[0].numpy().tolist() == [5, 5]


def test_keras_fits_on_batches():
    class Counting(tf.keras.Model):
        def call(self, items):
            return items

        def train_step(self, data):
            return {"total": tf.reduce_sum(data[0])}

    model, batches = Counting(), filled(ReplayBuffer(FLOAT, 9), [1.5]).batches(4)
    model.compile()
    assert inspect.isgenerator(batches)
    assert model.fit(batches, steps_per_epoch=2, verbose=0, shuffle=False).history["total"] == [6]


def test_batches_asked_too_early_recover_and_can_be_closed():
    buffer = ReplayBuffer(INT, 9)
    batches = buffer.batches(2)
    with pytest.raises(NotEnoughDataError):
        next(batches)
    buffer.add_batch(5)
    assert next(batches, [None])[0].tolist() == [5, 5]
    batches.close()
    assert list(batches) == []


@pytest.mark.parametrize("limiter", [None, RateLimiter()])
@pytest.mark.parametrize("derive", DERIVED)
def test_a_dataset_keeps_its_buffer_alive_and_no_longer(limiter, derive):
    buffer = filled(ReplayBuffer(INT, 9, rate_limiter=limiter), [1])
    dataset, core = derive(buffer.as_dataset(2)), weakref.ref(buffer._core)
    del buffer
    gc.collect()
    iterator = iter(dataset)
    del dataset
    gc.collect()
    assert tf.nest.flatten(next(iterator))[0].numpy().tolist() == [1, 1]
    del iterator
    gc.collect()
    assert core() is None


def test_a_v1_graph_keeps_its_buffer_alive_and_can_be_exported():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        dataset = filled(ReplayBuffer(INT, 9), [1]).as_dataset(2)
        items, _ = tf.compat.v1.data.make_initializable_iterator(dataset).get_next()
        del dataset
        gc.collect()
        session.run([op for op in session.graph.get_operations() if op.type == "MakeIterator"])
        assert session.run(items).tolist() == [1, 1]
        assert list(tf.compat.v1.train.export_meta_graph().collection_def) == ["iterators"]


def test_a_dataset_ends_where_it_should_when_ops_run_asynchronously():
    dataset = filled(ReplayBuffer(INT, 9), [1]).as_dataset(2).take(3)
    tf.config.experimental.set_synchronous_execution(False)
    try:
        count = len(list(itertools.islice(dataset, 50)))
    finally:
        tf.config.experimental.set_synchronous_execution(True)
    assert count == 3


def test_the_debug_mode_of_tf_data_gives_batches():
    code = """
        import tensorflow as tf, replay_tf
        from tests.helpers import HAS_TF_AGENTS, INT, filled
        tf.data.experimental.enable_debug_mode()
        datasets = [
            filled(replay_tf.ReplayBuffer(INT, 9, rate_limiter=limiter), [3]).as_dataset(1)
            for limiter in (None, replay_tf.RateLimiter())
        ]
        if HAS_TF_AGENTS:
            for kind in (replay_tf.PyHashedReplayBuffer, replay_tf.TFHashedReplayBuffer):
                for once in (False, True):
                    buffer = filled(kind(INT, 1), [3])
                    datasets.append(buffer.as_dataset(1, single_deterministic_pass=once))
        print(*(tf.nest.flatten(next(iter(one)))[0].numpy() for one in datasets))
    """
    assert run_python(code).split() == ["[3]"] * (6 if HAS_TF_AGENTS else 2)


@pytest.mark.parametrize("view", VIEWS)
def test_batches_are_the_same_where_tensorflow_lacks_the_private_names(view, monkeypatch):
    with monkeypatch.context() as hidden:
        hidden.setitem(sys.modules, "tensorflow.python.data.ops.map_op", None)
        plain = types.SimpleNamespace(**runpy.run_path(shortcuts.__file__))
    quick = played().as_dataset(4, view).take(3)
    monkeypatch.setattr("replay_tf.tf.datasets.shortcuts", plain)
    dataset = played().as_dataset(4, view).take(3)
    assert type(iter(dataset)) is type(iter(tf.data.Dataset.range(1))) is not type(iter(quick))
    assert dataset.element_spec == quick.element_spec
    assert_same(list(dataset), list(quick))


def test_a_pipeline_that_the_dataset_joins_keeps_its_autotuner():
    ours = filled(ReplayBuffer(INT, 9), [3]).as_dataset(2)
    pipeline = tf.data.Dataset.zip((tf.data.Dataset.range(9), ours))
    assert pipeline.options().autotune.enabled is None
    assert len(list(pipeline)) == 9


def test_a_compiled_step_can_be_fed_but_cannot_hold_our_ops():
    buffer = filled(ReplayBuffer(INT, 9), [3])
    step = tf.function(lambda items: tf.reduce_sum(items), jit_compile=True)
    assert int(tf.function(lambda it: step(next(it)[0]))(iter(buffer.as_dataset(2)))) == 6
    with pytest.raises(tf.errors.InvalidArgumentError, match="ReplaySample"):
        tf.function(lambda: buffer.sample(2), jit_compile=True)()


def test_a_traced_add_of_a_numpy_constant_adds_at_every_call():
    buffer = ReplayBuffer(STACK, 9)
    add = tf.function(lambda: buffer.add_batch(sliding(0)))
    assert [int(add()[0]) for _ in range(3)] == [0, 1, 2]
    assert_same(everything(buffer), stacked([sliding(0)] * 3))
    with pytest.raises(InvalidStepError, match=r"got \(8, 24, 24, 3\)"):
        tf.function(buffer.add_batch)(tf.zeros((8, *STACK.shape), tf.uint8))
    tf.function(buffer.clear)()
    assert len(buffer) == 0


def test_a_limited_dataset_waits_and_times_out_and_can_be_deleted_while_it_waits():
    buffer = ReplayBuffer(INT, 9, rate_limiter=RateLimiter(2, 1, tolerance=2, timeout=0.3))
    with pytest.raises(tf.errors.OpError, match="have 0 steps, need min_size=2"):
        next(iter(buffer.as_dataset(2)))
    buffer = ReplayBuffer(INT, 9, rate_limiter=RateLimiter(2, 1, tolerance=2, timeout=1000))
    iterator = iter(buffer.as_dataset(2).prefetch(2))
    threading.Timer(0.3, filled, (buffer, [4, 4])).start()
    assert next(iterator)[0].numpy().tolist() == [4, 4]
    time.sleep(0.2)
    del iterator  # Its thread is waiting for the next batch, and would for 1000 s.
    threading.Timer(0.3, buffer.close).start()
    with pytest.raises(tf.errors.OpError, match="closed"):
        next(iter(buffer.as_dataset(2).prefetch(2)))


def test_deleting_an_iterator_whose_calls_compete_waits_for_no_timeout():
    # In a process of its own, which can be ended if the deletion hangs.
    code = """
        import faulthandler, time, tensorflow as tf, replay_tf
        from tests.helpers import INT, filled
        parallel = lambda buffer: buffer.as_dataset(2, num_parallel_calls=4)
        interleaved = lambda buffer: tf.data.Dataset.range(4).interleave(
            lambda _: buffer.as_dataset(2), 4, num_parallel_calls=4, deterministic=False
        )
        for make in [parallel] * 15 + [interleaved] * 2:  # Which call wins is down to chance.
            limiter = replay_tf.RateLimiter(1, 1, tolerance=2, timeout=1000)
            buffer = filled(replay_tf.ReplayBuffer(INT, 9, rate_limiter=limiter), [4])
            iterator = iter(make(buffer))
            faulthandler.dump_traceback_later(30, exit=True)
            for _ in range(3):
                next(iterator)
                filled(buffer, [4, 4])
            time.sleep(0.05)
            del iterator
            print("deleted", flush=True)
    """
    assert run_python(code) == "deleted\n" * 17


def test_a_limited_dataset_counts_each_batch_once():
    buffer = filled(ReplayBuffer(INT, 9, rate_limiter=RateLimiter(1, 1, 6, timeout=0.2)), [4])
    iterator = iter(buffer.as_dataset(2, num_parallel_calls=4))
    assert [next(iterator)[0].numpy().tolist() for _ in range(3)] == [[4, 4]] * 3
    with pytest.raises(tf.errors.OpError, match="could not sample"):
        next(iterator)
    assert buffer.stats().steps_sampled == 6


def test_mirrored_strategy_gives_each_replica_its_part():
    code = """
        import tensorflow as tf, replay_tf
        (cpu,) = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        buffer = replay_tf.ReplayBuffer(tf.TensorSpec([], tf.int32), 9)
        buffer.add_batch(3)
        dataset = buffer.as_dataset(4)
        for spread in (
            strategy.experimental_distribute_dataset(dataset),
            strategy.distribute_datasets_from_function(lambda _: dataset),
        ):
            total = tf.function(lambda it: strategy.run(tf.reduce_sum, (next(it)[0],)))
            print(*(int(part) for part in total(iter(spread)).values))
    """
    assert run_python(code).split() == ["6", "6", "12", "12"]


@pytest.mark.parametrize("traced", [False, True])
def test_summaries_hold_the_stats(tmp_path, traced):
    buffer = filled(ReplayBuffer(STACK, 9), map(sliding, range(4)))
    _, info = buffer.sample(50)
    write = lambda: replay_tf.write_summaries(buffer, 7)  # noqa: E731
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        (tf.function(write) if traced else write)()
    writer.close()
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    values = {v.tag: float(tf.make_ndarray(v.tensor)) for e in events for v in e.summary.value}
    assert (values["replay/steps"], values["replay/references_per_frame"]) == (4, 2)
    ages = 3 - info.keys
    assert values["replay/mean_sample_age"] == pytest.approx(ages.mean())
