"""Two savings in tf.data's cost for each element, which only its private names allow.

Together they save more than a small batch takes to build. Neither changes any result, and each is
left out if a TensorFlow lacks the names it needs.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from replay_tf.tf.user_errors import run_op

try:
    from tensorflow.python.data.ops.dataset_ops import UnaryUnchangedStructureDataset as _Dataset
    from tensorflow.python.data.ops.iterator_ops import OwnedIterator as _Iterator
    from tensorflow.python.data.ops.map_op import _MapDataset
except ImportError:
    _Dataset = _Iterator = object
    _MapDataset = None


def inline_map(dataset: tf.data.Dataset, function: Callable[[Any], Any]) -> tf.data.Dataset:
    """Maps a function on the thread that asks for the element, which saves two thread switches."""
    if _MapDataset is None or not tf.compat.v1.executing_eagerly_outside_functions():
        return dataset.map(function)
    return _MapDataset(dataset, function, use_inter_op_parallelism=False)


def inline_if_simple(dataset: tf.data.Dataset, function: Callable[..., Any]) -> tf.data.Dataset:
    """Maps a user's function inline, unless it has state or nested functions.

    Those may need the usual executor.
    """
    mapped = inline_map(dataset, function)
    if _MapDataset is not None and isinstance(mapped, _MapDataset):
        for op in mapped._map_func.function.graph.get_operations():
            if op.op_def.is_stateful or any("func" in one.type for one in op.op_def.attr):
                return dataset.map(function)
    return mapped


def quickly_packed(dataset: tf.data.Dataset, pack: Callable[[list], Any]) -> tf.data.Dataset:
    """Returns the same dataset, whose eager iterator makes elements with `pack`, not `tf.nest`."""
    if _MapDataset is None or not tf.executing_eagerly():
        return dataset
    places = list(range(len(tf.nest.flatten(dataset.element_spec))))
    if tf.nest.flatten(pack(places)) != places:  # A class may flatten itself in its own order.
        return dataset
    return _QuickDataset(dataset, pack)


class _QuickDataset(_Dataset):
    """A dataset that gives a `_QuickIterator` where it can."""

    def __init__(self, dataset: tf.data.Dataset, pack: Callable[[list], Any]) -> None:
        self._pack = pack
        super().__init__(dataset, dataset._variant_tensor)

    def __iter__(self) -> Any:
        # An asynchronous op reports no end. Asking at each element could swallow a Ctrl-C.
        if tf.executing_eagerly() and tf.config.experimental.get_synchronous_execution():
            return _QuickIterator(self, self._pack)
        return super().__iter__()

    def prefetch(self, buffer_size: Any, name: str | None = None) -> tf.data.Dataset:
        return quickly_packed(super().prefetch(buffer_size, name=name), self._pack)

    def take(self, count: Any, name: str | None = None) -> tf.data.Dataset:
        return quickly_packed(super().take(count, name=name), self._pack)


class _QuickIterator(_Iterator):
    """An iterator that runs the raw op for the next element, and packs its tensors itself."""

    def __init__(self, dataset: tf.data.Dataset, pack: Callable[[list], Any]) -> None:
        super().__init__(dataset)
        specs = tf.nest.flatten(dataset.element_spec)
        self._pack = pack
        self._get_next = functools.partial(
            tf.raw_ops.IteratorGetNext,
            iterator=self._iterator_resource,
            output_types=[spec.dtype.as_datatype_enum for spec in specs],
            output_shapes=[spec.shape.as_list() for spec in specs],
        )

    def __next__(self) -> Any:
        if not tf.executing_eagerly():
            return super().__next__()
        try:
            tensors = run_op(self._get_next)
        except tf.errors.OutOfRangeError:
            raise StopIteration from None
        return self._pack(tensors)
