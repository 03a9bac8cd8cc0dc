"""The suites that put replay_tf beside other buffers on Atari, noise and vectors."""

from statistics import geometric_mean, median

from replay_tf.benchmarks import side_by_side
from replay_tf.benchmarks.measuring import ratio
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.roster import (
    CPPRB,
    OURS,
    OURS_16_STREAMS,
    PY_HASHED,
    PY_UNIFORM,
    REVERB,
    STAND_IN,
    TF_UNIFORM,
    available,
)
from replay_tf.benchmarks.side_by_side import RESIDENT, add_means, memory, speed_row, titles
from replay_tf.benchmarks.trials import BATCHES, EAGER, MODES, TRACED, reading
from replay_tf.benchmarks.workloads import CHANNEL_FIRST, NOISE, VECTORS

BY_GAME = "Atari, by game"
TRACED_TARGETS = {32: 2.0, 256: 2.2}  # Our speed over TFUniformReplayBuffer's, by batch size.
_SUMMARY = "Atari, geometric mean over the games"
SPEED_STEPS, SHORT_STEPS, _LONG_STEPS, _SWITCH_STEPS = 10_000, 30_000, 200_000, 50_000
_TABLE_STEPS = 100_000  # The capacity in TF-Agents' DQN example.
_TIMED = ("add", *(reading(batch, mode) for mode in MODES for batch in BATCHES))
_SPEED_TARGETS = [
    *((reading(batch, TRACED), TF_UNIFORM, bound) for batch, bound in TRACED_TARGETS.items()),
    (reading(256, EAGER), TF_UNIFORM, 1.0),
    (reading(256, EAGER), REVERB, 12),
    (reading(256, EAGER), CPPRB, 12),
    (reading(256, EAGER), PY_HASHED, 3),
    (reading(32, EAGER), TF_UNIFORM, 0.7),
    (reading(32, EAGER), PY_HASHED, 10),
    ("add", CPPRB, 1.0),
    ("add", PY_HASHED, 3),
]


def atari(options: Options, report: Report) -> None:
    """Memory and speed on each game, beside every peer."""
    peers = available([OURS, TF_UNIFORM, PY_HASHED, REVERB, CPPRB], options, report)
    resident = {OURS: _memory_by_game(options, report)}
    steps, speeds = options.scaled(SPEED_STEPS), {}
    for game in options.games:
        saves, extras = game == options.main_game, not options.quick
        speeds[game] = side_by_side.speed(peers, game, options, steps, saves, extras)
        report.row(titles(BY_GAME)[1], game, speed_row(speeds[game]))
    add_means(report, titles(BY_GAME)[1])
    for peer in () if options.quick else peers[1:]:
        resident[peer] = memory(peer, [options.main_game], options, steps)["resident"]
    games = list(speeds.values())
    for name, own in speeds[options.main_game].items():
        row = {RESIDENT: resident.get(name)}
        for what in (what for what in _TIMED if what in own):
            row[f"{what} µs"] = geometric_mean(median(game[name][what]) for game in games)
        row |= {"checkpoint B/step": own.get("file"), "save s": own.get("save")}
        row["exact"] = all(game[name]["exact"] for game in games) if "exact" in own else None
        report.row(_SUMMARY, name, row)

    def lead(name: str, over: str, what: str) -> float:
        return geometric_mean(ratio(game[over][what], game[name][what]) for game in games)

    for peer in peers[1:]:
        report.row("Atari, our speed over", peer, {what: lead(OURS, peer, what) for what in _TIMED})
    for what, peer, bound in _SPEED_TARGETS:
        if peer in peers:
            report.at_least(f"Atari: {what}, speed over {peer}", lead(OURS, peer, what), bound)
    if not options.quick:
        factor = lead(OURS_16_STREAMS, OURS, "add")
        report.at_least("add: speed a step with 16 streams over 1", factor, 1)


def _memory_by_game(options: Options, report: Report) -> float:
    """Returns the mean resident bytes a step, at the most steps."""
    bounds = {SHORT_STEPS: 600} if options.quick else {SHORT_STEPS: 600, _LONG_STEPS: 400}
    table, most = titles(BY_GAME)[0], options.scaled(max(bounds))
    for game in options.games:
        options.record(game, most)
    for count, bound in bounds.items():
        steps = options.scaled(count)
        found = {game: memory(OURS, [game], options, steps) for game in options.games}
        mean = geometric_mean(own["resident"] for own in found.values())
        report.at_most(f"Atari: resident B/step at {steps:,} steps", mean, bound)
        for game, own in found.items():
            if count == max(bounds):
                row = side_by_side.memory_row(own, game, options, options.scaled(SPEED_STEPS))
                report.row(table, game, {"steps": steps, **row})
            else:
                report.row(table, game, {f"B/step at {steps:,}": own["resident"]})
    add_means(report, table)
    if not options.quick:
        errors = (abs(own["counted"] / own["resident"] - 1) for own in found.values())
        report.at_most("stats().bytes_used off resident memory, worst game", max(errors), 0.2)
    return mean


def stand_in(options: Options, report: Report) -> None:
    """`replay_tf.reverb` beside Reverb, both through TF-Agents' observer and `as_dataset`."""
    peers, steps = available([STAND_IN, REVERB], options, report), options.scaled(_TABLE_STEPS)
    over = "The stand-in's lead over Reverb"
    for game in options.games if peers else ():
        options.record(game, steps)
        resident = {peer: memory(peer, [game], options, steps)["resident"] for peer in peers}
        speed = side_by_side.speed(peers, game, options, options.scaled(SPEED_STEPS))
        for peer in peers:
            times = {f"{what} µs": median(speed[peer][what]) for what in _TIMED}
            report.row(f"Through TF-Agents: {peer}", game, {RESIDENT: resident[peer], **times})
        if len(peers) > 1:
            leads = {what: ratio(speed[REVERB][what], speed[STAND_IN][what]) for what in _TIMED}
            report.row(over, game, {"memory": resident[REVERB] / resident[STAND_IN], **leads})
    for peer in peers:
        add_means(report, f"Through TF-Agents: {peer}")
    for what, lead in add_means(report, over).items() if len(peers) > 1 else ():
        report.at_least(
            f"stand-in: {what}, lead over Reverb", lead, 15 if what == "memory" else 1.5
        )


def workloads(options: Options, report: Report) -> None:
    """Channel-first Atari, noise and vectors."""
    channel_first = options.main_game + CHANNEL_FIRST
    extra_peers = {channel_first: [PY_HASHED], VECTORS: [PY_UNIFORM]}
    eager = [reading(batch, EAGER) for batch in BATCHES]
    for name in (channel_first, NOISE, VECTORS):
        peers = available([OURS, TF_UNIFORM, *extra_peers.get(name, [])], options, report)
        steps = options.scaled(_LONG_STEPS if name == VECTORS else SHORT_STEPS)
        options.record(name, steps)
        found = memory(OURS, [name], options, steps)
        speed = side_by_side.speed(peers, name, options, options.scaled(SPEED_STEPS))
        figures = {RESIDENT: found["resident"], "frames/step": found["frames"]}
        report.row("Other workloads", name, figures | speed_row(speed))
        bounds: dict[str, float] = {}
        if name == channel_first:
            report.at_most(f"{name}: resident B/step", found["resident"], 1200)
            bounds = {PY_HASHED: 3}
        elif name == NOISE:
            raw = found["frames"] * 84 * 84
            report.at_most("noise: memory over raw distinct frames", found["resident"] / raw, 1.05)
        elif name == VECTORS:
            bounds = {PY_UNIFORM: 1, TF_UNIFORM: 0.5}
        for peer in (peer for peer in bounds if peer in peers):
            factor = min(ratio(speed[peer][what], speed[OURS][what]) for what in eager)
            report.at_least(
                f"{name}: eager speed over {peer}, worse batch size", factor, bounds[peer]
            )
