"""The suites with actor processes, and with Ray."""

import multiprocessing
import time
from typing import Any

import replay_tf
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.measuring import freeze_heap, spec_like
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.roster import OURS, REVERB, available
from replay_tf.benchmarks.workloads import Workload

_WRITERS, _STEPS = 2, 20_000
_WAIT_SECONDS = 600


def actors(options: Options, report: Report) -> None:
    """Steps a second from writer processes, through the hub and into Reverb."""
    steps, game = options.scaled(_STEPS), options.main_game
    options.record(game, _WRITERS * steps)
    found = {}
    for name in available([OURS, REVERB], options, report):
        arguments = (name, game, options.folder, steps)
        found[name] = isolated(_throughput, *arguments, loopback_only=name == REVERB)
        report.row(f"{_WRITERS} writer processes, {game}", name, found[name])
    report.at_most("hub: bytes crossing a step", found[OURS]["B/step crossing"], 1000)
    if REVERB in found:
        factor = found[OURS]["steps/s"] / found[REVERB]["steps/s"]
        report.at_least("hub: steps a second over Reverb", factor, 2)


def _write(target: Any, workload: Workload, part: int, steps: int, line: Any, sent: Any) -> None:
    """`target` is a writer, or the port of a Reverb server."""
    own = list(workload.steps((part + 1) * steps))[-steps:]
    if isinstance(target, int):
        from tf_agents.trajectories import Trajectory

        from replay_tf.benchmarks.peers import reverb_observer

        target, own = reverb_observer(target), [Trajectory(*step) for step in own]
    freeze_heap()
    for lap in (own[:100], own[100:]):  # The first loads the code on both sides.
        for step in lap:
            target(step)
        target.flush()
        line.wait(_WAIT_SECONDS)
    sent[part] = getattr(target, "bytes_sent", 0)
    target.close()


def _throughput(name: str, game: str, folder: str, steps: int) -> dict[str, float]:
    from replay_tf.benchmarks.peers import Reverb

    workload, spawn = Workload.in_folder(game, folder), multiprocessing.get_context("spawn")
    total = _WRITERS * steps
    receiver: Any
    if name == REVERB:
        receiver = Reverb(workload.example(), total)
        targets = [receiver.server.port] * _WRITERS
    else:
        buffer = replay_tf.ReplayBuffer(spec_like(workload.example()), total, num_streams=_WRITERS)
        receiver = replay_tf.ActorHub(buffer)
        targets = [receiver.writer(stream) for stream in range(_WRITERS)]
    line, sent = spawn.Barrier(_WRITERS + 1), spawn.Array("q", _WRITERS)
    writers = [
        spawn.Process(target=_write, args=(target, workload, part, steps, line, sent))
        for part, target in enumerate(targets)
    ]
    for writer in writers:
        writer.start()
    freeze_heap()
    line.wait(_WAIT_SECONDS)
    started, cpu = time.perf_counter(), time.process_time()
    line.wait(_WAIT_SECONDS)
    timed = total - 100 * _WRITERS
    found = {
        "steps/s": timed / (time.perf_counter() - started),
        "learner CPU µs/step": (time.process_time() - cpu) / timed * 1e6,
    }
    for writer in writers:
        writer.join()
    receiver.close()
    if name == REVERB:
        return found
    if len(buffer) != total:
        raise replay_tf.ReplayError(f"the hub stored {len(buffer)} of {total} steps")
    return {**found, "B/step crossing": sum(sent[:]) / total}
