"""The suites by name, and a run of several. A suite adds tables and targets to a report."""

import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from replay_tf.benchmarks import chart, clips
from replay_tf.benchmarks.report import Options, Report, machine
from replay_tf.benchmarks.suites import (
    actors,
    atari,
    colour,
    dqn,
    priorities,
    processes,
    recorded,
    traced,
)

Suite = Callable[[Options, Report], None]

USUAL: dict[str, Suite] = {
    "atari": atari.atari,
    "colour": colour.colour,
    "traced": traced.traced,
    "few_values": colour.few_values,
    "write_back": traced.write_back,
    "dqn": dqn.dqn,
    "workloads": atari.other_workloads,
    "priorities": priorities.priorities,
    "actors": actors.actors,
}
SUITES = USUAL | {
    "stand_in": atari.stand_in,
    "processes": processes.processes,
    "recorded": recorded.recorded,
}
QUICK = ("atari", "colour")
WITH_CLIPS = ("colour", "traced", "few_values", "recorded")


def run(
    suites: Mapping[str, Suite],
    options: Options,
    output: Path,
    clip_paths: list[Path],
    video_size: tuple[int, int],
) -> Report:
    """Runs the suites, and writes results.json and chart.png to `output` anew after each."""
    report = Report()
    settings = {"machine": machine(), "scale": options.scale, "quick": options.quick}
    with tempfile.TemporaryDirectory() as scratch:
        cases = tuple(
            clips.prepare(path, video_size, options.colour_steps, Path(scratch, f"{number}.npy"))
            for number, path in enumerate(clip_paths)
        )
        output.mkdir(parents=True, exist_ok=True)
        for name, suite in suites.items():
            print(f"running {name}".ljust(60), file=sys.stderr)
            suite(dataclasses.replace(options, clips=cases), report)
            results = {**settings, **dataclasses.asdict(report)}
            (output / "results.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
            chart.draw(report, output / "chart.png")
    return report
