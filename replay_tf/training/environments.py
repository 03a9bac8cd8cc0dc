"""Makes the environment that a config names, without importing TensorFlow."""

import difflib

import gymnasium

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.training.atari import Atari, is_atari, rom_name, sticky_probability_of
from replay_tf.training.settings import Environment


def canonical_name(game: str) -> str:
    """Returns ale-py's name for an Atari game, or else the Gymnasium id that it was given."""
    if not is_atari(game):
        if game in gymnasium.registry:
            return game
        ids = {
            name.lower(): name
            for name, spec in gymnasium.registry.items()
            if "ale_py" not in str(spec.entry_point)
        }
        if close := difflib.get_close_matches(game.lower(), ids, n=1, cutoff=0.75):
            raise InvalidArgumentError(
                f"unknown environment {game!r}; did you mean {ids[close[0]]!r}?"
            )
    return rom_name(game)  # For an unknown name, this suggests the nearest Atari game.


def make_environment(settings: Environment, seed: int) -> gymnasium.Env:
    name = canonical_name(settings.game)
    if name not in gymnasium.registry:
        sticky = settings.sticky_action_probability
        return Atari(
            name,
            seed=seed,
            sticky_action_probability=sticky_probability_of(settings.game)
            if sticky is None
            else sticky,
            episodic_life=settings.episodic_life,
        )
    try:
        environment = gymnasium.make(name)
    except (gymnasium.error.Error, ImportError) as error:
        raise InvalidArgumentError(f"cannot make {name!r}: {error}") from None
    spaces = environment.observation_space, environment.action_space
    if not all(map(isinstance, spaces, (gymnasium.spaces.Box, gymnasium.spaces.Discrete))):
        raise InvalidArgumentError(
            f"DQN needs Box observations and Discrete actions; {name!r} has {spaces}"
        )
    environment.reset(seed=seed)
    return environment
