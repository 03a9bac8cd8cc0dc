"""TensorFlow's global seed, for what stands in for TensorFlow's own random ops."""

import contextlib

import tensorflow as tf


def global_seed() -> int | None:
    """Returns a seed that follows from `tf.random.set_seed`, or None if that was not called."""
    # With op determinism on, the lack of a seed is an error, which is not for a save to raise.
    with contextlib.suppress(RuntimeError), tf.init_scope():
        graph_seed, op_seed = tf.compat.v1.get_seed(None)
        if graph_seed is not None:
            return int(graph_seed) << 32 | op_seed
    return None
