"""Everything in a buffer that a snapshot saves and a restore replaces, and its statistics."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_tf.core.compression.copy_runs import Book
from replay_tf.core.kernels import starts, sums
from replay_tf.core.kernels.blocks import NEXT, OLDEST
from replay_tf.core.kernels.stacks import SOURCE_FIELDS
from replay_tf.core.limiter import Pace
from replay_tf.core.sampling.distribution import Distribution
from replay_tf.core.sampling.plans import Recipe, Selection
from replay_tf.core.sampling.samplers import Sampler
from replay_tf.core.store.step_store import Storage
from replay_tf.core.support import limits

_NEEDS = {
    starts.WINDOW: "{width:,} consecutive step(s) in one stream",
    starts.N_STEP: "{width:,} consecutive steps of one episode, or a finished episode",
    starts.FINISHED_STEP: "a finished episode",
    starts.EPISODE: "a finished episode whose FIRST step is still stored",
}


@dataclasses.dataclass(frozen=True)
class Stats:
    """A buffer's figures at one moment."""

    steps: int
    capacity: int
    num_streams: int
    steps_added: int
    steps_sampled: int  # Items, whatever their view.
    unique_frames: int
    frame_references: int
    bytes_used: int
    bytes_uncompressed: int
    mean_sample_age: float  # Steps that their streams had added since, for the latest batch.
    max_priority: float
    mean_priority: float
    ignored_priority_updates: int
    add_wait_seconds: float
    sample_wait_seconds: float

    @classmethod
    def total(cls, parts: "list[Stats]", capacity: int, num_streams: int) -> "Stats":
        """Of several shards together."""
        names = [field.name for field in dataclasses.fields(cls)]
        totals: dict[str, Any] = {
            name: sum(getattr(part, name) for part in parts) for name in names
        }
        for name in ("mean_sample_age", "mean_priority"):
            totals[name] = sum(getattr(part, name) * part.steps for part in parts) / max(
                totals["steps"], 1
            )
        top = max((part.max_priority for part in parts), default=0.0)
        return cls(
            **{**totals, "max_priority": top, "capacity": capacity, "num_streams": num_streams}
        )

    def summary(self) -> str:
        used, plain = map(limits.readable_bytes, (self.bytes_used, self.bytes_uncompressed))
        return (
            f"{self.steps:,} of {self.capacity:,} steps, {self.num_streams:,} stream(s), "
            f"{self.unique_frames:,} unique frames, {used} for {plain}"
        )


class Contents:
    """Not thread-safe."""

    def __init__(
        self,
        storage: Storage,
        sampler: Sampler,
        random: np.random.Generator,
        spans: np.ndarray | None = None,
    ) -> None:
        self.storage, self.random = storage, random
        self.distribution = Distribution(storage.steps, sampler, spans)
        self.batches_drawn = self.steps_sampled = self.ignored_updates = 0
        self._latest_draw: tuple[np.ndarray, np.ndarray] | None = None
        self._budget = storage.shape.max_bytes
        self._budgeted_table_bytes = 0
        self._storage_bytes = storage.bytes_used() if self._budget else 0

    def bytes_used(self) -> int:
        """With a budget, it leaves out what an add has begun and not yet made room for."""
        stored = self._storage_bytes if self._budget else self.storage.bytes_used()
        return stored + self.distribution.bytes_used()

    def commit(self, stream: int, *parcel: np.ndarray) -> np.ndarray:
        """As `Storage.commit`, within the budget."""
        keys, is_untidy = self.storage.commit(stream, *parcel)
        if is_untidy or self._budget and self._weigh() > self._budget:
            self.tidy()
        return keys

    def tidy(self, inherited: Sequence[Book] = ()) -> None:
        """Wins back dead space, then gives up the oldest steps until `max_bytes` holds."""
        self.storage.tidy()
        self.distribution.tidy()
        while self._budget and (used := self._weigh()) > self._budget:
            if not self.storage.shed(used, self._budget, inherited):
                self.distribution.keep_latest()
                break
            self.distribution.shrink()
        self._budgeted_table_bytes = self.distribution.bytes_used()

    def has_room_for(self, recipe: Recipe) -> bool:
        """Whether drawing this view keeps within the budget."""
        return self._budget is None or (
            self.distribution.is_reserved(recipe.kind, recipe.width, recipe.gamma)
            and self.distribution.bytes_used() <= self._budgeted_table_bytes
        )

    def make_room_for(self, recipe: Recipe) -> None:
        self.distribution.reserve(recipe.kind, recipe.width, recipe.gamma)
        self.tidy()

    def mass(self, recipe: Recipe) -> float:
        return self.distribution.mass(recipe.kind, recipe.width)

    def shortage(self, recipe: Recipe) -> str | None:
        """Why nothing can be drawn for this view, if that is so."""
        if self.mass(recipe):
            return None
        lengths = self.storage.steps.lengths()
        have = f"{lengths.sum():,} steps"
        if len(lengths) > 1:
            have += f" ({lengths.max():,} in the longest stream)"
        need = _NEEDS[recipe.kind].format(width=recipe.width)
        if self.storage.steps.rows.priority:
            need += ", starting at a priority above 0"
        return f"have {have}, need {need}"

    def draw(self, recipe: Recipe, fractions: np.ndarray) -> Selection | None:
        """The starts at these fractions of the total mass, unless there is none."""
        drawn = self.distribution.draw(recipe.kind, recipe.width, fractions)
        if drawn is None:
            return None
        self.batches_drawn += 1
        self.steps_sampled += len(fractions)
        self._latest_draw = drawn[0].copy(), self.storage.steps.rows.cursors[:, NEXT].copy()
        return self.select(recipe, *drawn)

    def select(self, recipe: Recipe, keys: np.ndarray, probabilities: np.ndarray) -> Selection:
        """For keys that are starts."""
        table, holdings = self.storage.steps.rows, self.storage.frames.holdings
        copies = np.zeros((len(keys), recipe.width, table.row_bytes), np.uint8)
        lengths = np.empty(len(keys), np.int64)
        sources = np.empty((len(keys), recipe.frame_times, table.slots, SOURCE_FIELDS), np.int64)
        has_codecs = starts.gather(
            table, holdings.index, recipe.kind, keys, copies, lengths, sources
        )
        returns = []
        if recipe.gamma is not None:
            returns = self.distribution.returns(self.storage.shape.layout, recipe.gamma, keys)
        schemes = holdings.schemes if has_codecs else None
        return Selection(
            keys,
            probabilities,
            copies,
            lengths,
            returns,
            sources,
            schemes,
            holdings,
            self.batches_drawn,
        )

    def starts(self, recipe: Recipe) -> np.ndarray:
        keys = np.empty(len(self.storage.steps), np.int64)
        return keys[: starts.list_starts(self.storage.steps.rows, recipe.kind, recipe.width, keys)]

    def why_no_start(self, recipe: Recipe, keys: np.ndarray) -> str | None:
        """What is wrong with the first of `keys` that the view cannot start from, if any."""
        table = self.storage.steps.rows
        bad = starts.find_non_start(table, recipe.kind, recipe.width, keys)
        if bad < 0:
            return None
        position, stream = divmod(keys[bad], len(table.cursors))
        if position < table.cursors[stream, OLDEST]:
            return f"key {keys[bad]} has been evicted"
        if position >= table.cursors[stream, NEXT]:
            return f"key {keys[bad]} has not been given to any step"
        need = _NEEDS[recipe.kind].format(width=recipe.width)
        return f"{recipe.view} cannot start at key {keys[bad]}: it needs the start of {need}"

    def stats(self, pace: Pace) -> Stats:
        storage, shape, table = self.storage, self.storage.shape, self.storage.steps.rows
        age = 0.0
        if self._latest_draw is not None:
            keys, ends = self._latest_draw
            age = float(np.mean(ends[keys % shape.streams] - 1 - keys // shape.streams))
        steps = len(storage.steps)
        return Stats(
            steps=steps,
            capacity=shape.capacity,
            num_streams=shape.streams,
            steps_added=int(table.cursors[:, NEXT].sum()),
            steps_sampled=self.steps_sampled,
            unique_frames=len(storage.frames),
            frame_references=storage.frames.references,
            bytes_used=self.bytes_used(),
            bytes_uncompressed=steps
            * sum(leaf.sampled_spec.nbytes for leaf in shape.layout.leaves),
            mean_sample_age=age,
            max_priority=float(table.top_priority[0]) if table.priority else 0.0,
            mean_priority=sums.value_of(table.priority_sum) / max(steps, 1),
            ignored_priority_updates=self.ignored_updates,
            add_wait_seconds=pace.add_wait_seconds,
            sample_wait_seconds=pace.sample_wait_seconds,
        )

    def _weigh(self) -> int:
        self._storage_bytes = self.storage.bytes_used()
        return self.bytes_used()
