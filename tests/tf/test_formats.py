"""Every released format still opens whole.

For a new version, add a folder with `python -m tests.tf.test_formats`. Never rewrite an old one.
"""

import hashlib
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import replay_tf
from replay_tf import ArraySpec, FrameBuffer, NStep, Prioritized, ReplayBuffer, Window
from replay_tf.core.codecs.choice import WITH_DICTIONARIES
from replay_tf.core.codecs.jpeg.files import JpegFiles
from replay_tf.core.codecs.palettes.codec import WITH_PALETTES
from replay_tf.core.codecs.palettes.palette import FORMATS
from replay_tf.core.snapshots.stream import VERSION
from tests.formats.buffers import stretches
from tests.helpers import (
    INT,
    STACK,
    assert_same,
    check,
    colour_sliding,
    episode,
    everything,
    mapped,
    restore,
    sliding,
    snapshot_of,
    stack,
    stacked,
    tinted,
    trajectory_spec,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPEC = trajectory_spec({"screen": STACK, "radar": ArraySpec((32, 32), np.uint8)})
COLOUR_SPEC = {"judged": ArraySpec((24, 24, 6), np.uint8), "said": ArraySpec((8, 24, 24), np.uint8)}


def empty():
    return ReplayBuffer(SPEC, 16, num_streams=2, sampler=Prioritized(0.5, 1), seed=3)


def example():
    """Returns a buffer that has wrapped, and holds frames as copy runs, as zstd and raw."""
    buffer = empty()
    for t, one in enumerate(episode([1, 2, 3]) * 5):
        noise = np.frombuffer(hashlib.shake_128(bytes([t])).digest(1024), np.uint8)
        radar = (noise & (15, 255)[t % 2]).reshape(32, 32)
        seen = {"screen": sliding(t), "radar": radar}
        buffer.add_batch(one._replace(observation=seen), stream=t // 4 % 2, priorities=t + 1)
    return buffer


def jpeg_example():
    """Returns a buffer with a dataset's JPEG of each kind, and then one of the lossy codec."""
    buffer = ReplayBuffer(STACK, 3, codec=replay_tf.Jpeg(95), seed=0)
    for t, like_pillow in enumerate([False, True]):
        files = np.array([tf.io.encode_jpeg(tinted(t)).numpy()], object)
        buffer._core.extend([JpegFiles(files, STACK.shape, like_pillow)])
    buffer.add_batch(tinted(2))
    return buffer


def empty_colour():
    return ReplayBuffer(COLOUR_SPEC, 6, frames={"said": (0, 4)})


def colour_example():
    """Returns a buffer whose leaf with an inferred axis holds colour images, and then planes."""
    buffer = empty_colour()
    for t in range(8):
        judged = colour_sliding(t) if t < 5 else stack(*range(t, t + 6))
        said = np.moveaxis(stack(*range(4 * t, 4 * t + 8)), -1, 0)
        buffer.add_batch({"judged": judged, "said": said})
    return buffer


def picture_example():
    """Returns a buffer with every kind of differences, and runs from earlier in a frame."""
    shapes = {"grey": (20, 40), "rgb": (20, 40, 3), "rgba": (20, 40, 4), "planes": (3, 21, 40)}
    spec = {name: ArraySpec(shape, np.uint8) for name, shape in shapes.items()}
    spec |= {"depth": ArraySpec((20, 40), np.uint16), "tiles": ArraySpec((22, 40, 3), np.uint8)}
    buffer = ReplayBuffer(spec, 4, frames="whole")
    for t in range(12):
        noise = np.frombuffer(hashlib.shake_128(bytes([t])).digest(4000), np.uint8)
        pixels = {name: noise & 7 if name != "tiles" else noise[:21] for name in spec}
        buffer.add_batch(
            {
                name: np.resize(pixels[name], one.shape).astype(one.dtype)
                for name, one in spec.items()
            }
        )
    return buffer


def palette_example():
    """Returns a buffer with every format of palette, and codes in every codec.

    No two of its leaves have one size.
    """
    numbers = [
        (shape, dtype)
        for shape in [(14, 40), (15, 40, 3), (3, 17, 40)]
        for dtype in (np.float16, np.float32, np.float64)
    ]
    numbers += [((13, 40, 4), np.float32), ((1030,), np.int32), ((1040,), np.int32)]
    spec = [ArraySpec(*one) for one in numbers]
    colours = [ArraySpec((19, 40, 3), np.uint8), ArraySpec((3, 21, 40), np.uint8)]
    buffer = ReplayBuffer((*spec, *colours), 5, frames="whole")
    for t in range(20):
        noise = np.frombuffer(hashlib.shake_128(bytes([t])).digest(2080), np.uint8)
        step = [np.resize(noise & 7, one.shape).astype(one.dtype) for one in spec]
        step[-1] = noise[:1040].astype(np.int32)  # Its codes stay raw.
        pixels = noise[:840, None] % 8 * np.array([30, 7, 19], np.uint8)
        step += [pixels[:760].reshape(19, 40, 3), pixels.T.reshape(3, 21, 40)]
        buffer.add_batch(tuple(step))
    return buffer


def string_example():
    buffer = ReplayBuffer({"a": ArraySpec((2,), bytes), "b": ArraySpec((300,), np.float32)}, 3)
    for t in range(4):
        buffer.add_batch({"a": [bytes(t - 1 if t else 9), "ü"], "b": np.full(300, t // 2)})
    return buffer


def empty_with_directory(directory):
    return ReplayBuffer(ArraySpec((32, 32), np.uint8), 8, max_bytes=1 << 17, directory=directory)


def directory_example(directory):
    """Returns a buffer that has wrapped. Its small budget makes small pages, the last one open."""
    buffer = empty_with_directory(directory)
    for t in range(11):
        noise = np.frombuffer(hashlib.shake_128(bytes([t])).digest(1024), np.uint8)
        buffer.add_batch((noise & (15, 255)[t % 2]).reshape(32, 32))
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


def test_colour_images_open_whole(tmp_path):
    colour_example().save(tmp_path / "colour.replay")
    for path in (tmp_path / "colour.replay", *FIXTURES.glob("format_*/colour.replay")):
        for buffer in (ReplayBuffer.load(path), restore(empty_colour(), path.read_bytes())):
            check(buffer)
            assert_same(everything(buffer), everything(colour_example()))
            assert buffer._core.layout.frames_argument() == {"judged": None, "said": (0, 4)}


def test_the_first_formats_wide_vectors_open_whole_and_are_shared_in_place():
    spec = {"a": INT, "b": ArraySpec((300,), np.float32), "c": ArraySpec((32, 32), np.uint8)}
    path, restored = FIXTURES / "format_1" / "vectors.replay", ReplayBuffer(spec, 4, num_streams=2)
    steps = [
        {
            "a": np.int32(t),
            "b": np.full(300, t // 3, np.float32),
            "c": np.full((32, 32), t, np.uint8),
        }
        for t in (2, 4, 1, 3)
    ]
    for buffer in (ReplayBuffer.load(path), restore(restored, path.read_bytes())):
        check(buffer)
        assert_same(everything(buffer), stacked(steps))
        assert buffer.starts().tolist() == [2, 4, 1, 3]
    assert restored.stats().unique_frames == 4 + 2


def test_a_full_budget_keeps_every_step_though_sharing_costs_room():
    spec, budget = ArraySpec((260,), np.float32), 8 << 20
    vectors = np.random.default_rng(0).random((10_001, 260), np.float32)
    saved = ReplayBuffer(spec, 10**5, frames="column", max_bytes=budget)  # As format 1 has them.
    saved.extend(vectors[:-1])
    buffer = restore(ReplayBuffer(spec, 10**5, max_bytes=budget), snapshot_of(saved))
    buffer.sample(1, Window(2))
    assert_same(everything(buffer), everything(saved))
    buffer.add_batch(vectors[-1])
    assert buffer.stats().bytes_used <= budget and len(buffer) > 0.9 * len(saved)
    assert_same(everything(buffer), vectors[-len(buffer) :])
    check(buffer)
    smaller = restore(ReplayBuffer(spec, 10**5, max_bytes=budget - 1), snapshot_of(saved))
    assert smaller.stats().bytes_used < budget


@pytest.mark.parametrize("version", range(2, VERSION + 1))
def test_strings_and_shared_vectors_open_whole(version):
    buffer = ReplayBuffer.load(FIXTURES / f"format_{version}" / "strings.replay")
    check(buffer)
    assert_same(everything(buffer), everything(string_example()))
    assert buffer.stats().unique_frames == 4 + 2


@pytest.mark.parametrize("version", range(2, VERSION + 1))
def test_a_checkpoint_with_a_directory_opens_whole(tmp_path, version):
    shutil.copytree(FIXTURES / f"format_{version}" / "directory", tmp_path, dirs_exist_ok=True)
    restored = empty_with_directory(tmp_path / "frames")
    tf.train.Checkpoint(replay=restored).read(str(tmp_path / "ckpt")).assert_consumed()
    check(restored)
    assert_same(everything(restored), everything(directory_example(None)))
    assert 0 < restored.stats().bytes_on_disk < 8 * 1024


def test_a_checkpoint_of_format_2_keeps_its_pages_until_its_note_is_deleted(tmp_path, caplog):
    shutil.copytree(FIXTURES / "format_2" / "directory", tmp_path, dirs_exist_ok=True)
    (old_page,) = (tmp_path / "frames").glob("*.page")
    for _ in range(2):
        with empty_with_directory(tmp_path / "frames") as buffer:
            checkpoint = tf.train.Checkpoint(replay=buffer)
            checkpoint.read(str(tmp_path / "ckpt")).assert_consumed()
            assert_same(everything(buffer), everything(directory_example(None)))
            for _ in range(8):
                checkpoint.write(str(tmp_path / "later"))
                buffer.clear()
    (note,) = (tmp_path / "frames").glob("*.keep")
    assert caplog.text.count(f"They stay until you delete {note}") == 1
    assert old_page.stat().st_mode & 0o222 == 0
    note.unlink()
    checkpoint.write(str(tmp_path / "later"))
    assert not old_page.exists()


@pytest.mark.parametrize("version", range(2, VERSION + 1))
def test_pictures_open_whole(version):
    buffer = ReplayBuffer.load(FIXTURES / f"format_{version}" / "pictures.replay")
    check(buffer)
    assert_same(everything(buffer), everything(picture_example()))
    assert {codec.name for codec in buffer._core.gate.state.store.frames._tables.codecs} >= {
        *WITH_DICTIONARIES
    }


@pytest.mark.parametrize("version", range(3, VERSION + 1))
def test_palettes_open_whole(version):
    buffer = ReplayBuffer.load(FIXTURES / f"format_{version}" / "palettes.replay")
    check(buffer)
    assert_same(everything(buffer), everything(palette_example()))
    codecs = buffer._core.gate.state.store.frames._tables.codecs
    assert {codec.name for codec in codecs} >= {*WITH_PALETTES}
    palettes = [codec.dictionary.palette for codec in codecs if codec.dictionary]
    assert {palette.format.name for palette in palettes if palette} == {*FORMATS}


@pytest.mark.parametrize("version", range(3, VERSION + 1))
@pytest.mark.parametrize("memory_map", [False, True])
def test_jpegs_open_whole(version, memory_map):
    path = FIXTURES / f"format_{version}" / "jpegs.replay"
    buffer = ReplayBuffer.load(path, memory_map=memory_map)
    check(buffer)
    files = re.findall(b"(?s)\xff\xd8\xff.*?\xff\xd9", path.read_bytes())
    methods = ["INTEGER_FAST", "INTEGER_ACCURATE", "INTEGER_ACCURATE"]
    decoded = [
        tf.io.decode_jpeg(one, dct_method=how) for one, how in zip(files, methods, strict=True)
    ]
    assert_same(everything(buffer), np.stack(decoded))
    assert (
        np.abs(everything(buffer) - np.stack([tinted(t) for t in range(3)]).astype(int)).mean() < 4
    )


def test_the_first_format_goes_on_in_colour():
    path = FIXTURES / "format_1" / "buffer.replay"
    said = ReplayBuffer(SPEC, 16, num_streams=2, frames={"observation/screen": (-1, 3)})
    for buffer in (ReplayBuffer.load(path), restore(said, path.read_bytes())):
        last = mapped(lambda leaf: leaf[-1], everything(buffer))
        new = last._replace(observation={**last.observation, "screen": tinted(0)})
        (key,) = buffer.add_batch(new, stream=1)
        assert_same(buffer.get([key - 2], Window(2))[0], stacked([stacked([last, new])]))
        assert buffer.stats().frame_references == 4 * len(buffer) - 2
        check(buffer)


if __name__ == "__main__":
    target = FIXTURES / f"format_{VERSION}"
    target.mkdir()
    example().save(target / "buffer.replay")
    colour_example().save(target / "colour.replay")
    picture_example().save(target / "pictures.replay")
    palette_example().save(target / "palettes.replay")
    jpeg_example().save(target / "jpegs.replay")
    string_example().save(target / "strings.replay")
    replay_tf.export_dataset(stretches(), target / "exported")
    saved = dict(zip(("frames", "handles"), frames()), replay=example())
    tf.train.Checkpoint(**saved).write(str(target / "ckpt"))
    with tempfile.TemporaryDirectory() as scratch:  # A checkpoint names its directory.
        with directory_example(f"{scratch}/frames") as buffer:
            tf.train.Checkpoint(replay=buffer).write(f"{scratch}/ckpt")
        shutil.copytree(scratch, target / "directory")
