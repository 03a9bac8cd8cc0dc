"""The suite on a buffer that is sharded over a local Ray cluster of two nodes."""

import replay_tf
from replay_tf.benchmarks.isolation import loopback_prefix
from replay_tf.benchmarks.report import Options, Report, Row, Table
from replay_tf.benchmarks.timing import eager_loop, in_turns
from replay_tf.benchmarks.trials import BATCHES
from replay_tf.benchmarks.workloads import Case, spec_like
from tests.endurance.measuring import add_all, isolated
from tests.local_ray import local_cluster

_STREAMS, _STEPS_A_STREAM = 2, 20_000
_TURNS, _TURN_SECONDS = 5, 0.4


def ray_shards(options: Options, report: Report) -> None:
    """Measures batches a second from one shard and from two."""
    if loopback_prefix() is None:
        report.note("Skipped Ray, which runs only in a loopback-only network namespace.")
    elif report.has("ray", "Ray"):
        case = options.case(options.main_game, options.scaled(_STEPS_A_STREAM))
        rows = isolated(_trial, case, loopback_only=True)
        report.tables[f"Ray, prioritized NStep(3), {case.label}"] = rows


def _trial(case: Case) -> Table:
    with local_cluster():
        return {f"{shards} shard(s)": _batch_rates(case, shards) for shards in (1, 2)}


def _batch_rates(case: Case, shards: int) -> Row:
    with replay_tf.RayReplayBuffer(
        spec_like(case.workload.example()),
        _STREAMS * case.steps,
        num_shards=shards,
        num_streams=_STREAMS,
        sampler=replay_tf.Prioritized(),
    ) as buffer:
        for stream in range(_STREAMS):
            with buffer.writer(stream) as writer:
                add_all(writer, case.workload.steps(case.steps))
        view = replay_tf.NStep(3, 0.99)
        timers = {batch: eager_loop(buffer.as_dataset(batch, view)) for batch in BATCHES}
        timings = in_turns(timers, _TURNS, _TURN_SECONDS)
    return {f"batches/s of {batch}": 1e6 / own.median for batch, own in timings.items()}
