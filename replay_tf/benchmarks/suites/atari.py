"""The suites that put replay_tf beside its peers on Atari, noise and vectors."""

from statistics import geometric_mean

from replay_tf.benchmarks import tables
from replay_tf.benchmarks.peers import (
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
from replay_tf.benchmarks.report import MEAN, Options, Report, Row
from replay_tf.benchmarks.tables import ATARI_MEMORY, ATARI_SPEED, RESIDENT
from replay_tf.benchmarks.trials import (
    ADD,
    BATCHES,
    EAGER,
    SPEED_STEPS,
    TABLE_STEPS,
    TRACED,
    Speeds,
    measure_memory,
    measure_speed,
    reading,
)
from replay_tf.benchmarks.workloads import NOISE, VECTORS, Case

TRACED_TARGETS = {32: 2.0, 256: 2.2}  # Our least speed over TFUniformReplayBuffer's, by batch size.
SHORT_STEPS, _LONG_STEPS = 30_000, 200_000
_TIMED = (ADD, *tables.READINGS)
# Each is what is timed, a peer, and our least speed over that peer's.
_SPEED_TARGETS = [
    *((reading(TRACED, batch), TF_UNIFORM, least) for batch, least in TRACED_TARGETS.items()),
    (reading(EAGER, 256), TF_UNIFORM, 1.0),
    (reading(EAGER, 256), REVERB, 12),
    (reading(EAGER, 256), CPPRB, 12),
    (reading(EAGER, 256), PY_HASHED, 3),
    (reading(EAGER, 32), TF_UNIFORM, 0.7),
    (reading(EAGER, 32), PY_HASHED, 10),
    (ADD, CPPRB, 1.0),
    (ADD, PY_HASHED, 3),
]


def atari(options: Options, report: Report) -> None:
    """Measures memory and speed on each game, beside every peer."""
    peers = available([TF_UNIFORM, PY_HASHED, REVERB, CPPRB], options, report)
    cases = {game: options.case(game, options.scaled(SPEED_STEPS)) for game in options.games}
    _memory_by_game(cases, options, report)
    speeds = {}
    for game, case in cases.items():
        speeds[game] = measure_speed(
            [OURS, *peers],
            case,
            options,
            with_checkpoints=game == options.main_game,
            with_extras=not options.quick,
        )
        report.row(ATARI_SPEED, game, tables.speed_row(speeds[game]))
    report.add_means(ATARI_SPEED)

    # The peers compress little, so their memory is measured on one game alone.
    resident = {OURS: report.tables[ATARI_MEMORY][MEAN][RESIDENT]}
    if not options.quick:
        resident |= {
            peer: measure_memory(peer, cases[options.main_game]).resident for peer in peers
        }
    for name in speeds[options.main_game].timings:
        row = {RESIDENT: resident.get(name), **_summary(name, speeds, options.main_game)}
        report.row("Atari, geometric mean over the games", name, row)

    def mean_lead(what: str, over: str, of: str = OURS) -> float:
        return geometric_mean(game.lead(what, over, of) for game in speeds.values())

    for peer in peers:
        report.row("Atari, our speed over", peer, {what: mean_lead(what, peer) for what in _TIMED})
    for what, peer, least in _SPEED_TARGETS:
        if peer in peers:
            report.at_least(f"Atari: {what}, speed over {peer}", mean_lead(what, peer), least)
    if not options.quick:
        lead = mean_lead(ADD, over=OURS, of=OURS_16_STREAMS)
        report.at_least("add: speed a step with 16 streams over 1", lead, 1)


def _memory_by_game(png_cases: dict[str, Case], options: Options, report: Report) -> None:
    """Measures our memory at each size, and gives the largest size a full row."""
    most_bytes = {SHORT_STEPS: 600} if options.quick else {SHORT_STEPS: 600, _LONG_STEPS: 400}
    for size, most in most_bytes.items():
        steps = options.scaled(size)
        found = {game: measure_memory(OURS, options.case(game, steps)) for game in options.games}
        mean = geometric_mean(memory.resident for memory in found.values())
        report.at_most(f"Atari: resident B/step at {steps:,} steps", mean, most)
        for game, memory in found.items():
            if size == max(most_bytes):
                row = {"steps": steps, **tables.memory_row(memory, png_cases[game])}
            else:
                row = {f"B/step at {steps:,}": memory.resident}
            report.row(ATARI_MEMORY, game, row)
    report.add_means(ATARI_MEMORY)
    if not options.quick:
        error = max(abs(memory.bytes_used / memory.resident - 1) for memory in found.values())
        report.at_most("stats().bytes_used off resident memory, worst game", error, 0.2)


def _summary(name: str, speeds: dict[str, Speeds], main_game: str) -> Row:
    """Returns one buffer's mean times over the games, and its checkpoint of the main game."""
    main = speeds[main_game]
    row: Row = {
        f"{what} µs": geometric_mean(game.timings[name][what].median for game in speeds.values())
        for what in _TIMED
        if what in main.timings[name]
    }
    if name not in main.is_exact:  # It is one of the extras.
        return row | dict.fromkeys([*main.checkpoints[OURS], "exact"])
    is_exact = all(game.is_exact[name] for game in speeds.values())
    return row | main.checkpoints[name] | {"exact": is_exact}


def stand_in(options: Options, report: Report) -> None:
    """Puts `replay_tf.reverb` beside Reverb, both through TF-Agents' observer and `as_dataset`."""
    names = available([STAND_IN, REVERB], options, report)
    if not names:
        return
    lead_table = "The stand-in's lead over Reverb"
    for game in options.games:
        case = options.case(game, options.scaled(TABLE_STEPS))
        resident = {name: measure_memory(name, case).resident for name in names}
        speeds = measure_speed(names, case._replace(steps=options.scaled(SPEED_STEPS)), options)
        for name in names:
            times = {f"{what} µs": speeds.timings[name][what].median for what in _TIMED}
            report.row(f"Through TF-Agents: {name}", game, {RESIDENT: resident[name], **times})
        if REVERB in names:
            leads = {what: speeds.lead(what, over=REVERB, of=STAND_IN) for what in _TIMED}
            report.row(lead_table, game, {"memory": resident[REVERB] / resident[STAND_IN], **leads})
    for name in names:
        report.add_means(f"Through TF-Agents: {name}")
    if REVERB in names:
        for what, lead in report.add_means(lead_table).items():
            least = 15 if what == "memory" else 1.5
            report.at_least(f"stand-in: {what}, lead over Reverb", lead, least)


def other_workloads(options: Options, report: Report) -> None:
    """Measures channel-first Atari, noise and vectors."""

    def measure(case: Case, least_leads: dict[str, float]) -> Row:
        names = available([*dict.fromkeys([OURS, TF_UNIFORM, *least_leads])], options, report)
        memory = measure_memory(OURS, case)
        speeds = measure_speed(names, case._replace(steps=options.scaled(SPEED_STEPS)), options)
        row = {RESIDENT: memory.resident, "frames/step": memory.unique_frames}
        report.row("Other workloads", case.label, row | tables.speed_row(speeds))
        for peer, least in least_leads.items():
            if peer in names:
                lead = min(speeds.lead(reading(EAGER, batch), peer) for batch in BATCHES)
                target = f"{case.label}: eager speed over {peer}, worse batch size"
                report.at_least(target, lead, least)
        return row

    game = options.case(options.main_game, options.scaled(SHORT_STEPS)).channel_first()
    row = measure(game, {PY_HASHED: 3})
    report.at_most(f"{game.label}: resident B/step", row[RESIDENT], 1200)
    row = measure(options.case(NOISE, options.scaled(SHORT_STEPS)), {})
    raw_bytes = row["frames/step"] * 84 * 84
    report.at_most("noise: memory over raw distinct frames", row[RESIDENT] / raw_bytes, 1.05)
    measure(options.case(VECTORS, options.scaled(_LONG_STEPS)), {PY_UNIFORM: 1, TF_UNIFORM: 0.5})
