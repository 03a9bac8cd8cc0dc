"""A graph's way to a server's tables."""

from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.tables.store import ItemStore
from replay_tf.reverb.addresses import find_service, service_at
from replay_tf.reverb.client import insert_step, mutate, one_item
from replay_tf.reverb.samples import ReplaySample, SampleInfo, checker
from replay_tf.reverb.waiting import new_lookout
from replay_tf.tf.interrupts import Lookout
from replay_tf.tf.ops import call_op, effect_op, unconverted


class TFClient:
    def __init__(
        self, server_address: str, shared_name: str | None = None, name: str = "reverb"
    ) -> None:
        self.server_address = server_address
        self._kept_running = find_service(server_address)

    @unconverted
    def update_priorities(
        self, table: str, keys: Any, priorities: Any, name: str | None = None
    ) -> Any:
        store = service_at(self.server_address).store
        store.settings(table)

        def update(own: ItemStore, keys: np.ndarray, priorities: np.ndarray) -> None:
            mutate(own, table, keys, priorities)

        inputs = [_tensor(keys, tf.uint64), _tensor(priorities, tf.float64)]
        return _effect(store, update, inputs, name or "update_priorities")

    @unconverted
    def insert(self, data: Any, tables: Any, priorities: Any, name: str | None = None) -> Any:
        """Stores the tensors in `data` as an item of one step in each of the tables."""
        service = service_at(self.server_address)
        address, lookout = self.server_address, _lookout()

        def insert(_: ItemStore, names: np.ndarray, values: np.ndarray, *leaves: Any) -> None:
            if np.ndim(names) != 1 or np.shape(names) != np.shape(values):
                raise InvalidArgumentError("tables and priorities must be lists of one length")
            by_table = dict(zip(map(tf.compat.as_text, names), values))
            insert_step(service_at(address), leaves, by_table, lookout)

        inputs = [_tensor(tables, tf.string), _tensor(priorities, tf.float64)]
        inputs += map(tf.convert_to_tensor, tf.nest.flatten(data))
        return _effect(service.store, insert, inputs, name or "insert")

    @unconverted
    def sample(self, table: str, data_dtypes: Any, name: str | None = None) -> ReplaySample:
        """The first step of one item."""
        store = service_at(self.server_address).store
        store.settings(table)
        specs = [tf.TensorSpec(None, dtype) for dtype in tf.nest.flatten(data_dtypes)]
        check, lookout = checker(specs, "data_dtypes"), _lookout()

        def sample(own: ItemStore) -> list:
            infos, arrays, columns = one_item(own, table, check, lookout)
            firsts = [one[0] if of.is_squeezed else one[0, 0] for one, of in zip(arrays, columns)]
            return [*infos[0], *firsts]

        outputs = [*zip(SampleInfo.tf_shapes(), SampleInfo.tf_dtypes())]
        outputs += [(spec.shape, spec.dtype) for spec in specs]
        tensors = call_op(store, sample, [], outputs, name or "sample")
        info, data = tensors[: -len(specs)], tensors[-len(specs) :]
        return ReplaySample(SampleInfo(*info), tf.nest.pack_sequence_as(data_dtypes, data))


def _lookout() -> Lookout | None:
    return None if tf.executing_eagerly() else new_lookout()


def _tensor(value: Any, dtype: Any) -> tf.Tensor:
    """Python's numbers get the dtype. Arrays keep theirs, to be judged where they are used."""
    return tf.convert_to_tensor(value, None if hasattr(value, "dtype") else dtype)


def _effect(store: ItemStore, function: Any, inputs: list, name: str) -> Any:
    try:
        return effect_op(store, function, inputs, name)
    except InvalidArgumentError as error:  # From an eager call. A traced one raises the same.
        raise tf.errors.InvalidArgumentError(None, None, str(error)) from None
