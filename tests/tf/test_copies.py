import collections
import copy
import functools
import pickle
import zlib

import pytest
import tensorflow as tf

from replay_tf import (
    FrameBuffer,
    Prioritized,
    RateLimiter,
    ReplayBuffer,
    ReplayTimeoutError,
    Window,
)
from tests.helpers import INT, assert_same, check, everything, filled, run_python, sliding
from tests.tf.test_checkpoints import SPEC, restore, save, steps, used

each_way = pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))],
    ids=["deepcopy", "pickle"],
)


class Annealed(ReplayBuffer):
    def __init__(self, label):
        super().__init__(SPEC, 20, sampler=Prioritized(beta=self.beta))
        self.labels, self.progress = [label], tf.Variable(0.25)

    def beta(self):
        return self.progress


@each_way
@pytest.mark.parametrize("options", [{}, {"codec": zlib}, {"codec": "none", "max_bytes": 10**7}])
def test_a_copy_has_the_same_steps_and_next_samples_and_its_own_life(duplicate, options, tmp_path):
    original = used(**options)
    other, before = duplicate(original), everything(original)
    assert_same(other.sample(8, Window(2)), original.sample(8, Window(2)))
    assert other.add_batch(steps([77])[0]).tolist() == [30]
    assert_same(everything(original), before)
    original.clear()
    assert everything(restore(original, save(other, tmp_path)))["t"][-1] == 77
    check(other)


@each_way
def test_a_subclass_keeps_its_attributes_and_its_schedule_follows_the_copy(duplicate, tmp_path):
    original = filled(Annealed("one"), steps(range(2)))
    original.update_priorities([0, 1], [1, 9])
    other, again = duplicate([original, original])
    assert other is again and type(other) is Annealed and other.labels == ["one"]
    other.progress.assign(0)
    assert other.get([0, 1])[1].weights[1] == 1 > original.get([0, 1])[1].weights[1]
    assert float(restore(other, save(original, tmp_path)).progress) == 0.25


@each_way
def test_a_copy_keeps_its_schedule_and_its_place_in_the_rate_limiter(duplicate):
    sampler = Prioritized(beta=functools.partial(min, 0.5, 1))
    limiter = RateLimiter(1, 1, tolerance=4, timeout=0)
    original = filled(ReplayBuffer(INT, 9, sampler=sampler, rate_limiter=limiter), [1])
    original.sample(2)
    for buffer in (duplicate(original), original):
        buffer.sample(2)
        with pytest.raises(ReplayTimeoutError):
            buffer.sample(2)


@each_way
def test_a_loaded_buffer_whose_classes_are_unknown_can_be_copied(duplicate, tmp_path):
    kind = collections.namedtuple("Local", "a b")
    filled(ReplayBuffer(kind(INT, [INT]), 5), [kind(1, [2])]).save(tmp_path / "file")
    items = everything(duplicate(ReplayBuffer.load(tmp_path / "file")))
    assert (items.a.tolist(), items.b[0].tolist()) == ([1], [2])


@each_way
@pytest.mark.parametrize("codec", ["auto", zlib])
def test_a_copy_of_a_frame_buffer_has_the_same_handles(duplicate, codec):
    original = FrameBuffer(codec=codec)
    handles = original.compress(sliding(0))
    other = duplicate(original)
    original.clear()
    assert_same(other.decompress(handles), sliding(0))


def test_a_pickle_of_a_restored_buffer_can_be_restored_in_a_new_process(tmp_path):
    frames = FrameBuffer()
    frames.compress(sliding(0))
    checkpoint = tf.train.Checkpoint(replay=used(), frames=frames)
    path = checkpoint.save(str(tmp_path / "ckpt"))
    for _ in range(3):
        checkpoint.restore(path)
    checkpoint.replay.clear(), frames.clear()
    (tmp_path / "pickle").write_bytes(pickle.dumps((checkpoint.replay, frames)))
    code = """
        import pathlib, pickle, sys, tensorflow as tf
        replay, frames = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        print(len(replay), len(frames))
        tf.train.Checkpoint(replay=replay, frames=frames).restore(sys.argv[2])
        print(len(replay), len(frames))
    """
    assert run_python(code, tmp_path / "pickle", path) == "0 0\n20 3\n"
