"""Tests loading files that TF-Agents' `TFRecordObserver` wrote."""

import os

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import InvalidArgumentError, NStep, Window, export_dataset, load_dataset
from replay_tf.formats import observer
from tests.formats.parts import (
    cut_short,
    exported_files,
    flip_a_bit,
    picture,
    refusal,
    trajectories,
    warnings_in,
)
from tests.helpers import FIRST, LAST, MID, assert_same, everything, mapped, stacked

tf_agents = pytest.importorskip("tf_agents")
from tf_agents.trajectories import PolicyStep, TimeStep, Trajectory, Transition  # noqa: E402
from tf_agents.utils import example_encoding_dataset as library  # noqa: E402

pytestmark = pytest.mark.skipif(
    int(np.__version__.partition(".")[0]) > 1, reason="TFRecordObserver cannot write with NumPy 2"
)

# A transition's two step types and observations, its reward and its discount.
RECORDS = [
    (FIRST, MID, 0, 1, 1, 1),
    (MID, MID, 1, 2, 2, 0),  # A life is lost.
    (MID, LAST, 2, 3, 3, 0),
    (LAST, FIRST, 3, 10, 0, 1),  # The driver's reset.
    (FIRST, LAST, 10, 11, 4, 1),  # Truncated, where the next happens to start.
    (FIRST, MID, 11, 12, 5, 1),
    (MID, MID, 20, 21, 6, 1),  # Shuffled.
    (LAST, FIRST, 21, 0, 7, 0),  # As D4RL's terminal steps are written.
    (MID, MID, 0, 31, 8, 1),
]


def write(file, records, **options):
    spec = mapped(lambda leaf: tf_agents.specs.ArraySpec(leaf.shape, leaf.dtype), records[0])
    writer = library.TFRecordObserver(str(file), spec, py_mode=True, **options)
    for record in records:
        writer(record)
    writer.close()
    return file


def seen(number):
    return {"camera": picture(number), "state": (np.float32([number, np.nan]), np.float64(number))}


def steps(first=0, actions=(2, 1)):
    """Returns whole episodes, as one record for each step."""
    episodes = [
        [(seen(first + t), np.int64(t), {"odds": np.float16(t)}, t < n, 1) for t in range(n + 1)]
        for n in actions
    ]
    whole = Trajectory(*trajectories(episodes))
    return [mapped(lambda leaf, t=t: leaf[t], whole) for t in range(len(whole.reward))]


def transition(now, then, here, there, reward, discount):
    numbers = np.float32(reward), np.float32(discount)
    return Transition(
        TimeStep(np.int32(now), np.float32(0), np.float32(1), seen(here)),
        PolicyStep(np.int32([reward]), (), {"odds": np.float32(here)}),
        TimeStep(np.int32(then), *numbers, seen(there)),
    )


def outcomes(batch):
    return batch.time_step.observation, batch.action_step, batch.next_time_step[1:]


def test_a_folder_of_trajectories_comes_back_in_order(tmp_path):
    parts = {number: steps(10 * number) for number in (2, 10)}
    parts[2], parts[10] = parts[2][:-1], parts[10][1:]
    for number, records in parts.items():
        write(tmp_path / f"run_{number}", records)
    buffer = load_dataset(tmp_path)
    assert type(buffer.data_spec) is Trajectory
    assert_same(everything(buffer), stacked(parts[2] + parts[10]))
    assert len(buffer.starts(NStep(1, 1.0))) == 4  # None leads from one file into the next.
    assert len(load_dataset(tmp_path / "run_2.spec")) == 4


@pytest.mark.parametrize("batch_size", [1, 3, 99])
@pytest.mark.parametrize("container", [lambda record: record, tuple])
def test_every_transition_comes_back(tmp_path, monkeypatch, batch_size, container):
    monkeypatch.setattr(observer, "_MAX_BATCH_RECORDS", batch_size)
    records = [transition(*record) for record in RECORDS]
    buffer = load_dataset(write(tmp_path / "file", [container(one) for one in records]))
    got = everything(buffer, NStep(1, 1.0))
    assert_same(outcomes(got), outcomes(stacked(records[:3] + records[4:])))
    assert everything(buffer).step_type.tolist() == [0, 1, 1, 2, 0, 2, 0, 2, 1, 2, 0, 2, 1, 2]
    assert buffer.capacity == 14


def test_transitions_are_joined_by_fields_that_are_left_out_too(tmp_path):
    records = [transition(FIRST, MID, 0, 1, 1, 1), transition(MID, MID, 1, 2, 2, 1)]
    records[1].time_step.observation["camera"] = picture(9)
    assert len(load_dataset(write(tmp_path / "file", records), fields=["observation/state"])) == 4


def test_a_policy_s_state_is_skipped_with_a_warning(tmp_path, caplog):
    record = transition(*RECORDS[0])
    record = record._replace(action_step=record.action_step._replace(state=np.float32([1])))
    assert len(load_dataset(write(tmp_path / "file", [record]))) == 2
    (warning,) = warnings_in(caplog)
    assert "'action_step/state'" in warning


def test_compressed_images_are_what_tf_agents_reads(tmp_path):
    file = write(tmp_path / "file", [transition(*one) for one in RECORDS[:3]], compress_image=True)
    read = library.load_tfrecord_dataset([str(file)], add_batch_dim=False, compress_image=True)
    expected = stacked(list(read.as_numpy_iterator()))
    buffer = load_dataset(file)
    assert_same(outcomes(everything(buffer, NStep(1, 1.0))), outcomes(expected))
    assert len(buffer) == 4
    export_dataset(buffer, tmp_path / "out")
    jpegs = exported_files(tmp_path / "out", "steps/observation/camera")
    assert len(set(jpegs)) == 4 and all(jpeg in file.read_bytes() for jpeg in jpegs)


def test_a_damaged_image_is_reported_with_its_episode_unless_that_is_left_out(tmp_path):
    file = write(tmp_path / "file", steps(), compress_image=True)
    *records, last = tf.data.TFRecordDataset(str(file)).as_numpy_iterator()
    with tf.io.TFRecordWriter(str(file)) as writer:
        for record in [*records, last.replace(b"\xff\xd9", b"\0\0")]:
            writer.write(record)
    line = refusal(file)
    assert line.startswith(f"{file}: ") and "in episode 1" in line and "JPEG is cut short" in line
    assert len(load_dataset(file, where=lambda episode: len(episode.reward) == 3)) == 3


def test_a_batched_environment_s_steps_get_a_stream_each(tmp_path):
    streams = steps(0, [2, 1]), steps(10, [4])
    file = write(tmp_path / "file", [stacked(pair) for pair in zip(*streams)])
    buffer = load_dataset(file)
    assert (buffer.num_streams, buffer.capacity) == (2, 10)
    assert_same(everything(buffer), stacked(streams[0] + streams[1]))
    with pytest.raises(InvalidArgumentError, match="num_streams must be 2"):
        load_dataset(file, num_streams=1)


def test_a_batched_environment_s_transitions_get_a_stream_each(tmp_path):
    streams = [[transition(*one) for one in part] for part in (RECORDS[:3], RECORDS[4:7])]
    buffer = load_dataset(write(tmp_path / "file", [stacked(pair) for pair in zip(*streams)]))
    got = everything(buffer, NStep(1, 1.0))
    assert_same(outcomes(got), outcomes(stacked(streams[0] + streams[1])))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("b", cut_short, "cut short"),
        ("b", flip_a_bit, "checksum"),
        ("b", os.remove, "missing"),
        ("b.spec", flip_a_bit, "checksum"),
        ("b.spec", lambda file: file.write_bytes(b""), "not a TFRecordObserver's spec"),
        ("b.spec", lambda file: write(file.with_suffix(""), [np.int32(1)]), "differs"),
    ],
)
def test_damage_gets_one_line_with_the_file_and_the_cause(tmp_path, name, damage, cause):
    for file in "ab":
        write(tmp_path / file, steps())
    damage(tmp_path / name)
    line = refusal(tmp_path)
    assert line.startswith(f"{tmp_path / name}: ") and cause in line


def test_a_file_that_ends_anywhere_within_a_record_is_refused(tmp_path):
    start = write(tmp_path / "file", steps()[:2]).stat().st_size
    end = write(tmp_path / "file", steps()[:3]).stat().st_size
    data = write(tmp_path / "file", steps()).read_bytes()
    # A record has a header of 12 bytes, then its data, and then a checksum of 4 bytes.
    for size in (1, start + 1, start + 8, start + 11, start + 12, start + 13, end - 4, end - 1):
        (tmp_path / "file").write_bytes(data[:size])
        assert refusal(tmp_path / "file").startswith(f"{tmp_path / 'file'}: it is cut short")
    (tmp_path / "file").write_bytes(data[:end])
    assert len(load_dataset(tmp_path / "file")) == 3


def test_other_specs_and_empty_files_are_refused(tmp_path):
    assert "neither a Trajectory nor" in refusal(write(tmp_path / "a", [{"x": np.int32(1)}]))
    write(tmp_path / "b", steps()).write_bytes(b"")
    assert refusal(tmp_path / "b").endswith("it holds no steps")


@pytest.mark.parametrize("batch_size", [1, 3, 99])
def test_split_and_where_choose_whole_episodes_of_interleaved_streams(
    tmp_path, monkeypatch, batch_size
):
    monkeypatch.setattr(observer, "_MAX_BATCH_RECORDS", batch_size)
    streams = steps(0, [2, 1]), steps(10, [4])
    file = write(tmp_path / "file", [stacked(pair) for pair in zip(*streams)])
    for arguments, expected in [
        ({"split": "train[:1]"}, streams[0][:3]),
        ({"split": "train[1:]"}, streams[0][3:] + streams[1]),
        ({"where": lambda episode: len(episode.reward) != 3}, streams[0][3:] + streams[1]),
    ]:
        assert_same(everything(load_dataset(file, **arguments)), stacked(expected))


@pytest.mark.parametrize("batch_size", [1, 99])
def test_an_episode_of_transitions_need_not_begin_at_a_first_step(
    tmp_path, monkeypatch, batch_size
):
    def note_start(episode):
        starts.append(int(episode.observation["state"][1][0]))
        return True

    monkeypatch.setattr(observer, "_MAX_BATCH_RECORDS", batch_size)
    file = write(tmp_path / "file", [transition(*record) for record in RECORDS])
    starts = []
    got = load_dataset(file, where=note_start)
    assert starts == [0, 10, 11, 20, 21, 0]
    assert_same(everything(got, Window(2)), everything(load_dataset(file), Window(2)))
