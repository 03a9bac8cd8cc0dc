"""Differences, runs from a frame itself, and the choice between them, on emulator frames."""

import collections
import pickle

import numpy as np
import pytest
from PIL import Image
from xxhash import xxh3_128_digest

from replay_tf import ActorHub, ArraySpec, FrameBuffer, ReplayBuffer
from replay_tf.actors.chunks import ChunkDecoder, ChunkEncoder
from replay_tf.core.codecs.codec import StagedFrame
from replay_tf.core.codecs.decoding import decoded_frames
from replay_tf.core.codecs.dictionaries import DictionaryWriter
from replay_tf.core.codecs.differences.codec import Predictor
from replay_tf.core.codecs.payloads import Payloads
from tests.helpers import (
    assert_same,
    check,
    everything,
    filled,
    restore,
    run_python,
    snapshot_of,
    spec_like,
)


def filmed(screens, count=60):
    """Returns screens as a shaky, noisy camera would see them, so that no run of bytes recurs."""
    random, images = np.random.default_rng(0), []
    for screen in screens[:count]:
        left, top = random.uniform(0, 4, 2)
        box = left, top, left + screen.shape[1] - 4, top + screen.shape[0] - 4
        image = np.asarray(Image.fromarray(screen).resize((64, 48), Image.BILINEAR, box))
        images.append(image // 8 * 7 + 4 + random.integers(0, 3, image.shape, np.uint8))
    return np.stack(images)


def tiled(screens, count=60):
    """Returns maps of three tiles that are cut from a screen, under a light that keeps changing."""
    random, screen = np.random.default_rng(0), filmed(screens, 1)[0]
    tiles = np.stack([screen[top : top + 7, 20:27] for top in (5, 20, 35)])
    maps = tiles[random.choice(3, (count, 9, 9), p=[0.8, 0.1, 0.1])].swapaxes(2, 3)
    return maps.reshape(count, 63, 63, 3) + np.arange(count, dtype=np.uint8)[:, None, None, None]


def codecs_of(buffer):
    index, _, codecs = buffer._core.gate.state.store.frames._tables
    users = collections.Counter()
    for codec, count in zip(codecs, index.codecs["users"].tolist()):
        users[codec.name] += count
    return +users


def round_trip(encoder, codec, writer, image):
    frame = StagedFrame.blank(image.nbytes)
    frame.data[:] = image.tobytes()
    length = encoder.encode(frame, writer.references, image.nbytes)
    if length >= 0:
        frames = Payloads.of([(bytes(frame.payload[:length]), codec)])
        assert frames.is_sound(image.nbytes)
        assert next(decoded_frames(frames, image.nbytes)).tobytes() == image.tobytes()
    return length >= 0


@pytest.mark.parametrize(
    "before, after, dtype",
    [
        ((), (), np.uint8),
        ((), (), np.uint16),
        ((), (3,), np.uint8),
        ((), (4,), np.int8),
        ((3,), (), np.uint8),
        ((), (3,), np.int16),
        ((2,), (5,), np.uint8),
    ],
)
def test_any_image_comes_back_from_both_codecs(before, after, dtype):
    random, fitted = np.random.default_rng(0), collections.Counter()
    for _ in range(150):
        shape = (*before, random.integers(12, 130), random.integers(17, 100), *after)
        size = int(np.prod(shape))

        def patchy(base, size=size):
            """Returns stretches that are the base, repeat themselves, or add noise of any width."""
            pixels = base.copy()
            for start, length in random.integers(0, size, (random.integers(12), 2)):
                part = pixels[start : start + length // 3]
                reach = 1 << random.integers(8 * pixels.itemsize)
                noise = random.integers(-reach, reach, len(part) or 1).astype(dtype)
                period = random.choice([len(noise), random.integers(1, 200)])
                part[:] = part * random.integers(2) + np.resize(noise[:period], len(part))
            return pixels

        pixels, spec = np.zeros(size, dtype), ArraySpec(shape, dtype)
        writer, frame = DictionaryWriter(spec.nbytes, 3), StagedFrame.blank(spec.nbytes)
        writer.runs.search_frames_too()
        for _ in range(random.integers(1, 4)):
            frame.data[:] = (pixels := patchy(pixels)).tobytes()
            writer.add_reference(frame)
        pixels = patchy(pixels)
        fitted["runs"] += round_trip(writer.runs, writer.runs.codec, writer, pixels)
        if predictor := Predictor.of(spec):
            codec = predictor.codec(writer.dictionary)
            fitted["differences"] += round_trip(predictor, codec, writer, pixels)
    assert min(fitted["runs"], fitted["differences"]) > 100


def test_a_processor_without_wide_vectors_decodes_the_same():
    code = """
        import numpy as np
        from tests.core.codecs import test_pictures as tests
        for after, dtype in (((3,), np.uint8), ((), np.uint16)):
            tests.test_any_image_comes_back_from_both_codecs((), after, dtype)
    """
    run_python(code, NUMBA_CPU_NAME="generic")


@pytest.mark.parametrize(
    "name, arranged",
    [
        ("rgb", lambda images: images),
        ("rgb", lambda images: np.concatenate([images[:-2], images[1:-1], images[2:]], -1)),
        ("rgb planes", lambda images: np.moveaxis(images, -1, 1)),
        ("grey", lambda images: images[..., 1]),
        ("16-bit", lambda images: images[..., 1].astype(np.uint16) + 1000),
    ],
)
def test_a_camera_gets_differences_which_need_no_python(colour_screens, name, arranged):
    steps = arranged(filmed(colour_screens))
    buffer = filled(ReplayBuffer(spec_like(steps[0]), 99), steps)
    codecs = codecs_of(buffer)
    assert set(codecs) == {"runs", f"differences, {name}"} and codecs["runs"] < 12
    assert_same(everything(buffer), steps)
    check(buffer)


def test_tiles_are_copied_from_earlier_in_their_frame(colour_screens):
    steps = tiled(colour_screens, 200)
    buffer = filled(ReplayBuffer(spec_like(steps[0]), 999), steps)
    assert codecs_of(buffer)["runs"] > 190
    assert len(snapshot_of(buffer)) < steps.nbytes / 4
    assert_same(everything(buffer), steps)


@pytest.mark.parametrize("max_bytes", [None, 3_000_000])
def test_codecs_that_share_a_dictionary_are_saved_and_sent_with_one_copy(colour_screens, max_bytes):
    steps = filmed(colour_screens)
    spec = spec_like(steps[0])
    direct = filled(ReplayBuffer(spec, 99), steps)
    sent = ReplayBuffer(spec, 99, max_bytes=max_bytes)
    with ActorHub(sent) as hub, pickle.loads(pickle.dumps(hub.writer())) as writer:
        filled(writer, steps)
    restore(restored := ReplayBuffer(spec, 99), snapshot_of(direct))
    for buffer in (sent, restored):
        assert_same(everything(buffer), steps)
        assert codecs_of(buffer)["differences, rgb"] > 40
        codecs = buffer._core.gate.state.store.frames._tables.codecs
        assert len({codec.dictionary for codec in codecs if codec.dictionary}) == 1
        check(buffer)


def test_a_dictionary_that_few_frames_hold_is_let_go_by_both_its_codecs(colour_screens):
    steps = filmed(colour_screens)
    buffer = ReplayBuffer(spec_like(steps[0]), 60)
    restore(buffer, snapshot_of(filled(ReplayBuffer(spec_like(steps[0]), 60), steps)))
    frames = buffer._core.gate.state.store.frames
    ((dictionary, users, _),) = frames.closed_dictionaries()
    assert users == 60
    frames.retire(dictionary)
    assert not frames.closed_dictionaries()
    assert_same(everything(buffer), steps)
    check(buffer)


def test_a_frame_buffer_predicts_images_too(colour_screens):
    images, frames = filmed(colour_screens), FrameBuffer()
    handles = [frames.add_frame(image) for image in images]
    assert len(frames.serialize()) < 0.7 * images.nbytes
    assert_same(np.stack([frames.decompress([handle]) for handle in handles]), images)


def test_a_chunk_cannot_pass_an_image_off_as_a_stored_plane(colour_screens):
    image = filmed(colour_screens, 1)[0]
    grey = image[..., :1].repeat(3, -1)
    buffer = filled(ReplayBuffer(spec_like(image), 9), [grey])
    encoder = ChunkEncoder(buffer._core.options)
    encoder.add([image])
    chunk, own = encoder.take(), xxh3_128_digest(image)
    assert own in chunk
    forged = chunk.replace(own, xxh3_128_digest(image[..., 0].copy()))
    buffer._core.add_encoded(0, ChunkDecoder(buffer._core.options).decode(forged))
    assert_same(everything(buffer), np.stack([grey, image]))
    check(buffer)
