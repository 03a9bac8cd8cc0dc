"""The suite on one real run of a million Atari steps."""

from __future__ import annotations  # Naming ReplayBuffer would import TensorFlow.

import tempfile
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

import replay_tf
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.timing import Timing, eager_loop, freeze_heap, in_turns
from replay_tf.benchmarks.trials import BATCHES, numbered_steps, read_through
from replay_tf.benchmarks.workloads import Case, spec_like
from tests.endurance.measuring import (
    add_all,
    folder_bytes,
    isolated,
    report_figures,
    resident_bytes,
    seconds,
)

_STEPS, _TURNS = 1_000_000, 15
_WINDOW, _N_STEP = replay_tf.Window(2), replay_tf.NStep(3, 0.99)


def million(options: Options, report: Report) -> None:
    """Measures memory, the time of a batch, the cost of priorities, and a save and restore."""
    case = options.case(options.main_game, options.scaled(_STEPS, 3000))
    figures, times = isolated(_uniform_trial, case)
    timings = {name: Timing(own) for name, own in times.items()}
    medians = {f"{name} µs": own.median for name, own in timings.items()}
    report_figures(report, f"{case.steps:,} steps of {case.label}", figures | medians)
    for batch in BATCHES:
        full = timings[f"batch {batch}"]
        growth = full.over(timings[f"batch {batch} at a tenth"])
        report.at_most(f"batch {batch}: time at {case.steps:,} steps over a tenth", growth, 1.5)
        cost = timings[f"prioritized NStep(3) {batch}"].over(full)
        report.at_most(f"batch {batch}: prioritized NStep(3) over Window(2)", cost, 1.3)
    extra_bytes = isolated(_prioritized_bytes, case) - figures["resident MB"] * 1e6
    report.at_most("priorities: extra B/step", extra_bytes / case.steps, 40)
    report.at_most("million: save s", figures["Checkpoint.save s"], 5)
    report.at_most("million: restore s", figures["Checkpoint.restore s"], 5)
    share = figures["checkpoint MB"] / figures["resident MB"]
    report.at_most("million: checkpoint over resident memory", share, 1)


def _filled(case: Case, is_prioritized: bool = False) -> replay_tf.ReplayBuffer:
    """Returns a buffer that holds the steps and has been sampled once."""
    sampler = replay_tf.Prioritized() if is_prioritized else replay_tf.Uniform()
    buffer = replay_tf.ReplayBuffer(spec_like(case.workload.example()), case.steps, sampler=sampler)
    add_all(buffer, numbered_steps(case))
    buffer.sample(32, _N_STEP if is_prioritized else _WINDOW)
    return buffer


def _filled_and_measured(case: Case, is_prioritized: bool) -> tuple[replay_tf.ReplayBuffer, int]:
    """Returns a filled buffer, and the resident bytes that it added to a warmed-up process."""
    _filled(case._replace(steps=200), is_prioritized)
    read_through(case)
    before = resident_bytes()
    buffer = _filled(case, is_prioritized)
    return buffer, max(resident_bytes() - before, 1)


def _prioritized_bytes(case: Case) -> int:
    _, resident = _filled_and_measured(case, is_prioritized=True)
    return resident


def _uniform_trial(case: Case) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Returns the figures of memory and checkpoints, and each dataset's time in every turn."""
    import tensorflow as tf

    buffer, resident = _filled_and_measured(case, is_prioritized=False)
    restored = replay_tf.ReplayBuffer(buffer.data_spec, case.steps, sampler=replay_tf.Prioritized())
    with tempfile.TemporaryDirectory() as folder:
        freeze_heap()
        save_seconds = seconds(tf.train.Checkpoint(replay=buffer).save, f"{folder}/c")
        restore_seconds = seconds(tf.train.Checkpoint(replay=restored).restore, f"{folder}/c-1")
        figures = {
            "resident MB": resident / 1e6,
            "uncompressed MB": buffer.stats().bytes_uncompressed / 1e6,
            "checkpoint MB": folder_bytes(Path(folder)) / 1e6,
            "Checkpoint.save s": save_seconds,
            "Checkpoint.restore s": restore_seconds,
        }
    _require_exact(restored, case)
    priorities = np.random.default_rng(0).exponential(size=case.steps)
    restored.update_priorities(np.arange(case.steps), priorities)
    tenth = _filled(case._replace(steps=case.steps // 10))
    timers = {}
    for batch in BATCHES:
        timers[f"batch {batch} at a tenth"] = eager_loop(tenth.as_dataset(batch, _WINDOW))
        timers[f"batch {batch}"] = eager_loop(buffer.as_dataset(batch, _WINDOW))
        timers[f"prioritized NStep(3) {batch}"] = eager_loop(restored.as_dataset(batch, _N_STEP))
    return figures, {name: own.times for name, own in in_turns(timers, _TURNS).items()}


def _require_exact(buffer: replay_tf.ReplayBuffer, case: Case) -> None:
    """Compares every stored observation with the recording."""
    recorded = (xxh3_64_intdigest(step.observation) for step in case.workload.steps(case.steps))
    for keys in np.array_split(np.arange(case.steps), case.steps // 256):
        stored = map(xxh3_64_intdigest, buffer.get(keys)[0].observation)
        if any(mine != theirs for mine, theirs in zip(stored, recorded)):
            raise replay_tf.ReplayError(f"a step near {keys[0]} did not come back exactly")
