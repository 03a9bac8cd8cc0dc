"""A server that runs in this process."""

import multiprocessing.util

import numpy as np

from replay_tf.core.tables.store import ItemStore, SampledItems
from replay_tf.core.threads.locks import tell_of_forks
from replay_tf.reverb._checks import Demand
from replay_tf.reverb._listener import Listener
from replay_tf.reverb._service import ENDING, Service
from replay_tf.reverb._sessions import Hosted
from replay_tf.reverb.checkpointers import CheckpointerBase
from replay_tf.reverb.table import Table, TableInfo

_FORKED = (
    "the server belongs to the process that this one was forked from; its clients reach it from "
    "here too, but a writer that has steps must be made anew"
)


class LocalService(Service):
    """The tables of a server in this process, which also serves them to other processes.

    It runs until it is closed, or until its `Server` and its clients in this process are gone.

    Args:
        store: The items.
        tables: The tables' definitions.
        checkpointer: Where it saves.
        port: The port to claim, or 0 for an automatic one.
    """

    def __init__(
        self, store: ItemStore, tables: list[Table], checkpointer: CheckpointerBase, port: int
    ) -> None:
        super().__init__(tables)
        self._store = store
        self._checkpointer = checkpointer
        listener = Listener(port, Hosted(store, tables, checkpointer))
        self.port = listener.port
        # Unlike `weakref.finalize`, it runs in a forked `Process`, and only where it was made. With
        # this priority, it runs at exit once the process's children have ended, unless TensorFlow's
        # ops have used the service: `tf/ops.py` closes it earlier then.
        self._stop_listening = multiprocessing.util.Finalize(self, listener.close, exitpriority=-1)
        for table in tables:
            table._store = store
        tell_of_forks(self)

    def why_closed(self) -> str | None:
        return self._store.why_closed

    def sink(self) -> ItemStore:
        return self._store

    def sample(self, table: str, max_items: int, demand: Demand) -> SampledItems | None:
        items = self._store.draw(table, max_items, demand.check)
        return items.decoded() if items else None

    def wait_to_sample(self, table: str, seconds: float) -> str | None:
        return self._store.wait_to_sample(table, seconds)

    def table_infos(self, timeout: float | None) -> dict[str, TableInfo]:
        return {name: table.info for name, table in self.tables.items()}

    def mutate(
        self, table: str, keys: np.ndarray, priorities: np.ndarray, deleted_keys: np.ndarray
    ) -> None:
        self._store.mutate(table, keys, priorities, deleted_keys)

    def reset(self, table: str) -> None:
        self._store.reset(table)

    def checkpoint(self) -> str:
        return self._checkpointer._save(self._store)

    def close(self, why: str = ENDING) -> None:
        self._stop_listening()  # This comes first, so that the port is free when `wait` returns.
        self._store.close(why)

    def forget_other_threads(self) -> None:
        """Closes the store in a forked child, whose writes the parent would never see."""
        self._store.close(_FORKED)
