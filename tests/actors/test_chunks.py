"""What crosses between an actor and its hub."""

import struct

import numpy as np
import pytest

from replay_tf import ArraySpec, ReplayBuffer, ReplayError
from replay_tf.actors.chunks import ChunkDecoder, ChunkEncoder
from tests.helpers import assert_same, check, everything


@pytest.mark.parametrize("claimed", [1 << 31, 1 << 45, 1 << 62])
def test_a_chunk_that_claims_a_huge_size_is_refused_without_allocating_it(claimed):
    # A zstd frame: its magic, a window of 1 KB, the size in 8 bytes, and one raw block of a byte.
    compressed = b"\x28\xb5\x2f\xfd\xc0\x00" + struct.pack("<Q", claimed) + b"\x09\x00\x00x"
    chunk = struct.pack("<4I", 1, 0, 1, len(compressed)) + compressed
    options = ReplayBuffer(ArraySpec((3,), np.float32), 9)._core.options
    with pytest.raises(ReplayError, match="malformed chunk"):
        ChunkDecoder(options).decode(chunk)


@pytest.mark.parametrize("scale", [None, np.float32(255)])
def test_undelivered_chunks_can_be_sent_over_a_new_connection(seaquest, scale):
    random = np.random.default_rng(0)
    screens = np.stack([one.observation for one in seaquest[:400]])
    screens = screens / scale if scale else screens
    buffer = ReplayBuffer(ArraySpec(screens.shape[1:], screens.dtype), 400)
    options = buffer._core.options
    encoder, decoder, undelivered = ChunkEncoder(options), ChunkDecoder(options), []
    for screen in screens:
        encoder.add([screen])
        choice = random.random()
        if choice < 0.03:
            encoder.start_over(undelivered)
            decoder, undelivered = ChunkDecoder(options), []
        elif choice < 0.2:
            contents, chunk = encoder.contents(), encoder.take()
            if undelivered or choice < 0.07:
                undelivered.append(contents)
            else:
                buffer._core.add_encoded(0, decoder.decode(chunk))
    encoder.add([screens[0]])
    encoder.start_over(undelivered)
    buffer._core.add_encoded(0, ChunkDecoder(options).decode(encoder.take()))
    assert_same(everything(buffer), np.roll(screens, -1, axis=0))
    check(buffer)
