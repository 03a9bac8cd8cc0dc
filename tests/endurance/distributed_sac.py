"""The suite that runs the manual's example of SAC in four processes until it has learned."""

import os
import re
import subprocess
import sys
import tempfile
import time

import psutil

from replay_tf import ReplayError
from replay_tf.benchmarks.report import Options, Report
from tests.endurance.measuring import importable_path, report_figures
from tests.helpers import ROOT

_LAUNCHER = ROOT / "docs" / "examples" / "distributed_sac" / "run.py"
_MOST_UPDATES, _FEWEST_UPDATES = 20_000, 100
_TARGET_RETURN = -250  # A random policy gets about -1,200, and the best about -150.
_TIME_LIMIT_SECONDS = 900


def distributed_sac(options: Options, report: Report) -> None:
    """Reports what the learner's policy gets beside a random one, and what it took to get there."""
    if not report.has("tf_agents", "distributed SAC"):
        return
    start = time.perf_counter()
    output = _run_example(
        f"--port={10_000 + os.getpid() % 50_000}",  # Another run may be going on at the same time.
        f"--max_updates={options.scaled(_MOST_UPDATES, _FEWEST_UPDATES)}",
        f"--target_return={_TARGET_RETURN}",
    )
    seconds = time.perf_counter() - start
    (random_return,) = re.findall(r"random policy: return (\S+)", output)
    *_, last = re.findall(r"(\d+) updates, (\d+) steps: loss (\S+), return (\S+)", output)
    updates, steps, loss, final_return = last
    figures = {
        "return of a random policy": float(random_return),
        "return of the trained policy": float(final_return),
        "last loss": float(loss),
        "updates": int(updates),
        "environment steps": int(steps),
        "seconds, with start-up": seconds,
    }
    report_figures(report, "SAC on Pendulum in four processes", figures)
    report.at_least("distributed SAC: evaluation return", float(final_return), _TARGET_RETURN)


def _run_example(*flags: str) -> str:
    """Returns what the example printed, and leaves none of its processes behind."""
    environment = {**os.environ, "PYTHONPATH": importable_path()}
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, _LAUNCHER, *flags]
        launcher = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)
        try:
            status = launcher.wait(_TIME_LIMIT_SECONDS)
        finally:
            if launcher.is_running():
                for process in [*launcher.children(), launcher]:
                    process.kill()
        log.seek(0)
        output = log.read()
    if status:
        raise ReplayError(f"the example ended with status {status}:\n{output[-4000:]}")
    return output
