"""Makes robot datasets of a clip's frames, and samples action chunks from them as others do.

An item has the images of a step and of the one before, and 16 actions from that step on. Both are
padded at an episode's ends by repeating the nearest.
"""

import functools
import os
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from replay_tf.benchmarks.clips import shifted_frame

if TYPE_CHECKING:
    import tensorflow as tf

IMAGE_OFFSETS, ACTION_OFFSETS = range(-1, 1), range(16)
EPISODE_STEPS = 100
SHUFFLED_ITEMS = 10_000  # The size of the TFDS pipeline's shuffle buffer.
CAMERA = "observation.images.wrist"
_ACTION_SIZE = 7
_EPISODES_IN_A_SHARD = 50
_FPS = 30

# The images and the actions of one item, or of a batch.
Item = tuple[np.ndarray, np.ndarray]


class _Images:
    """One episode's images, which are made only when they are read."""

    def __init__(self, frames: np.ndarray, numbers: range) -> None:
        self._frames = frames
        self._numbers = numbers
        self.dtype = frames.dtype
        self.shape = (len(numbers), *frames.shape[1:])
        self.ndim = frames.ndim

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (shifted_frame(self._frames, number) for number in self._numbers)


def _episodes(frames: np.ndarray, steps: int) -> Iterator[tuple[_Images, np.ndarray]]:
    """Yields each episode's images and actions. An action starts with the number of its step."""
    random = np.random.default_rng(0)
    for first in range(0, steps, EPISODE_STEPS):
        numbers = range(first, first + EPISODE_STEPS)
        actions = random.standard_normal((EPISODE_STEPS, _ACTION_SIZE), np.float32)
        actions[:, 0] = numbers
        yield _Images(frames, numbers), actions


def offline_tfds() -> types.ModuleType:
    """Returns tensorflow_datasets, set up so that it never asks cloud storage."""
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    return tfds


def write_rlds(folder: Path, frames: np.ndarray, steps: int) -> int:
    """Has TFDS write the steps with its default JPEGs, and returns the bytes of those."""
    tfds = offline_tfds()
    image = tfds.features.Image(shape=frames.shape[1:], encoding_format="jpeg")
    step = {
        "observation": {"image": image},
        "action": tfds.features.Tensor(shape=(_ACTION_SIZE,), dtype=np.float32),
        "language_instruction": tfds.features.Text(),
        "reward": np.float32,
        **dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_),
    }
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)})
    folder.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity("robot", tfds.core.Version("1.0.0"), str(folder), "")
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    writer = tfds.core.SequentialWriter(info, _EPISODES_IN_A_SHARD)
    writer.initialize_splits(["train"])
    times = np.arange(EPISODE_STEPS)
    jpeg_bytes = 0
    for images, actions in _episodes(frames, steps):
        files = [image.encode_example(one) for one in images]
        jpeg_bytes += sum(map(len, files))
        episode = {
            "observation": {"image": files},
            "action": actions,
            "language_instruction": ["put the cup on the saucer"] * EPISODE_STEPS,
            "reward": np.zeros(EPISODE_STEPS, np.float32),
            "is_first": times == 0,
            "is_last": times == times[-1],
            "is_terminal": times < 0,
        }
        writer.add_examples({"train": [{"steps": episode}]})
    writer.close_all()
    return jpeg_bytes


def tfds_ways(folder: Path, batch: int) -> dict[str, "tf.data.Dataset"]:
    """Returns pipelines that make items of JPEGs, shuffle those, and only then decode them."""
    import tensorflow as tf

    tfds = offline_tfds()
    episodes = tfds.builder_from_directory(folder).as_dataset(
        split="train",
        shuffle_files=True,
        decoders={"steps": tfds.decode.SkipDecoding()},  # Each leaf comes as [time, ...].
        read_config=tfds.ReadConfig(  # The defaults would hold hundreds of episodes.
            try_autocache=False,
            interleave_cycle_length=4,
            interleave_block_length=1,
            skip_prefetch=True,
        ),
    )
    episodes = episodes.map(
        lambda one: (one["steps"]["observation"]["image"], one["steps"]["action"])
    )

    def items(files: tf.Tensor, actions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        starts = tf.range(len(actions) - 1)[:, None]  # The last step has no action.

        def gather(leaf: tf.Tensor, offsets: range) -> tf.Tensor:
            return tf.gather(leaf, tf.clip_by_value(starts + list(offsets), 0, starts[-1]))

        return gather(files, IMAGE_OFFSETS), gather(actions, ACTION_OFFSETS)

    def decode_item(files: tf.Tensor, actions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        images = [tf.io.decode_jpeg(files[time], 3) for time in range(len(IMAGE_OFFSETS))]
        return tf.stack(images), actions

    def decode_batch(files: tf.Tensor, actions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.map_fn(lambda item: decode_item(*item), (files, actions), (tf.uint8, tf.float32))

    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
    ways = {}
    for source, read in {"read anew": episodes, "cached": episodes.cache()}.items():
        # Slices from `flat_map` would keep their whole episodes alive in the shuffle buffer.
        shuffled = read.repeat().map(items).unbatch().shuffle(SHUFFLED_ITEMS)
        by_item = shuffled.map(decode_item, **parallel).batch(batch, drop_remainder=True)
        by_batch = shuffled.batch(batch, drop_remainder=True).map(decode_batch, **parallel)
        ways[f"{source}, decoded by item"] = by_item.prefetch(2)
        ways[f"{source}, decoded by batch"] = by_batch.prefetch(2)
    return ways


def write_videos(folder: Path, frames: np.ndarray, steps: int) -> None:
    """Writes the same steps as a LeRobot dataset."""
    from replay_tf.benchmarks.lerobot_files import write_lerobot

    episodes = [{"action": actions, CAMERA: images} for images, actions in _episodes(frames, steps)]
    write_lerobot(folder, episodes, fps=_FPS)  # type: ignore[arg-type]


def video_sampler(folder: Path, batch: int) -> Callable[[], Item]:
    """Returns a function that draws a batch on one core, by seeking in a video that stays open."""
    import av
    from pyarrow import parquet

    [file] = folder.glob("videos/**/*.mp4")
    [table] = folder.glob("data/**/*.parquet")
    actions = np.stack(parquet.read_table(table)["action"].to_numpy())
    container = av.open(str(file))
    stream = container.streams.video[0]
    stream.thread_count = 1
    ticks = round(1 / (_FPS * stream.time_base))  # From one frame to the next.
    to_rgb = functools.partial(av.video.reformatter.VideoReformatter().reformat, format="rgb24")
    random = np.random.default_rng(0)

    def images_at(numbers: np.ndarray) -> list[np.ndarray]:
        container.seek(int(numbers[0]) * ticks, stream=stream)
        found = {}
        for frame in container.decode(stream):
            number = frame.pts // ticks
            if number >= numbers[0]:
                found[number] = to_rgb(frame).to_ndarray()
            if number == numbers[-1]:
                break
        return [found[number] for number in numbers]

    def sample() -> Item:
        starts = random.integers(len(actions), size=(batch, 1))
        first = starts - starts % EPISODE_STEPS
        last = first + EPISODE_STEPS - 1
        images = [images_at(numbers) for numbers in np.clip(starts + IMAGE_OFFSETS, first, last)]
        return np.array(images), actions[np.clip(starts + ACTION_OFFSETS, first, last)]

    return sample
