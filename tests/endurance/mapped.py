"""The suite on a large saved file that several processes map. It needs Linux, and 21 GB of disk."""

import io
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import replay_tf
from replay_tf.benchmarks.clips import shifted_frame
from replay_tf.benchmarks.report import Options, Report, Row
from replay_tf.benchmarks.robot_data import ACTION_OFFSETS, EPISODE_STEPS, IMAGE_OFFSETS
from tests.endurance.measuring import isolated, private_bytes, report_figures

_BYTES = 10 * 10**9
_PROCESSES = 4
_QUALITY = 95
_BATCH, _BATCHES, _CHECKED_BATCHES = 32, 2000, 20


def mapped(options: Options, report: Report) -> None:
    """Measures the time to a first batch from a cold cache, and each process's own memory."""
    if not options.clips:
        report.note("Skipped the mapped file, which needs a --clip.")
        return
    clip = options.clips[0].workload.name
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "steps.replay")
        steps = isolated(_write, path, clip, options.scaled(_BYTES, 10**5))
        size = path.stat().st_size
        isolated(_read, path, clip, 1)  # This compiles the kernels.
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        alone = isolated(_read, path, clip, 1)
        with ThreadPoolExecutor(_PROCESSES) as pool:
            batches = options.scaled(_BATCHES, 2)
            reading = [pool.submit(isolated, _read, path, clip, batches) for _ in range(_PROCESSES)]
        rows = [future.result() for future in reading]
    found = {"steps": steps, "file, MB": size / 1e6}
    found |= {name: alone[name] for name in ("load, s", "load and first batch, s")}
    for name in ("private MB", "private MB of the whole process", "wrong frames"):
        found[f"{name}, the most of {_PROCESSES}"] = max(row[name] for row in rows)
    report_figures(report, "A mapped file", found)
    report.at_most("mapped: wrong frames", sum(row["wrong frames"] for row in [alone, *rows]), 0)
    report.at_most("mapped: seconds to the first batch", alone["load and first batch, s"], 5)
    share = max(row["private MB"] for row in rows) * 1e6 / size
    report.at_most("mapped: private memory, as a share of the file", share, 0.05)


def _write(path: Path, clip: str, size: int) -> int:
    """Saves episodes until their JPEGs take `size` bytes, and returns the number of steps."""
    frames = np.load(clip)
    spec = {
        "step_type": replay_tf.ArraySpec((), np.int32),
        "observation": replay_tf.ArraySpec(frames.shape[1:], np.uint8),
        "action": replay_tf.ArraySpec((7,), np.float32),
    }
    options = {"codec": replay_tf.Jpeg(_QUALITY), "frames": "whole", "directory": path.parent / "f"}
    with replay_tf.ReplayBuffer(spec, 10**8, **options) as buffer:
        while buffer.stats().bytes_on_disk < size:
            numbers = np.arange(len(buffer), len(buffer) + EPISODE_STEPS)
            episode = {
                "step_type": np.minimum(numbers % EPISODE_STEPS, 1),
                "observation": np.stack([shifted_frame(frames, number) for number in numbers]),
                "action": np.zeros((EPISODE_STEPS, 7)),
            }
            buffer.extend(episode)
        buffer.save(path)
        return len(buffer)


def _read(path: Path, clip: str, batches: int) -> Row:
    """Maps the file in a process that has only imported TensorFlow, and reads batches."""
    import tensorflow as tf

    tf.constant(0)
    before = private_bytes()
    start = time.perf_counter()
    buffer = replay_tf.ReplayBuffer.load(path, memory_map=True)
    row = {"load, s": time.perf_counter() - start}
    view = replay_tf.Chunk({"observation": IMAGE_OFFSETS, "action": ACTION_OFFSETS})
    iterator = iter(buffer.as_dataset(_BATCH, view))
    next(iterator)
    row["load and first batch, s"] = time.perf_counter() - start
    for _ in range(batches):
        next(iterator)
    row["private MB"] = (private_bytes() - before) / 1e6
    row["private MB of the whole process"] = private_bytes() / 1e6

    frames = np.load(clip, "r")
    row["wrong frames"] = 0
    for _ in range(min(batches, _CHECKED_BATCHES)):
        chunks, info = next(iterator)
        for key, image in zip(info.keys.numpy(), chunks.steps["observation"].numpy()[:, -1]):
            row["wrong frames"] += not np.array_equal(image, _as_jpeg(shifted_frame(frames, key)))
    return row


def _as_jpeg(image: np.ndarray) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=_QUALITY)
    return np.asarray(Image.open(file))
