"""Writes each format of dataset with its own library, and merely reads and decodes it with that."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replay_tf.benchmarks.robot_data import offline_tfds
from replay_tf.core.spec.trajectories import Trajectory

_Episodes = list[Trajectory]  # Each is [time, ...], and has its boundary step.
_BATCH = 256


class Format(NamedTuple):
    """A format of dataset, and the package that its library is in."""

    package: str
    write: Callable[[Path, _Episodes], None]  # It stores images as JPEG.
    ways_to_read: Callable[[Path], list[Callable[[], Iterable]]]


def _is_picture(leaf: Any) -> bool:
    return leaf.dtype == np.uint8 and tuple(leaf.shape[2:]) == (3,)


def _write_rlds(folder: Path, episodes: _Episodes) -> None:
    tfds = offline_tfds()
    seen = episodes[0].observation[0]
    observation = tfds.features.Tensor(shape=seen.shape, dtype=seen.dtype)
    if _is_picture(seen):
        observation = tfds.features.Image(shape=seen.shape, encoding_format="jpeg")
    step = {"observation": observation, "action": np.int64, "instruction": tfds.features.Text()}
    step |= dict.fromkeys(["reward", "discount"], np.float32)
    step |= dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_)
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)})
    identity = tfds.core.DatasetIdentity("played", tfds.core.Version("1.0.0"), str(folder), "")
    writer = tfds.core.SequentialWriter(
        tfds.core.DatasetInfo(builder=identity, features=features), 50
    )
    writer.initialize_splits(["train"])
    for episode in episodes:
        times = np.arange(len(episode.reward))
        steps = {name: getattr(episode, name) for name in step if name in Trajectory._fields}
        steps |= {"is_first": times == 0, "is_last": times == times[-1], "is_terminal": times < 0}
        steps["instruction"] = ["overtake as many cars as you can"] * len(times)
        writer.add_examples({"train": [{"steps": steps}]})
    writer.close_all()


def _read_rlds(folder: Path) -> list[Callable[[], Iterable]]:
    import tensorflow as tf

    def episodes() -> Any:
        config = offline_tfds().ReadConfig(try_autocache=False)
        builder = offline_tfds().builder_from_directory(folder)
        return builder.as_dataset(split="train", read_config=config)

    def whole(episode: Any) -> Any:
        return episode["steps"].batch(episode["steps"].cardinality()).get_single_element()

    return [
        lambda: episodes().map(whole, tf.data.AUTOTUNE).prefetch(2),
        lambda: episodes().flat_map(lambda one: one["steps"].batch(_BATCH)).prefetch(2),
    ]


def _write_minari(data_format: str, folder: Path, episodes: _Episodes) -> None:
    import minari
    from gymnasium import spaces
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    seen = episodes[0].observation[0]
    bounds = (0, 255) if _is_picture(seen) else (seen.min(), seen.max())
    observations = spaces.Box(*bounds, seen.shape, seen.dtype)
    storage = MinariStorage.new(
        folder / "data", observations, spaces.Discrete(6), data_format=data_format
    )
    storage.update_metadata({"dataset_id": "played-v0", "minari_version": minari.__version__})
    for episode in episodes:
        ends = np.arange(len(episode.reward) - 1, 0, -1) == 1
        actions, rewards = episode.action[:-1], episode.reward[:-1]
        fields = {"observations": episode.observation, "actions": actions, "rewards": rewards}
        fields |= {"terminations": np.zeros_like(ends), "truncations": ends}
        storage.update_episodes([EpisodeBuffer(**fields)])


def _read_minari(folder: Path) -> list[Callable[[], Iterable]]:
    import minari

    return [lambda: minari.MinariDataset(folder / "data").iterate_episodes()]


def _write_observed(folder: Path, episodes: _Episodes) -> None:
    import tensorflow as tf
    from tf_agents import specs, trajectories
    from tf_agents.utils.example_encoding_dataset import TFRecordObserver

    first = trajectories.Trajectory(*episodes[0])
    spec = tf.nest.map_structure(lambda leaf: specs.ArraySpec(leaf.shape[1:], leaf.dtype), first)
    is_image = _is_picture(first.observation[0])
    observer = TFRecordObserver(str(folder / "steps"), spec, True, compress_image=is_image)
    for episode in episodes:
        for leaves in zip(*tf.nest.flatten(episode)):
            observer(tf.nest.pack_sequence_as(spec, leaves))
    observer.close()


def _read_observed(folder: Path) -> list[Callable[[], Iterable]]:
    from tf_agents.utils import example_encoding_dataset as library

    spec = library.parse_encoded_spec_from_file(str(folder / "steps.spec"))
    is_image = _is_picture(spec[Trajectory._fields.index("observation")])
    steps = functools.partial(library.load_tfrecord_dataset, [str(folder / "steps")])
    return [lambda: steps(add_batch_dim=False, compress_image=is_image).batch(_BATCH).prefetch(2)]


FORMATS = {
    "RLDS": Format("tensorflow_datasets", _write_rlds, _read_rlds),
    "Minari HDF5": Format("minari", functools.partial(_write_minari, "hdf5"), _read_minari),
    "Minari Arrow": Format("minari", functools.partial(_write_minari, "arrow"), _read_minari),
    "TFRecordObserver": Format("tf_agents", _write_observed, _read_observed),
}
