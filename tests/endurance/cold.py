"""The suite on a buffer that is larger than memory, whose batches come straight from the disk.

It needs Linux, and 21 GB of disk where temporary files go. It may run under a cap on memory.
"""

from __future__ import annotations  # Naming ReplayBuffer would import TensorFlow.

import array
import contextlib
import ctypes
import mmap
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

import replay_tf
from replay_tf.benchmarks.report import Options, Report, Row, Table
from replay_tf.benchmarks.timing import median_ratio
from replay_tf.benchmarks.trials import BATCHES
from replay_tf.benchmarks.workloads import Workload, spec_like
from replay_tf.core.buffer import buffer_of
from replay_tf.core.selecting import select_starts
from tests.endurance.disk import ENOUGH_STEPS, endless_steps, fill_to_bytes
from tests.endurance.measuring import isolated, private_bytes, report_figures, seconds

_BYTES, _WARM_UP_BYTES = 20 * 10**9, 10**7
_TURNS, _CHECKED_BATCHES = 21, 400
_FETCHED = "bytes from the disk, over the payloads'"
_VIEW = replay_tf.Window(2)


class _MappedFile(NamedTuple):
    """A page's file, and the range of addresses at which it is mapped."""

    path: str
    start: int
    stop: int


class _Extent(NamedTuple):
    """Some bytes of a file."""

    path: str
    offset: int
    length: int


class _Checker:
    """Keeps a hash of every observation that is added, and compares batches with them."""

    def __init__(self) -> None:
        self._digests = array.array("Q")
        self.checked = 0
        self.wrong = 0

    def note(self, step: replay_tf.Trajectory) -> replay_tf.Trajectory:
        self._digests.append(xxh3_64_intdigest(step.observation))
        return step

    def read(self, reader: Callable[[], tuple]) -> tuple[float, np.ndarray]:
        """Reads and checks one batch. Returns the milliseconds of the reading, and the keys."""
        start = time.perf_counter()
        items, info = reader()
        milliseconds = (time.perf_counter() - start) * 1e3
        keys = info.keys.numpy()
        for first_key, window in zip(keys, items.observation.numpy()):
            for key, observation in enumerate(window, first_key):
                self.checked += 1
                if xxh3_64_intdigest(observation) != self._digests[key]:
                    self.wrong += 1
        return milliseconds, keys


def cold(options: Options, report: Report) -> None:
    """Measures what such a buffer keeps in memory, and its batches beside plain reads."""
    if not options.clips:
        report.note("Skipped the buffer that is larger than memory, which needs a --clip.")
        return
    found, batches = isolated(
        _trial,
        options.clips[0].workload,
        options.scaled(_BYTES, 10**6),
        options.scaled(_TURNS, 1),
        options.scaled(_CHECKED_BATCHES, 2),
    )
    report_figures(report, "Larger than memory", found)
    report.at_most("cold: wrong frames", found["wrong frames"], 0)
    share = found["private MB"] / found["MB on disk"]
    report.at_most("cold: private memory, as a share of the payloads", share, 0.03)
    for batch, row in batches.items():
        report.row("A traced batch of windows of two from a cold cache, ms", batch, row)
        report.at_most(f"cold: {batch}x2, time over plain preads", row["ratio"], 1.5)
        report.at_least(f"cold: {batch}x2, {_FETCHED}", row[_FETCHED], 0.9)


def _trial(clip: Workload, size: int, turns: int, checked_batches: int) -> tuple[Row, Table]:
    """Returns the figures of the whole buffer, and a row for each size of a cold batch."""
    import tensorflow as tf

    steps = endless_steps(clip)
    spec = spec_like(next(steps))
    checker = _Checker()
    with tempfile.TemporaryDirectory() as root:
        with replay_tf.ReplayBuffer(spec, ENOUGH_STEPS, directory=f"{root}/warm-up") as buffer:
            fill_to_bytes(buffer, steps, min(size, _WARM_UP_BYTES))
            _traced_reader(buffer, BATCHES[0])()
        before = private_bytes()
        with replay_tf.ReplayBuffer(spec, ENOUGH_STEPS, directory=f"{root}/frames") as buffer:
            found = {"filling, s": seconds(fill_to_bytes, buffer, map(checker.note, steps), size)}
            stats = buffer.stats()
            reader = _traced_reader(buffer, BATCHES[0])
            checkpoint = tf.train.Checkpoint(replay=buffer)
            found["first checkpoint, s"] = seconds(checkpoint.write, f"{root}/c")
            times = [checker.read(reader)[0] for _ in range(checked_batches)]
            found |= {
                f"{BATCHES[0]}x2 as the cache stands, ms": median(times),
                "steps": stats.steps,
                "MB on disk": stats.bytes_on_disk / 1e6,
                "MB in memory, by stats()": stats.bytes_in_memory / 1e6,
                "private MB": (private_bytes() - before) / 1e6,
                "private MB of the whole process": private_bytes() / 1e6,
            }
            batches = {
                str(batch): _beside_preads(buffer, batch, turns, checker) for batch in BATCHES
            }
            drop_from_cache(buffer)
        with replay_tf.ReplayBuffer(spec, ENOUGH_STEPS, directory=f"{root}/frames") as buffer:
            found["restoring, s"] = seconds(tf.train.Checkpoint(replay=buffer).read, f"{root}/c")
            checker.read(_traced_reader(buffer, BATCHES[-1]))
    return found | {"frames checked": checker.checked, "wrong frames": checker.wrong}, batches


def _traced_reader(buffer: replay_tf.ReplayBuffer, batch: int) -> Callable[[], tuple]:
    import tensorflow as tf

    iterator = iter(buffer.as_dataset(batch, _VIEW))
    return tf.function(lambda: next(iterator), autograph=False).get_concrete_function()


def _beside_preads(
    buffer: replay_tf.ReplayBuffer, batch: int, turns: int, checker: _Checker
) -> Row:
    """Times cold batches, and plain reads of the same bytes.

    Ours goes first, so any cache below this system's favours the plain reads.
    """
    reader = _traced_reader(buffer, batch)
    checker.read(reader)
    ours, theirs = [], []
    fetched = needed = 0
    for _ in range(turns):
        drop_from_cache(buffer)
        before = _bytes_from_disk()
        milliseconds, keys = checker.read(reader)
        fetched += _bytes_from_disk() - before
        ours.append(milliseconds)
        drop_from_cache(buffer)
        extents = list(_payload_extents(buffer, keys))
        needed += sum(extent.length for extent in extents)
        theirs.append(_pread_milliseconds(extents))
    return {
        "ours": median(ours),
        "preads": median(theirs),
        "ratio": median_ratio(ours, theirs),
        _FETCHED: fetched / needed,
    }


def _pread_milliseconds(extents: list[_Extent]) -> float:
    with contextlib.ExitStack() as closing:
        files = [closing.enter_context(open(extent.path, "rb")) for extent in extents]
        start = time.perf_counter()
        for file, extent in zip(files, extents):
            os.pread(file.fileno(), extent.length, extent.offset)
        return (time.perf_counter() - start) * 1e3


def _bytes_from_disk() -> int:
    """Returns how many bytes this process has read from a disk, and not from the cache."""
    return int(re.findall(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])


def _mapped_files(buffer: replay_tf.ReplayBuffer) -> list[_MappedFile]:
    folder = re.escape(str(buffer_of(buffer).directory))
    maps = Path("/proc/self/maps").read_text()
    found = re.findall(rf"(?m)^(\w+)-(\w+) .* ({folder}/.*\.page)$", maps)
    return [_MappedFile(path, int(start, 16), int(stop, 16)) for start, stop, path in found]


def _payload_extents(buffer: replay_tf.ReplayBuffer, keys: np.ndarray) -> Iterator[_Extent]:
    """Yields where the payloads of these windows lie. Neighbours are joined."""
    core = buffer_of(buffer)
    selection = core.with_state(select_starts, core.plan(_VIEW), np.asarray(keys))
    payloads = np.unique(selection.frames.payload_refs)
    payloads = payloads[payloads["length"] > 0]
    starts = payloads["address"]
    stops = starts + payloads["length"]
    files = _mapped_files(buffer)
    for start, stop in zip(np.setdiff1d(starts, stops), np.setdiff1d(stops, starts)):
        for file in files:
            if file.start <= start < file.stop:
                yield _Extent(file.path, int(start - file.start), int(stop - start))


def drop_from_cache(buffer: replay_tf.ReplayBuffer) -> None:
    """Has the system forget the buffer's files, which must have been synced."""
    for path, start, stop in _mapped_files(buffer):
        # The system drops nothing that is still in a page table.
        address, length = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
        ctypes.CDLL(None).madvise(address, length, mmap.MADV_DONTNEED)
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
