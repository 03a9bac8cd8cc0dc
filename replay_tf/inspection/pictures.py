"""A contact sheet of transitions, and an animation of an episode."""

import io
import math
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import NotEnoughDataError
from replay_tf.core.paths import write
from replay_tf.core.sampling.views.windows import Step, Window
from replay_tf.core.steps.episodes import StoredEpisode
from replay_tf.core.steps.keys import key_of
from replay_tf.inspection.figures import as_text, episodes_of
from replay_tf.inspection.panels import cameras_of, panels_of

_TRANSITIONS, _SHEET_COLUMNS = 12, 2
_MOST_PANELS, _GIF_COLUMNS = 4, 4
_PANEL_SIDE, _GIF_SIDE = 168, 336  # Small frames are enlarged towards these.
_GAP, _LINE = 4, 14
_GIF_MILLISECONDS, _MOST_GIF_STEPS = 60, 2000
_BACKGROUND, _TEXT = (28, 28, 32), (235, 235, 235)

_Steps = dict[str, np.ndarray]  # By path, each [time, ...].


def write_contact_sheet(shards: list[Buffer], path: str) -> None:
    """For each transition and camera: a step's frames, oldest first, and the next step's newest."""
    pairs = _transitions(shards)
    firsts = {name: np.stack([pair[name][0, ...] for _, pair in pairs]) for name in pairs[0][1]}
    cameras, cells = cameras_of(shards[0].layout, firsts), []
    for key, pair in pairs:
        rows = []
        for camera in cameras:
            before, after = panels_of(camera, pair[camera.path], _PANEL_SIDE)
            rows.append(_row([*before[-_MOST_PANELS:], _arrow(after[-1].height), after[-1]]))
        # Single pictures are narrow enough to go side by side.
        columns = 2 if max(row.width for row in rows) < 3 * _PANEL_SIDE else 1
        cells.append(_captioned(_grid(rows, columns, 3 * _GAP), f"key {key}", pair, 0))
    _save(_grid(cells, _SHEET_COLUMNS, 6 * _GAP), path, "PNG")


def write_episode_gif(shards: list[Buffer], path: str) -> None:
    """Each camera's newest frames in the best complete episode, or else in the longest stretch."""
    if not (episodes := _episodes(shards)):
        raise NotEnoughDataError("an animation needs steps, and there are none")
    buffer, (stream, positions, *_) = max(episodes, key=lambda pair: _merit(pair[1]))
    keys = key_of(stream, np.array(positions[:_MOST_GIF_STEPS]), buffer.options.num_streams)
    steps = _read(buffer, Step(), keys)
    cameras = cameras_of(buffer.layout, steps)
    side = _GIF_SIDE if len(cameras) == 1 else _PANEL_SIDE
    pictures = []
    for time, stacks in enumerate(zip(*(panels_of(one, steps[one.path], side) for one in cameras))):
        newest = _grid([panels[-1] for panels in stacks], _GIF_COLUMNS, _GAP)
        pictures.append(_captioned(newest, f"step {time}", steps, time).quantize())
    timing = {"duration": _GIF_MILLISECONDS, "loop": 0}
    _save(pictures[0], path, "GIF", save_all=True, append_images=pictures[1:], **timing)


def _episodes(shards: list[Buffer]) -> list[tuple[Buffer, StoredEpisode]]:
    return [(shard, episode) for shard in shards for episode in episodes_of(shard)]


def _transitions(shards: list[Buffer]) -> list[tuple[int, _Steps]]:
    episodes = [(shard, one) for shard, one in _episodes(shards) if len(one.positions) > 1]
    if not episodes:
        raise NotEnoughDataError("a contact sheet needs two consecutive steps, and there are none")
    counts, pairs = np.array([len(episode.positions) - 1 for _, episode in episodes]), []
    ranks = np.random.default_rng(0).choice(counts.sum(), min(_TRANSITIONS, counts.sum()), False)
    for rank in np.sort(ranks):
        number = np.searchsorted(np.cumsum(counts), rank, "right")
        buffer, (stream, positions, *_) = episodes[number]
        key = key_of(stream, positions[rank - counts[:number].sum()], buffer.options.num_streams)
        pairs.append((key, {at: one[0] for at, one in _read(buffer, Window(2), [key]).items()}))
    return pairs


def _merit(episode: StoredEpisode) -> tuple:
    reward = episode.is_complete and (episode.total_reward or 0)
    return episode.is_complete, reward, len(episode.positions)


def _save(image: Image.Image, path: str, kind: str, **options: Any) -> None:
    encoded = io.BytesIO()
    image.save(encoded, kind, **options)
    write(path, [encoded.getvalue()])


def _read(buffer: Buffer, view: Any, keys: Any) -> _Steps:
    return dict(zip(buffer.layout.nest.paths(), buffer.get(buffer.plan(view), keys)))


def _row(parts: list[Image.Image]) -> Image.Image:
    *lefts, end = np.cumsum([0, *(part.width + _GAP for part in parts)]).tolist()
    row = Image.new("RGB", (end - _GAP, max(part.height for part in parts)), _BACKGROUND)
    for part, left in zip(parts, lefts):
        row.paste(part, (left, 0))
    return row


def _grid(cells: list[Image.Image], columns: int, gap: int) -> Image.Image:
    width, height = (max(sizes) + gap for sizes in zip(*(cell.size for cell in cells)))
    size = min(columns, len(cells)) * width - gap, math.ceil(len(cells) / columns) * height - gap
    grid = Image.new("RGB", size, _BACKGROUND)
    for number, cell in enumerate(cells):
        grid.paste(cell, (number % columns * width, number // columns * height))
    return grid


def _arrow(height: int) -> Image.Image:
    arrow, middle = Image.new("RGB", (10, height), _BACKGROUND), height // 2
    ImageDraw.Draw(arrow).polygon([(0, middle - 7), (0, middle + 7), (9, middle)], _TEXT)
    return arrow


def _captioned(picture: Image.Image, title: str, steps: _Steps, time: int) -> Image.Image:
    """With the step's numbers and, below them, its instruction or else its first text."""
    single = {path: one[time, ...] for path, one in steps.items() if one[time, ...].size == 1}
    texts = {path: one.item() for path, one in single.items() if one.dtype.hasobject}
    for name in ("action", "reward", "discount"):
        if name in single and name not in texts:
            title += f"  {name} {single[name].item():g}"
    paths = sorted(texts, key=lambda path: "instruction" not in path)
    text = next(filter(None, (as_text(texts[path]) for path in paths)), "")
    top = _GAP + _LINE * (1 + bool(texts))
    cell = Image.new("RGB", (picture.width, top + picture.height), _BACKGROUND)
    cell.paste(picture, (0, top))
    draw = ImageDraw.Draw(cell)
    draw.text((2, 3), title, _TEXT)
    draw.text((2, 3 + _LINE), text.encode("unicode_escape").decode(), _TEXT)  # For the plain font.
    return cell
