"""The ops give what NumPy gives, and need no Python for it."""

import ctypes
import functools
import threading
import zlib
from unittest.mock import Mock

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import (
    ArraySpec,
    Hindsight,
    InvalidArgumentError,
    Mixture,
    MonteCarlo,
    NotEnoughDataError,
    NStep,
    Prioritized,
    RateLimiter,
    ReplayBuffer,
    Uniform,
    Window,
)
from replay_tf.tf import ops
from replay_tf.tf.native import c_api, sample_op
from tests.core.sampling.test_hindsight import is_reached, walked
from tests.core.test_properties import random_spec, random_step, with_shared_leaves
from tests.helpers import (
    INT,
    STACK,
    assert_same,
    check,
    episode,
    filled,
    mapped,
    restore,
    sliding,
    snapshot_of,
    spec_like,
    trajectory_spec,
)
from tests.tf.test_mixture import VIEWS


def traced(function):
    return tf.function(function, autograph=False)


def as_numpy(nest):
    return mapped(lambda tensor: np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype), nest)


@pytest.fixture
def callbacks(monkeypatch):
    """Returns a list that grows with each call from an op into Python, for jobs made after this."""
    # On the main thread an op would call now and then, only to let signal handlers run.
    monkeypatch.setattr(sample_op, "threading", Mock(main_thread=lambda: Mock(ident=0)))
    calls, run = [], ops.run_callback
    monkeypatch.setattr(ops, "run_callback", lambda *given: calls.append(None) or run(*given))
    return calls


def random_source(seed, folder):
    """Returns a buffer or a mixture, its buffers, and their observations' spec."""
    random = np.random.default_rng(seed)
    spec = random_spec(random) if seed % 2 else STACK
    spec = with_shared_leaves(random, spec) if seed % 4 == 1 else spec
    history = [None, 2][seed % 4 == 2]
    samplers = [Uniform(), Prioritized(), Prioritized(1, lambda batch: 1 / batch)]
    buffers = [
        ReplayBuffer(
            trajectory_spec(spec),
            60,
            num_streams=2,
            sampler=samplers[random.integers(3)],
            codec=["auto", "auto", "zstd", "snappy", "none", zlib][random.integers(6)],
            history=history,
            max_bytes=[None, 3_000_000][random.integers(2)],
            directory=folder / str(number) if random.random() < 0.3 else None,
            seed=seed,
        )
        for number in range(1 + (seed % 3 == 0))
    ]
    return Mixture(buffers, [0.3, 0.7]) if buffers[1:] else buffers[0], buffers, spec


@pytest.mark.parametrize("seed", range(14))
def test_an_op_and_numpy_stay_in_step_whatever_happens_to_the_buffer(seed, tmp_path, monkeypatch):
    if seed >= 12:
        monkeypatch.setattr(c_api, "is_available", lambda: False)
    random = np.random.default_rng(seed)
    source, buffers, spec = random_source(seed, tmp_path / "ops")
    twin, twins, _ = random_source(seed, tmp_path / "numpy")
    views = [VIEWS[seed % len(VIEWS)], VIEWS[random.integers(len(VIEWS))]]
    samplers = {view: traced(functools.partial(source.sample, 5, view)) for view in views}
    update, compared = traced(source.update_priorities), 0
    graph = samplers[views[0]].get_concrete_function().graph
    assert ("ReplaySample" in {op.type for op in graph.get_operations()}) == (seed < 12)

    for turn in range(40):
        for pair in zip(buffers, twins):
            steps = [random_step(random, spec, 9 * turn + t) for t in range(random.integers(9))]
            stream, luck = int(random.integers(2)), random.random()
            for buffer in pair:
                for step in steps:
                    buffer.add_batch(step, stream=stream)
                if luck < 0.03:
                    buffer.clear()
                elif luck < 0.1:
                    restore(buffer, snapshot_of(buffer))
                elif luck < 0.3:
                    buffer.cut(stream)
        view = views[random.integers(2)]
        try:
            expected = twin.sample(5, view)
        except NotEnoughDataError as error:
            with pytest.raises(tf.errors.OpError) as raised:
                samplers[view]()
            assert str(error) in raised.value.message
            continue
        assert_same(as_numpy(samplers[view]()), expected)
        compared += 1
        keys = expected[1].keys
        if twin._core.is_prioritized:
            priorities = random.random(5)
            update(tf.constant(keys), tf.constant(priorities))
            twin.update_priorities(keys, priorities)
        if random.random() < 0.2:
            for one in (source, twin):
                one.update(keys, {"discount": np.float32(keys % 2)})

    assert compared > 15
    for buffer, other in zip(buffers, twins):
        check(buffer)
        assert buffer.stats().steps_sampled == other.stats().steps_sampled
        assert buffer.stats().mean_priority == other.stats().mean_priority


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampler": Prioritized()},
        {"history": 2, "codec": "zstd"},
        {"codec": "snappy", "max_bytes": 10**7},
        {"rate_limiter": RateLimiter(5, 1000, 10**6)},
        {"directory": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_no_view_calls_python_once_its_tables_exist(options, is_mixed, callbacks, tmp_path):
    options = {**options, "directory": tmp_path if "directory" in options else None}
    steps = [one._replace(observation=sliding(t)) for t, one in enumerate(episode([1] * 4) * 40)]
    buffer = filled(ReplayBuffer(trajectory_spec(STACK), 50, **options), steps[:100])
    source = Mixture([buffer, buffer], [0.5, 0.5]) if is_mixed else buffer

    @traced
    def learn():
        for view in VIEWS:
            _, info = source.sample(8, view)
            if "sampler" in options:
                source.update_priorities(info.keys, info.weights)

    iterator = iter(source.as_dataset(8, Window(2)))
    learn(), next(iterator)
    del callbacks[:]
    for step in steps[100:]:  # They evict every step twice, and fill and drop pages.
        buffer.add_batch(step)
        learn(), next(iterator)
    assert not callbacks


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized(beta=lambda: 1.0)])
def test_an_epoch_calls_no_python_after_its_first_batch(sampler, callbacks):
    steps = [one._replace(observation=sliding(t)) for t, one in enumerate(episode([1] * 4) * 10)]
    buffer = filled(ReplayBuffer(trajectory_spec(STACK), 50, sampler=sampler), steps)
    for view in VIEWS:
        iterator = iter(buffer.epochs(3, view))
        first_keys = next(iterator)[1].keys
        del callbacks[:]
        keys = np.concatenate([first_keys, *(info.keys for _, info in iterator)])
        assert not callbacks and sorted(keys) == sorted(buffer.starts(view))


def test_hindsight_calls_python_once_for_each_batch(callbacks):
    buffer, twin, view = walked(3, 8), walked(3, 8), Hindsight(is_reached)
    sample = traced(lambda: buffer.sample(16, view))
    for _ in range(3):
        del callbacks[:]
        assert_same(as_numpy(sample()), twin.sample(16, view))
    assert len(callbacks) == 1


@pytest.mark.tf_agents
def test_the_drop_ins_call_no_python(callbacks):
    from replay_tf import PyHashedReplayBuffer, TFHashedReplayBuffer

    for buffer in (PyHashedReplayBuffer(INT, 9), TFHashedReplayBuffer(INT, 1, 9)):
        filled(buffer, [[3], [4]])
        reads = [traced(functools.partial(buffer.get_next, size, 2)) for size in (None, 4)]
        reads.append(iter(buffer.as_dataset(4, 2)).get_next)
        reads[0]()
        del callbacks[:]
        for read in reads:
            assert tf.nest.flatten(read())[0].numpy().reshape(-1, 2)[0].tolist() == [3, 4]
        assert not callbacks


def test_large_batches_come_while_another_thread_keeps_the_gil(seaquest):
    buffer = filled(ReplayBuffer(spec_like(seaquest[0]), 999, sampler=Prioritized()), seaquest)

    def learn_until_closed():
        with pytest.raises(tf.errors.OpError, match="closed"):
            loop()

    def body(done):
        _, info = buffer.sample(64, NStep(3, 0.9))
        with tf.control_dependencies([buffer.update_priorities(info.keys, info.weights)]):
            return [done + 1]

    loop = traced(lambda: tf.while_loop(lambda _: True, body, [0])).get_concrete_function()
    buffer.sample(1, NStep(3, 0.9))
    (learner := threading.Thread(target=learn_until_closed)).start()
    batches = functools.partial(getattr, buffer._core.gate.state.counters, "batches_drawn")
    while batches() < 3:
        learner.join(0.01)
    # No Python code runs from the first of these calls to the last, so the GIL cannot change hands.
    sleep = functools.partial(ctypes.PyDLL(None).usleep, 300_000)
    before, _, after = map(functools.partial.__call__, [batches, sleep, batches])
    buffer.close()
    learner.join()
    assert after - before > 10


def test_a_waiting_add_goes_on_when_an_op_samples(callbacks, monkeypatch):
    monkeypatch.setattr("replay_tf.core.limiting.limiter._LONGEST_WATCH_SECONDS", 100)
    buffer = filled(ReplayBuffer(INT, 99, rate_limiter=RateLimiter(1, 2, 2, timeout=100)), [0, 1])
    sample = traced(lambda: buffer.sample(2))
    sample(), buffer.add_batch(2)
    (writer := threading.Thread(target=buffer.add_batch, args=(3,), daemon=True)).start()
    writer.join(0.2)
    assert len(buffer) == 3
    del callbacks[:]
    sample()
    writer.join(30)
    assert (len(buffer), callbacks) == (4, [])


def test_a_buffer_that_a_mixture_lists_twice_is_limited_as_one():
    buffer = filled(ReplayBuffer(INT, 9, rate_limiter=RateLimiter(1, 1, 10, timeout=0)), [0])
    mixture = Mixture([buffer, buffer], [0.5, 0.5])
    mixture.sample(6)
    with pytest.raises(tf.errors.OpError, match="could not sample"):
        traced(lambda: mixture.sample(6))()
    assert buffer.stats().steps_sampled == 6


def test_a_wait_s_timeout_holds_when_its_slices_move_among_threads(monkeypatch):
    monkeypatch.setattr("replay_tf.tf.native.sample_op.seconds_waited_since", lambda _: 0.1)
    buffer, slices = ReplayBuffer(INT, 9, rate_limiter=RateLimiter(timeout=0.45)), []
    draw = buffer._core.draw
    monkeypatch.setattr(buffer._core, "draw", lambda *given: slices.append(0) or draw(*given))
    threads = tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=16, use_per_session_threads=True
    )
    with tf.Graph().as_default(), tf.compat.v1.Session(config=threads) as session:
        iterator = tf.compat.v1.data.make_initializable_iterator(buffer.as_dataset(1))
        session.run(iterator.initializer)
        for _ in range(2):
            with pytest.raises(tf.errors.OpError, match="could not sample"):
                session.run(iterator.get_next())
    assert len(slices) == 10


@pytest.mark.parametrize("calls", [0, -5, 1.5])
def test_a_bad_number_of_parallel_calls_is_named(calls):
    with pytest.raises(InvalidArgumentError, match="num_parallel_calls"):
        ReplayBuffer(INT, 9).as_dataset(1, num_parallel_calls=calls)


@pytest.mark.parametrize("dtype", [np.float16, tf.bfloat16.as_numpy_dtype, np.float32, np.float64])
def test_returns_are_rounded_to_the_reward_s_dtype_as_numpy_rounds(dtype):
    random, real = np.random.default_rng(0), ArraySpec((), dtype)
    rewards = random.standard_normal((300, 2)) * 2.0 ** random.integers(-26, 15, (300, 1))
    rewards = np.concatenate([rewards, [[6e4, 6e4], [-0.0, -0.0], [np.inf, 1], [1, 2**-11]]])
    rewards = rewards.astype(dtype)
    buffer = ReplayBuffer(trajectory_spec()._replace(reward=real), 999)
    filled(buffer, (step for pair in rewards for step in episode(pair)))
    keys, wide = 3 * np.arange(len(rewards)), rewards.astype(np.float64)
    totals = wide[:, 0] + 0.5 * wide[:, 1]
    with np.errstate(over="ignore"):
        expected = totals.astype(dtype)
    summed = buffer.get(keys, NStep(2, 0.5))[0]
    assert_same(summed.next_time_step.reward, expected)
    assert np.isnan(summed.time_step.reward.astype(float)).all()
    assert (buffer.get(keys, MonteCarlo(0.5))[0].returns == expected).all()


@pytest.mark.parametrize(
    ("keys", "priorities", "cause"),
    [
        ([0, -1], [1.0, 1.0], "keys are never negative; got -1"),
        ([0, 1], [1.0, np.nan], "number 1 is nan"),
        ([0, 1], [[1.0], [2.0], [3.0]], r"expected 2 priorities; got the shape \(3, 1\)"),
        ([0.0, 1.0], [1.0, 1.0], "keys must be integers; got float32"),
    ],
)
def test_a_traced_update_names_what_is_wrong_and_changes_nothing(keys, priorities, cause):
    buffer = filled(ReplayBuffer(INT, 9, sampler=Prioritized()), [1, 2])
    before = snapshot_of(buffer)
    with pytest.raises(tf.errors.InvalidArgumentError, match=cause):
        traced(buffer.update_priorities)(tf.constant(keys), tf.constant(priorities))
    assert snapshot_of(buffer) == before


@pytest.mark.parametrize("priorities", [3, tf.constant(3.0), np.full((300, 2), 3, np.float16)])
def test_a_traced_update_takes_any_shapes_and_numbers_that_numpy_s_does(priorities, callbacks):
    buffer = filled(ReplayBuffer(INT, 999, sampler=Prioritized(1)), range(601))
    traced(lambda keys: buffer.update_priorities(keys, priorities))(
        tf.reshape(tf.range(600), (-1, 2))
    )
    assert not callbacks
    assert buffer.get([599, 600])[1].probabilities.tolist() == pytest.approx([3 / 1801, 1 / 1801])
