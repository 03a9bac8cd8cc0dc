"""Plays Atari through ale-py, with the standard DQN preprocessing and without TensorFlow.

Screens are averaged by area to 84x84, which is within one level of OpenCV's `INTER_AREA`. A game
starts with up to 30 no-ops. Its id chooses nothing but the chance that the last action repeats:

| Id | Chance |
|---|---|
| `ALE/Pong-v5`, `Pong-v0`, `PongNoFrameskip-v0`, `PongDeterministic-v0` | 0.25 |
| `pong`, `Pong-v4`, `PongNoFrameskip-v4`, `PongDeterministic-v4` | 0 |

ale-py has no one-player `combat`, `joust`, `maze_craze` or `warlords`.
"""

import functools
import re
from typing import Any

import ale_py
import gymnasium
import numpy as np
from ale_py import roms

from replay_tf.core.errors import InvalidArgumentError, nearest
from replay_tf.core.jit.decorators import kernel

_MAX_FRAMES_PER_GAME = 108_000  # This is half an hour of play.
_SIZE = 84
_FRAME_SKIP = 4
_MAX_NOOPS = 30
_STICKY_PROBABILITY = 0.25
_GAME_ID = re.compile(
    r"(?P<namespace>ale/)?(?P<name>.*?)(noframeskip|deterministic)?(-v(?P<version>[045]))?",
    re.DOTALL,
)


class Atari(gymnasium.Env):
    """One ALE game as a Gymnasium environment whose observations are stacks of grey frames.

    A step repeats its action four times, takes the pixelwise maximum of the last two screens and
    shrinks it. Observations are fresh `(84, 84, stack)` uint8 arrays, newest frame last; a game
    opens with its first frame repeated. Rewards are the game's own, unclipped. An episode is a
    whole game or, with `episodic_life`, one life.
    """

    def __init__(
        self,
        game: str = "pong",
        *,
        seed: int = 0,
        stack: int = 4,
        sticky_action_probability: float = 0.0,
        episodic_life: bool = False,
    ) -> None:
        self.game = rom_name(game)
        self._episodic_life = episodic_life
        self._is_between_lives = False
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self._ale = ale_py.ALEInterface()
        self._ale.setFloat("repeat_action_probability", sticky_action_probability)
        self._ale.setInt("max_num_frames_per_episode", _MAX_FRAMES_PER_GAME)
        self._load(seed)
        self._actions = self._ale.getMinimalActionSet()
        self._screens = np.zeros((2, *self._ale.getScreenDims()), np.uint8)
        self._frames = [np.zeros((_SIZE, _SIZE), np.uint8)] * stack
        self.observation_space = gymnasium.spaces.Box(0, 255, (_SIZE, _SIZE, stack), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(self._actions), seed=seed)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:
            self._load(seed)
        if seed is not None or not self._is_between_lives:
            self._ale.reset_game()
            for _ in range(self._random.integers(_MAX_NOOPS + 1)):
                self._ale.act(ale_py.Action.NOOP)
                if self._ale.game_over():
                    self._ale.reset_game()
            self._ale.getScreenGrayscale(self._screens[0])
            self._frames[-1] = shrink(self._screens[0], _SIZE)
        self._is_between_lives = False
        self._frames = [self._frames[-1]] * len(self._frames)
        return np.stack(self._frames, axis=-1), self._info()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward = 0.0
        lives = self._ale.lives()
        for frames_left in reversed(range(_FRAME_SKIP)):
            reward += self._ale.act(self._actions[action])
            if frames_left < 2:
                self._ale.getScreenGrayscale(self._screens[frames_left])
        # Many games draw a sprite only on every other frame.
        self._frames = [*self._frames[1:], shrink(np.maximum(*self._screens), _SIZE)]
        terminated = self._ale.game_over(with_truncation=False)
        truncated = self._ale.game_truncated()
        if self._episodic_life and self._ale.lives() < lives and not (terminated or truncated):
            terminated = self._is_between_lives = True
        return np.stack(self._frames, axis=-1), reward, terminated, truncated, self._info()

    def _info(self) -> dict[str, Any]:
        return {"lives": self._ale.lives(), "game_over": self._ale.game_over()}

    def _load(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._ale.setInt("random_seed", seed % 2**31)
        self._ale.loadROM(str(roms.get_rom_path(self.game)))


def is_atari(game: str) -> bool:
    return _normalized(game) in _rom_names()


def rom_name(game: str) -> str:
    """Returns ale-py's name for a game written like `space_invaders` or `ALE/SpaceInvaders-v5`."""
    name = _normalized(game)
    known = _rom_names()
    if name not in known:
        meant = nearest(name, (other for other in known if _is_playable(known[other])))
        raise InvalidArgumentError(f"unknown Atari game {game!r}; did you mean {known[meant]!r}?")
    if not _is_playable(known[name]):
        raise InvalidArgumentError(
            f"ale-py does not offer {known[name]!r} as a one-player game; choose another"
        )
    return known[name]


def sticky_probability_of(game: str) -> float:
    """Returns the chance that the last action repeats, as the version in a game's id implies it."""
    parts: Any = _GAME_ID.fullmatch(game.lower())
    version = parts["version"] or ("5" if parts["namespace"] else "4")
    return 0.0 if version == "4" else _STICKY_PROBABILITY


def _normalized(game: str) -> str:
    """Returns only the letters and digits of the game's own name, such as "spaceinvaders"."""
    parts: Any = _GAME_ID.fullmatch(str(game).lower())
    return "".join(filter(str.isalnum, parts["name"]))


def _rom_names() -> dict[str, str]:
    """Returns ale-py's name for each game, under its normalized name."""
    return {name.replace("_", ""): name for name in roms.get_all_rom_ids()}


def _is_playable(rom: str) -> bool:
    """Returns false for the ROMs that ale-py ships but whose loading would end the process."""
    return bool(ale_py.ALEInterface.isSupportedROM(str(roms.get_rom_path(rom))))


def shrink(screen: np.ndarray, size: int) -> np.ndarray:
    """Returns a frame of `size` x `size`, whose pixels are the rounded means of what they cover."""
    rows, row_weights = _overlaps(screen.shape[0], size)
    columns, column_weights = _overlaps(screen.shape[1], size)
    frame = np.empty((size, size), np.uint8)
    line = np.empty(screen.shape[1], np.int32)
    _average(screen, rows, row_weights, columns, column_weights, line, frame)
    return frame


@functools.cache
def _overlaps(length: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the old pixels that each new one covers along an axis, and how much of each.

    In the units used here an old pixel is `size` long and a new one `length`, so all is whole.
    """
    new = np.arange(size)[:, None] * length
    old = np.arange(length) * size
    overlaps = (np.minimum(new + length, old + size) - np.maximum(new, old)).clip(0)
    pixels = np.argsort(-overlaps)[:, : np.count_nonzero(overlaps, axis=1).max()]
    return pixels.astype(np.uint32), np.take_along_axis(overlaps, pixels, 1).astype(np.int32)


@kernel
def _average(
    screen: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
    line: np.ndarray,
    frame: np.ndarray,
) -> None:
    for y in range(frame.shape[0]):
        # `line` gets the weighted sum of the screen's rows, and then its columns are summed.
        for x in range(len(line)):
            line[x] = 0
        for tap in range(rows.shape[1]):
            row = rows[y, tap]
            weight = row_weights[y, tap]
            for x in range(len(line)):
                line[x] += weight * screen[row, x]
        for x in range(frame.shape[1]):
            total = 0
            for tap in range(columns.shape[1]):
                total += column_weights[x, tap] * line[columns[x, tap]]
            frame[y, x] = np.rint(total / screen.size)
