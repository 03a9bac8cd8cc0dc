"""Mutated snapshots and chunks, read with every kernel's bounds checks on."""

import copy
import json
import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from replay_tf import Episode, MonteCarlo, NStep, Window
from replay_tf.actors.chunks import ChunkDecoder, ChunkEncoder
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
from tests.endurance.measuring import isolated
from tests.endurance.payload_fuzzing import fuzz_payloads
from tests.helpers import FIRST, LAST, MID
from tests.invariants import check_invariants

_MEMORY_CAP = 2 << 30  # This is on top of what the libraries have mapped.
_ODD_VALUES = [-1, 0, 1, 2, 127, 255, 2**16, 2**31, 2**40, 2**70, 0.5, "", "x", None, True, [], {}]


class _Variant(NamedTuple):
    """The settings of one kind of buffer whose snapshots are mutated."""

    is_prioritized: bool = False
    codec: str = "auto"
    history: int | None = None
    is_colour: bool = False


_VARIANTS = [
    _Variant(),
    _Variant(is_prioritized=True),
    _Variant(history=3),
    _Variant(is_prioritized=True, codec="zstd", history=3),
    _Variant(is_colour=True),
]
_CHUNK_VARIANTS = [variant for variant in _VARIANTS if variant.codec == "auto"]
_STEP_TYPES = [FIRST, MID, MID, MID, MID, MID, LAST]
_VIEWS = [Window(2), NStep(3, 0.9), MonteCarlo(0.9), Episode(6)]


def fuzz(options: Options, report: Report) -> None:
    """Checks that a mutated snapshot is refused or loads to a sound buffer, or ends the run."""
    found = fuzz_in_checked_process(options.scaled(10_000))
    report.row("Mutated snapshots", "count", found)
    report.at_most("fuzzing: slowest snapshot, s", found["slowest s"], 5)


def fuzz_in_checked_process(trials: int) -> dict[str, float]:
    return isolated(_fuzz, trials, NUMBA_BOUNDSCHECK="1")


def _steps(random: np.random.Generator, count: int, is_colour: bool) -> Iterator[list]:
    """Yields the leaves of steps in episodes of seven, whose images need different codecs."""
    background = random.integers(0, 4, (24, 24), np.uint8).repeat(2, axis=1)
    for time_step in range(count):
        image = background.copy()
        noisy_rows = 24 if time_step % 6 == 5 else 1
        top = random.integers(25 - noisy_rows)
        shades = 3 if time_step % 4 == 1 else 256
        image[top : top + noisy_rows] = random.integers(0, shades, (noisy_rows, 48))
        if is_colour:
            image = np.dstack([image, image + 40, image + 90])
        step_type = _STEP_TYPES[time_step % 7]
        info = [b"go", bytes(time_step % 9)], np.full(8, time_step // 7, np.float32)
        yield [step_type, image, 0, *info, 1, 1.0, time_step % 7 != 5]


def _new_buffer(variant: _Variant) -> Buffer:
    integer, real = ArraySpec((), np.int32), ArraySpec((), np.float32)
    image = ArraySpec((24, 48, 3) if variant.is_colour else (24, 48), np.uint8)
    info = (ArraySpec((2,), bytes), ArraySpec((8,), np.float32))
    spec = Trajectory(integer, image, integer, info, integer, real, real)
    sampler = Prioritized() if variant.is_prioritized else Uniform()
    frames = {"policy_info/1": "shared"}
    return Buffer(
        BufferOptions(spec, 40, 2, sampler, variant.codec, frames, variant.history, seed=0)
    )


def _scrambled(data: bytes, random: np.random.Generator) -> bytes:
    """Returns the data with a few bytes overwritten, and now and then cut short."""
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
    """Returns a JSON value with one part deleted, or replaced by an odd value."""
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
    """Returns a damaged snapshot. Four times in five, its lengths and checksums still fit."""
    luck = random.random()
    if luck < 0.2:
        return _scrambled(snapshot, random)
    end = HEADER.size + HEADER.unpack_from(snapshot)[2]
    manifest = json.loads(snapshot[HEADER.size : end])
    body = snapshot[end:-CHECKSUM_BYTES]
    if luck < 0.45:
        manifest = _altered(manifest, random)
    else:
        body = _scrambled(body, random)
    return b"".join(Snapshot(manifest, [Part(len(body), [body])]))


def _exercise(buffer: Buffer, variant: _Variant, random: np.random.Generator) -> None:
    for view in _VIEWS:
        try:
            buffer.sample(buffer.plan(view), 8)
        except (NotEnoughDataError, InvalidArgumentError):
            continue
    if buffer.layout.step_bytes == _new_buffer(variant).layout.step_bytes:
        for step in _steps(random, 4, variant.is_colour):
            try:
                buffer.add(step, 0)
            except ValueError:  # The mutation gave it another spec.
                break
    check_invariants(buffer)


def _try_chunk(variant: _Variant, random: np.random.Generator) -> None:
    buffer = _new_buffer(variant)
    encoder = ChunkEncoder(buffer.options)
    for step in _steps(random, 5, variant.is_colour):
        encoder.add(step)
    try:
        chunk = _scrambled(encoder.take(), random)
        buffer.add_encoded(0, ChunkDecoder(buffer.options).decode(chunk))
    except ReplayError:
        return
    check_invariants(buffer)


def _fuzz(trials: int) -> dict[str, float]:
    import resource

    import psutil

    logging.disable()
    random = np.random.default_rng(0)
    originals = {}
    for variant in _VARIANTS:
        buffer = _new_buffer(variant)
        for number, step in enumerate(_steps(random, 60, variant.is_colour)):
            buffer.add(step, number // 30)
        originals[variant] = b"".join(Snapshot(*buffer.get_state()))
        _exercise(loaded(read_new, originals[variant]), variant, random)
    cap = psutil.Process().memory_info().vms + _MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    counts = {"refused": 0, "loaded": 0, "slowest s": 0.0}
    for trial in range(trials):
        variant = _VARIANTS[trial % len(_VARIANTS)]
        data = _mutated(originals[variant], random)
        started = time.perf_counter()
        try:
            buffer = loaded(read_new, data)
        except SnapshotError:
            counts["refused"] += 1
        else:
            counts["loaded"] += 1
            _exercise(buffer, variant, random)
        counts["slowest s"] = max(counts["slowest s"], time.perf_counter() - started)
        if trial % 4 == 0:
            _try_chunk(_CHUNK_VARIANTS[trial // 4 % len(_CHUNK_VARIANTS)], random)
    return {**counts, **fuzz_payloads(20 * trials, _scrambled)}
