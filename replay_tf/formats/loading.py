"""Fills a new buffer from a dataset."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

from tqdm import tqdm

from replay_tf.core import limits
from replay_tf.core.buffer import buffer_of
from replay_tf.core.codecs.choice import CodecLike
from replay_tf.core.errors import InvalidArgumentError, logger, warn_if_left_out
from replay_tf.core.limiting.settings import RateLimiter
from replay_tf.core.paths import PathLike, locate
from replay_tf.core.sampling.samplers import Sampler
from replay_tf.core.spec.storage import FramesLike
from replay_tf.formats.detection import open_dataset
from replay_tf.formats.errors import SpecChanged, dataset_error
from replay_tf.formats.fields import select_fields
from replay_tf.formats.filling import fill
from replay_tf.formats.reader import Reader, by_path
from replay_tf.formats.selection import Selection
from replay_tf.formats.splits import resolve_split
from replay_tf.tf.replay_buffer import ReplayBuffer


def load_dataset(
    path: PathLike,
    *,
    split: str | None = None,
    where: Callable[[Any], object] | None = None,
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
        split: The episodes to load, in TFDS's syntax, such as "val", "train[:80%]" or "all". The
            default is "train", or else the only split.
        where: A function that is given each episode as a `Trajectory` of [time, ...] arrays without
            the images, and returns whether to load it.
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
    if where is not None and not callable(where):
        raise InvalidArgumentError(f"where must be a function of an episode; got {where!r}")
    given: dict[str, Any] = options
    reader = open_dataset(source, given.get("history"))
    num_streams = given.setdefault("num_streams", reader.num_streams)
    limits.whole_number("num_streams", num_streams, 1, limits.MAX_STREAMS)
    if reader.num_streams not in (1, num_streams):
        raise InvalidArgumentError(
            f"{source} was recorded from {reader.num_streams} environments side by side, so "
            f"num_streams must be {reader.num_streams}; got {num_streams}"
        )
    selection = Selection(reader, resolve_split(split, reader, source), where, num_streams)
    while True:
        with contextlib.suppress(SpecChanged):
            return _load(source, reader, selection, fields, capacity, progress, given)


def _load(
    source: str,
    reader: Reader,
    selection: Selection,
    fields: Collection[str] | None,
    capacity: int | None,
    progress: bool,
    options: dict[str, Any],
) -> ReplayBuffer:
    """Makes and fills a buffer with the spec that the reader has now."""
    spec, skipped = select_fields(reader.spec, fields)
    paths = list(by_path(spec))
    num_streams = options["num_streams"]
    total = selection.known_num_steps
    if reader.frames:
        options = {"frames": {path: reader.frames.get(path) for path in paths}, **options}
    if capacity is None and total and num_streams == 1:
        capacity = total
    elif capacity is None or selection.has_filter:
        # A bad option is refused now, rather than after the count.
        ReplayBuffer(spec, num_streams, **options).close()
        lengths = selection.count_steps(progress)
        capacity = max(*lengths, 1) * num_streams if capacity is None else capacity
        total = sum(lengths)
    buffer = ReplayBuffer(spec, capacity, **options)
    try:
        with tqdm(desc="loading", total=total, unit=" steps", disable=not progress) as bar:
            num_steps, final_rewards = fill(
                buffer_of(buffer), reader, selection.episodes(paths), by_path(spec), bar
            )
        if not num_steps:
            raise dataset_error(source, "it holds no steps")
    except BaseException:
        buffer.close()  # Otherwise the error's traceback would keep its directory locked.
        raise
    reader.log_notes()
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
