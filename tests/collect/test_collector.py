import time

import ale_py
import gymnasium
import numpy as np
import pytest
import tensorflow as tf

from replay_tf import Collector, RateLimiter, ReplayBuffer, ReplayError, gymnasium_spec
from replay_tf.training.atari import Atari
from tests.helpers import LAST, everything

gymnasium.register_envs(ale_py)


def buffer_for(environment, limiter=None):
    spec = gymnasium_spec(environment.observation_space, environment.action_space)
    return ReplayBuffer(spec, 10_000, rate_limiter=limiter)


@pytest.mark.parametrize("pause", [0, 0.002])
def test_the_ratio_holds_with_a_fast_and_with_a_slow_actor(pause, capsys):
    environment = gymnasium.make("CartPole-v1")
    buffer = buffer_for(environment, RateLimiter(20, samples_per_insert=4, tolerance=16))
    collector = Collector(buffer, environment, lambda _: time.sleep(pause) or 0)
    collector.warm_up(50)
    first = len(buffer)
    assert "50/50" in capsys.readouterr().err
    with collector:
        for _ in buffer.as_dataset(8).take(100):
            stats = buffer.stats()
            # A step is counted just before it is stored.
            assert -16 - 4 <= 4 * (stats.steps - first) - stats.steps_sampled <= 16
    assert 8 <= collector.mean_score <= collector.max_score <= 11


def test_it_outlasts_a_learner_that_pauses_past_the_timeout():
    environment = gymnasium.make("CartPole-v1")
    buffer = buffer_for(environment, RateLimiter(1, 1, tolerance=2, timeout=0.01))
    with Collector(buffer, environment, lambda _: 0):
        while len(buffer) < 3:
            time.sleep(0.01)
        time.sleep(0.1)
        assert len(buffer.sample(1)[1].keys) == 1


def test_the_learner_gets_the_collectors_exception():
    def policy(_):
        raise ZeroDivisionError("bad policy")

    environment = gymnasium.make("CartPole-v1")
    buffer = buffer_for(environment, RateLimiter(100, timeout=1000))
    collector = Collector(buffer, environment, policy)
    collector.start()
    with pytest.raises(ReplayError, match="ZeroDivisionError: bad policy") as caught:
        buffer.sample(1)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(tf.errors.OpError, match="bad policy"):
        next(iter(buffer.as_dataset(1)))
    with pytest.raises(ReplayError, match="bad policy"):
        collector.stop()


def test_scores_are_of_whole_games_before_clipping():
    environment = Atari("space_invaders", episodic_life=True)
    buffer, rewards = buffer_for(environment), []
    clip = lambda reward: rewards.append(reward) or np.sign(reward)  # noqa: E731
    collector = Collector(
        buffer, environment, lambda _: environment.action_space.sample(), preprocess_reward=clip
    )
    while not collector.episodes:
        collector.warm_up(1, progress=False)
    stored = everything(buffer)
    assert (stored.step_type == LAST).sum() == 3
    assert collector.max_score == sum(rewards) > stored.reward.sum() > 0


class OneLife(gymnasium.Wrapper):
    """Space Invaders, in which a lost life ends an episode. It keeps each game's true score.

    Unless it `plays_on`, a reset starts a new game, as with Gymnasium's `AtariPreprocessing`.
    """

    def __init__(self, plays_on):
        super().__init__(gymnasium.make("ALE/SpaceInvaders-v5", obs_type="ram"))
        self.plays_on, self.scores = plays_on, []
        self._emulator = self.env.unwrapped.ale
        self.env.reset(seed=0)
        self._is_over = True

    def reset(self, **_):
        if self._is_over:
            self._score = 0
            return self.env.reset()
        observation, reward, _, _, info = self.env.step(0)
        assert not reward
        return observation, info

    def step(self, action):
        lives = self._emulator.lives()
        observation, reward, is_over, _, info = self.env.step(action)
        is_lost = info["lives"] < lives
        self._score += reward
        self._is_over = is_over or is_lost and not self.plays_on
        if self._is_over:
            self.scores.append(self._score)
        return observation, reward, is_over or is_lost, False, info


class HiddenEmulator(gymnasium.Wrapper):
    unwrapped = None


def assert_scores(collector, scores, games):
    while len(scores) < games:
        collector.warm_up(1, progress=False)
    assert collector.episodes == games
    assert (collector.mean_score, collector.max_score) == (np.mean(scores), max(scores))
    assert max(scores) > 0


@pytest.mark.parametrize("plays_on", [False, True])
@pytest.mark.parametrize("has_emulator", [False, True])
def test_a_game_is_scored_whether_or_not_it_goes_on_after_a_lost_life(plays_on, has_emulator):
    game = OneLife(plays_on)
    buffer = buffer_for(game)
    collector = Collector(buffer, game if has_emulator else HiddenEmulator(game), lambda _: 1)
    assert_scores(collector, game.scores, 2)
    assert (everything(buffer).step_type == LAST).sum() == (6 if plays_on else 2)


def test_a_game_that_ends_with_lives_left_is_scored():
    class WithLives(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"lives": 3}

    environment = WithLives(gymnasium.make("CartPole-v1"))
    collector = Collector(buffer_for(environment), environment, lambda _: 0)
    collector.warm_up(40, progress=False)
    assert collector.episodes >= 3 and 8 <= collector.max_score <= 11
