"""The ways in which the stress suite reads batches and writes their priorities back."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import replay_tf
from tests.endurance.stress.checker import Batch, Reader

_BATCHES_A_CALL = 3  # A traced function draws several batches, so that its ops overlap.
_PREFETCH = 3
# Each takes a batch size and a view after the source.
_DATASETS: dict[str, Callable[..., tf.data.Dataset]] = {
    "plain": lambda source, *what: source.as_dataset(*what),
    "prefetched": lambda source, *what: source.as_dataset(*what).prefetch(_PREFETCH),
    "parallel": lambda source, *what: source.as_dataset(*what, num_parallel_calls=3),
}


class Request(NamedTuple):
    """A batch size and view to read, and the buffer or mixture to read them from."""

    source: replay_tf.ReplayBuffer | replay_tf.Mixture
    is_prioritized: bool
    batch_size: int
    view: replay_tf.View


def numpy_batches(request: Request) -> Reader:
    return _eager(request, request.source.batches(request.batch_size, request.view).__next__)


def eager_dataset(kind: str, request: Request) -> Reader:
    return _eager(request, _iterator(kind, request).__next__)


def traced_dataset(kind: str, request: Request) -> Reader:
    return _traced(request, _iterator(kind, request).__next__)


def traced_sample(request: Request) -> Reader:
    return _traced(request, lambda: request.source.sample(request.batch_size, request.view))


Ways = dict[str, Callable[[Request], Reader]]

NUMPY_WAYS: Ways = {"NumPy": numpy_batches}
EAGER_WAYS: Ways = {
    f"eager {kind} dataset": functools.partial(eager_dataset, kind) for kind in _DATASETS
}
TRACED_WAYS: Ways = {
    "traced sample": traced_sample,
    **{f"traced {kind} dataset": functools.partial(traced_dataset, kind) for kind in _DATASETS},
}
WAYS = NUMPY_WAYS | EAGER_WAYS | TRACED_WAYS


def _iterator(kind: str, request: Request) -> tf.data.Iterator:
    return iter(_DATASETS[kind](request.source, request.batch_size, request.view))


def _eager(request: Request, draw: Callable[[], Batch]) -> Reader:
    random = np.random.default_rng()

    def read() -> list[Batch]:
        items, info = draw()
        if request.is_prioritized:
            request.source.update_priorities(info.keys, random.exponential(size=len(info.keys)))
        return [(items, info)]

    return read


def _traced(request: Request, draw: Callable[[], Batch]) -> Reader:
    def read() -> list[Batch]:
        batches = [draw() for _ in range(_BATCHES_A_CALL)]
        if request.is_prioritized:
            for _, info in batches:
                priorities = tf.random.uniform(info.keys.shape, 0.1, 2)
                request.source.update_priorities(info.keys, priorities)
        return batches

    return tf.function(read, autograph=False).get_concrete_function()
