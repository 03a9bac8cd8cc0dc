"""usage: replay-tf bench [--suites=...] [--games=...] [--scale=1] [--reverb] [--output=DIR]

Measures memory and speed beside other replay buffers, on frames that it records once. A full run
takes 35 minutes, and the first 25 minutes more; --games=pong --suites=atari takes a few.
"""

import importlib.util

from absl import flags

from replay_tf.benchmarks import suites
from replay_tf.benchmarks.recordings import default_folder
from replay_tf.benchmarks.report import Options
from replay_tf.benchmarks.workloads import GAMES
from replay_tf.core.errors import nearest
from replay_tf.core.support import limits
from replay_tf.core.support.file_system import local_path
from replay_tf.training.atari import rom_name


def define_flags(values: flags.FlagValues) -> None:
    more = ",".join(suites.ENDURANCE)
    flags.DEFINE_list("suites", list(suites.USUAL), f"what to run; there are also {more}", values)
    flags.DEFINE_list("games", list(GAMES), "ALE games", values)
    flags.DEFINE_float("scale", 1.0, "of all counts of steps; targets need 1", flag_values=values)
    flags.DEFINE_bool("reverb", False, "include Reverb, in a loopback-only namespace", values)
    flags.DEFINE_string("output", "bench-results", "the folder for the JSON and the chart", values)
    flags.DEFINE_string("recordings", str(default_folder()), "where frames are cached", values)


def run(values: flags.FlagValues) -> None:
    for name in values.suites:
        if name not in suites.SUITES:
            meant = nearest(name, suites.SUITES)
            raise flags.Error(f"unknown suite {name!r}; did you mean {meant!r}?")
    if importlib.util.find_spec("psutil") is None:
        raise ImportError("the benchmarks need psutil; the `bench` extra has it and the peers")
    games = tuple(map(rom_name, values.games or GAMES))
    scale = limits.real_number("--scale", values.scale, 0, 100)
    options = Options(str(local_path(values.recordings)), games, scale, values.reverb)
    print(suites.run(values.suites, options, local_path(values.output)).as_markdown())
