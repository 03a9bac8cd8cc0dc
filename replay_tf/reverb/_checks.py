"""Whether an item has the dtypes and shapes that a signature or a dataset asks for."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.nests import named
from replay_tf.core.spec.types import AttrsClass, Dataclass
from replay_tf.core.tables.item_layouts import Columns, ItemCheck, accept_any

NestedDType: TypeAlias = (
    "tf.DType | np.dtype | type | Mapping[Any, NestedDType] | Sequence[NestedDType] | Dataclass"
    " | AttrsClass"
)
# A shape is a `tf.TensorShape`, or a sequence of sizes in which None is any size.
NestedShape: TypeAlias = (
    "tf.TensorShape | Mapping[Any, NestedShape] | Sequence[NestedShape | int | None] | Dataclass"
    " | AttrsClass"
)


class Demand:
    """What a reader demands of an item, which a server checks before it uses the item up.

    Args:
        specs: One spec for each of the item's arrays, or None to take any.
        owner: What the specs belong to, for the error to name.
        is_split: Without specs, whether the item's arrays must all have the same steps.

    Attributes:
        check: Raises `InvalidArgumentError` for an item that does not meet the demand.
        json: The arguments, for a server in another process.
    """

    def __init__(
        self, specs: Sequence[tf.TensorSpec] | None = None, owner: str = "", is_split: bool = False
    ) -> None:
        self.check: ItemCheck = _check_can_split if is_split else accept_any
        if specs is not None:
            self.check = spec_check(specs, owner)
        self.json = json.dumps([specs and list(map(spec_to_json, specs)), owner, is_split])

    @staticmethod
    @functools.lru_cache
    def from_json(text: str) -> "Demand":
        specs, owner, is_split = json.loads(text)
        return Demand(specs and [tf.TensorSpec(**spec) for spec in specs], owner, is_split)


def spec_to_json(spec: tf.TensorSpec) -> dict[str, Any]:
    """Returns the arguments that make an equal `tf.TensorSpec`."""
    shape = None if spec.shape.rank is None else spec.shape.as_list()
    return {"shape": shape, "dtype": spec.dtype.name, "name": spec.name}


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


def _check_can_split(layout: Layout, columns: Columns, length: int) -> None:
    time_shapes = {column.time_shape(length) for column in columns}
    if len(time_shapes) > 1 or () in time_shapes:
        raise InvalidArgumentError(
            "the item's arrays do not all have the same steps; pass emit_timesteps=False"
        )
