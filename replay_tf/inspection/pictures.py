"""A contact sheet of transitions, and an animation of an episode."""

import io
import math
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError, NotEnoughDataError
from replay_tf.core.kernels.keys import key_of
from replay_tf.core.sampling.views.windows import Step, Window
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.store.episodes import StoredEpisode
from replay_tf.core.support.file_system import Location

_TRANSITIONS, _SHEET_COLUMNS = 12, 2
_MOST_PANELS = 4
_PANEL_SIDE, _GIF_SIDE = 168, 336  # Small frames are enlarged towards these.
_GAP, _CAPTION = 4, 18
_GIF_MILLISECONDS, _MOST_GIF_STEPS = 60, 2000
_BACKGROUND, _TEXT = (28, 28, 32), (235, 235, 235)


def write_contact_sheet(shards: list[Buffer], path: Location) -> None:
    """Each transition is a step's frames, oldest first, and then the next step's newest."""
    leaf, random = _image_leaf(shards[0]), np.random.default_rng(0)
    episodes = [(shard, one) for shard, one in _episodes(shards) if len(one.positions) > 1]
    if not episodes:
        raise NotEnoughDataError("a contact sheet needs two consecutive steps, and there are none")
    counts = np.array([len(episode.positions) - 1 for _, episode in episodes])
    ranks = np.sort(random.choice(counts.sum(), min(_TRANSITIONS, counts.sum()), replace=False))
    cells = []
    for rank in ranks:
        number = np.searchsorted(np.cumsum(counts), rank, "right")
        buffer, (stream, positions, *_) = episodes[number]
        key = key_of(stream, positions[rank - counts[:number].sum()], buffer.options.num_streams)
        pair = {path: values[0] for path, values in _read(buffer, Window(2), [key]).items()}
        before, after = (_panels(leaf, stack, _PANEL_SIDE) for stack in _as_bytes(pair[leaf.path]))
        cells.append(_cell(before[-_MOST_PANELS:], after[-1], f"key {key}  {_caption(pair, 0)}"))
    width, height = cells[0].width + 6 * _GAP, cells[0].height + 2 * _GAP
    size = (_SHEET_COLUMNS * width, math.ceil(len(cells) / _SHEET_COLUMNS) * height)
    sheet = Image.new("RGB", size, _BACKGROUND)
    for number, cell in enumerate(cells):
        row, column = divmod(number, _SHEET_COLUMNS)
        sheet.paste(cell, (column * width + 3 * _GAP, row * height + _GAP))
    _save(sheet, path, "PNG")


def write_episode_gif(shards: list[Buffer], path: Location) -> None:
    """Each step's newest frame in the best complete episode, or else in the longest stretch."""
    leaf, episodes = _image_leaf(shards[0]), _episodes(shards)
    if not episodes:
        raise NotEnoughDataError("an animation needs steps, and there are none")
    buffer, (stream, positions, *_) = max(episodes, key=lambda pair: _merit(pair[1]))
    keys = key_of(stream, np.array(positions[:_MOST_GIF_STEPS]), buffer.options.num_streams)
    steps = _read(buffer, Step(), keys)
    pictures = []
    for time, stack in enumerate(_as_bytes(steps[leaf.path])):
        panel = _panels(leaf, stack, _GIF_SIDE)[-1]
        pictures.append(_cell([panel], None, f"step {time}  {_caption(steps, time)}").quantize())
    timing = {"duration": _GIF_MILLISECONDS, "loop": 0}
    _save(pictures[0], path, "GIF", save_all=True, append_images=pictures[1:], **timing)


def _episodes(shards: list[Buffer]) -> list[tuple[Buffer, StoredEpisode]]:
    return [(shard, episode) for shard in shards for episode in shard.stored_episodes()]


def _merit(episode: StoredEpisode) -> tuple:
    reward = episode.is_complete and (episode.total_reward or 0)
    return episode.is_complete, reward, len(episode.positions)


def _save(image: Image.Image, path: Location, kind: str, **options: Any) -> None:
    encoded = io.BytesIO()
    image.save(encoded, kind, **options)
    path.write([encoded.getvalue()])


def _image_leaf(buffer: Buffer) -> Leaf:
    leaves = [*buffer.layout.under("observation"), *buffer.layout.leaves]
    for leaf in leaves:
        if leaf.is_image and len(leaf.spec.shape) <= 4 and leaf.spec.dtype.kind != "c":
            return leaf
    raise InvalidArgumentError("the buffer holds no images to draw")


def _read(buffer: Buffer, view: Any, keys: Any) -> dict[str, np.ndarray]:
    return dict(zip(buffer.layout.nest.paths(), buffer.get(buffer.plan(view), keys)))


def _as_bytes(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    numbers = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    return ((numbers - numbers.min()) * (255 / (np.ptp(numbers) or 1))).astype(np.uint8)


def _panels(leaf: Leaf, stack: np.ndarray, side: int) -> list[Image.Image]:
    """The pictures in one sampled leaf, oldest first. Planes that come in threes are colours."""
    if leaf.history:
        parts = list(np.moveaxis(stack, -1, 0))
    elif stack.ndim == 4:
        parts = list(np.moveaxis(stack, leaf.storage if isinstance(leaf.storage, int) else 0, 0))
    else:
        parts = [stack]
    panels = []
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
            pixels = np.broadcast_to(planes[..., first : first + shown], (*planes.shape[:2], 3))
            scale = max(side // max(pixels.shape[:2]), 1)
            panels.append(Image.fromarray(pixels.repeat(scale, 0).repeat(scale, 1)))
    return panels


def _cell(panels: list[Image.Image], following: Image.Image | None, caption: str) -> Image.Image:
    width, height = panels[0].size
    lefts = [number * (width + _GAP) for number in range(len(panels))]
    arrow = lefts[-1] + width + _GAP
    if following:
        panels, lefts = [*panels, following], [*lefts, arrow + 4 * _GAP]
    cell = Image.new("RGB", (lefts[-1] + width, height + _CAPTION), _BACKGROUND)
    for panel, left in zip(panels, lefts):
        cell.paste(panel, (left, _CAPTION))
    draw = ImageDraw.Draw(cell)
    draw.text((2, 3), caption, _TEXT)
    if following:
        middle = _CAPTION + height // 2
        draw.polygon(
            [(arrow + 2, middle - 7), (arrow + 2, middle + 7), (arrow + 11, middle)], _TEXT
        )
    return cell


def _caption(fields: dict[str, np.ndarray], time: int) -> str:
    names = [name for name in ("action", "reward", "discount") if name in fields]
    return "  ".join(
        f"{name} {fields[name][time].item():g}" for name in names if fields[name][time].size == 1
    )
