"""The suites for a long life: very large checkpoints, crashes, and memory over many wraps."""

import itertools
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import replay_tf
from replay_tf.benchmarks.isolation import command_for, isolated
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
from replay_tf.core.buffer import buffer_of

_CAMERA = replay_tf.ArraySpec((256, 256), np.uint8)
_SMALL = {
    "number": replay_tf.ArraySpec((), np.int64),
    "image": replay_tf.ArraySpec((2, 32, 32), np.uint8),
}
_SMALL_CAPACITY = 2000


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


def crashes(options: Options, report: Report) -> None:
    """Saves under concurrent use, and processes killed while they save."""
    saves, kills = options.scaled(200, 4), options.scaled(50, 2)
    report.at_most(f"torn saves, of {saves}", isolated(count_torn_saves, saves), 0)
    report.at_most(
        f"checkpoints lost to kill -9, of {kills}", isolated(count_lost_checkpoints, kills), 0
    )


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


def count_torn_saves(saves: int) -> int:
    import tensorflow as tf

    buffer, numbers, torn = _small_buffer(), itertools.count(), 0

    def add() -> None:
        buffer.add_batch(_small_step(number := next(numbers)), priorities=number + 1)

    def learn() -> None:
        keys = buffer.sample(16)[1].keys
        buffer.update_priorities(keys, keys + 1)

    add()
    with tempfile.TemporaryDirectory() as folder, repeating(add, learn):
        for trial in range(saves):
            if trial % 2:
                buffer.save(f"{folder}/file")
                restored = replay_tf.ReplayBuffer.load(f"{folder}/file")
            else:
                restored = _small_buffer()
                tf.train.Checkpoint(replay=restored).read(
                    tf.train.Checkpoint(replay=buffer).write(f"{folder}/c")
                )
            torn += not _is_whole(restored)
    return torn


def count_lost_checkpoints(kills: int) -> int:
    import tensorflow as tf

    random, lost = np.random.default_rng(0), 0
    with tempfile.TemporaryDirectory() as folder:
        progress = Path(folder, "completed")
        for _ in range(kills):
            progress.unlink(missing_ok=True)
            saver = subprocess.Popen(command_for(_save_for_ever, progress, folder))
            try:
                while not progress.exists() or not progress.stat().st_size:
                    if saver.poll() is not None:
                        raise replay_tf.ReplayError("the saving process ended by itself")
                    time.sleep(0.005)
                time.sleep(random.uniform(0, 0.4))
            finally:
                saver.kill()
                saver.wait()
            completed, restored = int(progress.read_text().split()[-1]), _small_buffer()
            tf.train.Checkpoint(replay=restored).restore(
                tf.train.latest_checkpoint(folder)
            ).expect_partial()
            both = (restored, replay_tf.ReplayBuffer.load(f"{folder}/file"))
            lost += not all(_is_whole(one) and one.stats().steps_added >= completed for one in both)
    return lost


def _small_buffer() -> Any:
    return replay_tf.ReplayBuffer(_SMALL, _SMALL_CAPACITY, sampler=replay_tf.Prioritized(1))


def _small_step(number: int) -> dict[str, Any]:
    """Half of the frames compress, and half do not."""
    image = np.zeros((2, 32, 32), np.uint8)
    for plane, seed in zip(image, (number, number + 1)):
        rows = 32 if seed % 2 else 1
        plane[:rows] = np.random.default_rng(seed).integers(0, 256, (rows, 32), np.uint8)
    return {"number": number, "image": image}


def _is_whole(buffer: Any) -> bool:
    """Whether it has the newest steps, each with its own frames and its own priority."""
    buffer_of(buffer).check_invariants()
    added = buffer.stats().steps_added
    numbers = np.arange(max(added - _SMALL_CAPACITY, 0), added)
    steps, info = buffer.get(buffer.starts())
    return (
        added > 0
        and np.array_equal(steps["number"], numbers)
        and np.array_equal(steps["image"], [_small_step(number)["image"] for number in numbers])
        and np.allclose(info.probabilities, (numbers + 1) / (numbers + 1).sum(), rtol=1e-6, atol=0)
    )


def _save_for_ever(folder: str) -> None:
    import tensorflow as tf

    buffer = _small_buffer()
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(replay=buffer), folder, max_to_keep=2)
    manager.restore_or_initialize()
    with Path(folder, "completed").open("w", buffering=1) as progress:
        while True:
            first = buffer.stats().steps_added
            for number in range(first, first + (20 if first else _SMALL_CAPACITY)):
                buffer.add_batch(_small_step(number), priorities=number + 1)
            manager.save()
            buffer.save(f"{folder}/file")
            print(buffer.stats().steps_added, file=progress)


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
