"""Samples that are drawn from the shards ahead of time, many batches' worth in each call.

Each view that is in use has a queue, from which the `draw` kernel takes batches without Python.
While it lasts, a thread fetches the samples that will replace it.
"""

import contextlib
import ctypes
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.jit.decorators import Record
from replay_tf.core.jit.structs import address_of_array, new_record
from replay_tf.core.sampling import generators, samplers
from replay_tf.core.sampling.packed_tables import COUNTERS, NO_TABLES, TABLE_ENTRY, TABLES
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.queues import NEW_PRIORITY, REMOTE, SAMPLE_QUEUE
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.state import TablesGate
from replay_tf.core.threads.gate import Lease
from replay_tf.core.threads.locks import new_lock

_BATCHES_BEFORE_PREFETCHING = 8  # So a look at a few batches shows the buffer as it is.
_SECONDS_A_FETCH = 0.5  # A fetch brings at most what the learner is likely to use in this time.
_MOST_SECONDS_OLD = 2.0


class Drawn(NamedTuple):
    """Samples from all the shards, with the probabilities that they have in the whole buffer."""

    selection: Selection
    starts: int  # How many starts they were drawn from.

    @property
    def nbytes(self) -> int:
        """The size of the samples and their payloads."""
        payload_bytes = sum(store.owners.nbytes for store in self.selection.stores)
        return self.selection.data.nbytes + payload_bytes


# It draws at these fractions of the total weight, and returns None if there is no start.
DrawFunction = Callable[[BatchPlan, np.ndarray], Drawn | None]


class Fetch:
    """The draw of so many batches' worth of samples, which a thread may still be making."""

    def __init__(self, batches: int) -> None:
        self.batches = batches
        self.drawn: Drawn | None = None
        self._began_at = time.monotonic()

    def run(self, draw: DrawFunction, plan: BatchPlan, fractions: np.ndarray) -> None:
        self.drawn = draw(plan, fractions)

    def run_quietly(self, draw: DrawFunction, plan: BatchPlan, fractions: np.ndarray) -> None:
        """Runs it and drops any error, which the draw that then takes its place will raise."""
        with contextlib.suppress(Exception):
            self.run(draw, plan, fractions)

    @property
    def is_too_old(self) -> bool:
        return time.monotonic() - self._began_at > _MOST_SECONDS_OLD


@dataclasses.dataclass
class Queue:
    """The samples that batches of one view are being taken from."""

    fetch: Fetch
    drawn: Drawn
    earlier_batches: int  # How many batches the view had given, without a pause, before these.
    opened_at: float = dataclasses.field(default_factory=time.monotonic)
    record: Record = dataclasses.field(default_factory=lambda: new_record(SAMPLE_QUEUE))
    next_fetch: tuple[Fetch, threading.Thread] | None = None
    is_abandoned: bool = False  # The draw that it was filled for has failed.

    def __post_init__(self) -> None:
        self.record.next_sample = self.drawn.selection.address
        self.record.samples_left = self.drawn.selection.count
        self.record.batches_left = self.fetch.batches
        self.record.starts = self.drawn.starts

    @property
    def batches_taken(self) -> int:
        return self.fetch.batches - self.record.batches_left

    @property
    def has_expired(self) -> bool:
        """Whether its samples are too old. They never are for the draw that still awaits them."""
        return self.fetch.is_too_old and (self.batches_taken > 0 or self.is_abandoned)

    def can_give(self, items: int) -> bool:
        return self.record.batches_left > 0 and self.record.samples_left >= items


class NewPriorities:
    """The priorities that wait to be sent, as the kernel lists them. Use it under the gate."""

    def __init__(self, remote: Record) -> None:
        self._remote = remote
        self._listed = np.zeros(0, NEW_PRIORITY)

    def make_room(self, count: int) -> None:
        needed = self._remote.priority_count + count
        if needed > len(self._listed):
            listed = np.resize(self._listed, 2 * needed)
            self._remote.priority_room = 0  # An interruption must not leave it a freed array.
            self._listed = listed
            self._remote.new_priorities = address_of_array(listed)
        self._remote.priority_room = len(self._listed)

    def take(self) -> np.ndarray:
        """Empties the list, and returns its NEW_PRIORITY records in order."""
        taken = self._listed[: self._remote.priority_count].copy()
        self._remote.priority_count = 0
        return taken


class QueueGate(TablesGate):
    """The gate of a buffer on Ray. Behind it lie the queues, the new priorities and the counts."""

    def __init__(self, is_prioritized: bool, random: np.random.Generator) -> None:
        super().__init__()
        self.remote = new_record(REMOTE)
        self.remote.is_prioritized = is_prioritized
        self.new_priorities = NewPriorities(self.remote)
        self.counters = new_record(COUNTERS)
        self.random = random  # After a change to it, call `set_queues`.
        self.set_queues({})

    def set_queues(self, queues: dict[int, Queue]) -> None:
        """Has kernels take samples from these queues, by their plans' ids. Hold the gate."""
        entries = np.zeros(len(queues), TABLE_ENTRY)
        entries["id"] = list(queues)
        entries["address"] = [ctypes.addressof(queue.record) for queue in queues.values()]
        stores = [store for queue in queues.values() for store in queue.drawn.selection.stores]
        lease = Lease()
        tables = NO_TABLES._replace(
            entries=entries,
            counters=ctypes.addressof(self.counters),
            random=generators.random_of(self.random),
            is_compiled=not any(store.needs_python for store in stores),
            readers=lease.address,
        )
        lease.owner = TABLES.pack(tables, (queues, self.counters, self.random, self.new_priorities))
        self.queues, self._stores = queues, stores
        self.memory.publish(lease.owner.address, lease)

    def replace_queue(self, plan_id: int, queue: Queue | None) -> None:
        """Sets or drops the queue of one plan. Hold the gate."""
        others = {id: other for id, other in self.queues.items() if id != plan_id}
        self.set_queues({**others, plan_id: queue} if queue else others)

    def drop_expired(self) -> None:
        """Drops the queues whose samples have waited for too long. Hold the gate."""
        fresh = {id: queue for id, queue in self.queues.items() if not queue.has_expired}
        if len(fresh) < len(self.queues):
            self.set_queues(fresh)

    def publish_tables(self) -> list[Payloads]:
        return self._stores


class Prefetcher:
    """Fills the queues behind a gate. It is thread-safe.

    Each view has at most two fetches: the one in its queue, and the next. Each of those has at most
    half of `most_batches`, so no sample is handed out later than so many batches after its draw.
    """

    def __init__(
        self,
        gate: QueueGate,
        draw: DrawFunction,
        sampler: samplers.Sampler,
        most_batches: int,
        most_bytes: int,
    ) -> None:
        self._gate = gate
        self._draw = draw
        self._sampler = sampler
        self._most_batches = most_batches
        self._most_bytes = most_bytes
        self._lock = new_lock()  # It is taken before the gate, and held while a fetch is awaited.
        self._threads: list[threading.Thread] = []

    def refill(self, plan: BatchPlan, items: int) -> bool:
        """Gives a view a queue with at least so many samples. Returns False if it has no start."""
        with self._lock:
            old = self._gate.queues.get(plan.id)
            if old and old.can_give(items):  # Another thread has refilled it.
                return True
            items = max(items, 1)  # A mixture may want none, but needs the number of starts.
            batches = self._batches_to_prefetch(old, items) if old else 0
            fetch = self._prefetched(old, items) or self._fetched_now(plan, items)
            queue = None
            if fetch.drawn:
                earlier_batches = old.earlier_batches + old.batches_taken if old else 0
                queue = Queue(fetch, fetch.drawn, earlier_batches)
                if batches:
                    queue.next_fetch = self._begin_fetch(plan, items, batches)
            self._gate.exclusively(self._gate.replace_queue, plan.id, queue)
            return queue is not None

    def discard(self) -> None:
        """Drops all that has been drawn so far, so that the next batch shows the latest change."""
        with self._lock:
            self._gate.exclusively(self._gate.set_queues, {})

    def join(self) -> None:
        """Waits for the fetches that are under way, which the shards' timeout ends."""
        for thread in self._threads:
            thread.join()

    def _batches_to_prefetch(self, old: Queue, items: int) -> int:
        """Returns how many batches of so many items to fetch next, from the use of a queue."""
        batches_so_far = old.earlier_batches + old.batches_taken
        if batches_so_far < _BATCHES_BEFORE_PREFETCHING:
            return 0
        drawn_items = old.drawn.selection.count
        seconds = max(time.monotonic() - old.opened_at, 1e-6)
        items_a_second = (drawn_items - old.record.samples_left) / seconds
        in_time = int(items_a_second * _SECONDS_A_FETCH / items)
        item_bytes = old.drawn.nbytes / drawn_items
        in_memory = max(int(self._most_bytes / item_bytes / items), 1)
        return min(batches_so_far, in_time, in_memory, self._most_batches // 2)

    def _prefetched(self, old: Queue | None, items: int) -> Fetch | None:
        """Returns the fetch that was to follow a queue, if it can give the items."""
        if not (old and old.next_fetch):
            return None
        fetch, thread = old.next_fetch
        thread.join()
        is_enough = fetch.drawn and fetch.drawn.selection.count >= items
        return fetch if is_enough and not fetch.is_too_old else None

    def _fetched_now(self, plan: BatchPlan, items: int) -> Fetch:
        fetch = Fetch(batches=1)
        fetch.run(self._draw, plan, self._fractions(items, 1))
        return fetch

    def _begin_fetch(
        self, plan: BatchPlan, items: int, batches: int
    ) -> tuple[Fetch, threading.Thread]:
        fetch = Fetch(batches)
        arguments = self._draw, plan, self._fractions(items, batches)
        thread = threading.Thread(
            target=fetch.run_quietly, args=arguments, name="replay_tf-prefetch", daemon=True
        )
        thread.start()
        self._threads = [*(other for other in self._threads if other.is_alive()), thread]
        return fetch, thread

    def _fractions(self, items: int, batches: int) -> np.ndarray:
        """Returns where to draw, batch by batch, so that each is stratified as a local one is."""

        def draw_them() -> list[np.ndarray]:
            random = self._gate.random
            return [samplers.draw_fractions(self._sampler, random, items) for _ in range(batches)]

        return np.concatenate(self._gate.exclusively(draw_them))
