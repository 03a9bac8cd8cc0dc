import copy

import numpy as np
import pytest
from gymnasium import spaces

from replay_tf import ArraySpec, gymnasium_spec
from tests.helpers import assert_same, mapped, spec_like

SPACES = [
    spaces.Discrete(3, start=5),
    spaces.Discrete(3, start=-7),
    spaces.MultiDiscrete([[2, 3]], start=[[4, -9]]),
    spaces.MultiBinary([2, 2]),
    spaces.Box(np.float32([0.1, -np.inf, -1]), np.float32([np.inf, -2, 1])),
    spaces.Box(3, 9, (2,), np.uint8),
    spaces.Box(2**62 + 1, 2**62 + 2, (), np.int64),
    spaces.Box(1, 1, (2,), bool),
    spaces.Dict(a=spaces.Tuple([spaces.Discrete(2, start=1), spaces.Box(1, 2, (1,))])),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_a_preprocessor_is_probed_with_a_member_and_no_random_number_is_drawn(space):
    def preprocess(observation):
        assert observation in space
        return observation

    space.seed(0)
    untouched = copy.deepcopy(space)
    spec = gymnasium_spec(space, space, preprocess)
    sample = space.sample()
    assert_same(sample, untouched.sample())
    assert spec.observation == spec.action == spec_like(mapped(np.asarray, sample))


def test_a_discrete_observation_can_be_looked_up():
    codes = {number: np.eye(3, dtype=np.float32)[number - 5] for number in (5, 6, 7)}
    spec = gymnasium_spec(spaces.Discrete(3, start=5), spaces.Discrete(2), codes.__getitem__)
    assert spec.observation == ArraySpec((3,), np.float32)
