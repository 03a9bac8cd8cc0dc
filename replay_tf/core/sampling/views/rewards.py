"""Which discount goes with each number of a reward."""

from typing import NamedTuple

import numpy as np

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout, Leaf, return_dtype


class Terms(NamedTuple):
    """The discounted sum of one leaf of the reward, and a row's numbers for each part of it."""

    spec: ArraySpec
    rewards: np.ndarray  # NUMBER [part]
    discounts: np.ndarray


def terms_of(layout: Layout, reward: Leaf, user: str) -> Terms:
    """The discount is one leaf, or a nest like the reward. The two broadcast as in NumPy."""
    if not reward.holds_numbers:
        raise InvalidArgumentError(
            f"{user} needs the field 'reward' to hold real numbers, and if they are many, "
            f"frames={{{reward.path!r}: 'column'}}"
        )
    by_path = {leaf.path: leaf for leaf in layout.discounts()}
    twin = reward.path.replace("reward", "discount", 1)
    discount = by_path.get("discount") or by_path.get(twin)
    if discount is None:
        raise InvalidArgumentError(
            f"{user} needs the field 'discount' to be one array, or to have {twin!r} too"
        )
    discounts = layout.numbers(discount)
    try:
        pair = np.broadcast_arrays(
            layout.numbers(reward), discounts.reshape(()) if discounts.size == 1 else discounts
        )
    except ValueError:
        raise InvalidArgumentError(
            f"{user} cannot discount {reward.path!r} of shape {reward.spec.shape} by "
            f"{discount.path!r} of shape {discount.spec.shape}"
        ) from None
    spec = ArraySpec(pair[0].shape, return_dtype(reward.spec.dtype))
    return Terms(spec, pair[0].flatten(), pair[1].flatten())
