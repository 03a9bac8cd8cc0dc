"""Tests loading datasets that TFDS wrote, and what TFDS reads of our exports."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest

from replay_tf import InvalidArgumentError, MonteCarlo, NStep, export_dataset, load_dataset
from replay_tf.benchmarks.isolation import isolated, loopback_prefix
from replay_tf.formats import decoding, reader
from replay_tf.formats.reader import by_path
from tests.formats import buffers, with_tfds
from tests.formats.parts import (
    cut_short,
    exported_files,
    flip_a_bit,
    refusal,
    text,
    trajectories,
    warnings_in,
)
from tests.formats.rlds_files import as_tfds_decodes
from tests.helpers import FIRST, MID, ROOT, assert_same, everything, mapped, stacked

pytestmark = pytest.mark.xdist_group("rlds")
ROBOT = "data/robot/small/1.0.0"
SHARD = "robot-train.tfrecord-00001"


@pytest.fixture(scope="module")
def exported():
    stretches = buffers.stretches(history=2)
    return {"dtypes": buffers.every_dtype(), "stretches": stretches, "jpegs": buffers.jpegs()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, exported):
    if loopback_prefix() is None and not os.environ.get("REPLAY_TF_REQUIRE_RAY"):
        pytest.skip("TFDS's builders are run only in a loopback-only network namespace")
    folder = tmp_path_factory.mktemp("rlds")
    for name, buffer in exported.items():
        export_dataset(buffer, folder / "exports" / name)
    environment = {"PYTHONPATH": str(ROOT), "NO_GCE_CHECK": "true"}
    isolated(with_tfds.run, str(folder), loopback_only=True, **environment)
    return folder


@pytest.fixture(scope="module")
def read(folder):
    return pickle.loads((folder / "read.pickle").read_bytes())


@pytest.fixture(scope="module")
def expected(read):
    def fields(episode):
        steps = episode["steps"]
        for one, following in zip(steps, [*steps[1:], {"is_terminal": False}]):
            seen = {key: part for key, part in one["observation"].items() if key != "contacts"}
            metadata = {"id": episode["episode_metadata"]["id"]}
            info = {"instruction": text(one["instruction"]), "episode_metadata": metadata}
            discount = 0 if following["is_terminal"] else one["discount"]
            yield seen, one["action"], info, one["reward"], discount

    return trajectories([list(fields(episode)) for episode in read["robot"]])


@pytest.fixture
def robot(folder, tmp_path):
    return shutil.copytree(folder / ROBOT, tmp_path / "robot" / "1.0.0")


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("block_bytes", [reader.BLOCK_BYTES, 1])
def test_it_loads_what_tfds_reads(folder, expected, caplog, monkeypatch, block_bytes):
    monkeypatch.setattr(reader, "BLOCK_BYTES", block_bytes)
    buffer = load_dataset(folder / ROBOT)
    assert_same(everything(buffer), expected)
    assert buffer.capacity == len(buffer) == 12
    outcomes = everything(buffer, NStep(1, 1.0)).next_time_step
    assert outcomes.discount.tolist() == [0.5, 0.5, 0, 0.5, 0.5, 0, 0.5]
    skipped, unseen = warnings_in(caplog)
    assert "'observation/contacts'" in skipped and "'policy_info/episode_metadata/notes'" in skipped
    assert unseen.startswith("1 of the dataset's episodes have a reward on their final step")


@pytest.mark.parametrize(
    "level", ["data", "data/robot", "data/robot/small", ROBOT + "/features.json"]
)
def test_any_level_of_the_folder_will_do(folder, monkeypatch, level):
    monkeypatch.setenv("HOME", str(folder))
    buffer = load_dataset(f"~/{level}", split="val", fields=["action"])
    assert everything(buffer).action.tolist() == [20, 21, 22]


@pytest.mark.parametrize("split", with_tfds.SPLITS)
def test_a_split_gives_the_episodes_of_tfds_in_its_order(folder, read, split):
    buffer = load_dataset(folder / ROBOT, split=split, fields=["action"])
    assert everything(buffer).action.tolist() == read[split]


def test_fields_that_are_left_out_are_not_decoded(folder, expected, monkeypatch, caplog):
    monkeypatch.setattr(decoding, "read_images", None)
    buffer = load_dataset(folder / ROBOT, fields=["observation/joints", "policy_info/instruction"])
    kept = expected._replace(
        observation={"joints": expected.observation["joints"]},
        action=(),
        policy_info={"instruction": expected.policy_info["instruction"]},
    )
    assert_same(everything(buffer), kept)
    assert not any("Skipped" in warning for warning in warnings_in(caplog))


@pytest.mark.parametrize("fields", [None, ["action"]])
def test_a_number_that_cannot_be_held_is_never_made_up(robot, caplog, fields):
    edit(robot / "features.json", "tensorflow_datasets.core.features.scalar.Scalar", "my.Number")
    buffer = load_dataset(robot, fields=fields)
    assert everything(buffer).discount == ()
    assert "'discount' (it is not numbers of one shape)" in warnings_in(caplog)[0]
    with pytest.raises(InvalidArgumentError, match="needs the field 'discount'"):
        buffer.sample(1, NStep(1, 0.9))


def test_a_reward_that_cannot_be_held_gives_no_returns(robot, caplog):
    file = robot / "features.json"
    features = json.loads(file.read_text())
    step = features["featuresDict"]["features"]["steps"]["sequence"]["feature"]
    fields = step["featuresDict"]["features"]
    fields["reward"] = fields["observation"]["featuresDict"]["features"]["contacts"]
    file.write_text(json.dumps(features))
    buffer = load_dataset(robot)
    assert buffer.sample(1, NStep(1, 0.9))[0].next_time_step.reward == ()
    assert "'reward' (it is not numbers of one shape)" in warnings_in(caplog)[0]
    with pytest.raises(InvalidArgumentError, match="needs the field 'reward'"):
        buffer.sample(1, MonteCarlo(0.9))


def test_the_only_split_and_the_missing_fields_need_no_naming(folder):
    info = {"goal": np.int32([1, 2])}
    expected = trajectories([[(np.int32([number, 0]), (), info, 0, 1) for number in (7, 8)]])
    # Without is_last, the final step is an action.
    expected = expected._replace(
        step_type=np.int32([FIRST, MID]), next_step_type=np.int32([MID] * 2)
    )
    assert_same(everything(load_dataset(folder / "bare")), expected)


def test_the_older_layout_of_features_json_is_read(folder, robot, expected):
    shutil.copy(folder / "old.json", robot / "features.json")
    assert_same(everything(load_dataset(robot)), expected)


def test_a_choice_is_never_made_for_the_user(robot):
    with pytest.raises(InvalidArgumentError, match="no split 'test', only .*'val'"):
        load_dataset(robot, split="test")
    edit(robot / "dataset_info.json", '"train"', '"test"')
    assert "choose a split from" in refusal(robot)
    shutil.copytree(robot, robot.with_name("2.0.0.incompleteAB12"))
    shutil.copytree(robot, robot.with_name("1.1.0"))
    assert f"2 datasets; name one of {robot}, " in refusal(robot.parent)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (SHARD, cut_short, "cut short"),
        (SHARD, flip_a_bit, "checksum"),
        (SHARD, os.remove, "missing"),
        (SHARD, lambda file: file.write_bytes(b""), "has 0 episodes, but dataset_info.json says 2"),
        ("features.json", cut_short, "not valid JSON"),
        ("features.json", os.remove, "missing"),
        ("features.json", lambda file: file.write_text("[]"), "does not describe features"),
        ("features.json", lambda file: edit(file, '"steps"', '"rows"'), "not RLDS"),
        ("dataset_info.json", cut_short, "not valid JSON"),
        ("dataset_info.json", lambda file: edit(file, '"tfrecord"', '"riegeli"'), "riegeli"),
    ],
)
def test_damage_gets_one_line_with_the_file_and_the_cause(robot, name, damage, cause):
    damage(robot / name)
    line = refusal(robot)
    assert line.startswith(f"{robot / name}: ") and cause in line


@pytest.mark.parametrize(
    ("old", "new"), [('"32"', '"16"'), ('"instruction"', '"other"'), ('"is_', '"was_')]
)
def test_records_must_match_the_features(robot, old, new):
    edit(robot / "features.json", old, new)
    assert "tfrecord-00000: a record does not match" in refusal(robot)


@pytest.mark.parametrize("is_old", [False, True])
def test_no_class_or_module_that_a_file_names_is_imported(folder, robot, marker, caplog, is_old):
    if is_old:
        shutil.copy(folder / "old.json", robot / "features.json")
    text_class = "tensorflow_datasets.core.features.text_feature.Text"
    edit(robot / "features.json", text_class, f"{marker}.Text")
    edit(robot / "dataset_info.json", '"robots"', json.dumps(marker))
    assert list(load_dataset(robot).data_spec.policy_info) == ["episode_metadata"]
    assert f"'policy_info/instruction' (it is a '{marker}.Text')" in warnings_in(caplog)[0]


@pytest.mark.parametrize("name", ["dtypes", "stretches"])
def test_tfds_reads_every_bit_of_an_export(exported, read, name):
    def as_array(value):
        return text(value) if isinstance(value, bytes) else value

    steps = [mapped(as_array, one) for episode in read[name] for one in episode["steps"]]
    got = by_path(stacked(steps))
    for path, array in by_path(everything(exported[name])).items():
        if array.size:
            assert_same(got.pop(path.removeprefix("policy_info/")), array)
    assert list(got) == ["is_first", "is_last", "is_terminal"]


def test_tfds_decodes_the_jpegs_of_an_export_and_the_pngs_among_them(folder, read):
    got = stacked([one["observation"] for episode in read["jpegs"] for one in episode["steps"]])
    for name, channels in {"colour": 3, "grey": 1}.items():
        files = exported_files(folder / "exports/jpegs", f"steps/observation/{name}")
        assert_same(got[name], np.stack(as_tfds_decodes([files], channels)))


def test_an_export_has_the_flags_of_rlds(read):
    letters = {"is_first": "F", "is_last": "L", "is_terminal": "T"}
    flags = [
        ["".join(letters[name] for name in letters if one[name]) for one in episode["steps"]]
        for episode in read["stretches"]
    ]
    assert flags == [["", "", "LT"], ["F", "", "LT"], ["F", "L"], ["F", ""], ["", ""], ["F", ""]]
