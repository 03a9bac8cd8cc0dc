"""The items that this process has sampled from a table in another, and not yet given out."""

from collections.abc import Callable
from typing import Protocol

from replay_tf.core.tables.store import Counts, DrawnItems
from replay_tf.core.threads.locks import new_lock
from replay_tf.reverb._checks import Demand


class _Server(Protocol):
    """The methods of `RemoteService` that are needed here."""

    def draw(
        self, table: str, max_items: int, demand: Demand
    ) -> tuple[DrawnItems | None, Counts]: ...

    def wait_to_sample(self, table: str, seconds: float) -> str | None: ...

    def counts(self) -> dict[str, Counts]: ...


class FetchedItems:
    """What is left of the latest fetch from one table, still compressed. It is thread-safe.

    All of the process's readers of that table share it. So none waits for a rate limiter while
    another sits on items, and an iterator or a dataset that is dropped loses no item of a queue.

    Attributes:
        counts: The table's counts from just before that fetch.
    """

    def __init__(self, server: _Server, table: str) -> None:
        self.counts = Counts(0, 0, 0, 0, 0)
        self._server = server
        self._table = table
        self._lock = new_lock()  # Its holder is the one thread that asks the server.
        self._items: DrawnItems | None = None
        self._is_waiting = False
        self._waits = 0  # It counts the waits at the server.
        self._last_reason: str | None = None

    def take(
        self, demand: Demand, to_fetch: Callable[[], int], to_give: Callable[[], int]
    ) -> DrawnItems | None:
        """Gives up to `to_give()` items. If none is left, it first fetches up to `to_fetch()`."""
        if self._is_waiting:
            return None
        with self._lock:
            if self._items is None:
                self._items, self.counts = self._server.draw(self._table, to_fetch(), demand)
            items = self._items
            if items is None:
                return None
            demand.check(items.steps.layout, items.columns, items.length)
            given, self._items = items.split(to_give())
            return given

    def wait(self, seconds: float) -> str | None:
        """Waits at the server, or shares the outcome with the thread that already does."""
        waits_before = self._waits
        with self._lock:
            if self._items:
                return None
            if self._waits == waits_before:
                try:
                    self._is_waiting = True
                    self._last_reason = self._server.wait_to_sample(self._table, seconds)
                    self._waits += 1
                finally:
                    self._is_waiting = False
            return self._last_reason

    def drop(self) -> None:
        if self._items:
            with self._lock:
                self._items = None

    def drop_if_reset(self) -> None:
        """Drops the items if the table has been reset or restored since they were fetched."""
        if self._items:
            with self._lock:
                if self._server.counts()[self._table].resets != self.counts.resets:
                    self._items = None
