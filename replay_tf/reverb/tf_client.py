"""How a TensorFlow graph reaches a server's tables."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.sampling.samplers import flat_priorities
from replay_tf.core.spec.types import NestedArray
from replay_tf.reverb._checks import Demand, NestedDType
from replay_tf.reverb._lookup import Link, Services, services
from replay_tf.reverb._service import Service
from replay_tf.reverb._waiting import sample_one, watch_signals
from replay_tf.reverb.samples import INFO_SPECS, ReplaySample, SampleInfo
from replay_tf.reverb.writer import insert_step
from replay_tf.tf.ops import call_op, effect_op, register_core, unconverted


class TFClient:
    """Makes ops that use the tables of a server on this machine, eagerly or in a graph.

    Unlike Reverb's, the ops call back into Python, so they do not work under XLA, in a SavedModel
    or in the tf.data service. Making the first op waits up to a minute for the server to start.
    An op fails while the server is gone, and then follows a new one that takes over the port.

    Args:
        server_address: `localhost:PORT`, or another address that a `Client` takes.
        shared_name: It is ignored.
        name: It is ignored.

    Raises:
        InvalidArgumentError: The address is of another host.
    """

    def __init__(
        self, server_address: str, shared_name: str | None = None, name: str = "reverb"
    ) -> None:
        self.server_address = server_address
        self._link = Link(server_address)

    @unconverted
    def update_priorities(
        self,
        table: str,
        keys: tf.Tensor | ArrayLike,
        priorities: tf.Tensor | ArrayLike,
        name: str | None = None,
    ) -> tf.Tensor:
        """Sets the priorities of some items. Keys that are not in the table are skipped.

        The op fails with TensorFlow's `InvalidArgumentError` if the keys or priorities are refused.

        Args:
            table: The table's name.
            keys: Integers in any shape, such as a batch's `info.key`.
            priorities: One number for each key.
            name: The op's name.

        Returns:
            A scalar tensor, to run or to depend on.

        Raises:
            InvalidArgumentError: There is no such table.
            DeadlineExceededError: The server has not started within a minute.
        """
        self._service().settings(table)  # This refuses an unknown table before the op runs.
        port = self._link.port  # TensorFlow keeps the callback, so it must not hold `self`.

        def update(services: Services, keys: np.ndarray, priorities: np.ndarray) -> None:
            if keys.dtype.kind not in "iu":
                raise InvalidArgumentError(f"keys must be integers; got {keys.dtype}")
            values = flat_priorities(priorities, keys.size, one_for_all=False)
            flat_keys = np.ravel(keys).astype(np.int64)
            services.running(port).mutate(table, flat_keys, values, np.zeros(0, np.int64))

        inputs = [_as_tensor(keys, tf.uint64), _as_tensor(priorities, tf.float64)]
        return _effect_op(update, inputs, name or "update_priorities")

    @unconverted
    def insert(
        self,
        data: NestedArray,
        tables: tf.Tensor | ArrayLike,
        priorities: tf.Tensor | ArrayLike,
        name: str | None = None,
    ) -> tf.Tensor:
        """Stores one step as an item of some tables, and waits until their rate limiters let it in.

        If one table refuses the item, none gets it, and the op fails with TensorFlow's
        `InvalidArgumentError`.

        Args:
            data: The step, as a nest of tensors.
            tables: The tables' names, as a vector.
            priorities: The item's priority in each of those tables.
            name: The op's name.

        Returns:
            A scalar tensor, to run or to depend on.

        Raises:
            DeadlineExceededError: The server has not started within a minute.
        """
        self._service()
        port = self._link.port
        signals = None if tf.executing_eagerly() else watch_signals()

        def insert(
            services: Services, names: np.ndarray, values: np.ndarray, *step: np.ndarray
        ) -> None:
            if np.ndim(names) != 1 or np.shape(names) != np.shape(values):
                raise InvalidArgumentError("tables and priorities must be lists of one length")
            by_table = dict(zip(map(tf.compat.as_text, names), values))
            insert_step(services.running(port), step, by_table, signals)

        inputs = [_as_tensor(tables, tf.string), _as_tensor(priorities, tf.float64)]
        inputs += map(tf.convert_to_tensor, tf.nest.flatten(data))
        return _effect_op(insert, inputs, name or "insert")

    @unconverted
    def sample(self, table: str, data_dtypes: NestedDType, name: str | None = None) -> ReplaySample:
        """Samples one item, once the rate limiter allows it, and gives the item's first step.

        Args:
            table: The table's name.
            data_dtypes: The dtypes of the item's arrays. An item of other dtypes fails the op.
            name: The op's name.

        Returns:
            Tensors, with `data` in the structure of `data_dtypes`. In a graph, the shapes of `data`
            are unknown.

        Raises:
            InvalidArgumentError: There is no such table.
            DeadlineExceededError: The server has not started within a minute.
        """
        self._service().settings(table)  # This refuses an unknown table before the op runs.
        port = self._link.port
        specs = [tf.TensorSpec(None, dtype) for dtype in tf.nest.flatten(data_dtypes)]
        demand = Demand(specs, "data_dtypes")
        signals = None if tf.executing_eagerly() else watch_signals()

        def sample(services: Services) -> list:
            service = services.running(port)
            service.catch_up()
            item = sample_one(service, table, demand, signals)
            first_step = [
                array[0] if isinstance(column.picks, int) else array[0, 0]
                for array, column in zip(item.arrays, item.columns)
            ]
            return [*item.infos[0], *first_step]

        outputs = [(spec.shape, spec.dtype) for spec in INFO_SPECS + specs]
        tensors = call_op(services, sample, [], outputs, name or "sample")
        return tf.nest.pack_sequence_as(ReplaySample(SampleInfo.zeros(), data_dtypes), tensors)

    def _service(self) -> Service:
        """Returns the running server, which a v1 graph keeps alive from now on."""
        service = self._link.service()
        register_core(service)
        return service


def _as_tensor(value: tf.Tensor | ArrayLike, dtype: tf.DType) -> tf.Tensor:
    """Gives Python's numbers the dtype. Arrays keep theirs, to be checked when they are used."""
    return tf.convert_to_tensor(value, None if hasattr(value, "dtype") else dtype)


def _effect_op(function: Callable[..., None], inputs: list, name: str) -> tf.Tensor:
    """Makes an op whose refusals are of the same type in an eager call as in a traced one."""
    try:
        return effect_op(services, function, inputs, name)
    except InvalidArgumentError as error:
        raise tf.errors.InvalidArgumentError(None, None, str(error)) from None
