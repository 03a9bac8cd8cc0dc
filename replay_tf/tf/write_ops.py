"""The ops that add or update steps. Each checks what it can while it is traced."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from replay_tf.core.buffer import Buffer
from replay_tf.core.local_source import Member
from replay_tf.core.mixture import MixedSource
from replay_tf.core.spec.arrays import as_values, blank, cast_to, conformed
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.steps.changes import check_shape
from replay_tf.core.steps.series import outer_shape
from replay_tf.tf.ops import call_op, effect_op, needs_op


def _strictly_conformed(leaf: Leaf, value: ArrayLike, count: int) -> np.ndarray:
    return conformed(leaf.path, leaf.spec, value, count, leaf.is_image)


def add_op(
    core: Buffer,
    leaves: list,
    stream: int | None = None,
    priorities: ArrayLike | None = None,
    *,
    conform: Callable[[Leaf, ArrayLike, int], np.ndarray] = _strictly_conformed,
    add: Callable[..., np.ndarray] = Buffer.add,
) -> tf.Tensor:
    """Adds an op that calls `Buffer.add`, and returns the keys.

    The drop-ins accept more kinds of step, so they pass their own `conform` and `add`.
    """
    count = core.options.num_streams if stream is None else 1
    inputs = []
    for leaf, value in zip(core.layout.leaves, leaves):
        if not _has_tensors(value):
            value = conform(leaf, value, count).copy()
        tensor = tf.convert_to_tensor(value)
        if tensor.shape.is_fully_defined():  # A blank array of that shape checks it.
            conform(leaf, np.broadcast_to(blank((), leaf.spec.dtype), tensor.shape), count)
        inputs.append(tensor)
    return _keys_op(core, add, inputs, (count,), "add_batch", stream=stream, priorities=priorities)


def extend_op(
    core: Buffer, leaves: list, stream: int | None, priorities: ArrayLike | None
) -> tf.Tensor:
    """Adds an op that calls `Buffer.extend`, and returns the keys."""
    inputs = [_as_tensor(leaf, value) for leaf, value in zip(core.layout.leaves, leaves)]
    if all(tensor.shape.is_fully_defined() for tensor in inputs):
        count = core.options.num_streams if stream is None else 1
        shape = outer_shape(core.layout, [tuple(tensor.shape) for tensor in inputs], count)
    else:
        leaf_rank = len(core.layout.leaves[0].spec.shape)
        shape = inputs[0].shape[:-leaf_rank] if leaf_rank else inputs[0].shape
    return _keys_op(
        core, Buffer.extend, inputs, shape, "extend", stream=stream, priorities=priorities
    )


def update_steps(
    core: Member | MixedSource, keys: ArrayLike, values: dict[Leaf, ArrayLike]
) -> tf.Tensor | None:
    """Calls the core's `update` at once, or returns an op for it where that is needed."""
    if not needs_op([keys, *values.values()]):
        core.update(keys, values)
        return None
    key_tensor = tf.convert_to_tensor(keys)
    leaves = list(values)
    tensors = [_as_tensor(leaf, value) for leaf, value in values.items()]
    for leaf, tensor in zip(leaves, tensors):
        if key_tensor.shape.is_fully_defined() and tensor.shape.is_fully_defined():
            check_shape(leaf, tuple(tensor.shape), tuple(key_tensor.shape))

    def update(owner: Member | MixedSource, key_array: np.ndarray, *arrays: np.ndarray) -> None:
        owner.update(key_array, dict(zip(leaves, arrays)))

    return effect_op(core, update, [key_tensor, *tensors], "update")


def _has_tensors(value: ArrayLike) -> bool:
    return any(map(tf.is_tensor, tf.nest.flatten(value)))


def _as_tensor(leaf: Leaf, value: ArrayLike) -> tf.Tensor:
    """Converts a leaf without rounding a float64 or shortening a string."""
    if _has_tensors(value):
        return tf.convert_to_tensor(value)
    array = as_values(leaf.path, leaf.spec, value)
    if leaf.spec.is_string:
        array = cast_to(leaf.path, leaf.spec, array, False)
    return tf.convert_to_tensor(array.copy())


def _keys_op(
    core: Buffer,
    add: Callable[..., np.ndarray],
    leaves: list[tf.Tensor],
    shape: Sequence[int | None],
    name: str,
    **options: ArrayLike | None,
) -> tf.Tensor:
    """Adds an op that calls `add(core, leaves, **options)`. Options of None are left out."""
    names = [option for option, value in options.items() if value is not None]
    count = len(leaves)  # The callback is kept for good, so it must not refer to the tensors.

    def run(owner: Buffer, *arrays: np.ndarray) -> list[np.ndarray]:
        return [add(owner, list(arrays[:count]), **dict(zip(names, arrays[count:])))]

    inputs = [*leaves, *(options[option] for option in names)]
    return call_op(core, run, inputs, [(shape, tf.int64)], name)[0]
