import math

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import (
    InvalidArgumentError,
    NotEnoughDataError,
    NStep,
    Prioritized,
    ReplayBuffer,
    Step,
    Uniform,
    Window,
)
from replay_tf.actors.chunks import ChunkDecoder, ChunkEncoder
from replay_tf.core.sampling.distribution import Distribution
from replay_tf.core.state import State
from tests.helpers import INT, check, episode, filled, stacked, step, trajectory_spec


def with_priorities(priorities, alpha=1, beta=1):
    buffer = ReplayBuffer(INT, len(priorities), sampler=Prioritized(alpha, beta), seed=0)
    filled(buffer, range(len(priorities))).update_priorities(buffer.starts(), priorities)
    return buffer


def chances(buffer):
    return buffer.get(buffer.starts())[1].probabilities


def test_probabilities_and_weights():
    _, info = with_priorities([1, 2, 3, 4]).sample(10)
    assert sorted(info.keys) == [0, 1, 1, 2, 2, 2, 3, 3, 3, 3]  # One from each tenth of the total.
    np.testing.assert_allclose(info.probabilities, (info.keys + 1) / 10)
    np.testing.assert_allclose(info.weights, 1 / (info.keys + 1))


def test_every_place_in_a_batch_sees_every_share_of_the_total_equally_often():
    buffer = with_priorities([1] * 1000)
    quarters = np.stack([buffer.sample(4)[1].keys // 250 for _ in range(2000)])
    assert (np.sort(quarters) == np.arange(4)).all()
    _, counts = np.unique(quarters, axis=0, return_counts=True)
    chi_square = ((counts - 2000 / 24) ** 2 / (2000 / 24)).sum()
    assert len(counts) == 24 and chi_square < 23 + 4 * math.sqrt(2 * 23)


def test_a_schedule_is_asked_for_each_batch():
    beta = tf.Variable(0.0)
    buffer = with_priorities([1, 3], beta=lambda: beta)
    assert buffer.sample(4)[1].weights.tolist() == [1] * 4
    beta.assign(1)
    _, info = buffer.sample(4)
    np.testing.assert_allclose(info.weights[np.argsort(info.keys)], [1, 1 / 3, 1 / 3, 1 / 3])


def test_a_schedule_that_takes_a_step_gets_the_count_of_batches_also_after_a_load(tmp_path):
    sampler = Prioritized(1, tf.keras.optimizers.schedules.PolynomialDecay(0.0, 2, 1.0))
    buffer = with_priorities([1, 4], beta=sampler.beta)
    assert buffer.sample(5)[1].weights.min() == 0.5
    buffer.save(tmp_path / "file")
    assert ReplayBuffer.load(tmp_path / "file", sampler=sampler).sample(5)[1].weights.min() == 0.25


@pytest.mark.parametrize("capacity", [1, 2, 3, 8, 9])
def test_every_step_of_a_tiny_buffer_is_reachable(capacity):
    buffer = filled(ReplayBuffer(INT, capacity, sampler=Prioritized()), range(20))
    assert set(buffer.sample(50)[0]) == set(range(20 - capacity, 20))


def test_a_huge_priority_on_a_step_that_is_not_yet_a_start_is_not_drawn():
    buffer = filled(
        ReplayBuffer(trajectory_spec(), 200, sampler=Prioritized(1)), map(step, range(200))
    )
    buffer.update_priorities([199], [1e6])
    _, info = buffer.sample(64, NStep(20, 0.9))
    assert info.keys.max() < 180
    np.testing.assert_allclose(info.probabilities, 1 / 180)


def test_a_million_updates_leave_the_total_exact_and_zeros_undrawn():
    random, priorities = np.random.default_rng(0), np.ones(1000)
    buffer = with_priorities(priorities)
    for _ in range(2000):
        keys = random.choice(1000, 500, replace=False)
        priorities[keys] = 10 ** random.uniform(-8, 8, 500) * (random.random(500) < 0.7)
        buffer.update_priorities(keys, priorities[keys])
        assert priorities[buffer.sample(16)[1].keys].all()
    total = buffer._core.with_tables(State.total_weight, buffer._core.plan(None))
    assert total == pytest.approx(math.fsum(priorities), rel=1e-12)
    check(buffer)


def test_the_mean_priority_keeps_no_trace_of_those_that_have_left():
    buffer = with_priorities([3e38, 1e-300, 0.1, 5e-324])
    assert buffer.stats().mean_priority == 3e38 / 4
    buffer.add_batch(4, priorities=0.3)
    assert buffer.stats().mean_priority == pytest.approx(0.1, rel=1e-15)
    buffer.update_priorities([2, 4], [0, -0.0])
    assert buffer.stats().mean_priority == pytest.approx(1e-300 / 4, rel=1e-15, abs=0)


def test_sixteen_views_in_turn_keep_their_tables_and_more_get_one_warning(monkeypatch, caplog):
    buffer, built = with_priorities([1] * 99), []
    new_tree = Distribution._new_tree
    monkeypatch.setattr(Distribution, "_new_tree", lambda *a: built.append(a) or new_tree(*a))
    for n in [*range(1, 17)] * 3:
        buffer.sample(2, Window(n))
    assert (len(built), caplog.text) == (16, "")
    for n in [*range(1, 19)] * 2:
        assert (np.diff(buffer.sample(2, Window(n))[0]) == 1).all()
    assert caplog.text.count("More than 16 views") == 1


@pytest.mark.parametrize("budget", [None, 1.2e6])
def test_streams_that_get_bursts_in_turn_seldom_rebuild_the_tree(budget, monkeypatch):
    buffer = ReplayBuffer(INT, 10**8, num_streams=256, sampler=Prioritized(), max_bytes=budget)
    visited, new_tree = [], Distribution._new_tree
    monkeypatch.setattr(
        Distribution, "_new_tree", lambda *a: visited.append(len(buffer)) or new_tree(*a)
    )
    encoder = ChunkEncoder(buffer._core.options)
    for t in range(64):
        encoder.add([t])
    burst = ChunkDecoder(buffer._core.options).decode(encoder.take())
    for turn in range(2000):
        buffer._core.add_encoded(turn % 256, burst)
        buffer.sample(1)
    assert sum(visited) < 20 * 64 * 2000
    assert len(buffer) > 0.6 * min(64 * 2000, (budget or math.inf) / (13 + 9.2))


def test_evicted_keys_are_ignored_and_counted():
    buffer = with_priorities([1, 1])
    buffer.add_batch(2)
    buffer.update_priorities([0, 1], [50, 3])
    assert buffer.stats().ignored_priority_updates == 1
    assert (chances(buffer).tolist(), buffer.stats().max_priority) == ([0.75, 0.25], 3)


@pytest.mark.parametrize("bad", [[5, math.nan], [5, math.inf], [5, -1], [5], ["a", "b"]])
def test_bad_priorities_change_nothing(bad):
    buffer = with_priorities([1, 3])
    with pytest.raises(InvalidArgumentError, match="priorities"):
        buffer.update_priorities([0, 1], bad)
    assert chances(buffer).tolist() == [0.25, 0.75]


def test_the_last_of_duplicate_keys_wins_and_new_steps_get_the_largest_so_far():
    buffer = with_priorities([1, 1, 1])
    buffer.update_priorities([1, 1, 2], [6, 1, 1])
    buffer.add_batch(3)
    assert chances(buffer).tolist() == [0.125, 0.125, 0.75]


@pytest.mark.parametrize("alpha", [0, 1])
def test_nothing_is_drawn_when_every_priority_is_zero(alpha):
    with pytest.raises(NotEnoughDataError, match="priority above 0"):
        with_priorities([0, 0], alpha).sample(1)


def test_boundary_steps_have_no_priority():
    buffer = filled(ReplayBuffer(trajectory_spec(), 9, sampler=Prioritized()), episode([1, 1]))
    buffer.update_priorities([2], [9])
    assert chances(buffer).tolist() == [0.5, 0.5, 0]


def test_priorities_can_be_updated_in_a_function():
    buffer = with_priorities([1, 1])
    tf.function(buffer.update_priorities)(tf.constant([0], tf.int64), tf.constant([3.0]))
    assert chances(buffer).tolist() == [0.75, 0.25]
    with pytest.raises(InvalidArgumentError, match="sampler=Prioritized"):
        ReplayBuffer(INT, 2).update_priorities([0], [1])


@pytest.mark.parametrize("view", [Step(), Window(3), NStep(3, 0.9)])
@pytest.mark.parametrize("sampler", [Uniform(), Prioritized(0.7)])
def test_draws_come_as_often_as_their_probabilities_say(sampler, view):
    buffer = ReplayBuffer(trajectory_spec(), 60, num_streams=2, sampler=sampler, seed=1)
    for one in episode([0] * 8) * 5:
        buffer.add_batch(stacked([one, one]))
    if sampler != Uniform():
        buffer.update_priorities(buffer.starts(), np.arange(60) % 7 + 1)
    keys = buffer.starts(view)
    expected = buffer.get(keys, view)[1].probabilities * 40_000
    drawn = np.concatenate([buffer.sample(8, view)[1].keys for _ in range(5000)])
    counts, possible = np.bincount(drawn, minlength=keys.max() + 1)[keys], expected > 0
    assert counts[possible].sum() == 40_000
    chi_square, freedom = (
        ((counts - expected)[possible] ** 2 / expected[possible]).sum(),
        possible.sum() - 1,
    )
    assert chi_square < freedom + 4 * math.sqrt(2 * freedom)
