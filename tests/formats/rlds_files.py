"""Writes small RLDS datasets quickly, with TFDS's features but without its builders."""

import io
import json

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

from tests.formats.parts import picture

FLAGS = dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_)


def write_rlds(folder, step, shards, **own):
    """Writes the split "train". `step` and `own` are features, and each shard lists episodes."""
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step), **own})
    folder.mkdir(parents=True, exist_ok=True)
    features.save_config(folder)
    for number, episodes in enumerate(shards):
        name = f"set-train.tfrecord-{number:05}-of-{len(shards):05}"
        with tf.io.TFRecordWriter(str(folder / name)) as writer:
            for episode in episodes:
                writer.write(features.serialize_example(episode))
    lengths = [len(episodes) for episodes in shards]
    split = {"name": "train", "shardLengths": lengths, "numBytes": 1}
    (folder / "dataset_info.json").write_text(json.dumps({"name": "set", "splits": [split]}))
    return folder


def image_file(number, shape=(32, 32, 3), kind="JPEG"):
    file = io.BytesIO()
    Image.fromarray(picture(number, shape).squeeze()).save(file, kind)
    return file.getvalue()


def write_cameras(folder, episodes, shape=(32, 32, 3), names=("camera",), **image_options):
    """Writes episodes that each list image files. An action is 10 * its episode + its time."""
    camera = tfds.features.Image(shape=shape, **image_options)
    step = {"observation": dict.fromkeys(names, camera), "action": np.int32}
    records = [
        {
            "steps": [
                {"observation": dict.fromkeys(names, file), "action": 10 * number + time}
                for time, file in enumerate(files)
            ]
        }
        for number, files in enumerate(episodes)
    ]
    return write_rlds(folder, step, [records])


def as_tfds_decodes(episodes, channels=3):
    feature = tfds.features.Image(shape=(None, None, channels))
    return [feature.decode_example(file).numpy() for files in episodes for file in files]
