"""The suites with actor processes, and with Ray."""

from statistics import median

import replay_tf
from replay_tf.benchmarks.isolation import isolated, loopback_prefix
from replay_tf.benchmarks.measuring import interleaved, spec_like
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.workloads import Workload
from tests.local_ray import local_cluster

_WRITERS, _STEPS = 2, 20_000
_WAIT_SECONDS = 600


def ray_shards(options: Options, report: Report) -> None:
    """Batches a second from one and two shards on a local two-node cluster."""
    if loopback_prefix() is None:
        report.note("Skipped Ray, which runs only in a loopback-only network namespace.")
    elif report.has("ray", "Ray"):
        steps, game = options.scaled(_STEPS), options.main_game
        options.record(game, steps)
        found = isolated(_ray_rates, game, options.folder, steps, loopback_only=True)
        for name, rates in found.items():
            report.row(f"Ray, prioritized NStep(3), {game}", name, rates)


def _ray_rates(game: str, folder: str, steps: int) -> dict[str, dict[str, float]]:
    workload, rates = Workload.in_folder(game, folder), {}
    with local_cluster():
        for shards in (1, 2):
            spec, sampler = spec_like(workload.example()), replay_tf.Prioritized()
            with replay_tf.RayReplayBuffer(
                spec, 2 * steps, num_shards=shards, num_streams=2, sampler=sampler
            ) as buffer:
                for stream in range(2):
                    with buffer.writer(stream) as writer:
                        for step in workload.steps(steps):
                            writer.add_batch(step)
                calls = {
                    f"batches/s of {batch}": buffer.as_dataset(batch, replay_tf.NStep(3, 0.99))
                    for batch in (32, 256)
                }
                times = interleaved(calls, 5, budget=0.4)
                rates[f"{shards} shard(s)"] = {
                    name: 1e6 / median(own) for name, own in times.items()
                }
    return rates
