"""The suite on the time that first use adds to a process that already runs TensorFlow."""

import tempfile
from statistics import median

from replay_tf.benchmarks.report import Options, Report
from tests.endurance.first_use import first_use
from tests.endurance.measuring import isolated

_WARM_RUNS = 5


def startup(options: Options, report: Report) -> None:
    """Times first use with an empty cache of kernels, and then with a full one."""
    with tempfile.TemporaryDirectory() as cache:
        # The cold run also writes any bytecode that the installer did not, as a first run does.
        environment = {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
        cold = isolated(first_use, **environment)
        warm = median(isolated(first_use, **environment) for _ in range(_WARM_RUNS))
    report.row("First use", "seconds", {"cold kernel cache": cold, "warm": warm})
    report.at_most("first use with a warm kernel cache, s", warm, 1)
