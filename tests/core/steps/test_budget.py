"""Whatever counts against `max_bytes` can shrink, so the budget goes to steps."""

import itertools

import numpy as np
import pytest

from replay_tf import ActorHub, ArraySpec, MonteCarlo, NStep, Prioritized, ReplayBuffer
from replay_tf.core.snapshots.stream import Snapshot
from tests.helpers import (
    INT,
    assert_same,
    check,
    episode,
    everything,
    filled,
    frame,
    restore,
    snapshot_of,
    trajectory_spec,
)

CARTPOLE = trajectory_spec(ArraySpec((4,), np.float32))
ROW_BYTES, TREE_BYTES, RETURN_BYTES = 37, 9.2, 16
BUDGET = 4_000_000


def cartpole_steps(count):
    kinds = (
        np.int32,
        lambda x: np.full(4, x, np.float32),
        np.int32,
        tuple,
        np.int32,
        np.float32,
        np.float32,
    )
    one = [CARTPOLE._make(kind(x) for kind, x in zip(kinds, step)) for step in episode([1] * 19)]
    return itertools.islice(itertools.cycle(one), count)


@pytest.mark.long
def test_tables_cost_only_the_steps_that_they_need_and_go_when_unused():
    buffer = filled(ReplayBuffer(CARTPOLE, 10**6, max_bytes=BUDGET), cartpole_steps(150_000))
    alone = len(buffer)
    for _ in range(5):
        for gamma in (0.9, 0.99):
            buffer.sample(32, MonteCarlo(gamma))
        filled(buffer, cartpole_steps(2000))
        assert len(buffer) > 0.85 * BUDGET / (ROW_BYTES + TREE_BYTES + 2 * RETURN_BYTES)
        assert buffer.stats().bytes_used <= BUDGET
    assert len(filled(buffer, cartpole_steps(160_000))) > 0.95 * alone


def test_a_draw_makes_room_for_its_tables_at_once_and_get_evicts_nothing():
    buffer = filled(ReplayBuffer(CARTPOLE, 10**6, max_bytes=200_000), cartpole_steps(9000))
    keys = buffer.starts(MonteCarlo(1))
    for part in np.array_split(keys, 3):
        assert buffer.get(part, MonteCarlo(1))[0].returns.tolist() == (19 - part % 20).tolist()
    for view in (MonteCarlo(1), NStep(3, 1)):
        buffer.sample(1, view)
        assert 170_000 < buffer.stats().bytes_used <= 200_000


@pytest.mark.long
@pytest.mark.parametrize("streams", [8, 500])
def test_one_busy_stream_among_idle_ones_gets_tables_for_its_steps_alone(streams):
    buffer = ReplayBuffer(CARTPOLE, 10**9, num_streams=streams, max_bytes=BUDGET)
    for t, one in enumerate(cartpole_steps(100_000)):
        buffer.add_batch(one, stream=0 if t % 100 else t // 100 % streams)
        if t % 5000 == 99:
            buffer.sample(32, NStep(3, 0.99))
    assert len(buffer) > 0.75 * BUDGET / (ROW_BYTES + TREE_BYTES)
    assert buffer.stats().bytes_used <= BUDGET
    check(buffer)


@pytest.mark.parametrize("streams", [1, 8])
def test_a_restore_into_the_same_budget_loses_nothing_and_draws_the_same(streams):
    saved, restored = (
        ReplayBuffer(INT, 10**6, num_streams=streams, sampler=Prioritized(), max_bytes=100_000)
        for _ in range(2)
    )
    for t in range(7000):
        saved.add_batch(t, stream=t % streams)
        if t > 5000 and t % 20 == 0:
            saved.sample(1)
            assert_same(restore(restored, snapshot_of(saved)).sample(9), saved.sample(9))
            assert len(restored) == len(saved) < t


def test_the_draws_from_uneven_streams_are_repeated_after_a_restore():
    def new():
        return ReplayBuffer(INT, 9999, num_streams=3, sampler=Prioritized(), seed=0)

    def play(buffer):
        for t in range(700):
            buffer.add_batch(t, stream=max(t % 20 - 17, 0), priorities=t % 7 + 1)
            if t % 70 == 0:
                yield buffer.sample(9)[1].keys.tolist()

    saved = new()
    assert list(play(saved))
    restored = restore(new(), snapshot_of(saved))
    assert list(play(restored)) == list(play(saved))


@pytest.mark.long
def test_a_restore_into_a_smaller_budget_shrinks_the_index():
    spec, count = ArraySpec((32, 32), np.uint8), 100_000
    images = np.zeros((count, 1024), np.uint8)
    images[:, :4] = np.arange(count, dtype="<i4")[:, None].view(np.uint8)
    images = images.reshape(count, *spec.shape)
    data = snapshot_of(filled(ReplayBuffer(spec, count), images))
    fresh = filled(ReplayBuffer(spec, count, max_bytes=4.5e6), images)
    restored = restore(ReplayBuffer(spec, count, max_bytes=4.5e6), data)
    for added in (images[:0], images[:20_000]):
        filled(restored, added)
        assert 0.8 * len(fresh) < len(restored) < count
        assert restored.stats().bytes_used <= 4.5e6
        assert_same(everything(restored), np.concatenate([images, added])[-len(restored) :])
    check(restored)


def test_a_restore_into_a_budget_smaller_than_its_references_encodes_anew(colour_screens):
    spec, screens = ArraySpec(colour_screens[0].shape, np.uint8), colour_screens[:3000]
    data = snapshot_of(filled(ReplayBuffer(spec, 9999), screens))
    fresh = filled(ReplayBuffer(spec, 9999, max_bytes=700_000), screens)
    restored = restore(ReplayBuffer(spec, 9999, max_bytes=700_000), data)
    assert len(restored) > 0.8 * len(fresh) and restored.stats().bytes_used <= 700_000
    assert_same(everything(restored), screens[-len(restored) :])
    check(restored)


@pytest.mark.parametrize(("writers", "budget", "count"), [(32, 1e7, 6400), (1, 4e5, 1000)])
def test_actors_get_as_much_out_of_a_budget_as_add_batch(colour_screens, writers, budget, count):
    spec, parts = ArraySpec(colour_screens[0].shape, np.uint8), colour_screens[:count]
    parts = parts.reshape(-1, writers, *spec.shape).swapaxes(0, 1)  # Each sees the whole game.
    parts = np.concatenate([parts, parts[:, :, ::-1]], axis=1)
    direct, fed = (ReplayBuffer(spec, 10**6, num_streams=writers, max_bytes=budget) for _ in "ab")
    with ActorHub(fed) as hub:
        ends = [hub.writer(stream) for stream in range(writers)]
        for turn in np.array_split(parts, 4, axis=1):
            for stream, (writer, screens) in enumerate(zip(ends, turn)):
                for screen in screens:
                    direct.add_batch(screen, stream=stream)
                filled(writer, screens).flush()
                assert fed.stats().bytes_used <= budget
        for writer in ends:
            writer.close()
    assert len(direct) < 2 * count and len(fed) > 0.8 * len(direct)
    positions, streams = np.divmod(fed.starts()[::7], writers)
    assert_same(fed.get(fed.starts()[::7])[0], parts[streams, positions])
    check(fed)


def test_a_save_under_way_keeps_its_steps_while_the_index_shrinks():
    spec = trajectory_spec(ArraySpec((16, 32), np.uint8))
    steps = [s._replace(observation=frame(t, (16, 32))) for t, s in enumerate(episode([1]) * 900)]
    buffer = filled(ReplayBuffer(spec, 9999, max_bytes=150_000), steps)
    expected, snapshot = everything(buffer), Snapshot(*buffer._core.get_state())
    for gamma in np.linspace(0, 1, 8):
        buffer.sample(1, MonteCarlo(gamma))
    assert 100 < len(buffer) < 0.6 * len(expected.action)
    assert_same(everything(restore(ReplayBuffer(spec, 9999), b"".join(snapshot))), expected)


def test_wide_adds_reuse_their_memory_but_not_that_of_a_save_under_way():
    spec, streams = ArraySpec((256,), np.float32), 1100
    rows = np.random.default_rng(0).random((9, streams, 256), np.float32)
    buffer = filled(ReplayBuffer(spec, streams, num_streams=streams), rows[:4])
    snapshot = Snapshot(*buffer._core.get_state())
    assert_same(everything(filled(buffer, rows[4:])), rows[8])
    assert_same(everything(restore(buffer, b"".join(snapshot))), rows[3])


def test_a_stream_that_stops_pins_no_rows_of_the_others():
    spec, streams = ArraySpec((256,), np.float32), 64
    buffer = ReplayBuffer(spec, 40 * streams, num_streams=streams)
    rows = np.random.default_rng(0).random((80, streams, 256), np.float32)
    filled(buffer, rows[:40])
    for stream in range(1, streams):
        for row in rows[40:, stream]:
            buffer.add_batch(row, stream=stream)
    assert buffer.stats().bytes_used < 1.6 * 40 * streams * spec.nbytes
    assert_same(everything(buffer), np.concatenate([rows[:40, 0], *rows[40:, 1:].swapaxes(0, 1)]))
    check(buffer)
