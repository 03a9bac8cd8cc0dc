from pathlib import Path

import pytest
import tensorflow as tf

from replay_tf import DatasetError, ReplayBuffer, load_dataset
from replay_tf.cli import export
from replay_tf.cli.main import main
from tests.formats.conftest import no_cloud  # noqa: F401
from tests.helpers import assert_same, episode, everything, filled, trajectory_spec


def example(first=0):
    steps = episode([1, 2], first=first) + episode([3], first=first + 10, terminal=False)
    return filled(ReplayBuffer(trajectory_spec(), 9), steps)


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example().save("saved")


def test_there_and_back(capsys):
    assert main("export saved rlds".split()) == main("import rlds again".split()) == 0
    assert_same(everything(ReplayBuffer.load("again")), everything(example()))
    said = capsys.readouterr()
    assert said.out.startswith("wrote rlds: 5 steps in 2 episodes\nwrote again: 5 of 5 steps")
    assert not said.err


def test_the_names_of_what_was_written_are_escaped(capsys):
    assert main(["export", "saved", "a\x1b"]) == main(["import", "a\x1b", "b\x1b"]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith(r"wrote a\x1b: ") and second.startswith(r"wrote b\x1b: ")


def test_import_s_flags_shape_the_buffer():
    flags = "--split=train --fields=observation --capacity=20 --num_streams=2 --history=2"
    assert main("export saved rlds".split()) == 0
    assert main(f"import rlds saved {flags} --prioritized --codec=zstd".split()) == 0
    buffer = ReplayBuffer.load("saved")
    assert (buffer.capacity, buffer.num_streams, buffer.stats().max_priority) == (20, 2, 1)
    assert everything(buffer).observation.shape == (5, 2) and buffer.data_spec.action == ()


def test_export_takes_one_buffer_of_a_checkpoint():
    tf.train.Checkpoint(first=example(), second=example(100)).save("run/ckpt")
    assert main("export run rlds --name=second".split()) == 0
    assert_same(everything(load_dataset("rlds")), everything(example(100)))


def test_shards_become_one_dataset(monkeypatch):
    shards = [example(first)._core for first in (0, 100)]
    monkeypatch.setattr(export, "open_shards", lambda *_: ("run", shards))
    assert main("export run rlds".split()) == 0
    assert everything(load_dataset("rlds")).observation.tolist()[3:7] == [10, 11, 100, 101]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("import gone out", 1, "gone: there is no such file"),
        ("import saved out", 1, "saved: found no dataset"),
        ("import rlds out --fields=acton", 1, "did you mean 'action'"),
        ("import rlds rlds/features.json", 1, "is not a saved buffer"),
        ("import rlds", 2, "expected 2 argument"),
        ("export gone out", 1, "there is no run"),
        ("export saved rlds", 1, "it exists"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(tmp_path, capsys, line, status, message):
    assert main("export saved rlds".split()) == 0
    assert main(line.split()) == status
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said and sorted(path.name for path in tmp_path.iterdir()) == ["rlds", "saved"]


def test_an_import_can_pass_through_a_directory_which_a_failure_leaves_free():
    assert main("export saved rlds".split()) == 0
    (records,) = Path("rlds").glob("*.tfrecord*")
    whole = records.read_bytes()
    records.write_bytes(whole[:-5])
    with pytest.raises(DatasetError) as _held:
        load_dataset("rlds", capacity=9, directory="frames")
    records.write_bytes(whole)
    assert main("import rlds again --directory=frames".split()) == 0
    assert_same(everything(ReplayBuffer.load("again")), everything(example()))
