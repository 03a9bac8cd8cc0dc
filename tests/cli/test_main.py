"""Tests how a command line is parsed. Each command's work is replaced by a note of its flags."""

import shutil
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from absl import flags

from replay_tf import ReplayBuffer, __version__
from replay_tf.cli import bench, inspect, train
from replay_tf.cli.main import main
from tests.helpers import INT, filled, python, run_python, spec_like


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


def test_it_prints_its_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"replay-tf {__version__}\n"


def test_help_and_a_plain_file_need_no_tensorflow(tmp_path):
    code = """
        import sys
        from replay_tf.cli.main import main
        assert (main(["--help"]), main(["inspect", sys.argv[1]])) == (0, 0)
        assert "tensorflow" not in sys.modules
    """
    ReplayBuffer(INT, 5).save(tmp_path / "file")
    run_python(code, tmp_path / "file")


ODD_NAME = "red\x1b[31m\x9b\x07"
ESCAPED_NAME = r"red\x1b[31m\x9b\x07"


@pytest.mark.parametrize(
    "line",
    [
        ["inspect", ODD_NAME],
        ["inspect", "saved", f"--{ODD_NAME}"],
        ["export", ODD_NAME, "out"],
        ["train", f"--config={ODD_NAME}", "--root_dir=run"],
    ],
)
def test_an_error_escapes_the_names_in_it(tmp_path, monkeypatch, capsys, line):
    monkeypatch.chdir(tmp_path)
    assert main(line) != 0
    said = capsys.readouterr().err
    assert ESCAPED_NAME in said and said.rstrip("\n").isprintable()


def test_the_name_of_a_missing_directory_is_escaped(tmp_path, capsys):
    frames = np.random.default_rng(0).integers(0, 256, (40, 512, 512), np.uint8)
    with ReplayBuffer(spec_like(frames[0]), 40, directory=tmp_path / ODD_NAME) as buffer:
        tf.train.Checkpoint(replay=filled(buffer, frames)).save(tmp_path / "ckpt")
    shutil.rmtree(tmp_path / ODD_NAME)
    assert main(["inspect", str(tmp_path)]) == 1
    said = capsys.readouterr().err
    assert ESCAPED_NAME in said and said.rstrip("\n").isprintable()


@pytest.mark.parametrize("error", ["ImportError", "RuntimeError"])
def test_log_lines_and_unexpected_errors_are_escaped(error):
    code = f"""
        import logging
        from replay_tf.cli import inspect, main

        def run(values, path):
            logging.getLogger("replay_tf").warning("about %s", path)
            raise {error}(path)

        inspect.run = run
        main.run()
    """
    command, options = python(code, "inspect", ODD_NAME)
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 1
    assert done.stderr.count(ESCAPED_NAME) == 2 and done.stderr.replace("\n", "").isprintable()
