"""What a run of the benchmarks is asked for, and what it finds."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import platform
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import loky

from replay_tf.benchmarks.workloads import GAMES, Case, Workload

Row = dict[str, Any]  # It maps a column's title to a number, a text, a bool or None.
Table = dict[str, Row]

MEAN = "geometric mean"


@dataclasses.dataclass(frozen=True)
class Options:
    """The settings that every suite is given."""

    folder: Path  # It holds the recordings.
    games: tuple[str, ...] = GAMES
    scale: float = 1.0  # It multiplies every count of steps or turns. The targets are stated for 1.
    reverb: bool = False
    quick: bool = False  # A quick run has one peer, and fewer steps and turns.
    clips: tuple[Case, ...] = ()

    @property
    def main_game(self) -> str:
        """The game for suites that use only one."""
        return "seaquest" if "seaquest" in self.games else self.games[0]

    @property
    def turns(self) -> int:
        """How many turns each buffer takes. It shrinks only at scales below a tenth."""
        return min(self.scaled(70, least=1), 5 if self.quick else 7)

    @property
    def colour_steps(self) -> int:
        """How many steps of a simulator are used, and at most how many of a clip."""
        return self.scaled(5_000 if self.quick else 10_000)

    def scaled(self, count: int, least: int = 300) -> int:
        return max(round(count * self.scale), least)

    def case(self, name: str, steps: int) -> Case:
        """Returns steps of a workload, which are recorded now so that no trial runs an emulator."""
        workload = Workload(name, self.folder)
        if workload.recording and not workload.recording.has(steps):
            for total in workload.recording.extend(steps):
                print(f"recording {name}: {total:,} of {steps:,} steps", end="\r", file=sys.stderr)
        return Case(name, workload, steps)


@dataclasses.dataclass
class Report:
    """The tables, targets and notes that the suites have added."""

    tables: dict[str, Table] = dataclasses.field(default_factory=dict)
    targets: list[Row] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def row(self, table: str, name: str, values: Row) -> None:
        """Adds values to a row. The table and the row are made if need be."""
        self.tables.setdefault(table, {}).setdefault(name, {}).update(values)

    def add_means(self, table: str) -> dict[str, float]:
        """Adds and returns a row with the geometric mean of each measured column."""
        columns: dict[str, list[float]] = {}
        for row in self.tables[table].values():
            for column, value in row.items():
                if type(value) in (int, float) and column != "steps":
                    columns.setdefault(column, []).append(value)
        means = {
            column: geometric_mean(own) if all(own) else 0.0 for column, own in columns.items()
        }
        self.row(table, MEAN, means)
        return means

    def at_most(self, name: str, value: float, bound: float) -> None:
        self._add_target(name, value, f"<= {bound:g}", value <= bound)

    def at_least(self, name: str, value: float, bound: float) -> None:
        self._add_target(name, value, f">= {bound:g}", value >= bound)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def has(self, package: str, needed_by: str) -> bool:
        """Returns whether a package is installed, and if not, notes what was skipped for it."""
        is_installed = importlib.util.find_spec(package) is not None
        if not is_installed:
            self.note(f"Skipped {needed_by}: {package} is not installed.")
        return is_installed

    def as_markdown(self) -> str:
        targets = {
            target["name"]: {column: target[column] for column in target if column != "name"}
            for target in self.targets
        }
        tables = {**self.tables, "Targets": targets}
        return "\n\n".join(
            [*(_markdown(title, rows) for title, rows in tables.items() if rows), *self.notes]
        )

    def _add_target(self, name: str, value: float, bound: str, is_met: bool) -> None:
        result = "met" if is_met else "MISSED"
        self.targets.append({"name": name, "measured": value, "target": bound, "result": result})


def machine() -> Row:
    """Returns the system, its cores, and the versions of the libraries that are installed."""
    facts = {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": loky.cpu_count(),
        "python": platform.python_version(),
    }
    for package in ("tensorflow", "tf-agents", "numpy", "numba", "cpprb", "dm-reverb", "ray"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def _markdown(title: str, rows: Table) -> str:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    cells = [["", *columns]]
    cells += [[name, *(_cell(row.get(column)) for column in columns)] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, line, widths)) for line in cells)
    return f"{title}\n\n" + "\n".join(f"| {line} |" for line in lines)


def _cell(value: float | str | None) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:.3g}"
    return value or ""
