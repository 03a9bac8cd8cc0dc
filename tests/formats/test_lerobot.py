import functools
import io
import json
import shutil
import sys
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from PIL import Image
from pyarrow import parquet

from replay_tf import load_dataset
from replay_tf.benchmarks.lerobot_files import table_of, write_lerobot, write_parquet, write_video
from replay_tf.formats import reader
from replay_tf.formats.parquet import ParquetFile
from replay_tf.formats.video import Video
from tests.formats.parts import cut_short, picture, refusal, warnings_in
from tests.formats.rows import assert_loads_as, loaded_episodes, steps_of, write_lfs_pointer
from tests.helpers import assert_same

TOP, TOP_PATH = "observation.images.top", "observation/images/top"
SHAPE = 64, 96, 3
LENGTHS = 5, 8, 1, 7, 4
TASKS = "push the block", "öffne die Tür"


def film(count, first=0):
    """Returns the frames of a pattern that moves, so that no two are alike."""
    pattern = picture(0, (8, 12, 3)).repeat(8, 0).repeat(8, 1)
    return np.stack([np.roll(pattern, 3 * (first + number), 1) for number in range(count)])


def decoded(file):
    with av.open(str(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def edit_info(folder, **changes):
    file = folder / "meta" / "info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write_lines(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def v2_data(folder, number):
    return folder / f"data/chunk-{number // 2:03d}/episode_{number:06d}.parquet"


def v2_video(folder, number):
    return folder / f"videos/{number // 2:03d}/{TOP}/episode_{number:06d}.mp4"


def v3_data(folder, number):
    return folder / f"data/chunk-000/file-{number:03d}.parquet"


def v3_video(folder, number):
    return folder / f"videos/{TOP}/chunk-000/file-{number:03d}.mp4"


def write_v2(folder, episodes, features=None):
    """Writes episodes, which are dicts of columns, with these entries in info.json."""
    for number, columns in enumerate(episodes):
        count = len(next(iter(columns.values())))
        table = pa.table({"task_index": [number % 2] * count, **columns})
        write_parquet(v2_data(folder, number), [table])
    lengths = [len(next(iter(columns.values()))) for columns in episodes]
    records = [{"episode_index": number, "length": count} for number, count in enumerate(lengths)]
    write_lines(folder / "meta/episodes.jsonl", reversed(records))
    tasks = [{"task_index": number, "task": task} for number, task in enumerate(TASKS)]
    write_lines(folder / "meta/tasks.jsonl", tasks)
    info = {
        "codebase_version": "v2.1",
        "total_episodes": len(episodes),
        "chunks_size": 2,
        "splits": {"train": "0:1"},
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        "features": features or {},
    }
    write_lines(folder / "meta/info.json", [info])
    return folder


def task_leaves(number, count):
    return {
        "policy_info/task_index": np.full(count, number % 2),
        "policy_info/task": np.full(count, TASKS[number % 2].encode(), object),
    }


@pytest.fixture
def v2(tmp_path):
    """Writes H.264 with few key frames and the channels first, and returns the episodes."""
    tables, episodes = [], []
    for number, count in enumerate(LENGTHS):
        actions, rewards = np.random.randn(count, 2), np.random.randn(count)
        dones = np.arange(count) == count - 1
        times = 0.05 * np.arange(1, count + 1)
        columns = {"next.reward": rewards, "next.done": dones, "timestamp": times}
        tables.append({"action": actions.tolist(), **columns})
        write_video(v2_video(tmp_path, number), film(count, 5 * number), 20, "h264", gop=6)
        rows = {"action": actions, "policy_info/next/done": dones, "policy_info/timestamp": times}
        rows[TOP_PATH] = decoded(v2_video(tmp_path, number))
        episodes.append(steps_of(rows | task_leaves(number, count), rewards, dones))
    write_v2(tmp_path, tables, {TOP: {"dtype": "video", "shape": [3, 64, 96]}})
    return episodes


@pytest.fixture(scope="module")
def v3_original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v3")
    starts = np.cumsum([0, *LENGTHS])
    states = np.arange(starts[-1] * 6, dtype=np.float32).reshape(-1, 2, 3)
    features = [
        {TOP: film(count, start), "observation.state": states[start : start + count]}
        for start, count in zip(starts, LENGTHS)
    ]
    write_lerobot(folder, features, episodes_per_file=2, task="wave")
    frames = np.concatenate([decoded(v3_video(folder, number)) for number in range(3)])
    assert np.abs(frames - film(len(frames)).astype(int)).mean() < 15
    episodes = []
    for number, (start, count) in enumerate(zip(starts, LENGTHS)):
        rows = {
            TOP_PATH: frames[start : start + count],
            "observation/state": states[start : start + count],
            "policy_info/timestamp": np.float32(np.arange(count) / 30),
            "policy_info/frame_index": np.arange(count),
            "policy_info/episode_index": np.full(count, number),
            "policy_info/index": start + np.arange(count),
            "policy_info/task_index": np.full(count, 0),
            "policy_info/task": np.full(count, b"wave", object),
        }
        episodes.append(steps_of(rows))
    return folder, episodes


@pytest.fixture
def v3(v3_original, tmp_path):
    """Writes AV1 with two episodes in a file, and returns the episodes."""
    folder, episodes = v3_original
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    return episodes


def edit_records(folder, name, values):
    file = folder / "meta/episodes/chunk-000/file-000.parquet"
    parquet.write_table(pa.table(parquet.read_table(file).to_pydict() | {name: values}), file)


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_each_row_gets_its_episodes_frame(tmp_path, request, monkeypatch, caplog, version):
    episodes = request.getfixturevalue(version)
    assert_loads_as(tmp_path, episodes)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 120_000)  # Three steps.
    assert_loads_as(tmp_path, episodes[3:] + episodes[1:2], split="train[3:]+train[1:2]")
    assert_loads_as(tmp_path, episodes[1::2], where=lambda episode: len(episode.reward) > 5)
    assert not warnings_in(caplog)


@pytest.mark.parametrize(("codec", "gop"), [("libsvtav1", 2), ("h264", 9), ("hevc", 4)])
def test_a_video_can_be_read_from_any_frame(tmp_path, codec, gop):
    write_video(tmp_path / "a.mp4", film(25), 30, codec, gop)
    frames = decoded(tmp_path / "a.mp4")
    video = Video(str(tmp_path / "a.mp4"), SHAPE)
    for start in np.random.permutation(25).tolist():
        stop = min(start + 3, 25)
        numbers = video.frames_between(np.float32(start / 30), round(stop / 30, 3))
        assert_same(video.read(numbers, slice(None)), frames[start:stop])
    video.close()


@pytest.mark.parametrize("batch_size", [1, 4, 100])
def test_a_column_can_be_read_from_any_row(tmp_path, batch_size):
    numbers = np.arange(60).reshape(30, 2)
    groups = np.split(numbers, [7, 7, 8, 20])
    write_parquet(tmp_path / "a.parquet", [table_of({"a.b": group}) for group in groups])
    table = ParquetFile(str(tmp_path / "a.parquet"), batch_size)
    for _ in range(100):
        start, stop = sorted(np.random.choice(31, 2, replace=False).tolist())
        assert table.read("a.b", range(start, stop)).to_pylist() == numbers[start:stop].tolist()
    table.close()


def test_it_is_found_from_above_by_its_description_or_by_a_url(tmp_path, v3):
    shutil.copytree(tmp_path, folder := tmp_path / "cache" / "user" / "waving")
    url = f"ram://{tmp_path.name}"
    for file in sorted(folder.rglob("*")):
        copy = f"{url}/{file.relative_to(folder).as_posix()}"
        tf.io.gfile.copy(str(file), copy) if file.is_file() else tf.io.gfile.makedirs(copy)
    for path in (tmp_path / "cache", folder / "meta", folder / "meta" / "info.json", url):
        assert_loads_as(path, v3)
    shutil.copytree(folder, folder.with_name("other"))
    assert "2 datasets" in refusal(tmp_path / "cache")


def test_features_keep_their_values_whatever_info_json_says(tmp_path, caplog):
    columns = {
        "observation.state": [[1.5, 2.5], [3.5, 4.5]],
        "observation.state.arm": [[1], [2]],
        "observation.grid": [[[1, 2]], [[3, 4]]],
        "action": [[0.25], [0.5]],
        "action.joints": [True, False],
        "language": ["left", "right"],
        "next.reward": [[1], [2]],
        "next.done": [True, True],
        "next.truncated": [False, True],
        "objects": [[1], [2]],
        "sparse": [1, 2],
        "gain": [0, 1],
        "events": [{"role": "user"}] * 2,
    }
    later = {"objects": [[1], [2, 3]], "sparse": [1, None], "gain": [0.5, 1]}
    features = {
        "observation.state": {"dtype": "float32", "shape": [7]},
        "action": {"dtype": "float32", "shape": [1]},
        "force": {"dtype": "float32", "shape": [3]},
        TOP: {"dtype": "video", "shape": SHAPE},
        "depth": {"dtype": "video", "shape": [64, 96, 1], "info": {"is_depth_map": True}},
    }
    write_v2(tmp_path, [columns, columns | later], features)
    rows = {
        "observation/state": np.array([[1.5, 2.5], [3.5, 4.5]]),
        "observation/state.arm": np.array([[1], [2]]),
        "observation/grid": np.array([[[1, 2]], [[3, 4]]]),
        "action": np.array([0.25, 0.5]),
        "policy_info/action.joints": np.array([True, False]),
        "policy_info/language": np.array([b"left", b"right"], object),
        "policy_info/next/done": np.array([True, True]),
        "policy_info/next/truncated": np.array([False, True]),
    }
    episodes = [
        steps_of(rows | task_leaves(number, 2) | {"policy_info/gain": gains}, [1, 2], [1, 0])
        for number, gains in enumerate(np.array([[0, 1], [0.5, 1]]))
    ]
    assert_loads_as(tmp_path, episodes)
    (warning,) = warnings_in(caplog)
    assert f"'{TOP_PATH}' (it has no video files)" in warning
    for name in ("objects", "sparse", "events", "force", "depth"):
        assert f"'policy_info/{name}'" in warning


def test_cameras_are_renamed_resized_and_hidden_from_where(tmp_path, v3):
    def where(episode):
        assert list(episode.observation) == ["state"]
        return episode.policy_info["task"][0] == b"wave"

    fields = {"observation/image": TOP_PATH}
    episodes = loaded_episodes(tmp_path, fields=fields, resize=(16, 24), where=where)
    shapes = [episode["observation/image"].shape for episode in episodes]
    assert shapes == [(count, 16, 24, 3) for count in LENGTHS]


def test_a_task_may_be_in_an_unnamed_index(tmp_path, v3):
    table = pa.table({"task_index": [1, 0], "__index_level_0__": ["rest", "wave"]})
    parquet.write_table(table, tmp_path / "meta/tasks.parquet")
    assert_loads_as(tmp_path, v3)
    parquet.write_table(table[:1], tmp_path / "meta/tasks.parquet")
    assert "no task 0" in refusal(tmp_path)


def test_several_splits_are_kept(tmp_path, v3):
    edit_info(tmp_path, splits={"train": "0:3", "val": "3:100"})
    assert_loads_as(tmp_path, v3[:3])
    assert_loads_as(tmp_path, v3[3:], split="val")


def test_a_chunk_that_is_named_by_the_episode_is_found(tmp_path, v2):
    data_path = "data/chunk-{episode_index:03d}/episode_{episode_index:06d}.parquet"
    edit_info(tmp_path, codebase_version="v2.0", data_path=data_path)
    assert_loads_as(tmp_path, v2)


def test_rows_are_found_though_a_record_names_the_wrong_file(tmp_path, v3):
    edit_records(tmp_path, "data/file_index", [0, 0, 0, 1, 7])
    assert_loads_as(tmp_path, v3)


def test_records_may_lie_in_several_files_and_their_lack_is_reported(tmp_path, v3, caplog):
    first = tmp_path / "meta/episodes/chunk-000/file-000.parquet"
    second = tmp_path / "meta/episodes/chunk-001/file-000.parquet"
    records = parquet.read_table(first)
    write_parquet(first, [records[:3]])
    write_parquet(second, [records[3:]])
    assert_loads_as(tmp_path, v3)
    second.unlink()
    assert_loads_as(tmp_path, v3[:3])
    assert "counts 5 episodes, but the metadata lists only 3" in warnings_in(caplog)[0]


def encoded(image, kind):
    file = io.BytesIO()
    Image.fromarray(image).save(file, kind)
    return file.getvalue()


def write_images(folder, files):
    column = [{"bytes": file, "path": "frame.png"} for file in files]
    return write_v2(folder, [{TOP: column}], {TOP: {"dtype": "image", "shape": [3, 64, 96]}})


@pytest.mark.parametrize(
    ("kinds", "images"),
    [
        (["PNG"] * 3, film(3)),
        (["JPEG"] * 3, film(3)),
        (["JPEG", "PNG", "JPEG"], film(3)),
        (["JPEG"] * 3, film(3)[..., 0]),
        (["TIFF"] * 3, film(3)[..., 0] * np.uint16(200)),
    ],
)
def test_images_in_the_rows_have_the_pixels_that_pillow_gives(tmp_path, kinds, images):
    files = list(map(encoded, images, kinds))
    expected = np.stack([np.atleast_3d(Image.open(io.BytesIO(file))) for file in files])
    (episode,) = loaded_episodes(write_images(tmp_path, files))
    assert_same(episode[TOP_PATH], expected)


def test_jpegs_in_the_rows_are_stored_as_they_are(tmp_path):
    files = [encoded(picture(number, SHAPE), "JPEG") for number in range(3)]
    saved = io.BytesIO()
    load_dataset(write_images(tmp_path, files)).save(saved)
    assert all(file in saved.getvalue() for file in files)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_bad_image_is_refused(tmp_path, kind):
    good = encoded(picture(0, SHAPE), kind)
    for bad in (good[:-400], b"no image", None, encoded(picture(0), kind)):
        message = refusal(write_images(tmp_path, [good, bad]))
        assert "episode_000000.parquet" in message and f"'{TOP_PATH}', in episode 0" in message


def test_a_png_must_match_its_checksums(tmp_path):
    good = encoded(picture(0, SHAPE), "PNG")
    bad = good[:-13] + bytes([good[-13] ^ 1]) + good[-12:]
    assert "in episode 0" in refusal(write_images(tmp_path, [good, bad]))


@pytest.mark.parametrize(
    ("harm", "cause"), [(write_lfs_pointer, "LFS"), (lambda _: None, "missing")]
)
def test_a_split_needs_only_its_own_files(tmp_path, v3, harm, cause):
    for file in (v3_data(tmp_path, 0), v3_video(tmp_path, 0), v3_video(tmp_path, 2)):
        file.unlink()
        harm(file)
    assert_loads_as(tmp_path, v3[2:4], split="train[2:4]")
    assert_loads_as(tmp_path, v3[2:4], split="train[2:]", where=lambda one: len(one.reward) != 4)
    assert len(loaded_episodes(tmp_path, split="train[2:]", fields=["observation/state"])) == 3
    for split, file, episode in [("train", v3_data, 0), ("train[2:]", v3_video, 4)]:
        message = refusal(tmp_path, split=split)
        assert str(file(tmp_path, episode // 2)) in message
        assert cause in message and f"episode {episode}" in message


@pytest.mark.parametrize("codec", ["libsvtav1", "h264"])
def test_only_the_frames_of_chosen_episodes_are_decoded(tmp_path, codec):
    write_lerobot(tmp_path, [{TOP: film(6, first)} for first in (0, 6, 12)], codec=codec)
    _, middle, _ = loaded_episodes(tmp_path)
    blank_frames(v3_video(tmp_path, 0), [4, 5, 12, 13])
    assert_loads_as(tmp_path, [middle], split="train[1:2]")
    assert "in episode 0" in refusal(tmp_path)
    assert "in episode 2" in refusal(tmp_path, split="train[1:]")


def test_a_trimmed_video_starts_at_the_first_frame_that_it_shows(tmp_path):
    write_video(tmp_path / "whole.mp4", film(12), 30, "h264", gop=9)
    with av.open(str(tmp_path / "whole.mp4")) as old, av.open(str(tmp_path / "a.mp4"), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in list(old.demux())[:-1]:
            shift = int(Fraction(4, 30) / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            new.mux(packet)
    video = Video(str(tmp_path / "a.mp4"), SHAPE)
    frames = video.read(video.frames_between(-np.inf, np.inf), slice(None))
    assert_same(frames, decoded(tmp_path / "whole.mp4")[4:])
    video.close()


def blank_frames(file, numbers=(3,)):
    data = bytearray(file.read_bytes())
    with av.open(str(file)) as container:
        packets = list(container.demux(video=0))
    for packet in map(packets.__getitem__, numbers):
        data[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    file.write_bytes(data)


def write_playlist(file):
    file.rename(file.with_name("real.mp4"))
    file.write_text("ffconcat version 1.0\nfile real.mp4\n")


def write_other_film(frames, file):
    write_video(file, frames, 20, "h264")


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (cut_short, "damaged"),
        (blank_frames, "damaged"),
        (write_playlist, "damaged"),
        (functools.partial(write_other_film, film(6)), "only 6 frames for 7 rows"),
        (functools.partial(write_other_film, film(7)[:, :32]), "32 high and 96 wide"),
    ],
)
def test_a_bad_video_is_refused(tmp_path, v2, harm, cause):
    harm(v2_video(tmp_path, 3))
    message = refusal(tmp_path)
    assert "episode_000003.mp4" in message and cause in message and "in episode 3" in message


def test_a_short_episode_takes_no_frame_from_the_next(tmp_path, v3):
    edit_records(tmp_path, f"videos/{TOP}/to_timestamp", [4 / 30, 9, 9, 9, 9])
    assert "only 4 frames for 5 rows, in episode 0" in refusal(tmp_path)


def test_bad_rows_are_refused(tmp_path, v2):
    file = v2_data(tmp_path, 1)
    table = parquet.read_table(file)
    parquet.write_table(table[:-1], file)
    assert "7 rows where the metadata says 8, in episode 1" in refusal(tmp_path)
    parquet.write_table(table.drop(["action"]), file)
    assert "no column 'action'" in refusal(tmp_path)
    cut_short(file)
    assert "episode_000001.parquet: it is damaged, in episode 1" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"codebase_version": "v1.6"}, "it is LeRobot v1.6"),
        ({"features": None}, "does not describe a LeRobot dataset"),
        ({"features": {TOP: {"dtype": "video", "shape": [20_000, 20_000, 3]}}}, "the limit is"),
        ({"data_path": "../other/file-{file_index:03d}.parquet"}, "outside the dataset"),
        ({"video_path": "/other/{video_key}.mp4"}, "outside the dataset"),
        ({"video_path": "file:other.mp4"}, "outside the dataset"),
        ({"data_path": "{file_index.real}"}, "not a plain template"),
        ({"data_path": "{file_index:099999999999d}"}, "not a plain template"),
    ],
)
def test_a_bad_description_is_refused(tmp_path, v3, changes, cause):
    edit_info(tmp_path, **changes)
    assert "info.json" in refusal(tmp_path) and cause in refusal(tmp_path)


def test_only_videos_need_pyav(tmp_path, v3, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "replay_tf.formats.video")
    assert len(loaded_episodes(tmp_path, fields=["observation/state"])) == 5
    with pytest.raises(ImportError, match=r'pip install .*"av>='):
        load_dataset(tmp_path)


def test_a_page_that_fails_its_checksum_is_refused(tmp_path):
    actions = np.random.default_rng(0).random((5, 3), np.float32)
    write_lerobot(tmp_path, [{"action": actions}])
    [file] = tmp_path.glob("data/*/*.parquet")
    options = {"compression": None, "use_dictionary": False, "write_page_checksum": True}
    parquet.write_table(parquet.read_table(file), file, **options)
    assert len(load_dataset(tmp_path)) == 5
    file.write_bytes(file.read_bytes().replace(actions[1:3].tobytes(), bytes(24)))
    assert "in episode 0" in refusal(tmp_path)
