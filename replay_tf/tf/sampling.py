"""The methods of whatever gives batches."""

import types
from collections.abc import Callable, Generator, Iterator
from typing import Any

import tensorflow as tf

from replay_tf.core.interfaces import BatchSource
from replay_tf.core.local_source import LocalSource
from replay_tf.core.options import require_prioritized
from replay_tf.core.sampling.views.base import SampleInfo, View
from replay_tf.tf.datasets import batch_outputs, sample_dataset
from replay_tf.tf.native.priority_op import priority_op
from replay_tf.tf.native.sample_op import Batches, sample_op
from replay_tf.tf.ops import call_op, effect_op, needs_op, unconverted


class Sampling:
    """What buffers and mixtures share."""

    _core: BatchSource

    def sample_spec(self, view: View | None = None) -> Any:
        """The `TensorSpec`s of one item of this view, without the batch axis."""
        plan = self._core.plan(view)
        return plan.nest.pack(tf.TensorSpec(spec.shape, spec.dtype) for spec in plan.specs)[0]

    @unconverted
    def sample(self, batch_size: int, view: View | None = None) -> tuple[Any, SampleInfo]:
        """Draws a batch, as NumPy arrays; inside `tf.function`, as tensors."""
        plan = self._core.plan(view)
        count = plan.checked_size(batch_size)
        if not needs_op():
            return plan.nest.pack(self._core.sample(plan, count))
        if isinstance(self._core, LocalSource):
            return plan.nest.pack(sample_op(self._core, Batches(plan, count)))
        outputs = batch_outputs(plan, count)
        tensors = call_op(self._core, lambda core: core.sample(plan, count), [], outputs, "sample")
        return plan.nest.pack(tensors)

    def batches(
        self, batch_size: int, view: View | None = None
    ) -> Iterator[tuple[Any, SampleInfo]]:
        """What `sample` gives, endlessly. An error does not end it."""
        core, plan = self._core, self._core.plan(view)
        sample = core.batch_sampler(plan, plan.checked_size(batch_size))
        return _EndlessBatches(lambda: plan.nest.pack(sample(core)))

    @unconverted
    def as_dataset(
        self, batch_size: int, view: View | None = None, *, num_parallel_calls: int | None = None
    ) -> tf.data.Dataset:
        """What `sample` gives, as an endless dataset, with lists as tuples."""
        plan = self._core.plan(view)
        return sample_dataset(self._core, plan, plan.checked_size(batch_size), num_parallel_calls)

    @unconverted
    def update_priorities(self, keys: Any, priorities: Any) -> tf.Tensor | None:
        """Of duplicate keys the last wins. Evicted keys are ignored, and counted."""
        if not needs_op([keys, priorities]):
            self._core.update_priorities(keys, priorities)
            return None
        require_prioritized(self._core.is_prioritized, "update_priorities")
        if isinstance(self._core, LocalSource):
            return priority_op(self._core, keys, priorities)
        update = type(self._core).update_priorities
        return effect_op(self._core, update, [keys, priorities], "update_priorities")


class _EndlessBatches(Generator):
    """A generator that goes on after an error of its own, as one made with `yield` cannot."""

    # Keras 3 takes only what `isinstance` calls a real generator.
    __class__ = property(lambda _: types.GeneratorType)  # type: ignore[assignment]

    def __init__(self, draw: Callable[[], Any]) -> None:
        self._draw: Callable[[], Any] | None = draw

    def send(self, value: None) -> Any:
        if self._draw is None:
            raise StopIteration
        return self._draw()

    def throw(self, *exception: Any) -> Any:
        self._draw = None
        return super().throw(*exception)
