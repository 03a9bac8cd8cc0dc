"""JPEGs as payloads: a dataset's own files, and those that the lossy codec writes."""

import copy
import io
import pickle

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import replay_tf
from replay_tf import ArraySpec, Jpeg, ReplayBuffer
from replay_tf.core.codecs.jpeg import decoder
from replay_tf.core.codecs.jpeg.files import JpegFiles, jpeg_size
from replay_tf.tf.native import sample_op
from tests.helpers import INT, assert_same, check, everything, restore, run_python, snapshot_of

SHAPE = (40, 56, 3)


def photo(number, shape=SHAPE):
    """A smooth image with some noise, as a camera gives."""
    random = np.random.default_rng(number)
    coarse = random.integers(256, size=(3, 4, 3), dtype=np.uint8)
    smooth = np.array(Image.fromarray(coarse).resize(shape[1::-1], Image.BICUBIC))
    noisy = np.clip(smooth + random.integers(-4, 5, smooth.shape), 0, 255).astype(np.uint8)
    return noisy[..., 0] if len(shape) == 2 else noisy[..., : shape[2]]


def jpeg(image, **options):
    file = io.BytesIO()
    Image.fromarray(image.squeeze()).save(file, "JPEG", **{"quality": 95, **options})
    return file.getvalue()


def by_tensorflow(file, channels=3):
    return tf.io.decode_image(file, channels).numpy()


def by_pillow(file):
    return np.array(Image.open(io.BytesIO(file)))


def holding(files, shape=SHAPE, like_pillow=False, **options):
    files = np.array(files, object)
    spec = {"image": ArraySpec(files.shape[1:] + shape, np.uint8)}
    buffer = ReplayBuffer(spec, options.pop("capacity", 100), **options)
    buffer._core.extend([JpegFiles(files, shape, like_pillow)])
    return buffer


def cut_in_its_scan(file):
    """It has a header and an end, but a marker that no decoder knows lies in between."""
    return file[: len(file) // 2 + 400] + b"\xff\xc4\x00\x03\xff" + file[-20:]


FILES = [jpeg(photo(number)) for number in range(12)]


@pytest.mark.parametrize("like_pillow", [False, True])
def test_files_are_kept_once_and_give_their_own_library_s_pixels(like_pillow):
    buffer = holding(FILES + FILES[:5], like_pillow=like_pillow)
    expected = np.stack([(by_pillow if like_pillow else by_tensorflow)(file) for file in FILES])
    assert (by_pillow(FILES[0]) != by_tensorflow(FILES[0])).any()
    assert_same(everything(buffer)["image"], np.concatenate([expected, expected[:5]]))
    assert buffer.stats().unique_frames == len(FILES)
    assert all(file in snapshot_of(buffer) for file in FILES)
    traced = tf.function(lambda: buffer.sample(16))
    for steps, info in [traced(), next(iter(buffer.as_dataset(16))), *buffer.epochs(16)]:
        assert_same(steps["image"].numpy(), expected[info.keys.numpy() % len(FILES)])
    check(buffer)


def test_a_dataset_s_op_decodes_without_python(monkeypatch):
    buffer = holding(FILES)
    batches = iter(buffer.as_dataset(8))
    next(batches)
    monkeypatch.setattr(sample_op.SampleJob, "answer", lambda *_: pytest.fail("it called Python"))
    steps, info = next(batches)
    assert_same(steps["image"][0].numpy(), by_tensorflow(FILES[info.keys[0]]))


def test_python_decodes_where_tensorflow_has_no_c_interface(monkeypatch):
    monkeypatch.setattr(decoder, "is_linked", lambda: False)
    buffer = holding([FILES[0], cut_in_its_scan(FILES[1])])
    assert_same(buffer.get([0])[0]["image"][0], by_tensorflow(FILES[0]))
    with pytest.raises(replay_tf.DatasetError, match="JPEG is damaged"):
        buffer.get([1])


@pytest.mark.parametrize(
    ("file", "channels"),
    [
        (jpeg(photo(1), progressive=True), 3),
        (jpeg(photo(1), subsampling=0, optimize=True), 3),
        (jpeg(photo(1), exif=b"Exif\0\0" + jpeg(photo(2, (8, 8, 3)))), 3),  # With a thumbnail.
        (FILES[1] + bytes(300), 3),
        (FILES[1][:20] + b"\xff\xff" + FILES[1][20:], 3),
        (FILES[1], 1),
        (jpeg(photo(1, SHAPE[:2])), 1),
        (jpeg(photo(1, SHAPE[:2])), 3),
    ],
    ids=range(8),
)
def test_files_as_cameras_and_tools_write_them(file, channels):
    buffer = holding([file], (*SHAPE[:2], channels))
    assert_same(everything(buffer)["image"][0], by_tensorflow(file, channels))
    assert file in snapshot_of(buffer)


@pytest.mark.parametrize(
    ("frames", "is_kept"), [(None, True), (0, True), ("whole", False), (-1, False)]
)
def test_a_leaf_of_several_images_keeps_files_where_each_is_a_frame(frames, is_kept):
    buffer = holding([FILES[at : at + 2] for at in range(5)], frames=frames)
    expected = [[by_tensorflow(file) for file in FILES[at : at + 2]] for at in range(5)]
    assert_same(everything(buffer)["image"], np.array(expected))
    assert (FILES[0] in snapshot_of(buffer)) == is_kept


def test_files_mix_with_pixels_history_eviction_and_restores():
    spec = {"observation": ArraySpec(SHAPE, np.uint8), "step_type": INT}
    buffer, plain = (ReplayBuffer(spec, 20, history=3) for _ in range(2))
    random = np.random.default_rng(0)
    for turn in range(30):
        files = JpegFiles(random.choice(np.array(FILES, object), random.integers(1, 7)), SHAPE)
        step_types = (random.random(len(files)) > 0.2).astype(np.int32)
        pixels = np.stack([by_tensorflow(file) for file in files.files])
        plain.extend({"observation": pixels, "step_type": step_types})
        buffer._core.extend([files if turn % 3 else pixels, step_types])
        if turn % 7 == 0:
            buffer, plain = copy.deepcopy(buffer), copy.deepcopy(plain)
        assert_same(everything(buffer), everything(plain))
        check(buffer)


def test_a_restore_decodes_no_file_and_shares_new_ones_with_the_old():
    restored = restore(
        holding(FILES[:1]), snapshot_of(holding([cut_in_its_scan(FILES[0]), *FILES]))
    )
    restored._core.extend([JpegFiles(np.array(FILES, object), SHAPE)])
    assert restored.stats().unique_frames == 1 + len(FILES)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "no JPEG"),
        (b"\x89PNG" + bytes(99), "no JPEG"),
        (FILES[0][:100], "header is damaged"),
        (FILES[0][:-500], "cut short"),
        (jpeg(photo(0, (56, 40, 3))), "claims 56 by 40 pixels, and not 40 by 56"),
        (FILES[0].replace(b"\x08\x00\x28\x00\x38", b"\x08\xff\x00\xff\x00"), "claims 65280"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_before_it_is_decoded(file, cause):
    with pytest.raises(ValueError, match=cause):
        JpegFiles(np.array([FILES[1], file], object), SHAPE)


def test_a_damaged_file_is_named_when_it_is_sampled_and_the_others_still_work():
    limiter = replay_tf.RateLimiter(min_size=1)
    buffer = holding([FILES[0], cut_in_its_scan(FILES[1])], rate_limiter=limiter)
    message = "JPEG is damaged: it is in .*image.* of the item at key 1"
    with pytest.raises(replay_tf.DatasetError, match=message):
        buffer.sample(64)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        next(iter(buffer.as_dataset(64)))
    assert buffer._core.limiter.counters.samples == 0
    assert_same(buffer.get([0])[0]["image"][0], by_tensorflow(FILES[0]))


def test_any_change_to_a_file_gives_an_error_or_what_tensorflow_gives(capfd):
    random = np.random.default_rng(0)
    outcomes = set()
    for _ in range(400):
        file = bytearray(FILES[0])
        for at in random.integers(2, random.choice([200, 700, len(file)]), 3):
            file[at] = random.choice([0, 0xFF, 0xC0, random.integers(256)])
        try:
            pixels = np.asarray(JpegFiles(np.array([bytes(file)], object), SHAPE))
        except ValueError as error:
            outcomes.add(type(error))
        else:
            outcomes.add(None)
            assert_same(pixels[0], by_tensorflow(bytes(file)))
            assert jpeg_size(bytes(file)) == SHAPE[:2]
    assert outcomes == {None, ValueError, replay_tf.DatasetError}


@pytest.mark.long
def test_more_than_eight_threads_may_decode():
    code = """
        from replay_tf.core.threads.helpers import helpers
        from tests.core.codecs.test_jpeg import FILES, by_tensorflow, holding, np
        helpers.most_on_all_cores = 11
        steps, info = holding(FILES).sample(128)
        expected = np.stack([by_tensorflow(file) for file in FILES])[info.keys]
        print(helpers._started, np.array_equal(steps["image"], expected))
    """
    assert run_python(code) == "11 True\n"


@pytest.mark.long
def test_a_fork_waits_for_the_decoders_so_that_its_child_can_decode():
    code = """
        import os, signal, threading
        from tests.core.codecs.test_jpeg import FILES, everything, holding
        buffer = holding(FILES)
        expected = everything(buffer)["image"]
        batches = buffer.batches(256)
        is_done = threading.Event()
        reader = threading.Thread(target=lambda: any(is_done.is_set() for _ in batches))
        reader.start()
        statuses = set()
        for _ in range(100):
            if not (child := os.fork()):
                signal.alarm(20)
                steps, info = buffer.sample(32)
                os._exit(int((steps["image"] != expected[info.keys]).any()))
            statuses.add(os.waitpid(child, 0)[1])
        is_done.set()
        reader.join()
        print(statuses)
    """
    assert run_python(code) == "{0}\n"


@pytest.mark.parametrize("quality", [30, 90])
def test_the_lossy_codec_gives_what_pillow_would(quality):
    buffer = ReplayBuffer(ArraySpec(SHAPE, np.uint8), 10, codec=Jpeg(quality))
    buffer.extend(np.stack([photo(0), photo(1), photo(0)]))
    buffer.update([1], {"": photo(2)[None]})
    files = [jpeg(photo(number), quality=quality) for number in (0, 2, 0)]
    assert_same(everything(buffer), np.stack([by_pillow(file) for file in files]))
    assert buffer.stats().unique_frames == 2


@pytest.mark.parametrize(
    "image",
    [
        photo(0, (48, 48)),
        photo(0, (48, 48, 1)),
        photo(0, (48, 48, 3)).transpose(2, 0, 1),
        np.stack([photo(number, (48, 48)) for number in range(4)], -1),
        np.stack([photo(number, (48, 48, 3)) for number in range(2)]),
        np.concatenate([photo(number, (48, 48, 3)) for number in range(2)], -1),
    ],
    ids=lambda image: str(image.shape),
)
def test_the_lossy_codec_suits_every_layout_of_images(image):
    buffer = ReplayBuffer(ArraySpec(image.shape, np.uint8), 10, codec=Jpeg(90))
    buffer.add_batch(image)
    assert 0 < np.abs(everything(buffer)[0] - image.astype(int)).mean() < 4


def test_other_leaves_stay_exact_even_with_the_bytes_of_an_image():
    image = photo(0, (64, 64)).copy()
    step = {
        "a_flat": image.ravel(),
        "image": image,
        "labels": image.view(np.int8),
        "narrow": image.reshape(-1, 4),
        "small": image[:8, :8],
        "z_depth": image.view(np.uint16),
    }
    spec = {name: ArraySpec(value.shape, value.dtype) for name, value in step.items()}
    buffer = ReplayBuffer(spec, 10, codec=Jpeg(50))
    buffer.add_batch(step)
    stored = {name: value[0] for name, value in everything(buffer).items()}
    assert_same(stored, {**step, "image": by_pillow(jpeg(image, quality=50))})


def test_a_lossy_buffer_survives_saves_between_adds_of_the_same_image(tmp_path):
    buffer = ReplayBuffer(ArraySpec(SHAPE, np.uint8), 3, codec="jpeg:70")
    for count in range(1, 6):
        buffer.add_batch(photo(0))
        buffer.save(tmp_path / "saved")
        buffer = pickle.loads(pickle.dumps(ReplayBuffer.load(tmp_path / "saved")))
        expected = by_pillow(jpeg(photo(0), quality=70))
        assert_same(everything(buffer), np.stack([expected] * min(count, 3)))
        check(buffer)


def test_an_actor_makes_the_jpegs():
    buffer = ReplayBuffer(ArraySpec(SHAPE, np.uint8), 10, codec=Jpeg(80))
    with replay_tf.ActorHub(buffer) as hub, hub.writer() as writer:
        writer.add_batch(photo(0))
    assert_same(everything(buffer)[0], by_pillow(jpeg(photo(0), quality=80)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Jpeg(0), "quality must be at least 1"),
        (lambda: Jpeg(0.9), "whole number"),
        (lambda: ReplayBuffer(INT, 9, codec="jpeg:101"), "at most 100"),
        (lambda: ReplayBuffer(INT, 9, codec="jpeg"), "Did you mean 'jpeg:90'"),
        (lambda: ReplayBuffer(INT, 9, codec=Jpeg), r"Jpeg\(quality\)"),
        (lambda: replay_tf.FrameBuffer(codec=Jpeg()), "always exact"),
    ],
)
def test_bad_choices_are_refused(make, message):
    with pytest.raises(replay_tf.InvalidArgumentError, match=message):
        make()
