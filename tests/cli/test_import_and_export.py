import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import DatasetError, Jpeg, ReplayBuffer, load_dataset
from replay_tf.cli import export
from replay_tf.cli.conditions import make_filter
from replay_tf.cli.main import main
from tests.formats.conftest import no_cloud  # noqa: F401
from tests.formats.rlds_files import image_file, write_cameras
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


def test_import_chooses_renames_resizes_and_compresses(tmp_path):
    write_cameras(tmp_path / "set", [[image_file(number)] * number for number in range(1, 5)])
    flags = "--split=train[:75%] --where=length>1 --where=first(action)!=10 --resize=16x24"
    flags += " --fields=observation/top=observation/camera,action --codec=jpeg:50"
    assert main(f"import set new/out {flags}".split()) == 0
    expected = load_dataset(
        "set",
        split="train[2:3]",
        fields={"observation/top": "observation/camera", "action": "action"},
        resize=(16, 24),
        codec=Jpeg(quality=50),
    )
    assert_same(everything(ReplayBuffer.load("new/out", memory_map=True)), everything(expected))
    for images, is_kept in [("encoded", True), ("decoded", False)]:
        assert main(f"import set out --images={images}".split()) == 0
        assert (image_file(1) in Path("out").read_bytes()) == is_kept


@pytest.mark.parametrize(
    ("text", "is_met"),
    [
        *((text, True) for text in ["info/won==true", "reward == 0.1", "max(reward)==0.3"]),
        *((text, True) for text in ["sum(reward)>0.35", "length<=3", "last(info/won)==1"]),
        *((text, True) for text in ["info/task~DRAWER", "info/task=='open the drawer'"]),
        *((text, True) for text in ["info/task!~cup", "last(info/task)==", f"id!={2**60}"]),
        *((text, True) for text in ["last(reward)==0.3", "min(reward)>0", "reward!=0"]),
        *((text, False) for text in ["info/won!=1", "min(reward)>0.1", "first(info/won)==1"]),
        *((text, False) for text in ["length>3", "info/task!~drawer", "mean(info/won)>=0.5"]),
    ],
)
def test_a_condition_is_met_if_any_step_meets_it(text, is_met):
    info = {
        "won": np.array([0, 0, 1], bool),
        "task": np.array([b"open the drawer"] * 2 + [b""], "O"),
    }
    leaves = {"step_type": np.int32([0, 1, 2]), "reward": np.float32([0.1, 0.3, 0]), "info": info}
    assert make_filter([text])({**leaves, "id": np.full(3, 2**60 + 1)}) is is_met


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_import_works_on_disk_beside_its_output_and_cleans_up(tmp_path, monkeypatch, number):
    assert main("export saved rlds".split()) == 0
    Path("big").mkdir()
    folders = []

    def interrupt(buffer, *_, **__):
        folders.append(Path(buffer._core.directory))
        signal.raise_signal(number)

    monkeypatch.setattr(ReplayBuffer, "save", interrupt)
    handler = signal.getsignal(signal.SIGTERM)
    assert main("import rlds big/out".split()) == 130
    assert folders[0].parent.samefile("big") and not list(Path("big").iterdir())
    assert signal.getsignal(signal.SIGTERM) is handler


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
        ("import rlds out --fields=action=reward,action", 2, "two fields the path 'action'"),
        ("import rlds out --resize=64", 2, "HEIGHTxWIDTH"),
        ("import rlds out --where=reward=1", 2, "--where must be like"),
        ("import rlds out --where=eval(reward)>1", 2, "--where must be like"),
        ("import rlds out --where=length>9 --where=rewad>1", 1, "did you mean 'reward'"),
        ("import rlds out --where=reward>much", 1, "'much' is none"),
        ("import rlds out --where=reward~1", 1, "~ is for text"),
        ("import rlds out --where=length>9", 1, "keeps none of its 2 episodes"),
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
