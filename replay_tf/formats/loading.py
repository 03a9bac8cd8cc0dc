"""Fills a new buffer from a dataset."""

import collections
import contextlib
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from replay_tf.core import limits
from replay_tf.core.buffer import Buffer, buffer_of
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError, logger, warn_if_left_out
from replay_tf.core.paths import PathLike, locate
from replay_tf.core.steps.rows import LAST
from replay_tf.formats.dealing import dealt, merged
from replay_tf.formats.errors import SpecChanged, fault
from replay_tf.formats.fields import chosen
from replay_tf.formats.finding import open_dataset
from replay_tf.formats.reader import Piece, Reader, by_path, is_under
from replay_tf.tf.replay_buffer import ReplayBuffer

_PIECES_AHEAD = 4


def load_dataset(
    path: PathLike,
    *,
    split: str | None = None,
    fields: Collection[str] | None = None,
    capacity: int | None = None,
    progress: bool = True,
    **options: Any,
) -> ReplayBuffer:
    """A new buffer with the steps of an RLDS, Minari or `TFRecordObserver` dataset.

    Args:
        path: the dataset's folder, at any of its levels, or its file.
        split: of RLDS. The default is "train", or the only one.
        fields: the paths to keep, besides the step types, the reward and the discount.
        capacity: by default what the dataset holds. With less, the newest steps are kept.
        progress: whether to show a bar.
        **options: for `ReplayBuffer`.
    """
    source = locate(path)
    reader = open_dataset(source, split, options.get("history"))
    streams = options.setdefault("num_streams", reader.num_streams)
    limits.whole_number("num_streams", streams, 1, limits.MAX_STREAMS)
    if reader.num_streams not in (1, streams):
        raise InvalidArgumentError(
            f"{source} was recorded from {reader.num_streams} environments side by side, so "
            f"num_streams must be {reader.num_streams}; got {streams}"
        )
    while True:
        with contextlib.suppress(SpecChanged):
            return _load(source, reader, fields, capacity, progress, options)


def _load(
    source: str,
    reader: Reader,
    fields: Any,
    capacity: int | None,
    progress: bool,
    options: dict[str, Any],
) -> ReplayBuffer:
    spec, skipped = chosen(reader.spec, fields)
    paths, streams, total = list(by_path(spec)), options["num_streams"], reader.steps
    frames = {path: reader.frames.get(path) for path in paths} if reader.frames else None
    options = {"frames": frames, **options}
    if capacity is None and total is not None and streams == 1:
        capacity = max(total, 1)
    elif capacity is None:
        ReplayBuffer(spec, streams, **options).close()  # A bad option need not wait for the count.
        lengths = _count(reader, streams, progress)
        capacity, total = max(*lengths, 1) * streams, sum(lengths)
    buffer = ReplayBuffer(spec, capacity, **options)
    try:
        steps, unseen_rewards = _fill(buffer_of(buffer), source, reader, paths, total, progress)
    except BaseException:
        buffer.close()  # Or the error's traceback would keep its directory taken.
        raise
    wanted = {path: why for path, why in reader.skipped.items() if fields is None or path in paths}
    _warn(wanted | skipped, unseen_rewards)
    warn_if_left_out("dataset", steps, len(buffer))
    return buffer


def _fill(
    core: Buffer,
    source: str,
    reader: Reader,
    paths: list[str],
    total: int | None,
    progress: bool,
) -> tuple[int, int]:
    """Returns how many steps it read, and how many of those are boundary steps with a reward."""
    steps = unseen_rewards = 0
    pieces: Any = merged(_pieces(reader, paths, core.options.num_streams))
    if core.layout.compressed:  # Otherwise the two threads would only vie for the GIL.
        pieces = _read_ahead(pieces)
    with (
        tqdm(desc="loading", total=total, unit=" steps", disable=not progress) as bar,
        contextlib.closing(pieces),
        core.limiter.prefill(),
    ):
        for piece in pieces:
            if not piece.continues:
                core.cut(piece.stream)
            try:
                core.extend([piece.leaves[path] for path in paths], piece.stream)
            except InvalidStepError as error:
                raise fault(source, f"its data does not match its description: {error}") from None
            steps += piece.steps
            unseen_rewards += _final_rewards(piece)
            bar.update(piece.steps)
    core.cut()
    if not steps:
        raise fault(source, "it holds no steps")
    return steps, unseen_rewards


def _pieces(reader: Reader, paths: Collection[str], streams: int) -> Iterator[Piece]:
    pieces = reader.read(paths)
    return pieces if streams == reader.num_streams else dealt(pieces, streams)


def _count(reader: Reader, streams: int, progress: bool) -> list[int]:
    """The steps of each stream, from a pass that decodes no observation."""
    lengths = [0] * streams
    with tqdm(desc="counting", unit=" steps", leave=False, disable=not progress) as bar:
        for piece in _pieces(reader, (), streams):
            lengths[piece.stream] += piece.steps
            bar.update(piece.steps)
    return lengths


def _read_ahead(pieces: Iterable[Piece]) -> Any:
    """The next pieces are decoded while this one is compressed."""
    remaining = iter(pieces)
    with ThreadPoolExecutor(1, "replay_tf-dataset") as pool:
        coming = collections.deque(pool.submit(next, remaining, None) for _ in range(_PIECES_AHEAD))
        while piece := coming.popleft().result():
            coming.append(pool.submit(next, remaining, None))
            yield piece


def _final_rewards(piece: Piece) -> int:
    """How many boundary steps have a reward."""
    last = np.flatnonzero(piece.leaves["step_type"] == LAST)
    has_reward = np.zeros(len(last), bool)
    for path, array in piece.leaves.items():
        if is_under(path, "reward") and array.dtype != object:
            has_reward |= (array[last] != 0).any(tuple(range(1, array.ndim)))
    return int(has_reward.sum())


def _warn(skipped: dict[str, str], unseen_rewards: int) -> None:
    if skipped:
        listed = ", ".join(f"{path!r} ({reason})" for path, reason in skipped.items())
        logger.warning("Skipped the dataset's fields that a buffer cannot hold: %s.", listed)
    if unseen_rewards:
        logger.warning(
            "%d of the dataset's episodes have a reward on their final step. It is stored, but no "
            "transition starts there, so none will see it.",
            unseen_rewards,
        )
