"""Writing into stored steps, at once or as an op."""

from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core.buffer import Buffer
from replay_tf.core.mixture import MixedSource
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.steps.changes import check_shape
from replay_tf.tf.ops import as_tensor, effect_op, needs_op


def update_steps(
    core: Buffer | MixedSource, keys: Any, values: dict[Leaf, Any]
) -> tf.Tensor | None:
    """What can be checked while tracing is."""
    if not needs_op([keys, *values.values()]):
        core.update(keys, values)
        return None
    keys, leaves, tensors = tf.convert_to_tensor(keys), list(values), []
    for leaf, value in values.items():
        tensors.append(tensor := as_tensor(leaf, value))
        if keys.shape.is_fully_defined() and tensor.shape.is_fully_defined():
            check_shape(leaf, tuple(tensor.shape), tuple(keys.shape))

    def update(owner: Buffer | MixedSource, at: np.ndarray, *arrays: np.ndarray) -> None:
        owner.update(at, dict(zip(leaves, arrays)))

    return effect_op(core, update, [keys, *tensors], "update")
