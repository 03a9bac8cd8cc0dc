"""A server, a writer and a learner for Reverb or its stand-in, each in a process of its own."""

import contextlib
import itertools
import time

from xxhash import xxh3_64_intdigest

from replay_tf import Trajectory
from replay_tf.benchmarks import timing
from replay_tf.benchmarks.peers import REVERBS, Reverb
from replay_tf.benchmarks.timing import Timer, Turn
from replay_tf.benchmarks.trials import (
    BATCHES,
    is_exact_batch,
    numbered_steps,
    trimmed_resident_bytes,
)
from replay_tf.benchmarks.workloads import Case

_FEW_BATCHES = 10


class Role:
    """What one process does with the library called `name`, for the steps of a case."""

    _peer: Reverb

    def __init__(self, name: str, case: Case) -> None:
        self._case = case
        self._peer_type = REVERBS[name]

    def connect(self, port: int) -> None:
        self._peer = self._peer_type(self._case.workload.example(), port=port)

    def resident_bytes(self) -> int:
        return trimmed_resident_bytes()


class Server(Role):
    """Runs servers, each with one table."""

    def __init__(self, name: str, case: Case) -> None:
        super().__init__(name, case)
        self._servers: list[Reverb] = []

    def serve(self, capacity: int) -> int:
        """Starts a server beside those that already run, and returns its port."""
        self._servers.append(self._peer_type(self._case.workload.example(), capacity))
        return self._servers[-1].port


class Writer(Role):
    """Writes the steps in order through TF-Agents' observer, and starts over with each server."""

    def connect(self, port: int) -> None:
        super().connect(port)
        self._steps = numbered_steps(self._case)
        self._digests: list[int] = []
        self._background = contextlib.ExitStack()

    def write(self, count: int) -> Turn:
        """Times writing the next steps, which are made beforehand, until the server has them."""
        steps = [self._next_step() for _ in range(count)]
        timing.freeze_heap()
        start = time.perf_counter()
        for step in steps:
            self._peer.add(step)
        self._peer.flush()
        return Turn(count, start, time.perf_counter())

    def start_writing(self, steps_a_second: float) -> None:
        """Writes further steps at a steady rate on another thread, until `stop_writing`."""
        due_times = itertools.count(time.perf_counter(), 1 / steps_a_second)

        def write_when_due() -> None:
            time.sleep(max(next(due_times) - time.perf_counter(), 0))
            self._peer.add(self._next_step())

        thread = timing.busy_thread(write_when_due, time.time)  # `clocked_loop` has this clock.
        self._write_times = self._background.enter_context(thread)

    def stop_writing(self) -> list[float]:
        """Returns when each step since `start_writing` was written, once the server has them."""
        self._background.close()
        self._peer.flush()
        return self._write_times

    def digests(self) -> list[int]:
        """Returns the hash of the observation of each step that was written."""
        return self._digests

    def _next_step(self) -> Trajectory:
        step = next(self._steps)
        self._digests.append(xxh3_64_intdigest(step.observation))
        return self._peer.prepare(step)


class Learner(Role):
    """Reads batches of windows of two through TF-Agents' `as_dataset`, inside `tf.function`."""

    def warm_up(self) -> None:
        """Reads a few batches, so that the server has set up whatever reading takes."""
        for _ in itertools.islice(self._peer.dataset(BATCHES[0]), _FEW_BATCHES):
            pass

    def trace(self, batch: int) -> list[str]:
        """Prepares every way to read batches of this size from now on, and returns their names."""
        self._ways = self._peer.ways_to_read(batch)
        self._ways["two streams"] = self._peer.two_stream_dataset(batch)
        self._timers: dict[str, Timer] = {
            way: timing.clocked_loop(dataset) for way, dataset in self._ways.items()
        }
        return list(self._ways)

    def read(self, way: str, seconds: float) -> Turn:
        timing.freeze_heap()
        return self._timers[way](seconds)

    def check(self, way: str, digests: list[int]) -> tuple[bool, int]:
        """Returns whether some batches are exact, and the resident bytes while they are read."""
        import tensorflow as tf

        iterator = iter(self._ways[way])
        read = tf.function(lambda: next(iterator), autograph=False)
        is_exact = all(is_exact_batch(self._peer, read(), digests) for _ in range(_FEW_BATCHES))
        return is_exact, self.resident_bytes()
