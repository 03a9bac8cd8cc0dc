"""That the benchmark runs and checks what it samples. Its figures are no business of a test."""

import json

import numpy as np
import pytest

from replay_tf.benchmarks import peers, stress, trials
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.report import Report
from replay_tf.cli.main import main
from tests.helpers import HAS_TF_AGENTS


@pytest.mark.long
def test_a_small_run_gives_a_table_json_and_a_chart(tmp_path, recordings, capsys):
    options = [
        "--games=pong",
        "--scale=0.001",
        f"--output={tmp_path}",
        f"--recordings={recordings}",
    ]
    assert main(["bench", "--suites=atari", *options]) == 0
    output, results = capsys.readouterr().out, json.loads((tmp_path / "results.json").read_text())
    summary = results["tables"]["Atari, geometric mean over the games"]
    assert summary["replay_tf"]["exact"] and ("TFUniformReplayBuffer" in summary) == HAS_TF_AGENTS
    assert "Skipped Reverb" in output and "resident B/step at" in output
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_threads_that_do_everything_at_once_see_no_wrong_step_and_keep_the_budget():
    found = isolated(stress.run_threads, 5, 300)
    assert found["steps checked"] > 0 and found["checkpoints saved and restored"] > 0
    assert found["wrong steps"] == 0 and found["fullest"] <= 1 < found["least compression"]


def test_a_buffer_that_gives_wrong_frames_is_found_out(recordings, monkeypatch):
    def off_by_one(peer, element):
        return element[0].action.numpy()[:, 0], element[0].observation.numpy() ^ np.uint8(1)

    monkeypatch.setattr(peers.Ours, "unpacked", off_by_one)
    assert not trials.speed(["replay_tf"], "noise", str(recordings), 100, 1, False)["replay_tf"][
        "exact"
    ]


@pytest.mark.parametrize("flag", ["--output=~nobody_here/x", "--recordings=ram://frames"])
def test_a_folder_that_cannot_work_gets_one_line(flag, capsys):
    assert main(["bench", flag]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert flag.partition("=")[2] in line


def test_a_missed_target_says_so():
    report = Report()
    report.at_most("small", 2, 1)
    report.at_least("large", 2, 1)
    assert [target["result"] for target in report.targets] == ["MISSED", "met"]
