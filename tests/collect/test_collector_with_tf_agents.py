import numpy as np
import pytest

from replay_tf import Collector, InvalidArgumentError, InvalidStepError, ReplayBuffer
from tests.collect.test_collector import OneLife, assert_scores
from tests.helpers import LAST, assert_same, everything, mapped, spec_like, stacked

pytest.importorskip("tf_agents")

import gym
from tf_agents.drivers.py_driver import PyDriver
from tf_agents.environments import atari_wrappers, suite_gym
from tf_agents.environments.batched_py_environment import BatchedPyEnvironment
from tf_agents.environments.gym_wrapper import GymWrapper
from tf_agents.environments.wrappers import PyEnvironmentBaseWrapper
from tf_agents.networks.q_rnn_network import QRnnNetwork
from tf_agents.policies import py_policy, q_policy
from tf_agents.policies.greedy_policy import GreedyPolicy
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.specs import tensor_spec
from tf_agents.trajectories.policy_step import PolicyStep

pytestmark = pytest.mark.tf_agents


def cart_pole(is_batched):
    environment = suite_gym.load("CartPole-v1", max_episode_steps=6)
    environment.seed(0)
    return BatchedPyEnvironment([environment], multithreading=False) if is_batched else environment


class Counting(py_policy.PyPolicy):
    """Always takes action 1. Its state counts the calls, and is stored as its info."""

    def __init__(self, environment):
        count = tensor_spec.to_array_spec(tensor_spec.TensorSpec((), "int32"))
        super().__init__(environment.time_step_spec(), environment.action_spec(), count, count)

    def _action(self, time_step, state):
        shape = np.shape(time_step.reward)
        return PolicyStep(np.ones(shape, np.int64), state + 1, state.reshape(shape))


def recurrent(environment):
    time_step, action = map(
        tensor_spec.from_spec, (environment.time_step_spec(), environment.action_spec())
    )
    network = QRnnNetwork(time_step.observation, action, lstm_size=(4,))
    policy = q_policy.QPolicy(time_step, action, network)

    class Revealing(PyTFEagerPolicy):
        def _action(self, time_step, state):
            info = np.reshape(state[0], (*np.shape(time_step.reward), 4))
            return super()._action(time_step, state)._replace(info=info)

    return Revealing(GreedyPolicy(policy), True, batch_time_steps=not environment.batched)


@pytest.mark.parametrize("make_policy", [recurrent, Counting])
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_policy_with_state_stores_what_it_does_under_a_driver(make_policy, is_batched):
    environment, driven = cart_pole(is_batched), []
    policy = make_policy(environment)
    driver = PyDriver(environment, policy, [driven.append], max_steps=20)
    driver.run(environment.reset(), policy.get_initial_state(1))
    expected = stacked([mapped(lambda x: x[0], one) if is_batched else one for one in driven])
    buffer = ReplayBuffer(spec_like(mapped(lambda x: x[0], expected)), 99)
    Collector(buffer, cart_pole(is_batched), policy).warm_up(20, progress=False)
    assert_same(everything(buffer), expected)
    assert (expected.step_type == LAST).sum() == 3 and expected.policy_info.any()


def test_a_python_policy_in_an_unbatched_environment_gets_unbatched_state():
    class Smoothing(py_policy.PyPolicy):
        def _action(self, time_step, state):
            state = 0.5 * state + time_step.observation
            return PolicyStep(np.int64(state[2] > 0), state, state)

    environment = cart_pole(False)
    vector = environment.observation_spec()
    policy = Smoothing(environment.time_step_spec(), environment.action_spec(), vector, vector)
    buffer = ReplayBuffer(policy.collect_data_spec, 99)
    Collector(buffer, environment, policy).warm_up(2, progress=False)
    first, second = everything(buffer).observation
    assert_same(everything(buffer).policy_info, np.stack([first, 0.5 * first + second]))


def collector_for(environment):
    policy = Counting(environment)
    return Collector(ReplayBuffer(policy.collect_data_spec, 10_000), environment, policy)


def test_a_batch_of_several_environments_is_refused():
    with pytest.raises(InvalidArgumentError, match="batch of 2"):
        collector_for(BatchedPyEnvironment([cart_pole(False), cart_pole(False)], False))


class Lander(gym.Env):
    """As in Gym's LunarLander, `game_over` means a crash, which is only one way to end."""

    observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(2)

    def __init__(self):
        self.scores = []

    def reset(self):
        self.game_over, self._steps = False, 0
        return 0

    def step(self, _):
        self._steps += 1
        is_done = self._steps == 2 + len(self.scores)
        if is_done:
            self.game_over = len(self.scores) == 1
            self.scores.append(self._steps)
        return self._steps, 1.0, is_done, {}


def test_an_episode_that_ends_without_a_crash_is_scored():
    game = Lander()
    assert_scores(collector_for(suite_gym.wrap_env(game)), game.scores, 4)


def test_an_environments_own_game_over_joins_episodes_into_games():
    class TwoLives(PyEnvironmentBaseWrapper):
        game_over = property(lambda self: len(self.scores) % 2 == 0)
        unwrapped = None

    collector = collector_for(TwoLives(suite_gym.wrap_env(Lander())))
    collector.warm_up(2 + 3 + 4 + 5, progress=False)
    assert (collector.episodes, collector.mean_score, collector.max_score) == (2, 7, 9)


class AsGym(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (128,), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def __init__(self, game):
        self._game, self.ale = game, game.unwrapped.ale

    def reset(self):
        return self._game.reset()[0]

    def step(self, action):
        observation, reward, is_done, _, info = self._game.step(action)
        return observation, reward, is_done, info


@pytest.mark.parametrize("plays_on", [False, True])
def test_a_game_is_scored_whether_or_not_a_reset_plays_on(plays_on):
    game = OneLife(plays_on)
    assert_scores(collector_for(GymWrapper(AsGym(game))), game.scores, 2)


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_game_is_scored_under_the_wrappers_that_step_on_after_a_lost_life(is_batched):
    class WithGameOver(gym.Wrapper):
        game_over = property(lambda self: self.ale.game_over())

    game = OneLife(plays_on=True)
    environment = GymWrapper(WithGameOver(AsGym(game)), auto_reset=False)
    environment = atari_wrappers.AtariTimeLimit(environment, 10_000)
    if is_batched:
        environment = BatchedPyEnvironment([environment], multithreading=False)
    assert_scores(collector_for(environment), game.scores, 2)


def test_a_collector_does_not_go_on_with_an_episode_in_a_stream_that_another_has_taken():
    policy = Counting(cart_pole(False))
    buffer = ReplayBuffer(policy.collect_data_spec, 99)
    one, other = (Collector(buffer, cart_pole(False), policy) for _ in range(2))
    one.warm_up(2, progress=False)
    other.warm_up(3, progress=False)
    with pytest.raises(InvalidStepError, match="another writer"):
        one.warm_up(1, progress=False)
    one.warm_up(2, progress=False)
    assert everything(buffer).policy_info.tolist() == [0, 1, 0, 1, 2, 0, 1]
