"""What test_cluster.py runs for the learner's side, in the same cluster as scenarios.py."""

import concurrent.futures
import contextlib
import copy
import gc
import pickle
import tempfile
import threading
import time
import weakref
from unittest import mock

import numpy as np
import pytest

import replay_tf
from replay_tf import (
    Hindsight,
    InvalidArgumentError,
    Mixture,
    MonteCarlo,
    NStep,
    Prioritized,
    RateLimiter,
    ReplayBuffer,
    Sequence,
)
from replay_tf.actors.ray import prefetching
from replay_tf.tf.native import sample_op
from tests.actors.ray import ratio
from tests.actors.ray.scenarios import SPEC, steps, stuck, twins, until, warnings_logged
from tests.helpers import INT, ROOT, assert_same, episode, filled, sliding, trajectory_spec


def prefetched(buffer, view=None, batch_size=8):
    """Samples until batches come from a queue, and the next fetch has been made too."""

    def has_batches_left():
        buffer.sample(batch_size, view)
        return any(queue.can_give(batch_size) for queue in buffer._core.gate.queues.values())

    for _ in range(1000):
        if has_batches_left():
            return buffer._core._prefetcher.join()
    raise AssertionError("nothing was drawn ahead")


def prefetched_batches_are_exact_and_need_neither_python_nor_a_call_each(cluster):
    import tensorflow as tf

    sharded, single = twins(Prioritized(0.7, 0.5))
    view = NStep(2, 0.5)
    iterator = iter(sharded.as_dataset(16, view))

    @tf.function(autograph=False)
    def read(count):
        def read_one(done):
            _, info = next(iterator)
            with tf.control_dependencies([sharded.update_priorities(info.keys, info.keys % 5 + 1)]):
                return [done + 1]

        return tf.while_loop(lambda done: done < count, read_one, [0])

    read(tf.constant(300))
    group, answer = sharded._core._group, sample_op.SampleJob.answer
    with (
        mock.patch.object(group, "_fetch", wraps=group._fetch) as fetches,
        mock.patch.object(sample_op.SampleJob, "answer", autospec=True, side_effect=answer) as asks,
    ):
        read(tf.constant(1000))
    assert 0 < fetches.call_count < 100 and 0 < asks.call_count < 100
    assert sharded.stats().steps_sampled == 1300 * 16
    for _ in range(40):
        items, info = next(iterator)
        expected, expected_info = single.get(info.keys, view)
        assert_same(items, expected)
        np.testing.assert_allclose(info[1:], expected_info[1:], rtol=1e-6)
    assert {0, 1, 2} == set(sharded.sample(1000, view)[1].keys % 3)

    # Samples that have waited too long are not handed out.
    only = single.starts(view)[:1]
    sharded.update_priorities(single.starts(), 0)
    sharded.update_priorities(only, 1)
    gate = sharded._core.gate
    with mock.patch.object(prefetching, "time", mock.Mock(monotonic=lambda: time.monotonic() + 2)):
        gate.exclusively(gate.drop_expired)
    assert set(next(iterator)[1].keys.numpy()) == set(only)
    sharded.close()
    with pytest.raises(tf.errors.OpError, match="closed"):
        next(iterator)


def no_batch_is_staler_than_prefetch_and_its_probabilities_are_those_of_its_draw(cluster):
    sampler = Prioritized(1, lambda batch_number: min(batch_number / 1000, 1))
    with replay_tf.RayReplayBuffer(INT, 8, num_shards=2, sampler=sampler, prefetch=12) as sharded:
        for stream in range(2):
            filled(sharded.writer(stream), range(4)).close()
        history, lags = [], []
        for number in range(200):  # No two of these have the same probabilities.
            priorities = np.arange(1.0, 9) ** ((-1) ** number) + number / 50
            sharded.update_priorities(range(8), priorities)
            history.insert(0, priorities / priorities.sum())
            _, info = sharded.sample(32)
            fits = [np.allclose(one[info.keys], info.probabilities, 1e-6, 0) for one in history]
            lags.append(fits.index(True))
            weights = info.probabilities ** -((number + 1) / 1000)
            np.testing.assert_allclose(info.weights, weights / weights.max(), rtol=1e-5)
        assert lags[:8] == [0] * 8 and 0 < max(lags) <= 12


def an_update_a_clear_and_a_restore_show_in_the_next_batch(cluster):
    import tensorflow as tf

    sharded, single = twins(Prioritized())
    view, keys = MonteCarlo(0.5), np.array([*single.starts(), -1, 3000])
    with tempfile.TemporaryDirectory() as folder:
        prefetched(sharded, view)
        path = tf.train.Checkpoint(replay=sharded).save(f"{folder}/ckpt")
        saved = [sharded.sample(8, view) for _ in range(20)]

        prefetched(sharded, view)
        values = {"reward": keys / 2, "observation": np.stack([sliding(key + 500) for key in keys])}
        tf.function(sharded.update)(keys, values)
        single.update(keys, values)
        with pytest.raises(replay_tf.InvalidStepError, match="reward"):
            sharded.update(keys, {"action": keys, "reward": [1]})
        items, info = sharded.sample(8, view)
        assert_same(items, single.get(info.keys, view)[0])

        prefetched(sharded, view)
        sharded.update_priorities(keys[:4], 99)  # These must not reach the restored steps.
        tf.train.Checkpoint(replay=sharded).restore(path)
        assert_same([sharded.sample(8, view) for _ in range(20)], saved)

        prefetched(sharded, view)
        sharded.clear()
        with pytest.raises(replay_tf.NotEnoughDataError):
            sharded.sample(8, view)
    assert sharded.get([])[1].keys.shape == (0,)

    core = weakref.ref(sharded._core)
    del sharded
    gc.collect()
    assert core() is None
    until(lambda: not [one for one in threading.enumerate() if one.name == "replay_tf-upkeep"])


def shards_take_a_place_in_a_mixture(cluster):
    import tensorflow as tf

    sharded, single = twins(Prioritized(0.7, 0.5))
    demos = filled(ReplayBuffer(SPEC, 36, sampler=Prioritized(0.7, 0.5)), steps(9, 3))
    mixture, view = Mixture([sharded, demos], [0.7, 0.3]), Sequence(3)
    keys = np.array([*single.starts() * 2, *demos.starts() * 2 + 1])
    tf.function(mixture.update_priorities)(keys, keys % 7 + 1)
    Mixture([single, demos], [0.7, 0.3]).update_priorities(keys, keys % 7 + 1)
    mixture.update(keys, {"action": keys})
    single.update(single.starts(), {"action": single.starts() * 2})
    for items, info in mixture.as_dataset(16, view).take(60).as_numpy_iterator():
        assert np.count_nonzero(info.keys % 2) in (4, 5)
        relative = np.empty(16)
        for number, buffer in enumerate((single, demos)):
            is_own = info.keys % 2 == number
            expected, own_info = buffer.get(info.keys[is_own] // 2, view)
            assert_same([one[is_own] for one in items.trajectory[:3]], [*expected.trajectory[:3]])
            assert_same(items.keys[is_own], np.where(expected.mask, expected.keys * 2 + number, -1))
            shares = own_info.probabilities * is_own.mean()
            np.testing.assert_allclose(info.probabilities[is_own], shares, rtol=1e-5)
            relative[is_own] = own_info.probabilities * len(buffer.starts(view))
        np.testing.assert_allclose(info.weights, (relative.min() / relative) ** 0.5, rtol=1e-5)
    for duplicate, original in [
        *((duplicate, sharded) for duplicate in (copy.copy, copy.deepcopy, pickle.dumps)),
        *((duplicate, mixture) for duplicate in (copy.deepcopy, pickle.dumps)),
    ]:
        with pytest.raises(replay_tf.ReplayError, match="cannot be copied or pickled"):
            duplicate(original)
    with tempfile.TemporaryDirectory() as folder:
        path = tf.train.Checkpoint(replay=mixture).save(f"{folder}/ckpt")
        sharded.clear()
        with pytest.raises(replay_tf.NotEnoughDataError, match="buffer 0 of the mixture: shard 0"):
            mixture.sample(8)
        tf.train.Checkpoint(replay=mixture).restore(path).assert_consumed()
    assert len(sharded) == len(single)
    mixture.sample(8)
    sharded.close()


def hindsight_relabels_with_functions_that_stay_in_the_learner(cluster):
    spec = trajectory_spec({"achieved_goal": INT, "desired_goal": INT})
    lock = threading.Lock()  # It cannot be pickled.

    def reward_fn(achieved, desired, info):
        with lock:
            return 100.0 * (achieved == desired)

    view = Hindsight(reward_fn, strategy="final", share=0.75)
    with replay_tf.RayReplayBuffer(spec, 36, num_shards=2) as sharded:
        for stream in range(2):
            with sharded.writer(stream) as writer:
                for one in episode([1, 1, 1], first=10 * stream):
                    goals = {"achieved_goal": one.observation, "desired_goal": -1}
                    writer.add_batch(one._replace(observation=goals))
        batches = list(sharded.as_dataset(32, view).take(40).as_numpy_iterator())
    after = [items.next_time_step for items, _ in batches]
    achieved, desired = (
        np.concatenate([one.observation[name] for one in after]) for name in spec.observation
    )
    is_relabelled = desired != -1
    assert abs(is_relabelled.mean() - 0.75) < 0.04
    assert_same(desired[is_relabelled], achieved[is_relabelled] // 10 * 10 + 3)
    rewards = np.concatenate([one.reward for one in after])
    np.testing.assert_array_equal(rewards, np.where(is_relabelled, 100 * (achieved == desired), 1))


def keys_are_never_given_out_twice(cluster):
    import ray
    import tensorflow as tf

    def add(values):
        """Returns the keys of all stored steps by their values, after adding these to shard 1."""
        filled(sharded.writer(1), values).close()
        items, info = sharded.sample(2000)
        return dict(zip(items.tolist(), info.keys.tolist()))

    def kill():
        with warnings_logged() as logged:
            ray.kill(sharded._core.shards[1].handle, no_restart=False)
            until(lambda: "is back" in logged())

    options = {"num_shards": 2, "sampler": Prioritized(1), "prefetch": 0}
    with (
        replay_tf.RayReplayBuffer(INT, 40, **options) as sharded,
        tempfile.TemporaryDirectory() as folder,
    ):
        sharded.publish({"weights": np.arange(3)})
        add(range(104))
        with pytest.raises(InvalidArgumentError, match="^key 21 has been evicted"):
            sharded.get([21])
        with pytest.raises(InvalidArgumentError, match="^key 2001 has not been given"):
            sharded.get([2001])
        sharded.snapshot_shards()
        given = [add([200, 201])]
        for values in ([300, 301], [400, 401]):  # Both times it returns from the same snapshot.
            kill()
            given.append(add(values))
        assert_same(sharded.writer(1).latest(), {"weights": np.arange(3)})
        first, second, third = given
        assert first[103] == second[103] == third[103]
        lost = [first[200], first[201], second[300], second[301]]
        assert len({*lost, third[400], third[401]}) == 6

        sharded.update_priorities(lost, 0)
        sharded.update(lost, {"": [-1] * 4})
        assert sharded.stats().ignored_priority_updates == 4
        assert add([]) == third
        with pytest.raises(InvalidArgumentError, match=f"^key {second[300]} was lost"):
            sharded.get([first[103], second[300]])
        sharded.update_priorities([third[400], first[103]], 0)
        assert third.keys() - add([]).keys() == {400, 103}

        path = tf.train.Checkpoint(replay=sharded).save(f"{folder}/ckpt")
        sharded.clear()
        tf.train.Checkpoint(replay=sharded).restore(path)
        assert sharded.get(list(third.values()))[0].tolist() == list(third)


def the_ratio_holds_for_four_actors_also_after_a_shard_is_killed(cluster):
    before, away, after = ratio.drifts_by_phase(batches=100).values()
    for phase in (before, away, after):
        assert -ratio.TOLERANCE <= phase["least"] and phase["most"] <= ratio.TOLERANCE
        assert phase["inserts into shard 0"] > 0
        assert (phase["inserts into shard 1"] > 0) == (phase is not away)


def a_rate_limiter_waits_prefills_and_is_saved(cluster):
    import tensorflow as tf

    limiter = RateLimiter(min_size=4, samples_per_insert=2, tolerance=4, timeout=120)
    sharded = replay_tf.RayReplayBuffer(SPEC, 99, num_shards=2, rate_limiter=limiter)
    checkpoint = tf.train.Checkpoint(replay=sharded)
    played = steps(0, 9)

    @contextlib.contextmanager
    def impatient():
        with mock.patch.object(sharded._core.limiter, "settings", RateLimiter(timeout=0.2)):
            yield

    with concurrent.futures.ThreadPoolExecutor() as pool, tempfile.TemporaryDirectory() as folder:
        with impatient(), pytest.raises(replay_tf.ReplayTimeoutError, match="need min_size=4"):
            sharded.sample(1)
        long_episode = [one._replace(observation=sliding(0)) for one in episode([1] * 7)]
        with sharded.prefill():
            filled(sharded.writer(0), played[:3]).close()
            writer = filled(sharded.writer(1), long_episode[:3])
            writer.flush()
        # No episode has ended, so adds must go on beyond the tolerance of two steps.
        waiting = pool.submit(sharded.sample, 4, replay_tf.Episode(9))
        filled(writer, long_episode[3:]).close()
        assert waiting.result()[0].mask.any()

        flushed = pool.submit(filled(sharded.writer(0), played).close)
        until(lambda: sharded._core._admission.poll() == [len(played), 0])
        sharded.sample(4)
        sharded.sample(4)
        sharded.sample(4)
        until(lambda: len(sharded) == 6 + 10)  # 16 samples and 4 of tolerance let 10 steps in.
        time.sleep(0.2)
        assert len(sharded) == 6 + 10 and not flushed.done()
        path = checkpoint.save(f"{folder}/ckpt")
        sharded.close()
        flushed.result()
        assert len(sharded) == 6 + 5 + len(played)

        with replay_tf.RayReplayBuffer(SPEC, 99, num_shards=2, rate_limiter=limiter) as sharded:
            tf.train.Checkpoint(replay=sharded).restore(path)
            sharded.sample(4)
            sharded.sample(4)
            with impatient(), pytest.raises(replay_tf.ReplayTimeoutError, match="have 10 steps"):
                sharded.sample(1)
            assert sharded.stats().sample_wait_seconds > 0


def jpegs_and_frames_that_python_decodes_are_prefetched_too(cluster):
    import zlib

    spec = replay_tf.ArraySpec((24, 24, 3), np.uint8)
    images = [np.full(spec.shape, (shade, 9, 200), np.uint8) for shade in range(0, 200, 20)]
    for codec in (replay_tf.Jpeg(90), zlib):
        single = filled(ReplayBuffer(spec, 10, codec=codec), images)
        with replay_tf.RayReplayBuffer(spec, 10, num_shards=1, codec=codec) as sharded:
            filled(sharded.writer(), images).close()
            for items, info in sharded.as_dataset(4).take(30):
                assert_same(items, single.get(info.keys)[0])


def a_checkpoint_of_each_format_restores(cluster):
    import tensorflow as tf

    values = np.array([10, 11, 12, 20, 21])
    options = {"num_shards": 2, "sampler": Prioritized(1, lambda batch_number: batch_number / 4)}
    with replay_tf.RayReplayBuffer(INT, 8, **options) as sharded:
        for version, last_key in ((2, 3), (3, 3 + 2**37)):  # In the second, shard 1 had died.
            path = ROOT / f"tests/fixtures/format_{version}/ray/ckpt"
            tf.train.Checkpoint(replay=sharded).read(str(path)).assert_consumed()
            items, info = sharded.get([0, 2, 4, 1, last_key])
            assert items.tolist() == values.tolist()
            np.testing.assert_allclose(info.probabilities, values / values.sum(), rtol=1e-6)
            np.testing.assert_allclose(info.weights, (10 / values) ** (2 / 4), rtol=1e-6)
            assert sharded.stats().steps_sampled == 105


def in_shard(buffer, number, function):
    import ray

    return ray.get(buffer._core.shards[number].handle.__ray_call__.remote(function))


def fetches_stay_small_and_expire_unless_a_draw_awaits_them(cluster):
    def slow_down(shard):
        draw = shard._buffer.draw
        shard._buffer.draw = lambda *given, **named: time.sleep(0.6) or draw(*given, **named)

    sharded, other = (replay_tf.RayReplayBuffer(INT, 8, num_shards=1) for _ in range(2))
    with sharded, other, mock.patch.object(sharded._core._prefetcher, "_most_bytes", 100_000):
        filled(sharded.writer(), range(4)).close()
        filled(other.writer(), [9]).close()
        for _ in range(300):
            sharded.sample(2)
        sharded.sample(2000)
        [queue] = sharded._core.gate.queues.values()
        assert not queue.next_fetch or queue.next_fetch[0].batches == 1

        prefetched(sharded)
        with mock.patch.object(prefetching, "_MOST_SECONDS_OLD", 0):
            with sharded._core._group._lock:  # As while a shard hangs.
                until(lambda: not sharded._core.gate.queues)
            for buffer in (sharded, other):
                in_shard(buffer, 0, slow_down)
            assert sum(Mixture([sharded, other], [0.5, 0.5]).sample(4)[0] == 9) == 2
            with pytest.raises(replay_tf.NotEnoughDataError):
                Mixture([sharded, ReplayBuffer(INT, 8)], [0.5, 0.5]).sample(4)
            until(lambda: not sharded._core.gate.queues)


@mock.patch("replay_tf.actors.writers._LONGEST_HOLD_SECONDS", 1000)
def a_shard_that_hangs_or_cannot_store_holds_up_no_other_and_upsets_no_count(cluster):
    def fail_after_one_chunk(shard):
        add = shard._buffer.add_encoded

        def fail(*_):
            raise replay_tf.StorageError("it is full")

        def add_once(*arguments):
            shard._buffer.add_encoded = fail
            add(*arguments)

        shard._buffer.add_encoded = add_once

    def write(stream, count):
        filled(sharded.writer(stream), range(count)).close()

    limiter = RateLimiter(min_size=150, samples_per_insert=1, tolerance=300)
    sharded = replay_tf.RayReplayBuffer(INT, 200, num_shards=2, rate_limiter=limiter)
    admission = sharded._core._admission
    with concurrent.futures.ThreadPoolExecutor() as pool, sharded, warnings_logged() as logged:
        write(0, 75)
        write(1, 75)
        in_shard(sharded, 0, fail_after_one_chunk)
        flushed = pool.submit(write, 0, 200)
        until(lambda: "it is full" in logged())
        write(1, 10)
        with admission.lock:
            assert sharded._core.limiter.counters.inserts == 128 + 10
        in_shard(sharded, 0, lambda shard: delattr(shard._buffer, "add_encoded"))
        flushed.result()
        assert logged().count("it is full") == 1

        with stuck(sharded):  # Shard 0 alone holds less than min_size.
            flushed = pool.submit(write, 0, 300)
            until(lambda: admission.poll() == [300 - 90, 0])
            sharded.sample(50)
            until(lambda: admission.poll() == [300 - 90 - 50, 0])
            assert sharded.stats().steps_added == 75 + 200 + 90 + 50
    flushed.result()


SCENARIOS = [
    fetches_stay_small_and_expire_unless_a_draw_awaits_them,
    a_shard_that_hangs_or_cannot_store_holds_up_no_other_and_upsets_no_count,
    a_checkpoint_of_each_format_restores,
    prefetched_batches_are_exact_and_need_neither_python_nor_a_call_each,
    no_batch_is_staler_than_prefetch_and_its_probabilities_are_those_of_its_draw,
    an_update_a_clear_and_a_restore_show_in_the_next_batch,
    shards_take_a_place_in_a_mixture,
    hindsight_relabels_with_functions_that_stay_in_the_learner,
    keys_are_never_given_out_twice,
    the_ratio_holds_for_four_actors_also_after_a_shard_is_killed,
    a_rate_limiter_waits_prefills_and_is_saved,
    jpegs_and_frames_that_python_decodes_are_prefetched_too,
]
