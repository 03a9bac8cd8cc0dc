"""What sampling a table gives."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from replay_tf.core.spec.types import Steps
from replay_tf.core.tables.table_kernels import SAMPLE_INFO


class SampleInfo(NamedTuple):
    """The facts about one sampled item: numbers from a `Client`, and else tensors.

    Attributes:
        key: The item's uint64 name, for changing its priority. Reverb's are random; these are
            unique in a server, and below 2^63.
        probability: The probability with which the sampler picked the item.
        table_size: How many items the table had then, this one included.
        priority: The item's priority then.
        times_sampled: How often the item has been sampled, this time included.
    """

    key: int | tf.Tensor
    probability: float | tf.Tensor
    table_size: int | tf.Tensor
    priority: float | tf.Tensor
    times_sampled: int | tf.Tensor

    @classmethod
    def tf_dtypes(cls) -> SampleInfo:
        """Gives the dtypes that the fields have in a dataset.

        Returns:
            A `tf.DType` in each field.
        """
        return cls._make(tf.as_dtype(SAMPLE_INFO[field]) for field in cls._fields)

    @classmethod
    def tf_shapes(cls) -> SampleInfo:
        """Gives the shapes that the fields have in a dataset.

        Returns:
            A scalar's `tf.TensorShape` in each field.
        """
        return cls._make(tf.TensorShape([]) for _ in cls._fields)

    @classmethod
    def zeros(cls) -> SampleInfo:
        """Makes an info to go with data that no table gave.

        Returns:
            A Python 0 or 0.0 in each field.
        """
        return cls._make(np.zeros((), SAMPLE_INFO).item())


INFO_SPECS = [*map(tf.TensorSpec, SampleInfo.tf_shapes(), SampleInfo.tf_dtypes())]


class ReplaySample(NamedTuple):
    """One sampled item, or one of its steps.

    Attributes:
        info: The item's key, probability and other facts.
        data: Its arrays, in a structure that only the running program knows.
    """

    info: SampleInfo
    data: Steps
