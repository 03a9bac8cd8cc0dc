"""Everything in a buffer that a snapshot saves, and that a restore or `clear` replaces whole.

`State` also keeps all of that within `max_bytes`. Whatever counts against the budget must be able
to shrink, or it would crowd out every step for good:

- Rows and payloads shrink as steps are evicted.
- The frame index shrinks by renumbering the frames, in copies of the rows' pages.
- Sum trees and cached returns shrink with their streams. They go altogether if they are not used
  while all the steps are replaced.
- A dictionary goes with its frames. Those that are still being written get 3/16 of the budget, or
  9/32 while frames of one size come both with and without a palette.
- If a snapshot overflows the budget, its dictionaries are cut down to 3/16 of that, by encoding
  their frames anew.
- If actors' dictionaries would together take over 1/16, their frames are encoded anew on arrival.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from replay_tf.core import limits
from replay_tf.core.codecs.codec import Dictionary
from replay_tf.core.codecs.payload_refs import PAYLOAD_REF
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.errors import logger, warn_if_left_out
from replay_tf.core.frames.frame_index import total
from replay_tf.core.frames.index_kernels import Index
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.jit.structs import Packed, new_record
from replay_tf.core.limiting.limiter import LimiterCounters
from replay_tf.core.options import Options
from replay_tf.core.sampling import generators, samplers
from replay_tf.core.sampling.distribution import Distribution
from replay_tf.core.sampling.generators import random_of
from replay_tf.core.sampling.packed_tables import COUNTERS, TABLES, Tables
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.snapshots.saving import Body, Manifest, Purpose, Reading, SavedState, count_in
from replay_tf.core.stats import Stats
from replay_tf.core.steps import priority_sum
from replay_tf.core.steps.blocks import Rows
from replay_tf.core.steps.changes import StagedChange
from replay_tf.core.steps.staging import StagedSteps
from replay_tf.core.steps.step_store import StepStore
from replay_tf.core.steps.upgrades import Upgrade
from replay_tf.core.threads.gate import Gate, Lease

_SAVED_COUNTERS = ("batches_drawn", "steps_sampled", "ignored_updates", "steps_before_key_reset")
_NO_PAYLOAD_REFS = np.zeros(0, PAYLOAD_REF)
# A snapshot's sampling tables may be this many times as large as its steps need. Those that a
# buffer has sized itself stay below that, so they are restored as they were.
_MOST_SPARE_CELLS = 6


class PackedTables(NamedTuple):
    """What kernels read of a state at one time, and the parts whose replacement outdates that."""

    address: int  # Of the packed `Tables`.
    lease: Lease  # It keeps alive all that the address leads to.
    frames: Payloads  # The codecs and pages, without any payload refs.
    rows: Rows
    frame_index: Index
    sampling_tables: set[Packed | None]


class State:
    """The stored steps and the tables for sampling them, kept together within `max_bytes`.

    It is not thread-safe: `Buffer` uses it only under its gate.
    """

    def __init__(self, options: Options, store: StepStore, random: np.random.Generator) -> None:
        self._options = options
        self._budget = options.max_bytes
        self.store = store
        self.steps = store.steps
        self.random = random  # For the draws. `set_random` replaces it.
        self.counters = new_record(COUNTERS)
        self._distribution = Distribution(store.steps, options.sampler)
        self._may_have_new_tables = False
        self._packed: PackedTables | None = None
        self._budgeted_table_bytes = 0  # What the sampling tables took when room was last made.
        # A snapshot of an old format can grow as it is restored. Then it keeps all its steps, even
        # beyond the budget, until the next add.
        self._overrun_is_allowed = False
        self._store_bytes = store.bytes_used() if self._budget else 0  # As last measured.

    @classmethod
    def empty(
        cls, options: Options, allocator: PageAllocator, random: np.random.Generator
    ) -> "State":
        return cls(options, _new_store(options, allocator), random)

    def cleared(self, allocator: PageAllocator, reuse_keys: bool) -> "State":
        """Returns an empty state that goes on with this one's counters, draws and perhaps keys."""
        store = _new_store(self._options, allocator)
        _, end = self.steps.bounds()
        if not reuse_keys:
            store.steps.lay_out(end, end, end)
        new = State(self._options, store, self.random)
        for name in _SAVED_COUNTERS:
            setattr(new.counters, name, getattr(self.counters, name))
        if reuse_keys:
            new.counters.steps_before_key_reset += int(end.sum())
        return new

    def frozen(self) -> "State":
        """Returns the steps as they are now, to be read without a lock whatever happens here."""
        return State(self._options, self.store.frozen(), self.random)

    @property
    def distribution(self) -> Distribution:
        """Its sampling tables. The caller may build or drop some, so `tables` will look again."""
        self._may_have_new_tables = True
        return self._distribution

    def set_random(self, random: np.random.Generator) -> None:
        self._packed = None
        self.random = random

    def append(self, steps: StagedSteps) -> np.ndarray:
        """Stores the steps, evicts the oldest as the limits call for, and returns the new keys."""
        keys = self.store.append(steps)
        if self.store.needs_compacting or self._measure_excess():
            self._overrun_is_allowed = False
            self._reclaim_memory()
        return keys

    def rewrite(self, keys: np.ndarray, change: StagedChange) -> None:
        """Gives stored steps new leaves, and renews what was derived from their old ones."""
        layout = self._options.layout
        has_rewards = not set(change.leaves).isdisjoint(layout.under("reward"))
        has_discounts = not set(change.leaves).isdisjoint(layout.under("discount"))
        rewrite = functools.partial(self.store.rewrite, keys, change)
        if has_rewards or has_discounts:
            self.distribution.empty_caches()
        if has_discounts:  # They decide which steps are starts, and where the gaps are.
            self.distribution.forget_gaps_after(keys)
            self.distribution.rechecking_starts(rewrite, keys)
        else:
            rewrite()
        if self.store.needs_compacting or self._measure_excess():
            self._reclaim_memory()

    def has_room_for(self, plan: BatchPlan) -> bool:
        """Tells whether drawing this view keeps within the budget."""
        return self._budget is None or (
            self.distribution.is_reserved(plan.start_rule, plan.cache_key)
            and self.distribution.bytes_used() <= self._budgeted_table_bytes
        )

    def make_room_for(self, plan: BatchPlan) -> None:
        """Counts a view's tables against the budget, and evicts steps until they fit."""
        self.distribution.reserve(plan.start_rule, plan.cache_key)
        self._reclaim_memory()

    def build_tables(self, plan: BatchPlan) -> None:
        """Builds what drawing this view takes, once room has been made for that."""
        if plan.cache_key:
            self.distribution.build_cache(plan.cache_key)
        self.total_weight(plan)  # It builds the table of starts, or enlarges it.
        self._budgeted_table_bytes = self.distribution.bytes_used()
        self._packed = None

    def total_weight(self, plan: BatchPlan) -> float:
        """Returns the sum, over a view's starts, of what each is drawn in proportion to."""
        return self.distribution.total_weight(plan.start_rule)

    def shortage(self, plan: BatchPlan) -> str | None:
        """Returns why nothing can be drawn for this view, or None if something can."""
        if self.total_weight(plan):
            return None
        lengths = self.steps.lengths()
        longest = f" ({lengths.max():,} in the longest stream)" if len(lengths) > 1 else ""
        priority = ", starting at a priority above 0" if self._options.is_prioritized else ""
        return f"have {lengths.sum():,} steps{longest}, need {plan.rules.needs}{priority}"

    def tables(self) -> PackedTables:
        """Returns all that a kernel needs to sample, packed anew if any of it has been replaced."""
        packed = self._packed
        if (
            packed is None
            or packed.rows is not self.steps.rows
            or packed.frame_index is not self.store.frames.index
            or (self._may_have_new_tables and packed.sampling_tables != self._distribution.built())
        ):
            packed = self._packed = self._pack_tables()
        self._may_have_new_tables = False
        return packed

    def stats(self, limiter: LimiterCounters) -> Stats:
        options, rows, steps = self._options, self.steps.rows, len(self.steps)
        # With a budget, this leaves out what an add has begun and not yet made room for.
        store_bytes = self._store_bytes if self._budget else self.store.bytes_used()
        return Stats(
            steps=steps,
            capacity=options.capacity,
            num_streams=options.num_streams,
            steps_added=self.counters.steps_before_key_reset + int(rows.cursors["next"].sum()),
            steps_sampled=self.counters.steps_sampled,
            unique_frames=len(self.store.frames),
            frame_references=total(self.store.frames.index, "references"),
            bytes_used=store_bytes + self._distribution.bytes_used(),
            bytes_uncompressed=steps * options.layout.sampled_bytes,
            mean_sample_age=self.counters.mean_sample_age,
            max_priority=self.steps.top_priority if rows.priority_offset else 0.0,
            mean_priority=priority_sum.value_of(rows.priority_sum) / max(steps, 1),
            ignored_priority_updates=self.counters.ignored_updates,
            add_wait_seconds=limiter.add_wait_seconds,
            sample_wait_seconds=limiter.sample_wait_seconds,
            bytes_on_disk=self.store.frames.bytes_on_disk(),
        )

    def prepare_save(self, purpose: Purpose) -> Callable[[], SavedState]:
        """Takes references to all that is saved, and returns a function for the slow rest.

        That function needs no lock. It gives the manifest and the parts of the state as it is now.
        """
        positions, *rows = self.steps.get_state()
        describe_frames = self.store.frames.prepare_save(purpose)
        parts = [positions, self.distribution.get_state(), *rows]
        manifest: Manifest = {"top_priority": self.steps.top_priority}
        manifest |= {name: getattr(self.counters, name) for name in _SAVED_COUNTERS}
        manifest["random"] = generators.random_state(self.random)

        def describe() -> SavedState:
            frames_manifest, frames_parts = describe_frames()
            return {"store": frames_manifest, **manifest}, [*parts, *frames_parts]

        return describe

    def read_state(self, manifest: Manifest, body: Body) -> Reading[None]:
        """Fills a new state from a snapshot, verifies it, and fits it to this buffer's options."""
        saved_layout = self._options.check_fit(manifest)
        layout = self._options.layout
        upgrade = Upgrade(saved_layout, layout) if saved_layout.slots < layout.slots else None
        counts = {"steps_before_key_reset": 0, **manifest}  # Formats 1 and 2 lack that one.
        for name in _SAVED_COUNTERS:
            setattr(self.counters, name, count_in(counts, name))
        self.set_random(generators.restored_random(manifest["random"]))

        row_bytes = saved_layout.row_bytes
        yield from self.steps.read_positions(manifest, body, row_bytes)
        yield from self.distribution.read_state(manifest, body)
        yield from self.steps.read_rows(row_bytes, upgrade.converted if upgrade else None)
        count = 0 if manifest["sampler"] is None else len(self.steps)
        priorities = body.array((count,), np.float64, "priorities")
        yield priorities
        yield from self.store.frames.read_state(manifest["store"], body)
        yield from body.verify_checksum()

        self.store.verify()
        if upgrade:
            upgrade.finish(self.store)
            # Vectors that never repeat have grown, which must not cost the snapshot its steps.
            if self._budget and self._measure_excess():
                self._overrun_is_allowed = self._budget >= (manifest["max_bytes"] or math.inf)
        self._restore_priorities(manifest, priorities)
        self._fit_to_limits()

    def _restore_priorities(self, manifest: Manifest, saved: np.ndarray) -> None:
        was_prioritized = manifest["sampler"] is not None
        if self._options.is_prioritized:
            top = limits.real_number(
                "top_priority", manifest["top_priority"], 0, limits.MAX_PRIORITY
            )
            given = saved if was_prioritized else top
            self.steps.restore_priorities(samplers.checked_priorities(given, len(self.steps)), top)
        elif was_prioritized:
            logger.warning("The snapshot's priorities are dropped: the buffer samples uniformly.")

    def _fit_to_limits(self) -> None:
        """Evicts what a snapshot holds beyond this buffer's capacity and budget."""
        saved_steps = len(self.steps)
        if self.steps.lengths().max() > self._options.stream_capacity:
            self.store.keep_newest(self._options.stream_capacity)
        self.distribution.shrink(_MOST_SPARE_CELLS)
        closed = self.store.frames.closed_dictionaries()
        self._reclaim_memory(inherited=[dictionary for dictionary, *_ in closed])
        warn_if_left_out("snapshot", saved_steps, len(self.steps))

    def _reclaim_memory(self, inherited: Sequence[Dictionary] = ()) -> None:
        """Wins back dead space, and then evicts the oldest steps until `max_bytes` holds.

        `inherited` are a snapshot's dictionaries, which may have been made for a larger budget.
        """
        self._packed = None  # It would keep alive the pages that are dropped.
        self.store.compact()
        self.distribution.compact()
        while self._budget and (excess := self._measure_excess()):
            used = self._budget + excess
            if self._overrun_is_allowed or not self.store.evict_to_fit(
                used, self._budget, inherited
            ):
                self.distribution.keep_latest()
                break
            self.distribution.shrink()
        self._budgeted_table_bytes = self.distribution.bytes_used()

    def _measure_excess(self) -> int:
        """Measures the store anew, also for `stats`, and returns the bytes beyond the budget."""
        if not self._budget:
            return 0
        self._store_bytes = self.store.bytes_used()
        return max(self._store_bytes + self._distribution.bytes_used() - self._budget, 0)

    def _pack_tables(self) -> PackedTables:
        rows, index, distribution = self.steps.rows, self.store.frames.index, self._distribution
        built = distribution.built()
        entries = distribution.entries()
        if self._budget and distribution.bytes_used() > self._budgeted_table_bytes:
            entries["follow"] = 0  # Room must be made for them before the next draw.
        # A writer may have added a codec meanwhile, but samples will refer to this index's table.
        frames = self.store.frames.payloads_at(_NO_PAYLOAD_REFS)._replace(table=index.codecs)
        lease = Lease()
        tables = Tables(
            rows=rows,
            frames=index,
            entries=entries,
            trees=distribution.tree_addresses(),
            counters=ctypes.addressof(self.counters),
            random=random_of(self.random),
            is_compiled=not frames.needs_python,
            readers=lease.address,
        )
        packed = TABLES.pack(tables, (self.store, frames, built, self.counters, self.random))
        lease.owner = packed
        return PackedTables(packed.address, lease, frames, rows, index, built)


class TablesGate(Gate):
    """The gate of a buffer, behind which kernels find its `Tables`."""

    def publish_tables(self) -> list[Payloads]:
        """Gives kernels the address of the present `Tables`. The caller holds the gate.

        It returns the codecs and pages that a batch which is drawn from those must keep alive.
        """
        raise NotImplementedError


class StateGate(TablesGate):
    """A `Buffer`'s gate, with the state behind it.

    Whenever Python lets go of the gate, the native ops see the state's tables as they are then.
    """

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = state

    def publish_tables(self) -> list[Payloads]:
        tables = self.state.tables()
        if not self._has_ops:  # To keep the tables here would keep pages that the state drops.
            self.memory.record.tables = tables.address
        elif tables.lease is not self.memory.lease:
            self.memory.publish(tables.address, tables.lease)
        return [tables.frames]

    def _before_release(self) -> None:
        self.publish_tables()


def _new_store(options: Options, allocator: PageAllocator) -> StepStore:
    return StepStore(
        options.layout,
        options.num_streams,
        options.stream_capacity,
        options.max_bytes,
        options.is_prioritized,
        options.codecs,
        allocator,
    )
