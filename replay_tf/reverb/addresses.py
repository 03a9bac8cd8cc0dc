"""The servers of this process, by the ports that name them."""

import itertools
import re
import weakref
from typing import Any

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.tables.store import ItemStore
from replay_tf.core.threads.locks import new_lock, tell_of_forks
from replay_tf.reverb.checkpointers import CheckpointerBase
from replay_tf.reverb.errors import no_server_at, unreachable
from replay_tf.reverb.table import Table

_LOCAL = re.compile(r"(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1?\]):(\d{1,9})", re.IGNORECASE)
_LAST_PORT = 65535

_running: "weakref.WeakValueDictionary[int, Service]" = weakref.WeakValueDictionary()
_lock = new_lock()
# Above the real ones, so that no program can ask for one, and a stale address finds no new server.
_spare_ports = itertools.count(_LAST_PORT + 1)


class Service:
    """What a server and its clients share. It runs until it is stopped, or all of them are gone."""

    def __init__(self, store: ItemStore, tables: dict, checkpointer: CheckpointerBase) -> None:
        self.store, self.tables, self.checkpointer = store, tables, checkpointer
        self.port = 0
        tell_of_forks(self)

    def start(self, port: Any) -> None:
        with _lock:
            if port is not None and (port := limits.whole_number("port", port, 0, _LAST_PORT)):
                if (other := _running.get(port)) and not other.store.why_closed:
                    raise InvalidArgumentError(f"a server already has port {port}; stop it first")
            self.port = port or next(_spare_ports)
            _running[self.port] = self

    def table(self, name: str) -> Table:
        self.store.settings(name)  # It refuses an unknown name.
        return self.tables[name]

    def forget_other_threads(self) -> None:
        """A forked child would write to a copy, which the learner never sees."""
        self.store.close(unreachable(f"localhost:{self.port}"))


def _port_in(address: Any) -> int:
    if not (found := isinstance(address, str) and _LOCAL.fullmatch(address)):
        raise no_server_at(address)
    return int(found[1])


def find_service(address: str) -> Service | None:
    return _running.get(_port_in(address))


def service_at(address: str) -> Service:
    if (service := find_service(address)) is None:
        raise no_server_at(address)
    return service
