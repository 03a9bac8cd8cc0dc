"""Saves under concurrent use, and processes killed while they add and save."""

import itertools
import multiprocessing
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import replay_tf
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.report import Options, Report
from replay_tf.core.buffer import Buffer, buffer_of
from replay_tf.core.frames.disk.file_pages import VisitedPages
from tests.threads import repeating

_SMALL = {
    "number": replay_tf.ArraySpec((), np.int64),
    "image": replay_tf.ArraySpec((2, 32, 32), np.uint8),
}
_SMALL_CAPACITY = 2000
_LONGEST_LIFE_SECONDS, _START_SECONDS = 0.8, 300


def crashes(options: Options, report: Report) -> None:
    saves, kills = options.scaled(200, 4), options.scaled(50, 2)
    for name, on_disk in (("in memory", False), ("with a directory", True)):
        torn = isolated(count_torn_saves, saves, on_disk)
        report.at_most(f"torn saves {name}, of {saves}", torn, 0)
        report.row("kill -9", name, found := isolated(kill_savers, kills, on_disk))
        report.at_most(f"checkpoints lost to kill -9 {name}, of {kills}", found["lost"], 0)


def count_torn_saves(saves: int, on_disk: bool) -> int:
    import tensorflow as tf

    numbers, torn = itertools.count(), 0

    def add() -> None:
        buffer.add_batch(_small_step(number := next(numbers)), priorities=number + 1)

    def learn() -> None:
        keys = buffer.sample(16)[1].keys
        buffer.update_priorities(keys, keys + 1)

    with tempfile.TemporaryDirectory() as folder:
        buffer = _small_buffer(directory := Path(folder, "frames") if on_disk else None)
        add()
        with buffer, repeating(add, learn):
            for trial in range(saves):
                if trial % 2:
                    buffer.save(f"{folder}/file")
                    restored = replay_tf.ReplayBuffer.load(f"{folder}/file")
                else:
                    restored = _small_buffer()
                    if directory:  # It has an owner, so it is read as `inspect` reads it.
                        restored._core = Buffer(
                            restored._core.options, VisitedPages(str(directory))
                        )
                    path = tf.train.Checkpoint(replay=buffer).write(f"{folder}/c")
                    tf.train.Checkpoint(replay=restored).read(path)
                torn += not _is_whole(restored)
    return torn


def kill_savers(kills: int, on_disk: bool) -> dict[str, int]:
    """Each resumes the one before. It may be killed before it has completed a save of its own."""
    import tensorflow as tf

    context = multiprocessing.get_context("forkserver")  # So that TensorFlow is imported once.
    context.set_forkserver_preload(["replay_tf.tf.replay_buffer", __name__])
    random, found = np.random.default_rng(0), {"lost": 0, "killed in Checkpoint.save": 0}
    completed, is_saving = context.RawValue("q"), context.RawValue("b")
    with tempfile.TemporaryDirectory() as folder:
        directory = Path(folder, "frames") if on_disk else None
        for _ in range(kills):
            started, starting = context.Pipe(duplex=False)
            arguments = folder, directory, starting, completed, is_saving
            (saver := context.Process(target=_save_for_ever, args=arguments)).start()
            starting.close()
            try:
                if started.poll(_START_SECONDS) and started.recv():
                    time.sleep(random.uniform(0, _LONGEST_LIFE_SECONDS))
                if not saver.is_alive():
                    raise replay_tf.ReplayError("the saving process ended by itself")
            finally:
                saver.kill()
                saver.join()
            found["killed in Checkpoint.save"] += is_saving.value
            is_saving.value = False
            with _small_buffer(directory) as restored:
                latest = tf.train.latest_checkpoint(folder)
                tf.train.Checkpoint(replay=restored).restore(latest).expect_partial()
                both = (restored, replay_tf.ReplayBuffer.load(f"{folder}/file"))
                found["lost"] += not all(
                    _is_whole(one) and one.stats().steps_added >= completed.value for one in both
                )
    return found


def _small_buffer(directory: Path | None = None) -> Any:
    """With one save kept, there is no margin."""
    options: dict = {"sampler": replay_tf.Prioritized(1), "directory": directory, "keep_saves": 1}
    return replay_tf.ReplayBuffer(_SMALL, _SMALL_CAPACITY, **options)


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


def _save_for_ever(
    folder: str, directory: Path | None, starting: Any, completed: Any, is_saving: Any
) -> None:
    """With a directory, every step is replaced between saves, so no two share a file."""
    import tensorflow as tf

    buffer = _small_buffer(directory)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(replay=buffer), folder, max_to_keep=2)
    manager.restore_or_initialize()
    for turn in itertools.count(1 if len(buffer) else 0):
        if turn == 1:
            starting.send(True)
        first = buffer.stats().steps_added
        for number in range(first, first + (20 if first and not directory else _SMALL_CAPACITY)):
            buffer.add_batch(_small_step(number), priorities=number + 1)
        is_saving.value = True
        manager.save()
        is_saving.value = False
        buffer.save(f"{folder}/file")
        completed.value = buffer.stats().steps_added
