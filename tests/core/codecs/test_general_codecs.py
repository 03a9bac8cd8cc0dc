"""The compiled decoders of zstd and Snappy."""

import concurrent.futures

import numpy as np
import pytest

from replay_tf import ReplayBuffer, ReplayError, SnapshotError
from replay_tf.actors.chunks import ChunkDecoder, ChunkEncoder
from replay_tf.core.codecs import zstd
from replay_tf.core.codecs.choice import CodecChoice
from replay_tf.core.codecs.decoding import decoded_frames
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.codecs.snappy import Snappy
from replay_tf.core.codecs.zstd import Zstd
from tests.helpers import (
    assert_same,
    everything,
    filled,
    restore,
    run_python,
    snapshot_of,
    spec_like,
)

needs_library = pytest.mark.skipif(not zstd.is_linked(), reason="zstd exports no names")
NAMES = [pytest.param("zstd", marks=needs_library), "snappy"]


def decoded(payload, codec, size):
    """Returns the frame, or None if the payload is refused."""
    frames = Payloads.of([(payload, codec)])
    return next(decoded_frames(frames, size)).tobytes() if frames.is_sound(size) else None


@pytest.mark.parametrize("name", NAMES)
def test_real_frames_come_back_on_several_threads_without_python(colour_screens, name, monkeypatch):
    steps = colour_screens[:200]
    buffer = filled(ReplayBuffer(spec_like(steps[0]), 200, codec=name), steps)
    monkeypatch.setattr(type(CodecChoice(name).general_codec), "decompress", None)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        for found in threads.map(everything, [buffer] * 8):
            assert_same(found, np.stack(steps))


@pytest.mark.parametrize("name", NAMES)
def test_repeats_of_every_period_and_long_literals_come_back(name):
    random, codec = np.random.default_rng(0), CodecChoice(name).general_codec
    for period in [*range(1, 70), 300, 3000, 70_000]:
        size = 2 * period + int(random.integers(500))
        frame = np.resize(random.integers(0, 256, period, np.uint8), size)
        assert decoded(codec.compress(frame.data), codec, size) == frame.tobytes()


@pytest.mark.parametrize("name", NAMES)
def test_a_payload_that_is_cut_or_padded_or_of_another_size_is_refused(colour_screens, name):
    frame, codec = colour_screens[50].tobytes(), CodecChoice(name).general_codec
    payload = codec.compress(memoryview(frame))
    for damaged in [payload + b"\0", *(payload[:stop] for stop in range(1, len(payload), 7))]:
        assert decoded(damaged, codec, len(frame)) is None
    for size in (len(frame) - 1, len(frame) + 1):
        assert decoded(payload, codec, size) is None
    assert decoded(payload, codec, len(frame)) == frame


@pytest.mark.parametrize(
    "payload, frame",
    [
        (b"\x06\x04ab\x0f\x02\0\0\0", b"ababab"),  # A distance in four bytes.
        (b"\x06\xfc\x05\0\0\0abcdef", b"abcdef"),  # A literal's length in four bytes.
        (b"\x06\x04ab\x01\x00", None),  # A copy from no distance.
        (b"\x06\x04ab\x01\x03", None),  # A copy from before the frame.
        (b"\x06\x04ab\x05\x02", None),  # A copy past the frame's end.
        (b"\x06\xfc\xff\xff\xff\xffabcdef", None),  # A literal past the payload's end.
        (b"\x86\x80\x80\x80\x80\x14abcdef", None),  # A size that never ends.
    ],
)
def test_snappy_is_read_as_its_format_says(payload, frame):
    assert decoded(payload, Snappy(), 6) == frame


@pytest.mark.parametrize("name", NAMES)
def test_damage_in_a_snapshot_or_a_chunk_is_an_error(colour_screens, name, monkeypatch):
    kind = type(CodecChoice(name).general_codec)
    compress = kind.compress
    monkeypatch.setattr(kind, "compress", lambda self, frame: compress(self, frame)[:-1])
    buffer = filled(ReplayBuffer(spec_like(colour_screens[0]), 9, codec=name), colour_screens[:3])
    with pytest.raises(SnapshotError, match="payload is malformed"):
        restore(buffer, snapshot_of(buffer))
    encoder = ChunkEncoder(buffer._core.options)
    encoder.add([colour_screens[0]])
    with pytest.raises(ReplayError, match="malformed chunk"):
        ChunkDecoder(buffer._core.options).decode(encoder.take())


def test_zstd_goes_through_python_where_its_library_is_not_found(colour_screens, monkeypatch):
    monkeypatch.setattr(zstd, "is_linked", lambda: False)
    steps = np.stack(colour_screens[:20])
    buffer = filled(ReplayBuffer(spec_like(steps[0]), 20, codec="zstd"), steps)
    assert Zstd().decode is None
    assert_same(everything(restore(buffer, snapshot_of(buffer))), steps)


def test_zstd_is_linked_only_once_it_is_used_and_anew_in_each_process():
    code = """
        import numpy as np
        from replay_tf.core.buffer import Buffer
        from replay_tf.core.codecs import zstd
        from replay_tf.core.options import Options
        from replay_tf.core.spec.arrays import ArraySpec
        for codec in ("auto", "zstd"):
            buffer = Buffer(Options(ArraySpec((40, 40), "uint8"), 5, codec=codec))
            buffer.add([np.full((40, 40), 2, np.uint8)])
            total = buffer.sample(buffer.plan(None), 1)[0][0].sum()
            print(total, zstd.is_linked.cache_info().misses)
    """
    assert run_python(code) == "3200 0\n3200 1\n"
