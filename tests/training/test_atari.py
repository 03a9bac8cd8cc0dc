import gymnasium
import numpy as np
import pytest

from replay_tf import InvalidArgumentError
from replay_tf.training.atari import Atari, shrink
from replay_tf.training.config_files import load_settings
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


@pytest.mark.parametrize(
    ("game", "size"),
    [("pong", 84), ("ms_pacman", 84), ("riverraid", 64), ("air_raid", 84), ("carnival", 105)],
)
def test_a_frame_is_the_average_over_its_area_of_the_screen(game, size):
    environment = Atari(game)
    environment.reset()
    for _ in range(3):
        for _ in range(25):
            observation = environment.step(environment.action_space.sample())[0]
        last_screen = environment._ale.getScreenGrayscale()
        exact = np.maximum(last_screen, environment._screens[1])
        frame = observation[..., -1] if size == 84 else shrink(exact, size)
        assert len(np.unique(exact)) > 2
        for _ in range(2):  # Cut each pixel into `size` slices, and share those out evenly.
            exact = exact.repeat(size, 0).reshape(size, len(exact), -1).mean(1).T
        assert np.abs(frame - exact).max() <= 0.5 + 1e-9


def sticky_probability(*bindings):
    settings = load_settings("dqn_pong", bindings).environment
    return make_environment(settings, 0)._ale.getFloat("repeat_action_probability")


@pytest.mark.parametrize(
    "game", ["ALE/Pong-v5", "Pong-v0", "Pong-v4", "PongNoFrameskip-v0", "PongNoFrameskip-v4"]
)
def test_actions_are_as_sticky_as_ale_py_registers_the_id(game):
    registered = gymnasium.spec(game).kwargs["repeat_action_probability"]
    assert sticky_probability(f"environment.game={game}") == registered


@pytest.mark.parametrize(
    ("game", "bound", "expected"),
    [
        ("pong", None, 0),
        ("ale/pong", None, 0.25),
        ("PongDeterministic-v0", None, 0.25),
        ("PongDeterministic-v4", None, 0),
        ("ALE/Pong-v5", 0, 0),
        ("Pong-v4", 0.5, 0.5),
    ],
)
def test_stickiness_follows_the_name_unless_it_is_bound(game, bound, expected):
    binding = [] if bound is None else [f"environment.sticky_action_probability={bound}"]
    assert sticky_probability(f"environment.game={game}", *binding) == expected


def test_an_environment_that_dqn_cannot_play_is_refused():
    with pytest.raises(InvalidArgumentError, match="Discrete actions"):
        make_environment(Environment("Pendulum-v1"), 0)
