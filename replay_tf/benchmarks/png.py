"""PNG's size, as a yardstick for lossless compression."""

import io
from collections.abc import Iterable
from statistics import fmean

import numpy as np
from PIL import Image

_MOST_CHANNELS = 4


def mean_png_bytes(frames: Iterable[np.ndarray]) -> float | None:
    """With Pillow's defaults, or None for frames that a PNG cannot hold exactly."""
    sizes = []
    for frame in frames:
        if (image := _as_image(frame)) is None:
            return None
        file = io.BytesIO()
        image.save(file, "PNG")
        sizes.append(file.tell())
    return fmean(sizes)


def _as_image(frame: np.ndarray) -> Image.Image | None:
    frame = frame.squeeze()
    if frame.ndim == 2 and frame.dtype in (np.bool_, np.uint8, np.uint16):
        return Image.fromarray(frame)
    if frame.ndim == 3 and frame.dtype == np.uint8:
        for channels_last in (frame, np.moveaxis(frame, 0, -1)):
            if channels_last.shape[-1] <= _MOST_CHANNELS:
                return Image.fromarray(channels_last)
    return None
