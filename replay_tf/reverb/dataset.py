"""A table's items as a `tf.data.Dataset`."""

import functools
import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.errors import ClosedError, InvalidArgumentError
from replay_tf.core.spec.nests import Nest
from replay_tf.core.tables.store import ItemStore
from replay_tf.reverb.addresses import service_at
from replay_tf.reverb.errors import DeadlineExceededError
from replay_tf.reverb.samples import ReplaySample, SampleInfo, checker
from replay_tf.reverb.waiting import SignalError, Wait, checked_timeout, new_lookout
from replay_tf.tf.datasets import mapped, with_our_options
from replay_tf.tf.ops import call_op, unconverted
from replay_tf.tf.shortcuts import inline_if_simple

_MOST = (1 << 63) - 1
_GOES_ON, _TIMED_OUT, _STOPPED, _INTERRUPTED = map(np.int32, range(4))


class TrajectoryDataset(tf.data.Dataset):
    """Its elements are `ReplaySample`s of one item each."""

    def __init__(
        self,
        server_address: str,
        table: str,
        dtypes: Any,
        shapes: Any,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        max_samples: int = -1,
    ) -> None:
        name, most = "max_in_flight_samples_per_worker", max_in_flight_samples_per_worker
        # A draw is half used on average, which leaves no more in flight than Reverb keeps.
        most = 2 * (limits.whole_number(name, most, 1, _MOST) + 1)
        _check_count("num_workers_per_iterator", num_workers_per_iterator)
        _check_count("max_samples_per_stream", max_samples_per_stream)
        _check_count("max_samples", max_samples)
        timeout = checked_timeout("rate_limiter_timeout_ms", rate_limiter_timeout_ms)
        self._service = service = service_at(_text(server_address))
        settings = service.store.settings(_text(table))
        if not settings.has_samples_to_spare or max_samples != -1:
            most = 1
        nest, specs = _specs(dtypes, shapes)
        draws = _Draws(settings.name, specs, most, timeout)
        outputs = [((), tf.int32), *(((None, *spec.shape), spec.dtype) for spec in draws.specs)]

        def new_token(store: ItemStore, _: Any) -> tf.Tensor:
            return call_op(store, draws.new_token, [], [((), tf.int64)], "begin")[0]

        def draw(store: ItemStore, token: tf.Tensor) -> tuple:
            status, *tensors = call_op(store, draws, [token], outputs, "sample")
            # From Python, TensorFlow would log a traceback for each reader that waits at the end.
            why = tf.gather(["", "", "the server has stopped", "a signal ended the wait"], status)
            with tf.control_dependencies(
                [tf.raw_ops.Assert(condition=status < _STOPPED, data=[why])]
            ):
                goes_on = tf.equal(status, _GOES_ON)
            return goes_on, ReplaySample(SampleInfo(*tensors[:5]), nest.pack(tensors[5:]))

        tokens = mapped(tf.data.Dataset.from_tensors(0), service.store, new_token, inline=True)
        ticks = tokens.flat_map(unconverted(lambda one: tf.data.Dataset.from_tensors(one).repeat()))
        chunks = mapped(ticks, service.store, draw, inline=True)
        chunks = chunks.take_while(unconverted(lambda goes_on, _: goes_on))
        items = chunks.map(unconverted(lambda _, chunk: chunk)).unbatch()
        self._items = with_our_options(items if max_samples == -1 else items.take(max_samples))
        super().__init__(tf.data.experimental.to_variant(self._items))

    @classmethod
    def from_table_signature(
        cls,
        server_address: str,
        table: str,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        get_signature_timeout_secs: int | None = None,
        max_samples: int = -1,
    ) -> "TrajectoryDataset":
        if (signature := service_at(server_address).table(table).info.signature) is None:
            raise InvalidArgumentError(f"the table {table!r} has no signature")
        dtypes = tf.nest.map_structure(lambda spec: spec.dtype, signature)
        shapes = tf.nest.map_structure(lambda spec: spec.shape, signature)
        workers = max_in_flight_samples_per_worker, num_workers_per_iterator, max_samples_per_stream
        return cls(
            server_address, table, dtypes, shapes, *workers, rate_limiter_timeout_ms, max_samples
        )

    @property
    def element_spec(self) -> Any:
        return self._items.element_spec

    def map(self, map_func: Any, *arguments: Any, **keywords: Any) -> tf.data.Dataset:
        """TF-Agents maps every item, which on other threads takes longer than to sample it."""
        if arguments or keywords:
            return super().map(map_func, *arguments, **keywords)
        return inline_if_simple(self._items, map_func)

    def _inputs(self) -> list:
        return [self._items]


class _Draws:
    """Gives a status and some items. With none yet, it is called again with the same token."""

    def __init__(self, table: str, specs: list, most: int, timeout: float | None) -> None:
        self._table, self._most, self._timeout = table, most, timeout
        self._check = checker(specs, f"the spec of the dataset of the table {table!r}")
        self.specs = [*map(tf.TensorSpec, SampleInfo.tf_shapes(), SampleInfo.tf_dtypes()), *specs]
        self._no_items = [
            np.zeros((0, *(size or 0 for size in spec.shape)), spec.dtype.as_numpy_dtype)
            for spec in self.specs
        ]
        self._tokens = itertools.count()
        self._waits: dict[int, Wait] = {}  # By token. Each iterator has its own.
        self._new_wait = functools.partial(Wait, f"sample from {table!r}", timeout, new_lookout())

    def new_token(self, _: ItemStore) -> list:
        return [np.int64(next(self._tokens))]

    def __call__(self, store: ItemStore, token: Any) -> list:
        wait = self._waits.pop(int(token), None) or self._new_wait()
        try:
            items = wait.once(functools.partial(store.sample, self._table, self._most, self._check))
        except ClosedError:
            return [_STOPPED, *self._no_items]
        except SignalError:
            return [_INTERRUPTED, *self._no_items]
        except DeadlineExceededError:
            if self._timeout is None:
                raise
            return [_TIMED_OUT, *self._no_items]
        if items is not None:
            return [_GOES_ON, *(items.infos[field] for field in SampleInfo._fields), *items.arrays]
        self._waits[int(token)] = wait
        return [_GOES_ON, *self._no_items]


def _check_count(name: str, value: Any) -> None:
    if value != -1:
        limits.whole_number(f"{name}, unless it is -1,", value, 1, _MOST)


def _text(value: Any) -> Any:
    return tf.compat.as_text(tf.get_static_value(value)) if tf.is_tensor(value) else value


def _specs(dtypes: Any, shapes: Any) -> tuple[Nest, list[tf.TensorSpec]]:
    leaves: list = []
    nest = Nest.of(dtypes, leaves)
    specs = [tf.TensorSpec(shape, dtype) for shape, dtype in zip(nest.flatten(shapes), leaves)]
    if any(spec.shape.rank is None for spec in specs):
        raise InvalidArgumentError(f"every shape must have a known rank; got {shapes}")
    return nest.for_datasets(), specs
