"""Provides the helpers that the tests of the formats share."""

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import DatasetError, load_dataset
from replay_tf.core.spec.trajectories import Trajectory
from tests.helpers import FIRST, LAST, MID, stacked


def trajectories(episodes):
    """Stacks episodes, which list (observation, action, info, reward, discount) for every step."""
    steps = []
    for episode in episodes:
        types = ([FIRST] + [MID] * len(episode))[: len(episode) - 1] + [LAST]
        for (*fields, reward, discount), now, then in zip(episode, types, [*types[1:], FIRST]):
            numbers = np.float32(reward), np.float32(discount)
            steps.append(Trajectory(np.int32(now), *fields, np.int32(then), *numbers))
    return stacked(steps)


def text(value):
    """Returns one string that keeps its trailing zeros when it is stacked."""
    return np.array(value, object)


def picture(number, shape=(32, 32, 3)):
    return np.random.default_rng(number).integers(0, 256, shape, np.uint8)


def refusal(path, **arguments):
    with pytest.raises(DatasetError) as caught:
        load_dataset(path, **arguments)
    (line,) = str(caught.value).splitlines()
    return line


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "replay_tf"]


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-40])


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def exported_files(folder, key):
    """Returns the strings of one feature in all of an export's records."""
    records = tf.data.TFRecordDataset(sorted(map(str, folder.glob("*.tfrecord-*"))))
    examples = map(tf.train.Example.FromString, records.as_numpy_iterator())
    return [file for one in examples for file in one.features.feature[key].bytes_list.value]
