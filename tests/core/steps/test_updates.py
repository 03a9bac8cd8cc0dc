import threading

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import (
    ArraySpec,
    InvalidArgumentError,
    InvalidStepError,
    MonteCarlo,
    NStep,
    ReplayBuffer,
    Sequence,
)
from replay_tf.core.snapshots.stream import Snapshot
from tests.helpers import (
    FIRST,
    STACK,
    assert_same,
    check,
    episode,
    everything,
    filled,
    restore,
    sliding,
    snapshot_of,
    step,
    trajectory_spec,
)

STATE, LATENT = ArraySpec((2,), np.float64), ArraySpec((32, 32), np.float32)
SPEC = trajectory_spec(STACK)._replace(policy_info={"state": [STATE, STATE], "latent": LATENT})


def recurrent(count=6, capacity=99, **options):
    info = {"state": [np.zeros(2)] * 2, "latent": np.zeros((32, 32))}
    steps = enumerate(episode([1] * (count - 1)))
    buffer = ReplayBuffer(SPEC, capacity, seed=0, **options)
    return filled(
        buffer, (one._replace(observation=sliding(t), policy_info=info) for t, one in steps)
    )


@pytest.mark.parametrize("traced", [False, True])
def test_a_sequence_s_keys_write_its_state_back(traced):
    buffer = recurrent()

    def refresh():
        keys = buffer.get([0, 4], Sequence(3, burn_in=1))[0].keys
        state = tf.cast(tf.stack([keys, keys], -1), tf.float64)
        buffer.update(keys, {"policy_info/state": (state + 0.1, np.full((2, 4, 2), 0.1))})
        return buffer.get([1, 5])[0].policy_info["state"]

    one, other = (tf.function(refresh) if traced else refresh)()
    assert_same([one, other], [np.array([[1.1] * 2, [5.1] * 2]), np.full((2, 2), 0.1)])


def test_paths_nests_and_scalar_keys_all_do():
    buffer = recurrent()
    buffer.update(1, {"policy_info": {"state": {1: [3, 4]}}, "reward": 7})
    buffer.update([[2], [2]], {"policy_info/state/0": [[[1, 1]], [[5, 6]]]})
    buffer.update([], {"reward": []})
    stored = everything(buffer)
    assert [one[1:3].tolist() for one in stored.policy_info["state"]] == [
        [[0, 0], [5, 6]],
        [[3, 4], [0, 0]],
    ]
    assert stored.reward.tolist() == [1, 7, 1, 1, 1, 0]


def test_frames_may_change_places_and_those_replaced_are_freed():
    buffer = recurrent()
    before, frames = everything(buffer), buffer.stats().unique_frames
    buffer.update(
        [-1, 99, *range(6)], {"observation": before.observation[[0, 0, 5, 4, 3, 2, 1, 0]]}
    )
    assert_same(everything(buffer).observation, before.observation[::-1])
    random, used = np.random.default_rng(0), []
    for _ in range(400):
        buffer.update(range(6), {"policy_info/latent": (latents := random.random((6, 32, 32)))})
        used.append(buffer.stats().bytes_used)
    assert_same(everything(buffer).policy_info["latent"], latents.astype(np.float32))
    assert buffer.stats().unique_frames == frames + 5 and max(used[200:]) < 1.2 * max(used[:200])
    check(buffer)


def test_returns_and_starts_follow_new_rewards_and_discounts():
    buffer = filled(ReplayBuffer(trajectory_spec(), 9), episode([1] * 5)[:3] + [step(0, FIRST)])
    assert everything(buffer, MonteCarlo(0.5)).returns.tolist() == [1.75, 1.5]
    buffer.update([2], {"reward": [9]})
    assert everything(buffer, MonteCarlo(0.5)).returns.tolist() == [3.75, 5.5]
    for discount, starts in ((0, [0, 1, 2]), (1, [0, 1])):
        buffer.update([2], {"discount": [discount]})
        for view in (MonteCarlo(0.5), NStep(1, 1)):
            assert np.unique(buffer.sample(99, view)[1].keys).tolist() == starts
        assert everything(buffer, MonteCarlo(0.5)).truncated[0] == discount


def test_a_save_under_way_keeps_what_it_captured():
    buffer = recurrent(3000, 2500, frames={"policy_info/latent": "column"})
    keys, saves = buffer.starts(), []
    for value in range(3):
        snapshot = Snapshot(*buffer._core.get_state())
        saves.append((everything(buffer), snapshot, b"".join(snapshot.read(2 << 20))))
        images = np.stack([sliding(5000 + value)] * len(keys[value::9]))
        buffer.update(keys[value::9], {"observation": images, "action": keys[value::9] + value})
    for expected, snapshot, head in saves:
        copy = restore(
            recurrent(2, 2500, frames={"policy_info/latent": "column"}),
            head + b"".join(snapshot.read(snapshot.size)),
        )
        assert_same(everything(copy), expected)
    assert (everything(buffer).action[:3] == keys[:3] + [0, 1, 2]).all()
    check(buffer)


def test_rows_are_copied_only_for_a_save_that_is_under_way():
    buffer = recurrent()
    snapshot_of(buffer)
    pages = buffer._core.gate.state.steps.rows.pages["address"].tolist()
    buffer.update([1], {"reward": [3]})
    assert buffer._core.gate.state.steps.rows.pages["address"].tolist() == pages


def test_no_save_or_sample_sees_half_an_update():
    buffer, is_done, turns = recurrent(400), threading.Event(), []
    keys = buffer.starts()

    def write():
        while not is_done.is_set():
            turn = np.full(len(keys), len(turns))
            latents = np.broadcast_to(turn[:, None, None], (len(keys), 32, 32))
            buffer.update(keys, {"action": turn, "policy_info/latent": latents})
            turns.append(None)

    (writer := threading.Thread(target=write)).start()
    try:
        seen = set()
        while len(seen) < 30 and writer.is_alive():
            for stored in map(everything, (buffer, restore(recurrent(), snapshot_of(buffer)))):
                (turn,) = {*stored.action.tolist(), *np.unique(stored.policy_info["latent"])}
                seen.add(turn)
    finally:
        is_done.set()
        writer.join()
    assert len(seen) >= 30


@pytest.mark.parametrize(
    "keys, values, error, cause",
    [
        ([1], {"step_type": [0]}, InvalidArgumentError, "'step_type' cannot be updated"),
        ([1], {"next_step_type": [0]}, InvalidArgumentError, "'next_step_type' cannot be"),
        ([1], {"observation": [sliding(0)]}, InvalidArgumentError, "it has history"),
        ([1], {"policy_info/stat": [0]}, InvalidArgumentError, "did you mean 'policy_info/state'"),
        ([1], {"policy_info/state": [[[1, 1]]]}, InvalidStepError, "missing.*state/1"),
        (
            [1],
            {"policy_info/state/0": [[1, 1]], "policy_info": {"state/0": [[1, 1]]}},
            InvalidArgumentError,
            "twice",
        ),
        ([1, 2], {"action": [1]}, InvalidStepError, r"'action' must have shape \(2,\); got \(1,\)"),
        ([1], {"action": [0.5]}, InvalidStepError, "int32 cannot hold"),
        ([1], {"action": ["left"]}, InvalidStepError, "'action' must be an array"),
        ([-2], {}, InvalidArgumentError, "never negative, but for the -1"),
        ([1.0], {}, InvalidArgumentError, "keys must be integers"),
        ([[1], [2, 3]], {}, InvalidArgumentError, "keys must be an array"),
    ],
)
def test_a_refused_update_changes_nothing(keys, values, error, cause):
    buffer = recurrent(history=2)
    before = snapshot_of(buffer)
    with pytest.raises(error, match=cause):
        buffer.update(keys, {"reward": [9] * len(keys), **values})
    assert snapshot_of(buffer) == before


def test_what_tracing_can_see_is_refused_then():
    buffer = recurrent()
    with pytest.raises(InvalidStepError, match=r"must have shape \(2, 2\); got \(2,\)"):
        tf.function(
            lambda: buffer.update([1, 2], {"policy_info/state/0": tf.ones(2)}), autograph=False
        ).get_concrete_function()
    for values in ([1], {}):
        with pytest.raises(InvalidArgumentError, match="takes a dict"):
            buffer.update([1], values)
    with pytest.raises(InvalidArgumentError, match="the limit is"):
        buffer.update(np.zeros(1 << 19, int), {"policy_info/latent": None})
