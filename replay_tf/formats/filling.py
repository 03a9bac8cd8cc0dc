"""Adds a reader's episodes to a buffer, in blocks that are neither too large nor too small."""

import collections
import contextlib
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tqdm import tqdm

from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidStepError
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.steps.rows import FIRST, LAST
from replay_tf.formats.columns import read_column
from replay_tf.formats.errors import dataset_error
from replay_tf.formats.reader import Block, Episode, Reader, is_under, steps_per_block

_BLOCKS_AHEAD = 4
_MAX_MERGED_BYTES = 1 << 19
_MAX_MERGED_BLOCKS = 256

_Group = list[tuple[Block, str, int | str | None]]  # Blocks, with their episodes' files and names.


def fill(
    buffer: Buffer,
    reader: Reader,
    episodes: Iterable[Episode],
    specs: dict[str, ArraySpec],
    bar: tqdm,
) -> tuple[int, int]:
    """Adds all steps, and returns their number and how many are boundary steps with a reward."""
    num_steps = final_rewards = 0
    groups = _group_small(_read_blocks(reader, episodes, specs))
    if buffer.layout.compressed:  # Otherwise the two threads would only compete for the GIL.
        groups = _read_ahead(groups)
    with contextlib.closing(groups), buffer.limiter.prefill():
        for group in groups:
            block = _add(buffer, group)
            num_steps += block.num_steps
            final_rewards += _count_final_rewards(block)
            bar.update(block.num_steps)
    buffer.cut()
    return num_steps, final_rewards


def _read_blocks(
    reader: Reader, episodes: Iterable[Episode], specs: dict[str, ArraySpec]
) -> Iterator[tuple[Block, str, int | str | None]]:
    """Decodes the episodes block by block, so that a long one is never in memory whole."""
    block_size = steps_per_block(specs.values())
    for episode in episodes:
        for start in range(0, episode.num_steps, block_size):
            steps = slice(start, min(start + block_size, episode.num_steps))
            leaves = {
                path: read_column(reader, episode, path, spec, steps)
                for path, spec in specs.items()
            }
            block = Block(leaves, episode.continues or start > 0, episode.stream)
            yield block, episode.file, episode.name


def _group_small(
    blocks: Iterable[tuple[Block, str, int | str | None]],
) -> Generator[_Group, None, None]:
    """Groups small neighbours that need no cut between them, since each add has a fixed cost."""
    group: _Group = []
    group_bytes = 0
    for block, file, name in blocks:
        block_bytes = sum([array.nbytes for array in block.leaves.values()])
        if group and (
            group_bytes + block_bytes > _MAX_MERGED_BYTES
            or len(group) == _MAX_MERGED_BLOCKS
            or block.stream != group[0][0].stream
            or not (block.continues or block.leaves["step_type"].flat[0] == FIRST)
        ):
            yield group
            group = []
            group_bytes = 0
        group.append((block, file, name))
        group_bytes += block_bytes
    if group:
        yield group


def _add(buffer: Buffer, group: _Group) -> Block:
    """Adds a group's blocks at once, and returns them as one."""
    block, file, name = group[0]
    if len(group) > 1:
        parts = [one.leaves for one, _, _ in group]
        leaves = {path: np.concatenate([part[path] for part in parts]) for path in block.leaves}
        block = block._replace(leaves=leaves)
    if not block.continues:
        buffer.cut(block.stream)
    try:
        buffer.extend(list(block.leaves.values()), block.stream)
    except InvalidStepError as error:
        if len(group) > 1:
            for one in group:  # Adding them singly raises the error with the right episode.
                _add(buffer, [one])
        cause = f"its data does not match its description: {error}"
        raise dataset_error(file, cause, name) from None
    return block


def _read_ahead(groups: Iterator[_Group]) -> Generator[_Group, None, None]:
    """Yields the groups, and decodes the next few in a thread while the caller compresses one."""
    with ThreadPoolExecutor(1, "replay_tf-dataset") as pool:
        futures = collections.deque(pool.submit(next, groups, None) for _ in range(_BLOCKS_AHEAD))
        while group := futures.popleft().result():
            futures.append(pool.submit(next, groups, None))
            yield group


def _count_final_rewards(block: Block) -> int:
    """Returns how many of the block's boundary steps have a reward."""
    boundaries = np.flatnonzero(block.leaves["step_type"] == LAST)
    has_reward = np.zeros(len(boundaries), bool)
    for path, array in block.leaves.items():
        if is_under(path, "reward") and array.dtype != object:
            has_reward |= (array[boundaries] != 0).any(axis=tuple(range(1, array.ndim)))
    return int(has_reward.sum())
