"""Images with few distinct values: floats that are scaled bytes, and paletted colours."""

import contextlib
import copy
import json
import pickle

import ml_dtypes
import numpy as np
import pytest

from replay_tf import ActorHub, FrameBuffer, ReplayBuffer, ReplayError, SnapshotError
from replay_tf.actors.chunks import ChunkDecoder, ChunkEncoder
from replay_tf.cli.main import main
from replay_tf.core.codecs import packing, zstd
from replay_tf.core.codecs.choice import CodecChoice
from replay_tf.core.codecs.codec import StagedFrame
from replay_tf.core.codecs.decoding import decoded_frames
from replay_tf.core.codecs.encoder import FrameEncoder
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.snapshots.saving import MALFORMED, as_bytes
from tests.core.codecs.test_pictures import codecs_of, filmed
from tests.core.test_interruptions import failing_at_line
from tests.helpers import (
    assert_same,
    check,
    everything,
    filled,
    restore,
    run_python,
    snapshot_of,
    spec_like,
    stacked,
)
from tests.reverb import parts as reverb_parts

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def scaled(images):
    return images.astype(np.float32) / 255


def channels_first(images):
    return np.moveaxis(images, -1, 1)


def holding(steps, **options):
    return filled(ReplayBuffer(spec_like(steps[0]), len(steps), **options), steps)


def assert_holds(buffer, steps):
    """Asserts that the buffer holds these steps, bit for bit."""
    found = everything(buffer)
    assert (found.dtype, found.shape) == (steps.dtype, steps.shape)
    assert found.tobytes() == steps.tobytes()
    check(buffer)


def paletted_share(buffer):
    codecs = codecs_of(buffer)
    return sum(count for name, count in codecs.items() if "palette" in name) / codecs.total()


@pytest.fixture(scope="module")
def camera(colour_screens):
    return filmed(colour_screens, 200)


@pytest.fixture(scope="module")
def shades(colour_screens):
    return filmed(colour_screens, 400)[..., 1]


def painted(shades):
    """Returns grey images as a renderer with 256 colours would draw them."""
    ramp = np.arange(256)[:, None]
    colours = ramp * [0.9, 1, 0.6] + ramp % 3 * [6, 0, -12]
    return colours.clip(0, 255).astype(np.uint8)[shades]


@pytest.mark.parametrize("arranged", [np.asarray, channels_first, lambda images: images[..., 1]])
@pytest.mark.parametrize(
    "converted",
    [
        scaled,
        lambda images: images.astype(np.float32) / 127.5 - 1,
        lambda images: images.astype(np.float32) * np.float32(1 / 255),
        lambda images: ((images / 255 - MEAN) / DEVIATION).astype(np.float32),
        lambda images: scaled(images).astype(np.float16),
        lambda images: scaled(images).astype(ml_dtypes.bfloat16),
        lambda images: images / 255,
        lambda images: images.astype(np.int32) - 128,
    ],
)
def test_scaled_bytes_take_about_as_much_as_the_bytes(camera, converted, arranged):
    steps = arranged(converted(camera))
    buffer = holding(steps)
    assert paletted_share(buffer) == 1
    assert buffer.stats().bytes_used < 1.1 * holding(arranged(camera)).stats().bytes_used
    assert_holds(buffer, steps)


def test_scaled_stacks_of_a_game_take_about_as_much_as_the_bytes(seaquest):
    stacks = np.stack([step.observation for step in seaquest])
    buffer = holding(scaled(stacks))
    assert buffer.stats().bytes_used < 1.02 * holding(stacks).stats().bytes_used
    assert_holds(buffer, scaled(stacks))


def test_codes_are_put_in_order_after_a_start_that_hid_the_values_spacing(camera):
    images = np.concatenate([camera[:1] * 0, camera[1:3] // 64 * 64, camera[3:]])
    buffer = holding(scaled(images))
    assert paletted_share(buffer) == 1
    assert buffer.stats().bytes_used < 1.15 * holding(images).stats().bytes_used
    assert_holds(buffer, scaled(images))


@pytest.mark.parametrize(
    "arranged",
    [np.asarray, channels_first, lambda images: np.insert(images, 3, 255, axis=-1)],
)
def test_paletted_colours_take_about_as_much_as_one_channel(shades, arranged):
    steps = arranged(painted(shades))
    buffer = holding(steps, frames="whole")
    assert paletted_share(buffer) > 0.9
    assert buffer.stats().bytes_used < 1.15 * holding(shades).stats().bytes_used
    assert_holds(buffer, steps)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_any_bits_come_back(dtype):
    random, width = np.random.default_rng(0), np.dtype(dtype).itemsize
    special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan], dtype).view(f"u{width}")
    others = np.frombuffer(random.bytes(200 * width), special.dtype)
    subnormal = np.arange(1, 4, dtype=special.dtype)
    bits = np.concatenate([special, special[2] + subnormal, subnormal, others])  # NaNs, too.
    picks = [random.integers(min(2 + 8 * step, len(bits)), size=(29, 37)) for step in range(40)]
    steps = bits[np.stack(picks)].view(dtype)
    buffer = holding(steps)
    assert paletted_share(buffer) == 1
    assert_holds(buffer, steps)


def test_a_stream_that_changes_kind_stays_exact_and_gets_a_palette_again():
    random = np.random.default_rng(0)
    full = scaled(random.integers(256, size=(20, 40, 40)))
    full[10, 7, 7] = 0.5  # A 257th value.
    noise = random.random((100, 40, 40), np.float32)
    other = scaled(random.integers(200, size=(200, 40, 40))) + 2
    steps = np.concatenate([full, noise, other])
    buffer = holding(steps)
    assert paletted_share(buffer) > 0.4
    assert_holds(buffer, steps)


def test_a_leaf_of_real_floats_leaves_another_of_its_size_the_palette(camera):
    images = scaled(camera[..., 1])
    depths = images + np.random.default_rng(0).random(images.shape, np.float32)
    steps = np.stack([images, depths], axis=1)
    buffer = holding(steps)
    assert paletted_share(buffer) > 0.45
    assert_holds(buffer, steps)


def test_a_game_in_planes_gets_a_palette_where_its_runs_are_many(colour_screens):
    screens = np.stack(colour_screens[::32]).repeat(2, axis=1).repeat(2, axis=2)
    steps = np.ascontiguousarray(channels_first(screens))
    buffer = holding(steps)
    assert paletted_share(buffer) > 0.5
    assert_holds(buffer, steps)


def test_ordinary_images_get_no_palette(camera, colour_screens):
    noise = np.random.default_rng(0).random((50, 40, 40), np.float32)
    for steps in (camera, colour_screens[:300], noise):
        assert paletted_share(holding(steps)) == 0


@pytest.mark.parametrize("max_bytes", [None, 4_000_000])
def test_values_that_come_late_travel_in_chunks_and_snapshots(camera, max_bytes):
    steps = scaled(np.minimum(camera, np.arange(50, 250, dtype=np.uint8)[:, None, None, None]))
    buffer = ReplayBuffer(spec_like(steps[0]), 200, max_bytes=max_bytes)
    with ActorHub(buffer) as hub, pickle.loads(pickle.dumps(hub.writer())) as writer:
        for start in range(0, 200, 20):
            filled(writer, steps[start : start + 20]).flush()
    assert writer.bytes_sent < steps.nbytes / 5
    for one in (buffer, copy.deepcopy(buffer)):
        assert paletted_share(one) == 1
        assert_holds(one, steps)


def test_a_restored_dictionary_is_let_go_and_its_frames_get_a_new_palette(camera):
    steps = scaled(camera[:60])
    buffer = restore(ReplayBuffer(spec_like(steps[0]), 60), snapshot_of(holding(steps)))
    frames = buffer._core.gate.state.store.frames
    ((dictionary, _, _),) = frames.closed_dictionaries()
    frames.retire(dictionary)
    assert not frames.closed_dictionaries() and paletted_share(buffer) == 1
    assert_holds(buffer, steps)


def test_a_budget_a_directory_and_updates_work_with_a_palette(camera, tmp_path):
    steps, budget = scaled(camera), 1_000_000
    with holding(steps, max_bytes=budget, directory=tmp_path) as buffer:
        stats = buffer.stats()
        assert stats.bytes_on_disk and stats.bytes_used <= budget
        assert len(buffer) > 0.8 * len(holding(camera, max_bytes=budget))
        steps[-2:] = steps[0] * np.float32(0.999), steps[5]
        buffer.update([198, 199], {"": steps[-2:]})
        assert_holds(buffer, steps[-len(buffer) :])


def test_a_frame_buffer_has_palettes_too(camera):
    images, frames = scaled(camera[:60]), FrameBuffer()
    handles = [frames.add_frame(image) for image in images]
    assert len(frames.serialize()) < images.nbytes / 5
    assert np.stack([frames.decompress([one]) for one in handles]).tobytes() == images.tobytes()


def test_the_stand_in_for_reverb_has_palettes_too(camera):
    images, (server, client) = scaled(camera[:60]), reverb_parts.served()
    with client.trajectory_writer(1) as writer:
        for t, image in enumerate(images):
            writer.append({"image": image, "t": t})
            writer.create_item("t", 1.0, reverb_parts.last(writer, 1))
    saved = reverb_parts.snapshot_of(server)
    assert len(saved) < images.nbytes / 5
    reverb_parts.restore(server, saved)
    for _, (found, times) in client.sample("t", 30, emit_timesteps=False):
        assert found.tobytes() == images[times].tobytes()


def test_a_saved_palette_can_be_inspected(camera, tmp_path, capsys):
    holding(scaled(camera[:20])).save(tmp_path / "file")
    assert main(["inspect", str(tmp_path / "file"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["unique_frames"] == 20


def test_an_add_that_is_interrupted_while_values_get_codes_harms_no_frame():
    random = np.random.default_rng(0)
    levels = np.arange(2, 257)[:, None, None]
    images = scaled(random.permutation(256)[random.integers(levels, size=(255, 32, 32))])
    buffer = holding(images[:1].repeat(600, axis=0))
    for image in images:
        with failing_at_line(random.integers(1500), KeyboardInterrupt):
            buffer.add_batch(image)
        buffer.add_batch(image)
        assert everything(buffer)[-1].tobytes() == image.tobytes()
    assert {one.tobytes() for one in everything(buffer)} == {one.tobytes() for one in images}
    check(buffer)


def test_codes_in_zstd_go_through_python_where_its_library_is_not_found(monkeypatch):
    monkeypatch.setattr(zstd, "is_linked", lambda: False)
    steps = scaled(np.random.default_rng(0).integers(8, size=(30, 2000)))
    buffer = holding(steps)
    assert codecs_of(buffer)["palette, zstd"] > 15
    assert_holds(copy.deepcopy(buffer), steps)


def test_processors_without_wide_vectors_decode_the_same(tmp_path):
    code = """
        import numpy as np
        from replay_tf.core.codecs.palettes import kernels as palette_kernels
        from replay_tf.core.codecs.palettes.palette import FORMATS, Palette
        from replay_tf.core.jit.decorators import kernel
        random = np.random.default_rng(0)
        for name in ("rgb", "rgb planes", "32 bits in channels"):
            entries = Palette(format := FORMATS[name]).entries
            entries[:] = random.integers(1 << 24, size=entries.shape)
            codes = random.integers(256, size=999, dtype=np.uint8)
            addresses = np.array([0, 0, entries.ctypes.data], np.int64).view(np.uint8)
            frame = np.zeros(999 * format.width, np.uint8)
            kernel(palette_kernels.decoder(format))(codes, addresses, frame, len(frame))
            values = entries[np.arange(999) % format.tables, codes].view(np.uint8).reshape(999, -1)
            values = values[:, : format.width]
            assert frame.tobytes() == (values.T if format.is_split else values).tobytes()
    """
    run_python(code, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))


def messages(images):
    """Yields a message for each image, as a Ray shard would pack it, with all of its dictionary."""
    encoder, frame = FrameEncoder(CodecChoice("auto")), StagedFrame.blank(images[0].nbytes)
    encoder.expect(spec_like(images[0]))
    for image in images:
        frame.data[:] = image.tobytes()
        _, length, codec = encoder.encode(frame)
        codecs, parts = packing.pack(Payloads.of([(bytes(frame.payload[:length]), codec)]), {})
        yield codecs, 1, b"".join(as_bytes(chunk) for part in parts for chunk in part.chunks)


def test_an_older_message_takes_no_values_from_a_newer_one(camera):
    images, held = scaled(np.stack([camera[0] // 2, camera[1]])), {}
    named = CodecChoice("auto").named
    newest_first = [
        packing.unpack_message(*message, named, held) for message in [*messages(images)][::-1]
    ]
    assert len(held) == 1
    for frames, image in zip(newest_first, images[::-1]):
        assert next(decoded_frames(frames, image.nbytes)).tobytes() == image.tobytes()


@pytest.mark.parametrize(
    "change",
    [
        {"palette": "no such format"},
        {"palette": ["32 bits"]},
        {"palette": "64 bits in channels"},
        {"codec": "runs"},  # It would give codes, where the store expects values.
        {"codec": "palette, snappy"},
    ],
)
def test_a_description_that_does_not_fit_its_palette_is_refused(camera, change):
    ((codecs, count, data),) = messages(scaled(camera[:1]))
    codecs[1].update(change)
    with pytest.raises((SnapshotError, *MALFORMED)):
        packing.unpack_message(codecs, count, data, CodecChoice("auto").named, {})


def test_a_palette_is_sound_only_for_frames_of_its_own_size(camera):
    image = scaled(camera[0])
    (message,) = messages([image])
    frames = packing.unpack_message(*message, CodecChoice("auto").named, {})
    sizes = image.nbytes, image.nbytes // 4, image.nbytes + 1
    assert [frames.is_sound(size) for size in sizes] == [True, False, False]


def test_a_chunk_of_wider_values_than_the_buffers_is_refused(camera):
    sender, receiver = (
        ReplayBuffer(spec_like(camera[0].astype(dtype)), 9)._core.options
        for dtype in (np.float64, np.float32)
    )
    encoder = ChunkEncoder(sender)
    encoder.add([camera[0] / 255])
    with pytest.raises(ReplayError, match="does not fit its frame"):
        ChunkDecoder(receiver).decode(encoder.take())


def test_no_damaged_chunk_changes_the_frames_that_are_stored(camera):
    steps = scaled(camera[:11, :32, :32])
    for at in range(0, 1000, 7):
        buffer = ReplayBuffer(spec_like(steps[0]), 20)
        encoder, decoder = ChunkEncoder(buffer._core.options), ChunkDecoder(buffer._core.options)
        for step in steps[:10]:
            encoder.add([step])
        buffer._core.add_encoded(0, decoder.decode(encoder.take()))
        encoder.add([steps[10]])
        chunk = bytearray(encoder.take())
        chunk[at % len(chunk)] ^= 4
        with contextlib.suppress(ReplayError):
            decoder.decode(bytes(chunk))
        assert_holds(buffer, steps[:10])


def test_each_episode_with_a_scale_of_its_own_soon_gets_a_palette():
    images = np.random.default_rng(0).integers(0, 256, (8, 500, 32, 32), np.uint8)
    steps = np.concatenate([scaled(own) * np.float32(1 + at / 7) for at, own in enumerate(images)])
    assert paletted_share(holding(steps)) > 0.8


def test_floats_get_a_palette_soon_after_noise(camera):
    noise = np.random.default_rng(0).random((1400, 32, 32, 3), np.float32)
    images = np.concatenate([np.roll(camera[:, :32, :32], shift, 1) for shift in range(5)])
    assert paletted_share(holding(np.concatenate([noise, scaled(images)]))) > 0.3


def test_floats_get_a_palette_beside_bytes_of_the_same_size():
    images = np.random.default_rng(0).integers(0, 256, (200, 64, 64), np.uint8)
    steps = [{"a": scaled(image[:32, :32]), "b": image} for image in images]
    buffer = filled(ReplayBuffer(spec_like(steps[0]), len(steps)), steps)
    assert paletted_share(buffer) > 0.4
    assert_same(everything(buffer), stacked(steps))
