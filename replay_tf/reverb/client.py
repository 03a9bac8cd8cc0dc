"""How Python code reaches a server's tables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, SupportsFloat

import numpy as np
import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.sampling.samplers import flat_priorities
from replay_tf.core.spec.types import NestedArray, Steps
from replay_tf.reverb._checks import Demand
from replay_tf.reverb._lookup import Link
from replay_tf.reverb._service import Service
from replay_tf.reverb._unsupported import placeholder
from replay_tf.reverb._waiting import sample_one
from replay_tf.reverb.samples import ReplaySample, SampleInfo
from replay_tf.reverb.table import TableInfo
from replay_tf.reverb.writer import TrajectoryWriter, insert_step

_WHOLE, _SPLIT = Demand(), Demand(is_split=True)


class Client:
    """Writes to, samples from and manages the tables of a server that you run on this machine.

    Threads may share it, and it can be pickled or forked. It may be made before its server: its
    first use waits up to a minute for that to start, and then raises `DeadlineExceededError`. Once
    the server has stopped or died, its methods raise `ClosedError` at once, until a new server
    takes over the port. They raise `InvalidArgumentError` for an unknown table. Reverb's `writer`
    and `structured_writer` are refused.

    Args:
        server_address: `localhost:PORT`, or the same with another address of the loopback or with
            this machine's name.

    Raises:
        InvalidArgumentError: The address is of another host.
    """

    writer = placeholder("Client.writer", "Client.trajectory_writer")
    structured_writer = placeholder("Client.structured_writer", "Client.trajectory_writer")

    def __init__(self, server_address: str) -> None:
        self.server_address = server_address
        self._link = Link(server_address)

    def __reduce__(self) -> tuple:
        return Client, (self.server_address,)

    def __repr__(self) -> str:
        return f"Client({self.server_address!r})"

    def trajectory_writer(
        self, num_keep_alive_refs: int, *, validate_items: bool = True
    ) -> TrajectoryWriter:
        """Makes a writer of steps and items.

        Args:
            num_keep_alive_refs: How many of the latest steps a new item may refer to, up to 2^28.
            validate_items: Whether to check each item against its table's signature.

        Returns:
            A writer with no history.
        """
        return TrajectoryWriter(self._link.service, num_keep_alive_refs, validate_items)

    def insert(self, data: NestedArray, priorities: Mapping[str, SupportsFloat]) -> None:
        """Stores one step as an item of some tables, and waits until their rate limiters let it in.

        If one table refuses the item, none gets it.

        Args:
            data: The step. A table's signature describes it without a time axis.
            priorities: The item's priority, by the name of each table that is to have it.

        Raises:
            InvalidStepError: The step cannot be stored.
            InvalidArgumentError: No table is named, or one refuses the item or its priority.
            DeadlineExceededError: It has waited for a day.
        """
        insert_step(self._link.service(), data, priorities)

    def sample(
        self,
        table: str,
        num_samples: int = 1,
        *,
        emit_timesteps: bool = True,
        unpack_as_table_signature: bool = False,
    ) -> Iterator[Steps]:
        """Samples items one at a time, each when it is asked for and the rate limiter allows it.

        Args:
            table: The table's name.
            num_samples: How many items to give.
            emit_timesteps: Whether to split each item into its steps.
            unpack_as_table_signature: Whether `data` gets the structure of the table's signature,
                if there is one. Otherwise it is a flat list of arrays.

        Yields:
            For each item a list of one `ReplaySample` for each step, or without `emit_timesteps`
            a single `ReplaySample`.

        Raises:
            InvalidArgumentError: An item is to be split, but its arrays differ in length.
            DeadlineExceededError: It has waited for a day, where Reverb would wait for ever.
        """
        service = self._running_service()
        count = limits.whole_number("num_samples", num_samples, 1, 1 << 62)
        signature = service.signature_of(table)
        pack: Callable[[list], Any] = list
        if unpack_as_table_signature and signature is not None:
            pack = functools.partial(tf.nest.pack_sequence_as, signature)
        for _ in range(count):
            item = sample_one(service, table, _SPLIT if emit_timesteps else _WHOLE)
            info = SampleInfo._make(item.infos[0].item())
            arrays = [array[0, ...] for array in item.arrays]
            if emit_timesteps:
                steps = ([array[time, ...] for array in arrays] for time in range(len(arrays[0])))
                yield [ReplaySample(info, pack(step)) for step in steps]
            else:
                yield ReplaySample(info, pack(arrays))

    def mutate_priorities(
        self,
        table: str,
        updates: Mapping[int, float] | None = None,
        deletes: Iterable[int] | None = None,
    ) -> None:
        """Sets the priorities of some items, and then deletes some.

        Keys that are not in the table are skipped.

        Args:
            table: The table's name.
            updates: The new priorities, by key.
            deletes: The keys of the items to delete.

        Raises:
            InvalidArgumentError: A key is no integer, or a priority is out of range. Nothing has
                changed then.
        """
        service = self._running_service()
        updates = updates or {}
        priorities = flat_priorities(list(updates.values()), len(updates), one_for_all=False)
        deleted_keys = _as_int64(() if deletes is None else deletes)
        service.mutate(table, _as_int64(updates), priorities, deleted_keys)

    def reset(self, table: str) -> None:
        """Empties a table and restarts its rate limiter. Items that were held up then go in.

        Args:
            table: The table's name.
        """
        self._running_service().reset(table)

    def server_info(self, timeout: float | None = None) -> dict[str, TableInfo]:
        """Reports on every table.

        Args:
            timeout: How many seconds to wait for the server to start or to answer. With None or 0
                it waits a minute for the start.

        Returns:
            Each table's settings and counts, by its name. In a signature from another process,
            a namedtuple or a dataclass of your own is a new namedtuple with the same fields.

        Raises:
            DeadlineExceededError: The time ran out.
        """
        seconds = None if timeout is None else limits.real_number("timeout", timeout, 0) or None
        return self._running_service(seconds).table_infos(seconds)

    def checkpoint(self) -> str:
        """Saves the server in its checkpointer's folder, replacing the last checkpoint at once.

        Items that a rate limiter holds up are saved too, as is the random state.

        Returns:
            The path of the file, where Reverb returns that of a folder.

        Raises:
            OSError: The file cannot be written. The last checkpoint is still there.
        """
        return self._running_service().checkpoint()

    def _running_service(self, timeout: float | None = None) -> Service:
        """Returns the server, once it has every item that this process has made."""
        service = self._link.service(timeout)
        service.catch_up(timeout)
        return service


def _as_int64(keys: Iterable[int]) -> np.ndarray:
    """Converts keys one by one, since NumPy would make floats of ints that lie beside uint64s."""
    bits = []
    for key in keys:
        if isinstance(key, float | np.floating):  # It has lost the bits that tell keys apart.
            raise InvalidArgumentError(f"keys must be integers; got {key!r}")
        bits.append(limits.whole_number("a key", key, -(1 << 63), (1 << 64) - 1) % (1 << 64))
    return np.array(bits, np.uint64).view(np.int64)
