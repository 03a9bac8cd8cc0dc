"""The buffers that the stress suite's threads share, and the job of each thread."""

import contextlib
import functools
import itertools
import math
import os
import random
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import replay_tf
from tests.endurance.stress import lifetimes, processes, readers
from tests.endurance.stress.checker import NO_START, TIMED_OUT, Checker
from tests.endurance.stress.readers import Request
from tests.endurance.stress.steps import EPISODE_STEPS, VIEWS, Steps
from tests.invariants import check_invariants

Job = Callable[[], None]


class _Setup(NamedTuple):
    capacity: int
    max_bytes: int
    codec: str = "auto"
    is_prioritized: bool = True
    has_directory: bool = False
    limiter: replay_tf.RateLimiter | None = None


_SETUPS = [
    _Setup(100_000, 12_000_000),
    _Setup(100_000, 1_500_000),
    _Setup(80, 3_000_000, "zstd"),
    _Setup(100_000, 1_500_000, is_prioritized=False, has_directory=True),
    _Setup(400, 6_000_000, is_prioritized=False, limiter=replay_tf.RateLimiter(10, 8, 400, 0.3)),
]
_MIXED = (1, 3)  # The mixture has a prioritized buffer, and the one with a directory.
_STREAMS = 4
_BATCH_SIZES = (8, 48)
_READER_SECONDS = 2.0  # A reader is used for at most this long before the next is made.
_CLEAR_SECONDS, _FORK_SECONDS = 7, 1  # These are the longest pauses.
_CHILD_SECONDS, _POLL_SECONDS = 10, 0.1
_NEARLY_FULL = 0.8


class Trial:
    """Shared buffers and their jobs. `pause_scale` shortens the pauses between rare events."""

    def __init__(self, screens: np.ndarray, folder: str, pause_scale: float) -> None:
        self._steps = Steps(screens)
        self._folder = folder
        self._pause_scale = pause_scale
        self.checker = Checker(self._steps)
        self._foreign_graphs = processes.ForeignGraphs(self.checker)
        # A child starts slowly beside the threads, so a short run has only this one.
        self._foreign_graphs.run()
        self._next_child_at = time.monotonic() + _CHILD_SECONDS
        self.buffers = [self._new_buffer(setup) for setup in _SETUPS]
        mixture = replay_tf.Mixture([self.buffers[at] for at in _MIXED], [0.6, 0.4])
        self._sources: list[tuple[replay_tf.ReplayBuffer | replay_tf.Mixture, bool]] = [
            *((buffer, setup.is_prioritized) for buffer, setup in zip(self.buffers, _SETUPS)),
            (mixture, True),
        ]
        self.hub = replay_tf.ActorHub(self.buffers[0])
        # Threads append each new extreme to these, since one assignment could undo another.
        self.fullness = [0.0]
        self.compression = [math.inf]
        self.has_used_files = False

    def jobs(self) -> list[Job]:
        """Returns what each thread does again and again."""
        writer = self.hub.writer(_STREAMS - 1)
        ways = readers.NUMPY_WAYS, readers.EAGER_WAYS, readers.TRACED_WAYS
        return [
            *(self._adder("steps added", one.add_batch, _STREAMS - 1) for one in self.buffers),
            self._adder("steps added by an actor", lambda step, stream: writer(step), 1),
            *(self._reads(own).__next__ for own in ways),
            self._update,
            self._restore,
            self._load,
            self._clear,
            functools.partial(lifetimes.close_under_a_reader, self.checker),
            functools.partial(lifetimes.drop_under_readers, self.checker),
            self._run_a_child,
            *([self._fork] if hasattr(os, "fork") else []),
        ]

    def note_memory(self) -> None:
        """Notes how near each buffer is to its budget, and how well a full one compresses."""
        for buffer, setup in zip(self.buffers, _SETUPS):
            stats = buffer.stats()
            if stats.bytes_on_disk:
                self.has_used_files = True
            share = stats.bytes_used / setup.max_bytes
            if share > self.fullness[-1]:
                self.fullness.append(share)
            ratio = stats.bytes_uncompressed / stats.bytes_used
            if share > _NEARLY_FULL and ratio < self.compression[-1]:
                self.compression.append(ratio)

    def finish(self) -> None:
        """Makes the checks that need the threads to have ended, and closes the buffers."""
        for buffer in self.buffers:
            check_invariants(buffer)
            buffer.close()
        self.checker.check_kept_batches()

    def _new_buffer(self, setup: _Setup) -> replay_tf.ReplayBuffer:
        return replay_tf.ReplayBuffer(
            self._steps.spec,
            setup.capacity,
            num_streams=_STREAMS,
            sampler=replay_tf.Prioritized() if setup.is_prioritized else replay_tf.Uniform(),
            codec=setup.codec,
            max_bytes=setup.max_bytes,
            rate_limiter=setup.limiter,
            directory=f"{self._folder}/frames" if setup.has_directory else None,
        )

    def _pause(self, longest: float) -> None:
        time.sleep(random.random() * longest * self._pause_scale)

    def _any_request(self) -> Request:
        source, is_prioritized = random.choice(self._sources)
        return Request(source, is_prioritized, random.choice(_BATCH_SIZES), random.choice(VIEWS))

    def _adder(self, name: str, add: Callable[..., object], streams: int) -> Job:
        starts = itertools.count(random.randrange(1000) * EPISODE_STEPS, EPISODE_STEPS)

        def add_an_episode() -> None:
            first = next(starts)
            stream = int(streams * random.random() ** 3)  # The streams grow at different rates.
            for number in range(first, first + EPISODE_STEPS):
                try:
                    add(self._steps.numbered(number), stream=stream)
                except replay_tf.ReplayTimeoutError as error:
                    if TIMED_OUT not in str(error):
                        raise
                    return
                self.checker.count(name)

        return add_an_episode

    def _reads(self, ways: readers.Ways) -> Iterator[None]:
        """Yields after each read. A reader is dropped for the next with its ops in flight."""
        for way, new_reader in itertools.cycle(ways.items()):
            reader = new_reader(self._any_request())
            deadline = time.monotonic() + random.random() * _READER_SECONDS * self._pause_scale
            is_due = False
            while not is_due:
                self.checker.read(reader, way, NO_START, TIMED_OUT)
                is_due = time.monotonic() > deadline
                yield

    def _update(self) -> None:
        source, _ = random.choice(self._sources)
        with contextlib.suppress(replay_tf.NotEnoughDataError, replay_tf.ReplayTimeoutError):
            keys = source.sample(8)[1].keys
            source.update(keys, self._steps.new_images(len(keys), np.random.default_rng()))
            self.checker.count("steps updated", len(keys))

    def _restore(self) -> None:
        """Restores one buffer from another's checkpoint, or from its own if it has a directory."""
        saved, setup = random.choice(list(zip(self.buffers, _SETUPS)))
        restored = saved if setup.has_directory else random.choice(self.buffers)
        path = tf.train.Checkpoint(replay=saved).write(f"{self._folder}/ckpt")
        tf.train.Checkpoint(replay=restored).read(path).assert_consumed()
        self.checker.count("checkpoints saved and restored")

    def _load(self) -> None:
        random.choice(self.buffers).save(f"{self._folder}/file")
        loaded = replay_tf.ReplayBuffer.load(f"{self._folder}/file")
        check_invariants(loaded)
        for keys in np.array_split(loaded.starts(), len(loaded) // 256 + 1):
            self.checker.check(loaded.get(keys), "files")
        self.checker.count("files saved and loaded")

    def _clear(self) -> None:
        self._pause(_CLEAR_SECONDS)
        random.choice(self.buffers).clear()
        self.checker.count("clears")

    def _fork(self) -> None:
        self._pause(_FORK_SECONDS)
        processes.fork_and_sample(self.checker, self._any_request())

    def _run_a_child(self) -> None:
        """Starts a child now and then. It pauses in short calls, for which the run's end waits."""
        if time.monotonic() < self._next_child_at:
            time.sleep(_POLL_SECONDS)
            return
        self._foreign_graphs.run()
        self._next_child_at = time.monotonic() + _CHILD_SECONDS
