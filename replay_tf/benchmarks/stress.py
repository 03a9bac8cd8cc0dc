"""Threads that add, sample, update, save, restore and clear all at once, on colour frames."""

import collections
import faulthandler
import itertools
import logging
import math
import tempfile
import time
from collections.abc import Callable
from typing import Any

import ale_py
import numpy as np
from ale_py import roms

import replay_tf
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.measuring import freeze_heap, repeating
from replay_tf.benchmarks.report import Options, Report
from replay_tf.core.buffer import buffer_of
from replay_tf.core.kernels.rows import FIRST, LAST, MID
from replay_tf.core.spec.trajectories import Trajectory

_STREAMS = 4
_EPISODE_STEPS = 25
# The capacity, budget and codec of each buffer. All restore each other's checkpoints.
_BUFFERS = [(100_000, 12_000_000, "auto"), (100_000, 1_500_000, "auto"), (80, 3_000_000, "zstd")]
_VIEWS = [
    replay_tf.Window(3),
    replay_tf.NStep(3, 0.5),
    replay_tf.MonteCarlo(0.5),
    replay_tf.MonteCarlo(1),
    replay_tf.Episode(4),
]
_HANG_SECONDS = 120
_CLEAR_SECONDS = 7
_NEARLY_FULL = 0.8


def stress(options: Options, report: Report) -> None:
    """A crash or a hang ends the run."""
    seconds = options.scaled(600, 5)
    found = isolated(run_threads, seconds, options.scaled(3000))
    for name, value in found.items():
        report.row(f"{seconds} s of threads at once", name, {"measured": value})
    report.at_most("stress: wrong steps", found["wrong steps"], 0)
    for name in ("steps checked", "steps checked in tf.data", "steps checked in files"):
        report.at_least(f"stress: {name}", found[name], 1)
    report.at_least("stress: least compression near the budget", found["least compression"], 1)
    report.at_most("stress: most bytes_used over max_bytes", found["fullest"], 1.01)


def play_in_colour(game: str, count: int) -> np.ndarray:
    """Screens of random play, at half their size."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    emulator, random = ale_py.ALEInterface(), np.random.default_rng(0)
    emulator.setInt("random_seed", 0)
    emulator.setInt("frame_skip", 2)
    emulator.loadROM(str(roms.get_rom_path(game)))
    actions, screens = emulator.getMinimalActionSet(), []
    for choice in random.integers(len(actions), size=count):
        emulator.act(actions[choice])
        screens.append(emulator.getScreenRGB()[::2, ::2].copy())
        if emulator.game_over():
            emulator.reset_game()
    return np.stack(screens)


def run_threads(seconds: float, screens: int) -> dict[str, float]:
    logging.getLogger("replay_tf").setLevel(logging.ERROR)
    faulthandler.enable()
    played = np.concatenate([play_in_colour(game, screens) for game in ("enduro", "zaxxon")])
    with tempfile.TemporaryDirectory() as folder:
        trial = _Trial(played, folder)
        jobs = trial.jobs()
        freeze_heap()
        with trial.hub, repeating(*(trial.counted(*job) for job in jobs)):
            deadline, longest = time.monotonic() + seconds, 0.0
            while time.monotonic() < deadline or len(trial.finished_at) < len(jobs):
                waited = trial.longest_wait()
                longest = max(longest, waited)
                # It goes off by itself, as this thread may hang with the others.
                faulthandler.dump_traceback_later(max(_HANG_SECONDS - waited, 0.001), exit=True)
                trial.weigh()
                time.sleep(0.002)
    for buffer in trial.buffers:
        buffer_of(buffer).check_invariants()
    faulthandler.cancel_dump_traceback_later()
    extremes = {"fullest": max(trial.fullness), "least compression": min(trial.compression)}
    return {**trial.counts, **extremes, "longest call s": longest}


class _Trial:
    """A step's number decides everything in it.

    A restore can cut an episode short, so every discount is 0: a return is then known all the same.
    """

    def __init__(self, screens: np.ndarray, folder: str) -> None:
        self._screens, self._folder = screens, folder
        self._random = np.random.default_rng(0)
        whole, real = replay_tf.ArraySpec((), np.int32), replay_tf.ArraySpec((), np.float32)
        image = replay_tf.ArraySpec(screens.shape[1:], np.uint8)
        self.buffers = [
            replay_tf.ReplayBuffer(
                Trajectory(whole, {"image": image, "number": whole}, whole, (), whole, real, real),
                capacity,
                num_streams=_STREAMS,
                sampler=replay_tf.Prioritized(),
                codec=codec,
                max_bytes=budget,
            )
            for capacity, budget, codec in _BUFFERS
        ]
        self.hub = replay_tf.ActorHub(self.buffers[0])
        self.counts: collections.Counter = collections.Counter({"wrong steps": 0})
        self.fullness, self.compression = [0.0], [math.inf]  # Each new extreme.
        self._started = time.monotonic()
        self.finished_at: dict[Callable, float] = {}

    def jobs(self) -> list[tuple[str, Callable[[], int]]]:
        """What each thread does again and again, and the name of what that counts."""
        own = [self._adder(buffer.add_batch, _STREAMS - 1) for buffer in self.buffers]
        writer = self.hub.writer(_STREAMS - 1)
        self._jobs = [
            *(("steps added", add) for add in own),
            ("steps added by an actor", self._adder(lambda step, stream: writer(step), 1)),
            ("steps checked", self._sampler(lambda buffer, view: buffer.batches(48, view))),
            (
                "steps checked in tf.data",
                self._sampler(lambda b, view: iter(b.as_dataset(8, view))),
            ),
            ("checkpoints saved and restored", self._restore),
            ("files saved and loaded", self._load),
            ("clears", self._clear),
        ]
        return self._jobs

    def counted(self, name: str, job: Callable[[], int]) -> Callable[[], None]:
        def run() -> None:
            count = job()
            self.counts[name] += count
            self.weigh()
            self.finished_at[job] = time.monotonic()

        return run

    def longest_wait(self) -> float:
        oldest = min(self.finished_at.get(job, self._started) for _, job in self._jobs)
        return time.monotonic() - oldest

    def weigh(self) -> None:
        for buffer, (_, budget, _) in zip(self.buffers, _BUFFERS):
            stats = buffer.stats()
            if (share := stats.bytes_used / budget) > self.fullness[-1]:
                self.fullness.append(share)
            ratio = stats.bytes_uncompressed / stats.bytes_used
            if share > _NEARLY_FULL and ratio < self.compression[-1]:
                self.compression.append(ratio)

    def _steps(self, numbers: Any) -> Trajectory:
        times = np.asarray(numbers) % _EPISODE_STEPS
        types = np.array([FIRST, *[MID] * (_EPISODE_STEPS - 2), LAST, FIRST], np.int32)
        seen = {"image": self._screens[numbers % len(self._screens)], "number": numbers}
        reward, discount = np.float32(numbers % 1009), np.float32(0 * numbers)
        return Trajectory(types[times], seen, numbers, (), types[times + 1], reward, discount)

    def _adder(self, add: Callable, streams: int) -> Callable[[], int]:
        starts = itertools.count(int(self._random.integers(1000)) * _EPISODE_STEPS, _EPISODE_STEPS)

        def add_an_episode() -> int:
            first, stream = next(starts), int(streams * self._random.random() ** 3)
            for number in range(first, first + _EPISODE_STEPS):
                add(self._steps(number), stream=stream)
            return _EPISODE_STEPS

        return add_an_episode

    def _sampler(self, new_iterator: Callable) -> Callable[[], int]:
        import tensorflow as tf

        pairs = list(itertools.product(self.buffers, _VIEWS))
        turns = itertools.cycle([(buffer, new_iterator(buffer, view)) for buffer, view in pairs])

        def sample_and_update() -> int:
            buffer, iterator = next(turns)
            try:
                items, info = tf.nest.map_structure(np.asarray, next(iterator))
            except (replay_tf.NotEnoughDataError, tf.errors.UnknownError) as error:
                if "cannot sample" not in str(error):
                    raise
                self.counts["draws that found no start"] += 1  # As after a clear.
                return 0
            buffer.update_priorities(info.keys, self._random.exponential(size=len(info.keys)))
            return self._check(items)

        return sample_and_update

    def _check(self, items: Any) -> int:
        """Counts the steps that differ from what was added, and returns how many it saw."""
        import tensorflow as tf

        if hasattr(items, "action_step"):
            numbers, following = items.action_step.action, items.next_time_step
            first, last = self._steps(numbers), self._steps(following.observation["number"])
            got = [items.time_step.observation, following.reward, following.observation]
            right = [first.observation, first.reward, last.observation]
        else:
            steps = getattr(items, "trajectory", items)
            kept = getattr(items, "mask", np.ones(steps.action.shape, bool))
            numbers = steps.action[kept]
            got = [tf.nest.map_structure(lambda leaf: leaf[kept], steps)]
            right = [self._steps(numbers)]
            if hasattr(items, "returns"):
                # A terminal step before a cut stands in for its own boundary step.
                right[0].step_type[1::2][numbers[1::2] == numbers[::2]] = LAST
                got.append(items.returns.repeat(2))
                right.append(steps.reward[:, 0].repeat(2))
        wrong = np.zeros(len(numbers), bool)
        for mine, theirs in zip(tf.nest.flatten(got), tf.nest.flatten(right), strict=True):
            wrong |= (mine != theirs).any(axis=tuple(range(1, mine.ndim)))
        self.counts["wrong steps"] += int(wrong.sum())
        return len(numbers)

    def _any_buffer(self) -> Any:
        return self.buffers[self._random.integers(len(self.buffers))]

    def _restore(self) -> int:
        import tensorflow as tf

        path = tf.train.Checkpoint(replay=self._any_buffer()).write(f"{self._folder}/ckpt")
        tf.train.Checkpoint(replay=self._any_buffer()).read(path).assert_consumed()
        return 1

    def _load(self) -> int:
        self._any_buffer().save(f"{self._folder}/file")
        loaded = replay_tf.ReplayBuffer.load(f"{self._folder}/file")
        buffer_of(loaded).check_invariants()
        for keys in np.array_split(loaded.starts(), len(loaded) // 256 + 1):
            self.counts["steps checked in files"] += self._check(loaded.get(keys)[0])
        return 1

    def _clear(self) -> int:
        time.sleep(self._random.random() * _CLEAR_SECONDS)
        self._any_buffer().clear()
        return 1
