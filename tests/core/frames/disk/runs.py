"""A training run with a directory and real checkpoints, and random things that befall it."""

import contextlib
import os
import resource
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import tensorflow as tf
from tensorflow.python.ops import gen_io_ops

from replay_tf import SnapshotError
from replay_tf.core.frames.disk.retention import Retention
from tests.core.frames.disk.parts import assert_holds, grown, new_buffer, pages

PAGES_PER_SAVE = 6


class Run:
    """A buffer whose checkpoints hold the number of steps added, from which all steps follow."""

    def __init__(self, root, **options):
        self.root = Path(root)
        self.buffer = new_buffer(self.root / "frames", **options)
        self.added = tf.Variable(0)
        self.checkpoint = tf.train.Checkpoint(replay=self.buffer, added=self.added)
        self._managers = {}

    def manager(self, name="latest", max_to_keep=1):
        if name not in self._managers:
            folder = str(self.root / name)
            self._managers[name] = tf.train.CheckpointManager(self.checkpoint, folder, max_to_keep)
        return self._managers[name]

    def grow(self, steps=100):
        self.added.assign(grown(self.buffer, steps).stats().steps_added)
        return self

    def save(self, name="latest", max_to_keep=1):
        """Adds a whole bufferful first, so that no two checkpoints share a page."""
        return self.grow().manager(name, max_to_keep).save()

    def write(self, path):
        return self.grow().checkpoint.write(str(self.root / path))

    def fail_to_save(self, *arguments):
        self.grow()
        with full_disk(), pytest.raises(tf.errors.OpError, match="File too large"):
            self.manager(*arguments).save()

    def restore(self, prefix):
        self.checkpoint.restore(str(prefix)).expect_partial()
        assert_holds(self.buffer, int(self.added))
        return self

    def stop_dead(self):
        """Leaves the folder as a kill would, with nothing cleared away."""
        self.buffer._core.allocator._folder.forget_other_threads()

    def assert_keeps_at_most(self, saves):
        assert len(pages(self.root / "frames")) <= PAGES_PER_SAVE * saves


@contextlib.contextmanager
def full_disk():
    """Limits the size of files, so that a record still fits, and a checkpoint does not."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def restorable(root, prefixes):
    """Tells which checkpoints restore. It uses a copy of the directory, which records restores."""
    found = []
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(Path(root, "frames"), Path(scratch, "frames"))
        run = Run(scratch)
        for prefix in prefixes:
            try:
                run.restore(prefix)
                found.append(True)
            except SnapshotError as error:
                assert ".page, which is gone" in str(error)
                found.append(False)
        run.buffer.close()
    return found


def checkpoints_in(folder):
    return sorted(
        index.with_suffix("") for index in Path(folder).rglob("*.index") if _is_whole(index)
    )


def _is_whole(index):
    return not index.parent.name.endswith("_temp")


def moved_to(folder, prefix):
    """Moves a checkpoint's files, and returns its new prefix."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in Path(prefix).parent.glob(f"{Path(prefix).name}.*"):
        shutil.move(file, folder)
    return folder / Path(prefix).name


class Killed(BaseException):
    """Stands in for a kill, in the process that tests."""


# Within a save: before its record, between the record and the pages' new names, before any of the
# checkpoint is written, and before its index is.
_KILL_POINTS = [(Retention, "note_save"), (os, "rename"), (gen_io_ops, "save_v2")]
_KILL_POINTS += [(gen_io_ops, "merge_v2_checkpoints")]
MANAGERS = {"best": 1, "latest": 1, "many": 3}


def play(run, random, die):
    """Resumes or not, does random things, and ends by calling `die` or closing the buffer."""
    if (existing := checkpoints_in(run.root)) and random.random() < 0.7:
        run.restore(existing[random.integers(len(existing))])
    for _ in range(random.integers(2, 8)):
        luck, name = random.random(), random.choice(list(MANAGERS), p=[0.1, 0.6, 0.3])
        if luck < 0.55:
            run.save(name, MANAGERS[name])
        elif luck < 0.65:
            run.write("fixed/ckpt")
        elif luck < 0.85:
            for _ in range(random.integers(1, 4)):
                run.fail_to_save(name, MANAGERS[name])
        elif luck < 0.9:
            run.buffer.clear()
        else:  # It shares most of its pages with the checkpoint before.
            run.grow(80 - len(run.buffer) + 20).manager(name, MANAGERS[name]).save()
    ending = random.integers(len(_KILL_POINTS) + 2)
    if ending < len(_KILL_POINTS):
        run.grow()
        with mock.patch.object(*_KILL_POINTS[ending], side_effect=lambda *_, **__: die()):
            run.manager("latest", MANAGERS["latest"]).save()
    elif ending == len(_KILL_POINTS):
        run.grow()
        die()
    run.buffer.close()
