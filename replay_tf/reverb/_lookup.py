"""Finds the server at an address: in this process, or else in another of the same user."""

import time
import weakref

from replay_tf.core import limits
from replay_tf.core.errors import ClosedError, InvalidArgumentError
from replay_tf.core.tables.store import ItemStore
from replay_tf.core.threads.locks import new_lock
from replay_tf.reverb import _ports
from replay_tf.reverb._connections import Connections, server_gone
from replay_tf.reverb._listener import port_in_use
from replay_tf.reverb._local import LocalService
from replay_tf.reverb._remote import RemoteService
from replay_tf.reverb._service import ENDING, Service
from replay_tf.reverb._waiting import wait_for_server
from replay_tf.reverb.checkpointers import CheckpointerBase
from replay_tf.reverb.table import Table

START_SECONDS = 60.0  # A client waits so long for its server to start.


class Services:
    """The servers that this process runs or has reached, by their ports.

    It is what ops call into, so that an op can outlive its client and follow a new server.
    """

    def __init__(self) -> None:
        self._local: weakref.WeakValueDictionary[int, LocalService] = weakref.WeakValueDictionary()
        self._remote: dict[int, RemoteService] = {}
        self._lock = new_lock()
        self._is_closed = False

    def start(
        self,
        store: ItemStore,
        tables: list[Table],
        checkpointer: CheckpointerBase,
        port: int | None,
    ) -> LocalService:
        """Starts to serve some tables, unless a running server has one of them or the port."""
        port = 0 if port is None else limits.whole_number("port", port, 0, _ports.LAST_NAMED_PORT)
        with self._lock:
            running = [other for other in self._local.values() if not other.why_closed()]
            for table in tables:
                if any(table in other.tables.values() for other in running):
                    raise InvalidArgumentError(
                        f"the table {table.name!r} belongs to a running server; stop that, or pass "
                        "table.replace() for an empty one like it"
                    )
            if any(other.port == port for other in running):
                raise port_in_use(port, "this process")
            service = LocalService(store, tables, checkpointer, port)
            self._local[service.port] = service
        return service

    def local(self, port: int) -> LocalService | None:
        """Returns the server that this process runs at a port, if there is one."""
        service = self._local.get(port)
        return service if service and not service.why_closed() else None

    def find(self, port: int, timeout: float | None = None) -> Service | None:
        """Returns the server that runs at a port, if there is one. It waits only for its answer."""
        if service := self.local(port):
            return service
        if self._is_closed:
            raise ClosedError(ENDING)
        known = self._remote.get(port)
        if known and not known.why_closed():
            return known
        return self._connect(port, timeout) if _ports.HAS_SOCKETS else None

    def running(self, port: int, timeout: float | None = None) -> Service:
        """Returns the server at a port that has had one, or raises `ClosedError` if it is gone."""
        if service := self.find(port, timeout):
            return service
        raise ClosedError(server_gone(port))

    def same(self, port: int, id: int) -> LocalService:
        """Returns this process's server with this id, or raises `ClosedError` if it is gone."""
        service = self._local.get(port)
        if service is None or service.id != id:
            raise ClosedError(server_gone(port))
        return service

    def close(self) -> None:
        """Ends every wait, as the program ends."""
        self._is_closed = True
        for service in (*self._remote.values(), *self._local.values()):
            service.close()

    def _connect(self, port: int, timeout: float | None) -> RemoteService | None:
        try:
            connections = Connections(port)
        except (FileNotFoundError, ConnectionError):
            return None
        try:
            service = RemoteService(connections, timeout)
        except BaseException as error:
            connections.close("the server did not greet this process")
            if isinstance(error, ClosedError):
                return None
            raise
        with self._lock:
            running = {at: one for at, one in self._remote.items() if not one.why_closed()}
            if running.setdefault(port, service) is not service:
                service.close("another thread has connected first")
            self._remote = running
            return running[port]


services = Services()


class Link:
    """A client's way to the server at an address, and to each of that server's successors.

    While it has a server of this process, that keeps running.

    Raises:
        InvalidArgumentError: The address is not of this machine.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        self.port = _ports.port_of(address)
        self._service: Service | None = services.local(self.port)

    def __reduce__(self) -> tuple:
        return Link, (self._address,)

    def service(self, timeout: float | None = None) -> Service:
        """Returns the running server. It waits for the first to start, but for no successor.

        Raises:
            ClosedError: The server has stopped or died, and has no successor yet.
            DeadlineExceededError: No server has started or answered in time.
        """
        if self._service is None:
            self._service = self._wait_for_start(timeout)
        elif self._service.why_closed():
            self._service = services.running(self.port, timeout)
        return self._service

    def _wait_for_start(self, timeout: float | None) -> Service:
        def wait_for_start(seconds: float) -> str | None:
            if services.find(self.port, timeout):
                return None
            if self.port > _ports.LAST_NAMED_PORT:  # Only a server that has run can have given it.
                raise ClosedError(server_gone(self.port))
            time.sleep(seconds)
            return _NO_SERVER if _ports.HAS_SOCKETS else _NO_SOCKETS

        limit = START_SECONDS if timeout is None else timeout
        wait_for_server(f"reach {self._address}", limit, wait_for_start)
        return services.running(self.port)


_NO_SERVER = "no process of this user runs a replay_tf.reverb server at that port"
_NO_SOCKETS = (
    "this process runs no server at that port, and this system has no Unix sockets, so use "
    "replay_tf.ActorHub for other processes"
)
