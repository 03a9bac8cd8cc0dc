"""The drop-ins and the importer beside TF-Agents' own buffers, on strings."""

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.specs import ArraySpec

from replay_tf import PyHashedReplayBuffer, TFHashedReplayBuffer, import_checkpoint
from tests.helpers import assert_same, filled


def imported(original, buffer, folder):
    import_checkpoint(tf.train.Checkpoint(replay=original).save(str(folder / "ckpt")), buffer)
    return buffer


def test_the_tensorflow_drop_in(tmp_path):
    spec = {"a": tf.TensorSpec([], tf.string), "b": tf.TensorSpec([2], tf.string)}
    original, ours = (kind(spec, 2, 3) for kind in (TFUniformReplayBuffer, TFHashedReplayBuffer))
    for buffer in (original, ours):
        traced = tf.function(lambda step, buffer=buffer: (buffer.add_batch(step), 0)[1])
        for t, add in enumerate([buffer.add_batch, traced] * 2):
            add({"a": tf.constant([bytes(t), "ü"]), "b": tf.fill([2, 2], f"{t}\0")})
    for buffer in (ours, imported(original, TFHashedReplayBuffer(spec, 2, 3), tmp_path)):
        assert_same(buffer.gather_all(), original.gather_all())
    passes = (one.as_dataset(single_deterministic_pass=True) for one in (ours, original))
    assert_same(*([item["b"] for item, _ in one] for one in passes))
    stored = [b"\0", b"\0\0", b"\0\0\0", "ü".encode()]
    for item, _ in (ours.get_next(), *ours.as_dataset().take(20)):
        assert item["a"].numpy() in stored


@pytest.mark.parametrize(("dtype", "values"), [("U5", ["ü", "", "go"]), ("S5", [b"a", b"", b"go"])])
def test_the_python_drop_in_gives_text_as_the_original_does(tmp_path, dtype, values):
    spec = ArraySpec((), dtype)
    original, ours = (
        filled(kind(spec, 3), np.array(values, dtype)[:, None])
        for kind in (PyUniformReplayBuffer, PyHashedReplayBuffer)
    )
    for buffer in (ours, imported(original, PyHashedReplayBuffer(spec, 3), tmp_path)):
        assert buffer.gather_all().tolist() == original.gather_all().tolist() == [values]
    assert ours.get_next() in values and ours.get_next(num_steps=3).tolist() == values
    assert next(iter(ours.as_dataset())).numpy() in [tf.compat.as_bytes(one) for one in values]
