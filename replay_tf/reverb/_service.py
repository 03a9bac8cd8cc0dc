"""The running servers of this process, by the ports that name them."""

import itertools
import re
import weakref

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.spec.types import NestedSpec
from replay_tf.core.tables.store import ItemStore
from replay_tf.core.threads.locks import new_lock, tell_of_forks
from replay_tf.reverb._unsupported import FOR_OTHER_PROCESSES
from replay_tf.reverb.checkpointers import CheckpointerBase
from replay_tf.reverb.table import Table

_LOCAL = re.compile(r"(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1?\]):(\d{1,9})", re.IGNORECASE)
_LAST_PORT = 65535
_NO_SERVER = (
    "replay_tf.reverb opens no port and this process runs no server at {!r}, so use "
    + FOR_OTHER_PROCESSES
)

_services: "weakref.WeakValueDictionary[int, Service]" = weakref.WeakValueDictionary()
_lock = new_lock()
# These are above the real ports, so no program asks for one, and a stale address finds no server.
_automatic_ports = itertools.count(_LAST_PORT + 1)


class Service:
    """What a server and its clients share. It runs until it is stopped, or all of them are gone."""

    def __init__(
        self,
        store: ItemStore,
        tables: list[Table],
        checkpointer: CheckpointerBase,
        port: int | None,
    ) -> None:
        self.store = store
        self.tables = {table.name: table for table in tables}
        self.checkpointer = checkpointer
        port = 0 if port is None else limits.whole_number("port", port, 0, _LAST_PORT)
        self.port = port or next(_automatic_ports)
        with _lock:
            running = [other for other in _services.values() if not other.store.why_closed]
            for table in tables:
                if any(table in other.tables.values() for other in running):
                    raise InvalidArgumentError(
                        f"the table {table.name!r} belongs to a running server; stop that, or pass "
                        "table.replace() for an empty one like it"
                    )
            if any(other.port == port for other in running):
                raise InvalidArgumentError(f"a server already has port {port}; stop it first")
            _services[self.port] = self
        for table in tables:
            table._store = store
        tell_of_forks(self)

    def signature_of(self, table: str) -> NestedSpec | None:
        """Returns a table's signature, or raises `InvalidArgumentError` for an unknown name."""
        return self.tables[self.store.settings(table).name]._arguments["signature"]

    def forget_other_threads(self) -> None:
        """Closes the store in a forked child, whose writes the parent would never see."""
        self.store.close(_NO_SERVER.format(f"localhost:{self.port}"))


def find_service(address: str) -> Service | None:
    """Returns the service at a local address, if there is one. Any other address is refused."""
    match = _LOCAL.fullmatch(address) if isinstance(address, str) else None
    if match is None:
        raise InvalidArgumentError(_NO_SERVER.format(address))
    return _services.get(int(match[1]))


def service_at(address: str) -> Service:
    service = find_service(address)
    if service is None:
        raise InvalidArgumentError(_NO_SERVER.format(address))
    return service
