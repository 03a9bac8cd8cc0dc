"""A drop-in's `sample_batch_size` and `num_steps`, which may be numbers, tensors or None."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError, NotEnoughDataError
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.samples import Samples
from replay_tf.core.sampling.views.base import Output, Rules, View
from replay_tf.core.sampling.views.windows import Step, Window
from replay_tf.core.spec.layout import Layout
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.tf.datasets import Pack, callback_dataset, local_dataset
from replay_tf.tf.native.sample_op import Batches, sample_op
from replay_tf.tf.ops import call_op

_LATE = -1  # A size that is known only when the op runs.
OnEmpty = Callable[[NotEnoughDataError], Exception]


@dataclasses.dataclass(frozen=True, repr=False)
class _WithIds(View):
    """Steps or windows, and each step's position in its stream, which is TF-Agents' id for it."""

    view: View

    def __repr__(self) -> str:
        return repr(self.view)

    def rules(self) -> Rules:
        return self.view.rules()

    def outputs(self, layout: Layout) -> tuple[object, Output]:
        shape = (self.view.n,) if isinstance(self.view, Window) else ()
        return self.view.outputs(layout), Output(shape, np.int64, compute=_write_ids)


def _write_ids(samples: Samples, setting: int, out: np.ndarray) -> None:
    ids = out.view(np.int64)
    for sample, header in enumerate(samples.headers):
        _, position = stream_and_position(header.key, header.num_streams)
        for time in range(ids.shape[1]):
            ids[sample, time] = position + time


class Request:
    """Where a size is None, the result lacks its axis.

    A sample is the leaves and then, `with_info`, the ids and the probabilities. Callbacks keep a
    request for good, so it holds neither the core nor a tensor.
    """

    def __init__(
        self, core: Buffer, batch: int | None, steps: int | None, with_info: bool = False
    ) -> None:
        self.batch, self.steps, self._with_info = batch, steps, with_info
        self.outer_shape = tuple(
            None if size == _LATE else size for size in (batch, steps) if size is not None
        )
        self._planned: tuple[BatchPlan, int] | None = None
        self.nest = core.layout.nest
        self.specs = [leaf.spec for leaf in core.layout.leaves]

    def resolved(self, core: Buffer, sizes: Sequence[np.ndarray]) -> "Request":
        """With the values that the tensors from `request_of` have come to."""
        if not sizes:
            return self
        late = map(np.asarray, sizes)
        given = (next(late) if size == _LATE else size for size in (self.batch, self.steps))
        batch, steps = given
        return request_of(core, batch, steps, self._with_info)[0]

    def check_size(self, core: Buffer) -> None:
        """Refuses now, and not when an op runs, what can be seen to be too large to sample."""
        if None not in self.outer_shape:
            self._plan(core)

    def sample(
        self, core: Buffer, *sizes: np.ndarray, on_empty: OnEmpty | None = None
    ) -> list[np.ndarray]:
        """Returns a sample as NumPy arrays. `on_empty` gives the error for a lack of data."""
        request = self.resolved(core, sizes)
        plan, count = request._plan(core)
        if request.steps == 0:
            return request.shaped(request._no_steps(core, count))
        try:
            return request.shaped(request._wanted(core.sample(plan, count)))
        except NotEnoughDataError as error:
            if on_empty is None:
                raise
            raise on_empty(error) from None

    def op(self, core: Buffer, sizes: list, on_empty: OnEmpty | None = None) -> list[tf.Tensor]:
        """Returns a sample as tensors."""
        if not tf.executing_eagerly() and (batches := self._batches(core, on_empty)):
            return self._wanted(sample_op(core, batches))
        sample = functools.partial(self.sample, on_empty=on_empty)
        return call_op(core, sample, sizes, self._sample_outputs(), "sample")

    def dataset(
        self,
        core: Buffer,
        sizes: list,
        pack: Pack,
        calls: int | None,
        on_empty: OnEmpty | None = None,
    ) -> tf.data.Dataset:
        """Returns endless samples, from so many parallel `calls`."""
        if batches := self._batches(core, on_empty):
            return local_dataset(core, batches, pack, calls, self._wanted)

        def new_sampler() -> Callable[..., list[np.ndarray]]:
            return functools.partial(self.sample, on_empty=on_empty)

        return callback_dataset(core, new_sampler, self._sample_outputs(), pack, calls, sizes)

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

    def _plan(self, core: Buffer) -> tuple[BatchPlan, int]:
        """Returns the plan and the batch size of a resolved request, unless that is too large."""
        if self._planned is None:
            view = Step() if self.steps is None else Window(self.steps or 1)
            plan = core.plan(_WithIds(view) if self._with_info else view)
            self._planned = plan, plan.checked_size(1 if self.batch is None else self.batch, 0)
        return self._planned

    def _batches(self, core: Buffer, on_empty: OnEmpty | None) -> Batches | None:
        """Returns it as the sampling op takes it, unless a size is late or `steps` is 0."""
        if None in self.outer_shape:
            return None
        plan, count = self._plan(core)
        has_batch_axis = self.batch is not None
        return None if self.steps == 0 else Batches(plan, count, has_batch_axis, on_empty=on_empty)

    def _wanted(self, arrays: list) -> list:
        *items, _keys, probabilities, _weights = arrays
        return [*items, probabilities] if self._with_info else items

    def _no_steps(self, core: Buffer, count: int) -> list[np.ndarray]:
        """A window of no steps can start anywhere, even at the end of an empty stream."""
        leaves = [np.zeros(shape, dtype) for shape, dtype in self.outputs((count, 0))]
        chances = np.full(count, 1 / (core.size() + core.options.num_streams), np.float32)
        return [*leaves, np.zeros((count, 0), np.int64), chances] if self._with_info else leaves

    def _sample_outputs(self) -> list[tuple[tuple, Any]]:
        outer = self.outer_shape
        info = [(outer, tf.int64), (outer[: self.batch is not None], tf.float32)]
        return [*self.outputs(), *info * self._with_info]


def request_of(
    core: Buffer, sample_batch_size: Any, num_steps: Any, with_info: bool = False
) -> tuple[Request, list]:
    """The request, and those of its sizes that must be inputs of the op."""
    tensors: list = []
    batch = _size("sample_batch_size", sample_batch_size, tensors)
    return Request(core, batch, _size("num_steps", num_steps, tensors), with_info), tensors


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
