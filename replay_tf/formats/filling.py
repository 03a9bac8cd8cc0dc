"""Adds a reader's episodes to a buffer, in blocks that are neither too large nor too small."""

import collections
import contextlib
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from replay_tf.core.buffer import Buffer
from replay_tf.core.codecs.jpeg.files import JpegFiles
from replay_tf.core.errors import DatasetError, InvalidStepError
from replay_tf.core.steps.rows import FIRST, LAST
from replay_tf.formats.columns import Source, read_column
from replay_tf.formats.errors import dataset_error
from replay_tf.formats.reader import Episode, Reader, Values, is_under, steps_per_block

_GROUPS_AHEAD = 4
_MAX_GROUP_BYTES = 1 << 19
_MAX_JPEG_GROUP_BYTES = 4 << 20  # These can be larger, since joining JPEGs copies none.
_MAX_GROUP_BLOCKS = 256


class _Block(NamedTuple):
    """Consecutive steps of one episode, as the buffer takes them."""

    leaves: dict[str, Values]
    continues: bool
    stream: int
    file: str
    episode: int | str | None


def fill(
    buffer: Buffer,
    reader: Reader,
    episodes: Iterable[Episode],
    sources: dict[str, Source],
    bar: tqdm,
) -> tuple[int, int]:
    """Adds all steps, and returns their number and how many are boundary steps with a reward."""
    num_steps = final_rewards = 0
    specs = [source.spec for source in sources.values()]
    resized_specs = [leaf.spec for leaf in buffer.layout.leaves]
    block_size = min(steps_per_block(specs), steps_per_block(resized_specs))
    groups = _group_small(_read_blocks(reader, episodes, sources, block_size))
    if buffer.layout.compressed:  # Otherwise the two threads would only compete for the GIL.
        groups = _read_ahead(groups)
    with contextlib.closing(groups), buffer.limiter.prefill():
        for group in groups:
            leaves = _add(buffer, group)
            num_steps += len(leaves["step_type"])
            final_rewards += _count_final_rewards(leaves)
            bar.update(len(leaves["step_type"]))
    buffer.cut()
    return num_steps, final_rewards


def _read_blocks(
    reader: Reader, episodes: Iterable[Episode], sources: dict[str, Source], block_size: int
) -> Iterator[_Block]:
    """Decodes the episodes block by block, so that a long one is never in memory whole."""
    for episode in episodes:
        for start in range(0, episode.num_steps, block_size):
            steps = slice(start, min(start + block_size, episode.num_steps))
            leaves = {
                path: read_column(reader, episode, source, steps)
                for path, source in sources.items()
            }
            continues = episode.continues or start > 0
            yield _Block(leaves, continues, episode.stream, episode.file, episode.name)


def _group_small(blocks: Iterable[_Block]) -> Generator[list[_Block], None, None]:
    """Groups small neighbours that can be added as one, since each add has a fixed cost."""
    group: list[_Block] = []
    group_bytes = 0
    for block in blocks:
        block_bytes = sum([values.nbytes for values in block.leaves.values()])
        has_jpegs = JpegFiles in map(type, block.leaves.values())
        most_bytes = _MAX_JPEG_GROUP_BYTES if has_jpegs else _MAX_GROUP_BYTES
        is_full = group_bytes + block_bytes > most_bytes or len(group) == _MAX_GROUP_BLOCKS
        if group and (is_full or not _can_join(group[-1], block)):
            yield group
            group = []
            group_bytes = 0
        group.append(block)
        group_bytes += block_bytes
    if group:
        yield group


def _can_join(previous: _Block, block: _Block) -> bool:
    """Tells whether blocks need no cut between them, and have the same leaves as JPEGs."""
    return (
        block.stream == previous.stream
        and (block.continues or np.asarray(block.leaves["step_type"]).item(0) == FIRST)
        and list(map(type, block.leaves.values())) == list(map(type, previous.leaves.values()))
    )


def _add(buffer: Buffer, group: list[_Block]) -> dict[str, Values]:
    """Adds a group's blocks at once, and returns their leaves."""
    first = group[0]
    leaves = {path: _joined([block.leaves[path] for block in group]) for path in first.leaves}
    if not first.continues:
        buffer.cut(first.stream)
    try:
        buffer.extend(list(leaves.values()), first.stream)
    except (InvalidStepError, DatasetError) as error:  # The latter is for a damaged JPEG.
        if len(group) > 1:
            for block in group:  # Adding them singly raises the error with the right episode.
                _add(buffer, [block])
        cause = "its data does not match its description"
        raise dataset_error(first.file, f"{cause} ({error})", first.episode) from None
    return leaves


def _joined(parts: list) -> Values:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], JpegFiles):
        return parts[0].with_files(np.concatenate([part.files for part in parts]))
    return np.concatenate(parts)


def _read_ahead(groups: Iterator[list[_Block]]) -> Generator[list[_Block], None, None]:
    """Yields the groups, and decodes the next few in a thread while the caller compresses one."""
    with ThreadPoolExecutor(1, "replay_tf-dataset") as pool:
        futures = collections.deque(pool.submit(next, groups, None) for _ in range(_GROUPS_AHEAD))
        while group := futures.popleft().result():
            futures.append(pool.submit(next, groups, None))
            yield group


def _count_final_rewards(leaves: dict[str, Values]) -> int:
    """Returns how many of these steps are boundary steps with a reward."""
    boundaries = np.flatnonzero(np.asarray(leaves["step_type"]) == LAST)
    has_reward = np.zeros(len(boundaries), bool)
    for path, values in leaves.items():
        if is_under(path, "reward") and values.dtype != object:
            rewards = np.asarray(values)[boundaries]
            has_reward |= (rewards != 0).any(axis=tuple(range(1, rewards.ndim)))
    return int(has_reward.sum())
