"""Frames from random play, recorded once and cached on disk. Imports no TensorFlow.

A recording is a folder of numbered parts. Each part holds whole episodes and is seeded by its
number, so a recording can be interrupted or extended.
"""

import contextlib
import dataclasses
import io
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import gymnasium
import numpy as np
import zstandard

from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.simulators import SIMULATORS
from replay_tf.training.atari import Atari

# A frame, and values in the order of COLUMNS, for each step.
Episode = Iterable[tuple[np.ndarray, tuple]]

FIRST, MID, LAST = 0, 1, 2
COLUMNS = {
    "step_type": np.int32,
    "action": np.int64,
    "next_step_type": np.int32,
    "reward": np.float32,
    "discount": np.float32,
}
# Parts start small, so that a short recording is quick, and double up to the largest size.
_SMALLEST_PART, _LARGEST_PART, _LARGEST_SIMULATED_PART = 250, 8_000, 2_000


def default_folder() -> Path:
    """Where recordings are cached for this user."""
    root = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(root or Path.home() / ".cache") / "replay_tf" / "recordings-1"


@dataclasses.dataclass(frozen=True)
class Recording:
    """Random play of the ALE game or the simulator called `name`.

    It has one row for each step that a TF-Agents driver would write, boundary steps included.
    """

    name: str
    folder: Path = dataclasses.field(default_factory=default_folder)

    def has(self, steps: int) -> bool:
        """Whether that many are cached."""
        paths = itertools.takewhile(Path.exists, map(self._path, itertools.count()))
        return sum(map(_length, paths)) >= steps

    def extend(self, steps: int) -> Iterator[int]:
        """Records until at least `steps` are cached, yielding the total after each new part."""
        total = 0
        for number in itertools.count():
            if total >= steps:
                return
            missing = not self._path(number).exists()
            if missing:
                self._record(number)
            total += _length(self._path(number))
            if missing:
                yield total

    def rows(self) -> Iterator[tuple[np.ndarray, dict[str, np.generic]]]:
        """Endless (frame, columns) pairs. Parts that are not cached are recorded on the way."""
        for number in itertools.count():
            if not self._path(number).exists():
                self._record(number)
            with np.load(self._path(number)) as part:
                columns = [part[name] for name in COLUMNS]
                shape = tuple(part["frame_shape"])
                frames = zstandard.ZstdDecompressor().stream_reader(part["frames"])
            for values in zip(*columns):
                frame = np.empty(shape, np.uint8)
                if frames.readinto(frame) != frame.nbytes:
                    raise OSError(f"{self._path(number)} is damaged; delete it to record it again")
                yield frame, dict(zip(COLUMNS, values))

    def _path(self, number: int) -> Path:
        return self.folder / self.name / f"{number:05}.npz"

    def _record(self, number: int) -> None:
        if self.name in SIMULATORS:
            with tempfile.TemporaryDirectory() as scratch:
                isolated(_simulate, self.name, str(self.folder.absolute()), number, scratch)
        else:
            episodes = map(play_episode, itertools.repeat(Atari(self.name, seed=number, stack=1)))
            self.write_part(number, episodes, _LARGEST_PART)

    def write_part(self, number: int, episodes: Iterator[Episode], largest: int) -> None:
        steps = min(_SMALLEST_PART << number, largest)
        rows: list[tuple] = []
        packed = io.BytesIO()
        with zstandard.ZstdCompressor(level=3).stream_writer(packed, closefd=False) as frames:
            while len(rows) < steps:
                for frame, row in next(episodes):
                    frames.write(frame.tobytes())
                    rows.append(row)
        arrays: dict = {
            name: np.array(values, dtype)
            for (name, dtype), values in zip(COLUMNS.items(), zip(*rows))
        }
        path = self._path(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}.tmp")
        with unfinished.open("wb") as file:
            np.savez(
                file,
                frames=np.frombuffer(packed.getbuffer(), np.uint8),
                frame_shape=frame.squeeze().shape,
                **arrays,
            )
        unfinished.replace(path)


def episode_of(frames: list[np.ndarray] | np.ndarray) -> Episode:
    """With no actions or rewards, which take the same room whatever they are."""
    types = [FIRST, *[MID] * (len(frames) - 2), LAST, FIRST]
    return zip(frames, ((now, 0, then, 0.0, 1.0) for now, then in itertools.pairwise(types)))


def _length(path: Path) -> int:
    with np.load(path) as part:
        return len(part["step_type"])


def _simulate(name: str, folder: str, number: int, scratch: str) -> None:
    os.chdir(scratch)
    with contextlib.closing(SIMULATORS[name].episodes(number)) as played:
        episodes = map(episode_of, played)
        Recording(name, Path(folder)).write_part(number, episodes, _LARGEST_SIMULATED_PART)


def play_episode(
    environment: gymnasium.Env, policy: Callable[[np.ndarray], int] | None = None
) -> Episode:
    """One episode, whose actions are random unless there is a policy."""
    frame, _ = environment.reset()
    step_type = FIRST
    while step_type != LAST:
        action = policy(frame) if policy else environment.action_space.sample()
        next_frame, reward, terminated, truncated, _ = environment.step(action)
        next_step_type = LAST if terminated or truncated else MID
        yield frame, (step_type, action, next_step_type, reward, float(not terminated))
        frame, step_type = next_frame, next_step_type
    yield frame, (LAST, 0, FIRST, 0.0, 1.0)
