"""The suites by name, and a run of several."""

import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from replay_tf.benchmarks import (
    chart,
    clips,
    colour,
    comparison,
    distributed,
    dqn,
    few_values,
    priorities,
    traced,
    write_back,
)
from replay_tf.benchmarks.report import Options, Report, machine

Suite = Callable[[Options, Report], None]

USUAL: dict[str, Suite] = {
    "atari": comparison.atari,
    "colour": colour.colour,
    "traced": traced.traced,
    "few_values": few_values.few_values,
    "write_back": write_back.write_back,
    "dqn": dqn.dqn,
    "workloads": comparison.workloads,
    "priorities": priorities.priorities,
    "actors": distributed.actors,
}
SUITES = USUAL | {"stand_in": comparison.stand_in}
QUICK = ("atari", "colour")
WITH_CLIPS = ("colour", "traced", "few_values")


def run(
    names: dict[str, Suite],
    options: Options,
    output: Path,
    clip_paths: Sequence[Path] = (),
    video_size: tuple[int, int] = clips.VIDEO_SIZE,
) -> Report:
    """Writes results.json and chart.png to `output`, anew after each suite."""
    with tempfile.TemporaryDirectory() as scratch:
        most = colour.most_steps(options)
        own = tuple(
            clips.prepare(path, video_size, most, Path(scratch, f"{number}{clips.SUFFIX}"))
            for number, path in enumerate(clip_paths)
        )
        return _run(names, dataclasses.replace(options, clips=own), output)


def _run(names: dict[str, Suite], options: Options, output: Path) -> Report:
    output.mkdir(parents=True, exist_ok=True)
    report = Report()
    settings = {"machine": machine(), "scale": options.scale, "quick": options.quick}
    for name in names:
        print(f"running {name}".ljust(60), file=sys.stderr)
        names[name](options, report)
        results = {**settings, **dataclasses.asdict(report)}
        (output / "results.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
        if (rows := chart.rows_to_draw(report.tables)) and report.has("matplotlib", "the chart"):
            chart.draw(rows, output / "chart.png")
    return report
