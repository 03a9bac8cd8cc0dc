"""Calls whose time must not grow with the steps, frames, streams or views that a buffer has."""

from __future__ import annotations  # Naming ReplayBuffer would import TensorFlow.

import itertools
import tempfile
from collections.abc import Callable
from statistics import fmean, median

import numpy as np

import replay_tf
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.timing import freeze_heap, in_turns
from tests.endurance.measuring import calling, isolated, seconds

_NUMBER = replay_tf.ArraySpec((), np.int32)
_TURNS = 7


def stalls(options: Options, report: Report) -> None:
    """Times draws, `stats()`, adds and a restore on very large or very wide buffers."""
    found = {
        **isolated(_views_in_turn, options.scaled(1_000_000)),
        **isolated(_statistics, options.scaled(30_000_000)),
        **isolated(_longest_add, options.scaled(9_000_000)),
        **isolated(_wide_adds, options.scaled(4096)),
        **isolated(_wide_restore, options.scaled(90_000)),
    }
    for name, value in found.items():
        report.row("Stalls", name, {"ms": value})
    slowdown = found["draw of 16 views in turn"] / found["draw of one view"]
    report.at_most("stalls: 16 views in turn, over one", slowdown, 2)
    growth = found["stats() when full"] / found["stats() at a hundredth"]
    report.at_most("stalls: stats(), over that at a hundredth of the steps", growth, 2)
    report.at_most("stalls: longest add of distinct frames, ms", found["longest add"], 50)
    for name in ("filling", "full"):
        what = f"add of 1 KB to many streams, {name}"
        report.at_most(f"stalls: {what}, ms", found[what], 3)
    report.at_most("stalls: restore of very many streams, ms", found["restore of bandits"], 1000)


def _prioritized(steps: int, streams: int = 250) -> replay_tf.ReplayBuffer:
    buffer = replay_tf.ReplayBuffer(
        _NUMBER, steps + 20 * streams, num_streams=streams, sampler=replay_tf.Prioritized()
    )
    numbers = np.arange(streams, dtype=np.int32)
    for _ in range(buffer.capacity // streams):
        buffer.add_batch(numbers)
    return buffer


def _median_ms(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    timings = in_turns({name: calling(call) for name, call in calls.items()}, _TURNS)
    return {name: timing.median / 1e3 for name, timing in timings.items()}


def _views_in_turn(steps: int) -> dict[str, float]:
    buffer = _prioritized(steps)

    def drawing(count: int) -> Callable[[], object]:
        # The windows have much the same length, so that only their number differs.
        views = itertools.cycle([replay_tf.Window(9 + n - count // 2) for n in range(count)])
        for _ in range(count):
            buffer.sample(32, next(views))
        return lambda: buffer.sample(32, next(views))

    counts = {"one view": 1, "5 views in turn": 5, "16 views in turn": 16}
    return _median_ms({f"draw of {name}": drawing(count) for name, count in counts.items()})


def _statistics(steps: int) -> dict[str, float]:
    full, small = _prioritized(steps), _prioritized(steps // 100)
    return _median_ms({"stats() when full": full.stats, "stats() at a hundredth": small.stats})


def _longest_add(frames: int) -> dict[str, float]:
    """Adds tiny frames, since only their number matters. The last twentieth evict the first."""
    depth = 16
    spec = replay_tf.ArraySpec((depth, 4), np.int64)
    steps = frames // depth
    stack = np.arange(depth).repeat(4).reshape(spec.shape)
    for count in (max(steps // 50, 2), steps):  # The first run loads the kernels.
        buffer = replay_tf.ReplayBuffer(spec, count * 19 // 20, frames=0)
        times = np.zeros(count)
        freeze_heap()
        for number in range(count):
            stack += depth
            times[number] = seconds(buffer.add_batch, stack)
    return {"longest add": times.max() * 1e3, "median add": float(np.median(times)) * 1e3}


def _wide_adds(streams: int) -> dict[str, float]:
    """Returns mean times, so that the adds that allocate count too."""
    length = 200
    rows = np.random.default_rng(0).random((streams, 256), np.float32)
    buffer = replay_tf.ReplayBuffer(
        replay_tf.ArraySpec((256,), np.float32), streams * length, num_streams=streams
    )
    ring = np.zeros((length, *rows.shape), np.float32)
    places = itertools.cycle(range(length))
    buffer.add_batch(rows)
    calls = {
        "add of 1 KB to many streams": lambda: buffer.add_batch(rows),
        "the same into a NumPy ring": lambda: np.copyto(ring[next(places)], rows),
    }
    freeze_heap()
    return {
        f"{name}, {phase}": 1e3 * fmean(seconds(call) for _ in range(length))
        for phase in ("filling", "full")
        for name, call in calls.items()
    }


def _wide_restore(streams: int) -> dict[str, float]:
    import tensorflow as tf

    spec = {"context": replay_tf.ArraySpec((8,), np.float32), "action": _NUMBER}
    buffer = replay_tf.ReplayBuffer(spec, 10 * streams, num_streams=streams)
    step = {"context": np.ones((streams, 8), np.float32), "action": np.arange(streams)}
    for _ in range(12):
        buffer.add_batch(step)
    checkpoint = tf.train.Checkpoint(replay=buffer)
    with tempfile.TemporaryDirectory() as folder:
        path = checkpoint.write(f"{folder}/ckpt")
        freeze_heap()
        times = [seconds(checkpoint.read, path) for _ in range(_TURNS)]
    return {"restore of bandits": median(times) * 1e3}
