import copy
import json
import os

import numpy as np
import pytest
from tensorflow_datasets.core import naming

import replay_tf
from replay_tf import (
    InvalidArgumentError,
    Mixture,
    NotEnoughDataError,
    NStep,
    ReplayBuffer,
    export_dataset,
    load_dataset,
)
from replay_tf.core.snapshots.stream import VERSION
from replay_tf.formats import reader, rlds_writer
from tests.core.frames.disk.parts import SPEC as NOISE
from tests.core.frames.disk.parts import noise
from tests.formats import buffers
from tests.formats.parts import cut_short, refusal, warnings_in
from tests.helpers import (
    FLOAT,
    INT,
    ROOT,
    assert_same,
    episode,
    everything,
    filled,
    trajectory_spec,
)


@pytest.fixture(scope="module")
def stretches():
    return buffers.stretches()


def reloaded(buffer, path, **options):
    export_dataset(buffer, path)
    return load_dataset(path, **options)


def assert_alike(got, buffer):
    buffer = copy.deepcopy(buffer)
    buffer.cut()  # A dataset's episodes get no more steps.
    for view in (None, NStep(2, 0.5)):  # The second sees every cut.
        assert_same(everything(got, view), everything(buffer, view))


def test_what_a_release_exported_opens_whole(stretches):
    for version in range(2, VERSION + 1):
        assert_alike(load_dataset(ROOT / f"tests/fixtures/format_{version}/exported"), stretches)


def test_every_bit_and_container_comes_back(tmp_path):
    buffer = buffers.every_dtype()
    got = reloaded(buffer, tmp_path)
    assert_same(everything(got), everything(buffer))
    assert repr(got.data_spec) == repr(buffer.data_spec)


@pytest.mark.parametrize("scheme", ["", "ram:/"])
def test_episodes_that_are_not_whole_come_back(tmp_path, stretches, scheme):
    assert_alike(reloaded(stretches, f"{scheme}{tmp_path}/new/out"), stretches)


def test_blocks_records_and_shards_may_end_anywhere(tmp_path, stretches, monkeypatch, caplog):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 1)
    monkeypatch.setattr(rlds_writer, "_RECORD_BYTES", 1000)
    monkeypatch.setattr(rlds_writer, "_SHARD_BYTES", 3000)
    assert_alike(reloaded(stretches, tmp_path), stretches)
    (split,) = json.loads((tmp_path / "dataset_info.json").read_text())["splits"]
    assert len(split["shardLengths"]) > 2 and sum(map(int, split["shardLengths"])) == 8
    (warning,) = warnings_in(caplog)
    assert warning.startswith("2 of the records go on")


def test_history_comes_back_as_stacks_or_as_history(tmp_path, caplog):
    buffer = buffers.stretches(history=3)
    stacks = reloaded(buffer, tmp_path)
    assert_alike(stacks, buffer)
    assert stacks.stats().unique_frames == buffer.stats().unique_frames + 1  # The padding.
    assert not warnings_in(caplog)
    again = load_dataset(tmp_path, history=3)
    (warning,) = warnings_in(caplog)
    assert warning.startswith("1 of the dataset's episodes begin with stacks")
    assert len(Mixture([again, buffer], [0.5, 0.5]).sample(4)[1].keys) == 4
    # The frames of evicted steps are no longer before the first.
    assert_same(everything(again).observation[2:], everything(buffer).observation[2:])


def test_a_history_of_many_strings_comes_back(tmp_path):
    buffer = ReplayBuffer(trajectory_spec(replay_tf.ArraySpec((16,), bytes)), 9, history=2)
    filled(buffer, [one._replace(observation=[f"{one.observation}"] * 16) for one in episode([1])])
    assert_alike(reloaded(buffer, tmp_path), buffer)


def test_a_dict_keeps_its_streams_apart_and_its_choice_of_frames(tmp_path):
    spec = dict(
        step_type=INT, action=INT, reward=FLOAT, discount=FLOAT, policy_info={"action": INT}
    )
    spec["observation"] = replay_tf.ArraySpec((24, 24, 4), np.uint8)
    buffer = ReplayBuffer(spec, 10, num_streams=2, frames="whole")
    for time in (0, 2):
        numbers = [time + 1, time + 2]
        step = dict.fromkeys(["action", "reward", "discount"], numbers)
        frames = np.full((2, 24, 24, 4), time, np.uint8)
        buffer.add_batch(
            dict(step, step_type=[1, 1], observation=frames, policy_info={"action": [7, 8]})
        )
    got = reloaded(buffer, tmp_path)
    assert_alike(got, buffer)
    assert Mixture([got, buffer], [0.5, 0.5]).sample(2)[0].keys() == spec.keys()


@pytest.mark.tf_agents
def test_a_drop_in_comes_back_with_tf_agents_class(tmp_path):
    from tf_agents.specs import ArraySpec
    from tf_agents.trajectories import Trajectory

    integer, number = ArraySpec((), np.int32), ArraySpec((), np.float32)
    spec = Trajectory(integer, integer, integer, (), integer, number, number)
    buffer = replay_tf.PyHashedReplayBuffer(spec, 9)
    for one in episode([1, 2]):
        buffer.add_batch(Trajectory(*(part if part == () else np.array([part]) for part in one)))
    got = everything(reloaded(buffer, tmp_path))
    assert type(got) is Trajectory and got.reward.tolist() == [1, 2, 0]


@pytest.mark.parametrize("change", ["add", "clear", "update"])
@pytest.mark.parametrize("options", [{}, {"max_bytes": 300_000}, {"directory": "frames"}])
def test_an_export_has_exactly_the_steps_that_were_stored_at_the_call(
    tmp_path, monkeypatch, change, options
):
    def play(first):
        for one in episode([1] * 49, first=first):
            buffer.add_batch(one._replace(observation=noise(one.observation)["image"]))

    def append_after_a_change(*arguments):
        if buffer.stats().steps_added < 600:
            if change == "clear":
                buffer.clear()
            elif change == "update":
                keys = buffer.starts()
                images = np.zeros((len(keys), 64, 64), np.uint8)
                buffer.update(keys, {"observation": images, "action": np.full(len(keys), 7)})
            play(buffer.stats().steps_added)
        return append(*arguments)

    monkeypatch.chdir(tmp_path)
    buffer = ReplayBuffer(trajectory_spec(NOISE["image"]), 100, **options)
    play(0), play(50)
    expected, append = everything(buffer), rlds_writer._append
    monkeypatch.setattr(reader, "BLOCK_BYTES", 1)
    monkeypatch.setattr(rlds_writer, "_append", append_after_a_change)
    assert_same(everything(reloaded(buffer, tmp_path / "out")), expected)
    assert buffer.stats().steps_added == 600


@pytest.mark.parametrize("target", ["mine", "."])
def test_nothing_that_exists_is_replaced(tmp_path, stretches, target):
    (tmp_path / "mine").write_text("notes")
    with pytest.raises(FileExistsError, match="name a new folder"):
        export_dataset(stretches, tmp_path / target)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["notes"]


def test_a_folder_that_appears_during_the_export_is_not_replaced(tmp_path, stretches, monkeypatch):
    def take_the_name(*_):
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "mine").touch()

    monkeypatch.setattr(rlds_writer.Manifest, "write", take_the_name)
    with pytest.raises(OSError):
        export_dataset(stretches, tmp_path / "out")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "mine"]


def test_an_empty_folder_stays_the_folder_that_it_was(tmp_path, stretches, monkeypatch):
    tmp_path.chmod(0o700)
    monkeypatch.chdir(tmp_path)
    os.mkdir(f".{tmp_path.name}.0123abcd.tmp")  # What a killed export left.
    assert_alike(reloaded(stretches, "."), stretches)
    assert "dataset_info.json" in os.listdir() and tmp_path.stat().st_mode & 0o777 == 0o700


def test_files_moved_singly_are_no_dataset_until_the_last(tmp_path, stretches, monkeypatch):
    replace, seen = os.replace, []

    def fail_at_the_last(old, new):
        if str(new) == str(tmp_path / "dataset_info.json"):
            seen.extend([os.listdir(os.path.dirname(old)), refusal(tmp_path)])
            raise OSError("no room")
        replace(old, new)

    monkeypatch.setattr(os, "replace", fail_at_the_last)
    with pytest.raises(OSError, match="no room"):
        export_dataset(stretches, tmp_path)
    assert seen == [["dataset_info.json"], f"{tmp_path}/dataset_info.json: the file is missing"]
    assert not os.listdir(tmp_path)


def test_a_failure_shows_and_leaves_nothing(tmp_path, stretches, monkeypatch):
    seen = []

    def interrupt(*_):
        seen.extend(os.listdir(tmp_path))
        raise KeyboardInterrupt

    monkeypatch.setattr(rlds_writer.Manifest, "write", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export_dataset(stretches, tmp_path / "out")
    assert [name[:5] for name in seen] == [".out."] and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ({"observation": INT}, InvalidArgumentError, "RLDS needs the fields"),
        (INT, InvalidArgumentError, "RLDS needs the fields"),
        ({**trajectory_spec()._asdict(), "is_last": INT}, InvalidArgumentError, "'is_last'"),
        (trajectory_spec(), NotEnoughDataError, "no steps"),
    ],
)
def test_what_cannot_be_rlds_is_refused(tmp_path, spec, error, message):
    with pytest.raises(error, match=message):
        export_dataset(ReplayBuffer(spec, 5), tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("My Robot", "my_robot"),
        ("CartPole_Runs", "cartpole_runs"),
        ("cartpole-v1", "cartpole_v1"),
        ("2024", "replay_2024"),
        ("cart__pole_", "cart__pole_"),
        ("donn\u00e9es", "donn\u00e9es"),
    ],
)
def test_tfds_finds_the_dataset_by_its_folder_or_by_the_name_in_a_warning(
    tmp_path, stretches, caplog, folder, name
):
    export_dataset(stretches, tmp_path / folder / "2.1.0")
    info = json.loads((tmp_path / folder / "2.1.0/dataset_info.json").read_text())
    assert (info["name"], info["version"]) == (name, "2.1.0")
    advice = f"Rename that folder to {name!r} and load '{name}:2.1.0'"
    assert [advice in warning for warning in warnings_in(caplog)] == [True] * (folder != name)
    assert naming.parse_builder_name_kwargs(name)[0].name == name  # TFDS looks in this folder.


def test_a_folder_without_a_version_may_have_any_name(tmp_path, stretches, caplog):
    assert len(reloaded(stretches, tmp_path / ("Run-" * 60))) == len(stretches)
    assert not warnings_in(caplog)


def test_the_manifest_is_checked_and_imports_nothing(tmp_path, stretches, marker):
    export_dataset(stretches, tmp_path / "out")
    file = tmp_path / "out" / "replay_tf.json"
    file.write_text(file.read_text().replace('"replay_tf"', f'"{marker}"'))
    assert type(load_dataset(file.parent).data_spec).__module__ == marker
    file.write_text(file.read_text().replace("[24, 24]", "[24, 12]"))
    assert refusal(file.parent).startswith(f"{file}: it is damaged, or does not match")
    cut_short(file)
    assert refusal(file.parent).startswith(f"{file}: it is not valid JSON")
