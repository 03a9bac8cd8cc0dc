"""A drop-in's `sample_batch_size` and `num_steps`, which may be numbers, tensors or None."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.slabs import Allocate, SlabPool
from replay_tf.core.sampling.views.windows import Step, Window
from replay_tf.core.support import limits

_LATE = -1  # A size that is known only when the op runs.


class Request:
    """Where a size is None, the result lacks its axis.

    Callbacks keep a request for good, so it holds neither the core nor a tensor.
    """

    def __init__(self, core: Buffer, batch: int | None, steps: int | None) -> None:
        self.batch, self.steps = batch, steps
        self.outer_shape = tuple(
            None if size == _LATE else size for size in (batch, steps) if size is not None
        )
        self.nest = core.layout.nest
        self.specs = [leaf.spec for leaf in core.layout.leaves]
        self._plan: tuple[BatchPlan, int] | None = None

    def resolved(self, core: Buffer, sizes: Sequence[np.ndarray]) -> "Request":
        """With the values that the tensors from `request_of` have come to."""
        if not sizes:
            return self
        late = map(np.asarray, sizes)
        given = (next(late) if size == _LATE else size for size in (self.batch, self.steps))
        return request_of(core, *given)[0]

    def prepare(self, core: Buffer) -> None:
        """Refuses now, and not when an op runs, what can be seen to be too large to sample."""
        if None not in self.outer_shape:
            plan = core.plan(Step() if self.steps is None else Window(self.steps or 1))
            self._plan = plan, plan.checked_size(1 if self.batch is None else self.batch, 0)

    def new_allocator(self) -> Allocate | None:
        """For a run of batches. A pool serves only one size."""
        return None if None in self.outer_shape else SlabPool()

    def sample(self, core: Buffer, allocate: Allocate | None) -> list[np.ndarray]:
        """The leaves and then the info of a resolved request, all with a batch axis."""
        if self._plan is None:
            self.prepare(core)
        assert self._plan is not None
        plan, count = self._plan
        if self.steps != 0:
            return core.sample(plan, count, allocate)
        # A window of no steps can start anywhere, even at the end of an empty stream.
        leaves = [np.zeros(shape, dtype) for shape, dtype in self.outputs((count, 0))]
        chances = np.full(count, 1 / (core.size() + core.options.num_streams), np.float32)
        return [*leaves, np.zeros(count, np.int64), chances, np.ones(count, np.float32)]

    def outputs(self, outer_shape: tuple | None = None) -> list[tuple[tuple, Any]]:
        outer = self.outer_shape if outer_shape is None else outer_shape
        return [((*outer, *spec.shape), spec.dtype) for spec in self.specs]

    def shaped(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Arrays that have a batch axis, without it if none was asked for."""
        return [array[0, ...] for array in arrays] if self.batch is None else arrays

    def unstacked(self, leaves: list) -> list[list]:
        """For each of `num_steps`, its slice of every leaf."""
        before = () if self.batch is None else (slice(None),)
        steps = tuple(leaves[0].shape)[len(before)]
        if steps is None:
            raise InvalidArgumentError("without time_stacked, num_steps must be known when traced")
        return [[leaf[(*before, time)] for leaf in leaves] for time in range(steps)]


def request_of(core: Buffer, sample_batch_size: Any, num_steps: Any) -> tuple[Request, list]:
    """The request, and those of its sizes that must be inputs of the op."""
    tensors: list = []
    batch = _size("sample_batch_size", sample_batch_size, tensors)
    return Request(core, batch, _size("num_steps", num_steps, tensors)), tensors


def static_value(value: Any) -> Any:
    """A tensor's value if that is known by now and cannot change. Anything else stays as it is."""
    known = tf.get_static_value(value) if isinstance(value, tf.Tensor) else None
    return value if known is None else known


def _size(name: str, value: Any, tensors: list) -> int | None:
    if value is None:
        return None
    if type(value) is not int and tf.is_tensor(value := static_value(value)):
        tensors.append(value)
        return _LATE
    return limits.whole_number(name, value, 0, 1 << 62)
