import copy
import itertools
import pickle
import threading
import zlib

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import (
    ArraySpec,
    Chunk,
    Episode,
    Hindsight,
    InvalidArgumentError,
    InvalidStepError,
    Mixture,
    MonteCarlo,
    NotEnoughDataError,
    NStep,
    Prioritized,
    RateLimiter,
    ReplayBuffer,
    ReplayTimeoutError,
    Sequence,
    SnapshotError,
    Step,
    Uniform,
    Window,
)
from tests.core.sampling.test_hindsight import is_reached, walked
from tests.core.test_properties import random_spec, random_step
from tests.helpers import (
    FLOAT,
    INT,
    STACK,
    assert_same,
    everything,
    filled,
    snapshot_of,
    stacked,
    trajectory_spec,
)
from tests.oracle import Oracle
from tests.threads import repeating

VIEWS = [
    Step(),
    Window(3),
    NStep(2, 0.5),
    MonteCarlo(0.5),
    Episode(4),
    Sequence(3, burn_in=2, stride=2),
    Chunk({"observation": [-1, 0], "action": range(0, 6, 2)}),
]


def pair(shares=(0.25, 0.75), steps=10, **options):
    """Mixes two buffers, of which the first holds negative numbers."""
    demonstrations = filled(ReplayBuffer(INT, 10, seed=0), range(-10, 0))
    online = filled(ReplayBuffer(INT, 99, seed=1, **options), range(steps))
    return Mixture([demonstrations, online], shares), demonstrations, online


@pytest.mark.parametrize("seed", range(12))
def test_items_and_chances_are_those_of_each_buffer_s_oracle(seed):
    random = np.random.default_rng(seed)
    spec, history = random_spec(random) if seed % 2 else STACK, [None, 2][random.integers(2)]
    buffers, oracles, alphas = [], [], random.choice([0, 0, 0.5, 1], 3)
    for alpha in alphas:
        streams, codec = (
            int(random.integers(1, 4)),
            ["auto", "auto", "zstd", zlib][random.integers(4)],
        )
        options = {
            "sampler": Prioritized(alpha, 1) if alpha else Uniform(),
            "codec": codec,
            "history": history,
            "seed": seed,
        }
        buffers.append(
            ReplayBuffer(trajectory_spec(spec), 40 * streams, num_streams=streams, **options)
        )
        oracles.append(Oracle(streams, 40, history))
        for t in range(55 * streams):
            stream, one = int(random.integers(streams)), random_step(random, spec, t)
            buffers[-1].add_batch(one, stream=stream), oracles[-1].add(stream, one)
            if random.random() < 0.03:
                buffers[-1].cut(stream), oracles[-1].cut(stream)
    mixture, shares = Mixture(buffers, [0.25, 0.125, 0.625]), np.array([0.25, 0.125, 0.625])
    for view in VIEWS:
        items, info = mixture.sample(16, view)
        keys, owners = np.divmod(info.keys, 3)
        assert np.bincount(owners).tolist() == [4, 2, 10]
        known = [oracle.items(view) for oracle in oracles]
        expected = [known[owner][key] for owner, key in zip(owners, keys)]
        if isinstance(view, Sequence):
            expected = [
                one._replace(keys=np.where(one.mask, 3 * one.keys + owner, -1))
                for owner, one in zip(owners, expected)
            ]
        assert_same(items, stacked(expected))
        weights = np.empty(16)
        for owner, (oracle, alpha) in enumerate(zip(oracles, alphas)):
            draw_weights = {key: oracle.priorities[key] ** alpha for key in known[owner]}
            own = np.array([draw_weights[key] for key in keys[owners == owner]]) / sum(
                draw_weights.values()
            )
            np.testing.assert_allclose(
                info.probabilities[owners == owner], shares[owner] * own, 1e-6
            )
            weights[owners == owner] = 1 / (np.count_nonzero([*draw_weights.values()]) * own)
        np.testing.assert_allclose(info.weights, weights / weights.max(), 1e-6)
        if alphas.any():
            mixture.update_priorities(info.keys, priorities := random.random(16) + 0.1)
            for owner, key, priority in zip(owners, keys, priorities):
                oracles[owner].set_priority(key, priority)
        mixture.update(
            [*info.keys, -1], {"reward": (rewards := np.float32(random.integers(9, size=17)))}
        )
        for owner, key, reward in zip(owners, keys, rewards):
            oracles[owner].update(key, reward=reward)


def test_hindsight_takes_goals_from_each_item_s_own_buffer():
    mixture = Mixture([walked(3), walked(8)], [0.5, 0.5])
    items, info = mixture.sample(32, Hindsight(is_reached, strategy="final", share=1))
    last = np.array([3, 8])[info.keys % 2]
    assert (items.time_step.observation["desired_goal"] == last).all()
    assert (items.next_time_step.reward == (info.keys // 2 + 1 == last)).all()


def test_the_order_is_shuffled_and_the_same_however_it_is_read():
    batches = pair()[0].batches(4)
    drawn = [next(batches) for _ in range(2000)]
    places = np.array([items < 0 for items, _ in drawn])
    assert set(places.sum(1)) == {1}
    assert ((places.sum(0) - 500) ** 2 / 500).sum() < 16.27  # The 99.9th percentile.
    assert_same(list(pair()[0].as_dataset(4).take(3)), drawn[:3])
    mixture = pair()[0]
    assert_same(tf.function(lambda: mixture.sample(4))(), drawn[0])
    assert mixture.sample_spec(Window(2)) == tf.TensorSpec([2], tf.int32)


@pytest.mark.parametrize(
    "share, batch", [(1 / 256, 32), (1 / 3, 8), (0.1, 30), (np.float32(0.7), 10)]
)
def test_a_part_that_is_no_whole_number_evens_out(share, batch):
    mixture, exact = pair([share, 1 - share])[0], round(float(share) * batch, 5)
    counts = np.array([(mixture.sample(batch)[0] < 0).sum() for _ in range(400)])
    assert set(counts) == {np.floor(exact), np.ceil(exact)}
    assert abs(counts.sum() - 400 * exact) < 3


def test_a_schedule_goes_on_from_a_checkpoint_and_in_a_copy(tmp_path):
    def fading(batch):
        return tf.stack([1 - batch / 8, batch / 8])

    mixture, _, online = pair(fading)
    assert [(mixture.sample(8)[0] >= 0).sum() for _ in range(3)] == [1, 2, 3]
    path = tf.train.Checkpoint(replay=mixture).save(tmp_path / "ckpt")
    twin, (resumed, _, emptied) = copy.deepcopy(mixture), pair(fading, steps=0)
    tf.train.Checkpoint(replay=resumed).restore(path).assert_consumed()
    assert_same(everything(emptied), everything(online))
    expected = mixture.sample(8)
    assert (expected[0] >= 0).sum() == 4
    assert_same([resumed.sample(8), twin.sample(8)], [expected] * 2)
    assert_same(pickle.loads(pickle.dumps(pair()[0])).sample(8), pair()[0].sample(8))


def test_only_a_buffer_with_a_share_needs_data_and_asking_early_changes_nothing():
    shares = [1, 0]
    mixture, demonstrations, online = pair(lambda: shares, steps=0)
    assert (mixture.sample(4)[0] < 0).all()
    shares[:], before = [0.5, 0.5], snapshot_of(demonstrations)
    for _ in range(2):
        with pytest.raises(NotEnoughDataError, match="buffer 1 of the mixture: have 0 steps"):
            mixture.sample(4)
    assert snapshot_of(demonstrations) == before
    shares[:] = [1, 0]
    assert (mixture.sample(4)[0] < 0).all()
    shares[:] = [0.5, 0.5]
    online.add_batch(7)
    assert (mixture.sample(4)[0] == 7).sum() == 2


def test_a_part_of_one_item_is_weighted_against_the_others():
    mixture, _, online = pair([7 / 8, 1 / 8], steps=5, sampler=Prioritized(1, 1))
    online.update_priorities(range(5), [0, 1, 1, 2, 4])
    batches = [mixture.sample(8) for _ in range(60)]
    relative = {
        (items.max(), info.weights[items.argmax()] / info.weights[items.argmin()])
        for items, info in batches
    }
    assert_same(np.array(sorted(relative)).round(5), np.array([[1, 2], [2, 2], [3, 1], [4, 0.5]]))


def test_a_batch_sees_all_of_an_update_or_none():
    mixture = Mixture([filled(ReplayBuffer({"a": INT}, 9), [{"a": 0}]) for _ in "ab"], [0.5, 0.5])
    numbers = itertools.count()
    with repeating(lambda: mixture.update([0, 1], {"a": [next(numbers)] * 2})):
        seen = set()
        while len(seen) < 100:
            seen.add(tuple(mixture.sample(2)[0]["a"]))
    assert all(one == other for one, other in seen)


@pytest.mark.parametrize("other", ["buffer", "variable", 1, 3])
def test_the_checkpoint_of_anything_else_is_refused(other, tmp_path):
    saved = {"buffer": filled(ReplayBuffer(INT, 9), [1]), "variable": tf.Variable(1)}.get(other)
    if saved is None:
        saved = Mixture(
            [filled(ReplayBuffer(INT, 9), [1]) for _ in range(other)], [1 / other] * other
        )
    path, (mixture, *buffers) = tf.train.Checkpoint(replay=saved).save(tmp_path / "ckpt"), pair()
    before = [*map(snapshot_of, buffers)]
    with pytest.raises(SnapshotError, match="holds something else"):
        tf.train.Checkpoint(replay=mixture).restore(path).expect_partial()
    assert [*map(snapshot_of, buffers)] == before


@pytest.mark.parametrize("misfit", [0, 1])
@pytest.mark.parametrize("holder", [lambda buffers: Mixture(buffers, [0.5, 0.5]), list])
def test_a_restore_that_fails_for_one_buffer_changes_none(tmp_path, holder, misfit):
    def holding(value, streams=(1, 1)):
        buffers = [ReplayBuffer(INT, 9, num_streams=count) for count in streams]
        for buffer in buffers:
            buffer.add_batch([value] * buffer.num_streams)
        return buffers, tf.train.Checkpoint(replay=holder(buffers))

    bad = holding(1, [2 if number == misfit else 1 for number in range(2)])[1]
    (buffers, checkpoint), good = holding(2), holding(3)[1]
    if holder is not list:
        bad.replay.sample(2)
    with pytest.raises(SnapshotError, match="num_streams"):
        checkpoint.read(bad.write(str(tmp_path / "bad")))
    assert [everything(buffer).tolist() for buffer in buffers] == [[2], [2]]
    assert holder is list or checkpoint.replay._core.batches_drawn == 0
    checkpoint.read(good.write(str(tmp_path / "good")))
    assert [everything(buffer).tolist() for buffer in buffers] == [[3], [3]]


def test_a_rate_limiter_counts_its_own_buffer_s_part():
    mixture, _, online = pair(steps=0, rate_limiter=RateLimiter(5, 3, tolerance=6))
    writer = threading.Thread(target=filled, args=(online, range(45)))
    writer.start()
    assert len(list(mixture.as_dataset(8).take(20))) == 20
    writer.join()
    assert online.stats().steps_sampled == 120
    for read in (mixture.sample, mixture.as_dataset):
        with pytest.raises(InvalidArgumentError, match="both sides could block"):
            read(16)


def test_a_wait_that_fails_is_not_counted_by_the_other_buffers():
    first, second = (ReplayBuffer(INT, 9, rate_limiter=RateLimiter(1, 1, 2, 0)) for _ in range(2))
    mixture = Mixture([filled(first, [1]), second], [0.5, 0.5])
    for _ in range(3):
        with pytest.raises(ReplayTimeoutError, match="have 0 steps"):
            mixture.sample(4)
    second.add_batch(2)
    assert mixture.sample(4)[0].sum() == 6


def test_a_refused_update_reaches_no_buffer():
    buffers = [
        filled(ReplayBuffer({"a": INT}, 9, sampler=Prioritized()), [{"a": 0}]) for _ in range(2)
    ]
    mixture, before = Mixture(buffers, [0.5, 0.5]), [*map(snapshot_of, buffers)]
    with pytest.raises(InvalidStepError, match="cannot hold"):
        mixture.update([0, 1], {"a": [1, 1.5]})
    with pytest.raises(InvalidArgumentError, match="number 1 is nan"):
        mixture.update_priorities([0, 1], [2, np.nan])
    assert [*map(snapshot_of, buffers)] == before


def beside(spec, **options):
    return Mixture([ReplayBuffer({"a": STACK}, 9), ReplayBuffer(spec, 9, **options)], [0.5, 0.5])


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: Mixture([], []), "takes a list of buffers"),
        (lambda: Mixture(pair()[1], [1]), "takes a list of buffers"),
        (lambda: Mixture([pair()[0]], [1]), "expected a replay_tf buffer"),
        (lambda: pair(0.5), "a number for each of 2"),
        (lambda: pair([1]), "a number for each of 2"),
        (lambda: pair(tf.Variable([0.5, 0.5])), "pass a function"),
        (lambda: pair([0.5, 0.6]), "add up to 1"),
        (lambda: pair([-1, 2]), "a share must be .* from 0 to 1"),
        (lambda: pair(lambda: [np.nan, 1])[0].sample(1), "a share must be a finite"),
        (lambda: pair()[0].update_priorities([1], 1), "needs a buffer made with sampler="),
        (lambda: beside({"a": FLOAT}), r"'a' is uint8\[24, 24, 3\] in buffer 0 and float32"),
        (lambda: beside({"a": STACK, "b": ArraySpec((), bool)}), "'b' is missing in buffer 0"),
        (lambda: beside({"a": STACK}, frames="whole"), "frames= for field 'a' is 2"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        call()
