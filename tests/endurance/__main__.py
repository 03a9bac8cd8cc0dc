"""Runs long trials and measurements of replay_tf alone, and prints their tables and targets.

usage: make endurance [SUITES=a,b] [SCALE=0.01] [FLAGS='--clip=FILE ...']

It fails if a suite finds a fault, such as a wrong step or a lost checkpoint. A missed target of
time or memory is only reported, since those depend on the machine.
"""

import sys

from absl import flags

from replay_tf.cli import bench
from replay_tf.training.quiet import quiet_libraries
from tests.endurance import (
    cold,
    crashes,
    data,
    disk,
    distributed_sac,
    features,
    fuzzing,
    large,
    layers,
    mapped,
    million,
    ray_shards,
    stalls,
    startup,
    switch,
    windows,
    wraps,
)
from tests.endurance.stress.suite import stress

# These run when no suite is named.
DEFAULT_SUITES = {
    "large": large.large,
    "crashes": crashes.crashes,
    "wraps": wraps.wraps,
    "fuzz": fuzzing.fuzz,
    "stress": stress,
    "stalls": stalls.stalls,
}
SUITES = DEFAULT_SUITES | {
    "million": million.million,
    "switch": switch.switch,
    "windows": windows.windows,
    "startup": startup.startup,
    "features": features.features,
    "layers": layers.layers,
    "data": data.data,
    "ray": ray_shards.ray_shards,
    "disk": disk.disk,
    "cold": cold.cold,
    "mapped": mapped.mapped,
    "sac": distributed_sac.distributed_sac,
}
_WITH_CLIPS = ("features", "data", "disk", "cold", "mapped")
_NO_FAULTS = "<= 0"  # A count of faults has this target, and nothing else does.


def main(argv: list[str]) -> int:
    """Runs the suites that the flags name, and returns the exit status."""
    values = flags.FlagValues()
    flags.DEFINE_list("suites", list(DEFAULT_SUITES), f"any of {','.join(SUITES)}", values)
    bench.define_workload_flags(values, _WITH_CLIPS)
    if "--help" in argv:
        print(__doc__, values.get_help(include_special_flags=False), sep="")
        return 0
    quiet_libraries()
    try:
        _, *unexpected = values(["endurance", *argv])
        if unexpected:
            raise flags.Error(f"expected only flags; got {unexpected}")
        report = bench.run_suites(bench.choose_suites(values, SUITES, _WITH_CLIPS), values)
    except flags.Error as error:
        print("endurance:", error, file=sys.stderr)
        return 2
    has_faults = any(row["target"] == _NO_FAULTS and row["measured"] for row in report.targets)
    return 1 if has_faults else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
