"""A buffer that is larger than memory: what it keeps there, and batches straight from the disk."""

import array
import contextlib
import ctypes
import functools
import mmap
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

import replay_tf
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.measuring import ratio, seconds, spec_like, trimmed_resident_bytes
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.trials import BATCHES
from replay_tf.core.buffer import buffer_of
from replay_tf.core.selecting import select_starts
from tests.endurance.disk import ENOUGH_STEPS, fill, steps_of

_BYTES, _TURNS, _CHECKED_BATCHES, _WARM_BYTES = 20 * 10**9, 21, 400, 10**7
_FETCHED = "bytes from the disk, over the payloads'"
_VIEW = replay_tf.Window(2)


def cold(options: Options, report: Report) -> None:
    """Needs Linux, and 21 GB of disk where temporary files go. It may run under a memory cap."""
    if not options.clips:
        return report.note("Skipped the buffer that is larger than memory, which needs a --clip.")
    counts = options.scaled(_BYTES, 10**6), options.scaled(_TURNS, 1)
    found, batches = isolated(
        _run, options.clips[0].path, *counts, options.scaled(_CHECKED_BATCHES, 2)
    )
    for name, value in found.items():
        report.row("Larger than memory", name, {"measured": value})
    report.at_most("cold: wrong frames", found["wrong frames"], 0)
    share = found["private MB"] / found["MB on disk"]
    report.at_most("cold: private memory, as a share of the payloads", share, 0.03)
    for batch, row in batches.items():
        report.row("A traced batch of windows of two from a cold cache, ms", batch, row)
        report.at_most(f"cold: {batch}x2, time over plain preads", row["ratio"], 1.5)
        report.at_least(f"cold: {batch}x2, {_FETCHED}", row[_FETCHED], 0.9)
    return None


def _run(clip: str, size: int, turns: int, checked: int) -> tuple[dict, dict]:
    import tensorflow as tf

    steps, digests = steps_of(clip), array.array("Q")
    wrong: list[bool] = []
    new_buffer = functools.partial(replay_tf.ReplayBuffer, spec_like(next(steps)), ENOUGH_STEPS)

    def noted(step: Any) -> Any:
        digests.append(xxh3_64_intdigest(step.observation))
        return step

    def check(items: Any, info: Any) -> np.ndarray:
        for key, pair in zip(keys := info.keys.numpy(), items.observation.numpy()):
            wrong.extend(xxh3_64_intdigest(pair[at]) != digests[key + at] for at in range(2))
        return keys

    with tempfile.TemporaryDirectory() as root:
        with new_buffer(directory=f"{root}/warm-up") as buffer:
            fill(buffer, steps, min(size, _WARM_BYTES))
            _reader(buffer, BATCHES[0])()
        before = _private_bytes()
        with new_buffer(directory=f"{root}/frames") as buffer:
            found = {"filling, s": seconds(lambda: fill(buffer, map(noted, steps), size))}
            stats, read = buffer.stats(), _reader(buffer, BATCHES[0])
            found["first checkpoint, s"] = seconds(
                lambda: tf.train.Checkpoint(replay=buffer).write(f"{root}/c")
            )
            times = [_timed_batch(read, check)[0] for _ in range(checked)]
            found |= {
                f"{BATCHES[0]}x2 as the cache stands, ms": median(times) * 1e3,
                "steps": stats.steps,
                "MB on disk": stats.bytes_on_disk / 1e6,
                "MB in memory, by stats()": stats.bytes_in_memory / 1e6,
                "private MB": (_private_bytes() - before) / 1e6,
                "private MB of the whole process": _private_bytes() / 1e6,
            }
            batches = {batch: _beside_preads(buffer, batch, turns, check) for batch in BATCHES}
            _drop_from_cache(buffer)
        with new_buffer(directory=f"{root}/frames") as buffer:
            restore = tf.train.Checkpoint(replay=buffer).read
            found["restoring, s"] = seconds(lambda: restore(f"{root}/c"))
            check(*_reader(buffer, BATCHES[-1])())
    return found | {"frames checked": len(wrong), "wrong frames": sum(wrong)}, batches


def _reader(buffer: Any, batch: int) -> Any:
    import tensorflow as tf

    iterator = iter(buffer.as_dataset(batch, _VIEW))
    return tf.function(lambda: next(iterator), autograph=False).get_concrete_function()


def _timed_batch(read: Any, check: Any) -> tuple[float, np.ndarray]:
    batch: list = []
    return seconds(lambda: batch.extend(read())), check(*batch)


def _beside_preads(buffer: Any, batch: int, turns: int, check: Any) -> dict[str, float]:
    """Ours goes first, so any cache below this system's favours the preads."""
    read, ours, theirs = _reader(buffer, batch), [], []
    fetched = needed = 0
    check(*read())
    for _ in range(turns):
        _drop_from_cache(buffer)
        before = _bytes_read()
        taken, keys = _timed_batch(read, check)
        ours.append(taken * 1e3)
        fetched += _bytes_read() - before
        _drop_from_cache(buffer)
        with contextlib.ExitStack() as closing:
            reads = [
                (closing.enter_context(open(path, "rb")).fileno(), length, offset)
                for path, offset, length in _extents(buffer, keys)
            ]
            needed += sum(length for _, length, _ in reads)
            theirs.append(seconds(functools.partial(_pread_all, reads)) * 1e3)
    times = {"ours": median(ours), "preads": median(theirs), "ratio": ratio(ours, theirs)}
    return times | {_FETCHED: fetched / needed}


def _bytes_read() -> int:
    """From a disk, and not from the cache."""
    return int(re.findall(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])


def _pread_all(reads: list[tuple[int, int, int]]) -> None:
    for read in reads:
        os.pread(*read)


def _mapped_files(buffer: Any) -> list[tuple[int, int, str]]:
    """Each page file's first and last address, and its path."""
    folder = re.escape(str(buffer_of(buffer).directory))
    found = re.findall(
        rf"(?m)^(\w+)-(\w+) .* ({folder}/.*\.page)$", Path("/proc/self/maps").read_text()
    )
    return [(int(start, 16), int(stop, 16), path) for start, stop, path in found]


def _extents(buffer: Any, keys: np.ndarray) -> Iterator[tuple[str, int, int]]:
    """The file, offset and length of each payload of these windows. Neighbours are joined."""
    core, files = buffer_of(buffer), _mapped_files(buffer)
    sources = np.unique(
        core.with_state(select_starts, core.plan(_VIEW), np.asarray(keys)).frames.payload_refs
    )
    sources = sources[sources["length"] > 0]
    starts, stops = sources["address"], sources["address"] + sources["length"]
    for start, stop in zip(np.setdiff1d(starts, stops), np.setdiff1d(stops, starts)):
        for first, last, path in files:
            if first <= start < last:
                yield path, int(start - first), int(stop - start)


def _drop_from_cache(buffer: Any) -> None:
    """For files that are synced. The system drops none that is still in a page table."""
    for start, stop, path in _mapped_files(buffer):
        extent = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
        ctypes.CDLL(None).madvise(*extent, mmap.MADV_DONTNEED)
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _private_bytes() -> int:
    """What is in no file, and the page tables."""
    trimmed_resident_bytes()
    sizes = re.findall(r"(?:RssAnon|VmPTE):\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * sum(map(int, sizes))
