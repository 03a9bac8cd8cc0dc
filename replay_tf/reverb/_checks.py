"""Whether an item has the dtypes and shapes that a signature or a dataset asks for."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.nests import named
from replay_tf.core.spec.types import AttrsClass, Dataclass
from replay_tf.core.tables.item_layouts import Columns, ItemCheck

NestedDType: TypeAlias = (
    "tf.DType | np.dtype | type | Mapping[Any, NestedDType] | Sequence[NestedDType] | Dataclass"
    " | AttrsClass"
)
# A shape is a `tf.TensorShape`, or a sequence of sizes in which None is any size.
NestedShape: TypeAlias = (
    "tf.TensorShape | Mapping[Any, NestedShape] | Sequence[NestedShape | int | None] | Dataclass"
    " | AttrsClass"
)


def spec_check(
    specs: Sequence[tf.TensorSpec], owner: str, fields: Sequence[str] = (), by_step: bool = False
) -> ItemCheck:
    """Makes a check that raises `InvalidArgumentError` for an item that does not fit the specs.

    Args:
        specs: One spec for each of the item's arrays.
        owner: What the specs belong to, for the error to name.
        fields: The specs' paths, for the error to name.
        by_step: Whether the specs are of one step, and so lack the item's time axis.

    Returns:
        The check, which remembers what it has passed.
    """

    @functools.lru_cache(maxsize=1024)
    def check(layout: Layout, columns: Columns, length: int) -> None:
        if len(columns) != len(specs):
            wanted = f", for {list(fields)}" if fields else ""
            paths = [layout.leaves[column.leaf].path for column in columns]
            raise InvalidArgumentError(
                f"{owner} has {len(specs)} array(s){wanted}, but the item has {len(columns)}, "
                f"from {paths}"
            )
        for number, (spec, column) in enumerate(zip(specs, columns)):
            leaf = layout.leaves[column.leaf]
            shape = leaf.spec.shape if by_step else column.time_shape(length) + leaf.spec.shape
            if spec.dtype != tf.as_dtype(leaf.spec.dtype) or not spec.shape.is_compatible_with(
                shape
            ):
                field = f", {named(fields[number])}" if any(fields) else ""
                raise InvalidArgumentError(
                    f"{owner} has {spec.dtype.name} of shape {spec.shape} as array {number}"
                    f"{field}, but the item has {leaf.spec.dtype.name} of shape {shape}, from "
                    f"{named(leaf.path)}"
                )

    return check
