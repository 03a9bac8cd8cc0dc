"""The suite on steps that come from other processes, through `ActorHub` and into Reverb."""

import contextlib
import functools
import multiprocessing
import time
from collections.abc import Callable, Sequence
from multiprocessing.synchronize import Barrier
from typing import Any

import replay_tf
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.peers import OURS, REVERB, Reverb, available
from replay_tf.benchmarks.report import Options, Report, Row
from replay_tf.benchmarks.timing import freeze_heap
from replay_tf.benchmarks.workloads import Case, spec_like

_WRITERS, _STEPS_A_WRITER = 2, 20_000
_WARM_UP_STEPS = 100  # Each writer sends these first, which loads the code on both sides.
_WAIT_SECONDS = 600
_SPAWN = multiprocessing.get_context("spawn")


def actors(options: Options, report: Report) -> None:
    """Measures the steps a second that two writer processes get into each receiver."""
    case = options.case(options.main_game, _WRITERS * options.scaled(_STEPS_A_WRITER))
    table = f"{_WRITERS} writer processes, {case.label}"
    ours = isolated(_hub_trial, case)
    report.row(table, OURS, ours)
    report.at_most("hub: bytes crossing a step", ours["B/step crossing"], 1000)
    if available([REVERB], options, report):
        theirs = isolated(_reverb_trial, case, loopback_only=True)
        report.row(table, REVERB, theirs)
        report.at_least("hub: steps a second over Reverb", ours["steps/s"] / theirs["steps/s"], 2)


def _hub_trial(case: Case) -> Row:
    spec = spec_like(case.workload.example())
    buffer = replay_tf.ReplayBuffer(spec, case.steps, num_streams=_WRITERS)
    bytes_sent = _SPAWN.Value("q")
    with replay_tf.ActorHub(buffer) as hub:
        writers = [
            functools.partial(_write_to_hub, hub.writer(stream), bytes_sent)
            for stream in range(_WRITERS)
        ]
        row = _time_writers(writers, case)
    if len(buffer) != case.steps:
        raise replay_tf.ReplayError(f"the hub stored {len(buffer)} of {case.steps} steps")
    return {**row, "B/step crossing": bytes_sent.value / case.steps}


def _reverb_trial(case: Case) -> Row:
    with contextlib.closing(Reverb(case.workload.example(), case.steps)) as peer:
        return _time_writers([functools.partial(_write_to_reverb, peer.port)] * _WRITERS, case)


def _time_writers(writers: Sequence[Callable[..., None]], case: Case) -> Row:
    """Runs each writer in a process, and times them from their warm-up to their last flush."""
    barrier = _SPAWN.Barrier(_WRITERS + 1)
    processes = [
        _SPAWN.Process(target=write, args=(case, number, barrier))
        for number, write in enumerate(writers)
    ]
    for process in processes:
        process.start()
    freeze_heap()
    barrier.wait(_WAIT_SECONDS)
    start, cpu_start = time.perf_counter(), time.process_time()
    barrier.wait(_WAIT_SECONDS)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    for process in processes:
        process.join()
    steps = case.steps - _WARM_UP_STEPS * _WRITERS
    return {"steps/s": steps / seconds, "learner CPU µs/step": cpu_seconds / steps * 1e6}


def _write_to_hub(
    writer: "replay_tf.Writer", bytes_sent: Any, case: Case, number: int, barrier: Barrier
) -> None:
    _write(writer, _share_of(case, number), barrier)
    with bytes_sent.get_lock():
        bytes_sent.value += writer.bytes_sent
    writer.close()


def _write_to_reverb(port: int, case: Case, number: int, barrier: Barrier) -> None:
    import reverb
    from tf_agents.replay_buffers import ReverbAddTrajectoryObserver
    from tf_agents.trajectories import Trajectory

    observer = ReverbAddTrajectoryObserver(reverb.Client(f"127.0.0.1:{port}"), Reverb.TABLE, 2)
    _write(observer, [Trajectory(*step) for step in _share_of(case, number)], barrier)
    observer.close()


def _share_of(case: Case, number: int) -> list[replay_tf.Trajectory]:
    """Returns one writer's steps, which no other writer has."""
    share = case.steps // _WRITERS
    return list(case.workload.steps((number + 1) * share))[-share:]


def _write(observer: Any, steps: list, barrier: Barrier) -> None:
    freeze_heap()
    for part in (steps[:_WARM_UP_STEPS], steps[_WARM_UP_STEPS:]):
        for step in part:
            observer(step)
        observer.flush()
        barrier.wait(_WAIT_SECONDS)
