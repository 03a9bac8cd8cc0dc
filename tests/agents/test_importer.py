import pickle

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.replay_buffers import py_hashed_replay_buffer, py_uniform_replay_buffer
from tf_agents.replay_buffers.episodic_replay_buffer import EpisodicReplayBuffer
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer

import replay_tf
from replay_tf import InvalidArgumentError, ReplayBuffer, SnapshotError, import_checkpoint
from tests.agents.parts import batched, played, step_spec
from tests.helpers import FLOAT, INT, assert_same, everything, filled, stacked

ORIGINALS = {
    "hashed": lambda: py_hashed_replay_buffer.PyHashedReplayBuffer(step_spec(), 12),
    "uniform": lambda: py_uniform_replay_buffer.PyUniformReplayBuffer(step_spec(), 12),
    "tf": lambda: TFUniformReplayBuffer(step_spec(True), 1, 12),
}


def old(kind, steps=8):
    return filled(ORIGINALS[kind](), map(batched, played(steps)))


def saved(folder, **objects):
    return tf.train.Checkpoint(**objects).save(str(folder / "ckpt"))


@pytest.mark.parametrize("steps", [1, 5, 10, 25])
@pytest.mark.parametrize("kind", ORIGINALS)
def test_steps_come_oldest_first_from_inside_a_larger_checkpoint(tmp_path, kind, steps):
    saved(tmp_path, run=tf.train.Checkpoint(weights=tf.Variable(1.0), replay=old(kind, steps)))
    buffer, expected = replay_tf.PyHashedReplayBuffer(step_spec(), 99), played(steps)[-12:]
    assert import_checkpoint(tmp_path, buffer) == len(expected)
    assert_same(buffer.gather_all(), batched(stacked(expected)))


@pytest.mark.parametrize("kind", ORIGINALS)
def test_an_empty_buffer_imports_nothing(tmp_path, kind):
    assert (
        import_checkpoint(saved(tmp_path, replay=ORIGINALS[kind]()), ReplayBuffer(step_spec(), 9))
        == 0
    )


@pytest.mark.parametrize("added", [1, 3, 6])
@pytest.mark.parametrize(
    "nest",
    [
        lambda x: x,
        lambda x: {"b": x, "a": (x + 0, {"c": x})},
        lambda x: {"walker/joints": x, "walker": {"arm.1": [x + 1]}},
    ],
)
def test_streams_stay_apart_and_their_count_must_match(tmp_path, added, nest):
    spec = tf.nest.map_structure(lambda _: tf.TensorSpec([], tf.int32), nest(0))
    steps = [nest(tf.constant([t + 1, 100 + t])) for t in range(added)]
    original = filled(TFUniformReplayBuffer(spec, 2, 4), steps)
    path, buffer = saved(tmp_path, replay=original), replay_tf.TFHashedReplayBuffer(spec, 2, 9)
    import_checkpoint(path, buffer)
    assert_same(buffer.gather_all(), original.gather_all())
    with pytest.raises(SnapshotError, match="has (2|another number of) stream.* 1"):
        import_checkpoint(path, ReplayBuffer(spec, 9))


@pytest.mark.parametrize("kind", ORIGINALS)
def test_an_ordinary_restore_names_the_importer(tmp_path, kind):
    path, spec = saved(tmp_path, replay=old(kind)), step_spec()
    for buffer in (
        replay_tf.PyHashedReplayBuffer(spec, 9),
        replay_tf.TFHashedReplayBuffer(spec, 1),
        ReplayBuffer(spec, 9),
    ):
        with pytest.raises(SnapshotError, match="import_checkpoint"):
            tf.train.Checkpoint(replay=buffer).restore(path)


@pytest.mark.parametrize("kind", ORIGINALS)
def test_another_spec_is_refused_by_field(tmp_path, kind):
    path = saved(tmp_path, replay=old(kind))
    for change in ({"action": FLOAT}, {"observation": INT}):
        buffer = ReplayBuffer(step_spec()._replace(**change), 9)
        with pytest.raises(SnapshotError, match=next(iter(change))):
            import_checkpoint(path, buffer)
        assert len(buffer) == 0


def test_an_episodic_buffer_s_checkpoint_is_refused(tmp_path):
    original = EpisodicReplayBuffer(step_spec(True), capacity=3)
    original.add_batch(batched(played(1)[0]), original.create_episode_ids(1))
    path, spec = saved(tmp_path, replay=original), step_spec()
    for buffer in (
        replay_tf.PyHashedReplayBuffer(spec, 9),
        replay_tf.TFHashedReplayBuffer(spec, 1),
        ReplayBuffer(spec, 9),
    ):
        with pytest.raises(SnapshotError, match="something else in this buffer's place"):
            tf.train.Checkpoint(replay=buffer).restore(path)


def test_several_buffers_are_listed_and_one_can_be_chosen(tmp_path):
    path, buffer = (
        saved(tmp_path, one=old("tf", 1), other=old("hashed", 3)),
        ReplayBuffer(step_spec(), 2),
    )
    with pytest.raises(InvalidArgumentError, match=r"\['one', 'other'\]"):
        import_checkpoint(path, buffer)
    import_checkpoint(path, buffer, name="other")
    assert_same(everything(buffer), stacked(played(3)[1:]))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_pickle_may_hold_arrays_and_nothing_else_and_a_torn_one_is_refused(tmp_path):
    original, marker = old("hashed"), tmp_path / "marker"
    for frames, message in (
        ({1: (Touches(str(marker)), 1)}, "only NumPy arrays"),
        ({1: (np.array([None]), 1)}, "damaged"),
        ({}, "torn"),
    ):
        original._frame_buffer.serialize = lambda frames=frames: pickle.dumps(frames)
        buffer = ReplayBuffer(step_spec(), 99)
        with pytest.raises(SnapshotError, match=message):
            import_checkpoint(saved(tmp_path, replay=original), buffer)
        assert len(buffer) == 0 and not marker.exists()
