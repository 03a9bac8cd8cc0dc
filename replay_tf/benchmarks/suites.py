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
    cold,
    colour,
    comparison,
    crashes,
    data,
    disk,
    distributed,
    dqn,
    endurance,
    few_values,
    fuzzing,
    layers,
    scale,
    stalls,
    stress,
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
    "windows": scale.windows,
    "layers": layers.layers,
    "data": data.data,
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
    "crashes": crashes.crashes,
    "wraps": endurance.wraps,
    "fuzz": fuzzing.fuzz,
    "stalls": stalls.stalls,
    "stress": stress.stress,
    "disk": disk.disk,
    "cold": cold.cold,
}
SUITES = USUAL | ENDURANCE | {"stand_in": comparison.stand_in}
QUICK = ("atari", "colour", "windows")
WITH_CLIPS = ("colour", "traced", "few_values", "data", "disk", "cold")


def run(
    names: list[str],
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


def _run(names: list[str], options: Options, output: Path) -> Report:
    output.mkdir(parents=True, exist_ok=True)
    report = Report()
    settings = {"machine": machine(), "scale": options.scale, "quick": options.quick}
    for name in names:
        print(f"running {name}".ljust(60), file=sys.stderr)
        SUITES[name](options, report)
        results = {**settings, **dataclasses.asdict(report)}
        (output / "results.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
        if (rows := chart.rows_to_draw(report.tables)) and report.has("matplotlib", "the chart"):
            chart.draw(rows, output / "chart.png")
    return report
