"""Runs endurance suites, and prints their tables and whether each target was met."""

import argparse
import sys
from pathlib import Path

from replay_tf.benchmarks import suites
from replay_tf.benchmarks.recordings import default_folder
from replay_tf.benchmarks.report import Options
from replay_tf.benchmarks.workloads import GAMES
from tests.endurance import (
    cold,
    crashes,
    data,
    disk,
    fuzzing,
    layers,
    long_runs,
    ray_shards,
    scale,
    stalls,
)
from tests.endurance.stress.suite import stress

SUITES = {
    "large": long_runs.large,
    "crashes": crashes.crashes,
    "wraps": long_runs.wraps,
    "fuzz": fuzzing.fuzz,
    "stress": stress,
    "stalls": stalls.stalls,
    "million": scale.million,
    "switch": scale.switch,
    "windows": scale.windows,
    "startup": scale.startup,
    "layers": layers.layers,
    "data": data.data,
    "ray": ray_shards.ray_shards,
    "disk": disk.disk,
    "cold": cold.cold,
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.endurance", description=__doc__)
    parser.add_argument("--suites", required=True)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--games", default=",".join(GAMES))
    parser.add_argument("--clip", type=Path, action="append", default=[])
    parser.add_argument("--output", type=Path, default="bench-results")
    parser.add_argument("--recordings", default=str(default_folder()))
    flags = parser.parse_args(argv)
    options = Options(flags.recordings, tuple(flags.games.split(",")), flags.scale)
    chosen = {name: SUITES[name] for name in flags.suites.split(",")}
    print(suites.run(chosen, options, flags.output, flags.clip).as_markdown())
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
