"""A user's own frames, from a video or a .npy file. No frame of a clip is used twice as it is."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from replay_tf.benchmarks.recordings import COLUMNS, episode_of
from replay_tf.core.errors import InvalidArgumentError

SUFFIX = ".npy"
VIDEO_SIZE = (128, 128)
_FEWEST_FRAMES = 10
# An uncompressed buffer must hold them all, and several batches of 512 besides.
_MOST_BYTES, _LARGEST_FRAME = 1 << 32, 1 << 20


@dataclasses.dataclass(frozen=True)
class Clip:
    label: str
    path: str  # Of a .npy file.
    frames: int  # How many of its frames to use.


def prepare(path: Path, size: tuple[int, int], most: int, scratch: Path) -> Clip:
    """Checks a file. A video is decoded to the file `scratch`, at `size`: (height, width)."""
    if path.suffix == SUFFIX:
        stored, frames = path, _mapped(path)
    else:
        stored, frames = scratch, _decoded(path, size, most)
        np.save(stored, frames)
    if frames.dtype.kind not in "biuf" or frames.dtype.char == "g":
        raise InvalidArgumentError(f"{path} must hold plain numbers; it has {frames.dtype}")
    if frames.ndim < 2 or len(frames) < _FEWEST_FRAMES or not frames.size:
        raise InvalidArgumentError(
            f"{path} must be [time, ...] with at least {_FEWEST_FRAMES} frames; "
            f"its shape is {frames.shape}"
        )
    usable = min(len(frames), most, _most_frames(path, frames[0].nbytes))
    return Clip(path.name, str(stored), usable)


def rows(path: str) -> Iterator[tuple[np.ndarray, dict[str, np.generic]]]:
    """One episode. The file is mapped only meanwhile, so its pages are charged to no buffer."""
    for frame, values in episode_of(_mapped(Path(path))):
        columns: dict = {
            name: dtype(value) for (name, dtype), value in zip(COLUMNS.items(), values)
        }
        yield np.array(frame, frame.dtype.newbyteorder("="), order="C"), columns


def replayed(path: str, count: int) -> Iterator[np.ndarray]:
    """Its first `count` frames without end. Each replay lies elsewhere, so that none repeats."""
    clip = np.stack([frame for frame, _ in itertools.islice(rows(path), count)])
    axes = range(min(clip.ndim - 1, 2))
    for shifts in itertools.cycle(itertools.product(*(range(clip.shape[1 + at]) for at in axes))):
        yield from (np.roll(frame, shifts, tuple(axes)) for frame in clip)


def _most_frames(path: Path, frame_bytes: int) -> int:
    if frame_bytes > _LARGEST_FRAME:
        raise InvalidArgumentError(
            f"a frame of {path} takes {frame_bytes:,} bytes, and the limit is {_LARGEST_FRAME:,}"
        )
    return _MOST_BYTES // frame_bytes


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")  # It never unpickles.
    except ValueError as error:
        raise InvalidArgumentError(f"cannot read {path} as an array: {error}") from None


def _decoded(path: Path, size: tuple[int, int], most: int) -> np.ndarray:
    import av

    most = min(most, _most_frames(path, size[0] * size[1] * 3))
    try:
        # Given a name, FFmpeg would take one with a colon for a protocol.
        with path.open("rb") as file, av.open(file) as video:
            if not video.streams.video:
                raise InvalidArgumentError(f"{path} has no video in it")
            images = (frame.to_image() for frame in itertools.islice(video.decode(video=0), most))
            return np.array(
                [np.asarray(image.resize(size[::-1], Image.Resampling.BOX)) for image in images]
            )
    except (av.FFmpegError, OSError) as error:
        raise InvalidArgumentError(f"cannot read {path} as a video: {error.strerror}") from None
