"""The suites that put replay_tf beside other buffers."""

from statistics import geometric_mean, median

from replay_tf.benchmarks import trials
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.measuring import ratio
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.roster import (
    CPPRB,
    OURS,
    OURS_16_STREAMS,
    PY_HASHED,
    PY_UNIFORM,
    REVERB,
    TF_UNIFORM,
    available,
)
from replay_tf.benchmarks.scene import SCENES
from replay_tf.benchmarks.workloads import CHANNEL_FIRST, NOISE, VECTORS
from replay_tf.core.errors import ReplayError

SUMMARY = "Atari, geometric mean over the games"
RESIDENT = "resident B/step"
_SPEED_STEPS, _SHORT_STEPS, _LONG_STEPS, _SWITCH_STEPS = 10_000, 30_000, 200_000, 50_000
_REPEATS = 7
_TIMED = ("add", "batch 32", "batch 256")
_SPEED_TARGETS = [
    ("batch 256", TF_UNIFORM, 1.0),
    ("batch 256", REVERB, 12),
    ("batch 256", CPPRB, 12),
    ("batch 256", PY_HASHED, 3),
    ("batch 32", TF_UNIFORM, 0.7),
    ("batch 32", PY_HASHED, 10),
    ("add", CPPRB, 1.0),
    ("add", PY_HASHED, 3),
]


def atari(options: Options, report: Report) -> None:
    """Memory and speed on each game, beside every peer."""
    peers = available([OURS, TF_UNIFORM, PY_HASHED, REVERB, CPPRB], options, report)
    short, long = options.scaled(_SHORT_STEPS), options.scaled(_LONG_STEPS)
    speeds, shorts, longs = [], [], []
    for game in options.games:
        options.record(game, long + 1)
        shorts.append(_memory(OURS, [game], options, short))
        longs.append(_memory(OURS, [game], options, long))
        speeds.append(_speed(peers, game, options, _SPEED_STEPS, saves=game == options.main_game))
        figures = {
            f"B/step at {short:,}": shorts[-1]["resident"],
            f"B/step at {long:,}": longs[-1]["resident"],
            "by stats()": longs[-1]["counted"],
        }
        report.row("Atari, by game", game, figures | _times_beside_uniform(speeds[-1]))
    resident = {OURS: geometric_mean(figures["resident"] for figures in longs)}
    for peer in peers[1:]:
        steps = options.scaled(_SPEED_STEPS)
        resident[peer] = _memory(peer, [options.main_game], options, steps)["resident"]
    saved = speeds[options.games.index(options.main_game)]
    for name, own in saved.items():
        times = {
            f"{what} µs": geometric_mean(median(game[name][what]) for game in speeds)
            for what in _TIMED
            if what in own
        }
        is_exact = all(game[name]["exact"] for game in speeds) if "exact" in own else None
        extras = {
            "checkpoint B/step": own.get("file"),
            "save s": own.get("save"),
            "exact": is_exact,
        }
        report.row(SUMMARY, name, {RESIDENT: resident.get(name), **times, **extras})
    report.at_most(f"resident B/step at {long:,} steps", resident[OURS], 400)
    report.at_most(
        f"resident B/step at {short:,} steps", geometric_mean(f["resident"] for f in shorts), 600
    )
    errors = (abs(figures["counted"] / figures["resident"] - 1) for figures in longs)
    report.at_most("stats().bytes_used off resident memory, worst game", max(errors), 0.2)
    for what, peer, bound in _SPEED_TARGETS:
        if peer in peers:
            factor = geometric_mean(ratio(game[peer][what], game[OURS][what]) for game in speeds)
            report.at_least(f"{what}: speed over {peer}", factor, bound)
    factor = geometric_mean(
        ratio(game[OURS]["add"], game[OURS_16_STREAMS]["add"]) for game in speeds
    )
    report.at_least("add: speed a step with 16 streams over 1", factor, 1)


def workloads(options: Options, report: Report) -> None:
    """Channel-first Atari, rendered colour stacks, noise and vectors."""
    channel_first = options.main_game + CHANNEL_FIRST
    extra_peers = {channel_first: [PY_HASHED], VECTORS: [PY_UNIFORM]}
    scenes = SCENES if report.has("cv2", "the scenes that OpenCV draws") else ()
    for name in (channel_first, *scenes, NOISE, VECTORS):
        peers = available([OURS, TF_UNIFORM, *extra_peers.get(name, [])], options, report)
        steps = options.scaled(_LONG_STEPS if name == VECTORS else _SHORT_STEPS)
        options.record(name, steps + 1)
        memory, speed = _memory(OURS, [name], options, steps), _speed(peers, name, options, 10_000)
        figures = {RESIDENT: memory["resident"], "frames/step": memory["frames"]}
        report.row("Other workloads", name, figures | _times_beside_uniform(speed))
        bounds: dict[str, float] = {}
        if name == channel_first:
            report.at_most(f"{name}: resident B/step", memory["resident"], 1200)
            bounds = {PY_HASHED: 3}
        elif name == NOISE:
            raw = memory["frames"] * 84 * 84
            report.at_most("noise: memory over raw distinct frames", memory["resident"] / raw, 1.05)
        elif name == VECTORS:
            bounds = {PY_UNIFORM: 1, TF_UNIFORM: 0.5}
        for peer in (peer for peer in bounds if peer in peers):
            factor = min(ratio(speed[peer][what], speed[OURS][what]) for what in _TIMED[1:])
            report.at_least(f"{name}: speed over {peer}, worse batch size", factor, bounds[peer])


def switch(options: Options, report: Report) -> None:
    """One buffer whose game changes, against a buffer for each game."""
    steps = options.scaled(_SWITCH_STEPS)
    for game in options.games:
        options.record(game, steps)
    together = _memory(OURS, list(options.games), options, steps)["resident"]
    apart = [_memory(OURS, [game], options, steps)["resident"] for game in options.games]
    figures = {"in one buffer": together, "apart": sum(apart) / len(apart)}
    report.row(f"The game switched every {steps:,} steps", RESIDENT, figures)
    report.at_most("switching games: memory over apart", together / figures["apart"], 1.3)


def _memory(peer: str, names: list[str], options: Options, steps: int) -> dict[str, float]:
    arguments = (peer, names, options.folder, steps)
    figures = isolated(trials.memory, *arguments, loopback_only=peer == REVERB)
    return {**figures, "resident": max(figures["resident"], 1)}  # A tiny run can come out below 0.


def _speed(peers: list[str], name: str, options: Options, steps: int, saves: bool = False) -> dict:
    repeats = min(options.scaled(10 * _REPEATS, 1), _REPEATS)
    arguments = (peers, name, options.folder, options.scaled(steps), repeats, saves)
    results = isolated(trials.speed, *arguments, loopback_only=REVERB in peers)
    if not results[OURS]["exact"]:
        raise ReplayError(f"replay_tf sampled something that was not added, on {name}")
    return results


def _times_beside_uniform(speed: dict) -> dict[str, float]:
    figures = {f"{what} µs": median(speed[OURS][what]) for what in _TIMED}
    if TF_UNIFORM in speed:
        for what in _TIMED[1:]:
            figures[f"{what}: x TFUniform"] = ratio(speed[TF_UNIFORM][what], speed[OURS][what])
    return figures
