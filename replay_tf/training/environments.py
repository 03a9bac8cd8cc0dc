"""Makes the environment that a config names. Imports no TensorFlow."""

import difflib

import gymnasium

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.training.atari import Atari, is_atari, rom_name, stickiness
from replay_tf.training.settings import Environment


def canonical_name(game: str) -> str:
    """An ALE game's name, or else a Gymnasium id."""
    if not is_atari(game):
        if game in gymnasium.registry:
            return game
        others = {name.lower(): name for name in gymnasium.registry if _is_plain_id(name)}
        for close in difflib.get_close_matches(game.lower(), others, n=1, cutoff=0.75):
            raise InvalidArgumentError(
                f"unknown environment {game!r}; did you mean {others[close]!r}?"
            )
    return rom_name(game)


def make_environment(settings: Environment, seed: int) -> gymnasium.Env:
    name = canonical_name(settings.game)
    if name not in gymnasium.registry:
        sticky = settings.sticky_action_probability
        return Atari(
            name,
            seed=seed,
            sticky_action_probability=stickiness(settings.game) if sticky is None else sticky,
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


def _is_plain_id(name: str) -> bool:
    return "ale_py" not in str(gymnasium.registry[name].entry_point)
