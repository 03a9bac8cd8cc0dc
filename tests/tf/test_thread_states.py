"""TensorFlow's busy threads stay Python threads from one callback to the next."""

import threading

import tensorflow as tf

from replay_tf import ArraySpec, Prioritized, ReplayBuffer
from replay_tf.tf import thread_states
from tests.helpers import filled


def test_a_thread_that_draws_many_batches_keeps_its_state(monkeypatch):
    monkeypatch.setattr(thread_states, "_kept", [])
    local, counts = threading.local(), []

    def beta():
        local.count = getattr(local, "count", 0) + 1
        counts.append(local.count)
        return 1.0

    buffer = ReplayBuffer(ArraySpec((), "int32"), 9, sampler=Prioritized(1, beta))
    iterator = iter(filled(buffer, range(9)).as_dataset(2))

    @tf.function
    def read():
        for _ in tf.range(500):
            next(iterator)

    read()
    assert len(counts) == 500 and max(counts) > 50
