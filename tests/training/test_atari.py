import numpy as np
import pytest

from replay_tf import InvalidArgumentError
from replay_tf.training.atari import Atari
from replay_tf.training.environments import canonical_name, make_environment
from replay_tf.training.settings import Environment


def test_observations_are_sliding_stacks_that_open_with_a_repeated_frame():
    environment = Atari("seaquest", seed=1)
    before, _ = environment.reset()
    assert (before.shape, before.dtype) == ((84, 84, 4), np.uint8)
    assert (before == before[..., :1]).all()
    for _ in range(20):
        after = environment.step(3)[0]
        assert np.array_equal(after[..., :3], before[..., 1:])
        before = after
    assert (after[..., 0] != after[..., 3]).any()


@pytest.mark.parametrize(
    "name", ["space_invaders", "SpaceInvadersNoFrameskip-v4", "ALE/SpaceInvaders-v5"]
)
def test_a_game_can_be_named_in_any_usual_way(name):
    assert canonical_name(name) == "space_invaders"


def test_an_environment_that_dqn_cannot_play_is_refused():
    with pytest.raises(InvalidArgumentError, match="Discrete actions"):
        make_environment(Environment("Pendulum-v1"), 0)
