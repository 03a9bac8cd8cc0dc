"""Turns sources back into frames, on two cores when the batch is large."""

import _thread
import contextlib
import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from replay_tf.core.compression.encoder import Scheme
from replay_tf.core.kernels import stacks
from replay_tf.core.kernels.runs import SLACK
from replay_tf.core.kernels.stacks import ADDRESS, BOOK, LENGTH, RAW
from replay_tf.core.support import memory

_SMALLEST_SHARED_BATCH = 3 << 20  # Waking another thread takes about as long as building 1 MB.
_PORTION_BYTES = 1 << 22


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Job:
    """Work that the second thread joins in, unless it is over by the time that thread is free."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._lock = threading.Lock()
        self._error: Exception | None = None

    def run(self) -> None:
        with self._lock:
            try:
                if self._work:
                    self._work()
            except Exception as error:
                self._error = error

    def finish(self) -> None:
        with self._lock:
            self._work = None
        if self._error:
            raise self._error


class _SecondCore:
    """One thread for the whole process, started on first use and again after a fork.

    Executors and `Thread.start` take locks in Python code, where a Ctrl-C can leave one held.
    """

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._exists, self._is_started = _usable_cores() > 1, False

    def offer(self, job: _Job) -> None:
        if self._exists:
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                if not self._is_started:
                    _thread.start_new_thread(self._serve, ())
                    self._is_started = True
                self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get().run()


_second_core = _SecondCore()


class Rebuilder:
    """Builds the stacks of steps with so many frames of up to `frame_bytes`. Thread-safe."""

    def __init__(self, frame_bytes: int, frames_in_step: int) -> None:
        self._places = frames_in_step
        self._room = -(-(frame_bytes + SLACK) // memory.ALIGNMENT) * memory.ALIGNMENT
        self._idle: list[tuple[np.ndarray, np.ndarray]] = []

    def rebuild(self, sources: np.ndarray, targets: np.ndarray, size: int, owners: Any) -> None:
        """Fills the targets' `size` bytes. `owners` keeps the payloads and the outputs alive."""
        claimed = np.zeros(1, np.int64)
        if size < _SMALLEST_SHARED_BATCH:
            return self._work(sources, targets, claimed, owners)
        job = _Job(functools.partial(self._work, sources, targets, claimed, owners))
        _second_core.offer(job)
        self._work(sources, targets, claimed, owners)
        job.finish()

    def _work(self, sources: np.ndarray, targets: np.ndarray, claimed: np.ndarray, _: Any) -> None:
        try:
            scratch = self._idle.pop()
        except IndexError:
            size = self._places * self._room + stacks.SPARE_BYTES
            space = memory.aligned(memory.lazy_zeros(size + memory.ALIGNMENT), size)
            scratch = space, np.zeros((stacks.CACHE_ROWS, self._places), np.int64)
        stacks.rebuild(sources, targets, claimed, *scratch)
        self._idle.append(scratch)


def run_codecs(sources: np.ndarray, sizes: np.ndarray, schemes: Sequence[Scheme]) -> list:
    """Decompresses the frames that Python must, each once, and points their sources at them.

    `sizes` broadcasts against the sources. Returns the frames, for the caller to keep alive.
    """
    pending = sources[..., BOOK] < 0
    found = sources[pending]
    _, firsts, repeats = np.unique(found[:, ADDRESS], return_index=True, return_inverse=True)
    distinct_sizes = np.broadcast_to(sizes, pending.shape)[pending][firsts]
    starts = np.cumsum(distinct_sizes) - distinct_sizes
    frames = np.empty(int(distinct_sizes.sum()), np.uint8)
    space = frames.data
    for (address, length, book), start, size in zip(
        found[firsts].tolist(), starts.tolist(), distinct_sizes.tolist()
    ):
        codec: Any = schemes[-book]
        space[start : start + size] = codec.decompress(ctypes.string_at(address, length), size)
    found[:, ADDRESS] = stacks.locate_array(frames) + starts[repeats]
    found[:, LENGTH] = distinct_sizes[repeats]
    found[:, BOOK] = RAW
    sources[pending] = found
    return [frames]


def decoded_frames(
    sources: np.ndarray, size: int, schemes: Sequence[Scheme]
) -> Iterator[np.ndarray]:
    """The frames of a list of sources, all of one size, as [frame, byte] arrays in turn."""
    rebuilder = Rebuilder(size, 1)
    portion = max(_PORTION_BYTES // size, 1)
    for start in range(0, len(sources), portion):
        part = sources[start : start + portion].copy()
        unpacked = run_codecs(part, np.array(size), schemes)
        frames = np.empty((len(part), size), np.uint8)
        target = [0, 1, 0, 1, size, size, stacks.locate_array(frames.reshape(-1))]
        targets = np.array([target], np.int64)
        rebuilder.rebuild(part.reshape(len(part), 1, 1, -1), targets, 0, (unpacked, frames))
        yield frames


def packed_payloads(sources: np.ndarray) -> np.ndarray:
    """The payloads of a list of sources, end to end."""
    packed = np.empty(int(sources[:, LENGTH].sum()), np.uint8)
    stacks.pack_payloads(np.ascontiguousarray(sources), packed)
    return packed
