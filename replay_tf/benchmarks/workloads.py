"""The streams of steps that buffers are measured on."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replay_tf import ArraySpec, Trajectory
from replay_tf.benchmarks.recordings import (
    COLUMNS,
    FIRST,
    LAST,
    MID,
    Recording,
    default_folder,
    episode_of,
    make_step,
)
from replay_tf.benchmarks.simulators import SIMULATORS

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
CLIP_SUFFIX = ".npy"
# These are the usual ways to give a network bytes as float32.
SCALINGS = {"x / 255": lambda x: x / 255, "x / 127.5 - 1": lambda x: x / 127.5 - 1}
_GENERATED_EPISODE_STEPS = 1_000
_VECTOR_SIZE = 17  # HalfCheetah's observations have this size.


@dataclasses.dataclass(frozen=True)
class Workload:
    """The steps of an ALE game, a simulator, a clip, `NOISE` or `VECTORS`.

    A clip is named by the path of its .npy file. Games and noise come in 84x84x4 stacks.
    """

    name: str
    folder: Path = dataclasses.field(default_factory=default_folder)  # It holds the recordings.
    channel_first: bool = False
    scaling: str | None = None  # A key of SCALINGS.

    @property
    def is_clip(self) -> bool:
        return self.name.endswith(CLIP_SUFFIX)

    @property
    def recording(self) -> Recording | None:
        """The recording that has the frames, unless they are generated or the user's."""
        is_recorded = self.name not in (NOISE, VECTORS) and not self.is_clip
        return Recording(self.name, self.folder) if is_recorded else None

    def steps(self, count: int) -> Iterator[Trajectory]:
        """Yields the first `count` steps, unbatched. An episode's first frame fills its stack."""
        depth = 1 if self.name == VECTORS or self.is_clip else 4
        if self.name in SIMULATORS:
            depth = SIMULATORS[self.name].stack
        stack: collections.deque = collections.deque(maxlen=depth)
        for step in self.unstacked_steps(count):
            stack.extend([step.observation] * (depth if step.step_type == FIRST else 1))
            yield step._replace(observation=self._joined(stack))

    def unstacked_steps(self, count: int) -> Iterator[Trajectory]:
        """Yields the same steps, each with only its newest frame."""
        if self.recording:
            steps = self.recording.play()
        else:
            steps = self._clip_steps() if self.is_clip else self._generated_steps()
        for step in itertools.islice(steps, count):
            if self.scaling:
                frame = SCALINGS[self.scaling](step.observation.astype(np.float32))
                step = step._replace(observation=frame)
            yield step

    def example(self) -> Trajectory:
        """Returns one step, to take shapes and dtypes from."""
        return next(self.steps(1))

    def _joined(self, stack: collections.deque) -> np.ndarray:
        if len(stack) == 1:
            return stack[0]
        if self.channel_first:
            return np.array([plane.T for frame in stack for plane in np.atleast_3d(frame).T])
        return np.dstack(stack)

    def _clip_steps(self) -> Iterator[Trajectory]:
        # The file is mapped only while it is played, so its pages are charged to no buffer.
        frames = np.load(self.name, mmap_mode="r")
        for step in episode_of(frames):
            frame = np.array(step.observation, frames.dtype.newbyteorder("="), order="C")
            yield step._replace(observation=frame)

    def _generated_steps(self) -> Iterator[Trajectory]:
        random = np.random.default_rng(0)
        step_types = [FIRST, *[MID] * (_GENERATED_EPISODE_STEPS - 2), LAST, FIRST]
        while True:
            actions = random.integers(6, size=_GENERATED_EPISODE_STEPS)
            rewards = random.normal(size=_GENERATED_EPISODE_STEPS)
            for values in zip(step_types, actions, step_types[1:], rewards, itertools.repeat(1)):
                yield make_step(self._generated_frame(random), *values)

    def _generated_frame(self, random: np.random.Generator) -> np.ndarray:
        if self.name == NOISE:
            return np.frombuffer(random.bytes(84 * 84), np.uint8).reshape(84, 84)
        return random.standard_normal(_VECTOR_SIZE, np.float32)


class Case(NamedTuple):
    """A number of steps of a workload, and their label in the report."""

    label: str
    workload: Workload
    steps: int

    def channel_first(self) -> "Case":
        workload = dataclasses.replace(self.workload, channel_first=True)
        return Case(f"{self.label}, channel-first", workload, self.steps)

    def as_floats(self, scaling: str) -> "Case":
        workload = dataclasses.replace(self.workload, scaling=scaling)
        return Case(f"{self.label}, {scaling}", workload, self.steps)


def map_fields(function: Callable[..., Any], *steps: Trajectory) -> Trajectory:
    """Returns a step whose every array is the function of that array in each of `steps`."""
    fields = {
        name: function(*(getattr(step, name) for step in steps))
        for name in ("observation", *COLUMNS)
    }
    return steps[0]._replace(**fields)


def spec_like(step: Trajectory, spec_type: Callable[..., Any] = ArraySpec) -> Trajectory:
    return map_fields(lambda array: spec_type(array.shape, array.dtype), step)
