"""Checks a user's own frames, from a video or a .npy file, and makes a workload of them."""

import itertools
import math
from pathlib import Path

import numpy as np
from PIL import Image

from replay_tf.benchmarks.workloads import CLIP_SUFFIX, Case, Workload
from replay_tf.core.errors import InvalidArgumentError

_FEWEST_FRAMES = 10
# An uncompressed buffer must hold them all, and several batches of 512 besides.
_MOST_BYTES, _LARGEST_FRAME = 1 << 32, 1 << 20


def prepare(path: Path, size: tuple[int, int], most_frames: int, scratch: Path) -> Case:
    """Checks a file. A video is decoded to the file `scratch`, at `size`: (height, width)."""
    stored = path if path.suffix == CLIP_SUFFIX else scratch
    if stored is scratch:
        np.save(scratch, _decode(path, size, most_frames))
    try:
        frames = np.lib.format.open_memmap(stored, "r")  # It never unpickles.
    except ValueError as error:
        raise InvalidArgumentError(f"cannot read {path} as an array: {error}") from None
    if frames.dtype.kind not in "biuf" or frames.dtype.char == "g":
        raise InvalidArgumentError(f"{path} must hold plain numbers; it has {frames.dtype}")
    if frames.ndim < 2 or len(frames) < _FEWEST_FRAMES or not frames.size:
        raise InvalidArgumentError(
            f"{path} must be [time, ...] with at least {_FEWEST_FRAMES} frames; "
            f"its shape is {frames.shape}"
        )
    steps = min(len(frames), most_frames, _frames_that_fit(path, frames[0].nbytes))
    return Case(path.name, Workload(str(stored)), steps)


def shifted_frame(frames: np.ndarray, number: int) -> np.ndarray:
    """Returns a frame of a clip that is replayed a pixel further on each time, so none repeats."""
    replays, index = divmod(number, len(frames))
    image_shape = frames.shape[1:3]
    shifts = np.unravel_index(replays % math.prod(image_shape), image_shape)
    return np.roll(frames[index], shifts, tuple(range(len(image_shape))))


def _frames_that_fit(path: Path, frame_bytes: int) -> int:
    if frame_bytes > _LARGEST_FRAME:
        raise InvalidArgumentError(
            f"a frame of {path} takes {frame_bytes:,} bytes, and the limit is {_LARGEST_FRAME:,}"
        )
    return _MOST_BYTES // frame_bytes


def _decode(path: Path, size: tuple[int, int], most_frames: int) -> np.ndarray:
    import av

    height, width = size
    count = min(most_frames, _frames_that_fit(path, height * width * 3))
    try:
        # Given a name, FFmpeg would take one with a colon for a protocol.
        with path.open("rb") as file, av.open(file) as video:
            if not video.streams.video:
                raise InvalidArgumentError(f"{path} has no video in it")
            images = (frame.to_image() for frame in itertools.islice(video.decode(video=0), count))
            resized = (image.resize((width, height), Image.Resampling.BOX) for image in images)
            return np.array([np.asarray(image) for image in resized])
    except (av.FFmpegError, OSError) as error:
        raise InvalidArgumentError(f"cannot read {path} as a video: {error.strerror}") from None
