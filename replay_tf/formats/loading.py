"""Fills a new buffer from a dataset."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from tqdm import tqdm

from replay_tf.core import limits
from replay_tf.core.buffer import buffer_of
from replay_tf.core.codecs.choice import CodecLike
from replay_tf.core.errors import DatasetError, InvalidArgumentError, logger, warn_if_left_out
from replay_tf.core.limiting.settings import RateLimiter
from replay_tf.core.paths import PathLike, locate
from replay_tf.core.sampling.samplers import Sampler
from replay_tf.core.spec.storage import FramesLike
from replay_tf.formats.detection import open_dataset
from replay_tf.formats.episode_choice import EpisodeChoice
from replay_tf.formats.errors import SpecChanged, dataset_error
from replay_tf.formats.fields import ChosenLeaves, FieldChoice
from replay_tf.formats.filling import fill
from replay_tf.formats.reader import Reader, by_path
from replay_tf.formats.splits import resolve_split
from replay_tf.tf.replay_buffer import ReplayBuffer


def load_dataset(
    path: PathLike,
    *,
    split: str | None = None,
    where: Callable[[Any], object] | None = None,
    fields: Collection[str] | Mapping[str, str] | None = None,
    resize: tuple[int, int] | None = None,
    images: Literal["encoded", "decoded"] = "encoded",
    capacity: int | None = None,
    progress: bool = True,
    **options: int | Sampler | CodecLike | FramesLike | RateLimiter | PathLike | None,
) -> ReplayBuffer:
    """Returns a new buffer with the steps of a recorded dataset.

    The dataset may be RLDS, LeRobot, Minari, D4RL, robomimic or a `TFRecordObserver`'s files.
    Episodes keep the files' order, and steps that are added later never continue one of them. A
    field that a buffer cannot hold, such as one whose shape varies, is skipped with a warning.
    Nothing is downloaded, nothing in a file is unpickled or imported, and no environment is made.
    A dataset cannot name a file outside itself, but symbolic links, as in Hugging Face's cache, are
    followed. Besides the buffer, loading holds a few copies of one episode as it is stored, and a
    few decoded parts of 8 MB.

    **Episodes.** An episode ends in a boundary step, a LAST step that holds its final observation,
    if the dataset has that observation. Otherwise it ends with a cut, after its last action.
    `Chunk` starts at that action, but `NStep` and `MonteCarlo` do only if its discount is 0.
    Rewards are float32, and 0 where a dataset has none.

    **Splits** count episodes in every format, and round as TFDS does. A format without splits has
    only "train".

    | `split` | Episodes |
    |---|---|
    | `"val"`, `"mask/train"` | that split's |
    | `"train[:100]"`, `"train[-10:]"` | the first 100, the last 10. There must be so many |
    | `"train[:80%]"`, `"train[80%:]"` | a share, and the rest |
    | `"train[:2shard]"`, `"train[3shard]"` | those in these RLDS files. Others are one shard |
    | `"train[:10]+val"` | one after the other |
    | `"all"` | every split's, without robomimic's masks |

    **Images** have the pixels that the format's own library gives, unless they are resized or the
    codec is lossy. For `resize` and `where`, an image is what the format calls one, or a leaf whose
    shape ends in:

    | Axes | dtype | Least height and width |
    |---|---|---|
    | height, width, 1 to 4 channels | uint8 | 8 |
    | the same | other unsigned integers, and floats | 32 |
    | height, width | uint8 | 32 |

    **Damage.** Checksums are verified where a file has them, as RLDS always does. Videos, Arrow,
    and most Parquet and HDF5 files have none, so a changed value that still parses goes unnoticed.
    An image file is refused if its header claims another size than the dataset declares, or more
    than 256 MiB of pixels. Of a JPEG that is stored as it is, only the header and the end are
    checked. If it then fails to decode, sampling it raises `DatasetError`. `replay-tf inspect`
    gives the key of its step, at which `update` can replace the image. With `images="decoded"` the
    error comes during loading, and names the file and the episode.

    Args:
        path: The dataset's folder, a folder above it that holds no other dataset, or its one
            file. It may have a scheme that TensorFlow knows, such as `gs://`.
        split: The episodes to load, in TFDS's syntax, such as "val", "train[:80%]" or "all". The
            default is "train", or else the only split.
        where: A function that is given each episode as a `Trajectory` of [time, ...] arrays without
            the images, and returns whether to load it. It sees the dataset's own paths, whatever
            `fields` is. Text is `bytes`, and a boundary step comes last, mostly with zeros for its
            action and reward. An export's episodes have the nest that its buffer had. It is called
            once for each episode, before loading. Episodes that it leaves out are not decoded.
        fields: The paths to keep, such as `["observation/image", "action"]`, or None for all. A
            prefix names a whole nest. The step types, the reward and the discount always stay.
            A dict from new path to old keeps those fields and renames them. A new path must start
            with a field of the `Trajectory`.
        resize: The (height, width) that every image gets, bilinearly and with antialiasing. That
            includes images of depth or of labels. The dtype stays.
        images: With "encoded", a dataset's JPEGs are stored as they are, and decoded when they are
            sampled. "decoded" stores the same pixels with the buffer's codec, which is larger, but
            faster to sample. Other images, and those that are resized, always get that codec, as
            do JPEGs that lie among PNGs in an episode.
        capacity: The buffer's capacity. The default is what the dataset holds, which usually takes
            a pass to count. With less, every step is still read, and the newest are kept, with a
            warning.
        progress: Whether to show a progress bar.
        **options: Any keyword arguments of `ReplayBuffer`. With `num_streams`, each episode goes to
            the stream that has had the fewest steps.

    Returns:
        A buffer whose spec is a `Trajectory`, which is TF-Agents' own if that is installed. What
        `export_dataset` wrote comes back with the spec that it had.

    Raises:
        DatasetError: If the dataset is missing, empty, damaged, ambiguous or of no known format,
            or if `split` and `where` leave no episode.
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
    choice = FieldChoice(fields, resize, images)
    given: dict[str, Any] = options
    reader = open_dataset(source, given.get("history"))
    num_streams = given.setdefault("num_streams", reader.num_streams)
    limits.whole_number("num_streams", num_streams, 1, limits.MAX_STREAMS)
    if reader.num_streams not in (1, num_streams):
        raise InvalidArgumentError(
            f"{source} was recorded from {reader.num_streams} environments side by side, so "
            f"num_streams must be {reader.num_streams}; got {num_streams}"
        )
    if choice.size:
        reader.expect_resize(choice.size)
    selection = EpisodeChoice(reader, resolve_split(split, reader, source), where, num_streams)
    while True:
        with contextlib.suppress(SpecChanged):
            return _load(source, reader, selection, choice, capacity, progress, given)


def _load(
    source: str,
    reader: Reader,
    selection: EpisodeChoice,
    choice: FieldChoice,
    capacity: int | None,
    progress: bool,
    options: dict[str, Any],
) -> ReplayBuffer:
    """Makes and fills a buffer with the spec that the reader has now."""
    chosen = choice.apply(reader)
    num_streams = options["num_streams"]
    total = selection.known_num_steps
    if reader.frames:
        options = {"frames": _stored_frames(reader, chosen), **options}
    if capacity is None and total and num_streams == 1:
        capacity = total
    elif capacity is None or selection.has_filter:
        # A bad option is refused now, rather than after the count.
        ReplayBuffer(chosen.spec, num_streams, **options).close()
        lengths = selection.count_steps(progress)
        total = sum(lengths)
        if not total and selection.has_filter:
            raise _nothing_to_load(source, reader, selection)
        capacity = max(*lengths, 1) * num_streams if capacity is None else capacity
    episodes = selection.episodes({source.path for source in chosen.sources.values()})
    buffer = ReplayBuffer(chosen.spec, capacity, **options)
    bar = tqdm(desc="loading", total=total, unit=" steps", leave=False, disable=not progress)
    try:
        with bar, contextlib.closing(episodes):
            num_steps, final_rewards = fill(
                buffer_of(buffer), reader, episodes, chosen.sources, bar
            )
            bar.leave = True  # The bar of an attempt that starts again is erased.
        if not num_steps:
            raise _nothing_to_load(source, reader, selection)
    except BaseException:
        buffer.close()  # Otherwise the error's traceback would keep its directory locked.
        raise
    reader.log_notes()
    _warn_of_fields(reader, choice, chosen)
    if final_rewards:
        logger.warning(
            "%d of the dataset's episodes have a reward on their final step. It is stored, but no "
            "transition starts there, so none will see it.",
            final_rewards,
        )
    warn_if_left_out("dataset", num_steps, len(buffer))
    return buffer


def _stored_frames(reader: Reader, chosen: ChosenLeaves) -> dict[str, Any]:
    """Returns the `frames=` that an export had, by new path, for leaves that are not resized."""
    specs = by_path(chosen.spec)
    return {
        path: reader.frames.get(source.path) if specs[path] == source.spec else None
        for path, source in chosen.sources.items()
    }


def _nothing_to_load(source: str, reader: Reader, selection: EpisodeChoice) -> DatasetError:
    reader.log_notes()  # They may say why.
    return dataset_error(source, selection.why_empty())


def _warn_of_fields(reader: Reader, choice: FieldChoice, chosen: ChosenLeaves) -> None:
    """Warns of fields that the user may expect, and that were not loaded or not resized."""

    def listed(reasons: Mapping[str, str]) -> str:
        return ", ".join(f"{path!r} ({reason})" for path, reason in reasons.items())

    skipped = {**reader.skipped, **chosen.skipped} if choice.wants_everything else chosen.skipped
    if skipped:
        logger.warning("Skipped the dataset's fields that cannot be loaded: %s.", listed(skipped))
    if reader.optional and choice.wants_everything:
        logger.warning("Left out %s. Name them in fields= to load them.", listed(reader.optional))
    if choice.size and not chosen.has_images:
        logger.warning("resize= changes nothing, since none of the loaded fields is an image.")
