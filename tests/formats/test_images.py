"""Tests how a dataset's images are kept, checked, renamed and resized."""

import io
import struct

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

from replay_tf import ArraySpec, Mixture, ReplayBuffer, export_dataset, load_dataset
from replay_tf.core.codecs.jpeg.files import JpegFiles
from replay_tf.core.spec.layout import Layout
from replay_tf.formats import decoding
from replay_tf.formats.rlds_metadata import Manifest
from tests.formats.parts import picture, refusal, warnings_in
from tests.formats.rlds_files import as_tfds_decodes, image_file, write_cameras, write_rlds
from tests.helpers import assert_same, episode, everything, filled, trajectory_spec

JPEGS = [[image_file(10 * number + time) for time in range(3)] for number in range(3)]
NO_SIZE = None, None, 3


def cameras(buffer, name="camera"):
    return everything(buffer).observation[name]


def resized_by_pillow(image, height, width):
    """Resizes each channel as floats, since Pillow would round between its two passes."""
    planes = np.moveaxis(np.atleast_3d(image).astype(np.float32), -1, 0)
    resized = [Image.fromarray(one).resize((width, height), Image.BILINEAR) for one in planes]
    return np.stack(resized, -1).reshape(height, width, *image.shape[2:])


def claiming(file, height, width):
    if file.startswith(b"\x89PNG"):
        return file[:16] + struct.pack(">II", width, height) + file[24:]
    at = file.index(b"\xff\xc0") + 5
    return file[:at] + struct.pack(">HH", height, width) + file[at + 4 :]


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(decoding, "decode_images", lambda *_: pytest.fail("it decoded"))
    monkeypatch.setattr(JpegFiles, "__array__", lambda *_, **__: pytest.fail("it decoded"))


def test_jpegs_are_stored_once_and_undecoded(tmp_path, no_decoding):
    write_cameras(tmp_path, JPEGS, names=("camera", "copy"), encoding_format="png")  # It is wrong.
    buffer = load_dataset(tmp_path, resize=(32, 32))
    assert buffer.stats().unique_frames == 9
    assert_same(cameras(buffer), np.stack(as_tfds_decodes(JPEGS)))


def test_decoded_images_have_the_same_pixels_in_the_buffer_s_codec(tmp_path):
    write_cameras(tmp_path / "set", JPEGS)
    buffer = load_dataset(tmp_path / "set", images="decoded", codec="none")
    assert_same(cameras(buffer), np.stack(as_tfds_decodes(JPEGS)))
    buffer.save(tmp_path / "saved")
    assert cameras(buffer)[0].tobytes() in (tmp_path / "saved").read_bytes()


@pytest.mark.parametrize("channels", [1, 3])
def test_a_feature_may_mix_kinds_of_file(tmp_path, channels):
    others = [image_file(1, kind="PNG"), image_file(2, (32, 32, 1))]
    others += [image_file(3, kind="BMP")] if channels == 3 else []
    episodes = [JPEGS[0], others, JPEGS[1], others[:1], others[1:2]]
    write_cameras(tmp_path, episodes, (32, 32, channels), encoding_format="jpeg")
    assert_same(cameras(load_dataset(tmp_path)), np.stack(as_tfds_decodes(episodes, channels)))


def test_a_gif_loads_though_tfds_cannot_decode_it(tmp_path):
    file = image_file(1, kind="GIF")
    write_cameras(tmp_path, [[file]])
    assert_same(cameras(load_dataset(tmp_path)), tf.io.decode_gif(file).numpy())


def test_a_step_may_have_several_jpegs_and_an_episode_one_of_its_own(tmp_path):
    image = tfds.features.Image(shape=(32, 32, 3))
    step = {"observation": tfds.features.Sequence(image, length=3)}
    record = {"steps": [{"observation": files} for files in JPEGS], "goal": JPEGS[0][0]}
    write_rlds(tmp_path, step, [[record]], goal=image)
    steps = everything(load_dataset(tmp_path, fields=["observation", "policy_info/goal"]))
    expected = np.stack(as_tfds_decodes(JPEGS))
    assert_same(steps.observation, expected.reshape(3, 3, 32, 32, 3))
    assert_same(steps.policy_info["goal"], expected[[0, 0, 0]])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("shape", "size", "cause"),
    [
        ((32, 32, 3), (16, 64), "claims 16 by 64 pixels, and not 32 by 32"),
        (NO_SIZE, (60_000, 60_000), "claims 60000 by 60000 pixels; the limit"),
        ((20_000, 20_000, 3), (20_000, 20_000), "claims 20000 by 20000 pixels; the limit"),
    ],
)
def test_a_header_is_checked_before_decoding(tmp_path, no_decoding, kind, shape, size, cause):
    write_cameras(tmp_path, [JPEGS[0], [claiming(image_file(0, kind=kind), *size)]], shape)
    line = refusal(tmp_path, split="train[1:]", resize=(8, 8))
    assert "tfrecord-00000" in line and "at 'observation/camera', in episode 1" in line
    assert cause in line


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        (JPEGS[0][0][:-99], {}),
        (b"GIF89a" + bytes(99), {}),
        (image_file(0, kind="PNG")[:-99], {}),
        (JPEGS[0][0].replace(b"\xff\xdb", b"\xff\xe5"), {"images": "decoded"}),
        (
            JPEGS[0][0].replace(b"\xff\xdb", b"\xff\xe5"),
            {"frames": {"observation/camera": "column"}},
        ),
    ],
    ids=range(5),
)
def test_a_damaged_image_is_reported_with_its_file_and_episode(tmp_path, file, arguments):
    line = refusal(write_cameras(tmp_path, [JPEGS[0], [file], JPEGS[1]]), **arguments)
    assert "tfrecord-00000" in line and "in episode 1" in line


def test_images_that_declare_no_size_get_that_of_the_episodes_loaded(tmp_path, caplog):
    small = [image_file(0, (12, 20, 3)), image_file(1, (12, 20, 3), "PNG")]
    episodes = [JPEGS[0], small, small[:1]]
    write_cameras(tmp_path, episodes, NO_SIZE, names=("camera", "wrist"))
    asked = []
    buffer = load_dataset(tmp_path, where=lambda one: asked.append(0) or one.action[0])
    assert_same(cameras(buffer, "wrist"), np.stack(as_tfds_decodes(episodes[1:])))
    assert len(asked) == 3 and not warnings_in(caplog)

    assert load_dataset(tmp_path).data_spec.observation == ()
    assert "'observation/camera' (its shape varies)" in warnings_in(caplog)[0]

    expected = [resized_by_pillow(image, 12, 20) for image in as_tfds_decodes(episodes)]
    assert np.abs(cameras(load_dataset(tmp_path, resize=(12, 20))) - expected).max() < 0.51


@pytest.mark.parametrize("size", [(12, 20), (50, 70)])
def test_resizing_is_bilinear_with_antialiasing_and_only_for_images(tmp_path, size):
    images = {
        "colour": picture(0, (40, 48, 3)),
        "grey": picture(1, (40, 48)),
        "depth": picture(2, (40, 48, 1)) / np.float32(7),
        "range": picture(3, (40, 48, 1)) * np.uint16(4),
    }
    others = {"grid": picture(4, (7, 7, 3)), "tokens": picture(5, (40, 48)) / np.float32(7)}
    observation = images | others
    spec = {name: ArraySpec(one.shape, one.dtype) for name, one in observation.items()}
    steps = [one._replace(observation=observation) for one in episode([1])]
    export_dataset(filled(ReplayBuffer(trajectory_spec(spec), 9), steps), tmp_path)
    got = everything(load_dataset(tmp_path, resize=size)).observation
    for name, image in images.items():
        assert got[name].dtype == image.dtype
        error = np.abs(got[name] - resized_by_pillow(image, *size)).max()
        assert error < (0.001 if name == "depth" else 0.51)
    assert_same({name: got[name][0] for name in others}, others)


def test_datasets_with_other_cameras_and_sizes_can_be_mixed(tmp_path):
    write_cameras(tmp_path / "a", JPEGS, names=("top", "side"))
    write_cameras(tmp_path / "b", [[image_file(0, (48, 64, 3))]], (48, 64, 3), names=("rgb",))
    buffers = [
        load_dataset(
            tmp_path / "a", fields={"observation/image": "observation/top", "action": "action"}
        ),
        load_dataset(
            tmp_path / "b",
            fields={"action": "action", "observation/image": "observation/rgb"},
            resize=(32, 32),
        ),
    ]
    stored = {one.tobytes() for buffer in buffers for one in cameras(buffer, "image")}
    steps, _ = Mixture(buffers, [0.5, 0.5]).sample(200)
    assert {one.tobytes() for one in np.asarray(steps.observation["image"])} == stored
    assert len(stored) == 10


def test_episodes_that_are_left_out_are_not_decoded(tmp_path):
    write_cameras(tmp_path, [[b"no image"], JPEGS[1], [b"no image"]])
    for choice in ({"split": "train[1:2]"}, {"where": lambda one: one.action[0] == 10}):
        buffer = load_dataset(tmp_path, images="decoded", **choice)
        assert_same(cameras(buffer), np.stack(as_tfds_decodes(JPEGS[1:2])))


@pytest.mark.parametrize("images", ["encoded", "decoded"])
def test_an_export_s_manifest_says_which_jpegs_are_pillow_s(tmp_path, images):
    episodes = [JPEGS[0], [JPEGS[1][0], image_file(0, kind="PNG")]]
    step = {"step_type": np.int32, "observation": tfds.features.Image(shape=(32, 32, 3))}
    records = [
        {
            "steps": [
                {"step_type": min(time, 1), "observation": one} for time, one in enumerate(files)
            ]
        }
        for files in episodes
    ]
    write_rlds(tmp_path, step, [records])
    spec = {"step_type": ArraySpec((), np.int32), "observation": ArraySpec((32, 32, 3), np.uint8)}
    keys = {path: f"steps/{path}" for path in spec}
    Manifest(Layout(spec), keys, [], like_pillow=["observation"]).write(str(tmp_path))
    expected = np.stack([Image.open(io.BytesIO(one)) for files in episodes for one in files])
    assert_same(everything(load_dataset(tmp_path, images=images))["observation"], expected)
