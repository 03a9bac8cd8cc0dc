"""The measurements of buffers side by side. Each function is run in a fresh process."""

import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

import replay_tf
from replay_tf.benchmarks.measuring import interleaved, resident_bytes, seconds, spec_like
from replay_tf.benchmarks.roster import MEMCPY, OURS, OURS_16_STREAMS, OURS_PREFETCHED
from replay_tf.benchmarks.workloads import Workload
from replay_tf.core.spec.trajectories import Trajectory

BATCHES = (32, 256)
_BLOCK = 500  # The buffers take turns to add this many steps.
_STREAMS = 16
_READER_STEPS = 30_000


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
        for step, following in itertools.pairwise(numbered(workloads, count)):
            peer.add(peer.prepared(step, following))
        peer.finish_adding()
        for _ in itertools.islice(peer.datasets(BATCHES[0])["plain"](), 10):
            pass
        return peer

    used(min(steps, 200)).close()
    read_through(workloads[0], steps)
    before = resident_bytes()
    peer = used(steps)
    figures = {"resident": (resident_bytes() - before) / (steps * len(workloads))}
    if peer_name == OURS:
        stats = peer.buffer.stats()
        figures |= {
            "counted": stats.bytes_used / stats.steps,
            "frames": stats.unique_frames / stats.steps,
        }
    peer.close()
    return figures


def speed(
    peer_names: list[str], name: str, folder: str, steps: int, repeats: int, saves: bool
) -> dict[str, dict]:
    """For each buffer: microseconds in each repeat, and whether what it sampled was exact."""
    from replay_tf.benchmarks.peers import PEERS

    workload = Workload.in_folder(name, folder)
    peers = {peer: PEERS[peer](workload.example(), steps) for peer in peer_names}
    results: dict[str, dict] = {peer: {} for peer in (*peers, OURS_PREFETCHED, MEMCPY)}
    digests = _fill(peers, workload, steps, results)
    for batch in BATCHES:
        _time_batches(peers, batch, repeats, digests, results)
    for peer_name, peer in peers.items():
        if saves:
            with tempfile.TemporaryDirectory() as target:
                results[peer_name]["save"] = seconds(functools.partial(peer.save, Path(target)))
                files = (path for path in Path(target).rglob("*") if path.is_file())
                results[peer_name]["file"] = sum(path.stat().st_size for path in files) / steps
        peer.close()
    return results


def _fill(peers: dict[str, Any], workload: Workload, steps: int, results: dict) -> list[int]:
    """Returns each observation's hash."""
    wide = replay_tf.ReplayBuffer(spec_like(workload.example()), steps, num_streams=_STREAMS)
    results[OURS_16_STREAMS] = {}
    digests: list[int] = []
    pairs = itertools.pairwise(numbered([workload], steps + 1))
    while block := list(itertools.islice(pairs, min(_BLOCK, steps // 3))):
        digests[-1:] = [
            xxh3_64_intdigest(step.observation) for step in (block[0][0], *(b for _, b in block))
        ]
        turns = {
            name: (peer.add, [peer.prepared(*pair) for pair in block], 1)
            for name, peer in peers.items()
        }
        length = len(block) // _STREAMS
        groups = ([step for step, _ in block[at::length][:_STREAMS]] for at in range(length))
        batches = [
            Trajectory(*map(np.stack, zip(*group)))._replace(policy_info=()) for group in groups
        ]
        turns[OURS_16_STREAMS] = (wide.add_batch, batches, _STREAMS)
        for name, (add, arguments, width) in turns.items():
            started = time.perf_counter()
            for argument in arguments:
                add(argument)
            if name in peers:
                peers[name].finish_adding()
            each = (time.perf_counter() - started) / max(len(arguments) * width, 1)
            results[name].setdefault("add", []).append(each * 1e6)
    return digests


def _time_batches(
    peers: dict[str, Any], batch: int, repeats: int, digests: list[int], results: dict
) -> None:
    calls: dict[str, Any] = {}
    for name, peer in peers.items():
        ways = {way: make() for way, make in peer.datasets(batch).items()}
        pilot = interleaved(ways, min(repeats, 2), budget=0.04)
        way = min(ways, key=lambda way: statistics.median(pilot[way]))  # noqa: B023
        calls[name] = ways[way]
        numbers, observations = peer.unpacked(next(iter(calls[name])))
        is_exact = all(
            [xxh3_64_intdigest(observation) for observation in pair] == digests[number : number + 2]
            for number, pair in zip(numbers, observations)
        )
        results[name] |= {
            f"way {batch}": way,
            "exact": results[name].get("exact", True) and is_exact,
        }
    calls[OURS_PREFETCHED] = calls[OURS].prefetch(3)
    calls[MEMCPY] = functools.partial(np.copyto, np.empty_like(observations), observations)
    for name, times in interleaved(calls, repeats).items():
        results[name][f"batch {batch}"] = times
