import time

import gymnasium
import numpy as np
import pytest
import tensorflow as tf

from replay_tf import Collector, RateLimiter, ReplayBuffer, ReplayError, gymnasium_spec
from replay_tf.training.atari import Atari
from tests.helpers import LAST, everything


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
