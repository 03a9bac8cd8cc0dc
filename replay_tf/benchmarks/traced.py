"""The suite on speed inside `tf.function`: alone, prefetched, and beside a busy Python thread."""

from replay_tf.benchmarks import colour, comparison, side_by_side, traced_trials
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.roster import TF_UNIFORM, available
from replay_tf.benchmarks.side_by_side import add_means, over_uniform, titles
from replay_tf.benchmarks.traced_trials import ALONE, BUSY, PREFETCHED, SETTINGS, Row, lead
from replay_tf.benchmarks.trials import BATCHES, TRACED

_ATARI, _COLOUR = "Atari", "colour"
# Our speed over TFUniformReplayBuffer's, by batch size.
_TARGETS = {
    (_ATARI, ALONE): comparison.TRACED_TARGETS,
    (_ATARI, PREFETCHED): {32: 1.5, 256: 2.2},
    (_ATARI, BUSY): {32: 1.5, 256: 1.8},
    (_COLOUR, ALONE): colour.TRACED_TARGETS,
    (_COLOUR, PREFETCHED): {32: 0.9, 256: 0.9},
    (_COLOUR, BUSY): {32: 0.9, 256: 0.9},
}
# The tables in which the `atari` and `colour` suites give the speed alone.
_EARLIER_TABLES = {_ATARI: titles(comparison.BY_GAME)[1], _COLOUR: titles(colour.COLOUR)[1]}


def traced(options: Options, report: Report) -> None:
    """Speed over `TFUniformReplayBuffer` on every real source, in each setting."""
    if not available([TF_UNIFORM], options, report):
        return
    steps = options.scaled(comparison.SPEED_STEPS)
    for game in options.games:
        options.record(game, steps)
    games = [(game, game, steps) for game in options.games]
    _measure(_ATARI, games, options, report)
    if sources := list(colour.runnable(options, report)):
        _measure(_COLOUR, sources, options, report)


def _measure(
    kind: str, sources: list[tuple[str, str, int]], options: Options, report: Report
) -> None:
    """What an earlier suite of this run has timed alone is not timed again."""
    earlier = report.tables.get(_EARLIER_TABLES[kind])
    settings = [PREFETCHED, BUSY] if earlier else list(SETTINGS)
    tables = {setting: f"Traced, {kind}, {setting}" for setting in SETTINGS}
    repeats = side_by_side.repeats(options)
    for label, name, steps in sources:
        rows = isolated(traced_trials.speed, name, options.folder, steps, repeats, settings)
        if earlier:
            rows[ALONE] = _leads_in(earlier[label])
        for setting, table in tables.items():
            report.row(table, label, rows[setting])
    for setting, table in tables.items():
        means = add_means(report, table)
        for batch, bound in _TARGETS[kind, setting].items():
            target = f"{kind}, {setting}: traced {batch}x2, speed over {TF_UNIFORM}"
            report.at_least(target, means[lead(batch)], bound)


def _leads_in(row: Row) -> Row:
    return {lead(batch): row[over_uniform(batch, TRACED)] for batch in BATCHES}
