"""Buffers of noise, whose pages fill within a few steps."""

import threading

import numpy as np

from replay_tf import ArraySpec, ReplayBuffer
from replay_tf.core.snapshots.saving import Purpose
from replay_tf.core.snapshots.stream import Snapshot
from tests.helpers import INT, assert_same, check, everything

SPEC = {"number": INT, "image": ArraySpec((64, 64), np.uint8)}
CAPACITY = 80  # Five pages.


def noise(number):
    image = np.random.default_rng(number).integers(0, 256, (64, 64), np.uint8)
    return {"number": np.int32(number), "image": image}


def new_buffer(directory=None, capacity=CAPACITY, **options):
    return ReplayBuffer(SPEC, capacity, codec="none", directory=directory, seed=0, **options)


def grown(buffer, steps=CAPACITY):
    first = buffer.stats().steps_added
    for number in range(first, first + steps):
        buffer.add_batch(noise(number))
    return buffer


def checkpoint_of(buffer):
    """Returns the bytes that `tf.train.Checkpoint` gets, for one that is moved away at once."""
    data = b"".join(Snapshot(*buffer._core.get_state(Purpose.CHECKPOINT)))
    buffer._core.note_save(f"{buffer._core.directory}-outbox/ckpt", threading.current_thread())
    return data


def assert_holds(buffer, added, steps=CAPACITY):
    check(buffer)
    stored = everything(buffer)
    assert stored["number"].tolist() == list(range(max(added - steps, 0), added))
    assert_same(stored["image"], np.stack([noise(at)["image"] for at in stored["number"]]))


def pages(directory):
    return set(directory.glob("*.page"))


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}
