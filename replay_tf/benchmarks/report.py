"""What a run of the benchmarks is asked for, and what it finds."""

import dataclasses
import importlib.metadata
import importlib.util
import platform
import sys
from typing import Any

import loky

from replay_tf.benchmarks.clips import Clip
from replay_tf.benchmarks.recordings import Recording
from replay_tf.benchmarks.workloads import GAMES, Workload


@dataclasses.dataclass(frozen=True)
class Options:
    folder: str
    games: tuple[str, ...] = GAMES
    scale: float = 1.0  # Of every count of steps or trials. The targets are stated for 1.
    reverb: bool = False
    quick: bool = False  # One peer, and fewer steps and turns.
    clips: tuple[Clip, ...] = ()

    def scaled(self, count: int, least: int = 300) -> int:
        return max(round(count * self.scale), least)

    def record(self, name: str, steps: int) -> None:
        """Records ahead of the measurements, so that the emulator is no part of them."""
        recording: Recording | None = Workload.in_folder(name, self.folder).recording
        for total in recording.extend(steps) if recording else ():
            print(f"recording {name}: {total:,} of {steps:,} steps", end="\r", file=sys.stderr)

    @property
    def main_game(self) -> str:
        return "seaquest" if "seaquest" in self.games else self.games[0]


@dataclasses.dataclass
class Report:
    tables: dict[str, dict[str, dict[str, Any]]] = dataclasses.field(default_factory=dict)
    targets: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def row(self, table: str, name: str, values: dict[str, Any]) -> None:
        self.tables.setdefault(table, {}).setdefault(name, {}).update(values)

    def at_most(self, name: str, value: float, bound: float) -> None:
        self._target(name, value, f"<= {bound:g}", value <= bound)

    def at_least(self, name: str, value: float, bound: float) -> None:
        self._target(name, value, f">= {bound:g}", value >= bound)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def has(self, package: str, user: str) -> bool:
        """Whether a package is installed. If not, a note says what was left out for it."""
        if importlib.util.find_spec(package) is None:
            self.note(f"Skipped {user}: {package} is not installed.")
            return False
        return True

    def as_markdown(self) -> str:
        targets = {target["name"]: dict(list(target.items())[1:]) for target in self.targets}
        tables = {**self.tables, "Targets": targets}
        return "\n\n".join(
            [*(_markdown(*table) for table in tables.items() if table[1]), *self.notes]
        )

    def _target(self, name: str, value: float, bound: str, is_met: bool) -> None:
        result = "met" if is_met else "MISSED"
        self.targets.append({"name": name, "measured": value, "target": bound, "result": result})


def machine() -> dict[str, Any]:
    versions = {}
    for package in ("tensorflow", "tf-agents", "numpy", "numba", "cpprb", "dm-reverb", "ray"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    system = f"{platform.system()} {platform.machine()}"
    return {
        "system": system,
        "cores": loky.cpu_count(),
        "python": platform.python_version(),
        **versions,
    }


def _markdown(title: str, rows: dict[str, dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    cells = [["", *columns]]
    cells += [[name, *(_text(row.get(column)) for column in columns)] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, line, widths)) for line in cells)
    return f"{title}\n\n" + "\n".join(f"| {line} |" for line in lines)


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:.3g}"
    return "" if value is None else str(value)
