"""What crosses between an actor and its hub."""

import struct

import numpy as np
import pytest

from replay_tf import ArraySpec, ReplayBuffer, ReplayError
from replay_tf.actors.chunks import ChunkDecoder


@pytest.mark.parametrize("claimed", [1 << 31, 1 << 45, 1 << 62])
def test_a_chunk_that_claims_a_huge_size_is_refused_without_allocating_it(claimed):
    # A zstd frame: its magic, a window of 1 KB, the size in 8 bytes, and one raw block of a byte.
    compressed = b"\x28\xb5\x2f\xfd\xc0\x00" + struct.pack("<Q", claimed) + b"\x09\x00\x00x"
    chunk = struct.pack("<4I", 1, 0, 1, len(compressed)) + compressed
    options = ReplayBuffer(ArraySpec((3,), np.float32), 9)._core.options
    with pytest.raises(ReplayError, match="malformed chunk"):
        ChunkDecoder(options).decode(chunk)
