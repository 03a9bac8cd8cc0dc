"""How many items a dataset's iterators sample at a time."""

import math
from typing import NamedTuple

from replay_tf.core.tables.selectors import RANDOM
from replay_tf.core.tables.store import SampledItems
from replay_tf.core.tables.table import NO_BOUND, TableSettings
from replay_tf.reverb._checks import Demand
from replay_tf.reverb._remote import RemoteService

# A rate limiter has samples to spare while it allows so many times what may be in flight.
_SPARE_FACTOR = 4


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

    Attributes:
        readers: The ids of the iterators that have asked since the newest began.
    """

    def __init__(self, service: RemoteService, reading: Reading) -> None:
        self.readers: set[int] = set()
        self._reading = reading
        self._table = service.settings(reading.table)
        self._fetched = service.fetched[reading.table]
        self._iterators = 0  # How many have begun.
        self._items_given = 0

    def begin_iterator(self) -> None:
        """Drops the fetched items, so that it follows new priorities, unless they are rationed."""
        self.readers.clear()
        self._iterators += 1
        if _is_rationed(self._table):
            self._fetched.drop_if_reset()
        else:
            self._fetched.drop()

    def sample(self, table: str, max_items: int, demand: Demand) -> SampledItems | None:
        """Gives a chunk. It is larger than `max_items` if a ratio has samples to spare."""
        chunk = self._fetched.take(
            demand,
            to_fetch=lambda: self._fetch_size(max_items),
            to_give=lambda: max(max_items, self._spare_chunk_size()),
        )
        if chunk is None:
            return None
        self._items_given += len(chunk.infos)
        return chunk.decoded()

    def wait_to_sample(self, table: str, seconds: float) -> str | None:
        return self._fetched.wait(seconds)

    def _fetch_size(self, chunk_size: int) -> int:
        """Returns how many items to fetch for all the iterators, in whole chunks."""
        reading = self._reading
        for_each = reading.in_flight
        if chunk_size == 1 and not self._table.max_times_sampled:
            # Each may itself hold the other half, as a chunk of `_spare_chunk_size`.
            for_each = math.ceil(for_each / 2)
        count = min(
            for_each * len(self.readers),
            self._items_given,  # It begins small, for a dataset that is hardly read.
            self._iterators * reading.max_samples - self._items_given,
        )
        return max(int(count) // chunk_size, 1) * chunk_size

    def _spare_chunk_size(self) -> int:
        """Returns how many items an iterator may take at once, with plenty left for the others."""
        reading, limiter, counts = self._reading, self._table.limiter, self._fetched.counts
        if self._table.max_times_sampled or reading.max_samples < math.inf:
            return 1
        allowed = counts.inserts * limiter.samples_per_insert - counts.samples - limiter.min_diff
        has_spare = allowed >= _SPARE_FACTOR * reading.in_flight * len(self.readers)
        return reading.in_flight // 2 + 1 if has_spare else 1


def _is_rationed(table: TableSettings) -> bool:
    """Tells whether a sample uses something up: an item, or what a ratio allows."""
    return bool(table.max_times_sampled) or table.limiter.min_diff > -NO_BOUND
