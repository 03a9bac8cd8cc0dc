"""Everything in a buffer that a snapshot saves, and that a restore or `clear` replaces whole."""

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
from replay_tf.core.errors import InvalidArgumentError, logger, warn_if_left_out
from replay_tf.core.frames.frame_index import total
from replay_tf.core.frames.index_kernels import Index
from replay_tf.core.jit.structs import Packed, new_record
from replay_tf.core.limiter import Pace
from replay_tf.core.options import Options
from replay_tf.core.sampling import samplers, starts
from replay_tf.core.sampling.distribution import Distribution
from replay_tf.core.sampling.gathering import gather
from replay_tf.core.sampling.generators import random_of
from replay_tf.core.sampling.packed_tables import COUNTERS, TABLES, Tables
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.selection import Selection
from replay_tf.core.snapshots.saving import Body, Manifest, Purpose, Reading, SavedState, count_in
from replay_tf.core.stats import Stats
from replay_tf.core.steps import priority_sum
from replay_tf.core.steps.blocks import Rows
from replay_tf.core.steps.changes import StagedChange
from replay_tf.core.steps.keys import key_of, stream_and_position
from replay_tf.core.steps.step_store import StepStore
from replay_tf.core.steps.upgrades import Upgrade
from replay_tf.core.threads.gate import Lease

_SAVED_COUNTERS = ("batches_drawn", "steps_sampled", "ignored_updates", "steps_before_key_reset")
_NO_PAYLOAD_REFS = np.zeros(0, PAYLOAD_REF)
_NUMBERS = "reward", "discount"
_LARGEST_SPANS = 6  # Times what the steps need. A buffer's own stay under that.


class PackedTables(NamedTuple):
    """A state's `Tables` at one time, and what they were made from."""

    address: int
    lease: Lease  # It keeps all that the address leads to.
    frames: Payloads  # With no payload_refs.
    rows: Rows
    frame_index: Index
    sampling_tables: set[Packed | None]


class State:
    """The store and the tables for sampling it, together within the budget. Not thread-safe."""

    def __init__(self, options: Options, store: StepStore, random: np.random.Generator) -> None:
        self._options, self._budget = options, options.max_bytes
        self.store, self.steps, self._random = store, store.steps, random
        self._distribution = Distribution(store.steps, options.sampler)
        self._may_have_new_tables = False
        self.counters = new_record(COUNTERS)
        self._packed: PackedTables | None = None
        self._budgeted_table_bytes = 0
        self._is_spared = False  # Until an add passes the budget, no step is given up for it.
        self._store_bytes = store.bytes_used() if self._budget else 0

    @property
    def distribution(self) -> Distribution:
        """Its sampling tables. Whoever asks for them may build or drop some."""
        self._may_have_new_tables = True
        return self._distribution

    @property
    def random(self) -> np.random.Generator:
        """The generator of its draws."""
        return self._random

    @random.setter
    def random(self, random: np.random.Generator) -> None:
        self._packed = None
        self._random = random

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

    def bytes_used(self) -> int:
        """With a budget, it leaves out what an add has begun and not yet made room for."""
        stored = self._store_bytes if self._budget else self.store.bytes_used()
        return stored + self._distribution.bytes_used()

    def commit(self, streams: np.ndarray, *staged: np.ndarray) -> np.ndarray:
        """As `StepStore.commit`, within the budget. Returns the keys."""
        if self.store.commit(streams, *staged) or self._budget and self._weigh() > self._budget:
            self._is_spared = False
            self.compact()
        return streams

    def rewrite(self, keys: np.ndarray, change: StagedChange) -> None:
        """As `StepStore.rewrite`, with all that is derived from the rows."""
        layout, rewrite = self._options.layout, functools.partial(self.store.rewrite, keys, change)
        rewards, discounts = ({*change.leaves} & {*layout.under(name)} for name in _NUMBERS)
        if rewards or discounts:
            self.distribution.empty_caches()
        if discounts:
            self.distribution.forget_gaps_after(keys)
        is_fragmented = self.distribution.judging_anew(rewrite, keys) if discounts else rewrite()
        if is_fragmented or self._budget and self._weigh() > self._budget:
            self.compact()

    def compact(self, inherited: Sequence[Dictionary] = ()) -> None:
        """Wins back dead space, then gives up the oldest steps until `max_bytes` holds."""
        self._packed = None  # It would keep the pages that are dropped.
        self.store.compact()
        self.distribution.compact()
        while self._budget and (used := self._weigh()) > self._budget:
            if self._is_spared or not self.store.evict_to_fit(used, self._budget, inherited):
                self.distribution.keep_latest()
                break
            self.distribution.shrink()
        self._budgeted_table_bytes = self.distribution.bytes_used()

    def has_room_for(self, plan: BatchPlan) -> bool:
        """Whether drawing this view keeps within the budget."""
        return self._budget is None or (
            self.distribution.is_reserved(plan.start_rule, plan.cache_key)
            and self.distribution.bytes_used() <= self._budgeted_table_bytes
        )

    def make_room_for(self, plan: BatchPlan) -> None:
        self.distribution.reserve(plan.start_rule, plan.cache_key)
        self.compact()

    def build_tables(self, plan: BatchPlan) -> None:
        """Builds what drawing this view takes, once room has been made for that."""
        if plan.cache_key:
            self.distribution.build_cache(plan.cache_key)
        self.total_weight(plan)
        self._budgeted_table_bytes = self.distribution.bytes_used()
        self._packed = None

    def total_weight(self, plan: BatchPlan) -> float:
        return self.distribution.total_weight(plan.start_rule)

    def shortage(self, plan: BatchPlan) -> str | None:
        if self.total_weight(plan):
            return None
        lengths = self.steps.lengths()
        longest = f" ({lengths.max():,} in the longest stream)" * (len(lengths) > 1)
        priority = ", starting at a priority above 0" * self._options.is_prioritized
        return f"have {lengths.sum():,} steps{longest}, need {plan.rules.needs}{priority}"

    def select(self, plan: BatchPlan, keys: np.ndarray, chances: np.ndarray | float) -> Selection:
        """Returns the samples that start at these keys, which are starts. Their weights are 1."""
        if plan.cache_key:
            self.distribution.build_cache(plan.cache_key)
        selection, tables = Selection(plan.sample_layout, len(keys)), self.tables()
        headers = selection.headers
        headers["key"], headers["probability"] = keys, chances
        gather(tables.address, plan.reading.address, selection.address, len(keys))
        selection.stores = [tables.frames]
        return selection

    def select_stored(
        self, plan: BatchPlan, streams: np.ndarray | int, firsts: np.ndarray | int
    ) -> Selection:
        """Selects steps or windows as they are stored, whether or not they could be drawn.

        Each item starts at a stream and a position. One of the two may be the same for all.
        """
        cursors = self.steps.rows.cursors
        keys = key_of(streams, firsts, len(cursors))
        plan.checked_size(len(keys))
        oldest, end = cursors["oldest"][streams], cursors["next"][streams]
        is_stored = (oldest <= firsts) & (firsts + plan.rules.width <= end)
        if not is_stored.all():
            raise InvalidArgumentError(self.why_no_start(plan, keys[~is_stored][0]))
        return self.select(plan, keys, 1.0)

    def starts(self, plan: BatchPlan) -> np.ndarray:
        keys = np.empty(len(self.steps), np.int64)
        return keys[: starts.list_starts(self.steps.rows, plan.start_rule, keys)]

    def first_starts(self, plan: BatchPlan, keys: np.ndarray, count: int) -> np.ndarray:
        """The places in `keys` of the first `count` that are starts, or of all that are."""
        reach = count
        while True:
            chances = self.distribution.probabilities(plan.start_rule, keys[:reach])
            numbers = np.flatnonzero(chances >= 0)
            if len(numbers) >= count or reach >= len(keys):
                return numbers[:count]
            reach *= 2

    def why_no_start(self, plan: BatchPlan, key: int) -> str:
        oldest, end = self.steps.bounds()
        stream, position = stream_and_position(key, len(end))
        if position < oldest[stream]:
            return f"key {key} has been evicted"
        if position >= end[stream]:
            return f"key {key} has not been given to any step"
        return f"{plan.view} cannot start at key {key}: it needs the start of {plan.rules.needs}"

    def stats(self, pace: Pace) -> Stats:
        options, rows, steps = self._options, self.steps.rows, len(self.steps)
        return Stats(
            steps=steps,
            capacity=options.capacity,
            num_streams=options.num_streams,
            steps_added=self.counters.steps_before_key_reset + int(rows.cursors["next"].sum()),
            steps_sampled=self.counters.steps_sampled,
            unique_frames=len(self.store.frames),
            frame_references=total(self.store.frames.index, "references"),
            bytes_used=self.bytes_used(),
            bytes_uncompressed=steps * options.layout.sampled_bytes,
            mean_sample_age=self.counters.mean_sample_age,
            max_priority=self.steps.top_priority if rows.priority else 0.0,
            mean_priority=priority_sum.value_of(rows.priority_sum) / max(steps, 1),
            ignored_priority_updates=self.counters.ignored_updates,
            add_wait_seconds=pace.add_wait_seconds,
            sample_wait_seconds=pace.sample_wait_seconds,
            bytes_on_disk=self.store.frames.bytes_on_disk(),
        )

    def frozen(self) -> "State":
        """Returns the steps as they are now, to be read without a lock whatever happens here."""
        return State(self._options, self.store.frozen(), self.random)

    def get_state(self, purpose: Purpose) -> Callable[[], SavedState]:
        """The result does the slow part, and needs no lock."""
        (positions, *rows), pack_frames = (
            self.steps.get_state(),
            self.store.frames.get_state(purpose),
        )
        parts = [positions, self.distribution.get_state(), *rows]
        own: Manifest = {"top_priority": self.steps.top_priority}
        own |= {name: getattr(self.counters, name) for name in _SAVED_COUNTERS}
        own["random"] = samplers.random_state(self.random)

        def finish() -> SavedState:
            store, frames = pack_frames()
            return {"store": store, **own}, [*parts, *frames]

        return finish

    def read_state(self, manifest: Manifest, body: Body) -> Reading:
        """Fills a new state with what `get_state` gave."""
        saved, ours = self._options.check_fit(manifest), self._options.layout
        upgrade = Upgrade(saved, ours) if saved.slots < ours.slots else None
        counts = {"steps_before_key_reset": 0, **manifest}  # Formats 1 and 2 lack that one.
        for name in _SAVED_COUNTERS:
            setattr(self.counters, name, count_in(counts, name))
        self.random = samplers.restored_random(manifest["random"])
        yield from self.steps.read_positions(manifest, body, saved.row_bytes)
        yield from self.distribution.read_state(manifest, body)
        yield from self.steps.read_rows(saved.row_bytes, upgrade.converted if upgrade else None)
        count = 0 if manifest["sampler"] is None else len(self.steps)
        yield (priorities := body.array((count,), np.float64, "priorities"))
        yield from self.store.frames.read_state(manifest["store"], body)
        return lambda: self._fit(manifest, priorities, upgrade)

    def count_on_from(self, cleared: "State") -> None:
        """Takes over the counters of a state that this new one replaces."""
        for name in _SAVED_COUNTERS:
            setattr(self.counters, name, getattr(cleared.counters, name))

    def take_over_from(self, replaced: "State", step_plan: BatchPlan) -> None:
        """Has a stream cut at its next add, if its writer would go on from a step that is gone.

        The cut waits for that add, so that the next draws are still those of the saved buffer.
        """
        restored, live = self.steps.rows.cursors, replaced.steps.rows.cursors
        # Any stream that has had steps may have a writer. A reset of the keys hides which have.
        has_reset_keys = replaced.counters.steps_before_key_reset > 0
        is_cut_pending = live["cuts_next_add"] > 0
        restored["cuts_next_add"] = (live["next"] > 0) | has_reset_keys | is_cut_pending

        # A writer can go on after all, if its episode's newest step is the restored one too.
        is_open = restored["open_start"] < restored["next"]
        was_open = live["open_start"] < live["next"]
        streams = np.flatnonzero(is_open & was_open & ~is_cut_pending)
        if len(streams):
            newest = (state._newest_steps(streams, step_plan) for state in (self, replaced))
            differences = [(one != other).reshape(len(streams), -1) for one, other in zip(*newest)]
            restored["cuts_next_add"][streams] = np.hstack(differences).any(axis=1)

    def _pack_tables(self) -> PackedTables:
        rows, index, distribution = self.steps.rows, self.store.frames.index, self._distribution
        built, listed = distribution.built(), distribution.listed()
        if self._budget and distribution.bytes_used() > self._budgeted_table_bytes:
            listed["follow"] = 0  # Room must be made for them before the next draw.
        # A writer may have added a codec meanwhile, but samples will refer to this index's table.
        frames = self.store.frames.payloads_at(_NO_PAYLOAD_REFS)._replace(table=index.codecs)
        lease = Lease()
        tables = Tables(
            rows=rows,
            frames=index,
            listed=listed,
            trees=distribution.tree_addresses(),
            counters=ctypes.addressof(self.counters),
            random=random_of(self._random),
            is_compiled=not frames.needs_python,
            readers=lease.address,
        )
        packed = TABLES.pack(tables, (self.store, frames, built, self.counters, self._random))
        lease.owner = packed
        return PackedTables(packed.address, lease, frames, rows, index, built)

    def _newest_steps(self, streams: np.ndarray, step_plan: BatchPlan) -> list[np.ndarray]:
        _, end = self.steps.bounds()
        return step_plan.build_leaves(self.select_stored(step_plan, streams, end[streams] - 1))

    def _fit(self, manifest: Manifest, priorities: np.ndarray, upgrade: Upgrade | None) -> None:
        """Checks what was read, and fits it to this buffer's sampler, capacity and budget."""
        self.store.verify()
        if upgrade:
            upgrade.finish(self.store)
            # Vectors that never repeat have grown, which must not cost the snapshot its steps.
            if self._budget and self._weigh() > self._budget:
                self._is_spared = self._budget >= (manifest["max_bytes"] or math.inf)
        saved_steps, had_priorities = len(self.steps), manifest["sampler"] is not None
        if self._options.is_prioritized:
            top = manifest["top_priority"]
            top = limits.real_number("top_priority", top, 0, limits.MAX_PRIORITY)
            given = samplers.checked_priorities(priorities if had_priorities else top, saved_steps)
            self.steps.restore_priorities(given, top)
        elif had_priorities:
            logger.warning("The snapshot's priorities are dropped: the buffer samples uniformly.")
        if self.steps.lengths().max() > self._options.stream_capacity:
            self.store.keep_newest(self._options.stream_capacity)
        self.distribution.shrink(_LARGEST_SPANS)
        self.compact([dictionary for dictionary, *_ in self.store.frames.closed_dictionaries()])
        warn_if_left_out("snapshot", saved_steps, len(self.steps))

    def _weigh(self) -> int:
        self._store_bytes = self.store.bytes_used()
        return self.bytes_used()
