"""A buffer with a directory beside one in memory: adds, warm batches, checkpoints and disk use."""

import collections
import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import replay_tf
from replay_tf.benchmarks import clips
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.measuring import (
    Traced,
    freeze_heap,
    interleaved,
    ratio,
    seconds,
    spec_like,
)
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.trials import BATCHES, TRACED, reading
from replay_tf.benchmarks.workloads import VECTORS, Workload

_MEMORY, _DISK = "in memory", "with a directory"
_GAME_STEPS, _CLIP_STEPS, _ADDS_A_TURN, _TURNS = 100_000, 20_000, 500, 15
_SAVED_BYTES, _WRAPS, _SAVES_A_WRAP = 5 * 10**9, 20, 2
ENOUGH_STEPS = 1 << 30


def disk(options: Options, report: Report) -> None:
    """Needs 12 GB of memory and as much disk, if there is a clip."""
    game, game_steps = options.main_game, options.scaled(_GAME_STEPS)
    options.record(game, game_steps)
    workloads = [(clip.label, clip.path, options.scaled(_CLIP_STEPS)) for clip in options.clips]
    for label, name, steps in [(game, game, game_steps), *workloads]:
        given = name, options.folder, steps
        for what, row in isolated(_warm, *given, options.scaled(_TURNS, 1)).items():
            report.row("With a directory and a warm cache, µs", f"{label}, {what}", row)
            bound = 1.5 if what == "add" else 1.2
            report.at_most(f"disk: {label}, {what}, over {_MEMORY}", row["ratio"], bound)
        used = isolated(_wraps, name, options.folder, steps // 10)
        report.row(f"MB in the directory after each of {_WRAPS} wraps", label, used)
        report.at_most(f"disk: {label}, late wraps over early", used["ratio"], 1.05)
    if not options.clips:
        return report.note("Skipped the checkpoints of 5 GB, which need a --clip.")
    given_size = options.clips[0].path, options.scaled(_SAVED_BYTES, 10**6)
    memory, files = (isolated(_second_save, *given_size, on_disk) for on_disk in (False, True))
    for name, row in ((_MEMORY, memory), (_DISK, files)):
        report.row("Checkpoint.save after 1% new steps", name, row)
    report.at_least(f"disk: Checkpoint.save's speed over {_MEMORY}", memory["s"] / files["s"], 20)
    share = files["file MB"] / files["buffer MB"]
    return report.at_most("disk: the checkpoint's share of the buffer", share, 0.02)


def steps_of(name: str, folder: str = "") -> Iterator[Any]:
    """Without end. A clip's frames get the other fields of the workload of vectors."""
    if not name.endswith(clips.SUFFIX):
        return Workload.in_folder(name, folder).steps(ENOUGH_STEPS)
    pairs = zip(Workload(VECTORS).steps(ENOUGH_STEPS), clips.replayed(name, _CLIP_STEPS))
    return (step._replace(observation=frame) for step, frame in pairs)


def fill(buffer: Any, steps: Iterator[Any], size: int) -> None:
    while buffer.stats().bytes_used < size:
        _add(buffer, itertools.islice(steps, 1 + len(buffer) // 200))


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def _add(buffer: Any, steps: Any) -> None:
    collections.deque(map(buffer.add_batch, steps), 0)


def _warm(name: str, folder: str, count: int, turns: int) -> dict[str, dict[str, float]]:
    steps = steps_of(name, folder)
    new_buffer = functools.partial(replay_tf.ReplayBuffer, spec_like(next(steps)), count)
    with tempfile.TemporaryDirectory() as directory, new_buffer(directory=directory) as on_disk:
        buffers = {_MEMORY: new_buffer(), _DISK: on_disk}
        adds: dict[str, list[float]] = {kind: [] for kind in buffers}
        for turn in range(1 + -(-count // _ADDS_A_TURN)):
            block = list(itertools.islice(steps, _ADDS_A_TURN))
            for kind in sorted(buffers, reverse=bool(turn % 2)):  # The second finds it cached.
                freeze_heap()
                adds[kind].append(seconds(functools.partial(_add, buffers[kind], block)))
        # A mean, since only some turns seal a page. The first turn compiles.
        times = {
            "add": {kind: [sum(own[1:]) / turn / len(block) * 1e6] for kind, own in adds.items()}
        }
        for batch in BATCHES:
            for buffer in buffers.values():  # Some systems drop idle files from their cache.
                collections.deque(buffer.epochs(batch, shuffle=False), 0)
            datasets = {
                kind: Traced(buffer.as_dataset(batch, replay_tf.Window(2)))
                for kind, buffer in buffers.items()
            }
            times[reading(batch, TRACED)] = interleaved(datasets, turns)
    return {
        what: {kind: median(own[kind]) for kind in own} | {"ratio": ratio(own[_DISK], own[_MEMORY])}
        for what, own in times.items()
    }


def _wraps(name: str, folder: str, capacity: int) -> dict[str, float]:
    """The same steps come again and again, so that every wrap has as much to store."""
    import tensorflow as tf

    steps = list(itertools.islice(steps_of(name, folder), 2 * capacity))
    endless, used = itertools.cycle(steps), []
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root, "frames")
        with replay_tf.ReplayBuffer(spec_like(steps[0]), capacity, directory=directory) as buffer:
            manager = tf.train.CheckpointManager(tf.train.Checkpoint(replay=buffer), root, 5)
            for _ in range(_WRAPS):
                for _ in range(_SAVES_A_WRAP):
                    _add(buffer, itertools.islice(endless, capacity // _SAVES_A_WRAP))
                    manager.save()
                used.append(folder_bytes(directory) / 1e6)
    early, late = max(used[3:10]), max(used[10:])  # By the fourth, five saves are being kept.
    return {"most, 4th to 10th": early, "most, 11th to 20th": late, "ratio": late / early}


def _second_save(clip: str, size: int, on_disk: bool) -> dict[str, float]:
    import tensorflow as tf

    steps = steps_of(clip)
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root, "frames") if on_disk else None
        spec, folder = spec_like(next(steps)), Path(root, "checkpoints")
        with replay_tf.ReplayBuffer(spec, ENOUGH_STEPS, directory=directory) as buffer:
            fill(buffer, steps, size)
            save = functools.partial(tf.train.Checkpoint(replay=buffer).save, str(folder / "c"))
            first = seconds(save)
            for path in list(folder.iterdir()):
                path.unlink()
            _add(buffer, itertools.islice(steps, len(buffer) // 100))
            freeze_heap()
            found = {"first save, s": first, "s": seconds(save)}
            sizes = {"file MB": folder_bytes(folder), "buffer MB": buffer.stats().bytes_used}
            return found | {name: size / 1e6 for name, size in sizes.items()}
