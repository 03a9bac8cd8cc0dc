"""The rows that several suites make from a trial, and the titles that the chart finds them by."""

import io
from collections.abc import Iterable
from statistics import fmean

import numpy as np
from PIL import Image

from replay_tf.benchmarks.peers import OURS, TF_UNIFORM
from replay_tf.benchmarks.report import Row
from replay_tf.benchmarks.trials import ADD, BATCHES, BUSY, EAGER, TRACED, Memory, Speeds, reading
from replay_tf.benchmarks.workloads import Case

ATARI_MEMORY, ATARI_SPEED = "Atari, by game: memory", "Atari, by game: speed"
COLOUR_MEMORY, COLOUR_SPEED = "Colour: memory", "Colour: speed"
RESIDENT, PNG, OVER_PNG = "resident B/step", "PNG B/step", "resident over PNG"
UNCOMPRESSED = "observation B"
READINGS = [reading(mode, batch) for mode in (TRACED, EAGER) for batch in BATCHES]
_MOST_PNG_CHANNELS = 4


def over_uniform(what: str) -> str:
    """Returns the title of a column that has our speed over `TFUniformReplayBuffer`'s."""
    return f"{what}: x TFUniform"


def memory_row(memory: Memory, case: Case) -> Row:
    """Returns our memory beside the size of the case's frames as PNG, and uncompressed."""
    frames = (step.observation for step in case.workload.unstacked_steps(case.steps))
    png = mean_png_bytes(frames)
    observation = case.workload.example().observation
    return {
        "observation": f"{observation.dtype} {'x'.join(map(str, observation.shape))}",
        RESIDENT: memory.resident,
        "by stats()": memory.bytes_used,
        PNG: png,
        OVER_PNG: memory.resident / png if png else None,
        "raw image B": next(case.workload.unstacked_steps(1)).observation.nbytes,
        UNCOMPRESSED: observation.nbytes,
    }


def speed_row(speeds: Speeds) -> Row:
    """Returns our time for an add and for traced and eager batches, and our lead in the batches."""
    row = {f"{ADD} µs": speeds.timings[OURS][ADD].median}
    for what in READINGS:
        row[f"{what} µs"] = speeds.timings[OURS][what].median
        if TF_UNIFORM in speeds.timings:
            row[over_uniform(what)] = speeds.lead(what, over=TF_UNIFORM)
    return {**row, "exact": all(speeds.is_exact.values())}


def mode_row(speeds: Speeds, mode: str) -> Row:
    """Returns our batches beside `TFUniformReplayBuffer`'s in one mode."""
    row: Row = {}
    for batch in BATCHES:
        ours = speeds.timings[OURS][reading(mode, batch)]
        theirs = speeds.timings[TF_UNIFORM][reading(mode, batch)]
        row |= {
            over_uniform(f"{batch}x2"): theirs.over(ours),
            f"ours {batch}x2 µs": ours.median,
            f"TFUniform {batch}x2 µs": theirs.median,
            f"TFUniform's way, {batch}x2": theirs.way,
        }
        if mode == BUSY:
            row[f"CartPole steps/s, ours {batch}x2"] = ours.background_rate
            row[f"CartPole steps/s, TFUniform {batch}x2"] = theirs.background_rate
    return row


def mean_png_bytes(frames: Iterable[np.ndarray]) -> float | None:
    """Returns the mean size with Pillow's defaults, or None if PNG cannot hold the frames."""
    sizes = []
    for frame in frames:
        image = _as_image(frame.squeeze())
        if image is None:
            return None
        file = io.BytesIO()
        image.save(file, "PNG")
        sizes.append(file.tell())
    return fmean(sizes)


def _as_image(frame: np.ndarray) -> Image.Image | None:
    if frame.ndim == 2 and frame.dtype in (np.bool_, np.uint8, np.uint16):
        return Image.fromarray(frame)
    if frame.ndim == 3 and frame.dtype == np.uint8:
        for channels_last in (frame, np.moveaxis(frame, 0, -1)):
            if channels_last.shape[-1] <= _MOST_PNG_CHANNELS:
                return Image.fromarray(channels_last)
    return None
