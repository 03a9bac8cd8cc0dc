"""Plays with a Q-network, in the learner's process or in another."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from replay_tf.collect.gymnasium_writer import GymnasiumWriter
from replay_tf.collect.loops import GymnasiumLoop
from replay_tf.training.environments import make_environment
from replay_tf.training.networks import EpsilonGreedy, QNetwork, make_network
from replay_tf.training.settings import Settings

_EVALUATION_EPSILON = 0.001
_EVALUATION_STEPS = 30_000  # For each game: a greedy policy can get stuck for ever.


class Actor:
    """Without a `q_network` it makes its own, whose weights come with each call."""

    def __init__(
        self, settings: Settings, target: Any, seed: int, q_network: QNetwork | None = None
    ) -> None:
        environment = make_environment(settings.environment, seed)
        self._target = target
        self._network = q_network or make_network(environment, settings.network)
        self._policy = EpsilonGreedy(self._network, int(environment.action_space.n), seed)
        clip = np.sign if settings.environment.clip_rewards else None
        writer = GymnasiumWriter(target, preprocess_reward=clip)
        self._loop = GymnasiumLoop(writer, environment, self._policy)

    def play(self, steps: int, epsilon: float, weights: list | None = None) -> list[float]:
        """Stores `steps` steps, and returns the scores of the games that ended in them."""
        self._policy.epsilon = epsilon
        if weights is not None:
            self._network.set_weights(weights)
        scores = [self._loop.step() for _ in range(steps)]
        if hasattr(self._target, "flush"):
            self._target.flush()
        return [score for score in scores if score is not None]


def evaluate(settings: Settings, q_network: QNetwork, seed: int) -> list[float]:
    """The scores of nearly greedy games. Nothing is stored."""
    whole_games = dataclasses.replace(settings.environment, episodic_life=False)
    environment = make_environment(whole_games, seed)
    policy = EpsilonGreedy(q_network, int(environment.action_space.n), seed, _EVALUATION_EPSILON)
    scores = []
    for _ in range(settings.train.evaluation_episodes):
        observation, score = environment.reset()[0], 0.0
        for step in itertools.count(1):
            observation, reward, terminated, truncated, _ = environment.step(policy(observation))
            score += float(reward)
            if terminated or truncated or step == _EVALUATION_STEPS:
                break
        scores.append(score)
    return scores
