"""One workload's trials, and the rows that they make in a table of memory and one of speed."""

import functools
import itertools
from statistics import geometric_mean, median
from typing import Any

from replay_tf.benchmarks import trials
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.measuring import ratio
from replay_tf.benchmarks.png import mean_png_bytes
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.roster import OURS, REVERB, STAND_IN, TF_UNIFORM
from replay_tf.benchmarks.workloads import Workload
from replay_tf.core.errors import ReplayError

MEAN = "geometric mean"
RESIDENT, PNG, OVER_PNG = "resident B/step", "PNG B/step", "resident over PNG"
UNCOMPRESSED = "observation B"
_REPEATS, _QUICK_REPEATS = 7, 5


def titles(kind: str) -> tuple[str, str]:
    return f"{kind}: memory", f"{kind}: speed"


def over_uniform(batch: int, mode: str) -> str:
    return f"{trials.reading(batch, mode)}: x TFUniform"


def repeats(options: Options) -> int:
    """How many turns each buffer takes."""
    return min(options.scaled(10 * _REPEATS, 1), _QUICK_REPEATS if options.quick else _REPEATS)


def memory(peer: str, names: list[str], options: Options, steps: int) -> dict[str, float]:
    arguments = (peer, names, options.folder, steps)
    figures = isolated(trials.memory, *arguments, loopback_only=peer == REVERB)
    return {**figures, "resident": max(figures["resident"], 1)}  # A tiny run can come out below 0.


def speed(
    peers: list[str],
    name: str,
    options: Options,
    steps: int,
    saves: bool = False,
    extras: bool = False,
) -> dict:
    arguments = (peers, name, options.folder, steps, repeats(options), saves, extras)
    results = isolated(trials.speed, *arguments, loopback_only=REVERB in peers)
    if not all(results[own]["exact"] for own in (OURS, STAND_IN) if own in peers):
        raise ReplayError(f"replay_tf sampled something that was not added, on {name}")
    return results


def memory_row(
    found: dict[str, float], name: str, options: Options, png_steps: int
) -> dict[str, Any]:
    workload = Workload.in_folder(name, options.folder)
    png = _png_bytes(Workload(workload.name, workload.folder), png_steps)
    observation = workload.example().observation
    return {
        "observation": f"{observation.dtype} {'x'.join(map(str, observation.shape))}",
        RESIDENT: found["resident"],
        "by stats()": found["counted"],
        PNG: png,
        OVER_PNG: png and found["resident"] / png,
        "raw image B": next(workload.frames(1)).nbytes,
        UNCOMPRESSED: observation.nbytes,
    }


def speed_row(found: dict) -> dict[str, Any]:
    row = {"add µs": median(found[OURS]["add"])}
    for mode, batch in itertools.product(trials.MODES, trials.BATCHES):
        what = trials.reading(batch, mode)
        row[f"{what} µs"] = median(found[OURS][what])
        if TF_UNIFORM in found:
            row[over_uniform(batch, mode)] = ratio(found[TF_UNIFORM][what], found[OURS][what])
    return {**row, "exact": all(own.get("exact", True) for own in found.values())}


def add_means(report: Report, title: str) -> dict[str, float]:
    """Adds a row of each measured column's mean, over the rows that have it, and returns it."""
    columns: dict[str, list[float]] = {}
    for row in report.tables[title].values():
        for column, value in row.items():
            if isinstance(value, int | float) and not isinstance(value, bool) and column != "steps":
                columns.setdefault(column, []).append(value)
    means = {
        column: geometric_mean(values) if all(values) else 0.0 for column, values in columns.items()
    }
    report.row(title, MEAN, means)
    return means


@functools.cache
def _png_bytes(workload: Workload, steps: int) -> float | None:
    return mean_png_bytes(workload.frames(steps))
