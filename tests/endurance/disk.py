"""The suite on a buffer with a directory, beside one in memory."""

from __future__ import annotations  # Naming ReplayBuffer would import TensorFlow.

import itertools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import replay_tf
from replay_tf.benchmarks.report import Options, Report, Row, Table
from replay_tf.benchmarks.timing import Timing, freeze_heap, in_turns, traced_loop
from replay_tf.benchmarks.trials import ADD, BATCHES, TRACED, reading
from replay_tf.benchmarks.workloads import VECTORS, Case, Workload, spec_like
from tests.endurance.measuring import add_all, folder_bytes, isolated, read_all, replayed, seconds

ENOUGH_STEPS = 1 << 30
_MEMORY, _DISK = "in memory", "with a directory"
_GAME_STEPS, _CLIP_STEPS = 100_000, 20_000
_ADDS_A_TURN, _TURNS = 500, 15
_SAVED_BYTES = 5 * 10**9
_WRAPS, _SAVES_A_WRAP, _KEPT_SAVES = 20, 2, 5


def disk(options: Options, report: Report) -> None:
    """Measures adds, warm batches, disk use and checkpoints. With a clip it needs 12 GB of each."""
    game = options.case(options.main_game, options.scaled(_GAME_STEPS))
    clips = [clip._replace(steps=options.scaled(_CLIP_STEPS)) for clip in options.clips]
    for case in (game, *clips):
        for what, row in isolated(_warm_trial, case, options.scaled(_TURNS, 1)).items():
            report.row("With a directory and a warm cache, µs", f"{case.label}, {what}", row)
            most = 1.5 if what == ADD else 1.2
            report.at_most(f"disk: {case.label}, {what}, over {_MEMORY}", row["ratio"], most)
        used = isolated(_wrap_trial, case.workload, case.steps // 10)
        report.row(f"MB in the directory after each of {_WRAPS} wraps", case.label, used)
        report.at_most(f"disk: {case.label}, late wraps over early", used["ratio"], 1.05)
    if not clips:
        report.note("Skipped the checkpoints of 5 GB, which need a --clip.")
        return
    size = options.scaled(_SAVED_BYTES, 10**6)
    rows = {kind: isolated(_save_trial, clips[0].workload, size, kind) for kind in (_MEMORY, _DISK)}
    report.tables["Checkpoint.save after 1% new steps"] = rows
    speed = rows[_MEMORY]["s"] / rows[_DISK]["s"]
    report.at_least(f"disk: Checkpoint.save's speed over {_MEMORY}", speed, 20)
    share = rows[_DISK]["file MB"] / rows[_DISK]["buffer MB"]
    report.at_most("disk: the checkpoint's share of the buffer", share, 0.02)


def endless_steps(workload: Workload) -> Iterator[replay_tf.Trajectory]:
    """Returns steps without end. A clip's frames get the other fields of the vectors' steps."""
    if not workload.is_clip:
        return workload.steps(ENOUGH_STEPS)
    pairs = zip(Workload(VECTORS).steps(ENOUGH_STEPS), replayed(workload, _CLIP_STEPS))
    return (step._replace(observation=frame) for step, frame in pairs)


def fill_to_bytes(buffer: replay_tf.ReplayBuffer, steps: Iterator, size: int) -> None:
    while buffer.stats().bytes_used < size:
        add_all(buffer, itertools.islice(steps, 1 + len(buffer) // 200))


def _warm_trial(case: Case, turns: int) -> Table:
    """Returns a row for adds, and one for each size of batch."""
    steps = endless_steps(case.workload)
    spec = spec_like(next(steps))
    with (
        tempfile.TemporaryDirectory() as directory,
        replay_tf.ReplayBuffer(spec, case.steps, directory=directory) as on_disk,
    ):
        buffers = {_MEMORY: replay_tf.ReplayBuffer(spec, case.steps), _DISK: on_disk}
        timings = {ADD: _fill_in_turns(buffers, steps, case.steps)}
        for batch in BATCHES:
            for buffer in buffers.values():  # Some systems drop idle files from their cache.
                read_all(buffer.epochs(batch, shuffle=False))
            timers = {
                kind: traced_loop(buffer.as_dataset(batch, replay_tf.Window(2)))
                for kind, buffer in buffers.items()
            }
            timings[reading(TRACED, batch)] = in_turns(timers, turns)
    return {
        what: {
            _MEMORY: own[_MEMORY].median,
            _DISK: own[_DISK].median,
            "ratio": own[_DISK].over(own[_MEMORY]),
        }
        for what, own in timings.items()
    }


def _fill_in_turns(
    buffers: dict[str, replay_tf.ReplayBuffer], steps: Iterator, count: int
) -> dict[str, Timing]:
    """Returns each buffer's mean time for an add. A median would hide the sealing of pages."""
    times: dict[str, list[float]] = {kind: [] for kind in buffers}
    order = list(buffers)
    for _ in range(1 + math.ceil(count / _ADDS_A_TURN)):
        block = list(itertools.islice(steps, _ADDS_A_TURN))
        for kind in order:
            freeze_heap()
            times[kind].append(seconds(add_all, buffers[kind], block) / len(block) * 1e6)
        order.reverse()  # The second finds the block in the processor's cache.
    # The first turn is left out, since it compiles.
    return {kind: Timing([fmean(own[1:])]) for kind, own in times.items()}


def _wrap_trial(workload: Workload, capacity: int) -> Row:
    """Measures the directory under saves. The steps repeat, so every wrap has as much to store."""
    import tensorflow as tf

    two_wraps = list(itertools.islice(endless_steps(workload), 2 * capacity))
    steps = itertools.cycle(two_wraps)
    spec = spec_like(two_wraps[0])
    megabytes = []
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root, "frames")
        with replay_tf.ReplayBuffer(spec, capacity, directory=directory) as buffer:
            manager = tf.train.CheckpointManager(
                tf.train.Checkpoint(replay=buffer), root, _KEPT_SAVES
            )
            for _ in range(_WRAPS):
                for _ in range(_SAVES_A_WRAP):
                    add_all(buffer, itertools.islice(steps, capacity // _SAVES_A_WRAP))
                    manager.save()
                megabytes.append(folder_bytes(directory) / 1e6)
    early = max(megabytes[3:10])  # By the fourth wrap, the manager keeps all that it will.
    late = max(megabytes[10:])
    return {"most, 4th to 10th": early, "most, 11th to 20th": late, "ratio": late / early}


def _save_trial(clip: Workload, size: int, kind: str) -> Row:
    """Times a first checkpoint, and a second after 1% new steps."""
    import tensorflow as tf

    steps = endless_steps(clip)
    spec = spec_like(next(steps))
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root, "frames") if kind == _DISK else None
        folder = Path(root, "checkpoints")
        with replay_tf.ReplayBuffer(spec, ENOUGH_STEPS, directory=directory) as buffer:
            fill_to_bytes(buffer, steps, size)
            checkpoint = tf.train.Checkpoint(replay=buffer)
            first_seconds = seconds(checkpoint.save, str(folder / "c"))
            for path in list(folder.iterdir()):
                path.unlink()
            add_all(buffer, itertools.islice(steps, len(buffer) // 100))
            freeze_heap()
            second_seconds = seconds(checkpoint.save, str(folder / "c"))
            return {
                "first save, s": first_seconds,
                "s": second_seconds,
                "file MB": folder_bytes(folder) / 1e6,
                "buffer MB": buffer.stats().bytes_used / 1e6,
            }
