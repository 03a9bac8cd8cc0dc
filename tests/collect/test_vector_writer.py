import functools

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from replay_tf import (
    ArraySpec,
    Collector,
    GymnasiumWriter,
    InvalidArgumentError,
    InvalidStepError,
    NStep,
    RateLimiter,
    ReplayBuffer,
    ReplayTimeoutError,
    Step,
    VectorWriter,
    gymnasium_spec,
)
from tests.collect.test_collector import OneLife
from tests.helpers import (
    FIRST,
    FLOAT,
    LAST,
    MID,
    assert_same,
    check,
    everything,
    frame,
    mapped,
    snapshot_of,
    stacked,
    step,
)
from tests.oracle import Oracle

gymnasium.register_envs(ale_py)
MODES = ["NextStep", "SameStep", "Disabled"]


class Diary(gymnasium.Env):
    """Ends at random, and notes the steps that a driver would store."""

    observation_space = spaces.Dict(
        screen=spaces.Box(0, 255, (24, 24), np.uint8), time=spaces.Discrete(9999)
    )
    action_space = spaces.Discrete(5)

    def __init__(self, seed=0):
        self.random, self.time, self.steps, self.kind = np.random.default_rng(seed), seed, [], LAST

    def seen(self):
        return {"screen": frame(self.time), "time": np.int64(self.time)}

    def note(self, following, action=0, reward=0, discount=1):
        kinds, numbers = np.int32([self.kind, following]), np.float32([reward, discount])
        self.steps.append(step(self.seen(), *kinds, *numbers, np.int64(action)))
        self.kind = following

    def reset(self, **_):
        if self.kind == MID:
            self.kind = LAST
            self.note(FIRST)
        self.time, self.kind = self.time + 1, FIRST
        return self.seen(), {}

    def step(self, action):
        (terminated, truncated), reward = self.random.random(2) < 0.15, self.random.integers(9)
        self.note(LAST if terminated or truncated else MID, action, reward, not terminated)
        self.time += 1
        if self.kind == LAST:
            self.note(FIRST)
        return self.seen(), reward, terminated, truncated, {}


def diaries(mode="NextStep", count=3, seed=0, **options):
    makers = [functools.partial(Diary, 100 * seed + number) for number in range(count)]
    return SyncVectorEnv(makers, autoreset_mode=mode, **options)


def buffer_for(envs, capacity=9999, preprocess=None, **options):
    spec = gymnasium_spec(envs.single_observation_space, envs.single_action_space, preprocess)
    return ReplayBuffer(spec, capacity, **{"num_streams": envs.num_envs, **options})


def outcome_of(envs, actions):
    observations, rewards, *rest = envs.step(actions)
    return actions, rewards, observations, *rest


def shrink(observation):
    return (observation["screen"][::2], observation["time"] + 1)


@pytest.mark.parametrize("seed", range(24))
def test_it_stores_what_each_environment_did(seed):
    random, mode = np.random.default_rng(seed), MODES[seed % 3]
    history, preprocess = [None, 3][seed // 3 % 2], [None, shrink][seed // 6 % 2]
    count, length, first = int(random.choice([1, 3, 7])), int(random.choice([9, 99])), seed // 12
    envs = diaries(mode, count, seed, copy=seed % 2)
    diaries(MODES[seed % 3 - 1])  # It overwrites the mode in the metadata that they share.
    streams = count + first
    buffer = buffer_for(envs, streams * length, preprocess, history=history, num_streams=streams)
    preprocessing = {
        "preprocess_observation": preprocess,
        "preprocess_reward": preprocess and (lambda r: -r),
    }
    writer, acted_on = VectorWriter(buffer, envs, first, **preprocessing), {}
    acting = writer.reset(envs.reset()[0])
    for _ in range(60):
        before = [len(env.steps) for env in envs.envs]
        shown = mapped(np.copy, acting)
        mapped(lambda leaf: leaf.fill(0), acting)
        outcome = outcome_of(envs, random.integers(5, size=count))
        acting, is_over = writer.step(*outcome), outcome[3] | outcome[4]
        for number, env in enumerate(envs.envs):
            if len(env.steps) > before[number]:
                acted_on[first + number, before[number]] = mapped(
                    lambda leaf, at=number: leaf[at], shown
                )
        if (luck := random.random()) < 0.05:
            acting = writer.reset(envs.reset()[0])
        elif luck < 0.15:
            mask = is_over & (mode == "Disabled") | (np.arange(count) == random.integers(count))
            acting = writer.reset(envs.reset(options={"reset_mask": mask})[0], mask=mask)
        elif mode == "Disabled" and is_over.any():
            acting = writer.reset(envs.reset(options={"reset_mask": is_over})[0])
    oracle = Oracle(streams, length, history)
    for number, env in enumerate(envs.envs):
        for one in env.steps:
            if preprocess:
                reward = one.reward if one.step_type == LAST else -one.reward
                one = one._replace(observation=shrink(one.observation), reward=reward)
            oracle.add(first + number, one)
    expected = oracle.items(Step())
    assert buffer.starts().tolist() == list(expected)
    assert_same(everything(buffer), stacked(list(expected.values())))
    for (stream, position), shown in acted_on.items():
        if key := expected.get(position * streams + stream):
            assert_same(shown, key.observation)
    check(buffer)


@pytest.mark.parametrize("kind", ["sync", "async", "vector_entry_point"])
def test_cart_pole_is_stored_with_no_transition_into_a_reset(kind):
    envs = gymnasium.make_vec("CartPole-v1", 4, kind)
    if isinstance(envs, AsyncVectorEnv):
        envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    buffer = buffer_for(envs)
    writer = VectorWriter(buffer, envs)
    writer.reset(envs.reset(seed=0)[0])
    for _ in range(50):
        writer.step(*outcome_of(envs, np.zeros(4, int)))
    envs.close()
    before, _, after = everything(buffer, NStep(1, 1))
    moved = before.observation[:, ::2] + 0.02 * before.observation[:, 1::2]
    np.testing.assert_allclose(after.observation[:, ::2], moved, atol=1e-6)
    assert set(after.reward) == {1} and (after.discount == 0).sum() >= 16


@pytest.mark.parametrize("mode", MODES[:2])
def test_atari_s_own_vector_keeps_its_final_screens(mode):
    envs = gymnasium.make_vec("ALE/Breakout-v5", 2, autoreset_mode=mode, episodic_life=True)
    buffer = buffer_for(envs)
    Collector(buffer, envs, lambda _: np.ones(2, int)).warm_up(200, progress=False)
    before, _, after = everything(buffer, NStep(1, 1))
    assert (after.step_type == LAST).sum() >= 4
    assert_same(after.observation[:, :-1], before.observation[:, 1:])


@pytest.mark.parametrize("is_vector", [False, True])
def test_policy_info_is_stored_and_never_made_up(is_vector):
    environment = diaries(count=1) if is_vector else Diary()
    spec = gymnasium_spec(Diary.observation_space, Diary.action_space)
    pair = ArraySpec((2,), np.float32)
    buffer = ReplayBuffer(spec._replace(policy_info={"value": FLOAT}, discount=pair), 99)
    writer = VectorWriter(buffer, environment) if is_vector else GymnasiumWriter(buffer)
    shaped = (lambda *values: [[one] for one in values]) if is_vector else lambda *values: values
    writer.reset(seen := environment.reset()[0])
    writer.step(*shaped(1, 1), seen, *shaped(True, False), policy_info={"value": 7})
    writer.reset(seen)
    with pytest.raises(InvalidStepError, match="policy_info/value"):
        writer.step(*shaped(1, 1), seen, *shaped(False, False), policy_info={"value": [1, 2]})
    with pytest.raises(InvalidStepError, match="step needs policy_info="):
        writer.step(*shaped(1, 1), seen, *shaped(False, False))
    for value in (8, 9):
        writer.step(*shaped(1, 1), seen, *shaped(False, False), policy_info={"value": value})
    with pytest.raises(InvalidArgumentError, match=r"no values for .*'policy_info'"):
        Collector(buffer, environment, lambda _: 0)
    with pytest.raises(InvalidArgumentError, match=r"no values for .*'extra'"):
        wider = ReplayBuffer({**spec._asdict(), "extra": FLOAT}, 9)
        VectorWriter(wider, environment) if is_vector else GymnasiumWriter(wider)
    assert everything(buffer).policy_info["value"].tolist() == [7, 0, 8, 9]
    assert everything(buffer).discount.tolist() == [[0, 0]] + [[1, 1]] * 3


@pytest.mark.parametrize("preprocess", [None, lambda value: value])
@pytest.mark.parametrize(
    "place, value, cause",
    [
        (0, [1, 2], r"'action' must have shape \(3,\)"),
        (1, [1, 2], "reward"),
        (1, 1.0, "reward"),
        (2, {"time": np.ones(3)}, "screen"),
        (2, {"time": np.ones(2), "screen": np.ones((2, 24, 24), np.uint8)}, "3"),
        (3, True, "terminated must be a bool for each of 3"),
        (3, [0, 1, 2], "terminated must be a bool for each of 3"),
        (4, {}, "truncated must be a bool for each of 3"),
        (5, None, r"infos\['final_obs'\]"),
        (5, {"final_obs": [None] * 3}, "observation"),
    ],
)
def test_a_refused_step_changes_nothing(place, value, cause, preprocess):
    buffers = [buffer_for(envs := diaries("SameStep"), seed=0) for _ in range(2)]
    preprocessing = {"preprocess_observation": preprocess, "preprocess_reward": preprocess}
    writers = [VectorWriter(buffer, envs, **preprocessing) for buffer in buffers]
    seen = envs.reset()[0]
    good = [
        [0] * 3,
        [1] * 3,
        seen,
        [True, False, False],
        [0] * 3,
        {"final_obs": [Diary().seen()] * 3},
    ]
    for writer in writers:
        writer.reset(seen)
    with pytest.raises(InvalidStepError, match=cause):
        writers[0].step(*good[:place], value, *good[place + 1 :])
    for writer in writers:
        writer.step(*good), writer.step(*good)
    assert snapshot_of(buffers[0]) == snapshot_of(buffers[1])


def test_misuse_is_named():
    envs = diaries("Disabled")
    for streams, stream in ((1, None), (4, None), (4, 2)):
        with pytest.raises(InvalidArgumentError, match=f"num_streams={3 + (stream or 0)}; it has"):
            VectorWriter(buffer_for(envs, num_streams=streams), envs, stream)
    with pytest.raises(InvalidArgumentError, match="takes a Gymnasium VectorEnv"):
        VectorWriter(buffer_for(envs), Diary())
    for make in (functools.partial(VectorWriter, envs=envs), GymnasiumWriter):
        with pytest.raises(InvalidArgumentError, match="preprocess_reward must be a function"):
            make(buffer_for(envs), preprocess_reward=3)
    writer, seen = VectorWriter(buffer_for(envs), envs), envs.reset()[0]
    outcome = [0] * 3, [0] * 3, seen, [False, True, False], [False] * 3
    with pytest.raises(InvalidStepError, match="call reset"):
        writer.step(*outcome)
    with pytest.raises(InvalidStepError, match="first reset must be of every"):
        writer.reset(seen, mask=[True, False, True])
    writer.reset(seen), writer.step(*outcome)
    with pytest.raises(InvalidStepError, match="environment 1 has ended"):
        writer.step(*outcome)


def test_a_whole_reset_ends_an_episode_whose_observation_it_leaves_the_same():
    envs = gymnasium.make_vec("FrozenLake-v1", 2, "sync", is_slippery=False)
    writer = VectorWriter(buffer := buffer_for(envs), envs)
    for moves in ([[2, 0], [1, 0]], [[0, 0]]):  # The first falls into a hole. The second stays put.
        writer.reset(envs.reset()[0])
        for actions in moves:
            writer.step(*outcome_of(envs, np.array(actions)))
    assert everything(buffer).step_type.tolist() == [FIRST, MID, LAST, FIRST] * 2


def test_a_step_that_timed_out_can_be_repeated_and_boundaries_never_wait():
    envs = diaries("SameStep")
    buffer = buffer_for(envs, rate_limiter=RateLimiter(1, 1, tolerance=3, timeout=0))
    writer, seen = VectorWriter(buffer, envs), envs.reset()[0]
    outcome = [0] * 3, [0] * 3, seen, [True] * 3, [False] * 3, {"final_obs": [Diary().seen()] * 3}
    writer.reset(seen), writer.step(*outcome)
    with pytest.raises(ReplayTimeoutError):
        writer.step(*outcome)
    buffer.sample(3), buffer.sample(3)
    writer.step(*outcome)
    assert everything(buffer).step_type.tolist() == [FIRST, LAST] * 6


@pytest.mark.parametrize("mode", MODES)
def test_the_collector_counts_actions_and_scores(mode):
    envs = diaries(mode)
    buffer = buffer_for(envs, rate_limiter=RateLimiter(1, 2))
    collector = Collector(buffer, envs, lambda seen: seen["time"] % 5, preprocess_reward=np.sign)
    collector.warm_up(20, progress=False)
    assert 20 <= collector.steps < 23
    with collector:
        assert len(list(buffer.as_dataset(8).take(20))) == 20
    steps, scores = [one for env in envs.envs for one in env.steps], []
    for env in envs.envs:
        totals = np.cumsum([one.reward for one in env.steps])
        scores += np.diff([0, *totals[[one.step_type == LAST for one in env.steps]]]).tolist()
    assert_same(
        everything(buffer), stacked([one._replace(reward=np.sign(one.reward)) for one in steps])
    )
    assert (collector.steps, collector.episodes) == (len(steps) - len(scores), len(scores))
    assert (collector.mean_score, collector.max_score) == (np.mean(scores), max(scores))


@pytest.mark.parametrize("wrap", [lambda envs: envs, gymnasium.wrappers.vector.DictInfoToList])
@pytest.mark.parametrize("plays_on", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_the_collector_scores_whole_games(mode, plays_on, wrap):
    envs = SyncVectorEnv([lambda: OneLife(plays_on)] * 2, autoreset_mode=mode)
    collector = Collector(buffer_for(envs), wrap(envs), lambda _: [1, 4])
    while collector.episodes < 3:
        collector.warm_up(1, progress=False)
    collector.warm_up(4, progress=False)
    scores = [score for env in envs.envs for score in env.scores]
    assert (collector.episodes, collector.mean_score) == (len(scores), np.mean(scores))
