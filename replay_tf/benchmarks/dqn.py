"""The suite on TF-Agents' DQN, trained on Pong while a collector thread plays and adds."""

from statistics import median

from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.measuring import ratio
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.roster import TF_HASHED, TF_UNIFORM, available
from replay_tf.core.tf_agents_import import prefer_keras_2

_GAME = "pong"
_STEPS, _REPEATS, _TURN_MILLISECONDS = 10_000, 15, 3_000


def dqn(options: Options, report: Report) -> None:
    """Updates a second with the drop-in and with the buffer that it replaces."""
    if not available([TF_UNIFORM], options, report):
        return
    steps = options.scaled(_STEPS)
    options.record(_GAME, steps)
    repeats = options.scaled(_REPEATS, 1)
    budget = options.scaled(_TURN_MILLISECONDS, 100) / 1000
    found = isolated(_train, options.folder, steps, repeats, budget)
    table = "DQN on Pong beside a collector thread"
    for name, rates in found.items():
        report.row(table, name, {what: median(own) for what, own in rates.items()})
    ours, theirs = found[TF_HASHED], found[TF_UNIFORM]
    leads = {what: ratio(ours[what], theirs[what]) for what in ours}
    report.row(table, "ratio", leads)
    report.at_least(f"DQN: updates a second over {TF_UNIFORM}'s", leads["updates/s"], 1)


def _train(
    folder: str, steps: int, repeats: int, budget: float
) -> dict[str, dict[str, list[float]]]:
    prefer_keras_2()
    from replay_tf.benchmarks.dqn_trial import train_in_turns

    return train_in_turns(_GAME, folder, steps, repeats, budget)
