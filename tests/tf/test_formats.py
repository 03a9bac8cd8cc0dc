"""Every released format still opens whole.

For a new version, add a folder with `python -m tests.tf.test_formats`. Never rewrite an old one.
"""

import hashlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import ArraySpec, FrameBuffer, NStep, Prioritized, ReplayBuffer
from replay_tf.core.snapshots.stream import VERSION
from tests.helpers import STACK, assert_same, check, episode, everything, sliding, trajectory_spec

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPEC = trajectory_spec({"screen": STACK, "radar": ArraySpec((32, 32), np.uint8)})


def empty():
    return ReplayBuffer(SPEC, 16, num_streams=2, sampler=Prioritized(0.5, 1), seed=3)


def example():
    """It has wrapped, and holds frames as copy runs, as zstd and raw."""
    buffer = empty()
    for t, one in enumerate(episode([1, 2, 3]) * 5):
        noise = np.frombuffer(hashlib.shake_128(bytes([t])).digest(1024), np.uint8)
        radar = (noise & (15, 255)[t % 2]).reshape(32, 32)
        seen = {"screen": sliding(t), "radar": radar}
        buffer.add_batch(one._replace(observation=seen), stream=t // 4 % 2, priorities=t + 1)
    return buffer


def frames():
    buffer = FrameBuffer()
    return buffer, tf.Variable(buffer.compress(sliding(0)))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_released_format_opens_whole(version):
    folder, restored = FIXTURES / f"format_{version}", empty()
    frame_buffer, handles = FrameBuffer(), tf.Variable(np.zeros(3, np.int64))
    checkpoint = tf.train.Checkpoint(replay=restored, frames=frame_buffer, handles=handles)
    checkpoint.read(str(folder / "ckpt")).assert_consumed()
    assert_same(frame_buffer.decompress(handles.numpy()), sliding(0))
    for buffer in (restored, ReplayBuffer.load(folder / "buffer.replay")):
        check(buffer)
        assert_same(everything(buffer), everything(example()))
        assert_same(buffer.sample(8, NStep(2, 0.5)), example().sample(8, NStep(2, 0.5)))


if __name__ == "__main__":
    target = FIXTURES / f"format_{VERSION}"
    target.mkdir()
    example().save(target / "buffer.replay")
    saved = dict(zip(("frames", "handles"), frames()), replay=example())
    tf.train.Checkpoint(**saved).write(str(target / "ckpt"))
