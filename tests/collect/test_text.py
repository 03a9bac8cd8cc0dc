"""Gymnasium's `Text`, as an observation and as an action."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from replay_tf import (
    ArraySpec,
    GymnasiumWriter,
    InvalidStepError,
    ReplayBuffer,
    VectorWriter,
    gymnasium_spec,
)
from tests.helpers import everything


class Echo(gymnasium.Env):
    observation_space = spaces.Dict(heard=spaces.Text(9, min_length=2), time=spaces.Discrete(3))
    action_space = spaces.Text(9)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"heard": "hello", "time": 0}, {}

    def step(self, action):
        self.time += 1
        return {"heard": action, "time": self.time}, 0.0, self.time == 2, False, {}


def new_buffer(**options):
    def preprocess(observation):
        assert observation in Echo.observation_space
        return observation

    spec = gymnasium_spec(Echo.observation_space, Echo.action_space, preprocess)
    assert spec.observation["heard"] == spec.action == ArraySpec((), bytes)
    return ReplayBuffer(spec, 99, **options)


HEARD = {
    None: [b"hello", b"one", b"longer"],
    2: [[b"", b"hello"], [b"hello", b"one"], [b"one", b"longer"]],
}


@pytest.mark.parametrize("history", HEARD)
def test_one_environment(history):
    environment, buffer = Echo(), new_buffer(history=history)
    writer = GymnasiumWriter(buffer)
    if history:
        stack = buffer.stack_observation(environment.reset()[0])
        assert stack["heard"].tolist() == HEARD[history][0]
    acted_on = [writer.reset(environment.reset()[0])]
    for action in ("one", "longer"):
        observation, *outcome, _ = environment.step(action)
        acted_on.append(writer.step(action, outcome[0], observation, *outcome[1:]))
    stored = everything(buffer)
    assert [one["heard"].tolist() for one in acted_on] == HEARD[history]
    assert stored.observation["heard"].tolist() == HEARD[history]
    assert stored.action.tolist() == [b"one", b"longer", b""]


def test_an_observation_that_is_too_long_is_refused_before_it_waits_for_its_step():
    writer = GymnasiumWriter(buffer := new_buffer(max_bytes=100_000))
    writer.reset({"heard": "hello", "time": 0})
    with pytest.raises(InvalidStepError, match="the limit"):
        writer.step("a", 0, {"heard": "a" * 20_000, "time": 1}, False, False)
    writer.step("a", 0, {"heard": "a", "time": 1}, True, False)
    assert everything(buffer).observation["heard"].tolist() == [b"hello", b"a"]


@pytest.mark.parametrize("history", HEARD)
def test_a_vector_of_them(history):
    envs, buffer = SyncVectorEnv([Echo] * 2), new_buffer(history=history, num_streams=2)
    writer = VectorWriter(buffer, envs)
    acted_on = [writer.reset(envs.reset()[0])]
    for action in ("one", "longer", "unheard", "one", "longer"):
        observations, *outcome, _ = envs.step(actions := (action, action))
        acted_on.append(writer.step(actions, outcome[0], observations, *outcome[1:]))
    assert np.stack([one["heard"] for one in acted_on], 1).tolist() == [HEARD[history] * 2] * 2
    assert everything(buffer).observation["heard"].tolist() == HEARD[history] * 4
