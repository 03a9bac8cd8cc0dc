"""Atari through ale-py with the standard DQN preprocessing. Imports no TensorFlow."""

import re
from typing import Any

import ale_py
import gymnasium
import numpy as np
from ale_py import roms

import replay_tf
from replay_tf.core.errors import nearest
from replay_tf.training.shrinking import Shrinker

_MAX_FRAMES_PER_GAME = 108_000  # Half an hour of play.
_STICKY_PROBABILITY = 0.25
_ID = re.compile(r"(ale/)?(.*?)(?:noframeskip|deterministic)?(?:-v([045]))?", re.DOTALL)


class Atari(gymnasium.Env):
    """One ALE game as a Gymnasium environment whose observations are stacks of grey frames.

    A step repeats its action `frame_skip` times, takes the pixelwise maximum of the last two
    screens and shrinks it to `size` x `size`. Observations are fresh `(size, size, stack)` uint8
    arrays, newest frame last; a game opens with its first frame repeated. Rewards are the game's
    own, unclipped. An episode is a whole game or, with `episodic_life`, one life.
    """

    def __init__(
        self,
        game: str = "pong",
        *,
        seed: int = 0,
        size: int = 84,
        stack: int = 4,
        frame_skip: int = 4,
        max_noops: int = 30,
        sticky_action_probability: float = 0.0,
        episodic_life: bool = False,
    ) -> None:
        if min(size, stack, frame_skip) < 1 or max_noops < 0:
            raise replay_tf.InvalidArgumentError(
                "size, stack and frame_skip must be at least 1 and max_noops at least 0; "
                f"got {size}, {stack}, {frame_skip} and {max_noops}"
            )
        self.game = rom_name(game)
        self._frame_skip = frame_skip
        self._max_noops = max_noops
        self._episodic_life = episodic_life
        self._is_between_lives = False
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self._ale = ale_py.ALEInterface()
        self._ale.setFloat("repeat_action_probability", sticky_action_probability)
        self._ale.setInt("max_num_frames_per_episode", _MAX_FRAMES_PER_GAME)
        self._load(seed)
        self._actions = self._ale.getMinimalActionSet()
        self._screens = np.zeros((2, *self._ale.getScreenDims()), np.uint8)
        self._shrink = Shrinker(self._ale.getScreenDims(), size)
        self._frames = [np.zeros((size, size), np.uint8)] * stack
        self.observation_space = gymnasium.spaces.Box(0, 255, (size, size, stack), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(self._actions), seed=seed)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:
            self._load(seed)
        elif self._is_between_lives:
            self._is_between_lives = False
            self._frames = [self._frames[-1]] * len(self._frames)
            return self._observation(), self._info()
        self._is_between_lives = False
        self._ale.reset_game()
        for _ in range(self._random.integers(self._max_noops + 1)):
            self._ale.act(ale_py.Action.NOOP)
            if self._ale.game_over():
                self._ale.reset_game()
        self._ale.getScreenGrayscale(self._screens[0])
        self._frames = [self._shrink(self._screens[0])] * len(self._frames)
        return self._observation(), self._info()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward, lives = 0.0, self._ale.lives()
        for frames_left in reversed(range(self._frame_skip)):
            reward += self._ale.act(self._actions[action])
            if frames_left < 2:
                self._ale.getScreenGrayscale(self._screens[frames_left])
        # Many games draw a sprite only on every other frame.
        screen = np.maximum(*self._screens) if self._frame_skip > 1 else self._screens[0]
        self._frames = [*self._frames[1:], self._shrink(screen)]
        terminated = self._ale.game_over(with_truncation=False)
        truncated = self._ale.game_truncated()
        if self._episodic_life and self._ale.lives() < lives and not (terminated or truncated):
            terminated = self._is_between_lives = True
        return self._observation(), reward, terminated, truncated, self._info()

    def _info(self) -> dict[str, Any]:
        return {"lives": self._ale.lives(), "game_over": self._ale.game_over()}

    def _load(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._ale.setInt("random_seed", seed % 2**31)
        self._ale.loadROM(str(roms.get_rom_path(self.game)))

    def _observation(self) -> np.ndarray:
        return np.stack(self._frames, axis=-1)


def is_atari(game: str) -> bool:
    return _parsed(game)[0] in _roms()


def rom_name(game: str) -> str:
    """ale-py's name for a game written as `space_invaders` or `ALE/SpaceInvaders-v5`."""
    bare, known = _parsed(game)[0], _roms()
    if bare not in known:
        meant = nearest(bare, filter(_is_playable, known))
        raise replay_tf.InvalidArgumentError(
            f"unknown Atari game {game!r}; did you mean {known[meant]!r}?"
        )
    if not _is_playable(bare):
        raise replay_tf.InvalidArgumentError(
            f"ale-py does not offer {known[bare]!r} as a one-player game; choose another"
        )
    return known[bare]


def stickiness(game: str) -> float:
    """How often an id says that the last action repeats. A plain name, like -v4, says never."""
    return _STICKY_PROBABILITY if _parsed(game)[1] in ("0", "5") else 0.0


def _parsed(game: str) -> tuple[str, str | None]:
    """The name's letters and digits, and the version. All ids under ALE/ are of version 5."""
    parts: Any = _ID.fullmatch(str(game).lower())
    namespace, name, version = parts.groups()
    return "".join(filter(str.isalnum, name)), version or namespace and "5"


def _roms() -> dict[str, str]:
    return {name.replace("_", ""): name for name in roms.get_all_rom_ids()}


def _is_playable(bare: str) -> bool:
    """ale-py ships some ROMs whose loading ends the process."""
    return bool(ale_py.ALEInterface.isSupportedROM(str(roms.get_rom_path(_roms()[bare]))))
