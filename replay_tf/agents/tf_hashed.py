"""The drop-in for TF-Agents' `TFUniformReplayBuffer`."""

import functools
from collections.abc import Callable
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import table
from tf_agents.replay_buffers.tf_uniform_replay_buffer import BufferInfo

from replay_tf.agents.drop_in import DropIn, Request, preprocessed
from replay_tf.agents.single_pass import SinglePass
from replay_tf.core import limits
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError, NotEnoughDataError
from replay_tf.core.slabs import SlabPool, fresh_slab
from replay_tf.tf.datasets import endless
from replay_tf.tf.ops import add_op, call_op, effect_op, unconverted

# Programs match on the original's words. In an op, a ValueError becomes its InvalidArgumentError.
_EMPTY = "TFUniformReplayBuffer is empty. Make sure to add items before {}."


@gin.configurable(module="replay_tf")
class TFHashedReplayBuffer(DropIn):
    """`batch_size` streams of `max_length` steps, with tensors in and out.

    Samples are `(items, BufferInfo(ids, probabilities))`. Steps are kept in host memory, whatever
    `device` and `table_fn` say. The keyword arguments are those of `ReplayBuffer`.
    """

    def __init__(
        self,
        data_spec: Any,
        batch_size: int,
        max_length: int = 1000,
        scope: str = "TFUniformReplayBuffer",
        device: str = "cpu:*",
        table_fn: Any = table.Table,
        dataset_drop_remainder: bool = False,
        dataset_window_shift: int | None = None,
        stateful_dataset: bool = False,
        *,
        codec: Any = "auto",
        frames: Any = None,
        max_bytes: int | None = None,
        seed: int | None = None,
    ) -> None:
        streams = limits.whole_number("batch_size", batch_size, 1, limits.MAX_STREAMS)
        length = limits.whole_number("max_length", max_length, 1, limits.MAX_CAPACITY)
        core = Buffer(
            data_spec,
            streams * length,
            num_streams=streams,
            codec=codec,
            frames=frames,
            max_bytes=max_bytes,
            seed=seed,
        )
        super().__init__(core, stateful_dataset)
        self._capacity = tf.constant(streams * length, tf.int64)
        self._scope, self._device, self._table_fn = scope, device, table_fn
        self._drop_remainder, self._window_shift = dataset_drop_remainder, dataset_window_shift

    @property
    def scope(self) -> str:
        return self._scope

    @property
    def device(self) -> str:
        return self._device

    @property
    def table_fn(self) -> Any:
        return self._table_fn

    def variables(self) -> list:
        """There are none: nothing needs initialising."""
        return []

    @unconverted
    @gin.configurable("replay_tf.TFHashedReplayBuffer.as_dataset")
    def as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        single_deterministic_pass: bool = False,
        sequence_preprocess_fn: Callable[[Any], Any] | None = None,
    ) -> tf.data.Dataset:
        """Pairs of `[sample_batch_size, num_steps, ...]` items and their `BufferInfo`."""
        request = Request(self._core, sample_batch_size, num_steps)
        if single_deterministic_pass:
            options = (self._drop_remainder, self._window_shift, _refuse_empty_pass)
            parts = SinglePass(self._core, request, *options).dataset(
                self._core, num_parallel_calls
            )
            dataset = parts.map(unconverted(lambda items, ids: (items, BufferInfo(ids, ()))))
        else:
            form = _Sampler(request, fresh_slab)
            new_sampler = lambda: _Sampler(request, SlabPool())  # noqa: E731
            dataset = endless(self._core, new_sampler, form.outputs, form.pack, num_parallel_calls)
        if sequence_preprocess_fn is None:
            return dataset
        return preprocessed(
            dataset, request, lambda item, info: (sequence_preprocess_fn(item), info)
        )

    @unconverted
    def _add_batch(self, items: Any) -> Any:
        leaves = self._core.layout.nest.flatten(items)
        if not tf.executing_eagerly():
            return _as_op(add_op(self._core, leaves))
        self._core.add(leaves)
        return None

    @unconverted
    def _get_next(
        self, sample_batch_size: Any = None, num_steps: Any = None, time_stacked: bool = True
    ) -> tuple[Any, BufferInfo]:
        request = Request(self._core, sample_batch_size, num_steps)
        sample = _Sampler(request, fresh_slab)
        try:
            items, info = sample.pack(call_op(self._core, sample, [], sample.outputs, "sample"))
        except InvalidArgumentError as error:  # Eagerly, an op's exception comes as it is.
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from None
        if time_stacked or num_steps is None:
            return items, info
        steps = request.unstacked([*request.nest.flatten(items), info.ids])
        items = tuple(request.nest.pack(step[:-1]) for step in steps)
        return items, info._replace(ids=tuple(step[-1] for step in steps))

    @unconverted
    def _gather_all(self) -> Any:
        return self._gather_all_op()

    @unconverted
    def _num_frames(self) -> tf.Tensor:
        return self._num_frames_op()

    @unconverted
    def _clear(self, clear_all_variables: bool = False) -> Any:
        # The original's ids start again from 0.
        clear = functools.partial(Buffer.clear, reuse_keys=True)
        return _as_op(effect_op(self._core, clear, [], "clear"))


class _Sampler:
    """The callback of a sampling op, and the structure of its outputs."""

    def __init__(self, request: Request, allocate: Callable[[int], np.ndarray]) -> None:
        self._request, self._allocate = request, allocate
        ids = (request.outer_shape, tf.int64)
        probabilities = (() if request.batch is None else (request.batch,), tf.float32)
        self.outputs = [*request.outputs(), ids, probabilities]

    def __call__(self, core: Buffer) -> list[np.ndarray]:
        request = self._request
        try:
            *leaves, keys, chances, _ = core.sample(request.recipe, request.count, self._allocate)
        except NotEnoughDataError as error:
            message = _EMPTY.format("sampling the buffer")
            raise InvalidArgumentError(f"{message} ({error})") from None
        ids = keys // core.shape.streams
        ids = ids if request.steps is None else ids[:, None] + np.arange(request.steps)
        return request.shaped([*leaves, ids, chances])

    def pack(self, tensors: list) -> tuple[Any, BufferInfo]:
        return self._request.nest.pack(tensors[:-2]), BufferInfo(*tensors[-2:])


def _as_op(tensor: tf.Tensor) -> Any:
    """An operation, as the original gives, except where a `tf.function` could not return one."""
    return tensor if tf.inside_function() else tf.group(tensor)


def _refuse_empty_pass() -> None:
    raise InvalidArgumentError(_EMPTY.format("asking the buffer for data"))
