"""The spellings of a command line. Each command's work is replaced by a note of its flags."""

import pytest
from absl import flags

from replay_tf import ReplayBuffer
from replay_tf.cli import bench, inspect, train
from replay_tf.cli.main import main
from tests.helpers import INT, run_python


@pytest.fixture
def given(tmp_path, monkeypatch):
    found = {}
    for command in (bench, train):
        monkeypatch.setattr(command, "run", lambda values: found.update(values.flag_values_dict()))
    monkeypatch.setattr(
        inspect, "run", lambda values, path: found.update(values.flag_values_dict(), path=path)
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flags").write_text("--config=a\n--root_dir=b\n--gin_param=x\n")
    return found


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("inspect a --json --name=b", {"path": "a", "json": True, "name": "b"}),
        ("inspect -json a -name=b --png -c", {"json": True, "name": "b", "png": "-c"}),
        ("inspect a --json --nojson", {"json": False}),
        ("inspect a --json=0 --json=true", {"json": True}),
        ("inspect a --json=1 --json=false", {"json": False}),
        ("inspect --undefok=x --x=1 -- -a", {"path": "-a"}),
        ("train --flagfile=flags --config c --gin_param y", {"config": "c", "gin_param": [*"xy"]}),
        ("bench --games=a --games b,c --noreverb", {"games": ["b", "c"], "reverb": False}),
    ],
)
def test_flags_can_be_spelt_in_all_of_absl_s_ways(given, line, expected):
    assert main(line.split()) == 0
    assert {name: given[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "did you mean 'train'"),
        ("inspect a --js", "did you mean --json"),
        ("inspect a -j", "did you mean --json"),
        ("inspect a --verbosity=1", "unknown flag --verbosity"),
        ("inspect a --json true", "expected 1 argument"),
        ("inspect a --nojson=1", "does not take an argument"),
        ("train --config=a", "--root_dir"),
        ("bench a", "expected 0 argument"),
    ],
)
def test_misuse_gets_one_line_and_status_2(given, capsys, line, message):
    assert "verbosity" in flags.FLAGS
    assert main(line.split()) == 2
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said and not given


@pytest.mark.parametrize(("line", "status"), [("help", 0), ("-h", 0), ("train -h", 0), ("", 2)])
def test_other_ways_to_the_help(capsys, line, status):
    assert main(line.split()) == status
    assert capsys.readouterr()[bool(status)].startswith("usage: replay-tf")


def test_help_and_a_plain_file_need_no_tensorflow(tmp_path):
    code = """
        import sys
        from replay_tf.cli.main import main
        assert (main(["--help"]), main(["inspect", sys.argv[1]])) == (0, 0)
        assert "tensorflow" not in sys.modules
    """
    ReplayBuffer(INT, 5).save(tmp_path / "file")
    run_python(code, tmp_path / "file")
