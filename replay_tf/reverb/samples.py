"""What sampling gives, and whether an item has the shapes that are asked for."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.nests import named
from replay_tf.core.tables.changes import INFO
from replay_tf.core.tables.item_layouts import Check, Columns


class SampleInfo(NamedTuple):
    key: Any
    probability: Any
    table_size: Any
    priority: Any
    times_sampled: Any

    @classmethod
    def tf_dtypes(cls) -> "SampleInfo":
        return cls(*(tf.as_dtype(INFO[field]) for field in cls._fields))

    @classmethod
    def tf_shapes(cls) -> "SampleInfo":
        return cls(*[tf.TensorShape([])] * len(cls._fields))

    @classmethod
    def zeros(cls) -> "SampleInfo":
        return cls(*np.zeros((), INFO).item())


class ReplaySample(NamedTuple):
    info: SampleInfo
    data: Any


def checker(
    specs: Sequence[Any], whose: str, by_step: bool = False, fields: Sequence[str] = ()
) -> Check:
    """Refuses items unless they, or `by_step` their steps, fit these flat `TensorSpec`s.

    `fields` are the specs' paths, for an error to name.
    """

    @functools.lru_cache(maxsize=1024)
    def check(layout: Layout, columns: Columns, length: int) -> None:
        if len(columns) != len(specs):
            wanted = f", for {list(fields)}" if fields else ""
            paths = [layout.leaves[column.leaf].path for column in columns]
            raise InvalidArgumentError(
                f"{whose} has {len(specs)} array(s){wanted}, but the item has {len(columns)}, "
                f"from {paths}"
            )
        for number, (spec, column) in enumerate(zip(specs, columns)):
            leaf = layout.leaves[column.leaf]
            shape, dtype = (
                (*(() if by_step else column.times(length)), *leaf.spec.shape),
                leaf.spec.dtype,
            )
            if not (spec.dtype == tf.as_dtype(dtype) and spec.shape.is_compatible_with(shape)):
                field = f", {named(fields[number])}" if any(fields) else ""
                raise InvalidArgumentError(
                    f"{whose} has {spec.dtype.name} of shape {spec.shape} as array {number}"
                    f"{field}, but the item has {dtype.name} of shape {shape}, from "
                    f"{named(leaf.path)}"
                )

    return check
