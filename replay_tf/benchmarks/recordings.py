"""Steps of random play, which are recorded once and cached on disk.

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
from typing import Any

import gymnasium
import numpy as np
import zstandard

from replay_tf import Trajectory
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.simulators import SIMULATORS
from replay_tf.training.atari import Atari

FIRST, MID, LAST = 0, 1, 2
# These are the fields of a step besides its frame, in the order that `make_step` takes them.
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
    """Returns where recordings are cached for this user."""
    root = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(root or Path.home() / ".cache") / "replay_tf" / "recordings-1"


@dataclasses.dataclass(frozen=True)
class Recording:
    """Random play of the ALE game or the simulator called `name`.

    It has every step that a TF-Agents driver would write, boundary steps included.
    """

    name: str
    folder: Path

    def has(self, steps: int) -> bool:
        """Returns whether that many steps are cached."""
        paths = itertools.takewhile(Path.exists, map(self._path, itertools.count()))
        return sum(map(_steps_in, paths)) >= steps

    def extend(self, steps: int) -> Iterator[int]:
        """Records until at least `steps` are cached, and yields the total after each part."""
        for total in itertools.accumulate(map(_steps_in, self._parts())):
            yield total
            if total >= steps:
                return

    def play(self) -> Iterator[Trajectory]:
        """Yields steps without end, each with a single frame as its observation."""
        for path in self._parts():
            with np.load(path) as part:
                columns = [part[name] for name in COLUMNS]
                shape = tuple(part["frame_shape"])
                frames = zstandard.ZstdDecompressor().stream_reader(part["frames"])
            for values in zip(*columns):
                frame = np.empty(shape, np.uint8)
                if frames.readinto(frame) != frame.nbytes:
                    raise OSError(f"{path} is damaged; delete it to record it again")
                yield make_step(frame, *values)

    def write_part(
        self, number: int, episodes: Iterator[Iterable[Trajectory]], largest: int
    ) -> None:
        """Stores whole episodes until the part has as many steps as its number calls for."""
        steps: list[Trajectory] = []
        packed = io.BytesIO()
        with zstandard.ZstdCompressor(level=3).stream_writer(packed, closefd=False) as frames:
            while len(steps) < min(_SMALLEST_PART << number, largest):
                for step in next(episodes):
                    frames.write(step.observation.tobytes())
                    steps.append(step._replace(observation=None))
        path = self._path(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}.tmp")
        columns: dict = {name: [getattr(step, name) for step in steps] for name in COLUMNS}
        with unfinished.open("wb") as file:
            np.savez(
                file,
                frames=np.frombuffer(packed.getbuffer(), np.uint8),
                frame_shape=step.observation.squeeze().shape,
                **columns,
            )
        unfinished.replace(path)

    def _path(self, number: int) -> Path:
        return self.folder / self.name / f"{number:05}.npz"

    def _parts(self) -> Iterator[Path]:
        """Yields each part's path without end, and records those that are not cached."""
        for number in itertools.count():
            if not self._path(number).exists():
                self._record(number)
            yield self._path(number)

    def _record(self, number: int) -> None:
        if self.name in SIMULATORS:
            with tempfile.TemporaryDirectory() as scratch:
                isolated(_simulate, Recording(self.name, self.folder.absolute()), number, scratch)
        else:
            episodes = map(play_episode, itertools.repeat(Atari(self.name, seed=number, stack=1)))
            self.write_part(number, episodes, _LARGEST_PART)


def make_step(frame: np.ndarray, *values: Any) -> Trajectory:
    """Returns a step from its frame and a value for each of `COLUMNS`."""
    columns = {name: dtype(value) for (name, dtype), value in zip(COLUMNS.items(), values)}
    return Trajectory(observation=frame, policy_info=(), **columns)


def episode_of(frames: list[np.ndarray] | np.ndarray) -> Iterator[Trajectory]:
    """Yields the frames as one episode, with no actions or rewards."""
    step_types = [FIRST, *[MID] * (len(frames) - 2), LAST, FIRST]
    for frame, step_type, next_step_type in zip(frames, step_types, step_types[1:]):
        yield make_step(frame, step_type, 0, next_step_type, 0.0, 1.0)


def play_episode(
    environment: gymnasium.Env, policy: Callable[[np.ndarray], int] | None = None
) -> Iterator[Trajectory]:
    """Yields the steps of one episode, whose actions are random unless there is a policy."""
    frame, _ = environment.reset()
    step_type = FIRST
    while step_type != LAST:
        action = policy(frame) if policy else environment.action_space.sample()
        next_frame, reward, terminated, truncated, _ = environment.step(action)
        next_step_type = LAST if terminated or truncated else MID
        discount = 0.0 if terminated else 1.0
        yield make_step(frame, step_type, action, next_step_type, reward, discount)
        frame, step_type = next_frame, next_step_type
    yield make_step(frame, LAST, 0, FIRST, 0.0, 1.0)


def _steps_in(path: Path) -> int:
    with np.load(path) as part:
        return len(part["step_type"])


def _simulate(recording: Recording, number: int, scratch: str) -> None:
    os.chdir(scratch)
    with contextlib.closing(SIMULATORS[recording.name].episodes(number)) as episodes:
        recording.write_part(number, map(episode_of, episodes), _LARGEST_SIMULATED_PART)
