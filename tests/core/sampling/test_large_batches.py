"""Batches that several threads build, in memory that is used again."""

import weakref

import numpy as np
import pytest

from replay_tf import ReplayBuffer, Window
from replay_tf.core.threads.helpers import USUAL_CORES, helpers
from tests.helpers import assert_same, filled, spec_like


@pytest.fixture(scope="module")
def steps(colour_screens):
    return np.stack(colour_screens[:60])


@pytest.fixture
def buffer(steps):
    return filled(ReplayBuffer(spec_like(steps[0]), 99, seed=0), steps)


def test_more_threads_than_cores_build_exact_batches(buffer, steps, monkeypatch):
    monkeypatch.setattr(helpers, "most", USUAL_CORES - 1)
    for size in (1, 2, 9, 100) * 10:
        items, info = buffer.sample(size, Window(3))
        assert_same(items, steps[np.add.outer(info.keys, range(3))])
    assert helpers._started == USUAL_CORES - 1


def test_large_samples_reuse_memory_but_none_that_is_still_held(buffer, steps, monkeypatch):
    # A helper thread that came late would hold an output buffer for a moment more.
    monkeypatch.setattr(helpers, "most", 0)
    size = (5 << 20) // steps[0].nbytes
    addresses = [buffer.sample(size)[0].ctypes.data for _ in range(5)]
    assert len(set(addresses[1:])) == 1
    held = [(items[3:], info.keys[3:]) for items, info in (buffer.sample(size) for _ in range(5))]
    for items, keys in held:
        assert_same(items, steps[keys])


@pytest.mark.parametrize("end", [ReplayBuffer.clear, ReplayBuffer.close])
def test_that_memory_is_given_back(buffer, steps, monkeypatch, end):
    monkeypatch.setattr(helpers, "most", 0)
    size = (5 << 20) // steps[0].nbytes
    buffer.sample(size)
    output_buffer = weakref.ref(buffer.sample(size)[0].base.base.obj)
    assert output_buffer() is not None
    end(buffer)
    assert output_buffer() is None


@pytest.mark.parametrize(
    "shape",
    [(84, 84, 4), (84, 84, 9), (9, 83, 85), (83, 85, 3), (41, 43, 6), (34, 34, 4), (20, 28, 9)],
)
def test_batches_that_are_written_past_the_cache_are_exact_at_any_alignment(steps, shape):
    stacks = np.stack([np.resize(step, shape) for step in steps])
    buffer = filled(ReplayBuffer(spec_like(stacks[0]), 99), stacks)
    items, info = buffer.sample((9 << 20) // stacks[:2].nbytes, Window(2))
    assert_same(items, stacks[np.add.outer(info.keys, range(2))])
