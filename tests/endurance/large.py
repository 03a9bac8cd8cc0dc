"""The suite that saves and restores 5 GB of noise. It needs Linux and 12 GB of memory."""

import tempfile
import time
from pathlib import Path

import numpy as np

import replay_tf
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.timing import freeze_heap
from tests.endurance.measuring import isolated, peak_growth, report_figures, seconds
from tests.threads import repeating

_BYTES = 5 * 10**9
_CAMERA = replay_tf.ArraySpec((256, 256), np.uint8)


def large(options: Options, report: Report) -> None:
    """Measures the time and memory of saves under a writer, and of a restore."""
    steps = options.scaled(_BYTES // _CAMERA.nbytes)
    with tempfile.TemporaryDirectory() as folder:
        found = isolated(_save_trial, folder, steps) | isolated(_restore_trial, folder, steps)
    megabytes = steps * _CAMERA.nbytes / 1e6
    report_figures(report, f"{megabytes / 1e3:.1f} GB of noise", found)
    save_growth = found["Checkpoint.save adds MB"] / megabytes
    report.at_most("large: Checkpoint.save adds, over its size", save_growth, 1.2)
    report.at_most("large: longest pause of a writer, s", found["longest pause s"], 0.5)
    restore_peak = found["restore peaks at MB"] / megabytes
    report.at_most("large: restore peaks, over its size", restore_peak, 1.3)
    report.at_most("large: save(path) adds MB", found["save(path) adds MB"], 256)


def _save_trial(folder: str, steps: int) -> dict[str, float]:
    import tensorflow as tf

    buffer = replay_tf.ReplayBuffer(_CAMERA, steps)
    random = np.random.default_rng(0)
    added_at = []

    def add() -> None:
        buffer.add_batch(random.integers(0, 2**64, (256, 32), np.uint64).view(np.uint8))

    def write_slowly() -> None:
        add()
        added_at.append(time.perf_counter())
        time.sleep(0.01)

    for _ in range(steps):
        add()
    found = {}
    freeze_heap()
    with repeating(write_slowly):
        with peak_growth() as growth:
            found["save(path) s"] = seconds(buffer.save, f"{folder}/file")
            found["save(path) adds MB"] = growth() / 1e6
        Path(folder, "file").unlink()
        with peak_growth() as growth:
            checkpoint = tf.train.Checkpoint(replay=buffer)
            found["Checkpoint.save s"] = seconds(checkpoint.save, f"{folder}/c")
            found["Checkpoint.save adds MB"] = growth() / 1e6
        time.sleep(0.1)  # The writer must add once more to end its last pause.
    return {**found, "longest pause s": float(np.diff(added_at).max())}


def _restore_trial(folder: str, steps: int) -> dict[str, float]:
    import tensorflow as tf

    buffer = replay_tf.ReplayBuffer(_CAMERA, steps)
    freeze_heap()
    with peak_growth() as growth:
        taken = seconds(tf.train.Checkpoint(replay=buffer).restore, f"{folder}/c-1")
        if len(buffer) != steps:
            raise replay_tf.ReplayError(f"{len(buffer)} of {steps} steps came back")
        return {"restore s": taken, "restore peaks at MB": growth() / 1e6}
