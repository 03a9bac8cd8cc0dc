"""All that a snapshot of tables saves, and that a restore replaces whole."""

import json
from collections.abc import Sequence

import numpy as np

from replay_tf.core.errors import InvalidArgumentError, SnapshotError, nearest
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.snapshots.saving import Body, Manifest, Part, Reading, count_in, damaged
from replay_tf.core.spec.layout import Layout
from replay_tf.core.tables import chains
from replay_tf.core.tables.chains import SPAN
from replay_tf.core.tables.item_layouts import Column, Columns
from replay_tf.core.tables.steps import Kind, SharedSteps
from replay_tf.core.tables.table import ItemTable, Settings


class Contents:
    """Not thread-safe."""

    def __init__(
        self, settings: Sequence[Settings], allocator: PageAllocator, random: np.random.Generator
    ) -> None:
        self._clock = np.zeros(1, np.int64)
        self.steps = SharedSteps(allocator, self._clock)
        self.tables = {
            one.name: ItemTable(one, self._clock, int(random.integers(1 << 61))) for one in settings
        }
        self.forms: list[tuple[Kind, Columns]] = []
        self._form_numbers: dict[tuple[Kind, Columns], int] = {}

    def table(self, name: str) -> ItemTable:
        if not isinstance(name, str) or name not in self.tables:
            meant = nearest(name, self.tables)
            raise InvalidArgumentError(f"there is no table {name!r}; did you mean {meant!r}?")
        return self.tables[name]

    def number_of(self, form: tuple[Kind, Columns]) -> int:
        if (number := self._form_numbers.get(form)) is None:
            self.forms.append(form)
            number = self._form_numbers[form] = len(self.forms) - 1
        return number

    def get_state(self) -> tuple[Manifest, list[Part]]:
        """All but the frame store, which is last."""
        tables, items = zip(*(table.get_state() for table in self.tables.values()))
        forms = json.dumps([(kind.number, columns) for kind, columns in self.forms])
        text, held = f"[{self.steps.descriptions()}, {forms}]".encode(), self.steps.held_spans()
        own = {"clock": self._clock.item(), "form_bytes": len(text), "writers": len(held)}
        return {"tables": list(tables), **own}, [Part(len(text), [text]), Part.of(held), *items]

    def take_over(self, old: "Contents") -> None:
        """Its writers go on here, and no key that it has given is given again."""
        self._clock[0] = max(self._clock.item(), old._clock.item())
        self.steps.take_over(old.steps)

    def read_state(self, manifest: Manifest, body: Body) -> Reading[None]:
        """Fills new contents with what was captured."""
        names = [table["name"] for table in manifest["tables"]]
        if len(set(names)) < len(names):
            raise damaged("it holds a table twice")
        if strays := [name for name in names if name not in self.tables]:
            raise SnapshotError(
                f"the snapshot has the table {strays[0]!r:.80}, but the server has only "
                f"{list(self.tables)}"
            )
        self._clock[0] = count_in(manifest, "clock")
        yield (text := body.array((count_in(manifest, "form_bytes"),), np.uint8, "forms"))
        yield (held := body.array((count_in(manifest, "writers"),), SPAN, "writers' steps"))
        resumers = []
        for table in manifest["tables"]:
            resumers.append((yield from self.tables[table["name"]].read_state(table, body)))
        yield from self.steps.frames.read_state(manifest["store"], body)
        yield from body.verify_checksum()

        layouts, forms = json.loads(text.tobytes())
        kinds = [self.steps.kind_of(Layout.from_dict(layout)) for layout in layouts]
        for number, columns in forms:
            layout = (kind := kinds[number]).layout
            self.number_of((kind, tuple(Column.from_dict(one, layout) for one in columns)))
        self.steps.frames.verify(*self.steps.count_references(self._spans(held)))
        self._check_signatures()
        chains.release_spans(self.steps.frames.index, held)  # Those writers are gone.
        for resume in resumers:
            resume(self.steps.frames.index)
        self.steps.compact()

    def check_invariants(self) -> None:
        references, _ = self.steps.count_references(self._spans(self.steps.held_spans()))
        self.steps.frames.check_invariants(references)
        for table in self.tables.values():
            table.check_invariants()

    def _check_signatures(self) -> None:
        for table in self.tables.values():
            items = table.items[table.items["length"] > 0]
            for form in np.unique(items["form"]):
                kind, columns = self.forms[form]
                for length in np.unique(items["length"][items["form"] == form]).tolist():
                    table.settings.check_restored(kind.layout, columns, length)

    def _spans(self, held: np.ndarray) -> np.ndarray:
        """Those of all the items, after these."""
        kinds = np.array([kind.number for kind, _ in self.forms])
        shortest = np.array([max(map(Column.shortest_span, columns)) for _, columns in self.forms])
        parts = [held]
        for table in self.tables.values():
            items = table.items[table.items["length"] > 0]
            forms = items["form"]
            if (forms < 0).any() or (items["length"] < shortest[forms]).any():
                raise damaged("an item does not fit its form")
            parts.append(spans := np.empty(len(items), SPAN))
            spans["last"], spans["length"] = items["last"], items["length"]
            spans["kind"] = kinds[forms]
        return np.concatenate(parts)
