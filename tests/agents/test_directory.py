import pytest
import tensorflow as tf
from tf_agents.utils import common

import replay_tf
from tests.core.frames.disk.parts import noise, pages
from tests.core.frames.disk.runs import Run, restorable
from tests.helpers import assert_same, stacked

SPEC = {"number": tf.TensorSpec((), tf.int32), "image": tf.TensorSpec((64, 64), tf.uint8)}


@pytest.mark.parametrize(
    ("name", "sizes"), [("PyHashedReplayBuffer", [80]), ("TFHashedReplayBuffer", [1, 80])]
)
def test_a_drop_in_resumes_from_its_directory(tmp_path, name, sizes):
    def resumed():
        buffer = getattr(replay_tf, name)(SPEC, *sizes, directory=tmp_path / "frames", keep_saves=1)
        return buffer, common.Checkpointer(str(tmp_path / "run"), max_to_keep=1, replay=buffer)

    for first in range(0, 300, 100):
        buffer, checkpointer = resumed()
        add = tf.function(buffer.add_batch)
        for number in range(first, first + 100):
            add(stacked([noise(number)]))
        checkpointer.save(first)
        buffer.close()
    expected = stacked([stacked(list(map(noise, range(220, 300))))])
    assert_same(resumed()[0].gather_all(), expected)
    assert 3 < len(pages(tmp_path / "frames")) <= 12


def test_all_that_a_checkpointer_keeps_restore(tmp_path):
    run = Run(tmp_path)
    checkpointer = common.Checkpointer(str(tmp_path / "train"), replay=run.buffer, added=run.added)
    for step in range(10):
        run.grow()
        checkpointer.save(step)
    assert restorable(tmp_path, checkpointer.manager.checkpoints) == [True] * 10
