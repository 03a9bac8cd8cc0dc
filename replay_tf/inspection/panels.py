"""Finds a buffer's cameras, and turns their values into pictures."""

import contextlib
import io
from typing import Any

import numpy as np
from PIL import Image

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.spec.layout import Layout, Leaf

_MOST_CAMERAS = 8
_SHORTEST_SIDE = 16  # A narrower leaf is more likely a table of numbers.
_ENCODINGS = {b"\xff\xd8\xff": "JPEG", b"\x89PNG\r\n": "PNG"}


def cameras_of(layout: Layout, steps: dict[str, np.ndarray]) -> list[Leaf]:
    """The observation's images, else any. `steps` show which strings are encoded ones."""

    def is_picture(leaf: Leaf) -> bool:
        if leaf.spec.is_string:
            return any(map(is_encoded_image, steps[leaf.path].flat))
        return leaf.is_image and len(leaf.spec.shape) <= 4 and leaf.spec.dtype.kind != "c"

    for leaves in (layout.under("observation"), layout.leaves):
        if found := [*filter(is_picture, leaves)]:
            return ([*filter(_is_wide, found)] or found[:1])[:_MOST_CAMERAS]
    raise InvalidArgumentError("the buffer holds no images to draw")


def is_encoded_image(string: bytes) -> bool:
    return string.startswith(tuple(_ENCODINGS))


def panels_of(leaf: Leaf, steps: np.ndarray, side: int) -> Any:
    """For each of a leaf's values in turn, its pictures, oldest first, enlarged towards `side`."""
    if leaf.spec.is_string:
        each = ([*map(_decoded, strings)] for strings in steps.reshape(len(steps), -1))
    else:
        each = (_pictures(leaf, stack) for stack in _as_bytes(steps))
    return ([_enlarged(pixels, side) for pixels in pictures] for pictures in each)


def _is_wide(leaf: Leaf) -> bool:
    return leaf.spec.is_string or sorted(leaf.spec.shape)[-2] >= _SHORTEST_SIDE


def _decoded(string: bytes) -> np.ndarray:
    """Black, if it is padding or is damaged."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        image = Image.open(io.BytesIO(string), formats=[*_ENCODINGS.values()])
        is_deep = image.mode.startswith("I")
        return _as_bytes(np.atleast_3d(np.asarray(image if is_deep else image.convert("RGB"))))
    return np.zeros((1, 1, 3), np.uint8)


def _as_bytes(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    numbers = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    return ((numbers - numbers.min()) * (255 / (np.ptp(numbers) or 1))).astype(np.uint8)


def _pictures(leaf: Leaf, stack: np.ndarray) -> list[np.ndarray]:
    """Planes that come in threes are colours."""
    if leaf.history:
        parts = list(np.moveaxis(stack, -1, 0))
    elif stack.ndim == 4:
        parts = list(np.moveaxis(stack, leaf.storage if isinstance(leaf.storage, int) else 0, 0))
    else:
        parts = [stack]
    pictures = []
    for part in parts:
        while part.ndim > 3:
            part = part[-1]
        planes = np.atleast_3d(part)
        if planes.shape[0] < planes.shape[2]:
            planes = np.moveaxis(planes, 0, 2)
        depth = 3 if planes.shape[2] % 3 == 0 else 1
        depth = leaf.channels if leaf.channels > 1 else depth
        for first in range(0, planes.shape[2], depth):
            shown = 3 if min(depth, planes.shape[2] - first) >= 3 else 1
            pictures.append(planes[..., first : first + shown])
    return pictures


def _enlarged(pixels: np.ndarray, side: int) -> Image.Image:
    pixels, scale = np.broadcast_to(pixels, (*pixels.shape[:2], 3)), side // max(pixels.shape[:2])
    return Image.fromarray(pixels.repeat(max(scale, 1), 0).repeat(max(scale, 1), 1))
