"""Python's way to a server's tables."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.errors import ClosedError, InvalidArgumentError
from replay_tf.core.sampling.samplers import flat_priorities
from replay_tf.core.tables.item_layouts import Check, accept
from replay_tf.core.tables.store import Items, ItemStore
from replay_tf.reverb.addresses import Service, find_service, service_at
from replay_tf.reverb.errors import unsupported
from replay_tf.reverb.samples import ReplaySample, SampleInfo
from replay_tf.reverb.table import TableInfo
from replay_tf.reverb.waiting import Wait
from replay_tf.reverb.writer import TrajectoryWriter
from replay_tf.tf.interrupts import Lookout


class Client:
    """It may be made before its server, and follows a new one that takes over the port."""

    def __init__(self, server_address: str) -> None:
        self.server_address, self._service = server_address, find_service(server_address)

    def __reduce__(self) -> tuple:
        return Client, (self.server_address,)

    def __repr__(self) -> str:
        return f"Client({self.server_address!r})"

    def trajectory_writer(
        self, num_keep_alive_refs: int, *, validate_items: bool = True
    ) -> TrajectoryWriter:
        return TrajectoryWriter(self._running(), num_keep_alive_refs, validate_items)

    def insert(self, data: Any, priorities: Mapping[str, float]) -> None:
        """Stores `data` as an item of one step in each of these tables."""
        insert_step(self._running(), data, priorities)

    def sample(
        self,
        table: str,
        num_samples: int = 1,
        *,
        emit_timesteps: bool = True,
        unpack_as_table_signature: bool = False,
    ) -> Iterator[Any]:
        """Each item as a `ReplaySample`, or as a list of one for each of its steps."""
        service = self._running()
        count = limits.whole_number("num_samples", num_samples, 1, 1 << 62)
        signature = service.table(table).info.signature
        pack: Any = list
        if unpack_as_table_signature and signature is not None:
            pack = functools.partial(tf.nest.pack_sequence_as, signature)
        for _ in range(count):
            item = one_item(service.store, table, _check_has_steps if emit_timesteps else accept)
            info, arrays = SampleInfo(*item.infos[0].item()), [one[0, ...] for one in item.arrays]
            if emit_timesteps:
                times = range(len(arrays[0]))
                yield [ReplaySample(info, pack([one[at, ...] for one in arrays])) for at in times]
            else:
                yield ReplaySample(info, pack(arrays))

    def mutate_priorities(
        self, table: str, updates: Mapping[int, float] | None = None, deletes: Any = None
    ) -> None:
        """Keys that are not in the table are passed over."""
        updates = updates or {}
        deleted = () if deletes is None else list(deletes)
        mutate(self._running().store, table, list(updates), list(updates.values()), deleted)

    def reset(self, table: str) -> None:
        self._running().store.reset(table)

    def server_info(self, timeout: int | None = None) -> dict[str, TableInfo]:
        return {name: table.info for name, table in self._running().tables.items()}

    def checkpoint(self) -> str:
        """Replaces the latest checkpoint, all at once, and returns its path."""
        service = self._running()
        return service.checkpointer.save(service.store)

    def writer(self, *arguments: Any, **keywords: Any) -> Any:
        raise unsupported("Client.writer", "Client.trajectory_writer")

    def structured_writer(self, *arguments: Any, **keywords: Any) -> Any:
        raise unsupported("Client.structured_writer", "Client.trajectory_writer")

    def _running(self) -> Service:
        if self._service is None or self._service.store.why_closed:
            self._service = service_at(self.server_address)
        if why := self._service.store.why_closed:
            raise ClosedError(why)
        return self._service


def insert_step(
    service: Service, data: Any, priorities: Mapping[str, float], lookout: Lookout | None = None
) -> None:
    if not (isinstance(priorities, Mapping) and priorities):
        raise InvalidArgumentError(f"priorities must map tables to numbers; got {priorities!r}")
    writer = TrajectoryWriter(service, 1, True, lookout)
    try:
        writer.append_as_items(data, dict(priorities))
    finally:
        writer.close()
    writer.flush()


def one_item(store: ItemStore, table: str, check: Check, lookout: Lookout | None = None) -> Items:
    draw = functools.partial(store.sample, table, 1, check)
    return Wait(f"sample from {table!r}", None, lookout).until_done(draw)


def mutate(store: ItemStore, table: str, keys: Any, priorities: Any, deleted: Any = ()) -> None:
    keys = _keys(keys)
    values = flat_priorities(priorities, len(keys), one_for_all=False)
    store.mutate(table, keys, values, _keys(deleted))


def _keys(keys: Any) -> np.ndarray:
    """As int64. Those that do not fit become keys of no item."""
    if not isinstance(keys, np.ndarray):
        # One by one, since NumPy would make floats of ints beside uint64s.
        keys = np.array([_wrapped(key) for key in keys], np.uint64)
    if keys.dtype.kind not in "iu":
        raise InvalidArgumentError(f"keys must be integers; got {keys.dtype}")
    return keys.astype(np.int64).reshape(-1)


def _wrapped(key: Any) -> int:
    if isinstance(key, float | np.floating):  # It has lost the bits that tell keys apart.
        raise InvalidArgumentError(f"keys must be integers; got {key!r}")
    return limits.whole_number("a key", key, -(1 << 63), (1 << 64) - 1) % (1 << 64)


def _check_has_steps(layout: Any, columns: Any, length: int) -> None:
    lengths = {column.times(length) for column in columns}
    if len(lengths) > 1 or () in lengths:
        raise InvalidArgumentError(
            "the item's arrays do not all have the same steps; pass emit_timesteps=False"
        )
