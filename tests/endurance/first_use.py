"""Times first use. It is alone here because its process must not have loaded the kernels."""

import time

import numpy as np

import replay_tf


def first_use() -> float:
    """Returns the seconds to import, make a buffer, add and get a batch, once TensorFlow runs."""
    import tensorflow as tf

    next(iter(tf.data.Dataset.range(1).map(lambda number: number)))
    started = time.perf_counter()
    buffer = replay_tf.ReplayBuffer(tf.TensorSpec((84, 84, 4), tf.uint8), 1000)
    for shade in range(3):
        buffer.add_batch(np.full((84, 84, 4), shade, np.uint8))
    next(iter(buffer.as_dataset(32, replay_tf.Window(2))))
    return time.perf_counter() - started
