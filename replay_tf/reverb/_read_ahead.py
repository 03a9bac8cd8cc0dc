"""How many items a dataset's iterators sample at a time, and where the rest wait for them."""

import math
import weakref
from typing import NamedTuple

from replay_tf.core.tables.selectors import RANDOM
from replay_tf.core.tables.store import Counts, DrawnItems, SampledItems
from replay_tf.core.tables.table import NO_BOUND, TableSettings
from replay_tf.core.threads.locks import new_lock
from replay_tf.reverb._checks import Demand
from replay_tf.reverb._remote import RemoteService

# A rate limiter has samples to spare while it allows so many times what may be in flight.
_SPARE_FACTOR = 4
# TensorFlow keeps a dataset's callback for good, and so its fetched items. Past so many bytes of
# them in all, the datasets that fetched longest ago are taken to be gone.
_MOST_BYTES_KEPT = 1 << 27
_fetched_bytes: "weakref.WeakKeyDictionary[SharedItems, int]" = weakref.WeakKeyDictionary()
_lock = new_lock()


class Reading(NamedTuple):
    """How a dataset reads its table."""

    table: str
    in_flight: int  # How many items may be sampled ahead for each iterator.
    max_samples: float  # After how many items an iterator ends, or `math.inf`.

    def chunk_size(self, table: TableSettings) -> int:
        """Returns how many items an iterator may take without repeating itself or starving any."""
        if self.max_samples < math.inf or table.sampler.kind not in RANDOM or _is_rationed(table):
            return 1
        # A chunk is half used on average, which leaves no more in flight than Reverb keeps.
        return 2 * (self.in_flight + 1)


class SharedItems:
    """An `ItemSource` that fetches from another process for all the iterators of one dataset.

    One request brings the items for several calls. They stay compressed until an iterator asks,
    whichever that is. So none waits for a rate limiter while another sits on items, and one that is
    dropped loses no item of a queue.

    Attributes:
        service: The server.
        readers: The ids of the iterators that have asked since the newest began.
    """

    def __init__(self, service: RemoteService, reading: Reading) -> None:
        self.service = service
        self.readers: set[int] = set()
        self._reading = reading
        self._table = service.settings(reading.table)
        self._lock = new_lock()  # Its holder is the one thread that asks the server.
        self._fetched: DrawnItems | None = None  # These are not yet given out.
        self._counts = Counts(0, 0, 0, 0, 0)  # They are the table's, from just before that fetch.
        self._iterators = 0  # How many have begun.
        self._items_given = 0
        self._is_waiting = False
        self._waits = 0  # It counts the waits at the server.
        self._last_reason: str | None = None
        _drop_items_of_old_datasets()

    def begin_iterator(self) -> None:
        """Drops the items that a new iterator must not get, but none that are rationed and live."""
        self.readers.clear()
        self._iterators += 1
        if self._fetched:
            with self._lock:
                if not _is_rationed(self._table) or self._was_reset():
                    self._fetched = None

    def sample(self, table: str, max_items: int, demand: Demand) -> SampledItems | None:
        """Gives a chunk. It is larger than `max_items` if a ratio has samples to spare."""
        if self._is_waiting:
            return None
        with self._lock:
            fetched = self._fetched or self._fetch(max_items, demand)
            if fetched is None:
                return None
            chunk, self._fetched = fetched.split(max(max_items, self._spare_chunk_size()))
            self._items_given += len(chunk.infos)
        return chunk.decoded()

    def wait_to_sample(self, table: str, seconds: float) -> str | None:
        """Waits at the server, or shares the outcome with the thread that already does."""
        waits_before = self._waits
        with self._lock:
            if self._fetched:
                return None
            if self._waits == waits_before:
                try:
                    self._is_waiting = True
                    self._last_reason = self.service.wait_to_sample(table, seconds)
                    self._waits += 1
                finally:
                    self._is_waiting = False
            return self._last_reason

    def _was_reset(self) -> bool:
        return self.service.counts()[self._table.name].resets != self._counts.resets

    def _fetch(self, chunk_size: int, demand: Demand) -> DrawnItems | None:
        reading = self._reading
        share = reading.in_flight
        if chunk_size == 1 and not self._table.max_times_sampled:
            share -= share // 2  # The iterators hold the rest, if there are samples to spare.
        count = min(
            share * len(self.readers),
            self._items_given,  # It begins small, for a dataset that is hardly read.
            self._iterators * reading.max_samples - self._items_given,
        )
        count = max(int(count) // chunk_size, 1) * chunk_size
        items, self._counts = self.service.draw(self._table.name, count, demand)
        if items:
            with _lock:
                _fetched_bytes.pop(self, None)
                _fetched_bytes[self] = items.steps.nbytes()
        return items

    def _spare_chunk_size(self) -> int:
        """Returns how many items an iterator may take at once, with plenty left for the others."""
        reading, limiter, counts = self._reading, self._table.limiter, self._counts
        if self._table.max_times_sampled or reading.max_samples < math.inf:
            return 1
        allowed = counts.inserts * limiter.samples_per_insert - counts.samples - limiter.min_diff
        has_spare = allowed >= _SPARE_FACTOR * reading.in_flight * len(self.readers)
        return reading.in_flight // 2 + 1 if has_spare else 1


def _is_rationed(table: TableSettings) -> bool:
    return bool(table.max_times_sampled) or table.limiter.min_diff > -NO_BOUND


def _drop_items_of_old_datasets() -> None:
    total = 0
    with _lock:
        for shared, size in reversed(list(_fetched_bytes.items())):
            total += size if shared._fetched else 0
            if total > _MOST_BYTES_KEPT:
                shared._fetched = None
                del _fetched_bytes[shared]
