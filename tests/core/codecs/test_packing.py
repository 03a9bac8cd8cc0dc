"""The encoding of compressed frames, as a connection uses it."""

import numpy as np
import pytest

from replay_tf import SnapshotError
from replay_tf.core.codecs import packing
from replay_tf.core.codecs.choice import CodecChoice
from replay_tf.core.codecs.codec import UNCOMPRESSED, StagedFrame
from replay_tf.core.codecs.decoding import decoded_frames
from replay_tf.core.codecs.dictionaries import DictionaryWriter
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.snapshots.saving import as_bytes
from tests.helpers import assert_same

SIZE = 600
CHOICE = CodecChoice("auto")


def message(writer, frames, known):
    """Packs these frames three ways: as runs from a dictionary that they join, in zstd, and raw."""
    staged, listed = StagedFrame.blank(SIZE), []
    for frame in frames:
        staged.data[:] = frame.data
        writer.add_reference(staged)
        length = writer.runs.encode(staged, writer.references, SIZE)
        listed += [
            (bytes(staged.payload[:length]), writer.runs.codec),
            (CHOICE.general_codec.compress(frame.data), CHOICE.general_codec),
            (frame.tobytes(), UNCOMPRESSED),
        ]
    codecs, parts = packing.pack(Payloads.of(listed), {writer.dictionary.id: known})
    return codecs, len(listed), b"".join(as_bytes(chunk) for part in parts for chunk in part.chunks)


@pytest.mark.parametrize("seed", range(5))
def test_messages_in_flight_arrive_in_any_order_with_only_the_references_not_known(seed):
    random, writer, held = np.random.default_rng(seed), DictionaryWriter(SIZE, 40), {}
    for _ in range(4):
        known, batches = writer.dictionary.count, random.integers(0, 256, (3, 2, SIZE), np.uint8)
        messages = [message(writer, frames, known) for frames in batches]
        assert len(messages[0][2]) < 7 * SIZE
        for number in random.permutation(3):
            frames = packing.unpack_message(*messages[number], CHOICE.named, held)
            assert_same(next(decoded_frames(frames, SIZE)), batches[number].repeat(3, axis=0))
        assert [dictionary.count for dictionary in held.values()] == [writer.dictionary.count]


def test_a_message_that_relies_on_references_which_never_came_is_refused():
    writer = DictionaryWriter(SIZE, 40)
    frames = np.random.default_rng(0).integers(0, 256, (2, SIZE), np.uint8)
    message(writer, frames[:1], 0)
    with pytest.raises(SnapshotError, match="known"):
        packing.unpack_message(*message(writer, frames[1:], 1), CHOICE.named, {})
