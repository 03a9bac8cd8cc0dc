"""Tests how RLDS episodes end, which are loaded, and which of their own fields."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from replay_tf import Chunk, MonteCarlo, NStep, export_dataset, load_dataset
from tests.formats.parts import cut_short, refusal, warnings_in
from tests.formats.rlds_files import FLAGS, write_rlds
from tests.helpers import FIRST, LAST, MID, assert_same, everything

STEP = {"observation": np.int32, "action": np.int32, "reward": np.float32, **FLAGS}


def record(first=0, rewards=(0, 0), terminal=0, is_last=True, **own):
    """Returns an episode whose last `terminal` steps are marked so."""
    steps = [
        {
            "observation": first + time,
            "action": first + time,
            "reward": reward,
            "is_first": time == 0,
            "is_last": is_last and time == len(rewards) - 1,
            "is_terminal": time >= len(rewards) - terminal,
        }
        for time, reward in enumerate(rewards)
    ]
    return {"steps": steps, **own}


@pytest.mark.parametrize(
    ("ending", "step_types", "last_next_type", "discounts"),
    [
        (record(0, [0, 0, 1], terminal=1), [FIRST, MID, MID], LAST, [1, 1, 0]),
        (record(0, [0, 1, 1], terminal=2), [FIRST, MID, MID], LAST, [1, 1, 0]),
        (record(0, [-1], terminal=1), [FIRST], LAST, [0]),
        (record(0, [1, 0], terminal=1, is_last=False), [FIRST, MID], LAST, [1, 0]),
        (record(0, [1, 2], is_last=False), [FIRST, MID], MID, [1, 1]),
        (record(0, [1, 0], terminal=1), [FIRST, LAST], FIRST, [0, 1]),
        (record(0, [1, np.nan], terminal=1), [FIRST, LAST], FIRST, [0, 1]),
    ],
)
def test_a_final_step_is_an_action_unless_it_only_ends_the_episode(
    tmp_path, ending, step_types, last_next_type, discounts
):
    steps = everything(load_dataset(write_rlds(tmp_path, STEP, [[ending]])))
    assert (steps.step_type.tolist(), steps.discount.tolist()) == (step_types, discounts)
    assert steps.next_step_type[-1] == last_next_type


def test_views_see_a_final_reward_and_a_final_action(tmp_path, caplog):
    episodes = [record(0, [0, 2, 5], terminal=1), record(10, [0, 0], is_last=False), record(20)]
    buffer = load_dataset(write_rlds(tmp_path / "set", STEP, [episodes]))
    assert not warnings_in(caplog)
    assert everything(buffer, MonteCarlo(1.0)).returns[:3].tolist() == [7, 7, 5]
    assert everything(buffer, NStep(1, 1.0)).action_step.action.tolist() == [0, 1, 2, 10, 20]
    actions = everything(buffer, Chunk({"action": range(1)})).steps["action"]
    assert actions.ravel().tolist() == [0, 1, 2, 10, 11, 20]
    export_dataset(buffer, tmp_path / "export")
    assert_same(everything(load_dataset(tmp_path / "export")), everything(buffer))


def test_a_final_reward_that_no_transition_sees_gets_a_warning(tmp_path, caplog):
    load_dataset(write_rlds(tmp_path, STEP, [[record(0, [0, 2], is_last=False), record(5)]]))
    [warning] = warnings_in(caplog)
    assert warning.startswith("1 of the dataset's episodes end with a reward")


def test_an_export_ends_an_episode_that_has_no_boundary_step_as_its_source_did(tmp_path):
    episodes = [record(0, [0, 0, 5], terminal=1), record(10, [0, 0], is_last=False), record(20)]
    export_dataset(load_dataset(write_rlds(tmp_path / "set", STEP, [episodes])), tmp_path / "out")
    [shard] = (tmp_path / "out").glob("*.tfrecord*")
    for episode, written in zip(episodes, tf.data.TFRecordDataset(str(shard)), strict=True):
        features = tf.train.Example.FromString(written.numpy()).features.feature
        for flag in FLAGS:
            expected = [step[flag] for step in episode["steps"]]
            assert list(features[f"steps/{flag}"].int64_list.value) == expected


@pytest.mark.parametrize("nest", [lambda own: own, lambda own: {"episode_metadata": own}])
def test_invalid_episodes_are_left_out_and_counted(tmp_path, caplog, nest):
    episodes = [record(10 * number, **nest({"invalid": number != 1})) for number in range(4)]
    write_rlds(tmp_path, STEP, [episodes], **nest({"invalid": np.bool_}))
    buffer = load_dataset(tmp_path, split="train[:3]", fields=["action"])
    assert everything(buffer).action.tolist() == [10, 11] and buffer.capacity == 2
    assert warnings_in(caplog) == [
        "Left out 2 of the dataset's episodes, which it marks as invalid."
    ]
    assert refusal(tmp_path, split="train[:1]").endswith(
        "that slice of its episodes holds no steps"
    )
    assert "Left out 1 of" in warnings_in(caplog)[-1]


def test_an_episode_s_large_fields_are_loaded_only_by_name(tmp_path, caplog):
    weights = np.arange(256, dtype=np.float32)
    own = {
        "policy": {"weights": tfds.features.Tensor(shape=(256,), dtype=np.float32), "id": np.int32}
    }
    write_rlds(tmp_path, STEP, [[record(policy={"weights": weights, "id": 7})]], **own)
    assert_same(
        everything(load_dataset(tmp_path)).policy_info, {"policy": {"id": np.int32([7, 7])}}
    )
    (warning,) = warnings_in(caplog)
    assert "'policy_info/policy/weights' (1.0 KB that every step would repeat)" in warning
    named = everything(load_dataset(tmp_path, fields=["policy_info/policy/weights"]))
    assert_same(named.policy_info, {"policy": {"weights": np.stack([weights] * 2)}})
    assert len(warnings_in(caplog)) == 1


@pytest.fixture
def shards(tmp_path):
    episodes = [record(10 * number) for number in range(6)]
    write_rlds(tmp_path, STEP, [episodes[:3], episodes[3:]])
    return sorted(tmp_path.glob("*.tfrecord*"))


@pytest.mark.parametrize(("gone", "split", "first"), [(1, "train[:1]", 0), (0, "train[4:5]", 40)])
def test_only_the_shards_that_a_slice_needs_must_be_there(tmp_path, shards, gone, split, first):
    shards[gone].unlink()
    assert everything(load_dataset(tmp_path, split=split)).action.tolist() == [first, first + 1]
    assert refusal(tmp_path) == f"{shards[gone]}: the file is missing"


def rewrite(shard, change):
    records = list(tf.data.TFRecordDataset(str(shard)).as_numpy_iterator())
    with tf.io.TFRecordWriter(str(shard)) as writer:
        for one in change(records):
            writer.write(one)


def without_an_action(records):
    example = tf.train.Example.FromString(records[1])
    example.features.feature["steps/action"].int64_list.value.pop()
    return [records[0], example.SerializeToString(), records[2]]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut_short, "fails its checksum, in episode 5"),
        (lambda shard: rewrite(shard, without_an_action), "description, in episode 4"),
        (lambda shard: rewrite(shard, lambda old: [old[0], b"\xff", old[2]]), "in episode 4"),
        (lambda shard: rewrite(shard, lambda old: old[:1]), "has 1 episodes, but"),
        (lambda shard: rewrite(shard, lambda old: old * 2), "has 6 episodes, but"),
    ],
)
def test_damage_is_reported_with_its_episode(tmp_path, shards, damage, cause):
    damage(shards[1])
    line = refusal(tmp_path, split="train[4:]")
    assert line.startswith(f"{shards[1]}: ") and cause in line


def test_a_shard_outside_the_folder_is_not_read(tmp_path, shards):
    inner = write_rlds(tmp_path / "inner", STEP, [[record()] * 3] * 2)
    info = json.loads((inner / "dataset_info.json").read_text())
    info["splits"][0]["filepathTemplate"] = "../{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
    (inner / "dataset_info.json").write_text(json.dumps(info))
    assert refusal(inner).endswith(f"it names ../{shards[0].name}, outside its folder")
