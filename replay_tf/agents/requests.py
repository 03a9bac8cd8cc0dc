"""Samples for a drop-in, whose `sample_batch_size` and `num_steps` are numbers, tensors or None."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError, NotEnoughDataError
from replay_tf.core.sampling.samples import Samples
from replay_tf.core.sampling.views.base import Output, Rules, View
from replay_tf.core.sampling.views.windows import Step, Window
from replay_tf.core.spec.layout import Layout
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.tf.datasets import Pack, callback_dataset, local_dataset
from replay_tf.tf.native.sample_op import BatchSpec, sample_op
from replay_tf.tf.ops import Outputs, call_op, outputs_for

Size: TypeAlias = int | np.ndarray | tf.Tensor | None
_DYNAMIC = -1  # It stands for a size that is known only when the op runs.
# Programs match on the original's words. In an op, a ValueError becomes its InvalidArgumentError.
EMPTY_MESSAGE = "TFUniformReplayBuffer is empty. Make sure to add items before {}."


@dataclasses.dataclass(frozen=True, repr=False)
class _WithIds(View):
    """A view of steps or windows that adds TF-Agents' id of each step, which is its position."""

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
    """A request for samples of shape `[batch, steps, ...]`, less the axes whose size is None.

    A sample is a flat list of the leaves. If it `is_tf_uniform`, the request is answered as
    `TFUniformReplayBuffer` would: the ids and the probabilities follow the leaves, and an empty
    buffer raises that class's message.

    Callbacks keep a request for good, so it holds neither the core nor a tensor. Its methods take
    the core, and the `sizes` that `request_of` found to be tensors.
    """

    def __init__(
        self, core: Buffer, batch: int | None, steps: int | None, is_tf_uniform: bool
    ) -> None:
        self.batch = batch
        self.steps = steps
        self.is_tf_uniform = is_tf_uniform
        self.outer_shape = tuple(
            None if size == _DYNAMIC else size for size in (batch, steps) if size is not None
        )
        self.nest = core.layout.nest
        self.specs = [leaf.spec for leaf in core.layout.leaves]
        self._batch_spec: BatchSpec | None = None

    def resolved(self, core: Buffer, sizes: Sequence[Size]) -> "Request":
        """Returns the request with the present values of its dynamic sizes."""
        values = map(np.asarray, sizes)
        batch = next(values) if self.batch == _DYNAMIC else self.batch
        steps = next(values) if self.steps == _DYNAMIC else self.steps
        return request_of(core, batch, steps, self.is_tf_uniform)[0]

    def batch_spec(self, core: Buffer) -> BatchSpec | None:
        """Returns what to draw, or None if a size is dynamic. It raises if that is too large."""
        if self._batch_spec is None and None not in self.outer_shape:
            view = Step() if self.steps is None else Window(self.steps or 1)
            plan = core.plan(_WithIds(view) if self.is_tf_uniform else view)
            size = plan.checked_size(1 if self.batch is None else self.batch, 0)
            on_empty = _in_tf_agents_words if self.is_tf_uniform else None
            self._batch_spec = BatchSpec(plan, size, self.batch is not None, on_empty=on_empty)
        return self._batch_spec

    def sample(self, core: Buffer, *sizes: Size) -> list[np.ndarray]:
        """Returns a sample as NumPy arrays."""
        spec = self.batch_spec(core)
        if spec is None:
            return self.resolved(core, sizes).sample(core)
        if self.steps != 0:
            return self._choose_outputs(spec.build(core, spec.draw(core)))
        arrays = [np.zeros(shape, dtype) for shape, dtype in self._outputs()]  # type: ignore[arg-type]
        if self.is_tf_uniform:  # A window of no steps can start anywhere, even at a stream's end.
            arrays[-1].fill(1 / (core.size() + core.options.num_streams))
        return arrays

    def op(self, core: Buffer, sizes: list[tf.Tensor]) -> list[tf.Tensor]:
        """Returns a sample as tensors."""
        spec = self.batch_spec(core)
        if spec and self.steps != 0 and not tf.executing_eagerly():
            return self._choose_outputs(sample_op(core, spec))
        return call_op(core, self.sample, sizes, self._outputs(), "sample")

    def dataset(
        self, core: Buffer, sizes: list[tf.Tensor], pack: Pack, num_parallel_calls: int | None
    ) -> tf.data.Dataset:
        """Returns an endless dataset of samples."""
        spec = self.batch_spec(core)
        if spec and self.steps != 0:
            return local_dataset(core, spec, pack, num_parallel_calls, self._choose_outputs)
        outputs = self._outputs()
        return callback_dataset(core, lambda: self.sample, outputs, pack, num_parallel_calls, sizes)

    def unstacked(self, leaves: list) -> list[list]:
        """Splits leaves along their time axis, and returns the list of leaves for each time."""
        batch_index = () if self.batch is None else (slice(None),)
        steps = tuple(leaves[0].shape)[len(batch_index)]
        if steps is None:
            raise InvalidArgumentError("without time_stacked, num_steps must be known when traced")
        return [[leaf[(*batch_index, time)] for leaf in leaves] for time in range(steps)]

    def _choose_outputs(self, batch: list) -> list:
        """Returns the arrays of a sample, given those of the core's batch."""
        *items, _keys, probabilities, _weights = batch
        return [*items, probabilities] if self.is_tf_uniform else items

    def _outputs(self) -> Outputs:
        """Returns the shape and dtype of each array of a sample."""
        leaves = outputs_for(self.specs, *self.outer_shape)
        if not self.is_tf_uniform:
            return leaves
        batch_shape = () if self.batch is None else self.outer_shape[:1]
        return [*leaves, (self.outer_shape, np.int64), (batch_shape, np.float32)]


def request_of(
    core: Buffer, sample_batch_size: Size, num_steps: Size, is_tf_uniform: bool = False
) -> tuple[Request, list[tf.Tensor]]:
    """Checks the sizes, and returns the request and those of them that must be an op's inputs."""
    tensors: list[tf.Tensor] = []
    batch = _checked_size("sample_batch_size", sample_batch_size, tensors)
    steps = _checked_size("num_steps", num_steps, tensors)
    return Request(core, batch, steps, is_tf_uniform), tensors


def static_value(value: Size) -> Any:
    """Returns a tensor's value if that is known and cannot change, and anything else as it is."""
    known = tf.get_static_value(value) if isinstance(value, tf.Tensor) else None
    return value if known is None else known


def _checked_size(name: str, size: Size, tensors: list[tf.Tensor]) -> int | None:
    """Returns a size as `Request` takes it. A dynamic one is appended to `tensors`."""
    if size is None:
        return None
    if type(size) is not int:  # The common case is spared TensorFlow's slow checks.
        size = static_value(size)
        if tf.is_tensor(size):
            tensors.append(size)
            return _DYNAMIC
    return limits.whole_number(name, size, 0, 1 << 62)


def _in_tf_agents_words(error: NotEnoughDataError) -> InvalidArgumentError:
    return InvalidArgumentError(f"{EMPTY_MESSAGE.format('sampling the buffer')} ({error})")
