import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from replay_tf import (
    ArraySpec,
    GymnasiumWriter,
    Hindsight,
    InvalidArgumentError,
    Mixture,
    MonteCarlo,
    NotEnoughDataError,
    NStep,
    Prioritized,
    ReplayBuffer,
    Uniform,
    gymnasium_spec,
)
from tests.core.test_properties import random_step, update
from tests.helpers import (
    INT,
    LAST,
    MID,
    assert_same,
    check,
    episode,
    filled,
    leaves,
    mapped,
    restore,
    snapshot_of,
    trajectory_spec,
)
from tests.oracle import Oracle

STRATEGIES = ["future", "final", "episode"]
GOALS = [
    ArraySpec((3,), np.float32),
    ArraySpec((24, 24), np.uint8),
    ArraySpec((19, 21, 3), np.uint8),
    {"at": ArraySpec((2,), np.int16), "seen": ArraySpec((4, 19, 21), np.uint8)},
]


def goal_spec(goal=INT):
    return {"observation": INT, "achieved_goal": goal, "desired_goal": goal}


def walked(*lengths, capacity=999, **options):
    """Each step's achieved goal is its key, and the desired one is -1."""
    steps = [one for length in lengths for one in episode([5] * length)]
    seen = ({"observation": t, "achieved_goal": t, "desired_goal": -1} for t in range(len(steps)))
    buffer = ReplayBuffer(trajectory_spec(goal_spec()), capacity, seed=0, **options)
    return filled(buffer, (one._replace(observation=own) for one, own in zip(steps, seen)))


def is_reached(achieved, goal, _):
    return achieved == goal


def distance(achieved, goal, info):
    """Negative, which no stored reward is."""
    assert info == {}
    pairs = zip(leaves(achieved), leaves(goal))
    return -1.0 - sum((one != other).reshape(len(one), -1).sum(1) for one, other in pairs)


def relabelled(plain, goal, history):
    def given(step):
        desired = goal
        if history:  # Each stored goal is ones, so zeros are padding.
            stacks = step.observation["desired_goal"]
            desired = mapped(lambda new, old: new[..., None] * old, goal, stacks)
        return step._replace(observation={**step.observation, "desired_goal": desired})

    achieved = plain.next_time_step.observation["achieved_goal"]
    pair = mapped(lambda leaf: (leaf[..., -1] if history else leaf)[None], achieved)
    reward = np.float32(distance(pair, mapped(lambda leaf: leaf[None], goal), {})[0])
    after = given(plain.next_time_step)._replace(reward=reward)
    return plain._replace(time_step=given(plain.time_step), next_time_step=after)


@pytest.mark.parametrize("seed", range(16))
def test_items_are_the_oracle_s_with_a_goal_that_it_allows(seed):
    random, goal = np.random.default_rng(seed), GOALS[seed % 4]
    streams, length = int(random.integers(1, 4)), int(random.choice([5, 12, 40]))
    history, sampler = [None, 3][seed // 4 % 2], [Uniform(), Prioritized()][seed // 8]
    spec, oracle = goal_spec(goal), Oracle(streams, length, history)
    options = {"num_streams": streams, "history": history, "sampler": sampler, "seed": seed}
    buffer = ReplayBuffer(trajectory_spec(spec), streams * length, **options)
    ones, counts = mapped(lambda leaf: np.ones(leaf.shape, leaf.dtype), goal), np.zeros(2)
    for t in range(200):
        luck, stream = random.random(), int(random.integers(streams))
        one = random_step(random, spec, t)
        one.observation["desired_goal"] = ones
        assert buffer.add_batch(one, stream=stream) == oracle.add(stream, one)
        if luck < 0.04:
            buffer.cut(stream), oracle.cut(stream)
        elif luck < 0.06:
            restore(buffer, snapshot_of(buffer))
        elif luck < 0.12:
            update(buffer, oracle, random, random.choice(buffer.starts(), 1), [one])
        elif luck > 0.85:
            view = Hindsight(distance, strategy=STRATEGIES[t % 3], share=0.6)
            starts = list(oracle.items(MonteCarlo(1)))
            assert buffer.starts(view).tolist() == starts
            for items, info in [buffer.get(starts, view), buffer.sample(5, view)] if starts else []:
                for number, key in enumerate(info.keys):
                    item = mapped(lambda leaf, at=number: leaf[at], items)
                    expected = oracle.item(NStep(1, 1), key)
                    counts[int(is_new := item.next_time_step.reward < 0)] += 1
                    if is_new:
                        drawn = item.next_time_step.observation["desired_goal"]
                        drawn = mapped(lambda leaf: leaf[..., -1] if history else leaf, drawn)
                        allowed = map(leaves, oracle.goals(key, view.strategy))
                        assert any(all(map(np.array_equal, leaves(drawn), own)) for own in allowed)
                        expected = relabelled(expected, drawn, history)
                    assert_same(item, expected)
    check(buffer)
    assert counts.min() > 20


def chi_square(counts, expected):
    return ((counts - expected) ** 2 / expected).sum()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_goals_are_drawn_evenly(strategy):
    buffer = walked(6, 4, capacity=10)  # It holds the actions 2 to 5, and 7 to 10.
    draws = 80_000
    items, info = buffer.sample(draws, Hindsight(is_reached, strategy=strategy, share=0.75))
    counts, expected = np.zeros((2, 12, 13))
    np.add.at(counts, (info.keys, items.time_step.observation["desired_goal"]), 1)
    for actions in (range(2, 6), range(7, 11)):
        for key in actions:
            first = {"future": key, "final": actions[-1], "episode": actions[0]}[strategy]
            expected[key, first + 1 : actions.stop + 1] = 0.75 / (actions.stop - first)
            expected[key, -1] = 0.25
    assert not counts[expected == 0].any()
    possible = expected > 0
    # The 99.9th percentiles, for 27, 15 and 39 degrees of freedom.
    bound = {28: 55.48, 16: 37.70, 40: 72.05}[possible.sum()]
    assert chi_square(counts[possible], expected[possible] * draws / 8) < bound


def test_the_share_is_exact_and_falls_anywhere_in_the_batch():
    buffer, view = walked(9), Hindsight(is_reached, share=0.25)
    kept = np.array([buffer.sample(8, view)[0].next_time_step.reward == 5 for _ in range(1000)])
    assert set(kept.sum(1)) == {6}
    assert chi_square((~kept).sum(0), 250) < 24.32
    alone = [buffer.sample(1, view)[0].next_time_step.reward[0] != 5 for _ in range(1000)]
    assert 200 < sum(alone) < 300


def test_datasets_and_traced_calls_follow_the_seed_and_a_checkpoint():
    view, buffer = Hindsight(lambda achieved, goal, _: tf.equal(achieved, goal)), walked(5, 7)
    saved, expected = snapshot_of(buffer), buffer.sample(16, view)
    assert {0, 1, 5} == set(expected[0].next_time_step.reward)
    assert_same(next(iter(restore(buffer, saved).as_dataset(16, view))), expected)
    restore(buffer, saved)
    assert_same(tf.function(lambda: buffer.sample(16, view))(), expected)


def test_a_function_that_changes_its_arguments_changes_no_batch():
    def reward(achieved, goal, _):
        achieved -= goal
        goal[:] = 0
        return (achieved == 0)[:, None]

    assert_same(*(walked(6).sample(9, Hindsight(one)) for one in (reward, is_reached)))


def test_vector_rewards_are_relabelled():
    spec = trajectory_spec(goal_spec())._replace(reward={"a": ArraySpec((2,), float), "b": INT})
    buffer = ReplayBuffer(spec, 9)
    for t, one in enumerate(episode([{"a": [7, 7], "b": 7}] * 2)):
        seen = dict.fromkeys(goal_spec(), t)
        buffer.add_batch(one._replace(observation=seen, reward={"a": [7, 7], "b": 7}))
    reward_fn = lambda got, goal, _: {"a": np.stack([got, goal], 1), "b": goal - got}  # noqa: E731
    reward = buffer.get([0, 1], Hindsight(reward_fn, strategy="final", share=1))[0][2].reward
    assert (reward["a"].tolist(), reward["b"].tolist()) == ([[1, 2], [2, 2]], [1, 0])


def wandered(history=None, **fields):
    """Random walks on a line, which end at the goal or at a time limit."""
    place, random = spaces.Discrete(99), np.random.default_rng(0)
    spec = gymnasium_spec(spaces.Dict(achieved_goal=place, desired_goal=place), place)
    spec = spec._replace(policy_info={"time": INT}, **fields)
    writer = GymnasiumWriter(buffer := ReplayBuffer(spec, 999, history=history, seed=0))
    for _ in range(30):
        at, goal = 50, 52
        writer.reset({"achieved_goal": at, "desired_goal": goal})
        for time in range(6):
            at += int(random.choice([-1, 1]))
            seen = {"achieved_goal": at, "desired_goal": goal}
            writer.step(0, -9, seen, at == goal, time == 5, policy_info={"time": time})
            if at == goal:
                break
    return buffer


@pytest.mark.parametrize("discount", [ArraySpec((), np.float32), ArraySpec((3,), np.float32)])
@pytest.mark.parametrize("history", [None, 2])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_relabelled_item_terminates_where_its_new_goal_is_reached(is_mixed, history, discount):
    buffer = wandered(history, discount=discount)
    source = Mixture([buffer, buffer], [0.5, 0.5]) if is_mixed else buffer
    reward_fn = lambda achieved, *_: np.zeros((len(achieved), *discount.shape))  # noqa: E731
    view = Hindsight(reward_fn, terminated_fn=is_reached, strategy="episode")
    items, info = source.sample(2000, view)
    stored = buffer.get(info.keys // (1 + is_mixed), NStep(1, 1))[0].next_time_step
    after = items.next_time_step
    seen = mapped(lambda leaf: leaf[:, -1] if history else leaf, after.observation)
    reached = seen["achieved_goal"] == seen["desired_goal"]
    assert (after.discount.T == ~reached).all()
    assert_same(after.step_type, np.where(reached, LAST, stored.step_type).astype(np.int32))
    assert (reached & (stored.step_type == MID)).any()
    assert (~reached & (stored.discount.T == 0)).any()
    assert (after.reward == -9).mean() == 0.2


def test_discounts_stay_without_terminated_fn_and_those_that_are_not_zero_with_it():
    buffer = walked(4)
    buffer.update([0, 1, 2, 3], {"discount": [0.5, 0.5, 0.5, 0]})
    for terminated_fn, discounts in [
        (None, [0.5, 0.5, 0.5, 0]),
        (lambda achieved, *_: achieved == 2, [0.5, 0, 0.5, 1]),
    ]:
        view = Hindsight(is_reached, terminated_fn=terminated_fn, share=1)
        assert buffer.get([0, 1, 2, 3], view)[0].next_time_step.discount.tolist() == discounts


def test_both_functions_get_their_own_copy_of_the_policy_info():
    def is_late(achieved, goal, info):
        info["time"] -= 3
        return info["time"] >= 0

    items, _ = wandered().sample(99, Hindsight(is_late, terminated_fn=is_late, share=1))
    late = items.action_step.info["time"] >= 3
    assert late.any() and (items.next_time_step.reward == late).all()
    assert (items.next_time_step.discount == ~late).all()


def test_a_terminal_step_whose_next_observation_is_unknown_is_not_relabelled():
    buffer = ReplayBuffer(trajectory_spec(goal_spec()), 9)
    for t, one in enumerate(episode([5, 5])[:2]):
        seen = {"observation": t, "achieved_goal": t, "desired_goal": -1}
        buffer.add_batch(one._replace(observation=seen, discount=1 - t))
    buffer.cut()
    never = lambda achieved, *_: achieved < 0  # noqa: E731
    after = buffer.get([0, 1], Hindsight(is_reached, terminated_fn=never, share=1))[0][2]
    assert after.observation["desired_goal"].tolist() == [1, -1]
    assert (after.reward.tolist(), after.discount.tolist()) == ([1, 5], [1, 0])


def ended_by(terminated_fn):
    return walked(3).sample(4, Hindsight(is_reached, terminated_fn=terminated_fn))


def sampled_from(observation, **options):
    return ReplayBuffer(trajectory_spec(observation), 9, **options).sample(1, Hindsight(distance))


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: Hindsight(3), "reward_fn must be a function"),
        (lambda: Hindsight(distance, terminated_fn=True), "terminated_fn must be a function"),
        (lambda: ended_by(lambda *_: False), r"terminated_fn.*\(4,\).*got \(\)"),
        (lambda: ended_by(lambda *_: [0.5] * 4), "terminated_fn.*0.5"),
        (lambda: Hindsight(distance, strategy="random"), "strategy must be one of"),
        (lambda: Hindsight(distance, share=4), "share must be .* from 0 to 1"),
        (lambda: sampled_from(INT), "to hold.*achieved_goal"),
        (
            lambda: sampled_from({**goal_spec(), "desired_goal": GOALS[0]}),
            r"int32\[\].*float32\[3\]",
        ),
        (
            lambda: sampled_from(
                goal_spec(GOALS[1]), frames={"observation/desired_goal": "column"}
            ),
            "frames=.*whole.*column",
        ),
        (lambda: walked(3).sample(4, Hindsight(lambda *_: 0.0)), r"reward_fn.*\(4,\).*got \(\)"),
        (lambda: walked(3).sample(4, Hindsight(lambda *_: None)), "reward_fn.*got None"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        call()


def test_an_episode_under_way_is_not_drawn_from():
    with pytest.raises(NotEnoughDataError, match="need a finished episode"):
        sampled_from(goal_spec())
