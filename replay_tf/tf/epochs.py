"""A dataset that goes through every start."""

import functools
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.buffer import Buffer
from replay_tf.core.sampling.generators import permutation
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.selecting import list_starts, select
from replay_tf.core.state import State
from replay_tf.tf.datasets import mapped, with_our_options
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

    def list_keys(owner: Buffer) -> list[np.ndarray]:
        keys = owner.with_tables(list_starts, plan)
        if shuffle:
            keys = keys[owner.with_state(lambda state: permutation(state.random, len(keys)))]
        return [keys]

    def keys_op(owner: Buffer, _: tf.Tensor) -> tf.Tensor:
        return call_op(owner, list_keys, [], [((None,), tf.int64)], "starts")[0]

    def read_batch(owner: Buffer, keys: np.ndarray, offset: np.ndarray) -> list[np.ndarray]:
        owner.check_open()
        select_next = functools.partial(_select_next, keys=keys, offset=int(offset), size=size)
        selection, next_offset = owner.with_tables(select_next, plan)
        return [np.array(next_offset, np.int64), *plan.build(selection, owner.output_buffers)]

    @unconverted
    def one_epoch(keys: tf.Tensor) -> tf.data.Dataset:
        @unconverted
        def advance(offset: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tuple]:
            outputs = [((), tf.int64), *outputs_for(plan.specs, None)]
            offset, *tensors = call_op(reference(), read_batch, [keys, offset], outputs, "epoch")
            return offset, tuple(tensors)

        batches = tf.data.Dataset.from_tensors(True).repeat().scan(np.int64(0), advance)
        # The last tensor has the weights, one for each item.
        return batches.take_while(unconverted(lambda *batch: tf.size(batch[-1]) >= smallest_batch))

    @unconverted
    def pack(*tensors: tf.Tensor) -> object:
        outputs = outputs_for(plan.specs, size if drop_remainder else None)
        shaped = [tf.ensure_shape(tensor, shape) for tensor, (shape, _) in zip(tensors, outputs)]
        return plan.nest.for_datasets().pack(shaped)

    keys_by_epoch = mapped(tf.data.Dataset.range(count), core, keys_op)
    return with_our_options(keys_by_epoch.flat_map(one_epoch).map(pack))


def _select_next(
    state: State, plan: BatchPlan, keys: np.ndarray, offset: int, size: int
) -> tuple[Selection, int]:
    """Selects the next `size` of an epoch's keys that are still starts, or all that are left.

    Returns them, and the offset of the next batch.
    """
    remaining = keys[offset:]
    searched = size
    while True:
        probabilities = state.distribution.probabilities(plan.start_rule, remaining[:searched])
        found = np.flatnonzero(probabilities >= 0)[:size]
        if len(found) == size or searched >= len(remaining):
            break
        searched *= 2
    selection = select(state, plan, remaining[found], 1 / max(len(keys), 1))
    next_offset = offset + found[-1] + 1 if len(found) == size else len(keys)
    return selection, next_offset
