"""All that a snapshot of tables saves, and that a restore replaces at once."""

import json
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from replay_tf.core.errors import InvalidArgumentError, SnapshotError, nearest
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.snapshots.saving import Body, Manifest, Part, Reading, count_in, damaged
from replay_tf.core.spec.layout import Layout
from replay_tf.core.tables.item_layouts import Column, ItemLayout
from replay_tf.core.tables.step_kernels import SPAN, release_spans
from replay_tf.core.tables.steps import SharedSteps
from replay_tf.core.tables.table import ItemTable, TableSettings

_Table = TypeVar("_Table")


def table_named(name: str, tables: Mapping[str, _Table]) -> _Table:
    """Returns one of some tables, or raises `InvalidArgumentError` for an unknown name."""
    if not isinstance(name, str) or name not in tables:
        meant = nearest(name, tables)
        raise InvalidArgumentError(f"there is no table {name!r}; did you mean {meant!r}?")
    return tables[name]


class Contents:
    """The tables of one server, and the steps that they share. It is not thread-safe.

    Attributes:
        clock: An int64 that counts up whenever a step or an item needs a time of its own.
        steps: The steps of all the items and writers.
        tables: The tables, by name.
        item_layouts: Every distinct layout of items so far. Items refer to them by number.
    """

    def __init__(
        self,
        settings: Sequence[TableSettings],
        allocator: PageAllocator,
        random: np.random.Generator,
    ) -> None:
        self.clock = np.zeros(1, np.int64)
        self.steps = SharedSteps(allocator, self.clock)
        self.tables = {
            one.name: ItemTable(one, self.clock, int(random.integers(1 << 61))) for one in settings
        }
        self.item_layouts: list[ItemLayout] = []
        self._item_layout_numbers: dict[ItemLayout, int] = {}

    def table(self, name: str) -> ItemTable:
        return table_named(name, self.tables)

    def item_layout_number(self, layout: ItemLayout) -> int:
        """Returns the place of a layout in `item_layouts`, adding it if it is new."""
        number = self._item_layout_numbers.get(layout)
        if number is None:
            number = len(self._item_layout_numbers)
            self.item_layouts[number:] = [layout]  # An interrupted call may have left one there.
            self._item_layout_numbers[layout] = number
        return number

    def get_state(self) -> tuple[Manifest, list[Part]]:
        """Returns all but the state of the frame store, which follows it in a snapshot."""
        tables, cells = zip(*(table.get_state() for table in self.tables.values()))
        layouts = f"[{self.steps.layouts_as_json()}, {json.dumps(self.item_layouts)}]".encode()
        writers_spans = self.steps.writers_spans()
        manifest = {
            "tables": list(tables),
            "clock": self.clock.item(),
            "form_bytes": len(layouts),
            "writers": len(writers_spans),
        }
        return manifest, [Part(len(layouts), [layouts]), Part.of(writers_spans), *cells]

    def read_state(self, manifest: Manifest, body: Body) -> Reading[None]:
        """Fills new contents from a snapshot, frame store and all, and verifies them."""
        names = [table["name"] for table in manifest["tables"]]
        if len(set(names)) < len(names):
            raise damaged("it holds a table twice")
        if unknown := [name for name in names if name not in self.tables]:
            raise SnapshotError(
                f"the snapshot has the table {unknown[0]!r:.80}, but the server has only "
                f"{list(self.tables)}"
            )
        self.clock[0] = count_in(manifest, "clock")
        layouts = body.array((count_in(manifest, "form_bytes"),), np.uint8, "layouts")
        writers_spans = body.array((count_in(manifest, "writers"),), SPAN, "writers' steps")
        yield from (layouts, writers_spans)
        for saved in manifest["tables"]:
            yield from self.tables[saved["name"]].read_state(saved, body)
        frames = self.steps.frames
        yield from frames.read_state(manifest["store"], body)
        yield from body.verify_checksum()

        step_layouts, item_layouts = json.loads(layouts.tobytes())
        numbers = [self.steps.layout_number(Layout.from_dict(one)) for one in step_layouts]
        for saved_number, saved_columns in item_layouts:
            number = numbers[saved_number]
            columns = [Column.from_json(one, self.steps.layouts[number]) for one in saved_columns]
            self.item_layout_number((number, tuple(columns)))
        references, sizes = self.steps.count_references(self.all_spans(writers_spans))
        frames.verify(references, sizes)
        for table in self.tables.values():
            self._check_against_signature(table)
        release_spans(frames.index, writers_spans)  # Those writers are gone.
        for table in self.tables.values():
            table.resume(frames.index)
        self.steps.compact()

    def all_spans(self, writers_spans: np.ndarray) -> np.ndarray:
        """Checks that the items fit their layouts, and returns their spans after the writers'."""
        step_layouts = np.array([number for number, _ in self.item_layouts])
        shortest = [max(map(Column.shortest_span, columns)) for _, columns in self.item_layouts]
        items = np.concatenate([table.items() for table in self.tables.values()])
        layouts = items["layout"]
        if (layouts < 0).any() or (items["length"] < np.array(shortest)[layouts]).any():
            raise damaged("an item does not fit its layout")
        spans = np.rec.fromarrays(
            [items["last_step"], items["length"], step_layouts[layouts]], SPAN
        )
        return np.concatenate([writers_spans, spans], dtype=SPAN)

    def _check_against_signature(self, table: ItemTable) -> None:
        items = table.items()
        for number in np.unique(items["layout"]):
            step_layout, columns = self.item_layouts[number]
            layout = self.steps.layouts[step_layout]
            for length in np.unique(items["length"][items["layout"] == number]).tolist():
                table.settings.signature.check_restored(layout, columns, length)
