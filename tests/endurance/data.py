"""The suite on getting data in: `extend`, leaves that repeat, and loading datasets."""

import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import replay_tf
from replay_tf import Trajectory
from replay_tf.benchmarks.isolation import loopback_prefix
from replay_tf.benchmarks.recordings import FIRST, LAST, MID
from replay_tf.benchmarks.report import Options, Report, Row
from replay_tf.benchmarks.timing import Timing, freeze_heap
from replay_tf.benchmarks.trials import trimmed_resident_bytes
from replay_tf.benchmarks.workloads import VECTORS, Case, Workload, map_fields
from tests.endurance.dataset_files import FORMATS
from tests.endurance.measuring import add_all, isolated, peak_growth, read_all, replayed, seconds
from tests.helpers import spec_like
from tests.screens import play_in_colour

_SCREENS = "screens"  # These are Enduro's, in colour.
_VECTOR_STEPS, _SCREEN_STEPS, _CLIP_STEPS, _GAME_STEPS = 200_000, 20_000, 5_000, 10_000
_VECTOR_EPISODE_STEPS, _IMAGE_EPISODE_STEPS = 1000, 100
_TURNS = 5
_REPEATED_STEPS = 100_000
_REPEATED_LEAVES = {
    "a 200-byte instruction": np.array(b"x" * 200, object),
    "an embedding of 512 floats": np.linspace(0, 1, 512, dtype=np.float32),
}
_WHOLE, _TENTH = "whole", "tenth"  # Each dataset is written at these two sizes.


def data(options: Options, report: Report) -> None:
    """Times `extend` beside a loop, and `load_dataset` beside each format's own library."""
    turns = options.scaled(_TURNS, 1)
    cases = [
        options.case(VECTORS, options.scaled(_VECTOR_STEPS)),
        Case(_SCREENS, Workload(_SCREENS), options.scaled(_SCREEN_STEPS)),
        *(clip._replace(steps=options.scaled(_CLIP_STEPS)) for clip in options.clips),
    ]
    for case in (*cases, options.case(options.main_game, options.scaled(_GAME_STEPS))):
        row = isolated(_extend_trial, case, turns)
        report.row("Adding, µs a step", case.label, row)
        least = 20 if case.label == VECTORS else 1
        report.at_least(f"extend's speed, {case.label}", row["speed"], least)
    for name, leaf in _REPEATED_LEAVES.items():
        row = isolated(_repeated_leaf_trial, leaf, options.scaled(_REPEATED_STEPS))
        report.row("What a repeated leaf adds, bytes a step", name, row)
        report.at_most(f"bytes a step for {name}", max(row.values()), 10)
    if loopback_prefix() is None:
        report.note("Skipped the datasets, whose libraries run only in a loopback-only namespace.")
        return
    for kind, case in itertools.product(FORMATS, cases):
        if not report.has(FORMATS[kind].package, kind):
            continue
        with tempfile.TemporaryDirectory() as folder:
            isolated(_write_datasets, kind, case, folder, loopback_only=True)
            row = isolated(_load_trial, kind, folder, turns, loopback_only=True)
        name = f"{kind}, {case.label}"
        report.row("Loading datasets", name, row)
        report.at_most(f"{name}: time over its library's", row["ratio"], 1.5)
        report.at_most(f"{name}: time over a tenth's", row["over a tenth"], 10)
        report.at_most(f"{name}: peak MB over the buffer", row["peak MB over it"], 300)


def _all_steps(case: Case) -> Trajectory:
    """Returns the steps as [time, ...]. Clips and screens get the other fields of the vectors."""
    if case.workload.is_clip:
        frames = np.stack(list(itertools.islice(replayed(case.workload, case.steps), case.steps)))
    elif case.workload.name == _SCREENS:
        frames = play_in_colour("enduro", case.steps)
    else:
        return _stacked_steps(case.workload, case.steps)
    return _stacked_steps(Workload(VECTORS), case.steps)._replace(observation=frames)


def _stacked_steps(workload: Workload, count: int) -> Trajectory:
    return map_fields(lambda *arrays: np.stack(arrays), *workload.steps(count))


def _at(steps: Trajectory, times: int | slice | tuple) -> Trajectory:
    return Trajectory(*(field[times] if len(field) else () for field in steps))


def _once_a_turn(calls: list[Callable[[], object]], turns: int) -> list[Timing]:
    """Returns the time of each call in every turn, after one turn that is not timed."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + turns):
        for call, own in zip(calls, times):
            freeze_heap()
            own.append(seconds(call) * 1e6)
    return [Timing(own[1:]) for own in times]


def _extend_trial(case: Case, turns: int) -> Row:
    steps = _all_steps(case)
    singles = [_at(steps, time) for time in range(case.steps)]
    new_buffer = functools.partial(replay_tf.ReplayBuffer, spec_like(singles[0]), case.steps)
    calls = [lambda: add_all(new_buffer(), singles), lambda: new_buffer().extend(steps)]
    loop, extend = _once_a_turn(calls, turns)
    return {
        "add_batch": loop.median / case.steps,
        "extend": extend.median / case.steps,
        "speed": loop.over(extend),
    }


def _repeated_leaf_trial(leaf: np.ndarray, count: int) -> Row:
    """Returns the bytes a step of a buffer of vectors with the leaf, less those of one without."""
    plain = _stacked_steps(Workload(VECTORS), count)
    with_leaf = plain._replace(policy_info=np.broadcast_to(leaf, (count, *leaf.shape)))
    buffers = []  # They all stay, so that no buffer reuses another's memory.

    def sizes(steps: Trajectory) -> Row:
        before = trimmed_resident_bytes()
        buffer = replay_tf.ReplayBuffer(spec_like(_at(steps, (0, ...))), count)
        buffers.append(buffer)
        add_all(buffer, (_at(steps, time) for time in range(count)))
        buffer.sample(32)
        resident = trimmed_resident_bytes() - before
        return {"resident": resident, "by stats()": buffer.stats().bytes_used}

    sizes(with_leaf)  # This warms the process up.
    without = sizes(plain)
    return {name: (size - without[name]) / count for name, size in sizes(with_leaf).items()}


def _write_datasets(kind: str, case: Case, folder: str) -> None:
    length = _VECTOR_EPISODE_STEPS if case.label == VECTORS else _IMAGE_EPISODE_STEPS
    length = min(length, case.steps // 10)
    steps = _all_steps(case)
    step_types = np.array([FIRST, *[MID] * (length - 2), LAST], np.int32)
    episodes = [
        _at(steps, slice(start, start + length))._replace(
            step_type=step_types, next_step_type=np.roll(step_types, -1)
        )
        for start in range(0, case.steps - length + 1, length)
    ]
    for size, some in ((_WHOLE, episodes), (_TENTH, episodes[: len(episodes) // 10])):
        Path(folder, size).mkdir()
        FORMATS[kind].write(Path(folder, size), some)


def _load_trial(kind: str, folder: str, turns: int) -> Row:
    load = functools.partial(replay_tf.load_dataset, progress=False)  # This imports TensorFlow.
    whole, tenth = Path(folder, _WHOLE), Path(folder, _TENTH)
    with peak_growth() as growth:  # The format's libraries are imported within it.
        stats = load(whole).stats()
        peak = growth()
    reads = [lambda way=way: read_all(way()) for way in FORMATS[kind].ways_to_read(whole)]
    ours, of_tenth, *others = _once_a_turn(
        [lambda: load(whole), lambda: load(tenth), *reads], turns
    )
    theirs = min(others, key=lambda timing: timing.median)
    return {
        "steps": stats.steps,
        "s": ours.median / 1e6,
        "library's s": theirs.median / 1e6,
        "ratio": ours.over(theirs),
        "over a tenth": ours.over(of_tenth),
        "buffer's MB": stats.bytes_used / 1e6,
        "peak MB over it": (peak - stats.bytes_used) / 1e6,
    }
