"""The suite on recorded robot data: loading it, and sampling action chunks beside TFDS and PyAV."""

import functools
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import loky
import numpy as np

import replay_tf
from replay_tf.benchmarks import robot_data, timing
from replay_tf.benchmarks.isolation import isolated, loopback_prefix
from replay_tf.benchmarks.report import Options, Report, Row, Table
from replay_tf.benchmarks.robot_data import ACTION_OFFSETS, EPISODE_STEPS, IMAGE_OFFSETS, Item
from replay_tf.benchmarks.trials import BATCHES, trimmed_resident_bytes

if TYPE_CHECKING:
    import tensorflow as tf

_SMALLER_EPISODES, _GROWTH = 40, 10
_TURN_SECONDS = 1.0  # It is long beside the time that a pipeline can live off its queues.
_LOADS = 3
_ENCODED, _DECODED, _FROM_VIDEO = (
    "replay_tf",
    'replay_tf, images="decoded"',
    "replay_tf, from video",
)
_TFDS, _PYAV = "TFDS", "PyAV"
# For each of our buffers, these give its dataset's folder and the options that it is loaded with.
_OURS: dict[str, tuple[str, dict]] = {
    _ENCODED: ("rlds", {}),
    _DECODED: ("rlds", {"images": "decoded"}),
    _FROM_VIDEO: ("lerobot", {}),
}
# These give our least speed over a peer's.
_TARGETS = {
    (_ENCODED, _TFDS): 1,
    (_DECODED, _TFDS): 2,
    (_ENCODED, _PYAV): 5,
    (_FROM_VIDEO, _PYAV): 5,
}


def recorded(options: Options, report: Report) -> None:
    """Measures datasets of two sizes, which are made of the first clip's frames."""
    needs = [report.has(name, "recorded data") for name in ("tensorflow_datasets", "av", "pyarrow")]
    frames = np.load(options.clips[0].workload.name, "r") if options.clips else np.zeros(0)
    if frames.dtype != np.uint8 or frames.shape[3:] != (3,) or loopback_prefix() is None:
        report.note("Skipped recorded data: it needs an RGB --clip and a loopback-only namespace.")
    elif all(needs):
        smaller = options.scaled(_SMALLER_EPISODES, 1) * EPISODE_STEPS
        seconds = [_measure(steps, options, report) for steps in (smaller, _GROWTH * smaller)]
        report.at_most("recorded: time to load over a tenth's", seconds[1] / seconds[0], _GROWTH)


def _measure(steps: int, options: Options, report: Report) -> float:
    """Adds the table and the targets of one size, and returns the seconds that loading took."""
    run = functools.partial(isolated, loopback_only=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jpeg_bytes = run(_write, folder, options.clips[0].workload.name, steps)
        rows: Table = run(_speed_trial, folder, options.turns)
        for name in _OURS:
            rows[name] |= run(_our_memory_trial, folder, name)
        rows[_TFDS] |= run(_tfds_memory_trial, folder, rows[_TFDS][f"way, {BATCHES[0]}"])
    title = (
        f"Chunks of 2 images and 16 actions, {steps:,} steps, {jpeg_bytes / 1e6:,.0f} MB of JPEG"
    )
    report.tables[title] = rows
    prefix = f"recorded, {steps:,} steps"
    ours = rows[_ENCODED]
    report.at_most(f"{prefix}: memory over the JPEGs", ours["loaded MB"] * 1e6 / jpeg_bytes, 1.1)
    report.at_least(
        f"{prefix}: loading over decoding", rows[_DECODED]["load s"] / ours["load s"], 5
    )
    for ((name, peer), least), batch in itertools.product(_TARGETS.items(), BATCHES):
        lead = rows[name][f"x {peer}, {batch}"]
        report.at_least(f"{prefix}: {name}, batches of {batch}, speed over {peer}", lead, least)
    return ours["load s"]


def _write(folder: Path, clip: str, steps: int) -> int:
    frames = np.load(clip)
    robot_data.write_videos(folder / "lerobot", frames, steps)
    return robot_data.write_rlds(folder / "rlds", frames, steps)


def _load(folder: Path, name: str, split: str | None = None) -> "replay_tf.ReplayBuffer":
    dataset, options = _OURS[name]
    return replay_tf.load_dataset(folder / dataset, split=split, progress=False, **options)


def _view() -> "replay_tf.Chunk":
    return replay_tf.Chunk({"observation": IMAGE_OFFSETS, "action": ACTION_OFFSETS})


def _speed_trial(folder: Path, turns: int) -> Table:
    """Times loads and batches, and checks that every side gives the same items."""
    rows: Table = {name: {} for name in (*_OURS, _TFDS, _PYAV)}
    buffers: dict[str, replay_tf.ReplayBuffer] = {}
    for name in _OURS:
        _load(folder, name, "train[:1]")  # This loads the libraries and the kernels.
        seconds = []
        for _ in range(min(turns, _LOADS)):
            buffers.pop(name, None)
            timing.freeze_heap()
            start = time.perf_counter()
            buffers[name] = _load(folder, name)
            seconds.append(time.perf_counter() - start)
        rows[name]["load s"] = median(seconds)

    for batch in BATCHES:
        pipelines = robot_data.tfds_ways(folder / "rlds", batch)
        seek = robot_data.video_sampler(folder / "lerobot", batch)
        _require_same(_FROM_VIDEO, buffers, seek())
        for pipeline in pipelines.values():
            _read_every_episode(pipeline, len(buffers[_ENCODED]), batch)
            item = next(pipeline.as_numpy_iterator())
            _require_same(_ENCODED, buffers, item)
            _require_same(_DECODED, buffers, item)
        timers = {
            name: {"plain": timing.traced_loop(buffer.as_dataset(batch, _view()))}
            for name, buffer in buffers.items()
        }
        timers[_TFDS] = {way: timing.traced_loop(one) for way, one in pipelines.items()}
        timers[_PYAV] = {"as if on all cores": functools.partial(_on_all_cores, seek)}
        fastest = timing.fastest_in_turns(timers, turns, _TURN_SECONDS)
        for name, own in fastest.items():
            rows[name][f"ms, {batch}"] = own.median / 1e3
        for name, peer in itertools.product(_OURS, (_TFDS, _PYAV)):
            rows[name][f"x {peer}, {batch}"] = fastest[peer].over(fastest[name])
        rows[_TFDS][f"way, {batch}"] = fastest[_TFDS].way
    return rows


def _on_all_cores(sample: Callable[[], Item], seconds: float) -> timing.Turn:
    """Times work on one core, and credits it with workers that scale without loss."""
    turn = timing.call_repeatedly(sample, seconds)
    return turn._replace(repeats=turn.repeats * loky.cpu_count())


def _read_every_episode(pipeline: "tf.data.Dataset", steps: int, batch: int) -> None:
    """Reads a whole epoch, which fills the pipeline's cache if it has one."""
    for _ in pipeline.take(steps // batch + 1):
        pass


def _require_same(name: str, buffers: dict[str, "replay_tf.ReplayBuffer"], item: Item) -> None:
    """Raises unless one of our buffers gives a peer's batch, at the steps that its actions name."""
    import tensorflow as tf

    images, actions = item
    chunks, _ = buffers[name].get(actions[:, 0, 0].astype(np.int64), _view())
    [our_images] = tf.nest.flatten(chunks.steps["observation"])
    if not (np.array_equal(our_images, images) and np.array_equal(chunks.steps["action"], actions)):
        raise replay_tf.ReplayError(f"{name} and its peer give different items")


def _our_memory_trial(folder: Path, name: str) -> Row:
    """Returns what loading adds to a warmed-up process, and that with a dataset in use."""
    warm_up = _load(folder, name, "train[:1]")
    next(iter(warm_up.as_dataset(1, _view())))
    before = trimmed_resident_bytes()
    buffer = _load(folder, name)
    loaded = trimmed_resident_bytes() - before
    in_use = _resident_while_reading(buffer.as_dataset(BATCHES[0], _view()), len(buffer)) - before
    return {"loaded MB": loaded / 1e6, "MB in use": in_use / 1e6}


def _tfds_memory_trial(folder: Path, fastest_way: str) -> Row:
    """Returns the memory of the fastest pipeline, and first that of the one without a cache."""
    split = robot_data.offline_tfds().builder_from_directory(folder / "rlds").info.splits["train"]
    row = {}
    ways = {
        "MB without a cache": fastest_way.replace("cached", "read anew"),
        "MB in use": fastest_way,
    }
    next(iter(robot_data.tfds_ways(folder / "rlds", 1)[fastest_way]))  # This warms the process up.
    before = trimmed_resident_bytes()
    for column, way in ways.items():
        pipeline = robot_data.tfds_ways(folder / "rlds", BATCHES[0])[way]
        resident = _resident_while_reading(pipeline, split.num_examples * EPISODE_STEPS)
        row[column] = (resident - before) / 1e6
    return row


def _resident_while_reading(dataset: "tf.data.Dataset", steps: int) -> int:
    iterator = iter(dataset)
    for _ in range(steps // BATCHES[0] + 1):
        next(iterator)
    return trimmed_resident_bytes()
