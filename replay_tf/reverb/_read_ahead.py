"""How many items a dataset's iterators sample at a time, and where the rest wait for them."""

import collections
import weakref

from replay_tf.core.tables.selectors import RANDOM
from replay_tf.core.tables.store import SampledItems
from replay_tf.core.tables.table import NO_BOUND, TableSettings
from replay_tf.core.threads.locks import new_lock
from replay_tf.reverb._checks import Demand
from replay_tf.reverb._remote import RemoteService

# TensorFlow keeps a dataset's callback for good, and so its items. Past so many bytes of them in
# all, the datasets that fetched longest ago are taken to be gone.
_MOST_BYTES_KEPT = 1 << 27
_fetched_bytes: "weakref.WeakKeyDictionary[SharedItems, int]" = weakref.WeakKeyDictionary()
_lock = new_lock()


def is_freely_sampled(table: TableSettings) -> bool:
    """Tells whether a reader may sample ahead without repeating itself or starving another."""
    return table.sampler.kind in RANDOM and not _is_rationed(table)


def _is_rationed(table: TableSettings) -> bool:
    return bool(table.max_times_sampled) or table.limiter.min_diff > -NO_BOUND


class SharedItems:
    """An `ItemSource` that fetches from another process for all the iterators of one dataset.

    One request brings the items for several calls, and whichever iterator asks next gets them. So
    none waits for a rate limiter while another sits on items, and a dropped one loses none.

    Args:
        service: The server.
        table: The table's settings.
        in_flight: How many items may be fetched ahead for each iterator.
        max_samples: After how many items an iterator ends, or `math.inf`.
    """

    def __init__(
        self, service: RemoteService, table: TableSettings, in_flight: int, max_samples: float
    ) -> None:
        self.service = service
        self._table = table
        self._in_flight = in_flight
        self._max_samples = max_samples
        self._iterators = 0  # How many have begun.
        self._calls_served = 0  # With `max_samples`, each has got one item.
        self._lock = new_lock()  # Its holder is the one thread that asks the server.
        self._ready: collections.deque[SampledItems] = collections.deque()
        self._resets = 0  # How often the table had been reset when the ready items were sampled.
        self.readers: set[int] = set()  # The iterators that have called since the newest began.
        self._is_waiting = False
        self._waits = 0  # It counts the waits at the server.
        self._last_reason: str | None = None
        self._drop_items_of_old_datasets()

    def begin_iterator(self) -> None:
        """Drops the items that a new iterator must not get, but none that are rationed and live."""
        self.readers.clear()
        self._iterators += 1
        if self._ready:
            is_stale = self.service.resets(self._table.name) != self._resets
            if is_stale or not _is_rationed(self._table):
                self._ready = collections.deque()

    def sample(self, table: str, max_items: int, demand: Demand) -> SampledItems | None:
        if self._is_waiting:
            return None
        with self._lock:
            ready = self._ready
            if not ready:
                wanted = self._fetch_size(max_items)
                items, self._resets = self.service.sample_and_count_resets(table, wanted, demand)
                if items:
                    ready.extend(_portions(items, max_items))
                    self._note_fetch(sum(array.nbytes for array in items.arrays))
            if not ready:
                return None
            self._calls_served += 1
            return ready.popleft()

    def wait_to_sample(self, table: str, seconds: float) -> str | None:
        """Waits at the server, or shares the outcome with the thread that already does."""
        waits_before = self._waits
        with self._lock:
            if self._ready:
                return None
            if self._waits == waits_before:
                try:
                    self._is_waiting = True
                    self._last_reason = self.service.wait_to_sample(table, seconds)
                    self._waits += 1
                finally:
                    self._is_waiting = False
            return self._last_reason

    def _fetch_size(self, chunk_size: int) -> int:
        """Returns how many items to fetch. It begins small, for a dataset that is hardly read."""
        count = min(
            self._in_flight * len(self.readers),
            self._calls_served * chunk_size,
            self._iterators * self._max_samples - self._calls_served,
        )
        return max(int(count) // chunk_size, 1) * chunk_size

    def _note_fetch(self, size: int) -> None:
        with _lock:
            _fetched_bytes.pop(self, None)
            _fetched_bytes[self] = size

    @staticmethod
    def _drop_items_of_old_datasets() -> None:
        total = 0
        with _lock:
            for other, size in reversed(list(_fetched_bytes.items())):
                total += size if other._ready else 0
                if total > _MOST_BYTES_KEPT:
                    other._ready = collections.deque()
                    del _fetched_bytes[other]


def _portions(items: SampledItems, size: int) -> list[SampledItems]:
    parts = [slice(start, start + size) for start in range(0, len(items.infos), size)]
    return [
        SampledItems(items.infos[part], items.columns, [array[part] for array in items.arrays])
        for part in parts
    ]
