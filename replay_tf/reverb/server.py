"""The owner of tables, which is no server: only this process can reach it."""

from collections.abc import Iterable, Sequence
from typing import Any

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.tables.store import ItemStore
from replay_tf.reverb.addresses import Service
from replay_tf.reverb.checkpointers import CheckpointerBase, default_checkpointer
from replay_tf.reverb.client import Client
from replay_tf.reverb.errors import FOR_OTHER_PROCESSES, unsupported
from replay_tf.reverb.table import Table
from replay_tf.tf.checkpoints import Checkpointed
from replay_tf.tf.seeds import global_seed


class Server(Checkpointed):
    _core: Any  # An `ItemStore`.

    def __init__(
        self,
        tables: Sequence[Table] | None = None,
        port: int | None = None,
        checkpointer: CheckpointerBase | None = None,
    ) -> None:
        super().__init__()
        given, tables = tables, list(tables) if isinstance(tables, Iterable) else []
        if not tables or not all(isinstance(table, Table) for table in tables):
            raise InvalidArgumentError(f"a server needs a list of tables; got {given!r}")
        by_name = {table.name: table for table in tables}
        if len(by_name) < len(tables):
            names = [table.name for table in tables]
            raise InvalidArgumentError(f"tables must have different names; got {names}")
        checkpointer = checkpointer or default_checkpointer()
        if not isinstance(checkpointer, CheckpointerBase):
            raise unsupported(f"the checkpointer {checkpointer!r}", "a DefaultCheckpointer")
        for table in tables:
            table.check_is_free()
        self._core = ItemStore([table.settings for table in tables], global_seed())
        checkpointer.resume(self._core)
        self._service = Service(self._core, by_name, checkpointer)
        self._service.start(port)
        for table in tables:
            table.join(self._service)
        self._track_snapshot()

    @property
    def port(self) -> int:
        """A name for this server in this process."""
        return self._service.port

    def localhost_client(self) -> Client:
        return Client(f"localhost:{self.port}")

    def stop(self) -> None:
        """Ends writing and sampling, and wakes whoever waits. It can still be saved."""
        self._core.close("the server has stopped")

    def wait(self) -> Any:
        instead = f"threads that you join, {FOR_OTHER_PROCESSES}"
        raise unsupported("Server.wait, which serves other processes", instead)

    def __repr__(self) -> str:
        return f"Server(port={self.port}, tables={list(self._service.tables.values())})"
