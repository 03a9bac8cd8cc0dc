"""Vector environments that do not declare their mode, or do not keep to it."""

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from replay_tf import Collector, InvalidArgumentError, InvalidStepError, NStep, VectorWriter
from tests.collect.test_vector_writer import buffer_for, diaries, outcome_of, shrink
from tests.helpers import FIRST, LAST, assert_same, everything, mapped, stacked

gymnasium.register_envs(ale_py)


class Undeclared:
    """A vector by someone else, over `Diary`s. `rewrite` gives its infos their layout."""

    def __init__(self, mode, rewrite=lambda infos, observations: infos):
        self._envs, self._rewrite = diaries(mode), rewrite
        self.num_envs, self.reset = self._envs.num_envs, self._envs.reset
        self.single_observation_space = self._envs.single_observation_space
        self.single_action_space = self._envs.single_action_space

    def step(self, actions):
        observations, *outcome, infos = self._envs.step(actions)
        return observations, *outcome, self._rewrite(infos, observations) if infos else {}

    def true_steps(self):
        return [one for env in self._envs.envs for one in env.steps]


def as_gymnasium_0_29(infos, _):
    return {"final_observation": infos["final_obs"], "_final_observation": infos["_final_obs"]}


def as_mani_skill(infos, observations):
    finals = mapped(np.copy, observations)
    for number in infos["_final_obs"].nonzero()[0]:
        for key, leaf in finals.items():
            leaf[number] = infos["final_obs"][number][key]
    return {"final_observation": finals, "_final_observation": infos["_final_obs"]}


def as_gym_0_23(infos, _):
    return [{} if one is None else {"terminal_observation": one} for one in infos["final_obs"]]


@pytest.mark.parametrize("preprocess", [None, shrink])
@pytest.mark.parametrize(
    "autoreset, arguments",
    [
        ("next_step", ["NextStep"]),
        ("disabled", ["Disabled"]),
        ("same_step", ["SameStep"]),
        ("same_step", ["SameStep", as_gymnasium_0_29]),
        ("same_step", ["SameStep", as_mani_skill]),
        ("same_step", ["SameStep", as_gym_0_23]),
    ],
)
def test_an_undeclared_mode_is_refused_until_it_is_given(autoreset, arguments, preprocess):
    buffer = buffer_for(envs := Undeclared(*arguments), preprocess=preprocess)
    with pytest.raises(InvalidArgumentError, match=r"declares no autoreset mode.*autoreset="):
        VectorWriter(buffer, envs)
    options = {"autoreset": autoreset, "preprocess_observation": preprocess}
    Collector(buffer, envs, lambda _: [1, 2, 3], **options).warm_up(90, progress=False)
    expected = envs.true_steps()
    if preprocess:
        expected = [one._replace(observation=shrink(one.observation)) for one in expected]
    assert_same(everything(buffer), stacked(expected))


def test_a_vector_that_ignores_the_reset_mask_gives_no_transition_into_a_reset():
    buffer = buffer_for(envs := Undeclared("Disabled"))
    reset = envs.reset
    envs.reset = lambda **_: reset()
    Collector(buffer, envs, lambda _: [1, 2, 3], autoreset="disabled").warm_up(90, progress=False)
    assert_same(everything(buffer), stacked(envs.true_steps()))


@pytest.mark.parametrize(
    "autoreset, arguments, cause",
    [
        ("next_step", ["SameStep"], 'pass autoreset="same_step"'),
        ("disabled", ["SameStep", as_gym_0_23], 'pass autoreset="same_step"'),
        ("same_step", ["NextStep"], "pass the infos"),
        ("same_step", ["SameStep", lambda *_: [{"final_obs": None}] * 3], "lacks environment"),
        ("same_step", ["SameStep", lambda infos, _: {**infos, "_final_obs": [0] * 3}], "lacks"),
    ],
)
def test_a_wrong_mode_is_refused_at_the_first_end(autoreset, arguments, cause):
    buffer = buffer_for(envs := Undeclared(*arguments))
    with pytest.raises(InvalidStepError, match=cause):
        Collector(buffer, envs, lambda _: [0] * 3, autoreset=autoreset).warm_up(90, progress=False)
    assert not len(buffer) or LAST not in everything(buffer).next_step_type


def test_bad_modes_are_named():
    buffer = buffer_for(envs := diaries("SameStep"))
    with pytest.raises(InvalidArgumentError, match="autoreset must be one of"):
        VectorWriter(buffer, envs, autoreset="sometimes")
    with pytest.raises(InvalidArgumentError, match="is 'same_step'"):
        VectorWriter(buffer, envs, autoreset="next_step")
    with pytest.raises(InvalidArgumentError, match="is for a vector environment"):
        Collector(buffer, envs.envs[0], lambda _: 0, autoreset="same_step")


@pytest.mark.parametrize("kind", ["sync", "async", "vector_entry_point"])
def test_gymnasium_s_own_vectors_need_no_argument_in_any_version(kind):
    envs = gymnasium.wrappers.vector.ClipReward(gymnasium.make_vec("CartPole-v1", 2, kind), 0, 1)
    assert VectorWriter(buffer_for(envs), envs).autoreset == "next_step"
    envs.close()


@pytest.mark.parametrize("preprocess", [None, lambda observation: observation[:]])
def test_gym_s_vector_keeps_every_transition_and_its_time_limits(preprocess):
    gym = pytest.importorskip("gym")
    make = lambda: gym.wrappers.TimeLimit(gym.make("CartPole-v1").unwrapped, 9)  # noqa: E731
    envs = gym.vector.SyncVectorEnv([make] * 4)
    envs.reset(seed=0)
    buffer, policy = buffer_for(envs), lambda _: np.zeros(4, int)
    with pytest.raises(InvalidArgumentError, match="declares no autoreset mode"):
        Collector(buffer, envs, policy)
    options = {"autoreset": "same_step", "preprocess_observation": preprocess}
    Collector(buffer, envs, policy, **options).warm_up(200, progress=False)
    assert (everything(buffer).step_type != LAST).sum() == 200
    before, _, after = everything(buffer, NStep(1, 1))
    moved = before.observation[:, ::2] + 0.02 * before.observation[:, 1::2]
    np.testing.assert_allclose(after.observation[:, ::2], moved, atol=1e-6)
    has_fallen = abs(after.observation[:, 2]) > np.radians(12)
    assert ((after.discount == 0) == has_fallen).all()
    assert set(has_fallen[after.step_type == LAST]) == {False, True}


def test_a_preprocessor_gets_each_environment_s_tuple():
    envs = gymnasium.make_vec("Blackjack-v1", 3, "sync")
    assert isinstance(envs.single_observation_space, spaces.Tuple)
    writer = VectorWriter(buffer_for(envs, preprocess=sum), envs, preprocess_observation=sum)
    observations = envs.reset(seed=0)[0]
    assert_same(writer.reset(observations), sum(observations))


def breakout(mode, **options):
    return gymnasium.make_vec("ALE/Breakout-v5", 2, autoreset_mode=mode, **options)


@pytest.mark.parametrize("history", [None, 2])
@pytest.mark.parametrize("frames", [108_000, 300])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_atari_s_ends_without_a_reset_lose_no_transition(mode, frames, history):
    envs = breakout(mode, life_loss_info=True, max_num_frames_per_episode=frames)
    writer = VectorWriter(buffer := buffer_for(envs, history=history), envs)
    observations, infos = envs.reset(seed=0)
    writer.reset(observations)
    actions = ends = 0
    for _ in range(200):
        played = infos["episode_frame_number"]
        writer.step(*(outcome := outcome_of(envs, np.ones(2, int))))
        infos, ends = outcome[-1], ends + outcome[3].sum()
        is_reset = infos["episode_frame_number"] < played
        actions += 2 - (is_reset.sum() if mode == "NextStep" else 0)
    assert (everything(buffer).step_type != LAST).sum() == actions
    before, _, after = everything(buffer, NStep(1, 1))
    newest = (..., -1) if history else ...
    assert_same(after.observation[newest][:, :-1], before.observation[newest][:, 1:])
    assert (after.discount == 0).sum() == ends >= 10
    assert (after.step_type[after.discount == 0] == LAST).all()
    assert (before.step_type == FIRST).sum() >= ends


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_collector_scores_atari_s_lives_as_one_game(mode):
    buffer = buffer_for(envs := breakout(mode, life_loss_info=True))
    collector = Collector(buffer, envs, lambda _: np.ones(2, int))
    collector.warm_up(300, progress=False)
    assert collector.steps == (everything(buffer).step_type != LAST).sum()
    assert collector.episodes == 2 and (everything(buffer).step_type == LAST).sum() >= 10


def test_atari_s_vector_needs_its_infos():
    writer = VectorWriter(buffer_for(envs := breakout("NextStep")), envs)
    writer.reset(envs.reset()[0])
    with pytest.raises(InvalidStepError, match="pass the infos of every step"):
        writer.step(*outcome_of(envs, np.ones(2, int))[:-1])
