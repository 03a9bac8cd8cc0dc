"""Buffers that are closed, or dropped and collected, while the stress suite reads them."""

import contextlib
import gc
import random
import tempfile
import time
import weakref
from typing import cast

import numpy as np

import replay_tf
from tests.endurance.stress import readers
from tests.endurance.stress.checker import CLOSED, DELETED, TIMED_OUT, Checker, Reader
from tests.endurance.stress.readers import Request
from tests.endurance.stress.steps import EPISODE_STEPS, VIEWS, Steps
from tests.threads import repeating

_CAPACITY = 4 * EPISODE_STEPS
_BATCH_SIZE = 32
_LONGEST_PAUSE = 0.2


def filled_buffer(
    steps: Steps,
    is_prioritized: bool = True,
    limiter: replay_tf.RateLimiter | None = None,
    directory: str | None = None,
) -> replay_tf.ReplayBuffer:
    buffer = replay_tf.ReplayBuffer(
        steps.spec,
        _CAPACITY,
        sampler=replay_tf.Prioritized() if is_prioritized else replay_tf.Uniform(),
        rate_limiter=limiter,
        directory=directory,
    )
    with buffer.prefill():
        buffer.extend(steps.numbered(np.arange(_CAPACITY)))
    return buffer


def close_under_a_reader(checker: Checker) -> None:
    """Closes a buffer while one thread reads and another adds. Reads must then come to fail."""
    way = random.choice([*readers.EAGER_WAYS, *readers.TRACED_WAYS])
    limiter = random.choice([None, replay_tf.RateLimiter(1, 8, 4 * _BATCH_SIZE, timeout=1)])
    number = _CAPACITY
    with tempfile.TemporaryDirectory() as folder:
        is_prioritized = random.random() < 0.5
        buffer = filled_buffer(
            checker.steps, is_prioritized, limiter, random.choice([None, folder])
        )
        request = Request(buffer, is_prioritized, _BATCH_SIZE, random.choice(VIEWS))
        reader = readers.WAYS[way](request)

        def add() -> None:
            nonlocal number
            with contextlib.suppress(replay_tf.ClosedError, replay_tf.ReplayTimeoutError):
                buffer.add_batch(checker.steps.numbered(number))
                number += 1

        with repeating(add, lambda: checker.read(reader, way, CLOSED, TIMED_OUT)):
            _pause()
            buffer.close()
        _read_until_refused(checker, reader, way, CLOSED, TIMED_OUT)
    checker.count("buffers closed under a reader")


def drop_under_readers(checker: Checker) -> None:
    """Drops a buffer under a traced function and a prefetching iterator, and then the iterator.

    The iterator keeps the steps alive. The function does not, and must come to fail.
    """
    buffer = filled_buffer(checker.steps)
    view = random.choice(VIEWS)
    proxy = cast(replay_tf.ReplayBuffer, weakref.proxy(buffer))
    traced = readers.traced_sample(Request(proxy, True, _BATCH_SIZE, view))
    iterator = iter(buffer.as_dataset(_BATCH_SIZE, view).prefetch(8))
    with repeating(lambda: checker.read(traced, "traced sample", DELETED)):
        del buffer
        gc.collect()
        _pause()
        checker.check(next(iterator), "eager prefetched dataset")
        del iterator
        gc.collect()
    _read_until_refused(checker, traced, "traced sample", DELETED)
    checker.count("buffers dropped under readers")


def _pause() -> None:
    time.sleep(random.random() * _LONGEST_PAUSE)


def _read_until_refused(checker: Checker, reader: Reader, way: str, *refusals: str) -> None:
    """Reads on past what the reader has read ahead. One that never fails counts as a hang."""
    while checker.read(reader, way, *refusals):
        gc.collect()
