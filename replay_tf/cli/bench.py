"""usage: replay-tf bench [--quick] [--clip=FILE ...] [--suites=...] [--games=...] [--reverb]

Measures memory and speed beside other replay buffers, on Atari and colour frames that it records
once. A full run takes about 70 minutes, and the first 35 more; --quick takes under ten.
"""

import importlib.util
import re

from absl import flags

from replay_tf.benchmarks import clips, suites
from replay_tf.benchmarks.recordings import default_folder
from replay_tf.benchmarks.report import Options
from replay_tf.benchmarks.workloads import GAMES, QUICK_GAMES
from replay_tf.cli.escaping import escaped_lines
from replay_tf.core import limits
from replay_tf.core.errors import nearest
from replay_tf.core.paths import local_path
from replay_tf.training.atari import rom_name


def define_flags(values: flags.FlagValues) -> None:
    more = ",".join(name for name in suites.SUITES if name not in suites.USUAL)
    flags.DEFINE_list("suites", list(suites.USUAL), f"what to run; there are also {more}", values)
    flags.DEFINE_list("games", list(GAMES), "ALE games", values)
    quick = f"one peer, and by default {','.join(suites.QUICK)} on {','.join(QUICK_GAMES)}"
    flags.DEFINE_bool("quick", False, quick, values)
    own = f"a video, or a .npy of [time, ...] frames, for {','.join(suites.WITH_CLIPS)}"
    flags.DEFINE_multi_string("clip", [], own, values)
    size = "{}x{}".format(*clips.VIDEO_SIZE)
    flags.DEFINE_string("video_size", size, "HEIGHTxWIDTH that a video is resized to", values)
    flags.DEFINE_float("scale", 1.0, "of all counts of steps; targets need 1", flag_values=values)
    flags.DEFINE_bool("reverb", False, "include Reverb, in a loopback-only namespace", values)
    flags.DEFINE_string("output", "bench-results", "the folder for the JSON and the chart", values)
    flags.DEFINE_string("recordings", str(default_folder()), "where frames are cached", values)


def run(values: flags.FlagValues) -> None:
    if values.quick:
        values.set_default("suites", list(suites.QUICK))
        values.set_default("games", list(QUICK_GAMES))
    if values.quick and values.reverb:
        raise flags.Error("--quick leaves out Reverb, so it cannot go with --reverb")
    if values.clip and not set(suites.WITH_CLIPS).intersection(values.suites):
        raise flags.Error(f"--clip needs one of the suites {','.join(suites.WITH_CLIPS)}")
    if not (size := re.fullmatch(r"([1-9]\d{0,4})x([1-9]\d{0,4})", values.video_size)):
        raise flags.Error(f"--video_size must be like 96x128; got {values.video_size!r}")
    for name in values.suites:
        if name not in suites.SUITES:
            meant = nearest(name, suites.SUITES)
            raise flags.Error(f"unknown suite {name!r}; did you mean {meant!r}?")
    if importlib.util.find_spec("psutil") is None:
        raise ImportError(
            "the benchmarks need psutil: pip install psutil. "
            'For the peers too, run pip install ".[bench]" in a checkout'
        )
    needs_av = any(not clip.endswith(clips.SUFFIX) for clip in values.clip)
    if needs_av and importlib.util.find_spec("av") is None:
        raise ImportError("reading a video needs av: pip install av")
    games = tuple(map(rom_name, values.games or GAMES))
    scale = limits.real_number("--scale", values.scale, 0, 100)
    options = Options(str(local_path(values.recordings)), games, scale, values.reverb, values.quick)
    output, paths = local_path(values.output), list(map(local_path, values.clip))
    names = {name: suites.SUITES[name] for name in values.suites}
    report = suites.run(names, options, output, paths, (int(size[1]), int(size[2])))
    print(escaped_lines(report.as_markdown()))
