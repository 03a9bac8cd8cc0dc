"""usage: replay-tf bench [--quick] [--clip=FILE ...] [--suites=...] [--games=...] [--reverb]

Measures memory and speed beside other replay buffers, on Atari and colour frames that it records
once. A full run takes under 70 minutes, and the first 35 more; --quick takes under ten.

DeepMind Control installs on Python 3.12 and earlier. It is rendered with OSMesa (apt install
libosmesa6), unless MUJOCO_GL names another renderer. An environment that cannot run, and has no
cached recording, is skipped with a note.
"""

import importlib.util
import re
from collections.abc import Mapping

from absl import flags

from replay_tf.benchmarks import suites
from replay_tf.benchmarks.recordings import default_folder
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.workloads import CLIP_SUFFIX, GAMES, QUICK_GAMES
from replay_tf.cli.escaping import escaped_lines
from replay_tf.core import limits
from replay_tf.core.errors import nearest
from replay_tf.core.paths import local_path
from replay_tf.training.atari import rom_name

# These suites have no peer. They are in tests/endurance, which only a checkout has.
ENDURANCE_SUITES = [
    *"large crashes wraps fuzz stress stalls".split(),
    *"million switch windows startup features layers data ray disk cold mapped sac".split(),
]


def define_flags(values: flags.FlagValues) -> None:
    more = ",".join(name for name in suites.SUITES if name not in suites.USUAL)
    flags.DEFINE_list("suites", list(suites.USUAL), f"what to run; there is also {more}", values)
    quick = f"one peer, and by default {','.join(suites.QUICK)} on {','.join(QUICK_GAMES)}"
    flags.DEFINE_bool("quick", False, quick, values)
    flags.DEFINE_bool("reverb", False, "include Reverb, in a loopback-only namespace", values)
    define_workload_flags(values, suites.WITH_CLIPS)


def define_workload_flags(values: flags.FlagValues, with_clips: tuple[str, ...]) -> None:
    """Defines the flags that `run_suites` reads."""
    flags.DEFINE_list("games", list(GAMES), "ALE games", values)
    clip = f"a video, or a .npy of [time, ...] frames, for {','.join(with_clips)}"
    flags.DEFINE_multi_string("clip", [], clip, values)
    flags.DEFINE_string("video_size", "128x128", "HEIGHTxWIDTH that a video is resized to", values)
    flags.DEFINE_float("scale", 1.0, "of all counts of steps; targets need 1", flag_values=values)
    flags.DEFINE_string("output", "bench-results", "the folder for the JSON and the chart", values)
    flags.DEFINE_string("recordings", str(default_folder()), "where frames are cached", values)


def run(values: flags.FlagValues) -> None:
    if values.quick:
        values.set_default("suites", list(suites.QUICK))
        values.set_default("games", list(QUICK_GAMES))
    if values.quick and values.reverb:
        raise flags.Error("--quick leaves out Reverb, so it cannot go with --reverb")
    for name in values.suites:
        if name in ENDURANCE_SUITES:
            raise flags.Error(
                f"unknown suite {name!r}; run it with `make endurance SUITES={name}`, in a checkout"
            )
    chosen = choose_suites(values, suites.SUITES, suites.WITH_CLIPS)
    run_suites(chosen, values, reverb=values.reverb, quick=values.quick)


def choose_suites(
    values: flags.FlagValues, known: Mapping[str, suites.Suite], with_clips: tuple[str, ...]
) -> dict[str, suites.Suite]:
    """Returns the suites that --suites names, and checks that one of them can use any --clip."""
    for name in values.suites:
        if name not in known:
            raise flags.Error(f"unknown suite {name!r}; did you mean {nearest(name, known)!r}?")
    if values.clip and not set(with_clips).intersection(values.suites):
        raise flags.Error(f"--clip needs one of the suites {','.join(with_clips)}")
    return {name: known[name] for name in values.suites}


def run_suites(
    chosen: Mapping[str, suites.Suite],
    values: flags.FlagValues,
    reverb: bool = False,
    quick: bool = False,
) -> Report:
    """Checks the other flags, runs the suites, and prints their report."""
    match = re.fullmatch(r"([1-9]\d{0,4})x([1-9]\d{0,4})", values.video_size)
    if not match:
        raise flags.Error(f"--video_size must be like 96x128; got {values.video_size!r}")
    if importlib.util.find_spec("psutil") is None:
        raise ImportError(
            "the benchmarks need psutil: pip install psutil. "
            'For the peers too, run pip install ".[bench]" in a checkout'
        )
    needs_av = any(not clip.endswith(CLIP_SUFFIX) for clip in values.clip)
    if needs_av and importlib.util.find_spec("av") is None:
        raise ImportError("reading a video needs av: pip install av")
    options = Options(
        games=tuple(map(rom_name, values.games or GAMES)),
        scale=limits.real_number("--scale", values.scale, 0, 100),
        folder=local_path(values.recordings),
        reverb=reverb,
        quick=quick,
    )
    output = local_path(values.output)
    clip_paths = [local_path(clip) for clip in values.clip]
    report = suites.run(chosen, options, output, clip_paths, (int(match[1]), int(match[2])))
    print(escaped_lines(report.as_markdown()))
    return report
