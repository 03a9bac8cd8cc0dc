"""The two measurements that the suites share: one buffer's memory, and several buffers' speed."""

import ctypes
import functools
import gc
import itertools
import math
import platform
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from replay_tf import ReplayError, Trajectory
from replay_tf.benchmarks import timing
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.peers import (
    OURS,
    OURS_16_STREAMS,
    PEERS,
    REVERB,
    STAND_IN,
    TF_UNIFORM,
    Peer,
    StepPair,
)
from replay_tf.benchmarks.report import Options, Row
from replay_tf.benchmarks.timing import Timer, Timing
from replay_tf.benchmarks.workloads import Case

if TYPE_CHECKING:
    import tensorflow as tf

BATCHES = (32, 256)
SPEED_STEPS = 10_000  # The buffers hold this many steps while they are timed.
TABLE_STEPS = 100_000  # TF-Agents' DQN example gives its Reverb table this capacity.
ADD = "add"
# These are the modes in which a buffer is read. All but EAGER are inside `tf.function`.
TRACED, EAGER, PREFETCHED, BUSY = "traced", "eager", "prefetched", "beside CartPole"

_BLOCK_STEPS, _FEWEST_BLOCKS = 500, 7  # The buffers take turns to add a block of steps.
_MOST_BUSY_TURNS = 5
_WARM_UP_STEPS, _READ_THROUGH_STEPS = 10_000, 30_000


class Memory(NamedTuple):
    """What a buffer takes for each step. Only ours has the figures of `stats()`."""

    resident: float
    bytes_used: float = 0
    unique_frames: float = 0


class Speeds(NamedTuple):
    """What a trial of speed found, by the name of each buffer."""

    timings: dict[str, dict[str, Timing]]  # The inner key is ADD or a `reading`.
    is_exact: dict[str, bool]
    checkpoints: dict[str, Row]

    def lead(self, what: str, over: str, of: str = OURS) -> float:
        """Returns the speed of one buffer over that of another."""
        return self.timings[over][what].over(self.timings[of][what])


def reading(mode: str, batch: int) -> str:
    """Returns the name under which batches of windows of two are timed in a mode."""
    return f"{mode} {batch}x2"


def measure_memory(name: str, case: Case) -> Memory:
    """Returns what filling and sampling a buffer adds to a fresh, warmed-up process."""
    return Memory(*isolated(_memory_trial, name, case, loopback_only=name == REVERB))


def measure_speed(
    names: list[str],
    case: Case,
    options: Options,
    modes: Sequence[str] = (TRACED, EAGER),
    with_checkpoints: bool = False,
    with_extras: bool = False,
) -> Speeds:
    """Fills the buffers in one fresh process, and times their adds and batches in turns.

    The extras are our buffer with 16 streams and with prefetch, and a memcpy of a batch.
    """
    arguments = (names, case, options.turns, modes, with_checkpoints, with_extras)
    speeds = Speeds(*isolated(_speed_trial, *arguments, loopback_only=REVERB in names))
    for own in speeds.timings.values():
        own.update({what: Timing(*fields) for what, fields in own.items()})
    # No figure means anything if one of these is wrong. The other peers' tables show their faults.
    for name in (OURS, STAND_IN, TF_UNIFORM):
        if name in names and not speeds.is_exact[name]:
            raise ReplayError(f"{name} sampled something that was not added, on {case.label}")
    return speeds


def numbered_steps(case: Case) -> Iterator[Trajectory]:
    """Yields the steps with their number as their action, so that a sample can be checked."""
    for number, step in enumerate(case.workload.steps(case.steps)):
        yield step._replace(action=np.int64(number))


def filled(name: str, case: Case) -> Peer:
    """Returns a buffer that holds the steps, with no room for more."""
    peer = PEERS[name](case.workload.example(), case.steps)
    for step, following in _step_pairs(case):
        peer.add(peer.prepare(step, following))
    peer.flush()
    return peer


def is_exact_batch(peer: Peer, batch: object, digests: list[int]) -> bool:
    """Returns whether a batch of `numbered_steps` has the observations with those hashes."""
    numbers, windows = peer.unpack(batch)
    return all(
        [xxh3_64_intdigest(observation) for observation in window] == digests[number : number + 2]
        for number, window in zip(numbers, windows)
    )


def read_through(case: Case) -> None:
    """Reads a recording, which grows the heap by some MB that no buffer should be charged for."""
    for _ in case.workload.steps(min(case.steps, _READ_THROUGH_STEPS)):
        pass


def trimmed_resident_bytes() -> int:
    """Returns resident memory without the free memory that malloc keeps, which varies by MBs."""
    import psutil

    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def _step_pairs(case: Case) -> Iterator[StepPair]:
    steps: Iterator = itertools.chain(numbered_steps(case), [None])
    return itertools.pairwise(steps)


def _memory_trial(name: str, case: Case) -> Memory:
    def filled_and_sampled(steps: int) -> Peer:
        peer = filled(name, case._replace(steps=steps))
        for _ in itertools.islice(peer.dataset(BATCHES[0]), 10):
            pass
        return peer

    # It runs the same code on the same frames, and stays, so that none of its memory is reused.
    warm_up = filled_and_sampled(min(case.steps, _WARM_UP_STEPS))
    read_through(case)
    before = trimmed_resident_bytes()
    peer = filled_and_sampled(case.steps)
    # A tiny run can come out below 0.
    resident = max((trimmed_resident_bytes() - before) / case.steps, 1)
    peer.close()
    warm_up.close()
    if name != OURS:
        return Memory(resident)
    stats = peer.buffer.stats()
    return Memory(resident, stats.bytes_used / stats.steps, stats.unique_frames / stats.steps)


def _speed_trial(
    names: list[str],
    case: Case,
    turns: int,
    modes: Sequence[str],
    with_checkpoints: bool,
    with_extras: bool,
) -> Speeds:
    adders = [*names, OURS_16_STREAMS] if with_extras else names
    peers = {name: PEERS[name](case.workload.example(), case.steps) for name in adders}
    timings = {name: {ADD: adds} for name, adds in _fill_in_turns(peers, case).items()}
    digests = [xxh3_64_intdigest(step.observation) for step in numbered_steps(case)]
    is_exact = dict.fromkeys(names, True)
    for batch, mode in itertools.product(BATCHES, modes):
        ways = {name: _ways_to_read(peers[name], mode, batch) for name in names}
        timers = {
            name: {way: _timer(dataset, mode) for way, dataset in ways[name].items()}
            for name in names
        }
        if with_extras:
            timers |= _extra_timers(peers[OURS], mode, batch)
        mode_turns = min(turns, _MOST_BUSY_TURNS) if mode == BUSY else turns
        for name, fastest in timing.fastest_in_turns(timers, mode_turns).items():
            timings.setdefault(name, {})[reading(mode, batch)] = fastest
            if name in names:
                is_exact[name] &= _is_exact(peers[name], ways[name][fastest.way], mode, digests)
    checkpoints = {name: _save(peers[name], case.steps) for name in names if with_checkpoints}
    for peer in peers.values():
        peer.close()
    return Speeds(timings, is_exact, checkpoints)


def _fill_in_turns(peers: dict[str, Peer], case: Case) -> dict[str, Timing]:
    """Adds the steps to every buffer, and returns each one's microseconds a step in each block."""
    timings = {name: Timing([]) for name in peers}
    pairs = _step_pairs(case)
    block_steps = min(_BLOCK_STEPS, math.ceil(case.steps / _FEWEST_BLOCKS))
    while block := list(itertools.islice(pairs, block_steps)):
        prepared = {name: peer.prepare_block(block) for name, peer in peers.items()}
        for name, peer in peers.items():
            timing.freeze_heap()
            start = time.perf_counter()
            for argument in prepared[name]:
                peer.add(argument)
            peer.flush()
            steps = max(len(prepared[name]) * peer.steps_per_add, 1)
            timings[name].times.append((time.perf_counter() - start) / steps * 1e6)
    return timings


def _ways_to_read(peer: Peer, mode: str, batch: int) -> dict[str, "tf.data.Dataset"]:
    if mode == PREFETCHED:
        return {"parallel": peer.parallel_dataset(batch)}
    return peer.ways_to_read(batch)


def _timer(dataset: "tf.data.Dataset", mode: str) -> Timer:
    if mode == BUSY:
        return timing.clocked_loop(dataset, background=timing.cartpole_player())
    return timing.eager_loop(dataset) if mode == EAGER else timing.traced_loop(dataset)


def _extra_timers(ours: Peer, mode: str, batch: int) -> dict[str, dict[str, Timer]]:
    dataset = ours.dataset(batch)
    timers = {"replay_tf, prefetch(3)": {"prefetch": _timer(dataset.prefetch(3), mode)}}
    if mode == EAGER:
        _, observations = ours.unpack(next(iter(dataset)))
        copy = functools.partial(np.copyto, np.empty_like(observations), observations)
        timers["memcpy"] = {"plain": functools.partial(timing.call_repeatedly, copy)}
    return timers


def _is_exact(peer: Peer, dataset: "tf.data.Dataset", mode: str, digests: list[int]) -> bool:
    """Reads one batch as the mode does, and returns whether it is exact."""
    import tensorflow as tf

    read = next if mode == EAGER else tf.function(lambda iterator: next(iterator), autograph=False)
    return is_exact_batch(peer, read(iter(dataset)), digests)


def _save(peer: Peer, steps: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        timing.freeze_heap()
        start = time.perf_counter()
        peer.save(Path(folder))
        seconds = time.perf_counter() - start
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return {"checkpoint B/step": size / steps, "save s": seconds}
