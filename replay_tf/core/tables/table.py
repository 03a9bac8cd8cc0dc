"""One table: its settings, and its items."""

import contextlib
import math
import sys
from typing import NamedTuple

import numpy as np

from replay_tf.core import limits, memory
from replay_tf.core.errors import InvalidArgumentError, SnapshotError, logger
from replay_tf.core.frames.index_kernels import Index
from replay_tf.core.jit.decorators import Record
from replay_tf.core.limiting import arithmetic
from replay_tf.core.sampling.sum_tree import levels_over
from replay_tf.core.snapshots.saving import Body, Manifest, Part, Reading, count_in, damaged
from replay_tf.core.spec.layout import Layout
from replay_tf.core.tables import table_kernels
from replay_tf.core.tables.item_layouts import Columns, ItemCheck, accept_any
from replay_tf.core.tables.selectors import PRIORITIZED, Selector
from replay_tf.core.tables.table_kernels import ITEM, OUT_OF_CELLS, TABLE_STATE, TableArrays

NO_BOUND = sys.float_info.max
_SAVED_COUNTS = "inserts", "samples", "unique_samples", "random", "cells_issued"
_FEWEST_CELLS = 64


class LimiterSettings(NamedTuple):
    """The settings of a table's rate limiter, which `limiting.arithmetic` explains."""

    samples_per_insert: float
    min_size: int
    min_diff: float
    max_diff: float


class Signature(NamedTuple):
    """What a table demands of its items. The default demands nothing."""

    fields: tuple[str, ...] = ()  # The paths of its leaves.
    check_item: ItemCheck = accept_any
    check_step: ItemCheck = accept_any  # For `Client.insert`, whose specs have no time axis.

    def check_restored(self, layout: Layout, columns: Columns, length: int) -> None:
        """Raises unless a writer or `Client.insert` could have put such an item in the table."""
        if length == 1:
            with contextlib.suppress(InvalidArgumentError):
                return self.check_step(layout, columns, length)
        return self.check_item(layout, columns, length)


class TableSettings(NamedTuple):
    """A table's definition, which has been checked."""

    name: str
    sampler: Selector
    remover: Selector
    max_size: int
    max_times_sampled: int  # 0 is no limit.
    limiter: LimiterSettings
    signature: Signature

    def check_priority(self, priority: float) -> None:
        is_weight = PRIORITIZED in (self.sampler.kind, self.remover.kind)
        least, most = (0, limits.MAX_PRIORITY) if is_weight else (-math.inf, math.inf)
        if not least <= priority <= most:
            raise InvalidArgumentError(
                f"a priority in the table {self.name!r} must be a number from {least:g} to "
                f"{most:g}; got {priority}"
            )

    def check_priorities(self, priorities: np.ndarray) -> None:
        self.check_priority(priorities.min(initial=0))
        self.check_priority(priorities.max(initial=0))


class ItemTable:
    """The items of one table, which `table_kernels` change. It is not thread-safe.

    Attributes:
        settings: The table's definition.
        state: A view of its TABLE_STATE.
        arrays: Its `TableArrays` as a plain tuple. They are replaced whenever the table grows.
    """

    def __init__(self, settings: TableSettings, clock: np.ndarray, seed: int) -> None:
        self.settings = settings
        self._clock = clock
        self._state_array = np.zeros(1, TABLE_STATE)
        self.state: Record = self._state_array.view((np.record, TABLE_STATE))[0]
        initial = dict(
            settings.limiter._asdict(),
            max_size=settings.max_size,
            max_times_sampled=settings.max_times_sampled,
            sampler=settings.sampler.kind,
            sampler_exponent=settings.sampler.priority_exponent,
            remover=settings.remover.kind,
            remover_exponent=settings.remover.priority_exponent,
            random=seed,
        )
        for field, value in initial.items():
            self.state[field] = value
        self._allocate(np.zeros(0, ITEM))

    @property
    def cells(self) -> np.ndarray:
        """Returns a view of every cell that has been used."""
        return TableArrays(*self.arrays).items[: self.state["cells_issued"]]

    def items(self) -> np.ndarray:
        """Returns a copy of the items, including those that wait."""
        return self.cells[self.cells["length"] > 0]

    def create_item(
        self, index: Index, last_step: int, length: int, layout: int, priority: float
    ) -> int:
        """Adds an item. Returns its key if it has to wait for the rate limiter, and else 0."""
        key = table_kernels.create_item(self.arrays, index[:], last_step, length, layout, priority)
        if key == OUT_OF_CELLS:
            self._allocate(self.cells)
            return self.create_item(index, last_step, length, layout, priority)
        return key

    def is_waiting(self, key: int) -> bool:
        cells = self.cells
        cell = table_kernels.find_cell(cells, key)
        return cell >= 0 and not cells["updated_at"][cell]

    def why_no_sample(self) -> str | None:
        """Returns what the rate limiter needs before it allows a sample, or None if it does now."""
        if table_kernels.preview_sample(self.arrays):
            return None
        table = f"the table {self.settings.name!r}"
        limiter, state = self.settings.limiter, self.state
        if state["num_items"] < limiter.min_size:
            return f"{table} has {state['num_items']:,} items, and needs {limiter.min_size:,}"
        needed = math.ceil((state["samples"] + 1 + limiter.min_diff) / limiter.samples_per_insert)
        return f"{table} has had {state['inserts']:,} inserts, and needs {needed:,}"

    def get_state(self) -> tuple[Manifest, Part]:
        manifest: Manifest = {"name": self.settings.name, "pacing": list(self.settings.limiter)}
        manifest |= {name: int(self.state[name]) for name in _SAVED_COUNTS}
        if self.settings.signature.fields:
            manifest["fields"] = list(self.settings.signature.fields)
        # Copying bytes is faster than copying records, which goes field by field.
        return manifest, Part.of(self.cells.view(np.uint8).copy())

    def read_state(self, manifest: Manifest, body: Body) -> Reading[None]:
        """Fills a new table. Call `resume` once the items' steps have been read and verified."""
        # An item's arrays have only an order, so other names would give them other meanings.
        saved_fields, fields = manifest.get("fields"), list(self.settings.signature.fields)
        if saved_fields and fields and saved_fields != fields:
            raise SnapshotError(
                f"the table {self.settings.name!r} was saved with the fields "
                f"{saved_fields!r:.1000}, but its signature now has {fields}"
            )
        cells = body.array((count_in(manifest, "cells_issued"),), ITEM, "items")
        yield cells
        is_vacant = cells["length"] == 0
        numbers = (cells[name] for name in ("length", "created_at", "updated_at", "times_sampled"))
        if any((column < 0).any() for column in numbers) or cells["updated_at"][is_vacant].any():
            raise damaged("an item is malformed")
        self.settings.check_priorities(cells["priority"][~is_vacant])
        for name in _SAVED_COUNTS:
            self.state[name] = count_in(manifest, name)
        self.state.num_items = np.count_nonzero(cells["updated_at"])
        if manifest["pacing"] != list(self.settings.limiter):
            self._restart_limiter()
        self._allocate(cells)

    def resume(self, index: Index) -> None:
        """Makes a restored table ready for use, under its present settings."""
        if self.state.num_items > self.settings.max_size:
            message = "The snapshot's table %r holds %d items; its remover has left %d."
            logger.warning(message, self.settings.name, self.state.num_items, self.state.max_size)
        vacant = np.flatnonzero(self.cells["length"] == 0)
        waiting = np.flatnonzero((self.cells["length"] > 0) & (self.cells["updated_at"] == 0))
        oldest_first = waiting[np.argsort(self.cells["created_at"][waiting])]
        table_kernels.resume(TableArrays(*self.arrays), index, vacant, oldest_first)

    def _restart_limiter(self) -> None:
        """Replaces counts that were made under other settings, and so could block for good."""
        state = self.state
        state.inserts = min(state.num_items, state.max_size)
        state.samples = 0
        if not arithmetic.may_insert(state, 0):
            # In the middle of its range, the balance lets both sides go on.
            middle = (max(state.min_diff, 0) + state.max_diff) / 2
            state.samples = math.ceil(min(arithmetic.balance(state, 0) - middle, 2.0**62))

    def _allocate(self, cells: np.ndarray) -> None:
        """Makes arrays with room for these cells and more, which take no memory until used."""
        limits.whole_number("the number of items in a table", len(cells), 0, 2 * limits.MAX_ITEMS)
        capacity = min(max(2 * len(cells), _FEWEST_CELLS), 2 * limits.MAX_ITEMS + 1)
        levels = levels_over(capacity)
        arrays = TableArrays(
            items=memory.grown(cells, capacity, len(cells)),
            state=self._state_array,
            clock=self._clock,
            nodes=memory.lazy_zeros((2, int(levels[-1]) + 1), np.float64),
            levels=levels,
            search_fraction=np.zeros(1),
            search_leaf=np.zeros(1, np.int64),
        )
        table_kernels.rebuild_trees(arrays)
        self.arrays: tuple = tuple(arrays)
