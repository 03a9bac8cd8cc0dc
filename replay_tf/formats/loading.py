"""Fills a new buffer from a dataset."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Collection, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from replay_tf.core import limits
from replay_tf.core.buffer import Buffer, buffer_of
from replay_tf.core.codecs.choice import CodecLike
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError, logger, warn_if_left_out
from replay_tf.core.limiting.settings import RateLimiter
from replay_tf.core.paths import PathLike, locate
from replay_tf.core.sampling.samplers import Sampler
from replay_tf.core.spec.storage import FramesLike
from replay_tf.core.steps.rows import FIRST, LAST
from replay_tf.formats.detection import open_dataset
from replay_tf.formats.errors import SpecChanged, dataset_error
from replay_tf.formats.fields import select_fields
from replay_tf.formats.reader import Block, Reader, by_path, is_under
from replay_tf.tf.replay_buffer import ReplayBuffer

_BLOCKS_AHEAD = 4
_MAX_MERGED_BYTES = 1 << 19
_MAX_MERGED_BLOCKS = 256


def load_dataset(
    path: PathLike,
    *,
    split: str | None = None,
    fields: Collection[str] | None = None,
    capacity: int | None = None,
    progress: bool = True,
    **options: int | Sampler | CodecLike | FramesLike | RateLimiter | PathLike | None,
) -> ReplayBuffer:
    """Returns a new buffer with the steps of an RLDS, Minari or `TFRecordObserver` dataset.

    Episodes keep the files' order, and steps that are added later never continue one of them. A
    field that a buffer cannot hold, such as one whose shape varies, is skipped with a warning.
    Nothing is downloaded, nothing in a file is unpickled or imported, and no environment is made.

    Args:
        path: The dataset's folder, a folder above it that holds no other dataset, or an observer's
            file. It may have a scheme that TensorFlow knows, such as `gs://`.
        split: The name of an RLDS split. The default is "train", or else the only split.
        fields: The paths to keep, such as `["observation/image", "action"]`, or None for all. A
            prefix names a whole nest. The step types, the reward and the discount always stay.
        capacity: The buffer's capacity. The default is what the dataset holds, which usually takes
            a pass to count. With less, the newest steps are kept, with a warning.
        progress: Whether to show a progress bar.
        **options: Any keyword arguments of `ReplayBuffer`. With `num_streams`, each episode goes to
            the stream that has had the fewest steps.

    Returns:
        A buffer whose spec is a `Trajectory`, which is TF-Agents' own if that is installed. What
        `export_dataset` wrote comes back with the spec that it had.

    Raises:
        DatasetError: If the dataset is missing, empty, damaged, ambiguous or of no known format.
        InvalidArgumentError: If the dataset lacks the split or a field, if it was recorded from
            several environments and `num_streams` is another number, or if an option is invalid.
        ImportError: If the format needs the `datasets` extra, and that is not installed.

    Example:
        >>> spec = replay_tf.ArraySpec((), np.int32)
        >>> fields = ["step_type", "observation", "action", "reward", "discount"]
        >>> buffer = replay_tf.ReplayBuffer(dict.fromkeys(fields, spec), 10)
        >>> keys = buffer.extend(dict.fromkeys(fields, [0, 1, 2]))
        >>> replay_tf.export_dataset(buffer, "counting")
        >>> loaded = replay_tf.load_dataset("counting", fields=["action"], progress=False)
        >>> len(loaded), sorted(loaded.data_spec)
        (3, ['action', 'discount', 'reward', 'step_type'])
    """
    source = locate(path)
    given: dict[str, Any] = options
    reader = open_dataset(source, split, given.get("history"))
    num_streams = given.setdefault("num_streams", reader.num_streams)
    limits.whole_number("num_streams", num_streams, 1, limits.MAX_STREAMS)
    if reader.num_streams not in (1, num_streams):
        raise InvalidArgumentError(
            f"{source} was recorded from {reader.num_streams} environments side by side, so "
            f"num_streams must be {reader.num_streams}; got {num_streams}"
        )
    while True:
        with contextlib.suppress(SpecChanged):
            return _load(source, reader, fields, capacity, progress, given)


def _load(
    source: str,
    reader: Reader,
    fields: Collection[str] | None,
    capacity: int | None,
    progress: bool,
    options: dict[str, Any],
) -> ReplayBuffer:
    """Makes and fills a buffer with the spec that the reader has now."""
    spec, skipped = select_fields(reader.spec, fields)
    paths = list(by_path(spec))
    num_streams = options["num_streams"]
    total = reader.num_steps
    if reader.frames:
        options = {"frames": {path: reader.frames.get(path) for path in paths}, **options}
    if capacity is None and total and num_streams == 1:
        capacity = total
    elif capacity is None:
        # A bad option is refused now, rather than after the count.
        ReplayBuffer(spec, num_streams, **options).close()
        lengths = _count_steps(reader, num_streams, progress)
        capacity = max(*lengths, 1) * num_streams
        total = sum(lengths)
    buffer = ReplayBuffer(spec, capacity, **options)
    try:
        with tqdm(desc="loading", total=total, unit=" steps", disable=not progress) as bar:
            num_steps, final_rewards = _fill(buffer_of(buffer), reader, paths, source, bar)
    except BaseException:
        buffer.close()  # Otherwise the error's traceback would keep its directory locked.
        raise
    if fields is None:
        skipped = {**reader.skipped, **skipped}
    if skipped:
        listed = ", ".join(f"{path!r} ({reason})" for path, reason in skipped.items())
        logger.warning("Skipped the dataset's fields that a buffer cannot hold: %s.", listed)
    if final_rewards:
        logger.warning(
            "%d of the dataset's episodes have a reward on their final step. It is stored, but no "
            "transition starts there, so none will see it.",
            final_rewards,
        )
    warn_if_left_out("dataset", num_steps, len(buffer))
    return buffer


def _count_steps(reader: Reader, num_streams: int, progress: bool) -> list[int]:
    """Returns how many steps each stream will get, from a pass that decodes no observation."""
    lengths = [0] * num_streams
    with tqdm(desc="counting", unit=" steps", leave=False, disable=not progress) as bar:
        for block in _read_into_streams(reader, (), num_streams):
            lengths[block.stream] += block.num_steps
            bar.update(block.num_steps)
    return lengths


def _fill(
    buffer: Buffer, reader: Reader, paths: list[str], source: str, bar: tqdm
) -> tuple[int, int]:
    """Adds all steps, and returns their number and how many are boundary steps with a reward."""
    num_steps = final_rewards = 0
    blocks = _merge_small(_read_into_streams(reader, paths, buffer.options.num_streams))
    if buffer.layout.compressed:  # Otherwise the two threads would only compete for the GIL.
        blocks = _read_ahead(blocks)
    with contextlib.closing(blocks), buffer.limiter.prefill():
        for block in blocks:
            if not block.continues:
                buffer.cut(block.stream)
            try:
                buffer.extend([block.leaves[path] for path in paths], block.stream)
            except InvalidStepError as error:
                cause = f"its data does not match its description: {error}"
                raise dataset_error(source, cause) from None
            num_steps += block.num_steps
            final_rewards += _count_final_rewards(block)
            bar.update(block.num_steps)
    buffer.cut()
    if not num_steps:
        raise dataset_error(source, "it holds no steps")
    return num_steps, final_rewards


def _read_into_streams(reader: Reader, paths: Collection[str], num_streams: int) -> Iterator[Block]:
    """Yields the reader's blocks, with each episode in the stream that has had the fewest steps."""
    if num_streams == reader.num_streams:
        yield from reader.read(paths)
        return
    lengths = np.zeros(num_streams, np.int64)
    stream = 0
    for block in reader.read(paths):
        is_first = block.leaves["step_type"].ravel() == FIRST
        edges = np.union1d([0, block.num_steps], np.flatnonzero(is_first)).tolist()
        for start, stop in itertools.pairwise(edges):
            continues = block.continues and not is_first[start]
            if not continues:
                stream = int(lengths.argmin())
            lengths[stream] += stop - start
            yield Block(block.slice(start, stop).leaves, continues, stream)


def _merge_small(blocks: Iterable[Block]) -> Generator[Block, None, None]:
    """Joins small neighbours that need no cut between them, since each add has a fixed cost."""
    pending: list[Block] = []
    pending_bytes = 0
    for block in blocks:
        block_bytes = sum(array.nbytes for array in block.leaves.values())
        if pending and (
            pending_bytes + block_bytes > _MAX_MERGED_BYTES
            or len(pending) == _MAX_MERGED_BLOCKS
            or block.stream != pending[0].stream
            or not (block.continues or block.leaves["step_type"].flat[0] == FIRST)
        ):
            yield _concatenate(pending)
            pending = []
            pending_bytes = 0
        pending.append(block)
        pending_bytes += block_bytes
    if pending:
        yield _concatenate(pending)


def _concatenate(blocks: list[Block]) -> Block:
    first = blocks[0]
    if len(blocks) == 1:
        return first
    leaves = {path: np.concatenate([one.leaves[path] for one in blocks]) for path in first.leaves}
    return first._replace(leaves=leaves)


def _read_ahead(blocks: Iterator[Block]) -> Generator[Block, None, None]:
    """Yields the blocks, and decodes the next few in a thread while the caller compresses one."""
    with ThreadPoolExecutor(1, "replay_tf-dataset") as pool:
        futures = collections.deque(pool.submit(next, blocks, None) for _ in range(_BLOCKS_AHEAD))
        while block := futures.popleft().result():
            futures.append(pool.submit(next, blocks, None))
            yield block


def _count_final_rewards(block: Block) -> int:
    """Returns how many of the block's boundary steps have a reward."""
    boundaries = np.flatnonzero(block.leaves["step_type"] == LAST)
    has_reward = np.zeros(len(boundaries), bool)
    for path, array in block.leaves.items():
        if is_under(path, "reward") and array.dtype != object:
            has_reward |= (array[boundaries] != 0).any(axis=tuple(range(1, array.ndim)))
    return int(has_reward.sum())
