"""The suites for a long life: very large checkpoints, and memory over many wraps."""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np

import replay_tf
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.measuring import (
    freeze_heap,
    peak_growth,
    repeating,
    resident_bytes,
    seconds,
    spec_like,
)
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.workloads import Workload

_CAMERA = replay_tf.ArraySpec((256, 256), np.uint8)


def large(options: Options, report: Report) -> None:
    """Saving and restoring 5 GB that does not compress, under a writer. Needs Linux and 12 GB."""
    steps = options.scaled(5 * 10**9 // _CAMERA.nbytes)
    with tempfile.TemporaryDirectory() as folder:
        found = isolated(_save_large, folder, steps) | isolated(_restore_large, folder, steps)
    size = steps * _CAMERA.nbytes
    for name, value in found.items():
        report.row(f"{size / 1e9:.1f} GB of noise", name, {"measured": value})
    report.at_most(
        "large: Checkpoint.save adds, over its size",
        found["Checkpoint.save adds MB"] * 1e6 / size,
        1.2,
    )
    report.at_most("large: longest pause of a writer, s", found["longest pause s"], 0.5)
    report.at_most(
        "large: restore peaks, over its size", found["restore peaks at MB"] * 1e6 / size, 1.3
    )
    report.at_most("large: save(path) adds MB", found["save(path) adds MB"], 256)


def wraps(options: Options, report: Report) -> None:
    """Resident memory over 20 wraps, 100,000 batches and 1,000 datasets."""
    steps = options.scaled(100_000)
    options.record(options.main_game, 10 * steps)
    counts = (steps, options.scaled(100_000), options.scaled(1000, 5))
    for recurring in (False, True):
        used = isolated(_wrap_memory, options.main_game, options.folder, recurring, *counts)
        name = "with frames that recur for ever" if recurring else "plain"
        report.row(
            f"Resident MB of a buffer of {steps:,} steps",
            name,
            {k: v / 1e6 for k, v in used.items()},
        )
        report.at_most(f"wraps, {name}: 20th over 2nd", used["wrap 20"] / used["wrap 2"], 1.05)
        if not recurring:
            for what in ("batches", "datasets"):
                growth = used[f"process after {what}"] / used[f"process before {what}"]
                report.at_most(f"process memory after {what}, over before", growth, 1.05)


def _save_large(folder: str, steps: int) -> dict[str, float]:
    import tensorflow as tf

    buffer, random = replay_tf.ReplayBuffer(_CAMERA, steps), np.random.default_rng(0)
    added_at = []

    def add() -> None:
        buffer.add_batch(random.integers(0, 2**64, (256, 32), np.uint64).view(np.uint8))

    def write_slowly() -> None:
        add()
        added_at.append(time.perf_counter())
        time.sleep(0.01)

    for _ in range(steps):
        add()
    found = {}
    freeze_heap()
    with repeating(write_slowly):
        with peak_growth() as growth:
            found["save(path) s"] = seconds(lambda: buffer.save(f"{folder}/file"))
            found["save(path) adds MB"] = growth() / 1e6
        Path(folder, "file").unlink()
        with peak_growth() as growth:
            found["Checkpoint.save s"] = seconds(
                lambda: tf.train.Checkpoint(replay=buffer).save(f"{folder}/c")
            )
            found["Checkpoint.save adds MB"] = growth() / 1e6
        time.sleep(0.1)
    return {**found, "longest pause s": float(np.diff(added_at).max())}


def _restore_large(folder: str, steps: int) -> dict[str, float]:
    import tensorflow as tf

    buffer = replay_tf.ReplayBuffer(_CAMERA, steps)
    freeze_heap()
    with peak_growth() as growth:
        taken = seconds(lambda: tf.train.Checkpoint(replay=buffer).restore(f"{folder}/c-1"))
        if len(buffer) != steps:
            raise replay_tf.ReplayError(f"{len(buffer)} of {steps} steps came back")
        return {"restore s": taken, "restore peaks at MB": growth() / 1e6}


def _wrap_memory(
    game: str, folder: str, recurring: bool, steps: int, batches: int, datasets: int
) -> dict[str, int]:
    workload = Workload.in_folder(game, folder)
    spec, view = spec_like(workload.example()), replay_tf.Window(2)
    warm = replay_tf.ReplayBuffer(spec, 2000)
    for step in workload.steps(min(steps, 30_000)):
        warm.add_batch(step)
    del warm
    # Written now, so that the raw copies of the recurring frames are not charged to the buffer.
    recurring_count = 20 * steps // (steps // 2)
    spares = [workload.example().observation.copy() for _ in range(recurring_count)]
    before, used = resident_bytes(), {}
    buffer = replay_tf.ReplayBuffer(spec, steps)
    kept: list = []
    twice = itertools.chain(workload.steps(10 * steps), workload.steps(10 * steps))
    for number, step in enumerate(twice, 1):
        if recurring and number % (steps // 2) == 0:
            spares[len(kept)][...] = step.observation
            kept.append(step._replace(observation=spares[len(kept)]))
        if kept and number % 50 == 0:
            step = kept[number // 50 % len(kept)]
        buffer.add_batch(step)
        if number in (2 * steps, 10 * steps, 20 * steps):
            used[f"wrap {number // steps}"] = max(resident_bytes() - before, 1)
            used[f"wrap {number // steps} by stats()"] = buffer.stats().bytes_used
    if not recurring:
        iterator = iter(buffer.as_dataset(32, view))
        uses = {"batches": (batches, iterator.__next__)}
        uses["datasets"] = (datasets, lambda: next(iter(buffer.as_dataset(32, view))))
        for what, (count, use) in uses.items():
            for moment, times in (("before", count // 20), ("after", count)):
                for _ in range(times):
                    use()
                used[f"process {moment} {what}"] = resident_bytes()
    return used
