"""The drop-in for TF-Agents' `TFUniformReplayBuffer`."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tf_agents.replay_buffers import table
from tf_agents.replay_buffers.tf_uniform_replay_buffer import BufferInfo, TFUniformReplayBuffer

from replay_tf.agents.bindings import configurable_like
from replay_tf.agents.drop_in import DropIn, LenientAdds, preprocessed
from replay_tf.agents.requests import static_value
from replay_tf.agents.single_pass import SinglePass
from replay_tf.core import limits
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError, NotEnoughDataError
from replay_tf.core.options import KEEP_SAVES, Options
from replay_tf.core.paths import PathLike
from replay_tf.core.spec.nests import Nest
from replay_tf.tf.ops import effect_op, unconverted
from replay_tf.tf.seeds import global_seed

# Programs match on the original's words. In an op, a ValueError becomes its InvalidArgumentError.
_EMPTY = "TFUniformReplayBuffer is empty. Make sure to add items before {}."
_adds = LenientAdds(broadcasts=False)


@configurable_like(TFUniformReplayBuffer)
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
        directory: PathLike | None = None,
        keep_saves: int | None = KEEP_SAVES,
    ) -> None:
        streams = limits.whole_number("batch_size", static_value(batch_size), 1, limits.MAX_STREAMS)
        length = limits.whole_number("max_length", static_value(max_length), 1, limits.MAX_CAPACITY)
        given = {"codec": codec, "frames": frames, "max_bytes": max_bytes, "seed": seed}
        given |= {"directory": directory, "keep_saves": keep_saves}
        super().__init__(Options(data_spec, streams * length, streams, **given), stateful_dataset)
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
    @configurable_like(TFUniformReplayBuffer.as_dataset)
    def as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        single_deterministic_pass: bool = False,
        sequence_preprocess_fn: Callable[[Any], Any] | None = None,
    ) -> tf.data.Dataset:
        """Pairs of `[sample_batch_size, num_steps, ...]` items and their `BufferInfo`."""
        core = self._core
        request, sizes = self._request(sample_batch_size, num_steps, with_info=True)
        if single_deterministic_pass:
            options = (self._drop_remainder, self._window_shift, _refuse_empty_pass)
            parts = SinglePass(core, request, *options).dataset(core, sizes, num_parallel_calls)
            dataset = parts.map(unconverted(lambda items, ids: (items, BufferInfo(ids, ()))))
        else:
            pack = functools.partial(_pack, request.nest.for_datasets())
            dataset = request.dataset(core, sizes, pack, num_parallel_calls, _as_the_original_says)
        if sequence_preprocess_fn is None:
            return dataset
        return preprocessed(
            dataset, request, lambda item, info: (sequence_preprocess_fn(item), info)
        )

    def _global_seed(self) -> int | None:
        return global_seed()

    @unconverted
    def _add_batch(self, items: Any) -> Any:
        leaves = self._core.layout.nest.flatten(items)
        if not tf.executing_eagerly():
            return _as_op(_adds.op(self._core, leaves))
        _adds.add(self._core, leaves)
        return None

    @unconverted
    def _get_next(
        self, sample_batch_size: Any = None, num_steps: Any = None, time_stacked: bool = True
    ) -> tuple[Any, BufferInfo]:
        request, sizes = self._request(sample_batch_size, num_steps, with_info=True)
        request.check_size(self._core)
        try:
            tensors = request.op(self._core, sizes, _as_the_original_says)
        except InvalidArgumentError as error:  # Eagerly, an op's exception comes as it is.
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from None
        items, info = _pack(request.nest, tensors)
        if time_stacked or num_steps is None:
            return items, info
        steps = request.unstacked(tensors[:-1])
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


def _as_the_original_says(error: NotEnoughDataError) -> InvalidArgumentError:
    return InvalidArgumentError(f"{_EMPTY.format('sampling the buffer')} ({error})")


def _pack(nest: Nest, tensors: list) -> tuple[Any, BufferInfo]:
    return nest.pack(tensors[:-2]), BufferInfo(*tensors[-2:])


def _as_op(tensor: tf.Tensor) -> Any:
    """An operation, as the original gives, except where a `tf.function` could not return one."""
    return tensor if tf.inside_function() else tf.group(tensor)


def _refuse_empty_pass() -> None:
    raise InvalidArgumentError(_EMPTY.format("asking the buffer for data"))
