"""The suites at a million steps and with long windows, and the cost of first use."""

import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

import replay_tf
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.measuring import (
    Traced,
    freeze_heap,
    interleaved,
    ratio,
    resident_bytes,
    seconds,
    spec_like,
)
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.roster import OURS
from replay_tf.benchmarks.side_by_side import RESIDENT, memory
from replay_tf.benchmarks.trials import BATCHES, numbered, read_through
from replay_tf.benchmarks.workloads import Workload
from tests.endurance.first_use import first_use

_MILLION = 1_000_000
_REPEATS = 15
_WINDOW_STEPS, _WINDOW_REPEATS = 10_000, 7


def million(options: Options, report: Report) -> None:
    """One real run of a million Atari steps: memory, batch time, priorities, save and restore."""
    steps, game = options.scaled(_MILLION, 3000), options.main_game
    options.record(game, steps)
    found = isolated(_uniform_run, game, options.folder, steps)
    extra = isolated(_prioritized_memory, game, options.folder, steps) - found["resident"]
    table = f"{steps:,} steps of {game}"
    for name, value in {
        "resident MB": found["resident"] / 1e6,
        "uncompressed MB": found["uncompressed"] / 1e6,
        "checkpoint MB": found["file"] / 1e6,
        "Checkpoint.save s": found["save"],
        "Checkpoint.restore s": found["restore"],
        **{f"{name} µs": median(times) for name, times in found["times"].items()},
    }.items():
        report.row(table, name, {"measured": value})
    times = found["times"]
    for batch in BATCHES:
        full = times[f"batch {batch}"]
        tenth, weighted = times[f"batch {batch} at a tenth"], times[f"prioritized NStep(3) {batch}"]
        report.at_most(
            f"batch {batch}: time at {steps:,} steps over a tenth", ratio(full, tenth), 1.5
        )
        report.at_most(
            f"batch {batch}: prioritized NStep(3) over Window(2)", ratio(weighted, full), 1.3
        )
    report.at_most("priorities: extra B/step", extra / steps, 40)
    report.at_most("million: save s", found["save"], 5)
    report.at_most("million: restore s", found["restore"], 5)
    report.at_most("million: checkpoint over resident memory", found["file"] / found["resident"], 1)


def windows(options: Options, report: Report) -> None:
    """A large batch, as a recurrent agent draws it, from `sample` and from the dataset."""
    steps, game = options.scaled(_WINDOW_STEPS), options.main_game
    options.record(game, steps)
    times = isolated(_long_windows, game, options.folder, steps)
    for name, own in times.items():
        figures = {"ms": median(own) / 1e3, "over the eager dataset": ratio(own, times["dataset"])}
        report.row(f"64 of Window(80), {game}", name, figures)


def startup(options: Options, report: Report) -> None:
    """What first use adds to a process that has imported TensorFlow."""
    with tempfile.TemporaryDirectory() as cache:
        # The cold run also writes any bytecode that the installer did not, as a first run does.
        environment = {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
        cold, *warm = (isolated(first_use, loopback_only=False, **environment) for _ in range(6))
    report.row("First use", "seconds", {"cold kernel cache": cold, "warm": median(warm)})
    report.at_most("first use with a warm kernel cache, s", median(warm), 1)


def _filled(workload: Workload, steps: int, **options: Any) -> Any:
    buffer = replay_tf.ReplayBuffer(spec_like(workload.example()), steps, **options)
    for step in numbered([workload], steps):
        buffer.add_batch(step)
    buffer.sample(32, replay_tf.NStep(3, 0.99) if options else replay_tf.Window(2))
    return buffer


def _weighed(workload: Workload, steps: int, **options: Any) -> tuple[Any, int]:
    _filled(workload, 200, **options)
    read_through(workload, steps)
    before = resident_bytes()
    buffer = _filled(workload, steps, **options)
    return buffer, max(resident_bytes() - before, 1)


def _prioritized_memory(game: str, folder: str, steps: int) -> int:
    return _weighed(Workload.in_folder(game, folder), steps, sampler=replay_tf.Prioritized())[1]


def _uniform_run(game: str, folder: str, steps: int) -> dict[str, Any]:
    import tensorflow as tf

    workload = Workload.in_folder(game, folder)
    buffer, resident = _weighed(workload, steps)
    found = {"resident": resident, "uncompressed": buffer.stats().bytes_uncompressed}
    weighted = replay_tf.ReplayBuffer(buffer.data_spec, steps, sampler=replay_tf.Prioritized())
    with tempfile.TemporaryDirectory() as target:
        freeze_heap()
        found["save"] = seconds(lambda: tf.train.Checkpoint(replay=buffer).save(f"{target}/c"))
        found["restore"] = seconds(
            lambda: tf.train.Checkpoint(replay=weighted).restore(f"{target}/c-1")
        )
        found["file"] = sum(path.stat().st_size for path in Path(target).iterdir())
    _require_exact(weighted, workload, steps)
    weighted.update_priorities(np.arange(steps), np.random.default_rng(0).exponential(size=steps))
    tenth, calls = _filled(workload, steps // 10), {}
    for batch in BATCHES:
        for name, source, view in (
            (f"batch {batch} at a tenth", tenth, replay_tf.Window(2)),
            (f"batch {batch}", buffer, replay_tf.Window(2)),
            (f"prioritized NStep(3) {batch}", weighted, replay_tf.NStep(3, 0.99)),
        ):
            calls[name] = source.as_dataset(batch, view)
    return {**found, "times": interleaved(calls, _REPEATS)}


def _require_exact(buffer: Any, workload: Workload, steps: int) -> None:
    """Compares every stored observation with the recording."""
    recorded = (xxh3_64_intdigest(step.observation) for step in workload.steps(steps))
    for keys in np.array_split(np.arange(steps), steps // 256):
        stored = map(xxh3_64_intdigest, buffer.get(keys)[0].observation)
        if any(mine != theirs for mine, theirs in zip(stored, recorded)):
            raise replay_tf.ReplayError(f"a step near {keys[0]} did not come back exactly")


def _long_windows(game: str, folder: str, steps: int) -> dict[str, list[float]]:
    buffer, view = _filled(Workload.in_folder(game, folder), steps), replay_tf.Window(80)
    dataset = buffer.as_dataset(64, view)
    calls = {
        "sample()": lambda: buffer.sample(64, view),
        "dataset": dataset,
        "dataset, traced": Traced(dataset),
    }
    return interleaved(calls, _WINDOW_REPEATS)


def switch(options: Options, report: Report) -> None:
    """One buffer whose game changes, against a buffer for each game."""
    steps = options.scaled(50_000)
    for game in options.games:
        options.record(game, steps)
    together = memory(OURS, list(options.games), options, steps)["resident"]
    apart = [memory(OURS, [game], options, steps)["resident"] for game in options.games]
    figures = {"in one buffer": together, "apart": sum(apart) / len(apart)}
    report.row(f"The game switched every {steps:,} steps", RESIDENT, figures)
    report.at_most("switching games: memory over apart", together / figures["apart"], 1.3)
