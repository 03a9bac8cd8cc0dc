"""The streams of steps that buffers are measured on. Imports no TensorFlow."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replay_tf.benchmarks import clips
from replay_tf.benchmarks.recordings import COLUMNS, FIRST, LAST, MID, Recording, default_folder
from replay_tf.benchmarks.simulators import SIMULATORS
from replay_tf.core.spec.trajectories import Trajectory

GAMES = (
    "pong",
    "breakout",
    "seaquest",
    "space_invaders",
    "ms_pacman",
    "qbert",
    "enduro",
    "beam_rider",
    "riverraid",
    "zaxxon",
)
QUICK_GAMES = ("pong", "seaquest", "enduro")  # From the easiest to compress to the hardest.
NOISE, VECTORS = "noise", "vectors"
CHANNEL_FIRST = ", channel-first"
# The usual ways to give a network bytes as float32: what they are divided by, and then lowered by.
SCALINGS = {", x / 255": (255.0, 0.0), ", x / 127.5 - 1": (127.5, 1.0)}
_SYNTHETIC_EPISODE_STEPS = 1_000
_VECTOR_SIZE = 17  # As in HalfCheetah.


@dataclasses.dataclass(frozen=True)
class Workload:
    """An ALE game (84x84x4), a simulator, a clip's path, `NOISE` (84x84x4) or `VECTORS` (17)."""

    name: str
    folder: Path = dataclasses.field(default_factory=default_folder)
    channel_first: bool = False
    scaling: str = ""  # One of SCALINGS, or none.

    @classmethod
    def in_folder(cls, name: str, folder: str) -> "Workload":
        """A name may end in CHANNEL_FIRST, and then in one of SCALINGS."""
        scaling = next(filter(name.endswith, SCALINGS), "")
        name = name.removesuffix(scaling)
        channel_first = name.endswith(CHANNEL_FIRST)
        return cls(name.removesuffix(CHANNEL_FIRST), Path(folder), channel_first, scaling)

    @property
    def recording(self) -> Recording | None:
        """Where the frames come from, unless they are generated or the user's."""
        if self.name in (NOISE, VECTORS) or self._is_clip:
            return None
        return Recording(self.name, self.folder)

    def steps(self, count: int) -> Iterator[Trajectory]:
        """The first `count` steps, unbatched. An episode opens with its first frame repeated."""
        depth = self._depth
        stack: collections.deque = collections.deque(maxlen=depth)
        for frame, columns in itertools.islice(self._rows(), count):
            stack.extend([self._scaled(frame)] * (depth if columns["step_type"] == FIRST else 1))
            yield Trajectory(observation=self._observation(stack), policy_info=(), **columns)

    def frames(self, count: int) -> Iterator[np.ndarray]:
        """The newest image of each of those steps."""
        return (self._scaled(frame) for frame, _ in itertools.islice(self._rows(), count))

    def example(self) -> Trajectory:
        """One step, to take shapes and dtypes from."""
        return next(self.steps(1))

    @property
    def _is_clip(self) -> bool:
        return self.name.endswith(clips.SUFFIX)

    @property
    def _depth(self) -> int:
        if self.name in SIMULATORS:
            return SIMULATORS[self.name].stack
        return 1 if self.name == VECTORS or self._is_clip else 4

    def _scaled(self, frame: np.ndarray) -> np.ndarray:
        if not self.scaling:
            return frame
        divisor, offset = SCALINGS[self.scaling]
        return frame.astype(np.float32) / divisor - offset

    def _observation(self, stack: collections.deque) -> np.ndarray:
        if len(stack) == 1:
            return stack[0]
        if self.channel_first:
            return np.array([plane.T for frame in stack for plane in np.atleast_3d(frame).T])
        return np.dstack(stack)

    def _rows(self) -> Iterator[tuple[np.ndarray, dict[str, np.generic]]]:
        if self._is_clip:
            return clips.rows(self.name)
        return self.recording.rows() if self.recording else self._generated_rows()

    def _generated_rows(self) -> Iterator[tuple[np.ndarray, dict[str, np.generic]]]:
        random = np.random.default_rng(0)
        frame: np.ndarray
        step_types = [FIRST, *[MID] * (_SYNTHETIC_EPISODE_STEPS - 2), LAST]
        while True:
            values = (
                step_types,
                random.integers(6, size=len(step_types)),
                np.roll(step_types, -1),
                random.normal(size=len(step_types)),
                np.ones(len(step_types)),
            )
            for row in zip(*map(np.array, values, COLUMNS.values())):
                if self.name == NOISE:
                    frame = np.frombuffer(random.bytes(84 * 84), np.uint8).reshape(84, 84)
                else:
                    frame = random.standard_normal(_VECTOR_SIZE, np.float32)
                yield frame, dict(zip(COLUMNS, row))
