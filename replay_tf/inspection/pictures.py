"""Draws a contact sheet of transitions, and an animation of an episode.

A camera is a leaf that holds images, as arrays or as JPEG or PNG strings. One step of a camera may
show several pictures, such as the frames of a stack.
"""

import contextlib
import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError, NotEnoughDataError
from replay_tf.core.paths import write
from replay_tf.core.sampling.views.windows import Step
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.steps.episodes import StoredEpisode
from replay_tf.core.steps.keys import key_of
from replay_tf.inspection.figures import as_text, episodes_of

_NUM_TRANSITIONS = 12
_MAX_GIF_STEPS = 2000
_MAX_CAMERAS = 8
_MAX_FRAMES_SHOWN = 4
_MIN_CAMERA_SIDE = 16  # A narrower leaf is more likely a table of numbers.
_SIDE = 168  # Small frames are enlarged towards this many pixels.
_GAP = 4
_LINE_HEIGHT = 14
_BACKGROUND = (28, 28, 32)
_FOREGROUND = (235, 235, 235)
_FORMAT_OF_SIGNATURE = {b"\xff\xd8\xff": "JPEG", b"\x89PNG\r\n": "PNG"}

_Steps = dict[str, np.ndarray]  # It maps each leaf's path to an array of [time, ...].


def write_contact_sheet(shards: list[Buffer], path: str) -> None:
    """Draws some transitions. Each camera shows a step's frames, then the next step's newest."""
    keys, pairs = zip(*_sample_transitions(shards))
    first_steps = {name: np.concatenate([pair[name][:1] for pair in pairs]) for name in pairs[0]}
    cameras = _find_cameras(shards[0].layout, first_steps)
    cells = []
    for key, pair in zip(keys, pairs):
        rows = []
        for camera in cameras:
            before, after = _pictures_by_step(camera, pair[camera.path], _SIDE)
            rows.append(_row([*before[-_MAX_FRAMES_SHOWN:], _arrow(after[-1].height), after[-1]]))
        # Cameras with single pictures are narrow enough to go side by side.
        columns = 2 if max(row.width for row in rows) < 3 * _SIDE else 1
        cells.append(_captioned(_grid(rows, columns, gap=3 * _GAP), f"key {key}", pair, time=0))
    _save(_grid(cells, columns=2, gap=6 * _GAP), path, format="PNG")


def write_episode_gif(shards: list[Buffer], path: str) -> None:
    """Animates the complete episode with the highest return, or else the longest part of one."""
    episodes = episodes_of(shards)
    if not episodes:
        raise NotEnoughDataError("an animation needs steps, and there are none")
    buffer, episode = max(episodes, key=lambda pair: _rank(pair[1]))
    steps = _read_steps(buffer, episode.stream, episode.positions[:_MAX_GIF_STEPS])
    cameras = _find_cameras(buffer.layout, steps)
    side = 2 * _SIDE if len(cameras) == 1 else _SIDE
    by_camera = [_pictures_by_step(camera, steps[camera.path], side) for camera in cameras]
    images = []
    for time, stacks in enumerate(zip(*by_camera)):
        newest = _grid([pictures[-1] for pictures in stacks], columns=4, gap=_GAP)
        image = _captioned(newest, f"step {time}", steps, time)
        # Median cut is exact up to 256 colours, and Pillow's default method is not.
        images.append(image.quantize(method=Image.Quantize.MEDIANCUT))
    _save(
        images[0], path, format="GIF", save_all=True, append_images=images[1:], duration=60, loop=0
    )


def _sample_transitions(shards: list[Buffer]) -> Iterator[tuple[int, _Steps]]:
    """Yields the key and the two steps of some transitions, which are the same on every run."""
    episodes = episodes_of(shards)
    ends = np.cumsum([0, *(len(episode.positions) - 1 for _, episode in episodes)])
    total = ends[-1]
    if not total:
        raise NotEnoughDataError("a contact sheet needs two consecutive steps, and there are none")
    chosen = np.random.default_rng(0).choice(total, min(_NUM_TRANSITIONS, total), replace=False)
    for index in sorted(chosen):
        number = np.searchsorted(ends, index, side="right") - 1
        buffer, episode = episodes[number]
        positions = episode.positions[index - ends[number] :][:2]
        key = key_of(episode.stream, positions[0], buffer.options.num_streams)
        yield key, _read_steps(buffer, episode.stream, positions)


def _rank(episode: StoredEpisode) -> tuple[bool, float, int]:
    reward = (episode.total_reward or 0) if episode.is_complete else 0
    return episode.is_complete, reward, len(episode.positions)


def _read_steps(buffer: Buffer, stream: int, positions: range) -> _Steps:
    keys = key_of(stream, np.array(positions), buffer.options.num_streams)
    return dict(zip(buffer.layout.nest.paths(), buffer.get(buffer.plan(Step()), keys)))


def _find_cameras(layout: Layout, steps: _Steps) -> list[Leaf]:
    """Returns the observation's cameras, or else any. `steps` show which strings are images."""

    def is_camera(leaf: Leaf) -> bool:
        if leaf.spec.is_string:
            return any(one.startswith(tuple(_FORMAT_OF_SIGNATURE)) for one in steps[leaf.path].flat)
        return leaf.is_image and len(leaf.spec.shape) <= 4 and leaf.spec.dtype.kind != "c"

    cameras = [*filter(is_camera, layout.under("observation"))] or [
        *filter(is_camera, layout.leaves)
    ]
    if not cameras:
        raise InvalidArgumentError("the buffer holds no images to draw")
    wide = [
        leaf
        for leaf in cameras
        if leaf.spec.is_string or sorted(leaf.spec.shape)[-2] >= _MIN_CAMERA_SIDE
    ]
    return wide[:_MAX_CAMERAS] or cameras[:1]


def _pictures_by_step(camera: Leaf, values: np.ndarray, side: int) -> Iterator[list[Image.Image]]:
    """Yields each step's pictures, oldest first, enlarged by a whole factor towards `side`."""
    if camera.spec.is_string:
        by_step = ([*map(_decode, strings)] for strings in values.reshape(len(values), -1))
    else:
        by_step = ([*_split_stack(camera, stack)] for stack in _as_uint8(values))
    return ([_enlarged(pixels, side) for pixels in pictures] for pictures in by_step)


def _decode(string: bytes) -> np.ndarray:
    """Returns the pixels of a JPEG or PNG, or one black pixel if it is padding or is damaged."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        image = Image.open(io.BytesIO(string), formats=list(_FORMAT_OF_SIGNATURE.values()))
        has_wide_pixels = image.mode.startswith("I")  # Converting 16 or 32 bits would clip them.
        pixels = np.asarray(image if has_wide_pixels else image.convert("RGB"))
        return _as_uint8(np.atleast_3d(pixels))
    return np.zeros((1, 1, 3), np.uint8)


def _as_uint8(values: np.ndarray) -> np.ndarray:
    """Stretches values of another dtype over the range from 0 to 255."""
    if values.dtype == np.uint8:
        return values
    numbers = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    return ((numbers - numbers.min()) * (255 / (np.ptp(numbers) or 1))).astype(np.uint8)


def _split_stack(camera: Leaf, stack: np.ndarray) -> Iterator[np.ndarray]:
    """Yields one step's pictures as [height, width, 1 or 3]. Planes in threes are colours."""
    if camera.history:
        parts = np.moveaxis(stack, -1, 0)
    elif stack.ndim == 4:
        parts = np.moveaxis(stack, camera.storage if isinstance(camera.storage, int) else 0, 0)
    else:
        parts = stack[None]
    for part in parts:
        planes = np.atleast_3d(part[-1] if part.ndim == 4 else part)
        if planes.shape[0] < planes.shape[2]:  # The channels come first.
            planes = np.moveaxis(planes, 0, 2)
        guessed_channels = 3 if planes.shape[2] % 3 == 0 else 1
        channels = camera.channels if camera.channels > 1 else guessed_channels
        for first in range(0, planes.shape[2], channels):
            picture = planes[..., first : first + channels]
            yield picture[..., :3] if picture.shape[2] >= 3 else picture[..., :1]


def _enlarged(pixels: np.ndarray, side: int) -> Image.Image:
    scale = max(side // max(pixels.shape[:2]), 1)
    colours = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    return Image.fromarray(colours.repeat(scale, axis=0).repeat(scale, axis=1))


def _row(parts: list[Image.Image]) -> Image.Image:
    *lefts, end = np.cumsum([0, *(part.width + _GAP for part in parts)]).tolist()
    row = Image.new("RGB", (end - _GAP, max(part.height for part in parts)), _BACKGROUND)
    for part, left in zip(parts, lefts):
        row.paste(part, (left, 0))
    return row


def _grid(cells: list[Image.Image], columns: int, gap: int) -> Image.Image:
    """Lays out images in rows of `columns`, giving each as much room as the largest."""
    width = max(cell.width for cell in cells) + gap
    height = max(cell.height for cell in cells) + gap
    size = min(columns, len(cells)) * width - gap, math.ceil(len(cells) / columns) * height - gap
    grid = Image.new("RGB", size, _BACKGROUND)
    for number, cell in enumerate(cells):
        grid.paste(cell, (number % columns * width, number // columns * height))
    return grid


def _arrow(height: int) -> Image.Image:
    arrow = Image.new("RGB", (10, height), _BACKGROUND)
    middle = height // 2
    ImageDraw.Draw(arrow).polygon([(0, middle - 7), (0, middle + 7), (9, middle)], _FOREGROUND)
    return arrow


def _captioned(picture: Image.Image, title: str, steps: _Steps, time: int) -> Image.Image:
    """Adds a line with the step's numbers, and one with its instruction or else its first text."""
    scalars = {path: one[time, ...].item() for path, one in steps.items() if one.size == len(one)}
    strings = {path: value for path, value in scalars.items() if isinstance(value, bytes)}
    for name in ("action", "reward", "discount"):
        if name in scalars and name not in strings:
            title += f"  {name} {scalars[name]:g}"
    paths = sorted(strings, key=lambda path: "instruction" not in path)
    text = next(filter(None, (as_text(strings[path]) for path in paths)), "")
    top = _GAP + _LINE_HEIGHT * (2 if strings else 1)
    cell = ImageOps.expand(picture, (0, top, 0, 0), _BACKGROUND)
    draw = ImageDraw.Draw(cell)
    draw.text((2, 3), title, _FOREGROUND)
    # Pillow's default font lacks most characters beyond ASCII.
    draw.text((2, 3 + _LINE_HEIGHT), text.encode("unicode_escape").decode(), _FOREGROUND)
    return cell


def _save(image: Image.Image, path: str, **options: Any) -> None:
    encoded = io.BytesIO()
    image.save(encoded, **options)
    write(path, [encoded.getvalue()])
