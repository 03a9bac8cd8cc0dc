"""Tests the parts of loading that are the same for every format."""

import json
import sys
import threading

import numpy as np
import pytest

from replay_tf import (
    ArraySpec,
    InvalidArgumentError,
    NStep,
    Prioritized,
    RateLimiter,
    ReplayBuffer,
    export_dataset,
    load_dataset,
)
from replay_tf.core.buffer import Buffer
from replay_tf.formats import reader, rlds_writer
from tests.formats.parts import picture, refusal, warnings_in
from tests.helpers import assert_same, episode, everything, filled, step, trajectory_spec


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    steps = episode([1] * 5) + episode([1], first=10) + episode([1, 1], first=20) + [step(30, 0)]
    folder = tmp_path_factory.mktemp("dataset")
    export_dataset(filled(ReplayBuffer(trajectory_spec(), 99), steps), folder)
    return folder


def test_a_smaller_capacity_keeps_the_newest_steps(dataset, caplog):
    assert everything(load_dataset(dataset, capacity=3)).observation.tolist() == [21, 22, 30]
    (warning,) = warnings_in(caplog)
    assert "holds 12 steps" in warning and "newest 3" in warning


def test_later_steps_do_not_continue_the_dataset(dataset):
    buffer = load_dataset(dataset, capacity=99)
    buffer.add_batch(step(31))
    assert 30 not in everything(buffer, NStep(1, 1.0)).time_step.observation


@pytest.mark.parametrize("block_bytes", [reader.BLOCK_BYTES, 1])
def test_whole_episodes_are_shared_out_over_streams(dataset, monkeypatch, caplog, block_bytes):
    monkeypatch.setattr(reader, "BLOCK_BYTES", block_bytes)
    buffer = load_dataset(dataset, num_streams=3)
    assert everything(buffer).observation.tolist() == [*range(6), 10, 11, 30, 20, 21, 22]
    assert buffer.capacity == 18 and not warnings_in(caplog)


@pytest.mark.parametrize("capacity", [None, 99])
@pytest.mark.parametrize("num_streams", [1, 2])
def test_where_is_asked_once_about_each_episode_of_the_split(dataset, capacity, num_streams):
    asked = []

    def where(one):
        asked.append(one.observation.tolist())
        return len(one.reward) != 3

    arguments = {"capacity": capacity, "num_streams": num_streams, "fields": ["reward"]}
    buffer = load_dataset(dataset, split="train[1:]", where=where, **arguments)
    assert asked == [[10, 11], [20, 21, 22], [30]]
    assert everything(buffer).step_type.tolist() == [0, 2, 0]
    assert capacity or buffer.capacity == 2 + num_streams


@pytest.fixture
def nested(tmp_path, monkeypatch):
    """Returns an export with an image, whose first episode is spread over three records."""
    monkeypatch.setattr(reader, "BLOCK_BYTES", 1)
    monkeypatch.setattr(rlds_writer, "_RECORD_BYTES", 1)
    number = ArraySpec((), np.int32)
    spec = {"image": ArraySpec((32, 32, 3), np.uint8), "arm": {"x": number, "y": number}}
    steps = [
        one._replace(observation={"image": picture(0), "arm": {"x": one.observation, "y": 7}})
        for one in episode([1, 2]) + episode([], first=10)
    ]
    export_dataset(filled(ReplayBuffer(trajectory_spec(spec), 9), steps), tmp_path)
    return tmp_path


def test_where_sees_whole_episodes_without_their_images(nested):
    asked = []
    buffer = load_dataset(nested, where=lambda one: asked.append(one) or len(one.reward) == 3)
    assert_same(asked[0].observation, {"arm": {"x": np.int32([0, 1, 2]), "y": np.int32([7] * 3)}})
    assert type(asked[0]) is type(buffer.data_spec) and len(asked) == 2
    assert len(buffer) == 3 and len(buffer.starts(NStep(1, 1.0))) == 2


def test_a_slice_that_starts_within_an_episode_does_not_continue_another(nested):
    buffer = load_dataset(nested, split="train[:1]+train[1:]")
    assert everything(buffer, NStep(1, 1.0)).time_step.observation["arm"]["x"].tolist() == [1]


def test_fields_can_be_moved_copied_and_put_in_the_reward_s_place(nested):
    old = everything(load_dataset(nested))
    fields = {
        "observation": "observation/image",
        "action/to/arm": "observation/arm",
        "policy_info/x": "observation/arm/x",
        "reward": "discount",
    }
    expected = old._replace(
        observation=old.observation["image"],
        action={"to": {"arm": old.observation["arm"]}},
        policy_info={"x": old.observation["arm"]["x"]},
        reward=old.discount,
    )
    assert_same(everything(load_dataset(nested, fields=fields)), expected)


@pytest.mark.parametrize("error", [KeyError("goal"), StopIteration(), ValueError()])
def test_an_error_in_where_passes_through(dataset, error):
    def where(_):
        raise error

    with pytest.raises(type(error)) as caught:
        load_dataset(dataset, where=where)
    assert caught.value is error


def test_a_choice_that_has_no_effect_or_leaves_nothing_is_reported(dataset, caplog):
    assert refusal(dataset, where=lambda _: False).endswith("where= keeps none of its 4 episodes")
    assert refusal(dataset, split="train[:1%]", capacity=9).endswith(
        "slice of its episodes holds no steps"
    )
    load_dataset(dataset, resize=(8, 8))
    assert warnings_in(caplog)[0].startswith("resize= changes nothing")


def test_options_reach_the_buffer_and_a_limiter_does_not_wait(dataset, capsys):
    limiter = RateLimiter(min_size=1, samples_per_insert=1, tolerance=4, timeout=0.01)
    buffer = load_dataset(dataset, sampler=Prioritized(), rate_limiter=limiter, progress=True)
    assert len(buffer) == 12 and buffer.stats().max_priority == 1
    assert "12/12" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fields": ["obsevation"]}, "did you mean 'observation'"),
        ({"fields": 3}, "a list of paths"),
        ({"fields": {"action": 3}}, "a dict from new path to old"),
        ({"fields": {"action": "acton"}}, "did you mean 'action'"),
        ({"fields": {"camera": "observation"}}, "no place for 'camera', only"),
        ({"fields": {"step_type": "action"}}, "cannot give 'action' the path"),
        ({"fields": {"action/": "action"}}, "cannot give 'action' the path"),
        ({"fields": {"action": "action", "action/a": "reward"}}, "inside another"),
        ({"where": "reward > 0"}, "where must be a function"),
        ({"where": lambda one: one.reward > 0}, "one bool for an episode"),
        ({"resize": 64}, "height, width"),
        ({"resize": (64, 0)}, "resize must be at least 1"),
        ({"images": "jpeg"}, "images must be one of"),
        ({"capacity": 0}, "capacity"),
        ({"num_streams": 0}, "num_streams"),
        ({"codec": "rar"}, "codec"),
    ],
)
def test_bad_arguments_are_refused(dataset, arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        load_dataset(dataset, **arguments)


def test_a_wrong_camera_is_answered_with_a_camera_that_exists(tmp_path):
    spec = trajectory_spec({"images": {"ego_view": ArraySpec((), np.int32)}})
    buffer = filled(ReplayBuffer(spec, 9), [step({"images": {"ego_view": 1}}, 0)])
    export_dataset(buffer, tmp_path)
    with pytest.raises(InvalidArgumentError, match="did you mean 'observation/images/ego_view'"):
        load_dataset(tmp_path, fields=["observation/images/top"])


def test_what_is_no_dataset_is_refused(tmp_path):
    (tmp_path / "notes").write_text("nothing")
    gone = tmp_path / "gone"
    assert refusal(gone) == f"{gone}: there is no such file or folder, and nothing is downloaded"
    for path in (tmp_path, tmp_path / "notes"):
        assert refusal(path).startswith(f"{path}: found no dataset")


def test_shards_are_not_named_singly(dataset):
    shards = list(dataset.glob("*.tfrecord*"))
    assert refusal(shards[0]).endswith(f"an RLDS dataset; name its folder, {dataset}")
    with pytest.raises(InvalidArgumentError, match="expected one path"):
        load_dataset(shards)


def test_an_interrupt_leaves_no_thread_reading(dataset, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Buffer, "extend", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load_dataset(dataset)
    assert not [thread for thread in threading.enumerate() if "replay_tf-dataset" in thread.name]


def test_without_the_extra_it_says_what_to_install(dataset, tmp_path, monkeypatch):
    buffer = load_dataset(dataset)
    for name in list(sys.modules):
        if name.startswith(("replay_tf.formats.rlds", "replay_tf.formats.minari")):
            monkeypatch.delitem(sys.modules, name)
    for name in ("tensorflow_datasets", "h5py"):
        monkeypatch.setitem(sys.modules, name, None)
    space = json.dumps({"type": "Discrete"})
    metadata = dict(observation_space=space, action_space=space, total_episodes=1, total_steps=1)
    (tmp_path / "metadata.json").write_text(json.dumps({**metadata, "data_format": "hdf5"}))
    (tmp_path / "main_data.hdf5").touch()
    for call in (load_dataset, lambda path: export_dataset(buffer, path / "out")):
        for path in (dataset, tmp_path):
            with pytest.raises(ImportError, match='pip install .*"tensorflow-datasets'):
                call(path)
