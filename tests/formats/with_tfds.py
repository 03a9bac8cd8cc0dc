"""Writes and reads RLDS with TFDS itself. It runs in a network namespace of its own."""

import json
import pickle
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds

from replay_tf.benchmarks.robot_data import offline_tfds
from tests.formats.parts import picture

# Each episode's steps, whether it terminates, and the reward on its final step.
EPISODES = [(4, True, 0), (0, False, 0), (3, False, 5), (1, True, 0), (2, True, 0), (2, False, 0)]
SPLITS = "all", "train[3:5]+val+train[:1]", "train[-75%:]", "train[1shard]"


def run(folder):
    """Leaves what TFDS reads of every dataset in a pickle."""
    offline_tfds()
    folder = Path(folder)
    _write_robot(folder / "data/robot/small/1.0.0")
    pair = tfds.features.Sequence(np.int32, length=2)
    bare = {"steps": tfds.features.Sequence({"observation": pair}), "goal": pair}
    steps = [{"observation": [number, 0]} for number in (7, 8)]
    _write(folder / "bare", bare, {"test": [{"steps": steps, "goal": [1, 2]}]})
    (folder / "old.json").write_text(_old_features(folder / "data/robot/small/1.0.0"))
    read = {"robot": _read(folder / "data/robot/small/1.0.0")}
    for split in SPLITS:
        episodes = _read(folder / "data/robot/small/1.0.0", split)
        read[split] = [int(one["action"]) for episode in episodes for one in episode["steps"]]
    read.update((path.name, _read(path)) for path in (folder / "exports").iterdir())
    (folder / "read.pickle").write_bytes(pickle.dumps(read))


def _write_robot(path):
    kinds = tfds.features
    step = {
        "observation": {
            "camera": kinds.Image(shape=(32, 32, 3), encoding_format="jpeg"),
            "depth": kinds.Image(shape=(8, 8, 1), dtype=np.float32),
            "mask": kinds.Image(shape=(8, 8, 1), dtype=np.uint16),
            "joints": kinds.Tensor(shape=(2, 3), dtype=np.float64, encoding="zlib"),
            "contacts": kinds.Sequence(np.float32),
        },
        "action": kinds.ClassLabel(num_classes=99),
        "reward": np.float64,
        "discount": kinds.Scalar(np.float32),
        "instruction": kinds.Text(),
        **dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_),
    }
    metadata = {"id": np.int64, "notes": kinds.Tensor(shape=(None,), dtype=np.int32)}
    features = {"steps": kinds.Dataset(step), "episode_metadata": metadata}
    episodes = [
        {
            "steps": [_step(10 * number, time, *episode) for time in range(episode[0])],
            "episode_metadata": {"id": number, "notes": [1] * number},
        }
        for number, episode in enumerate(EPISODES)
    ]
    _write(path, features, {"val": episodes[2:3], "train": episodes})


def _step(first, time, steps, terminates, final_reward):
    number, is_final = first + time, time == steps - 1
    return {
        "observation": {
            "camera": picture(number),
            "depth": picture(number, (8, 8, 1)) / np.float32(7),
            "mask": picture(number, (8, 8, 1)) * np.uint16(257),
            "joints": picture(number, (2, 3)) / 7,
            "contacts": [0.5] * (time + 1),
        },
        "action": number,
        "reward": final_reward if is_final else number + 0.5,
        "discount": 0.5,
        "instruction": f"lift {first}",
        "is_first": time == 0,
        "is_last": is_final,
        "is_terminal": is_final and terminates,
    }


def _write(path, features, splits):
    path.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity("robot", tfds.core.Version("1.0.0"), str(path), "robots")
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=4)
    writer.initialize_splits(list(splits))
    writer.add_examples(splits)
    writer.close_all()


def _old_features(path):
    return json.dumps(tfds.builder_from_directory(path).info.features.to_json())


def _read(path, split="train"):
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    dataset = tfds.builder_from_directory(path).as_dataset(split=split, read_config=in_order)
    return [{**episode, "steps": list(episode["steps"])} for episode in tfds.as_numpy(dataset)]
