"""Memory against speed, for the README."""

from pathlib import Path
from typing import Any

from replay_tf.benchmarks.comparison import RESIDENT
from replay_tf.benchmarks.roster import OURS, REVERB

_BATCH = "batch 256 µs"


def draw(summary: dict[str, dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, row in summary.items():
        if row.get(RESIDENT):
            gigabytes, rate = row[RESIDENT] / 1000, 1e6 / row[_BATCH]
            colour = "#d1495b" if name == OURS else "#47677f"
            axes.scatter(gigabytes, rate, s=90, color=colour, zorder=3)
            label = f"{name}\n{gigabytes:.2g} GB, {rate:,.0f}/s"
            # Peers come in close pairs, whose labels go to opposite sides.
            is_left = name == REVERB
            axes.annotate(
                label,
                (gigabytes, rate),
                (-10 if is_left else 10, 0),
                textcoords="offset points",
                ha="right" if is_left else "left",
                va="center",
                color=colour,
                fontsize=9,
            )
    axes.set(xscale="log", yscale="log", xlim=(0.1, 400))
    axes.margins(y=0.15)
    axes.set_xlabel("resident memory for a million Atari steps, GB (less is better)")
    axes.set_ylabel("batches of 256x2 a second")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
