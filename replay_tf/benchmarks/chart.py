"""Memory and traced speed, on Atari and in colour, for the README."""

from pathlib import Path
from typing import Any

import numpy as np

from replay_tf.benchmarks import side_by_side as columns
from replay_tf.benchmarks.colour import COLOUR
from replay_tf.benchmarks.comparison import BY_GAME
from replay_tf.benchmarks.trials import BATCHES, TRACED

_OURS, _PALE_OURS, _OTHER, _PALE_OTHER = "#d1495b", "#eda6af", "#47677f", "#b9c6d0"
_MEMORY = [
    ("replay_tf, resident", columns.RESIDENT, _OURS),
    ("a PNG a step", columns.PNG, _OTHER),
    ("uncompressed", columns.UNCOMPRESSED, _PALE_OTHER),
]
_SPEED = [
    (f"batches of {batch}x2", columns.over_uniform(batch, TRACED), colour)
    for batch, colour in zip(BATCHES, (_PALE_OURS, _OURS))
]

Rows = dict[str, dict[str, Any]]


def rows_to_draw(tables: dict[str, Rows]) -> Rows:
    rows = {}
    for kind, prefix in ((BY_GAME, "Atari, "), (COLOUR, "")):
        memory, speed = (tables.get(title, {}) for title in columns.titles(kind))
        for name in memory:
            if (name == columns.MEAN) == (kind == BY_GAME):
                rows[prefix + name] = memory[name] | speed[name]
    return rows


def draw(rows: Rows, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.4 + 0.6 * len(rows)), dpi=130, layout="constrained")
    memory, speed = figure.subplots(1, 2, sharey=True)
    # Bars on a log scale have no true foot, so it is at least a round one.
    least = min(row[column] or np.inf for row in rows.values() for _, column, _ in _MEMORY)
    memory.set(xscale="log", xlabel="bytes a step (less is better)")
    speed.set_xlabel("speed over TFUniformReplayBuffer, in tf.function")
    speed.axvline(1, color=_OTHER, linewidth=1, linestyle=":", zorder=0)
    _bars(memory, rows, _MEMORY, "{:,.0f}")
    _bars(speed, rows, _SPEED, "{:.2f}x")
    memory.set_xlim(left=10 ** np.floor(np.log10(least / 2)))
    memory.set_yticks(range(len(rows)), [name.replace(", ", ",\n") for name in rows])
    memory.invert_yaxis()
    figure.savefig(path)


def _bars(axes: Any, rows: Rows, series: list[tuple[str, str, str]], form: str) -> None:
    height = 0.8 / len(series)
    for number, (label, column, colour) in enumerate(series):
        values = [row.get(column) or np.nan for row in rows.values()]
        places = np.arange(len(rows)) + (number + 0.5) * height - 0.4
        bars = axes.barh(places, values, height, color=colour, label=label)
        axes.bar_label(bars, fmt=form, padding=2, fontsize=8)
    axes.margins(x=0.15)
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
