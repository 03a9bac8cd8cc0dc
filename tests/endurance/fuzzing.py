"""Mutated snapshots and chunks, read with every kernel's bounds checks on."""

import collections
import copy
import json
import logging
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from replay_tf import Episode, MonteCarlo, NStep, Window
from replay_tf.actors.chunks import ChunkDecoder, ChunkEncoder
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.report import Options, Report
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import (
    InvalidArgumentError,
    NotEnoughDataError,
    ReplayError,
    SnapshotError,
)
from replay_tf.core.loading import read_new
from replay_tf.core.options import Options as BufferOptions
from replay_tf.core.sampling.samplers import Prioritized, Uniform
from replay_tf.core.snapshots.saving import Part
from replay_tf.core.snapshots.stream import CHECKSUM_BYTES, HEADER, Snapshot, loaded
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.trajectories import Trajectory
from tests.endurance.payload_fuzzing import fuzz_payloads

_MEMORY_CAP = 2 << 30  # Beyond what the libraries have mapped.
_ODD_VALUES = [-1, 0, 1, 2, 127, 255, 2**16, 2**31, 2**40, 2**70, 0.5, "", "x", None, True, [], {}]
_VARIANTS, _COLOUR = 5, 4
_VIEWS = [Window(2), NStep(3, 0.9), MonteCarlo(0.9), Episode(6)]


def fuzz(options: Options, report: Report) -> None:
    """A mutated snapshot must be refused, or load to a sound buffer. All else ends the run."""
    found = fuzz_in_checked_process(options.scaled(10_000))
    report.row("Mutated snapshots", "count", found)
    report.at_most("fuzzing: slowest snapshot, s", found["slowest s"], 5)


def fuzz_in_checked_process(trials: int) -> dict[str, float]:
    return isolated(_fuzz, trials, NUMBA_BOUNDSCHECK="1")


def _steps(random: np.random.Generator, count: int, is_colour: bool) -> Iterator[list]:
    background = random.integers(0, 4, (24, 24), np.uint8).repeat(2, axis=1)
    for time_step in range(count):
        image = background.copy()
        noisy_rows = (1, 1, 1, 1, 1, 24)[time_step % 6]
        top = random.integers(25 - noisy_rows)
        image[top : top + noisy_rows] = random.integers(
            0, (256, 3)[time_step % 4 == 1], (noisy_rows, 48)
        )
        if is_colour:
            image = np.dstack([image, image + 40, image + 90])
        kind = min(time_step % 7, 1) + (time_step % 7 == 6)
        info = [b"go", bytes(time_step % 9)], np.full(8, time_step // 7, np.float32)
        yield [kind, image, 0, *info, 1, 1.0, time_step % 7 != 5]


def _new_buffer(variant: int) -> Buffer:
    whole, real = ArraySpec((), np.int32), ArraySpec((), np.float32)
    shape = (24, 48, 3) if variant == _COLOUR else (24, 48)
    info, frames = (
        (ArraySpec((2,), bytes), ArraySpec((8,), np.float32)),
        {"policy_info/1": "shared"},
    )
    spec = Trajectory(whole, ArraySpec(shape, np.uint8), whole, info, whole, real, real)
    sampler: Any = Prioritized() if variant % 2 else Uniform()
    codec, history = "zstd" if variant == 3 else "auto", 3 if variant in (2, 3) else None
    return Buffer(BufferOptions(spec, 40, 2, sampler, codec, frames, history, seed=0))


def _scrambled(data: bytes, random: np.random.Generator) -> bytes:
    changed = bytearray(data)
    for _ in range(random.integers(1, 4)):
        # Tables come first in a body, and short payloads last.
        near = int(len(data) * random.random() ** 3)
        at = (near, len(data) - 1 - near, random.integers(len(data)))[random.integers(3)]
        noise = (random.bytes(1), random.bytes(4), b"\xff" * 4, bytes(4))[random.integers(4)]
        changed[at : at + len(noise)] = noise
    if random.random() < 0.05:
        return bytes(changed[: random.integers(len(data))])
    return bytes(changed[: len(data)])


def _altered(value: Any, random: np.random.Generator) -> Any:
    if isinstance(value, dict | list) and value and random.random() < 0.93:
        value = copy.copy(value)
        keys = list(value) if isinstance(value, dict) else list(range(len(value)))
        key = keys[random.integers(len(keys))]
        if random.random() < 0.05:
            del value[key]
        else:
            value[key] = _altered(value[key], random)
        return value
    return _ODD_VALUES[random.integers(len(_ODD_VALUES))]


def _mutated(snapshot: bytes, random: np.random.Generator) -> bytes:
    """Four times in five, with its lengths and checksums made to fit."""
    luck = random.random()
    if luck < 0.2:
        return _scrambled(snapshot, random)
    end = HEADER.size + HEADER.unpack_from(snapshot)[2]
    manifest, body = json.loads(snapshot[HEADER.size : end]), snapshot[end:-CHECKSUM_BYTES]
    if luck < 0.45:
        manifest = _altered(manifest, random)
    else:
        body = _scrambled(body, random)
    return b"".join(Snapshot(manifest, [Part(len(body), [body])]))


def _exercise(buffer: Buffer, variant: int, random: np.random.Generator) -> None:
    for view in _VIEWS:
        try:
            buffer.sample(buffer.plan(view), 8)
        except (NotEnoughDataError, InvalidArgumentError):
            continue
    if buffer.layout.step_bytes == _new_buffer(variant).layout.step_bytes:
        for step in _steps(random, 4, variant == _COLOUR):
            try:
                buffer.add(step, 0)
            except ValueError:  # The mutation gave it another spec.
                break
    buffer.check_invariants()


def _try_chunk(variant: int, random: np.random.Generator) -> None:
    buffer = _new_buffer(variant)
    encoder = ChunkEncoder(buffer.options)
    for step in _steps(random, 5, variant == _COLOUR):
        encoder.add(step)
    try:
        chunk = _scrambled(encoder.take(), random)
        buffer.add_encoded(0, ChunkDecoder(buffer.options).decode(chunk))
    except ReplayError:
        return
    buffer.check_invariants()


def _fuzz(trials: int) -> dict[str, float]:
    import resource

    import psutil

    logging.disable()
    random, originals = np.random.default_rng(0), []
    for variant in range(_VARIANTS):
        buffer = _new_buffer(variant)
        for number, step in enumerate(_steps(random, 60, variant == _COLOUR)):
            buffer.add(step, number // 30)
        originals.append(b"".join(Snapshot(*buffer.get_state())))
        _exercise(loaded(read_new, originals[-1]), variant, random)
    cap = psutil.Process().memory_info().vms + _MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    counts: dict[str, float] = collections.Counter(refused=0, loaded=0)  # type: ignore[assignment]
    for trial in range(trials):
        data, started = _mutated(originals[trial % _VARIANTS], random), time.perf_counter()
        try:
            buffer = loaded(read_new, data)
        except SnapshotError:
            counts["refused"] += 1
        else:
            counts["loaded"] += 1
            _exercise(buffer, trial % _VARIANTS, random)
        counts["slowest s"] = max(counts["slowest s"], time.perf_counter() - started)
        if trial % 4 == 0:
            _try_chunk((0, 1, 2, _COLOUR)[trial // 4 % 4], random)
    return {**counts, **fuzz_payloads(20 * trials, _scrambled)}
