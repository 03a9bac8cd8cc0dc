"""The suite on prioritized sampling, beside cpprb."""

import functools

import numpy as np

import replay_tf
from replay_tf.benchmarks import timing
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.peers import CPPRB, OURS
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.workloads import VECTORS, Workload, spec_like

_STEPS, _BATCH, _TURNS = 1_000_000, 256, 15


def priorities(options: Options, report: Report) -> None:
    """Times a prioritized draw and update of 256 from a million vectors."""
    found = isolated(_draw_trial, options.scaled(_STEPS), report.has("cpprb", CPPRB))
    timings = {name: timing.Timing(*fields) for name, fields in found.items()}
    for name, own in timings.items():
        report.row(f"Prioritized draw and update of {_BATCH} vectors", name, {"µs": own.median})
    if CPPRB in timings:
        report.at_least("draw and update: speed over cpprb", timings[CPPRB].over(timings[OURS]), 1)


def _draw_trial(steps: int, with_cpprb: bool) -> dict[str, timing.Timing]:
    workload = Workload(VECTORS)
    random = np.random.default_rng(0)
    errors = random.exponential(size=_BATCH)
    first_priorities = random.exponential(size=steps)
    spec = spec_like(workload.example())
    ours = replay_tf.ReplayBuffer(spec, steps, sampler=replay_tf.Prioritized())
    for step in workload.steps(steps):
        ours.add_batch(step)
    ours.update_priorities(np.arange(steps), first_priorities)
    calls = {OURS: lambda: ours.update_priorities(ours.sample(_BATCH)[1].keys, errors)}
    if with_cpprb:
        import cpprb

        columns = ours.get(np.arange(steps))[0]._asdict()
        del columns["policy_info"]
        fields = {key: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for key, x in columns.items()}
        theirs = cpprb.PrioritizedReplayBuffer(steps, fields, alpha=0.6)
        theirs.add(**columns, priorities=first_priorities)
        calls[CPPRB] = lambda: theirs.update_priorities(
            theirs.sample(_BATCH, 0.4)["indexes"], errors
        )
    timers = {name: functools.partial(timing.call_repeatedly, call) for name, call in calls.items()}
    return timing.in_turns(timers, _TURNS)
