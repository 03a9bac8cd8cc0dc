"""Plays games with a Q-network, to collect steps or to evaluate it."""

import dataclasses
from typing import Any

import numpy as np

from replay_tf.collect.gymnasium_writer import GymnasiumWriter
from replay_tf.collect.loops import GymnasiumLoop
from replay_tf.training.environments import make_environment
from replay_tf.training.networks import EpsilonGreedy, QNetwork, make_network
from replay_tf.training.settings import Settings

_EVALUATION_EPSILON = 0.001
_MAX_EVALUATION_STEPS = 30_000  # A greedy policy can get stuck in one game for ever.


class Actor:
    """Plays one environment, and stores the steps in `target`, which is a buffer or a `Writer`.

    Without a `q_network` it makes its own, and takes the writer's latest weights for each `play`.
    """

    def __init__(
        self, settings: Settings, target: Any, seed: int, q_network: QNetwork | None = None
    ) -> None:
        environment = make_environment(settings.environment, seed)
        self._target = target
        self._is_remote = q_network is None
        self._network = q_network or make_network(environment, settings.network)
        self._policy = EpsilonGreedy(self._network, int(environment.action_space.n), seed)
        clip = np.sign if settings.environment.clip_rewards else None
        writer = GymnasiumWriter(target, preprocess_reward=clip)
        self._loop = GymnasiumLoop(writer, environment, self._policy)

    def play(self, steps: int, epsilon: float) -> list[float]:
        """Stores `steps` steps, and returns the scores of the games that ended in them."""
        self._policy.epsilon = epsilon
        weights = self._target.latest() if self._is_remote else None
        if weights is not None:
            self._network.set_weights(weights)
        scores = [self._loop.step() for _ in range(steps)]
        if self._is_remote:
            self._target.flush()
        return [score for score in scores if score is not None]


def evaluate(settings: Settings, q_network: QNetwork, seed: int) -> list[float]:
    """Plays whole games nearly greedily, and returns their scores. Nothing is stored."""
    whole_games = dataclasses.replace(settings.environment, episodic_life=False)
    environment = make_environment(whole_games, seed)
    policy = EpsilonGreedy(q_network, int(environment.action_space.n), seed, _EVALUATION_EPSILON)
    scores = [0.0] * settings.train.evaluation_episodes
    for game in range(len(scores)):
        observation, _ = environment.reset()
        for _ in range(_MAX_EVALUATION_STEPS):
            observation, reward, terminated, truncated, _ = environment.step(policy(observation))
            scores[game] += float(reward)
            if terminated or truncated:
                break
    return scores
