"""Traced reading of our buffer and of `TFUniformReplayBuffer`: alone, prefetched, and contended."""

from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from replay_tf.benchmarks import trials
from replay_tf.benchmarks.measuring import Traced, interleaved, ratio
from replay_tf.benchmarks.roster import OURS, TF_UNIFORM
from replay_tf.benchmarks.workloads import Workload
from replay_tf.core.errors import ReplayError

if TYPE_CHECKING:
    import tensorflow as tf

    from replay_tf.benchmarks.peers import Peer

ALONE, PREFETCHED, BUSY = SETTINGS = ("alone", "prefetched", "beside CartPole")
_PARALLEL = "parallel"  # The way of TF-Agents' tutorials.
_MOST_BUSY_REPEATS = 5

Row = dict[str, float | str]


class _Way(NamedTuple):
    """One buffer's way of reading, such as plain or prefetched."""

    buffer: str
    name: str


def lead(batch: int) -> str:
    """The column that has our speed over the peer's."""
    return f"{batch}x2: x TFUniform"


def speed(name: str, folder: str, steps: int, repeats: int, settings: list[str]) -> dict[str, Row]:
    """A row of figures for each setting. Each buffer is filled once. Run it in a fresh process."""
    peers, digests = trials.filled([OURS, TF_UNIFORM], Workload.in_folder(name, folder), steps)
    rows: dict[str, Row] = {setting: {} for setting in settings}
    for batch in trials.BATCHES:
        datasets = _datasets(peers, batch)
        ways = {setting: _ways(peers, batch, setting) for setting in settings}
        for way in dict.fromkeys(way for own in ways.values() for way in own):
            if not trials.is_exact(peers[way.buffer], datasets[way], trials.TRACED, digests):
                raise ReplayError(f"{way.buffer} sampled something that was not added, on {name}")
        # The peer's parallel reading belongs to two settings, and is timed once for both.
        quiet = {way for setting in settings if setting != BUSY for way in ways[setting]}
        times = interleaved({way: Traced(datasets[way]) for way in sorted(quiet)}, repeats)
        for setting, row in rows.items():
            if setting == BUSY:
                row |= _beside_cartpole({way: datasets[way] for way in ways[BUSY]}, batch, repeats)
            else:
                row |= _row({way: times[way] for way in ways[setting]}, batch)
    return rows


def _datasets(peers: dict[str, "Peer"], batch: int) -> dict[_Way, "tf.data.Dataset"]:
    datasets = {
        _Way(name, way): make()
        for name, peer in peers.items()
        for way, make in peer.datasets(batch).items()
    }
    return datasets | {_Way(OURS, _PARALLEL): peers[OURS].tutorial_dataset(batch)}


def _ways(peers: dict[str, "Peer"], batch: int, setting: str) -> list[_Way]:
    if setting == PREFETCHED:
        return [_Way(name, _PARALLEL) for name in peers]
    return [_Way(name, way) for name, peer in peers.items() for way in peer.datasets(batch)]


def _beside_cartpole(datasets: dict[_Way, "tf.data.Dataset"], batch: int, repeats: int) -> Row:
    from replay_tf.benchmarks.contention import BesideCartPole, ClockedLoop

    loops = {way: BesideCartPole(ClockedLoop(dataset)) for way, dataset in datasets.items()}
    times = interleaved(loops, min(repeats, _MOST_BUSY_REPEATS))
    return _row(times, batch) | {
        f"CartPole steps/s, ours {batch}x2": median(loops[_fastest(times, OURS)].rates),
        f"CartPole steps/s, TFUniform {batch}x2": median(loops[_fastest(times, TF_UNIFORM)].rates),
    }


def _row(times: dict[_Way, list[float]], batch: int) -> Row:
    ours, theirs = _fastest(times, OURS), _fastest(times, TF_UNIFORM)
    return {
        lead(batch): ratio(times[theirs], times[ours]),
        f"ours {batch}x2 µs": median(times[ours]),
        f"TFUniform {batch}x2 µs": median(times[theirs]),
        f"TFUniform's way, {batch}x2": theirs.name,
    }


def _fastest(times: dict[_Way, list[float]], buffer: str) -> _Way:
    return min((way for way in times if way.buffer == buffer), key=lambda way: median(times[way]))
