"""A table's items as a `tf.data.Dataset`.

TF-Agents reads up to 32 such datasets at once, item by item. So each callback draws a few items,
and waits in short slices on the reader's own thread, where it takes up no inter-op thread.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.errors import ClosedError, InvalidArgumentError
from replay_tf.core.spec.nests import Nest
from replay_tf.core.spec.types import NestedArray
from replay_tf.core.tables.contents import table_named
from replay_tf.core.threads.locks import new_lock
from replay_tf.reverb._checks import Demand, NestedDType, NestedShape
from replay_tf.reverb._lookup import Link, Services, services
from replay_tf.reverb._read_ahead import Reading, SharedItems
from replay_tf.reverb._remote import RemoteService
from replay_tf.reverb._service import Service
from replay_tf.reverb._waiting import SignalError, Wait, timeout_seconds, watch_signals
from replay_tf.reverb.client import Client
from replay_tf.reverb.errors import DeadlineExceededError
from replay_tf.reverb.samples import INFO_SPECS, ReplaySample, SampleInfo
from replay_tf.tf.datasets import mapped, with_our_options
from replay_tf.tf.ops import call_op, register_core, unconverted
from replay_tf.tf.shortcuts import inline_if_simple

_MAX_INT64 = (1 << 63) - 1
_NO_SERVER = -1
_lock = new_lock()
# How a call of the sampling op ended, and the error, if any, that the graph raises for each.
_GOES_ON, _TIMED_OUT, _STOPPED, _INTERRUPTED = map(np.int32, range(4))
_ERRORS = ["", "", "the server has stopped or died", "a signal ended the wait"]


class TrajectoryDataset(tf.data.Dataset):
    """A dataset that samples a table, and whose elements are `ReplaySample`s of one item each.

    Unlike Reverb's, its ops call back into Python, so it does not work in a SavedModel or the
    tf.data service, and making it waits up to a minute for the server to start. While it waits for
    the rate limiter it can be deleted or interrupted. An iterator raises if its server stops or
    dies, and a new one follows the server that takes over the port. An item that does not fit
    `dtypes` and `shapes` raises too, and is not used up.

    Args:
        server_address: `localhost:PORT`, or another address that a `Client` takes.
        table: The table's name.
        dtypes: The dtypes of an item's arrays, in the structure that `data` is to have.
        shapes: Their shapes, in that structure. Unlike in Reverb, each must have a known rank.
        max_in_flight_samples_per_worker: About how many items, n, an iterator samples ahead. With a
            random sampler, `MinSize`, no `max_times_sampled` and no `max_samples`, that is up to
            2n in the server's process, and 3n in another. Otherwise it is none, and n.
        num_workers_per_iterator: It is only checked, and must be -1 or positive.
        max_samples_per_stream: It is only checked, and must be -1 or positive.
        rate_limiter_timeout_ms: An iterator ends once it has waited so long for an item. With -1
            it warns after a minute, and unlike Reverb raises after a day.
        max_samples: An iterator ends after so many items. -1 is no limit.

    Raises:
        InvalidArgumentError: There is no such table, or an argument is out of range.
        DeadlineExceededError: The server has not started within a minute.
    """

    def __init__(
        self,
        server_address: str | tf.Tensor,
        table: str | tf.Tensor,
        dtypes: NestedDType,
        shapes: NestedShape,
        max_in_flight_samples_per_worker: int,
        num_workers_per_iterator: int = -1,
        max_samples_per_stream: int = -1,
        rate_limiter_timeout_ms: int = -1,
        max_samples: int = -1,
    ) -> None:
        in_flight = limits.whole_number(
            "max_in_flight_samples_per_worker", max_in_flight_samples_per_worker, 1, _MAX_INT64
        )
        _check_count("num_workers_per_iterator", num_workers_per_iterator)
        _check_count("max_samples_per_stream", max_samples_per_stream)
        _check_count("max_samples", max_samples)
        timeout = timeout_seconds("rate_limiter_timeout_ms", rate_limiter_timeout_ms)
        link = Link(_as_text(server_address))
        service = link.service()
        name = service.settings(_as_text(table)).name
        most = math.inf if max_samples == -1 else int(max_samples)
        sampler = _ChunkSampler(link.port, Reading(name, in_flight, most), dtypes, shapes, timeout)
        items = sampler.chunks(service).unbatch()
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
        get_signature_timeout_secs: float | None = None,
        max_samples: int = -1,
    ) -> TrajectoryDataset:
        """Makes a dataset with the dtypes and shapes of the table's signature.

        Args:
            server_address: The server's address.
            table: The table's name.
            max_in_flight_samples_per_worker: About how many items to sample ahead, where it may.
            num_workers_per_iterator: It is only checked.
            max_samples_per_stream: It is only checked.
            rate_limiter_timeout_ms: An iterator ends once it has waited so long. -1 is no timeout.
            get_signature_timeout_secs: How long to wait for the server, as in `server_info`.
            max_samples: An iterator ends after so many items. -1 is no limit.

        Returns:
            The dataset. The signature's lists are tuples in its elements.

        Raises:
            InvalidArgumentError: The table has no signature, or the constructor refuses.
            DeadlineExceededError: The server has not started or answered in time.
        """
        infos = Client(server_address).server_info(get_signature_timeout_secs)
        signature = table_named(table, infos).signature
        if signature is None:
            raise InvalidArgumentError(f"the table {table!r} has no signature")
        return cls(
            server_address,
            table,
            tf.nest.map_structure(lambda spec: spec.dtype, signature),
            tf.nest.map_structure(lambda spec: spec.shape, signature),
            max_in_flight_samples_per_worker,
            num_workers_per_iterator,
            max_samples_per_stream,
            rate_limiter_timeout_ms,
            max_samples,
        )

    @property
    def element_spec(self) -> ReplaySample:
        """Returns the `tf.TensorSpec`s of an element."""
        return self._items.element_spec

    def map(
        self, map_func: Callable[..., NestedArray], *args: object, **kwargs: object
    ) -> tf.data.Dataset:
        """Maps each element as any dataset does, but runs a simple function on the reader's thread.

        TF-Agents maps every item, which on another thread takes longer than sampling it.

        Args:
            map_func: The function of a `ReplaySample`.
            *args: Further arguments of `tf.data.Dataset.map`. With any, that method is used as is.
            **kwargs: The same, by name.

        Returns:
            The dataset of the function's results.
        """
        if args or kwargs:
            return super().map(map_func, *args, **kwargs)
        return inline_if_simple(self._items, map_func)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._items]


class _Current(NamedTuple):
    """How a dataset reads from its latest server. It must not hold one of this process."""

    service_id: int
    chunk_size: int
    shared: SharedItems | None  # It is None for a server in this process.


class _ChunkSampler:
    """Samples items for a dataset's iterators, a chunk of several in each callback.

    A callback waits for one short slice at most, and then gives an empty chunk, so that its
    iterator can be deleted. Each iterator has an id, under which its wait goes on in the next call.
    It also has its server's id, so that it does not pass from a dead server to the next unnoticed.
    """

    def __init__(
        self,
        port: int,
        reading: Reading,
        dtypes: NestedDType,
        shapes: NestedShape,
        timeout: float | None,
    ) -> None:
        flat_dtypes: list = []
        nest = Nest.of(dtypes, flat_dtypes)
        specs = [*map(tf.TensorSpec, nest.flatten(shapes), flat_dtypes)]
        if any(spec.shape.rank is None for spec in specs):
            raise InvalidArgumentError(f"every shape must have a known rank; got {shapes}")
        self._nest = nest.for_datasets()
        self._demand = Demand(specs, f"the spec of the dataset of the table {reading.table!r}")
        self._specs = INFO_SPECS + specs
        self._empty_chunk = [
            np.zeros((0, *(size or 0 for size in spec.shape)), spec.dtype.as_numpy_dtype)
            for spec in self._specs
        ]
        self._port = port
        self._reading = reading
        self._timeout = timeout
        self._signals = watch_signals()
        self._waits: dict[int, Wait] = {}  # By the iterator's id.
        self._ids = itertools.count()
        self._current = _Current(_NO_SERVER, 1, None)

    def chunks(self, service: Service) -> tf.data.Dataset:
        """Returns a dataset of chunks, which ends when a wait times out. It holds the service."""
        register_core(service)

        def begin_op(*_: object) -> tf.Tensor:
            return call_op(services, self._begin, [], [((2,), tf.int64)], "begin")[0]

        ids = mapped(tf.data.Dataset.from_tensors(0), service, begin_op, inline=True)
        calls = ids.flat_map(unconverted(lambda one: tf.data.Dataset.from_tensors(one).repeat()))
        results = mapped(calls, service, self._sample_op, inline=True)
        results = results.take_while(unconverted(lambda goes_on, _: goes_on))
        return results.map(unconverted(lambda _, chunk: chunk))

    def _sample_op(self, _: Service, ids: tf.Tensor) -> tuple[tf.Tensor, ReplaySample]:
        """Returns whether the iterator goes on, and a chunk."""
        outputs = [((), tf.int32), *(((None, *spec.shape), spec.dtype) for spec in self._specs)]
        status, *tensors = call_op(services, self._sample, [ids], outputs, "sample")
        # The graph raises, since from Python TensorFlow would log a traceback for every reader.
        raises = tf.raw_ops.Assert(condition=status < _STOPPED, data=[tf.gather(_ERRORS, status)])
        with tf.control_dependencies([raises]):
            goes_on = tf.equal(status, _GOES_ON)
        split = len(INFO_SPECS)
        return goes_on, ReplaySample(SampleInfo(*tensors[:split]), self._nest.pack(tensors[split:]))

    def _begin(self, services: Services) -> list[np.ndarray]:
        """Returns a new iterator's id and its server's. If there is none, its first call raises."""
        service_id = _NO_SERVER
        with contextlib.suppress(ClosedError):
            service = services.running(self._port)
            service.catch_up()
            if shared := self._follow(service).shared:
                shared.begin_iterator()
            service_id = service.id
        return [np.array([next(self._ids), service_id], np.int64)]

    def _follow(self, service: Service) -> _Current:
        """Has all iterators from now on read from this server."""
        with _lock:
            if self._current.service_id != service.id:
                chunk_size = self._reading.chunk_size(service.settings(self._reading.table))
                shared = None
                if isinstance(service, RemoteService):
                    shared = SharedItems(service, self._reading)
                self._current = _Current(service.id, chunk_size, shared)
            return self._current

    def _sample(self, services: Services, ids: np.ndarray) -> list:
        """Returns a status, and then the arrays of a chunk."""
        iterator_id, service_id = ids.tolist()
        current_id, chunk_size, shared = self._current
        if service_id != current_id:
            return [_STOPPED, *self._empty_chunk]
        table = self._reading.table
        wait = self._waits.pop(iterator_id, None)
        wait = wait or Wait(f"sample from {table!r}", self._timeout, self._signals)
        if shared:
            shared.readers.add(iterator_id)
        try:
            source = shared or services.same(self._port, service_id)
            items = wait.try_to_sample(source, table, chunk_size, self._demand)
        except ClosedError:
            return [_STOPPED, *self._empty_chunk]
        except SignalError:
            return [_INTERRUPTED, *self._empty_chunk]
        except DeadlineExceededError:
            if self._timeout is None:
                raise
            return [_TIMED_OUT, *self._empty_chunk]
        if items is None:
            self._waits[iterator_id] = wait
            return [_GOES_ON, *self._empty_chunk]
        return [_GOES_ON, *(items.infos[field] for field in SampleInfo._fields), *items.arrays]


def _check_count(name: str, value: int) -> None:
    if value != -1:
        limits.whole_number(f"{name}, unless it is -1,", value, 1, _MAX_INT64)


def _as_text(value: str | tf.Tensor) -> str:
    return tf.compat.as_text(tf.get_static_value(value)) if tf.is_tensor(value) else value
