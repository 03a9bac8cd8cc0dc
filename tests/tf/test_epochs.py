import gc
import weakref
import zlib

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import (
    Chunk,
    ClosedError,
    Episode,
    Hindsight,
    InvalidArgumentError,
    MonteCarlo,
    NStep,
    Prioritized,
    RateLimiter,
    ReplayBuffer,
    ReplayTimeoutError,
    Sequence,
    Step,
    Uniform,
    Window,
)
from replay_tf.tf.native import c_api
from tests.core.sampling.test_hindsight import is_reached, walked
from tests.core.test_properties import random_step
from tests.helpers import INT, STACK, assert_same, filled, stacked, step, trajectory_spec
from tests.oracle import Oracle

VIEWS = [
    Step(),
    Window(3),
    NStep(2, 0.5),
    MonteCarlo(0.5),
    Episode(4),
    Sequence(2, burn_in=2, stride=2),
    Chunk({"observation": [-1, 0], "action": range(3)}),
]


def counting(steps, capacity=99, **options):
    return filled(ReplayBuffer(INT, capacity, seed=0, **options), range(steps))


def values(dataset):
    return [items.numpy().tolist() for items, _ in dataset]


@pytest.mark.parametrize("seed", range(21))
def test_each_start_comes_once_unless_it_is_evicted_first(seed, monkeypatch):
    # From seed 14 on, Python reads the batches: there is no native op, or no compiled codec.
    codec = zlib if seed >= 14 and seed % 2 else "auto"
    if seed >= 14 and codec == "auto":
        monkeypatch.setattr(c_api, "is_available", lambda: False)
    random, view = np.random.default_rng(seed), VIEWS[seed % 7]
    sampler, history = [(Uniform(), None), (Prioritized(), 2)][seed // 7 % 2]
    buffer = ReplayBuffer(
        trajectory_spec(STACK),
        120,
        num_streams=2,
        sampler=sampler,
        codec=codec,
        history=history,
        seed=seed,
    )
    oracle = Oracle(2, 60, history)

    def add(count):
        for t in range(count):
            stream, one = int(random.integers(2)), random_step(random, STACK, t)
            buffer.add_batch(one, stream=stream), oracle.add(stream, one)
            if random.random() < 0.03:
                buffer.cut(stream), oracle.cut(stream)

    add(150)
    dataset = buffer.epochs(4, view)
    for adds_per_batch in (0, 5):
        listed, seen, sizes = set(oracle.items(view)), [], []
        for items, info in dataset:
            keys, current = info.keys.numpy().tolist(), oracle.items(view)
            assert_same(items, stacked([current[key] for key in keys]))
            assert (info.weights.numpy() == 1).all()
            np.testing.assert_allclose(info.probabilities, 1 / len(listed), 1e-6)
            seen, sizes = seen + keys, [*sizes, len(keys)]
            add(adds_per_batch)
        assert len(seen) == len(set(seen)) and set(sizes[:-1]) == {4}
        assert listed & set(oracle.items(view)) <= set(seen) <= listed


def test_each_epoch_has_an_order_of_its_own_which_follows_the_seed():
    first, second = values(counting(20).epochs(20, count=2))
    assert sorted(first) == sorted(second) == list(range(20)) and first != second
    assert values(counting(20).epochs(20, count=2)) == [first, second]


def test_the_remainder_is_short_or_dropped_and_no_batch_spans_two_epochs():
    buffer = counting(5)
    ragged, even = (
        buffer.epochs(2, count=2, shuffle=False, drop_remainder=drop) for drop in (False, True)
    )
    assert values(ragged) == [[0, 1], [2, 3], [4]] * 2 and values(even) == [[0, 1], [2, 3]] * 2
    assert [one.element_spec[0].shape.as_list() for one in (ragged, even)] == [[None], [2]]


def test_iterators_are_independent_and_each_epoch_lists_anew():
    buffer = counting(0, 4)
    dataset = buffer.epochs(2, count=2, shuffle=False)
    assert values(dataset) == []
    filled(buffer, range(4))
    one, other = iter(dataset), iter(dataset)
    assert values([next(one), next(other)]) == [[0, 1]] * 2
    filled(buffer, range(4, 7))
    assert values(one) == [[3], [3, 4], [5, 6]]
    buffer.clear()
    assert values(other) == []


def test_it_is_read_inside_a_function_whatever_the_priorities_and_the_limiter():
    buffer = counting(10, sampler=Prioritized(), rate_limiter=RateLimiter(50, timeout=0))
    buffer.update_priorities(range(10), 0)

    @tf.function
    def total():
        return buffer.epochs(3, count=2).reduce(0, lambda sum, batch: sum + tf.reduce_sum(batch[0]))

    assert total() == 90
    buffer.add_batch(10)
    assert total() == 110


def test_hindsight_relabels_a_short_last_batch_too():
    view = Hindsight(is_reached, strategy="final", share=1.0)
    buffer = walked(3, 4)
    batches = [items for items, _ in buffer.epochs(5, view, shuffle=False)]
    rewards = [one.next_time_step.reward.numpy().tolist() for one in batches]
    assert rewards == [[0, 0, 1, 0, 0], [0, 1]]


def test_a_batch_that_fails_gives_the_rate_limiter_no_samples_back():
    buffer = walked(9, rate_limiter=RateLimiter(1, 1, tolerance=12, timeout=0))
    with pytest.raises(ReplayTimeoutError):
        for _ in range(99):
            buffer.sample(1)
    with pytest.raises(Exception, match="division by zero"):
        values(buffer.epochs(5, Hindsight(lambda *_: 1 / 0)))
    with pytest.raises(ReplayTimeoutError):
        buffer.sample(1)


def test_a_saved_iterator_goes_on_where_it_stood(tmp_path):
    dataset = counting(10).epochs(4)
    iterator, restored = iter(dataset), iter(dataset)
    next(iterator)
    path = tf.train.Checkpoint(iterator=iterator).write(tmp_path / "ckpt")
    tf.train.Checkpoint(iterator=restored).read(path)
    rest = values(iterator)
    assert values(restored) == rest and list(map(len, rest)) == [4, 2]


@pytest.mark.parametrize("view", [MonteCarlo(0.9), Sequence(4)], ids=str)
def test_an_epoch_s_tables_fit_the_budget(view):
    buffer = ReplayBuffer(trajectory_spec(INT), 10**6, num_streams=100, max_bytes=2_000_000)
    for t in range(1000):
        one = step(np.int32(t), t % 10 and 1 + (t % 10 == 9))
        buffer.add_batch(stacked([one] * 100))
    assert len(buffer) < 100_000
    keys = [info.keys for _, info in buffer.epochs(4096, view, shuffle=False)]
    assert buffer.stats().bytes_used <= 2_000_000
    assert_same(np.concatenate(keys), buffer.starts(view))


def test_the_dataset_keeps_the_steps_alive_and_no_longer_than_itself():
    buffer = counting(3)
    core, dataset = weakref.ref(buffer._core), buffer.epochs(3, shuffle=False)
    del buffer
    gc.collect()
    assert values(dataset) == [[0, 1, 2]]
    core().close()
    with pytest.raises(tf.errors.OpError, match=ClosedError.__name__):
        values(dataset)
    del dataset
    gc.collect()
    assert core() is None


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"count": None}, "count must be a whole number"),
        ({"count": -1}, "count must be at least 0"),
        ({"shuffle": "no"}, "shuffle must be True or False"),
        ({"shuffle": np.array([1, 2])}, "shuffle must be True or False"),
        ({"view": 3}, "view must be one of"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        counting(3).epochs(**{"batch_size": 2, **arguments})
