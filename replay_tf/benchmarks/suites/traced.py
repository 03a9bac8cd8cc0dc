"""The suites on speed inside `tf.function`: alone, prefetched, and beside a busy Python thread."""

import replay_tf
from replay_tf.benchmarks import tables, timing
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.peers import OURS, TF_UNIFORM, available
from replay_tf.benchmarks.report import Options, Report, Table
from replay_tf.benchmarks.suites import atari, colour
from replay_tf.benchmarks.tables import over_uniform
from replay_tf.benchmarks.trials import (
    BATCHES,
    BUSY,
    PREFETCHED,
    SPEED_STEPS,
    TRACED,
    filled,
    measure_speed,
    reading,
)
from replay_tf.benchmarks.workloads import Case, spec_like

_TITLES = {TRACED: "alone", PREFETCHED: PREFETCHED, BUSY: BUSY}
# These give our least speed over TFUniformReplayBuffer's, by mode and batch size.
_TARGETS = {
    "Atari": {
        TRACED: atari.TRACED_TARGETS,
        PREFETCHED: {32: 1.5, 256: 2.2},
        BUSY: {32: 1.5, 256: 1.8},
    },
    "colour": {
        TRACED: colour.TRACED_TARGETS,
        PREFETCHED: {32: 0.9, 256: 0.9},
        BUSY: {32: 0.9, 256: 0.9},
    },
}
_WRITE_BACK_TURN_SECONDS = 0.25


def traced(options: Options, report: Report) -> None:
    """Measures our speed over `TFUniformReplayBuffer`'s on all real frames, in each mode."""
    if not available([TF_UNIFORM], options, report):
        return
    games = [options.case(game, options.scaled(SPEED_STEPS)) for game in options.games]
    _compare("Atari", games, report.tables.get(tables.ATARI_SPEED), options, report)
    in_colour = colour.colour_cases(options, report)
    if in_colour:
        _compare("colour", in_colour, report.tables.get(tables.COLOUR_SPEED), options, report)


def _compare(
    kind: str, cases: list[Case], earlier: Table | None, options: Options, report: Report
) -> None:
    """Adds a table for each mode. What an `earlier` suite has timed alone is not timed again."""
    titles = {mode: f"Traced, {kind}, {title}" for mode, title in _TITLES.items()}
    modes = [PREFETCHED, BUSY] if earlier else [TRACED, PREFETCHED, BUSY]
    for case in cases:
        if earlier:
            leads = {
                over_uniform(f"{batch}x2"): earlier[case.label][
                    over_uniform(reading(TRACED, batch))
                ]
                for batch in BATCHES
            }
            report.row(titles[TRACED], case.label, leads)
        speeds = measure_speed([OURS, TF_UNIFORM], case, options, modes)
        for mode in modes:
            report.row(titles[mode], case.label, tables.mode_row(speeds, mode))
    for mode, targets in _TARGETS[kind].items():
        means = report.add_means(titles[mode])
        for batch, least in targets.items():
            target = f"{kind}, {_TITLES[mode]}: traced {batch}x2, speed over {TF_UNIFORM}"
            report.at_least(target, means[over_uniform(f"{batch}x2")], least)


def write_back(options: Options, report: Report) -> None:
    """Measures how much a busy thread slows our loop that updates priorities, and the peer's."""
    if not available([TF_UNIFORM], options, report):
        return
    case = options.case(options.main_game, options.scaled(SPEED_STEPS))
    rows = isolated(_slowdown_trial, case, options.turns)
    report.tables["Prioritized NStep(3) with update_priorities, and the peer's windows of 2"] = rows
    for batch in BATCHES:
        ratio = rows[f"{OURS}, {batch}"]["slowdown"] / rows[f"{TF_UNIFORM}, {batch}"]["slowdown"]
        report.at_most(f"write-back of {batch}: slowdown over {TF_UNIFORM}'s", ratio, 1)


def _slowdown_trial(case: Case, turns: int) -> Table:
    """Returns a row for each buffer and batch size. In each mode the peer's fastest way counts."""
    import tensorflow as tf

    peer = filled(TF_UNIFORM, case)
    spec = spec_like(case.workload.example())
    buffer = replay_tf.ReplayBuffer(spec, case.steps, sampler=replay_tf.Prioritized())
    for step in case.workload.steps(case.steps):
        buffer.add_batch(step)

    def update_priorities(element: tuple) -> tf.Tensor:
        _, info = element
        return buffer.update_priorities(info.keys, tf.random.uniform(info.keys.shape, 0.1, 2.0))

    rows = {}
    for batch in BATCHES:
        ours = buffer.as_dataset(batch, replay_tf.NStep(3, 0.99))
        timers = {}
        for mode, background in {TRACED: None, BUSY: timing.cartpole_player()}.items():
            timers[OURS, mode] = {"plain": timing.clocked_loop(ours, background, update_priorities)}
            timers[TF_UNIFORM, mode] = {
                way: timing.clocked_loop(dataset, background)
                for way, dataset in peer.ways_to_read(batch).items()
            }
        fastest = timing.fastest_in_turns(timers, turns, _WRITE_BACK_TURN_SECONDS)
        for name in (OURS, TF_UNIFORM):
            alone, busy = fastest[name, TRACED], fastest[name, BUSY]
            rows[f"{name}, {batch}"] = {
                "alone, µs": alone.median,
                f"{BUSY}, µs": busy.median,
                "slowdown": busy.over(alone),
                "CartPole steps/s": busy.background_rate,
            }
    return rows
