"""Runs the stress suite's jobs on threads, watches for a hang, and reports the counts."""

import faulthandler
import functools
import logging
import os
import tempfile
import time
import traceback
from collections.abc import Callable

import numpy as np

from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.timing import freeze_heap
from tests.endurance.measuring import isolated, report_figures
from tests.screens import play_in_colour
from tests.threads import repeating

Job = Callable[[], None]

_HANG_SECONDS = 120
_FULL_PAUSES_SECONDS = 60  # A shorter run pauses less, so that it comes to everything.
_MUST_NOT_HAPPEN = ("wrong steps", "kept batches that changed", "foreign graphs that ran")
_MUST_HAPPEN = (
    "steps checked: files",
    "kept batches checked again",
    "steps updated",
    "pages on disk",
    *(["forks with an exact batch"] if hasattr(os, "fork") else []),
)


def stress(options: Options, report: Report) -> None:
    """Runs the threads with the kernels' bounds checks on. A crash or a hang ends the run."""
    from tests.endurance.stress.readers import WAYS

    seconds = options.scaled(600, 5)
    found = isolated(run_threads, seconds, options.scaled(3000), NUMBA_BOUNDSCHECK="1")
    report_figures(report, f"{seconds} s of threads at once", found)
    for name in _MUST_NOT_HAPPEN:
        report.at_most(f"stress: {name}", found[name], 0)
    for name in (*(f"steps checked: {way}" for way in WAYS), *_MUST_HAPPEN):
        report.at_least(f"stress: {name}", found.get(name, 0), 1)
    report.at_least("stress: least compression near the budget", found["least compression"], 1)
    report.at_least("stress: a budget was reached", found["fullest"], 0.9)
    report.at_most("stress: most bytes_used over max_bytes", found["fullest"], 1.01)


def run_threads(seconds: float, screens: int) -> dict[str, float]:
    """Runs for that long, and until every job has finished once. Run it in a fresh process."""
    from tests.endurance.stress.trial import Trial

    logging.getLogger("replay_tf").setLevel(logging.ERROR)
    faulthandler.enable()
    played = np.concatenate([play_in_colour(game, screens) for game in ("enduro", "zaxxon")])
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(played, folder, min(seconds / _FULL_PAUSES_SECONDS, 1))
        with trial.hub:
            longest = _run_jobs(trial.jobs(), trial.note_memory, seconds)
        trial.finish()
    faulthandler.cancel_dump_traceback_later()
    extremes = {"fullest": max(trial.fullness), "least compression": min(trial.compression)}
    counts = dict(sorted(trial.checker.counts.items()))
    return {**counts, **extremes, "pages on disk": trial.has_used_files, "longest call s": longest}


def _run_jobs(jobs: list[Job], note_memory: Job, seconds: float) -> float:
    """Repeats each job on a thread of its own, and returns the longest time that a call took."""
    finished_at: dict[Job, float] = {}
    failures: list[Exception] = []

    def run(job: Job) -> None:
        try:
            job()
        except Exception as error:
            traceback.print_exc()  # The other threads may hang before it is raised again.
            failures.append(error)
            raise
        note_memory()
        finished_at[job] = time.monotonic()

    freeze_heap()
    started = time.monotonic()
    longest = 0.0
    with repeating(*(functools.partial(run, job) for job in jobs)):
        while not failures:
            now = time.monotonic()
            if now > started + seconds and len(finished_at) == len(jobs):
                break
            waited = now - min(finished_at.get(job, started) for job in jobs)
            longest = max(longest, waited)
            # It goes off by itself, as this thread may hang with the others.
            faulthandler.dump_traceback_later(max(_HANG_SECONDS - waited, 0.001), exit=True)
            note_memory()
            time.sleep(0.002)
    return longest
