"""Tests the parts of loading that are the same for every format."""

import json
import sys
import threading

import pytest

from replay_tf import (
    InvalidArgumentError,
    NStep,
    Prioritized,
    RateLimiter,
    ReplayBuffer,
    export_dataset,
    load_dataset,
)
from replay_tf.core.buffer import Buffer
from replay_tf.formats import reader
from tests.formats.parts import refusal, warnings_in
from tests.helpers import episode, everything, filled, step, trajectory_spec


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
        ({"capacity": 0}, "capacity"),
        ({"num_streams": 0}, "num_streams"),
        ({"codec": "rar"}, "codec"),
    ],
)
def test_bad_arguments_are_refused(dataset, arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        load_dataset(dataset, **arguments)


def test_what_is_no_dataset_is_refused(tmp_path):
    (tmp_path / "notes").write_text("nothing")
    assert refusal(tmp_path / "gone") == f"{tmp_path / 'gone'}: there is no such file or folder"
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
