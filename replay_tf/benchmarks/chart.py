"""Draws the README's chart: memory and traced speed, on Atari and in colour."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replay_tf.benchmarks import tables
from replay_tf.benchmarks.report import MEAN, Report, Table
from replay_tf.benchmarks.trials import TRACED, reading


class _Series(NamedTuple):
    label: str
    column: str
    colour: str


_RED, _PALE_RED, _BLUE, _PALE_BLUE = "#d1495b", "#eda6af", "#47677f", "#b9c6d0"
_MEMORY = [
    _Series("replay_tf", tables.RESIDENT, _RED),
    _Series("a PNG a step", tables.PNG, _BLUE),
    _Series("uncompressed", tables.UNCOMPRESSED, _PALE_BLUE),
]
_SPEED = [
    _Series("batches of 32", tables.over_uniform(reading(TRACED, 32)), _PALE_RED),
    _Series("batches of 256", tables.over_uniform(reading(TRACED, 256)), _RED),
]
_TITLES = {"walker_walk": "DeepMind Control", "crafter": "Crafter", "health_gathering": "ViZDoom"}


def draw(report: Report, path: Path) -> None:
    """Draws the mean of the games and each colour workload, if the report has any of them."""
    rows = _rows_to_draw(report.tables)
    if not rows or not report.has("matplotlib", "the chart"):
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.45 * len(rows)), dpi=130, layout="constrained")
    memory, speed = figure.subplots(1, 2, sharey=True, gridspec_kw={"wspace": 0.08})
    memory.set(xscale="log", xlabel="bytes a step (log scale, less is better)")
    speed.set_xlabel("sampling speed with nothing else running\n(TFUniformReplayBuffer = 1)")
    speed.axvline(1, color=_BLUE, linewidth=1, linestyle=":", zorder=0)
    _draw_bars(memory, rows, _MEMORY, "{:,.0f}")
    _draw_bars(speed, rows, _SPEED, "{:.2f}x")
    # Bars on a log scale have no true start, so they start at a round number.
    least = min(row[series.column] or np.inf for row in rows.values() for series in _MEMORY)
    memory.set_xlim(left=10 ** np.floor(np.log10(least / 2)))
    memory.set_yticks(range(len(rows)), [name.replace(", ", ",\n") for name in rows])
    memory.invert_yaxis()
    figure.savefig(path)


def _rows_to_draw(found: dict[str, Table]) -> Table:
    rows = {}
    if tables.ATARI_MEMORY in found:
        rows[f"Atari, {MEAN}"] = found[tables.ATARI_MEMORY][MEAN] | found[tables.ATARI_SPEED][MEAN]
    for name, memory in found.get(tables.COLOUR_MEMORY, {}).items():
        if name != MEAN:
            source, comma, variant = name.partition(",")
            title = _TITLES.get(source, source) + comma + variant
            rows[title] = memory | found[tables.COLOUR_SPEED][name]
    return rows


def _draw_bars(axes: Any, rows: Table, all_series: list[_Series], label_format: str) -> None:
    height = 0.8 / len(all_series)
    for number, series in enumerate(all_series):
        values = [row.get(series.column) or np.nan for row in rows.values()]
        places = np.arange(len(rows)) + (number + 0.5) * height - 0.4
        bars = axes.barh(places, values, height, color=series.colour, label=series.label)
        axes.bar_label(bars, fmt=label_format, padding=2, fontsize=8)
    axes.margins(x=0.15)
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
