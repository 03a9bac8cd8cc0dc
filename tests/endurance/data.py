"""Getting data in: `extend` beside a loop, what repeats, and datasets beside their libraries."""

import collections
import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import replay_tf
from replay_tf.benchmarks import clips, measuring
from replay_tf.benchmarks.isolation import isolated, loopback_prefix
from replay_tf.benchmarks.measuring import ratio, spec_like
from replay_tf.benchmarks.recordings import FIRST, LAST, MID
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.workloads import VECTORS, Workload
from replay_tf.core.spec.trajectories import Trajectory
from tests.endurance.dataset_files import FORMATS
from tests.screens import play_in_colour

_SCREENS = "screens"
_STEPS = {VECTORS: 200_000, _SCREENS: 20_000}
_CLIP_STEPS, _VECTOR_EPISODE_STEPS, _IMAGE_EPISODE_STEPS = 5_000, 1000, 100
_GAME_STEPS, _REPEATED_STEPS, _TURNS, _GROWTH = 10_000, 100_000, 5, 10
_REPEATED = {
    "a 200-byte instruction": np.array(b"x" * 200, object),
    "an embedding of 512 floats": np.linspace(0, 1, 512, dtype=np.float32),
}
_SMALL, _LARGE = "small", "large"


def data(options: Options, report: Report) -> None:
    turns, game = options.scaled(_TURNS, 1), options.main_game
    options.record(game, game_steps := options.scaled(_GAME_STEPS))
    steps = {name: options.scaled(count) for name, count in _STEPS.items()}
    steps |= {clip.path: options.scaled(_CLIP_STEPS) for clip in options.clips}
    labels = {clip.path: clip.label for clip in options.clips}
    for name, count in {**steps, game: game_steps}.items():
        loop, bulk = isolated(_adds, name, options.folder, count, turns)
        figures = {"add_batch": median(loop), "extend": median(bulk), "speed": ratio(loop, bulk)}
        report.row("Adding, µs a step", name := labels.get(name, name), figures)
        report.at_least(f"extend's speed, {name}", figures["speed"], 20 if name == VECTORS else 1)
    for name in _REPEATED:
        figures = isolated(_repeats, name, options.scaled(_REPEATED_STEPS))
        report.row("What a repeated leaf adds, bytes a step", name, figures)
        report.at_most(f"bytes a step for {name}", max(figures.values()), 10)
    if loopback_prefix() is None:
        report.note("Skipped the datasets, whose libraries run only in a loopback-only namespace.")
        return
    for kind, workload in itertools.product(FORMATS, steps):
        if report.has(FORMATS[kind].package, kind):
            with tempfile.TemporaryDirectory() as folder:
                isolated(_write, kind, workload, steps[workload], folder, loopback_only=True)
                found = isolated(_load, kind, folder, turns, loopback_only=True)
            report.row(
                "Loading datasets", name := f"{kind}, {labels.get(workload, workload)}", found
            )
            report.at_most(f"{name}: time over its library's", found["ratio"], 1.5)
            report.at_most(f"{name}: time over a tenth's", found["over a tenth"], _GROWTH)
            report.at_most(f"{name}: peak MB over the buffer", found["peak MB over it"], 300)


def _played(name: str, folder: str, count: int) -> Trajectory:
    """As [time, ...]."""
    is_clip = name.endswith(clips.SUFFIX)
    workload = Workload.in_folder(VECTORS if is_clip or name == _SCREENS else name, folder)
    fields = zip(*workload.steps(count))
    steps = Trajectory(*(() if isinstance(one[0], tuple) else np.stack(one) for one in fields))
    if is_clip:
        frames = itertools.islice(clips.replayed(name, count), count)
        return steps._replace(observation=np.stack([*frames]))
    if name == _SCREENS:
        return steps._replace(observation=play_in_colour("enduro", count))
    return steps


def _at(steps: Trajectory, times: Any) -> Trajectory:
    return Trajectory(*(field[times] if len(field) else () for field in steps))


def _timed(turns: int, *calls: Callable[[], Any]) -> list[list[float]]:
    """Each one's seconds in every turn, after one that is not timed."""
    times = np.empty((len(calls), turns + 1))
    for turn, (number, call) in itertools.product(range(turns + 1), enumerate(calls)):
        measuring.freeze_heap()
        times[number, turn] = measuring.seconds(call)
    return times[:, 1:].tolist()


def _adds(name: str, folder: str, count: int, turns: int) -> list[list[float]]:
    steps = _played(name, folder, count)
    each = [_at(steps, time) for time in range(count)]
    new_buffer = functools.partial(replay_tf.ReplayBuffer, spec_like(each[0]), count)
    loop = lambda: collections.deque(map(new_buffer().add_batch, each), 0)  # noqa: E731
    times = _timed(turns, loop, lambda: new_buffer().extend(steps))
    return (np.array(times) * 1e6 / count).tolist()


def _repeats(name: str, count: int) -> dict[str, float]:
    """A buffer of vectors with the leaf, less one without."""
    plain, leaf, kept, sizes = _played(VECTORS, "", count), _REPEATED[name], [], []
    told = plain._replace(policy_info=np.broadcast_to(leaf, (count, *leaf.shape)))
    for steps in (told, plain, told):  # The first warms the process up.
        before = measuring.trimmed_resident_bytes()
        spec = spec_like(_at(steps, (0, ...)))
        kept.append(buffer := replay_tf.ReplayBuffer(spec, count))
        for time in range(count):
            buffer.add_batch(_at(steps, time))
        buffer.sample(32)
        sizes.append(
            np.array([measuring.trimmed_resident_bytes() - before, buffer.stats().bytes_used])
        )
    return dict(zip(["resident", "by stats()"], ((sizes[2] - sizes[1]) / count).tolist()))


def _write(kind: str, workload: str, count: int, folder: str) -> None:
    length = min(
        _VECTOR_EPISODE_STEPS if workload == VECTORS else _IMAGE_EPISODE_STEPS, count // _GROWTH
    )
    steps, types = (
        _played(workload, "", count),
        np.array([FIRST, *[MID] * (length - 2), LAST], "i4"),
    )
    episodes = [
        _at(steps, slice(start, start + length))._replace(
            step_type=types, next_step_type=np.roll(types, -1)
        )
        for start in range(0, count - length + 1, length)
    ]
    for size, some in ((_LARGE, episodes), (_SMALL, episodes[: len(episodes) // _GROWTH])):
        Path(folder, size).mkdir()
        FORMATS[kind].write(Path(folder, size), some)


def _load(kind: str, folder: str, turns: int) -> dict[str, float]:
    load = functools.partial(replay_tf.load_dataset, progress=False)  # It imports TensorFlow.
    large, small = (functools.partial(load, Path(folder, size)) for size in (_LARGE, _SMALL))
    with measuring.peak_growth() as growth:  # The format's libraries are imported within it.
        stats = large().stats()
        peak = growth()
    ways = FORMATS[kind].ways_to_read(Path(folder, _LARGE))
    reads = (functools.partial(_read_through, way) for way in ways)
    ours, tenth, *others = _timed(turns, large, small, *reads)
    theirs = min(others, key=median)
    return {
        "steps": stats.steps,
        "s": median(ours),
        "library's s": median(theirs),
        "ratio": ratio(ours, theirs),
        "over a tenth": ratio(ours, tenth),
        "buffer's MB": stats.bytes_used / 1e6,
        "peak MB over it": (peak - stats.bytes_used) / 1e6,
    }


def _read_through(way: Callable[[], Any]) -> None:
    collections.deque(way(), 0)
