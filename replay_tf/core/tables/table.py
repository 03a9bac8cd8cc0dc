"""One table: its settings, and its items."""

import math
import sys
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core import limits, memory
from replay_tf.core.errors import InvalidArgumentError, SnapshotError, logger
from replay_tf.core.frames.index_kernels import Index
from replay_tf.core.sampling.sum_tree import levels_over
from replay_tf.core.snapshots.saving import Body, Manifest, Part, count_in, damaged
from replay_tf.core.tables import changes
from replay_tf.core.tables.changes import COUNTS, ITEM, RULES, Table
from replay_tf.core.tables.item_layouts import Check, accept
from replay_tf.core.tables.selectors import PRIORITIZED, RANDOM

NO_BOUND = sys.float_info.max
_SAVED_COUNTS = "inserts", "samples", "unique_samples", "random"
_FEWEST_CELLS = 64


class Pacing(NamedTuple):
    """Inserts times `samples_per_insert`, less samples, must stay from `min_diff` to `max_diff`.

    But below `min_size` items, every insert is let through, and no sample.
    """

    samples_per_insert: float
    min_size: int
    min_diff: float
    max_diff: float

    def samples_to_balance(self, inserts: int) -> int:
        """0 if the inserts are in range, as a queue's are. Else enough to let both sides go."""
        earned = inserts * self.samples_per_insert
        if earned <= self.max_diff:
            return 0
        return math.ceil(min(earned - (max(self.min_diff, 0) + self.max_diff) / 2, 2.0**62))


class Settings(NamedTuple):
    name: str
    max_size: int
    max_times_sampled: int  # 0 is no limit.
    pacing: Pacing
    sampler: tuple[int, float]  # A selector's kind, and its exponent.
    remover: tuple[int, float]
    fields: tuple[str, ...] = ()  # The paths of the signature's leaves, if it has a signature.
    check_restored: Check = accept  # It refuses a snapshot's item that the signature rules out.

    @property
    def has_samples_to_spare(self) -> bool:
        """Whether one reader may draw ahead, without repeating itself or starving another."""
        is_rationed = self.max_times_sampled or self.pacing.min_diff > -NO_BOUND
        return self.sampler[0] in RANDOM and not is_rationed

    def check_saved_fields(self, saved: list[str] | None) -> None:
        """An item's arrays have only an order, so other names would give them other meanings."""
        if saved and self.fields and list(self.fields) != saved:
            raise SnapshotError(
                f"the table {self.name!r} was saved with the fields {saved!r:.1000}, but its "
                f"signature now has {list(self.fields)}"
            )

    def check_priority(self, priority: float) -> None:
        is_weighed = self.sampler[0] == PRIORITIZED or self.remover[0] == PRIORITIZED
        least, most = (0, limits.MAX_PRIORITY) if is_weighed else (-math.inf, math.inf)
        if not least <= priority <= most:
            raise InvalidArgumentError(
                f"a priority in the table {self.name!r} must be a number from {least:g} to "
                f"{most:g}; got {priority}"
            )

    def check_priorities(self, priorities: np.ndarray) -> None:
        for extreme in (priorities.min(initial=0), priorities.max(initial=0)):
            self.check_priority(extreme)


class ItemTable:
    """Not thread-safe."""

    def __init__(self, settings: Settings, clock: np.ndarray, seed: int) -> None:
        self.settings = settings
        sizes, selectors = settings[1:3], (*settings.sampler, *settings.remover)
        rules, counts = (
            np.array([(*sizes, *settings.pacing, *selectors)], RULES),
            np.zeros(1, COUNTS),
        )
        self.rules, self.counts = rules[0], counts[0]  # Views.
        self.counts["random"] = seed
        self._unchanging = rules, counts, clock, np.zeros(1), np.zeros(1, np.int64)
        self._lay_out(np.zeros(0, ITEM))

    @property
    def items(self) -> np.ndarray:
        """Of every cell that has been issued."""
        return Table(*self.fields).items[: self.counts["cells_issued"]]

    def create(self, index: Index, last: int, length: int, form: int, priority: float) -> int:
        """Returns the item's key if it has to wait, and else 0."""
        arguments = index[:], last, length, form, priority
        while (key := changes.create(self.fields, *arguments)) == changes.FULL:
            self._lay_out(self.items)
        return key

    def is_waiting(self, key: int) -> bool:
        cell = changes.cell_with(self.items, key)
        return cell >= 0 and not self.items["updated"][cell]

    def why_no_sample(self) -> str:
        (name, *_), (ratio, min_size, min_diff, _) = self.settings, self.settings.pacing
        if (size := self.counts["size"]) < min_size:
            return f"the table {name!r} has {size:,} items, and needs {min_size:,}"
        needed = math.ceil((self.counts["samples"] + 1 + min_diff) / ratio)
        return (
            f"the table {name!r} has had {self.counts['inserts']:,} inserts, and needs {needed:,}"
        )

    def get_state(self) -> tuple[Manifest, Part]:
        counts = {name: int(self.counts[name]) for name in (*_SAVED_COUNTS, "cells_issued")}
        own = {"name": self.settings.name, "pacing": list(self.settings.pacing), **counts}
        if self.settings.fields:
            own["fields"] = list(self.settings.fields)
        return own, Part.of(self.items.view(np.uint8).copy())  # Faster than field by field.

    def read_state(self, manifest: Manifest, body: Body) -> Generator[np.ndarray, None, Callable]:
        """Into a new table. Give the result the index, once the items' steps are verified."""
        self.settings.check_saved_fields(manifest.get("fields"))
        yield (items := body.array((count_in(manifest, "cells_issued"),), ITEM, "items"))
        is_vacant, is_in = items["length"] == 0, _is_in(items)
        numbers = (items[name] for name in ("length", "created", "updated", "times_sampled"))
        if any((column < 0).any() for column in numbers) or (is_vacant & is_in).any():
            raise damaged("an item is malformed")
        self.settings.check_priorities(items["priority"][~is_vacant])
        for name in _SAVED_COUNTS:
            self.counts[name] = count_in(manifest, name)
        self.counts["cells_issued"] = len(items)
        self.counts["size"] = size = np.count_nonzero(is_in)
        if manifest["pacing"] != list(self.settings.pacing):  # Its balance could block for good.
            self.counts["inserts"] = kept = min(size, self.settings.max_size)
            self.counts["samples"] = self.settings.pacing.samples_to_balance(kept)
        self._lay_out(items)

        def resume(index: Index) -> None:
            waiting = np.flatnonzero(~(is_vacant | is_in))
            waiting = waiting[np.argsort(items["created"][waiting])]
            changes.resume(self.fields, index[:], np.flatnonzero(is_vacant), waiting)
            if size > self.settings.max_size:
                message = "The snapshot's table %r holds %d items; its remover has left %d."
                logger.warning(message, self.settings.name, size, self.settings.max_size)

        return resume

    def check_invariants(self) -> None:
        table, items = Table(*self.fields), self.items
        assert np.count_nonzero(items["updated"]) == self.counts["size"] <= self.settings.max_size
        changes.plant(table._replace(nodes=(nodes := np.zeros_like(table.nodes)))[:])
        assert np.array_equal(nodes, table.nodes), "a stale tree"
        is_vacant = items["length"] == 0
        for first, is_listed in ("vacant", is_vacant), ("waiting", ~is_vacant & ~_is_in(items)):
            listed, link = [], self.counts[f"first_{first}"]
            while link:
                listed.append(link - 1)
                link = items["next"][link - 1]
            assert sorted(listed) == np.flatnonzero(is_listed).tolist(), f"wrong {first} cells"

    def _lay_out(self, items: np.ndarray) -> None:
        """With room for more than these, which takes no memory until it is used."""
        limits.whole_number("the number of items in a table", len(items), 0, 2 * limits.MAX_ITEMS)
        cells = min(max(2 * len(items), _FEWEST_CELLS), 2 * limits.MAX_ITEMS + 1)
        levels = levels_over(cells)
        nodes = memory.lazy_zeros((2, int(levels[-1]) + 1), np.float64)
        fields: Any = (memory.grown(items, cells, len(items)), nodes, levels, *self._unchanging)
        changes.plant(fields)
        self.fields: tuple = fields  # A `Table`, as kernels take it.


def _is_in(items: np.ndarray) -> np.ndarray:
    return items["updated"] != 0
