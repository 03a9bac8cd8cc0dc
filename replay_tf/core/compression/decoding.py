"""Turns payloads back into frames, on two cores when the batch is large."""

import _thread
import contextlib
import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replay_tf.core.compression.payloads import Payloads, codec_table, lay_end_to_end
from replay_tf.core.kernels import stacks
from replay_tf.core.kernels.stacks import RAW, TARGET
from replay_tf.core.kernels.vectors import SLACK
from replay_tf.core.support import memory

_SMALLEST_SHARED_BATCH = 3 << 20  # Waking another thread takes about as long as building 1 MB.
_PORTION_BYTES = 1 << 21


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
    """Builds the TARGETs' stacks from frames[sample, time, slot] of these sizes. Thread-safe."""

    def __init__(self, slot_sizes: np.ndarray, targets: list[tuple], largest_frame: int) -> None:
        self._sizes, self._targets = slot_sizes, np.array(targets, TARGET)
        self._scratch_bytes = len(slot_sizes) * memory.padded(largest_frame + SLACK)
        self._idle: list[tuple[np.ndarray, ...]] = []

    def rebuild(self, frames: Payloads, slab: np.ndarray, offsets: list[int]) -> None:
        """Fills each target's output, which is at its offset in `slab`."""
        sources, table = frames.sources, frames.table
        table = codec_table(frames.codecs) if table is None else table
        owners: list = [frames]  # The second thread may outlast an interrupted caller.
        if not (frames.is_compiled or table["decoder"][1:].all()):
            owners.append(self._decompress(sources := sources.copy(), frames, table))
        arguments = sources, table, self._targets, slab, np.array(offsets), np.zeros(1, np.int64)
        if len(slab) < _SMALLEST_SHARED_BATCH:
            return self._work(arguments, owners)
        job = _Job(functools.partial(self._work, arguments, owners))
        _second_core.offer(job)
        self._work(arguments, owners)
        job.finish()

    def _work(self, arguments: tuple, _owners: Any) -> None:
        try:
            scratch = self._idle.pop()
        except IndexError:
            size, slots = self._scratch_bytes, len(self._sizes)
            space = memory.aligned(memory.lazy_zeros(size + memory.ALIGNMENT), size)
            scratch = space, np.zeros(slots, stacks.HELD_FRAME), np.zeros(slots, np.int64)
        stacks.rebuild(*arguments, *scratch)
        self._idle.append(scratch)

    def _decompress(self, sources: np.ndarray, frames: Payloads, table: np.ndarray) -> np.ndarray:
        """Decompresses the frames that Python must, each once, and points `sources` at them."""
        pending = (sources["codec"] != RAW) & (table["decoder"][sources["codec"]] == 0)
        found = sources[pending]
        _, firsts, repeats = np.unique(found["address"], return_index=True, return_inverse=True)
        sizes = stacks.frame_sizes(sources, self._sizes)[pending][firsts]
        distinct, decompressed = found[firsts], np.empty(sizes.sum(), np.uint8)
        space, at = decompressed.data, 0
        for (address, length, codec), size in zip(distinct.tolist(), sizes.tolist()):
            payload = ctypes.string_at(address, length)
            space[at : at + size] = frames.codecs[codec].decompress(payload, size)
            at += size
        distinct["length"], distinct["codec"] = sizes, RAW
        lay_end_to_end(distinct, decompressed)
        sources[pending] = distinct[repeats]
        return decompressed


def decoded_frames(frames: Payloads, size: int) -> Iterator[np.ndarray]:
    """A list of frames of one size, as [frame, byte] arrays in turn."""
    rebuilder = Rebuilder(np.array([size]), [stacks.target_of(0, 1, 0, 1, size, size, 1)], size)
    step = max(_PORTION_BYTES // size, 1)
    for start in range(0, len(frames.sources), step):
        sources = frames.sources[start : start + step].reshape(-1, 1, 1)
        decoded = np.empty(len(sources) * size, np.uint8)
        rebuilder.rebuild(frames._replace(sources=sources), decoded, [0])
        yield decoded.reshape(-1, size)
