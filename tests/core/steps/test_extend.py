"""`extend` and `episodes`. The property tests compare both with the oracle."""

import collections
import threading
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import (
    ArraySpec,
    ClosedError,
    InvalidArgumentError,
    InvalidStepError,
    Prioritized,
    RateLimiter,
    ReplayBuffer,
    ReplayTimeoutError,
)
from tests.helpers import (
    INT,
    assert_same,
    check,
    episode,
    everything,
    filled,
    mapped,
    snapshot_of,
    spec_like,
    stacked,
    trajectory_spec,
)

PAIR = {"a": INT, "b": ArraySpec((2,), np.uint8)}


def pairs(*outer):
    count = np.arange(np.prod(outer)).reshape(outer)
    return {"a": count, "b": np.stack([count % 256] * 2, -1)}


def test_real_frames_are_stored_as_a_loop_stores_them(seaquest):
    one, other = (ReplayBuffer(spec_like(seaquest[0]), 1000) for _ in range(2))
    assert one.extend(stacked(seaquest)).tolist() == list(range(len(seaquest)))
    assert_same(everything(one), everything(filled(other, seaquest)))
    assert one.stats().unique_frames == other.stats().unique_frames
    assert one.stats().bytes_used < 1.1 * other.stats().bytes_used
    check(one)


def test_colour_is_told_from_stacks_as_in_a_loop(colour_screens):
    buffer = ReplayBuffer(ArraySpec(colour_screens[0].shape, np.uint8), 999)
    buffer.extend(colour_screens[:200])
    assert buffer.stats().frame_references == 200
    assert_same(everything(buffer), np.asarray(colour_screens[:200]))


@pytest.mark.parametrize("length", [0, 1, 100_003])
def test_any_length_of_several_streams(length):
    buffer = ReplayBuffer(PAIR, 3 * 70_000, num_streams=3)
    keys = buffer.extend(steps := pairs(3, length))
    assert_same(keys, np.arange(3 * length, dtype=np.int64).reshape(length, 3).T)
    assert everything(buffer)["a"].tolist() == steps["a"][:, -70_000:].ravel().tolist()
    check(buffer)


def late(value):
    steps = pairs(2, 50_000)
    steps["b"][1, -1] = value
    return steps


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        (late(256), {}, "'b' must have dtype uint8; got int64 with the value 256"),
        (pairs(5), {}, r"T steps of 2 streams, field 'a' must have shape \(2, T\); got \(5,\)"),
        (pairs(5, 2), {}, r"must have shape \(2, T\)"),
        (pairs(2, 5), {"stream": 1}, r"T steps of 1 stream, field 'a' must have shape \(T\)"),
        ({"a": 1, "b": [1, 1]}, {"stream": 1}, r"must have shape \(T\); got \(\)"),
        (pairs(2, 5) | {"a": np.zeros((2, 4), int)}, {}, "'b' must .* 'a' has 4 steps"),
        ({"a": [[1], [2, 3]], "b": 0}, {}, "'a' must be an array"),
        ({"a": 0}, {}, "missing"),
        ([pairs(2)] * 3, {}, "got a list of steps.* np.stack"),
        (pairs(5), {"stream": 2}, "stream must be at most 1.* num_streams=2"),
        (pairs(2, 3), {"priorities": np.ones((3, 2))}, r"have the shape \(2, 3\)"),
        (pairs(2, 3), {"priorities": [[1, 1, 1], [1, 1, np.nan]]}, "must be finite"),
    ],
)
def test_a_refused_input_changes_nothing(steps, options, message):
    buffer = ReplayBuffer(PAIR, 20, num_streams=2, sampler=Prioritized())
    buffer.extend(pairs(2, 3))
    before = snapshot_of(buffer)
    with pytest.raises((InvalidStepError, InvalidArgumentError), match=message):
        buffer.extend(steps, **options)
    assert snapshot_of(buffer) == before


@pytest.mark.parametrize("pair", [collections.namedtuple("Pair", "a b")._make, tuple])
def test_as_many_steps_as_fields_are_not_taken_for_the_fields(pair):
    buffer = ReplayBuffer(pair([INT, INT]), 9)
    for kind in (pair, tuple, list):
        with pytest.raises(InvalidStepError, match="got a list of steps"):
            buffer.extend([kind([1, 2]), kind([3, 4])])
    buffer.extend(pair([[1, 3], [2, 4]]))
    assert everything(buffer)[0].tolist() == [1, 3]


def test_a_closed_buffer_and_a_uniform_one_refuse():
    with ReplayBuffer(INT, 9) as buffer, pytest.raises(InvalidArgumentError, match="Prioritized"):
        buffer.extend([1], priorities=1)
    with pytest.raises(ClosedError):
        buffer.extend([1])


@pytest.mark.parametrize("value", [np.ones(200, np.float64), np.array("ü" * 20_000, object)])
def test_it_converts_a_portion_at_a_time(value):
    dtype, length = (bytes, 2_000) if value.dtype == object else (np.float32, 100_000)
    buffer = ReplayBuffer(ArraySpec(value.shape, dtype), 100)
    steps = np.broadcast_to(value, (length, *value.shape))
    buffer.extend(steps[:999])  # Compiles.
    tracemalloc.start()
    buffer.extend(steps)  # 80 MB, once converted.
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6 and buffer.stats().steps_added == 999 + length


def test_it_keeps_in_step_with_a_rate_limiter():
    limiter = RateLimiter(10, samples_per_insert=1, tolerance=5, timeout=0.05)
    one, other = (ReplayBuffer(PAIR, 999, num_streams=2, rate_limiter=limiter) for _ in range(2))
    with pytest.raises(ReplayTimeoutError):
        one.extend(pairs(2, 50))
    with pytest.raises(ReplayTimeoutError):
        filled(other, [pairs(2)] * 50)
    assert len(one) == len(other) == 14
    assert one._core.limiter.counters.inserts == other._core.limiter.counters.inserts

    buffer = ReplayBuffer(INT, 999, rate_limiter=RateLimiter(10, samples_per_insert=1, tolerance=5))
    (writer := threading.Thread(target=buffer.extend, args=(np.arange(200),))).start()
    for drawn in range(2, 191, 2):
        buffer.sample(2)
        assert len(buffer) <= 10 + drawn + 5
    writer.join()
    assert everything(buffer).tolist() == list(range(200))


def test_it_is_an_op_inside_a_function():
    buffer = ReplayBuffer(PAIR, 99, num_streams=2, sampler=Prioritized(1))
    signature = {
        "a": tf.TensorSpec([2, None], tf.int64),
        "b": tf.TensorSpec([2, None, 2], tf.int64),
    }
    extend = tf.function(lambda steps: buffer.extend(steps, priorities=2.0), autograph=False)
    traced = extend.get_concrete_function(signature)
    assert traced.output_shapes.as_list() == [2, None] and len(buffer) == 0
    assert traced(mapped(tf.constant, pairs(2, 2))).numpy().tolist() == [[0, 2], [1, 3]]
    assert everything(buffer)["a"].tolist() == [0, 1, 2, 3] and buffer.stats().mean_priority == 2
    with pytest.raises(InvalidStepError, match="must have shape"):
        extend(pairs(3, 2))


def test_episodes_are_listed_at_once_and_read_in_turn():
    buffer = ReplayBuffer(trajectory_spec(), 9)
    filled(buffer, episode([1, 1]) + episode([2], first=10) + episode([3], first=20))
    episodes, again = buffer.episodes(), buffer.episodes()
    filled(buffer, episode([4, 4], first=30))  # It evicts the very first step.
    assert [one.observation.tolist() for one in episodes] == [[10, 11], [20, 21]]
    assert next(again).reward.tolist() == [2, 0]
    buffer.clear()
    assert list(again) == []
    with pytest.raises(InvalidArgumentError, match="episodes needs the fields"):
        ReplayBuffer(INT, 9).episodes()
