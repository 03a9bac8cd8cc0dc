"""The suite on memory over a long life: 20 wraps, 100,000 batches and 1,000 datasets."""

from __future__ import annotations  # Naming ReplayBuffer would import TensorFlow.

import itertools
from collections.abc import Callable

import replay_tf
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.workloads import Case, spec_like
from tests.endurance.measuring import add_all, isolated, resident_bytes

_CAPACITY, _BATCHES, _DATASETS = 100_000, 100_000, 1000
_WRAPS = 20  # A recording that fills the buffer half as many times is played twice.
_MEASURED_WRAPS = (2, 10, 20)
_RECURRENCE = 50  # Where frames recur, one step in this many is an old one.
_VIEW = replay_tf.Window(2)


def wraps(options: Options, report: Report) -> None:
    """Checks that resident memory stops growing, with and without frames that recur for ever."""
    capacity = options.scaled(_CAPACITY)
    case = options.case(options.main_game, _WRAPS // 2 * capacity)
    trials = {
        "plain": isolated(
            _plain_trial, case, capacity, options.scaled(_BATCHES), options.scaled(_DATASETS, 5)
        ),
        "with frames that recur for ever": isolated(_recurring_trial, case, capacity),
    }
    for name, used in trials.items():
        megabytes = {moment: size / 1e6 for moment, size in used.items()}
        report.row(f"Resident MB of a buffer of {capacity:,} steps", name, megabytes)
        report.at_most(f"wraps, {name}: 20th over 2nd", used["wrap 20"] / used["wrap 2"], 1.05)
    for what in ("batches", "datasets"):
        growth = (
            trials["plain"][f"process after {what}"] / trials["plain"][f"process before {what}"]
        )
        report.at_most(f"process memory after {what}, over before", growth, 1.05)


def _plain_trial(case: Case, capacity: int, batches: int, datasets: int) -> dict[str, int]:
    buffer, used = _wrap(case, capacity, has_recurring_frames=False)
    iterator = iter(buffer.as_dataset(32, _VIEW))
    used |= _memory_around("batches", iterator.__next__, batches)
    return used | _memory_around(
        "datasets", lambda: next(iter(buffer.as_dataset(32, _VIEW))), datasets
    )


def _recurring_trial(case: Case, capacity: int) -> dict[str, int]:
    _, used = _wrap(case, capacity, has_recurring_frames=True)
    return used


def _wrap(
    case: Case, capacity: int, has_recurring_frames: bool
) -> tuple[replay_tf.ReplayBuffer, dict[str, int]]:
    """Fills a buffer again and again, and returns it with its memory at some of the wraps."""
    example = case.workload.example()
    add_all(
        replay_tf.ReplayBuffer(spec_like(example), 2000),  # This one only warms the process up.
        case.workload.steps(min(capacity, 30_000)),
    )
    # A step joins those that recur every half wrap. Its room is made now, so that it is not
    # charged to the buffer.
    half_wrap = capacity // 2
    copies = [example.observation.copy() for _ in range(_WRAPS * capacity // half_wrap)]
    before = resident_bytes()
    buffer = replay_tf.ReplayBuffer(spec_like(example), capacity)
    recurring: list[replay_tf.Trajectory] = []
    used = {}
    steps = itertools.chain(case.workload.steps(case.steps), case.workload.steps(case.steps))
    for number, step in enumerate(steps, 1):
        if has_recurring_frames and number % half_wrap == 0:
            copy = copies[len(recurring)]
            copy[...] = step.observation
            recurring.append(step._replace(observation=copy))
        if recurring and number % _RECURRENCE == 0:
            step = recurring[number // _RECURRENCE % len(recurring)]
        buffer.add_batch(step)
        wrap, rest = divmod(number, capacity)
        if rest == 0 and wrap in _MEASURED_WRAPS:
            used[f"wrap {wrap}"] = max(resident_bytes() - before, 1)
            used[f"wrap {wrap} by stats()"] = buffer.stats().bytes_used
    return buffer, used


def _memory_around(what: str, use: Callable[[], object], count: int) -> dict[str, int]:
    """Returns the process's memory after a few uses to warm up, and after `count` more."""
    used = {}
    for moment, uses in (("before", count // 20), ("after", count)):
        for _ in range(uses):
            use()
        used[f"process {moment} {what}"] = resident_bytes()
    return used
