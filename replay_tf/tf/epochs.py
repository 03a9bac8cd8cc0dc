"""A dataset that goes through every start."""

import functools
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.samplers import permutation
from replay_tf.core.sampling.selection import Selection
from replay_tf.core.selecting import list_starts, select
from replay_tf.core.state import State
from replay_tf.tf.datasets import batch_outputs, mapped, with_our_options
from replay_tf.tf.ops import call_op, unconverted


def epoch_dataset(
    core: Buffer, plan: BatchPlan, batch_size: Any, count: Any, shuffle: Any, drop_remainder: Any
) -> tf.data.Dataset:
    """An epoch's keys and its place among them are tensors, so each iterator has its own."""
    size = plan.checked_size(batch_size)
    count = limits.whole_number("count", count, 0, limits.MAX_EPOCHS)
    for name, flag in (("shuffle", shuffle), ("drop_remainder", drop_remainder)):
        if np.ndim(flag) or flag not in (True, False):
            raise InvalidArgumentError(f"{name} must be True or False; got {flag!r}")
    reference: Any = weakref.ref(core)  # TensorFlow can keep a function past its dataset.
    pack = plan.nest.for_datasets().pack

    def list_keys(owner: Buffer) -> list[np.ndarray]:
        keys = owner.with_tables(list_starts, plan)
        if not shuffle:
            return [keys]
        return [keys[owner.with_state(lambda state: permutation(state.random, len(keys)))]]

    def read(owner: Buffer, keys: np.ndarray, done: np.ndarray) -> list[np.ndarray]:
        owner.check_open()
        select_next = functools.partial(_select_next, keys=keys, done=int(done), size=size)
        selection, now_done = owner.with_tables(select_next, plan)
        return [np.array(now_done, np.int64), *plan.build(selection, owner.output_buffers)]

    @unconverted
    def epoch(keys: tf.Tensor) -> tf.data.Dataset:
        @unconverted
        def advance(done: tf.Tensor, _: Any) -> tuple[tf.Tensor, tuple]:
            outputs = [((), tf.int64), *batch_outputs(plan, None)]
            done, *tensors = call_op(reference(), read, [keys, done], outputs, "epoch")
            return done, tuple(tensors)

        return (
            tf.data.Dataset.from_tensors(True)
            .repeat()
            .scan(np.int64(0), advance)
            .take_while(
                unconverted(
                    lambda *tensors: tf.size(tensors[-1]) >= (size if drop_remainder else 1)
                )
            )
        )

    @unconverted
    def packed(*tensors: tf.Tensor) -> Any:
        shapes = batch_outputs(plan, size if drop_remainder else None)
        return pack([tf.ensure_shape(one, shape) for one, (shape, _) in zip(tensors, shapes)])

    def listed(owner: Buffer, _: Any) -> tf.Tensor:
        return call_op(owner, list_keys, [], [((None,), tf.int64)], "starts")[0]

    epochs = mapped(tf.data.Dataset.range(count), core, listed)
    return with_our_options(epochs.flat_map(epoch).map(packed))


def _select_next(
    state: State, plan: BatchPlan, keys: np.ndarray, done: int, size: int
) -> tuple[Selection, int]:
    """Selects the next `size` of an epoch's keys that are still starts, or all that are left.

    Returns them, and how many of the keys are done with now.
    """
    left = keys[done:]
    reach = size
    while True:
        probabilities = state.distribution.probabilities(plan.start_rule, left[:reach])
        places = np.flatnonzero(probabilities >= 0)[:size]
        if len(places) == size or reach >= len(left):
            break
        reach *= 2
    selection = select(state, plan, left[places], 1 / max(len(keys), 1))
    return selection, done + places[-1] + 1 if len(places) == size else len(keys)
