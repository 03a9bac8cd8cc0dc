"""The suite on a buffer that is sharded over a local Ray cluster of two nodes."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np
import psutil

import replay_tf
from replay_tf.benchmarks import timing
from replay_tf.benchmarks.isolation import loopback_prefix
from replay_tf.benchmarks.report import Options, Report, Table
from replay_tf.benchmarks.workloads import Case, spec_like
from tests.actors.ray import ratio
from tests.endurance.measuring import add_all, calling, isolated
from tests.local_ray import local_cluster

_STREAMS, _STEPS = 8, 80_000
_SHARDS = 1, 2, 8
_LOCAL = "local"
_TURNS, _TURN_SECONDS = 3, 2.0
_BUSY_TURN_SECONDS = 4.0
_LEARNER_CPU = "the learner's CPU, µs a batch"
_DRIFT = "4 actors on 2 shards, samples earned less samples drawn"
_LIMITED_BATCHES = 1000  # In each phase.
_WINDOWS, _N_STEPS = replay_tf.Window(2), replay_tf.NStep(3, 0.99)


def ray_shards(options: Options, report: Report) -> None:
    """Measures the CPU time of the learner, the shards and an actor, beside a local buffer's."""
    if loopback_prefix() is None:
        report.note("Skipped Ray, which runs only in a loopback-only network namespace.")
    elif report.has("ray", "Ray"):
        case = options.case(options.main_game, options.scaled(_STEPS))
        tables = isolated(_trial, case, loopback_only=True)
        for name, table in tables.items():
            report.tables[f"Ray, {case.label}: {name}"] = table
        for phase, row in tables[_DRIFT].items():
            drift = max(row["most"], -row["least"])
            report.at_most(f"rate limiter: drift {phase}", drift, ratio.TOLERANCE)
        for work, row in tables[_LEARNER_CPU].items():
            most = row[_label(max(_SHARDS))]
            report.at_most(f"{work}: CPU with 8 shards over 1", most / row[_label(1)], 1.3)
            report.at_most(f"{work}: CPU with 8 shards over a local buffer", most / row[_LOCAL], 2)


def _label(shards: int) -> str:
    return f"{shards} shard(s)"


def _trial(case: Case) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    steps = list(case.workload.steps(case.steps))
    with local_cluster():
        for sampler in (replay_tf.Uniform(), replay_tf.Prioritized()):
            with contextlib.ExitStack() as stack:
                buffers = _filled_buffers(steps, sampler, stack, tables)
                for work, make_timer in _workloads(sampler).items():
                    _measure(work, make_timer, buffers, tables)
                if sampler == replay_tf.Uniform():
                    tables["beside a thread that steps CartPole"] = _beside_a_busy_thread(buffers)
        tables[_DRIFT] = ratio.drifts_by_phase(_LIMITED_BATCHES)
    return tables


def _filled_buffers(steps, sampler, stack, tables) -> dict:
    """Returns a local buffer and sharded ones with the same steps. It notes what adding took."""
    spec = spec_like(steps[0])
    share = len(steps) // _STREAMS
    options = {"num_streams": _STREAMS, "sampler": sampler}
    buffers = {_LOCAL: replay_tf.ReplayBuffer(spec, len(steps), **options)}
    for stream in range(_STREAMS):
        for step in steps[stream * share : (stream + 1) * share]:
            buffers[_LOCAL].add_batch(step, stream=stream)
    for shards in _SHARDS:
        buffer = replay_tf.RayReplayBuffer(spec, len(steps), num_shards=shards, **options)
        buffers[_label(shards)] = stack.enter_context(buffer)
        shard_clock = _shard_clock(buffer)
        writers = [buffer.writer(stream) for stream in range(_STREAMS)]
        for stream, writer in enumerate(writers):  # A first step loads the code on both sides.
            writer.add_batch(steps[stream * share])
            writer.flush()
        start = np.array([time.process_time(), shard_clock()])
        for stream, writer in enumerate(writers):
            add_all(writer, steps[stream * share + 1 : (stream + 1) * share])
            writer.close()
        actor, shard = ([time.process_time(), shard_clock()] - start) / len(steps) * 1e6
        sent = sum(writer.bytes_sent for writer in writers) / len(steps)
        row = {"actor's CPU, µs": actor, "shards' CPU, µs": shard, "bytes": sent}
        tables.setdefault("adding a step", {})[f"{_label(shards)}, {type(sampler).__name__}"] = row
    return buffers


def _workloads(sampler) -> dict[str, Callable]:
    """Returns, for each way to sample, a function that makes a timer of it for a buffer."""

    def traced(batch, view):
        return lambda buffer: timing.clocked_loop(buffer.as_dataset(batch, view))

    def writing_back(batch):
        def make_timer(buffer):
            def write_back(element):
                _, info = element
                return buffer.update_priorities(info.keys, info.weights + 1)

            return timing.clocked_loop(buffer.as_dataset(batch, _N_STEPS), use=write_back)

        return make_timer

    if sampler == replay_tf.Uniform():
        return {
            "traced 32x2": traced(32, _WINDOWS),
            "traced 256x2": traced(256, _WINDOWS),
            "NumPy 32x2": lambda buffer: calling(buffer.sample, 32, _WINDOWS),
        }
    return {f"prioritized {batch}, written back": writing_back(batch) for batch in (32, 256)}


def _measure(work: str, make_timer: Callable, buffers: Mapping, tables: dict[str, Table]) -> None:
    """Times one way to sample in turns, and adds a row to each of three tables."""
    timers = {name: make_timer(buffer) for name, buffer in buffers.items()}
    shard_clocks = {name: _shard_clock(buffer) for name, buffer in buffers.items()}
    turns: dict[str, list] = {name: [] for name in buffers}
    for _ in range(_TURNS):
        for name, buffer in buffers.items():
            timing.freeze_heap()
            timers[name](_TURN_SECONDS / 2)  # The fetches must first grow to their full size.
            counters = buffer._core.members.value.status
            clocks = time.perf_counter, time.process_time, shard_clocks[name]
            batches_before = counters["batches_drawn"][0]
            start = np.array([clock() for clock in clocks])
            timers[name](_TURN_SECONDS)
            seconds = [clock() for clock in clocks] - start
            turns[name].append(seconds / (counters["batches_drawn"][0] - batches_before) * 1e6)
            time.sleep(0.3)  # Its last fetch must not run in the next one's turn.
    for column, table in enumerate(["µs a batch", _LEARNER_CPU, "the shards' CPU, µs a batch"]):
        tables.setdefault(table, {})[work] = {
            name: statistics.median(turn[column] for turn in own) for name, own in turns.items()
        }


def _beside_a_busy_thread(buffers: Mapping) -> Table:
    player = timing.cartpole_player()
    timers = {
        name: timing.clocked_loop(buffer.as_dataset(32, _WINDOWS), player)
        for name, buffer in buffers.items()
    }
    timings = timing.in_turns(timers, 3, _BUSY_TURN_SECONDS)
    return {"traced 32x2, µs a batch": {name: own.median for name, own in timings.items()}}


def _shard_clock(buffer) -> Callable[[], float]:
    """Returns a function that gives the CPU seconds of all of a buffer's shards."""
    import ray

    shards = getattr(buffer._core, "shards", [])
    ids = ray.get([shard.handle.__ray_call__.remote(lambda _: os.getpid()) for shard in shards])
    processes = [psutil.Process(id) for id in ids]
    return lambda: sum(sum(process.cpu_times()[:2]) for process in processes)
