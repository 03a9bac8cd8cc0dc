"""The suite on how much a busy Python thread slows a loop that writes priorities back."""

from statistics import median

import replay_tf
from replay_tf.benchmarks import comparison, side_by_side, trials
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.measuring import SelfTimed, interleaved, ratio, spec_like
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.roster import OURS, TF_UNIFORM, available
from replay_tf.benchmarks.traced_trials import ALONE, BUSY, Row
from replay_tf.benchmarks.workloads import Workload

_TABLE = "Prioritized NStep(3) with update_priorities, and the peer's windows of 2"
_TURN_SECONDS = 0.25


def write_back(options: Options, report: Report) -> None:
    """Our loop's slowdown beside a thread that steps CartPole, against that of the peer's loop."""
    if not available([TF_UNIFORM], options, report):
        return
    game, steps = options.main_game, options.scaled(comparison.SPEED_STEPS)
    options.record(game, steps)
    rows = isolated(_slowdowns, game, options.folder, steps, side_by_side.repeats(options))
    for name, row in rows.items():
        report.row(_TABLE, name, row)
    for batch in trials.BATCHES:
        ours, theirs = (rows[f"{name}, {batch}"]["slowdown"] for name in (OURS, TF_UNIFORM))
        report.at_most(f"write-back of {batch}: slowdown over {TF_UNIFORM}'s", ours / theirs, 1)


def _slowdowns(game: str, folder: str, steps: int, repeats: int) -> dict[str, Row]:
    """A row for each buffer and batch size. In each setting the peer's fastest way counts."""
    import tensorflow as tf

    from replay_tf.benchmarks.contention import BesideCartPole, ClockedLoop

    workload = Workload.in_folder(game, folder)
    peers, _ = trials.filled([TF_UNIFORM], workload, steps)
    spec = spec_like(workload.example())
    buffer = replay_tf.ReplayBuffer(spec, steps, sampler=replay_tf.Prioritized())
    for step in workload.steps(steps):
        buffer.add_batch(step)

    def update(element: tuple) -> tf.Tensor:
        keys = element[1].keys
        return buffer.update_priorities(keys, tf.random.uniform(keys.shape, 0.1, 2.0))

    rows: dict[str, Row] = {}
    for batch in trials.BATCHES:
        ours = ClockedLoop(buffer.as_dataset(batch, replay_tf.NStep(3, 0.99)), update)
        theirs = [ClockedLoop(make()) for make in peers[TF_UNIFORM].datasets(batch).values()]
        loops = {OURS: [ours], TF_UNIFORM: theirs}
        contended = {name: [*map(BesideCartPole, own)] for name, own in loops.items()}
        turns: list[SelfTimed] = [ours, *theirs, *contended[OURS], *contended[TF_UNIFORM]]
        times = interleaved({loop: loop for loop in turns}, repeats, _TURN_SECONDS)
        medians = {loop: median(own) for loop, own in times.items()}
        for name in loops:
            alone = min(loops[name], key=medians.__getitem__)
            busy = min(contended[name], key=medians.__getitem__)
            rows[f"{name}, {batch}"] = {
                f"{ALONE}, µs": medians[alone],
                f"{BUSY}, µs": medians[busy],
                "slowdown": ratio(times[busy], times[alone]),
                "CartPole steps/s": median(busy.rates),
            }
    return rows
