"""What the endurance suites measure with, besides the timers of `replay_tf.benchmarks`."""

from __future__ import annotations  # Naming ReplayBuffer would import TensorFlow.

import contextlib
import functools
import gc
import itertools
import json
import os
import pickle
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import replay_tf
from replay_tf.benchmarks import isolation, timing
from replay_tf.benchmarks.clips import shifted_frame
from replay_tf.benchmarks.report import Report
from replay_tf.benchmarks.trials import trimmed_resident_bytes
from replay_tf.benchmarks.workloads import Workload
from tests.helpers import ROOT, spec_like


def isolated(function: Callable, *arguments: Any, **options: Any) -> Any:
    """Calls a function in a fresh process that can import the tests from any working folder."""
    return isolation.isolated(function, *arguments, PYTHONPATH=importable_path(), **options)


def importable_path() -> str:
    """Returns a PYTHONPATH with which another process finds this checkout first."""
    return os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])


def in_this_process(function: Callable, *arguments: Any, loopback_only: bool = False) -> Any:
    """Stands in for `isolated` in short runs, where a fresh process would only cost seconds."""
    return json.loads(json.dumps(function(*pickle.loads(pickle.dumps(arguments)))))


def seconds(call: Callable, *arguments: Any) -> float:
    """Returns how long one call takes."""
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def calling(call: Callable, *arguments: Any) -> timing.Timer:
    """Returns a timer that repeats a call."""
    return functools.partial(timing.call_repeatedly, functools.partial(call, *arguments))


def resident_bytes() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


@contextlib.contextmanager
def peak_growth() -> Iterator[Callable[[], int]]:
    """Yields a function that says how far resident memory rose in the block. It needs Linux."""
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.

    def growth() -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(1024 * int(line.split()[1]) for line in lines if "VmHWM" in line) - before

    yield growth


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def add_all(buffer: replay_tf.ReplayBuffer, steps: Iterable) -> None:
    """Adds the steps one at a time."""
    for step in steps:
        buffer.add_batch(step)


def buffer_holding(steps: list) -> replay_tf.ReplayBuffer:
    buffer = replay_tf.ReplayBuffer(spec_like(steps[0]), len(steps))
    add_all(buffer, steps)
    return buffer


def read_all(elements: Iterable) -> None:
    for _ in elements:
        pass


def replayed(clip: Workload, count: int) -> Iterator[np.ndarray]:
    """Yields a clip's first `count` frames without end, shifted each time so that none repeats."""
    frames = np.stack([step.observation for step in clip.unstacked_steps(count)])
    return (shifted_frame(frames, number) for number in itertools.count())


def private_bytes() -> int:
    """Returns the memory that is in no file, and the page tables. It needs Linux."""
    trimmed_resident_bytes()
    sizes = re.findall(r"(?:RssAnon|VmPTE):\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * sum(map(int, sizes))


def report_figures(report: Report, table: str, figures: dict[str, float]) -> None:
    """Adds a table that has one row for each figure."""
    for name, value in figures.items():
        report.row(table, name, {"measured": value})
