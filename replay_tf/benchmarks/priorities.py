"""The suites at a million steps and with long windows, and the cost of first use."""

from statistics import median
from typing import Any

import numpy as np

import replay_tf
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.measuring import (
    interleaved,
    ratio,
    spec_like,
)
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.trials import numbered
from replay_tf.benchmarks.workloads import VECTORS, Workload

_MILLION = 1_000_000
_REPEATS = 15
_WINDOW_STEPS, _WINDOW_REPEATS = 10_000, 7


def priorities(options: Options, report: Report) -> None:
    """A prioritized draw and update of 256 from a million vectors, beside cpprb."""
    times = isolated(_draws_and_updates, options.scaled(_MILLION), report.has("cpprb", "cpprb"))
    for name, own in times.items():
        report.row("Prioritized draw and update of 256 vectors", name, {"µs": median(own)})
    if "cpprb" in times:
        factor = ratio(times["cpprb"], times["replay_tf"])
        report.at_least("draw and update: speed over cpprb", factor, 1)


def _draws_and_updates(steps: int, with_cpprb: bool) -> dict[str, list[float]]:
    workload, random = Workload(VECTORS), np.random.default_rng(0)
    ours = _filled(workload, steps, sampler=replay_tf.Prioritized())
    errors, first = random.exponential(size=256), random.exponential(size=steps)
    ours.update_priorities(np.arange(steps), first)
    calls = {"replay_tf": lambda: ours.update_priorities(ours.sample(256)[1].keys, errors)}
    if with_cpprb:
        import cpprb

        columns = ours.get(np.arange(steps))[0]._asdict()
        del columns["policy_info"]
        fields = {key: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for key, x in columns.items()}
        theirs = cpprb.PrioritizedReplayBuffer(steps, fields, alpha=0.6)
        theirs.add(**columns, priorities=first)
        calls["cpprb"] = lambda: theirs.update_priorities(
            theirs.sample(256, 0.4)["indexes"], errors
        )
    return interleaved(calls, _REPEATS)


def _filled(workload: Workload, steps: int, **options: Any) -> Any:
    buffer = replay_tf.ReplayBuffer(spec_like(workload.example()), steps, **options)
    for step in numbered([workload], steps):
        buffer.add_batch(step)
    buffer.sample(32, replay_tf.NStep(3, 0.99) if options else replay_tf.Window(2))
    return buffer
