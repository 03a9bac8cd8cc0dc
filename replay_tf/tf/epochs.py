"""A dataset that goes through every start."""

import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.buffer import Buffer
from replay_tf.core.sampling.generators import permutation
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.selecting import list_starts
from replay_tf.tf.datasets import mapped, prepare_for_user
from replay_tf.tf.native.epoch_op import epoch_op
from replay_tf.tf.ops import call_op, outputs_for, unconverted


def epoch_dataset(
    core: Buffer, plan: BatchPlan, batch_size: int, count: int, shuffle: bool, drop_remainder: bool
) -> tf.data.Dataset:
    """Returns the dataset of `ReplayBuffer.epochs`.

    An epoch's keys, and its offset among them, are tensors, so that each iterator has its own.
    """
    size = plan.checked_size(batch_size)
    count = limits.whole_number("count", count, 0, limits.MAX_EPOCHS)
    shuffle = limits.flag("shuffle", shuffle)
    drop_remainder = limits.flag("drop_remainder", drop_remainder)
    reference: Any = weakref.ref(core)  # TensorFlow can keep a function past its dataset.
    smallest_batch = size if drop_remainder else 1
    pack = plan.nest.for_datasets().pack

    def list_keys(owner: Buffer) -> list[np.ndarray]:
        keys = owner.with_tables(list_starts, plan)
        if shuffle:
            keys = keys[owner.with_state(lambda state: permutation(state.random, len(keys)))]
        return [keys]

    def keys_op(owner: Buffer, _: tf.Tensor) -> tf.Tensor:
        return call_op(owner, list_keys, [], [((None,), tf.int64)], "starts")[0]

    @unconverted
    def one_epoch(keys: tf.Tensor) -> tf.data.Dataset:
        @unconverted
        def advance(offset: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tuple]:
            *batch, next_offset = epoch_op(reference(), plan, size, keys, offset)
            weights = batch[-1]
            return next_offset, (tuple(batch), tf.size(weights) >= smallest_batch)

        flagged = tf.data.Dataset.from_tensors(True).repeat().scan(np.int64(0), advance)
        # This and `element` only pass their arguments on, so tf.data spares itself their calls.
        return flagged.take_while(unconverted(lambda _, is_large_enough: is_large_enough))

    @unconverted
    def element(batch: tuple[tf.Tensor, ...], _: tf.Tensor) -> object:
        outputs = outputs_for(plan.specs, size if drop_remainder else None)
        for tensor, (shape, _dtype) in zip(batch, outputs):
            tensor.set_shape(shape)
        return pack(batch)

    keys_by_epoch = mapped(tf.data.Dataset.range(count), core, keys_op)
    return prepare_for_user(keys_by_epoch.flat_map(one_epoch).map(element), pack)
