"""What clients, writers and datasets need of a server, in whichever process it runs.

`_lookup.py` finds a `Service` by its port, which `_ports.py` turns into a socket and a lock file.
`_local.py` is a server in this process, and `_remote.py` one in another. With a remote one:

- The server has a thread for each connection, in which `_sessions.py` answers requests. They are
  the messages of `actors/messages.py`, over `actors/sockets.py`. No request both waits and samples,
  so a client that dies while it waits takes no item.
- All of a process's writers share an `_outbox.py`. It checks steps and items at once, compresses
  them with `actors/chunks.py`, and sends them in order from a thread of its own.
- Samples come back as in `actors/transfers.py`, and `_protocol.py` checks them. `_read_ahead.py`
  says how many to fetch for all the iterators of a dataset. They wait in `_fetched.py` until an
  iterator takes a chunk of them, which it then decodes itself.
"""

import abc
import secrets
from typing import Protocol

import numpy as np

from replay_tf.core.spec.types import NestedSpec
from replay_tf.core.tables.contents import table_named
from replay_tf.core.tables.item_layouts import Columns
from replay_tf.core.tables.steps import CopiedSteps, Writer
from replay_tf.core.tables.table import TableSettings
from replay_tf.reverb._waiting import ItemSource
from replay_tf.reverb.table import Table, TableInfo

ENDING = "the program is ending"


class ItemSink(Protocol):
    """Takes the steps and items of writers. `ItemStore` is one, and documents the methods."""

    def append(self, writer: Writer, leaves: list) -> None: ...

    def create_item(
        self, table: str, priority: float, writer: Writer, span: range, columns: Columns
    ) -> None: ...

    def read(self, writer: Writer, span: range) -> CopiedSteps: ...

    def release(self, writer: Writer, *, close: bool = False) -> None: ...

    def wait_for_items(self, writer: Writer, max_waiting: int, seconds: float) -> str | None: ...


class Service(ItemSource):
    """One run of a server, until it stops. Threads may share it.

    Attributes:
        tables: The tables' definitions, by name.
        id: A number that tells it from its successors at the same port.
    """

    def __init__(self, tables: list[Table]) -> None:
        self.tables = {table.name: table for table in tables}
        self.id = secrets.randbits(63)

    def settings(self, table: str) -> TableSettings:
        """Returns a table's settings, or raises `InvalidArgumentError` for an unknown name."""
        return table_named(table, self.tables)._settings

    def signature_of(self, table: str) -> NestedSpec | None:
        """Returns a table's signature, or raises `InvalidArgumentError` for an unknown name."""
        return table_named(table, self.tables)._arguments["signature"]

    @abc.abstractmethod
    def why_closed(self) -> str | None:
        """Returns the message of the `ClosedError` that it raises, or None while it runs."""

    @abc.abstractmethod
    def sink(self) -> ItemSink:
        """Returns where a new writer is to put its steps and items."""

    def catch_up(self, timeout: float | None = None) -> None:
        """Waits until the server has every item that this process has made so far."""

    @abc.abstractmethod
    def table_infos(self, timeout: float | None) -> dict[str, TableInfo]:
        """Returns every table's settings and counts."""

    @abc.abstractmethod
    def mutate(
        self, table: str, keys: np.ndarray, priorities: np.ndarray, deleted_keys: np.ndarray
    ) -> None:
        """Sets the priorities of some items, and deletes others. The keys are int64."""

    @abc.abstractmethod
    def reset(self, table: str) -> None:
        """Empties a table, and resets its rate limiter."""

    @abc.abstractmethod
    def checkpoint(self) -> str:
        """Saves the server, and returns the file's path."""

    @abc.abstractmethod
    def close(self, why: str = ENDING) -> None:
        """Makes every call raise `ClosedError`, also those that wait."""
