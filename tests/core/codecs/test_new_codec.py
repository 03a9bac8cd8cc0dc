"""A codec that the library has never heard of is one class, and works wherever its own do."""

import copy
import ctypes
import pickle

import numpy as np
import pytest

from replay_tf import ActorHub, ArraySpec, ReplayBuffer, SnapshotError, Window
from replay_tf.core.codecs.codec import Codec
from tests.helpers import assert_same, check, everything, filled, restore, snapshot_of


class Stretches(Codec):
    """Pairs of a count and a byte. It has no `decompress`: only compiled code can read it."""

    name = "stretches"

    def compress(self, frame):
        pixels = np.frombuffer(frame, np.uint8)
        is_first = np.append(True, np.diff(pixels) != 0) | (np.arange(len(pixels)) % 255 == 0)
        firsts = np.flatnonzero(is_first)
        counts = np.diff(firsts, append=len(pixels)).astype(np.uint8)
        return np.stack([counts, pixels[firsts]], axis=1).tobytes()

    @staticmethod
    def decode(payload, dictionary, frame, size):
        read = at = 0
        while at < size:
            frame[at : at + payload[read]] = payload[read + 1]
            read, at = read + 2, at + payload[read]

    def is_sound(self, payload_refs, size):
        payloads = [
            ctypes.string_at(address, length) for address, length, _ in payload_refs.tolist()
        ]
        return all(len(one) % 2 == 0 and sum(one[::2]) == size for one in payloads)


SPEC = ArraySpec((40, 40, 2), np.uint8)
STEPS = np.random.default_rng(0).integers(0, 256, (50, 40, 1, 2), np.uint8).repeat(40, axis=2)
STEPS[7] = np.random.default_rng(0).integers(0, 256, SPEC.shape)  # This one stays raw.


def test_it_is_sampled_through():
    buffer = filled(ReplayBuffer(SPEC, 99, codec=Stretches()), STEPS)
    assert buffer.stats().bytes_used < STEPS.nbytes / 5
    for items, info in (buffer.sample(64, Window(2)), next(iter(buffer.as_dataset(64, Window(2))))):
        assert_same(items, STEPS[np.add.outer(info.keys, [0, 1])])
    check(buffer)


def test_its_frames_travel_in_snapshots_and_from_actors(tmp_path):
    buffer = ReplayBuffer(SPEC, 99, codec=Stretches())
    with ActorHub(buffer) as hub, pickle.loads(pickle.dumps(hub.writer())) as writer:
        filled(writer, STEPS)
    assert writer.bytes_sent < STEPS.nbytes / 5
    buffer.save(tmp_path / "file")
    for one in (
        buffer,
        copy.deepcopy(buffer),
        ReplayBuffer.load(tmp_path / "file", codec=Stretches()),
    ):
        assert_same(everything(one), STEPS)
    with pytest.raises(SnapshotError, match="the codec 'stretches'; pass it again"):
        ReplayBuffer.load(tmp_path / "file")


def test_compiled_code_gets_no_payload_from_outside_unless_its_codec_vouches_for_it():
    class Overrunning(Stretches):
        def compress(self, frame):
            return super().compress(frame) + b"\x01\x00"

    data = snapshot_of(filled(ReplayBuffer(SPEC, 99, codec=Overrunning()), STEPS))
    with pytest.raises(SnapshotError, match="payload is malformed"):
        restore(ReplayBuffer(SPEC, 99, codec=Stretches()), data)
    with pytest.raises(TypeError, match="needs `is_sound`"):
        type("Trusting", (Codec,), {"decode": staticmethod(Stretches.decode)})
