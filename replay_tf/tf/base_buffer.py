"""The learner's side of a buffer, whether its steps are in this process or on a cluster."""

import types
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import tensorflow as tf

from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import ReplayError
from replay_tf.core.interfaces import BatchSource
from replay_tf.core.sampling.views.base import SampleInfo, View
from replay_tf.core.stats import Stats
from replay_tf.tf.checkpoints import Checkpointed
from replay_tf.tf.datasets import batch_outputs, sample_dataset
from replay_tf.tf.ops import call_op, effect_op, needs_op, unconverted

_Self = TypeVar("_Self", bound="BaseReplayBuffer")


class BaseReplayBuffer(Checkpointed):
    """What `ReplayBuffer` and `RayReplayBuffer` share."""

    def __init__(self, core: BatchSource) -> None:
        super().__init__(name="replay_buffer")
        self._core = core
        self._track_snapshot()

    @property
    def data_spec(self) -> Any:
        return self._core.layout.data_spec

    @property
    def capacity(self) -> int:
        """In steps, over all streams."""
        return self._core.options.capacity

    @property
    def num_streams(self) -> int:
        return self._core.options.num_streams

    @property
    def size(self) -> int:
        """How many steps are stored."""
        return self._core.size()

    def __len__(self) -> int:
        return self._core.size()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.stats().summary()}, {self._core.options.sampler}>"

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not isinstance(self._core, Buffer):
            raise ReplayError(
                f"a {type(self).__name__} cannot be copied or pickled, as its steps are in other "
                "processes: give those a writer(), or restore a checkpoint into a second buffer"
            )
        return super().__reduce_ex__(protocol)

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
        outputs = batch_outputs(plan, count)
        tensors = call_op(self._core, lambda core: core.sample(plan, count), [], outputs, "sample")
        return plan.nest.pack(tensors)

    @unconverted
    def get(self, keys: Any, view: View | None = None) -> tuple[Any, SampleInfo]:
        """The batch that starts at `keys`. It raises if the view cannot start at one of them."""
        plan = self._core.plan(view)
        if not needs_op([keys]):
            return plan.nest.pack(self._core.get(plan, keys))
        keys = tf.convert_to_tensor(keys)
        outputs = batch_outputs(plan, keys.shape.num_elements())
        tensors = call_op(self._core, lambda core, at: core.get(plan, at), [keys], outputs, "get")
        return plan.nest.pack(tensors)

    def batches(
        self, batch_size: int, view: View | None = None
    ) -> Iterator[tuple[Any, SampleInfo]]:
        """What `sample` gives, endlessly. An error does not end it."""
        core, plan = self._core, self._core.plan(view)
        sample = core.batch_sampler(plan, plan.checked_size(batch_size))
        return _Batches(lambda: plan.nest.pack(sample(core)))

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
            return self._core.update_priorities(keys, priorities)
        self._core.options.require_prioritized("update_priorities")
        update = type(self._core).update_priorities
        return effect_op(self._core, update, [keys, priorities], "update_priorities")

    def stats(self) -> Stats:
        return self._core.stats()

    @unconverted
    def clear(self) -> tf.Tensor | None:
        """Drops every step. Their keys are not used again."""
        if needs_op():
            return effect_op(self._core, type(self._core).clear, [], "clear")
        return self._core.clear()

    def close(self) -> None:
        """Ends adding and sampling, and wakes whoever is waiting. It can still be saved."""
        self._core.close()


class _Batches(Generator):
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
