"""The owner of tables, which serves them to the user's processes on this machine."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.tables.store import ItemStore
from replay_tf.reverb._lookup import services
from replay_tf.reverb._unsupported import UnsupportedError, lacks
from replay_tf.reverb._waiting import SLICE_SECONDS
from replay_tf.reverb.checkpointers import (
    CheckpointerBase,
    DefaultCheckpointer,
    TempDirCheckpointer,
    default_checkpointer,
)
from replay_tf.reverb.client import Client
from replay_tf.reverb.table import Table
from replay_tf.tf.checkpoints import Checkpointed
from replay_tf.tf.seeds import global_seed


class Server(Checkpointed):
    """Holds some tables, and the steps that their items share, for your processes on this machine.

    Unlike Reverb's, it opens no network port. Other processes reach it through a Unix socket, in a
    folder that only your user can enter; on Windows they cannot. It runs until it is stopped, or it
    and the clients in its own process are dropped. It can go in a `tf.train.Checkpoint`.

    Args:
        tables: At least one table. Their names must differ.
        port: The number that names the server in an address such as `localhost:8000`. If it is
            None or 0, the server gets one above 65,535, at random.
        checkpointer: Where `Client.checkpoint` saves. The server resumes from the checkpoint that
            is there. The default is a new temporary folder.

    Raises:
        InvalidArgumentError: There are no tables, two have one name, a running server has one of
            them, or one in any of your processes has the port.
        SnapshotError: The checkpoint is damaged, is Reverb's own, or does not fit the tables.
        NotADirectoryError: The checkpointer's folder is a file.
        ReverbError: The checkpointer is not one from `checkpointers`, or the folder of sockets is
            not private.

    Example:
        >>> from replay_tf import reverb
        >>> server = reverb.Server([reverb.Table.queue("pairs", max_size=10)])
        >>> client = server.localhost_client()
        >>> with client.trajectory_writer(num_keep_alive_refs=2) as writer:
        ...     writer.append({"reward": 0.5})
        ...     writer.append({"reward": 1.5})
        ...     writer.create_item("pairs", 1.0, writer.history["reward"][-2:])
        >>> info, [rewards] = next(client.sample("pairs", emit_timesteps=False))
        >>> rewards.tolist(), info.probability
        ([0.5, 1.5], 1.0)
        >>> server.stop()
    """

    _core: Any  # It is an `ItemStore`, which has only the part of a buffer that saving needs.

    def __init__(
        self,
        tables: Iterable[Table] | None = None,
        port: int | None = None,
        checkpointer: CheckpointerBase | None = None,
    ) -> None:
        super().__init__()
        listed = list(tables) if isinstance(tables, Iterable) else []
        if not listed or not all(isinstance(table, Table) for table in listed):
            raise InvalidArgumentError(f"a server needs a list of tables; got {tables!r}")
        names = [table.name for table in listed]
        if len(set(names)) < len(names):
            raise InvalidArgumentError(f"tables must have different names; got {names}")
        checkpointer = checkpointer or default_checkpointer()
        if not isinstance(checkpointer, DefaultCheckpointer | TempDirCheckpointer):
            raise UnsupportedError(
                lacks(f"the checkpointer {checkpointer!r}", "a DefaultCheckpointer")
            )
        self._core = ItemStore([table._settings for table in listed], global_seed())
        checkpointer._resume(self._core)
        self._service = services.start(self._core, listed, checkpointer, port)
        self._track_snapshot()

    @property
    def port(self) -> int:
        """Returns the number that names this server. It is no port of the network."""
        return self._service.port

    def localhost_client(self) -> Client:
        """Makes a client of this server.

        Returns:
            A `Client` for the address `localhost:PORT`.
        """
        return Client(f"localhost:{self.port}")

    def stop(self) -> None:
        """Ends writing and sampling, and frees the port and the tables for another server.

        Writers, clients and datasets raise from now on, also those that are waiting. A
        `tf.train.Checkpoint` can still save the server.
        """
        self._service.close("the server has stopped")

    def wait(self) -> None:
        """Blocks until another thread or a signal handler stops the server, or until Ctrl-C.

        It keeps a process alive that only serves others. The server answers them without it too.

        Raises:
            KeyboardInterrupt: Ctrl-C was pressed. The server still runs, so it can be saved.
        """
        while not self._service.why_closed():
            time.sleep(SLICE_SECONDS)

    def __repr__(self) -> str:
        return f"Server(port={self.port}, tables={list(self._service.tables.values())})"
