"""A server that runs in another process."""

import numpy as np

from replay_tf.core.tables.item_layouts import Column
from replay_tf.core.tables.store import Counts, DrawnItems, SampledItems
from replay_tf.core.tables.table_kernels import SAMPLE_INFO
from replay_tf.core.threads.locks import new_lock
from replay_tf.reverb import _protocol
from replay_tf.reverb._checks import Demand
from replay_tf.reverb._connections import NO_ANSWER, Connections
from replay_tf.reverb._descriptions import table_from_json
from replay_tf.reverb._fetched import FetchedItems
from replay_tf.reverb._outbox import Outbox
from replay_tf.reverb._protocol import Reply, StepUnpacker
from replay_tf.reverb._service import ENDING, Service
from replay_tf.reverb.errors import ReverbError
from replay_tf.reverb.table import TableInfo


class RemoteService(Service):
    """Has a server in another process do what is asked. All of this process's clients share it.

    Args:
        connections: New connections to the server.
        timeout: How many seconds to wait for its first answer.
    """

    def __init__(self, connections: Connections, timeout: float | None) -> None:
        greeting = connections.call("greet", timeout=timeout)
        with _protocol.checking("greeting"):
            version, tables = greeting.result
            if version != _protocol.VERSION:
                raise ReverbError("the server has another version of replay_tf than this process")
            super().__init__(list(map(table_from_json, tables)))
        self.fetched = {name: FetchedItems(self, name) for name in self.tables}
        self._connections = connections
        self._unpacker = StepUnpacker()
        self._outbox: Outbox | None = None
        self._lock = new_lock()

    def why_closed(self) -> str | None:
        return self._connections.why_closed()

    def sink(self) -> Outbox:
        with self._lock:
            if self._outbox is None or self._outbox.failure:
                settings = {name: self.settings(name) for name in self.tables}
                self._outbox = Outbox(self._connections, self._unpacker, settings)
            return self._outbox

    def catch_up(self, timeout: float | None = None) -> None:
        if self._outbox:
            self._outbox.catch_up(timeout)

    def sample(self, table: str, max_items: int, demand: Demand) -> SampledItems | None:
        if self.settings(table).max_times_sampled:  # Those that a dataset has fetched come first.
            self.fetched[table].drop_if_reset()
            items = self.fetched[table].take(demand, lambda: max_items, lambda: max_items)
        else:
            items, _ = self.draw(table, max_items, demand)
        return items.decoded() if items else None

    def draw(self, table: str, max_items: int, demand: Demand) -> tuple[DrawnItems | None, Counts]:
        """Samples without decoding. It also returns the table's counts from just before."""
        held, known = self._unpacker.held()
        result, arrays = self._connections.call("sample", table, max_items, demand.json, known)
        with _protocol.checking("sample"):
            counts, packed, described_columns = result
            if packed is None:
                return None, Counts(*counts)
            steps = self._unpacker.unpack(Reply(packed, arrays[:-1]), held)
            columns = tuple(Column.from_json(column, steps.layout) for column in described_columns)
            infos = arrays[-1].view(SAMPLE_INFO).copy()
            if steps.selection.count % len(infos):
                raise ValueError("the steps do not fit the items")
            return DrawnItems(infos, columns, steps), Counts(*counts)

    def counts(self, timeout: float | None = None) -> dict[str, Counts]:
        """Returns each table's counts, by its name."""
        counts = self._connections.call("counts", timeout=timeout).result
        return {name: Counts(*counts[name]) for name in self.tables}

    def wait_to_sample(self, table: str, seconds: float) -> str | None:
        reply = self._connections.call_waiting("wait_to_sample", table, seconds=seconds)
        return reply.result if reply else NO_ANSWER

    def table_infos(self, timeout: float | None) -> dict[str, TableInfo]:
        counts = self.counts(timeout)
        return {name: table._info(counts[name]) for name, table in self.tables.items()}

    def mutate(
        self, table: str, keys: np.ndarray, priorities: np.ndarray, deleted_keys: np.ndarray
    ) -> None:
        self.settings(table)  # A name that is no string might not be JSON either.
        self._connections.call("mutate", table, arrays=[keys, priorities, deleted_keys])

    def reset(self, table: str) -> None:
        self.settings(table)
        self._connections.call("reset", table)
        self.fetched[table].drop_if_reset()

    def checkpoint(self) -> str:
        return self._connections.call("checkpoint").result

    def close(self, why: str = ENDING) -> None:
        if self._outbox:
            self._outbox.send_rest()
        self._connections.close(why)
