"""Saves under concurrent use, and processes killed while they add and save."""

from __future__ import annotations  # Naming ReplayBuffer would import TensorFlow.

import itertools
import multiprocessing
import tempfile
import time
from ctypes import c_byte, c_int64
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import replay_tf
from replay_tf.benchmarks.report import Options, Report
from replay_tf.core.buffer import Buffer
from replay_tf.core.frames.disk.file_pages import ReadOnlyPages
from tests.endurance.measuring import isolated
from tests.invariants import check_invariants
from tests.threads import repeating

_SMALL = {
    "number": replay_tf.ArraySpec((), np.int64),
    "image": replay_tf.ArraySpec((2, 32, 32), np.uint8),
}
_SMALL_CAPACITY = 2000
_LONGEST_LIFE_SECONDS, _START_SECONDS = 0.8, 300


def crashes(options: Options, report: Report) -> None:
    """Checks that no save is torn and no checkpoint is lost, in memory and with a directory."""
    saves = options.scaled(200, 4)
    kills = options.scaled(50, 2)
    for name, on_disk in (("in memory", False), ("with a directory", True)):
        torn = isolated(count_torn_saves, saves, on_disk)
        report.at_most(f"torn saves {name}, of {saves}", torn, 0)
        found = isolated(kill_savers, kills, on_disk)
        report.row("kill -9", name, found)
        report.at_most(f"checkpoints lost to kill -9 {name}, of {kills}", found["lost"], 0)


def count_torn_saves(saves: int, on_disk: bool) -> int:
    """Saves under a writer and a learner, and returns how many saves do not restore whole."""
    import tensorflow as tf

    numbers = itertools.count()
    torn = 0

    def add() -> None:
        number = next(numbers)
        buffer.add_batch(_small_step(number), priorities=number + 1)

    def learn() -> None:
        keys = buffer.sample(16)[1].keys
        buffer.update_priorities(keys, keys + 1)

    with tempfile.TemporaryDirectory() as folder:
        directory = Path(folder, "frames") if on_disk else None
        buffer = _small_buffer(directory)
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
                            restored._core.options, ReadOnlyPages(str(directory))
                        )
                    path = tf.train.Checkpoint(replay=buffer).write(f"{folder}/c")
                    tf.train.Checkpoint(replay=restored).read(path)
                if not _is_whole(restored):
                    torn += 1
    return torn


def kill_savers(kills: int, on_disk: bool) -> dict[str, int]:
    """Kills saving processes at random moments, and counts the checkpoints that are lost.

    Each process resumes the one before, and may die before it has completed a save of its own.
    """
    import tensorflow as tf

    context = multiprocessing.get_context("forkserver")  # This imports TensorFlow only once.
    context.set_forkserver_preload(["replay_tf.tf.replay_buffer", __name__])
    random = np.random.default_rng(0)
    found = {"lost": 0, "killed in Checkpoint.save": 0}
    saved_steps = context.RawValue("q")  # The last completed save had seen this many steps.
    is_saving = context.RawValue("b")
    with tempfile.TemporaryDirectory() as folder:
        directory = Path(folder, "frames") if on_disk else None
        for _ in range(kills):
            started, starting = context.Pipe(duplex=False)
            saver = context.Process(
                target=_save_for_ever, args=(folder, directory, starting, saved_steps, is_saving)
            )
            saver.start()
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
                if not all(
                    _is_whole(one) and one.stats().steps_added >= saved_steps.value for one in both
                ):
                    found["lost"] += 1
    return found


def _small_buffer(directory: Path | None = None) -> replay_tf.ReplayBuffer:
    """Returns a buffer that keeps only one save, which leaves no margin for a mistake."""
    return replay_tf.ReplayBuffer(
        _SMALL, _SMALL_CAPACITY, sampler=replay_tf.Prioritized(1), directory=directory, keep_saves=1
    )


def _small_step(number: int) -> dict[str, Any]:
    """Returns the step with that number. Half of the frames compress, and half do not."""
    image = np.zeros((2, 32, 32), np.uint8)
    for plane, seed in zip(image, (number, number + 1)):
        rows = 32 if seed % 2 else 1
        plane[:rows] = np.random.default_rng(seed).integers(0, 256, (rows, 32), np.uint8)
    return {"number": number, "image": image}


def _is_whole(buffer: replay_tf.ReplayBuffer) -> bool:
    """Returns whether it has the newest steps, each with its own frames and its own priority."""
    check_invariants(buffer)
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
    folder: str,
    directory: Path | None,
    starting: Connection,
    saved_steps: c_int64,
    is_saving: c_byte,
) -> None:
    """Adds and saves. With a directory it replaces every step each time, so saves share no file."""
    import tensorflow as tf

    buffer = _small_buffer(directory)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(replay=buffer), folder, max_to_keep=2)
    manager.restore_or_initialize()
    # A process that starts from nothing is not killed until it has saved once.
    for turn in itertools.count(1 if len(buffer) else 0):
        if turn == 1:
            starting.send(True)
        first = buffer.stats().steps_added
        count = 20 if first and not directory else _SMALL_CAPACITY
        for number in range(first, first + count):
            buffer.add_batch(_small_step(number), priorities=number + 1)
        is_saving.value = True
        manager.save()
        is_saving.value = False
        buffer.save(f"{folder}/file")
        saved_steps.value = buffer.stats().steps_added
