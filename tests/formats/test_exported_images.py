"""Tests that an export has the JPEGs that a buffer holds, and that they load exactly."""

import numpy as np
import pytest

from replay_tf import ArraySpec, Jpeg, ReplayBuffer, export_dataset, load_dataset
from replay_tf.core.buffer import buffer_of
from replay_tf.core.codecs.jpeg.files import JpegFiles, is_jpeg
from replay_tf.formats import reader
from tests.formats import buffers
from tests.formats.parts import exported_files, picture
from tests.formats.rlds_files import image_file, write_cameras
from tests.helpers import FLOAT, INT, assert_same, episode, everything, filled, trajectory_spec


def export_twice(buffer, folder, **options):
    """Exports to `folder / "out"`, and checks that this loads exactly and exports the same."""
    export_dataset(buffer, folder / "out")
    loaded = load_dataset(folder / "out", **options)
    assert_same(everything(loaded), everything(buffer))
    export_dataset(loaded, folder / "again")
    first, second = (
        next((folder / name).glob("*.tfrecord-*")).read_bytes() for name in ("out", "again")
    )
    assert first == second
    return folder / "out"


def test_a_dataset_s_jpegs_are_written_as_they_are_and_not_decoded(tmp_path):
    undecodable = image_file(9).replace(b"\xff\xdb", b"\xff\xe5")
    files = [image_file(0), undecodable, image_file(0), image_file(1, (32, 32))]
    buffer = load_dataset(write_cameras(tmp_path / "set", [files[:3], files[3:]]))
    buffer.save(tmp_path / "saved")
    mapped = ReplayBuffer.load(tmp_path / "saved", memory_map=True)
    for name, source in {"memory": buffer, "mapped": mapped}.items():
        export_dataset(source, tmp_path / name)
        assert exported_files(tmp_path / name, "steps/observation/camera") == files


def test_the_jpeg_codec_s_files_are_written_where_they_hold_whole_images(tmp_path):
    folder = export_twice(buffers.jpegs(), tmp_path)
    for key, expected in {
        "colour": [True] * 5,
        "pair": [False] * 5,
        "grey": [True, False, True, True, True],
        "one": [True, False, True, True, True],
        "stack": [False] * 5,
        "planes": [False] * 5,
    }.items():
        assert list(map(is_jpeg, exported_files(folder, f"steps/observation/{key}"))) == expected


@pytest.mark.parametrize("block_bytes", [reader.BLOCK_BYTES, 1])
@pytest.mark.parametrize("shape", [(32, 32, 3), (32, 32)])
def test_a_leaf_may_mix_pixels_and_both_kinds_of_jpeg(tmp_path, monkeypatch, block_bytes, shape):
    monkeypatch.setattr(reader, "BLOCK_BYTES", block_bytes)
    spec = dict(action=INT, discount=FLOAT, observation=ArraySpec(shape, np.uint8), reward=FLOAT)
    buffer = ReplayBuffer({**spec, "step_type": INT}, 99)
    random = np.random.default_rng(len(shape))
    first_kind = len(shape) == 3  # A kind is a JPEG's `like_pillow`, or None for pixels.
    kinds = [None, first_kind, *random.choice([None, False, True], 30)]
    files = [image_file(number, shape) for number in range(len(kinds))]
    for file, kind in zip(files, kinds):
        images = JpegFiles(np.array([file], object), shape, bool(kind))
        seen = np.asarray(images) if kind is None else images
        buffer_of(buffer).extend([[0], [1], seen, [0], [random.choice([1, 1, 1, 2])]], 0)
    written = exported_files(export_twice(buffer, tmp_path), "steps/observation")
    kept = [file if kind == first_kind else b"\x89PNG" for file, kind in zip(files, kinds)]
    assert [file if is_jpeg(file) else file[:4] for file in written] == kept


@pytest.mark.parametrize("options", [{"frames": -1}, {"history": 2}])
def test_jpegs_that_are_only_a_part_of_a_leaf_are_written_as_pixels(tmp_path, options):
    spec = trajectory_spec(ArraySpec((64, 48, 3), np.uint8))
    buffer = ReplayBuffer(spec, 9, codec=Jpeg(), **options)
    steps = episode([1, 2])
    filled(buffer, [one._replace(observation=picture(1, (64, 48, 3)) // 32) for one in steps])
    folder = export_twice(buffer, tmp_path, history=options.get("history"))
    assert list(map(is_jpeg, exported_files(folder, "steps/observation"))) == [False] * 3
