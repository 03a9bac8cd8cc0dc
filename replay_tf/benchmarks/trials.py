"""The measurements of buffers side by side. Each function is run in a fresh process."""

import collections
import functools
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64_intdigest

import replay_tf
from replay_tf.benchmarks.measuring import (
    Traced,
    freeze_heap,
    interleaved,
    seconds,
    spec_like,
    trimmed_resident_bytes,
)
from replay_tf.benchmarks.roster import MEMCPY, OURS, OURS_16_STREAMS, OURS_PREFETCHED
from replay_tf.benchmarks.workloads import Workload
from replay_tf.core.spec.trajectories import Trajectory

if TYPE_CHECKING:
    import tensorflow as tf

    from replay_tf.benchmarks.peers import Peer

BATCHES = (32, 256)
TRACED, EAGER = MODES = ("traced", "eager")
_BLOCK, _FEWEST_BLOCKS = 500, 7  # The buffers take turns to add a block of steps.
_STREAMS = 16
_WARM_STEPS, _READER_STEPS = 10_000, 30_000


def reading(batch: int, mode: str) -> str:
    return f"{mode} {batch}x2"


def numbered(workloads: Iterable[Workload], steps: int) -> Iterator[Trajectory]:
    """`steps` of each workload. A step's action is its number, so a sample can be checked."""
    chained = itertools.chain.from_iterable(workload.steps(steps) for workload in workloads)
    return (step._replace(action=np.int64(number)) for number, step in enumerate(chained))


def read_through(workload: Workload, steps: int) -> None:
    """Reading a recording grows the heap by some MB, which must not be charged to a buffer."""
    for _ in workload.steps(min(steps, _READER_STEPS)):
        pass


def memory(peer_name: str, names: list[str], folder: str, steps: int) -> dict[str, float]:
    """What filling and sampling a buffer adds to the resident memory of a warmed-up process."""
    from replay_tf.benchmarks.peers import PEERS

    workloads = [Workload.in_folder(name, folder) for name in names]

    def used(count: int) -> Any:
        peer = PEERS[peer_name](workloads[0].example(), count * len(workloads))
        for step, following in _pairs(workloads, count):
            peer.add(peer.prepared(step, following))
        peer.finish_adding()
        for _ in itertools.islice(peer.datasets(BATCHES[0])["plain"](), 10):
            pass
        return peer

    # It runs the same code on the same frames, and stays, so that none of its memory is reused.
    warm = used(min(steps, _WARM_STEPS // len(workloads)))
    read_through(workloads[0], steps)
    before = trimmed_resident_bytes()
    peer = used(steps)
    figures = {"resident": (trimmed_resident_bytes() - before) / (steps * len(workloads))}
    if peer_name == OURS:
        stats = peer.buffer.stats()
        figures |= {
            "counted": stats.bytes_used / stats.steps,
            "frames": stats.unique_frames / stats.steps,
        }
    peer.close()
    warm.close()
    return figures


def speed(
    peer_names: list[str],
    name: str,
    folder: str,
    steps: int,
    repeats: int,
    saves: bool,
    extras: bool = False,
) -> dict[str, dict]:
    """For each buffer: microseconds in each repeat, and whether what it sampled was exact.

    The extras are a memcpy, and our buffer with 16 streams and with prefetch.
    """
    from replay_tf.benchmarks.peers import PEERS

    workload = Workload.in_folder(name, folder)
    peers = {peer: PEERS[peer](workload.example(), steps) for peer in peer_names}
    results: dict[str, dict] = collections.defaultdict(dict)
    digests = _fill(peers, workload, steps, extras, results)
    for batch in BATCHES:
        _time_batches(peers, batch, repeats, extras, digests, results)
    for peer_name, peer in peers.items():
        if saves:
            with tempfile.TemporaryDirectory() as target:
                freeze_heap()
                results[peer_name]["save"] = seconds(functools.partial(peer.save, Path(target)))
                files = (path for path in Path(target).rglob("*") if path.is_file())
                results[peer_name]["file"] = sum(path.stat().st_size for path in files) / steps
        peer.close()
    return results


def filled(
    peer_names: list[str], workload: Workload, steps: int
) -> tuple[dict[str, "Peer"], list[int]]:
    """Buffers that hold the workload's `numbered` steps, and each observation's hash."""
    from replay_tf.benchmarks.peers import PEERS

    peers = {peer: PEERS[peer](workload.example(), steps) for peer in peer_names}
    return peers, _fill(peers, workload, steps, False, collections.defaultdict(dict))


def is_exact(peer: "Peer", dataset: "tf.data.Dataset", mode: str, digests: list[int]) -> bool:
    """Whether the observations of a batch have the hashes of those that were added."""
    import tensorflow as tf

    read = tf.function(lambda one: next(one), autograph=False) if mode == TRACED else next
    return all(
        [xxh3_64_intdigest(observation) for observation in pair] == digests[number : number + 2]
        for number, pair in zip(*peer.unpacked(read(iter(dataset))))
    )


def _pairs(workloads: list[Workload], steps: int) -> Iterator[tuple[Any, Any]]:
    """Each step with the next, which for the last is None."""
    return itertools.pairwise(itertools.chain(numbered(workloads, steps), [None]))


def _fill(
    peers: dict[str, Any], workload: Workload, steps: int, extras: bool, results: dict
) -> list[int]:
    """Returns each observation's hash."""
    if extras:
        wide = replay_tf.ReplayBuffer(spec_like(workload.example()), steps, num_streams=_STREAMS)
    digests: list[int] = []
    pairs = _pairs([workload], steps)
    while block := list(itertools.islice(pairs, min(_BLOCK, math.ceil(steps / _FEWEST_BLOCKS)))):
        digests += [xxh3_64_intdigest(step.observation) for step, _ in block]
        turns = {
            name: (peer.add, [peer.prepared(*pair) for pair in block], 1)
            for name, peer in peers.items()
        }
        if extras:
            length = len(block) // _STREAMS
            groups = ([step for step, _ in block[at::length][:_STREAMS]] for at in range(length))
            batches = [
                Trajectory(*map(np.stack, zip(*group)))._replace(policy_info=()) for group in groups
            ]
            turns[OURS_16_STREAMS] = (wide.add_batch, batches, _STREAMS)
        for name, (add, arguments, width) in turns.items():
            freeze_heap()
            started = time.perf_counter()
            for argument in arguments:
                add(argument)
            if name in peers:
                peers[name].finish_adding()
            each = (time.perf_counter() - started) / max(len(arguments) * width, 1)
            results[name].setdefault("add", []).append(each * 1e6)
    return digests


def _time_batches(
    peers: dict[str, Any], batch: int, repeats: int, extras: bool, digests: list[int], results: dict
) -> None:
    """Every way of every buffer takes all the turns, and in each mode the fastest one counts."""
    ways = {
        name: {way: make() for way, make in peer.datasets(batch).items()}
        for name, peer in peers.items()
    }
    if extras:
        ways[OURS_PREFETCHED] = {"prefetch": ways[OURS]["plain"].prefetch(3)}
    sources = {
        (name, mode, way): Traced(dataset) if mode == TRACED else dataset
        for mode in MODES
        for name in ways
        for way, dataset in ways[name].items()
    }
    if extras:
        _, observations = peers[OURS].unpacked(next(iter(ways[OURS]["plain"])))
        copy = functools.partial(np.copyto, np.empty_like(observations), observations)
        sources[MEMCPY, EAGER, "plain"] = copy
    times = interleaved(sources, repeats)
    for (name, mode, way), own in times.items():
        what, found = reading(batch, mode), results[name]
        if what not in found or statistics.median(own) < statistics.median(found[what]):
            found |= {what: own, f"way, {what}": way}
    for (name, peer), mode in itertools.product(peers.items(), MODES):
        found = results[name]
        dataset = ways[name][found[f"way, {reading(batch, mode)}"]]
        found["exact"] = found.get("exact", True) and is_exact(peer, dataset, mode, digests)
