"""The suites by name, and a run of several."""

import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path

from replay_tf.benchmarks import (
    chart,
    comparison,
    distributed,
    endurance,
    fuzzing,
    scale,
    stalls,
    stress,
)
from replay_tf.benchmarks.report import Options, Report, machine

Suite = Callable[[Options, Report], None]

USUAL: dict[str, Suite] = {
    "atari": comparison.atari,
    "workloads": comparison.workloads,
    "switch": comparison.switch,
    "million": scale.million,
    "priorities": scale.priorities,
    "startup": scale.startup,
    "actors": distributed.actors,
    "ray": distributed.ray_shards,
}
ENDURANCE: dict[str, Suite] = {
    "large": endurance.large,
    "crashes": endurance.crashes,
    "wraps": endurance.wraps,
    "fuzz": fuzzing.fuzz,
    "stalls": stalls.stalls,
    "stress": stress.stress,
}
SUITES = USUAL | ENDURANCE


def run(names: list[str], options: Options, output: Path) -> Report:
    """Writes results.json and chart.png to `output`, anew after each suite."""
    output.mkdir(parents=True, exist_ok=True)
    report = Report()
    for name in names:
        print(f"running {name}".ljust(60), file=sys.stderr)
        SUITES[name](options, report)
        results = {"machine": machine(), "scale": options.scale, **dataclasses.asdict(report)}
        (output / "results.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
        if name == "atari" and report.has("matplotlib", "the chart"):
            chart.draw(report.tables[comparison.SUMMARY], output / "chart.png")
    return report
