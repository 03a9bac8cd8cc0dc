"""Short runs of the endurance suites, which check that they work but not their figures."""

import json
import math
import os
import re
import sys

import numpy as np
import pytest
import tensorflow as tf

from replay_tf.benchmarks.isolation import loopback_prefix
from replay_tf.benchmarks.report import Options, Report
from replay_tf.cli.bench import ENDURANCE_SUITES
from tests.endurance import cold, data, disk, features, layers, mapped
from tests.endurance.__main__ import SUITES, main
from tests.endurance.measuring import in_this_process, isolated
from tests.endurance.stress import checker as checker_module
from tests.endurance.stress import suite as stress
from tests.endurance.stress.lifetimes import filled_buffer
from tests.endurance.stress.steps import VIEWS, Steps
from tests.helpers import ROOT


def test_the_bench_command_points_only_to_suites_that_are_here():
    assert set(ENDURANCE_SUITES) <= set(SUITES)


def test_every_endurance_command_in_the_manual_names_real_suites():
    manual = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    assert set(",".join(re.findall(r"SUITES=([\w,]+)", manual)).split(",")) == set(SUITES)


def test_a_fault_fails_the_run_and_a_missed_time_does_not(tmp_path, monkeypatch):
    monkeypatch.setitem(SUITES, "slow", lambda options, report: report.at_most("seconds", 2, 1))
    monkeypatch.setitem(SUITES, "torn", lambda options, report: report.at_most("torn saves", 1, 0))
    assert main(["--suites=slow", f"--output={tmp_path}"]) == 0
    assert main(["--suites=slow,torn", f"--output={tmp_path}"]) == 1
    assert main(["--suites=absent"]) == 2


@pytest.mark.long
def test_every_feature_is_timed_in_every_way(recordings):
    case = Options(recordings, ("pong",)).case("pong", 300)
    rows = features._trial(case, batch=2, turns=1, seconds=0.001)
    assert {"Window(2)", "epochs of Window(2)", "get"} <= set(rows)
    assert all(len(row) >= 3 and min(row.values()) > 0 for row in rows.values())


@pytest.mark.long
def test_the_layers_are_each_held_to_their_target(tmp_path, recordings, monkeypatch):
    monkeypatch.setattr(layers, "isolated", in_this_process)
    options = f"--games=pong --scale=0.001 --output={tmp_path} --recordings={recordings}"
    assert main(["--suites=layers", *options.split()]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results["targets"]) == 9
    assert all(row["ratio"] > 0 for row in results["tables"]["Layers"].values())


@pytest.mark.long
@pytest.mark.skipif(
    sys.version_info >= (3, 12) or loopback_prefix() is None,
    reason="TFRecordObserver needs NumPy 1, and TFDS runs only in a loopback-only namespace",
)
def test_every_format_is_loaded_beside_its_library(recordings):
    found = isolated(run_data_suite, recordings, loopback_only=True)
    loads = found["tables"]["Loading datasets"]
    assert len(loads) == 8 and all(
        row["steps"] == 300 and row["ratio"] > 0 for row in loads.values()
    )
    assert len(found["targets"]) == 3 + 2 + 3 * 8


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_directory_is_measured_warm_and_cold(tmp_path, recordings, monkeypatch, colour_screens):
    for suite in (disk, cold):
        monkeypatch.setattr(suite, "isolated", in_this_process)
    np.save(tmp_path / "clip.npy", colour_screens[:100])
    options = f"--games=pong --scale=0 --output={tmp_path} --recordings={recordings}"
    assert main(["--suites=disk,cold", f"--clip={tmp_path}/clip.npy", *options.split()]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    found = {name: row["measured"] for name, row in results["tables"]["Larger than memory"].items()}
    assert found["wrong frames"] == 0 < found["frames checked"] and found["MB on disk"] > 0
    assert len(results["targets"]) == 2 * 4 + 2 + 6


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_mapped_file_is_measured(tmp_path, recordings, monkeypatch, colour_screens):
    monkeypatch.setattr(mapped, "isolated", in_this_process)
    np.save(tmp_path / "clip.npy", colour_screens[:100])
    options = f"--games=pong --scale=0 --output={tmp_path} --recordings={recordings}"
    assert main(["--suites=mapped", f"--clip={tmp_path}/clip.npy", *options.split()]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["tables"]["A mapped file"]["steps"]["measured"] >= 100
    assert len(results["targets"]) == 3


@pytest.mark.long
@pytest.mark.tf_agents
def test_the_example_of_sac_in_four_processes_trains_and_keeps_its_ratio(tmp_path):
    assert main(["--suites=sac", "--scale=0", f"--output={tmp_path}"]) == 0
    (table,) = json.loads((tmp_path / "results.json").read_text())["tables"].values()
    found = {name: row["measured"] for name, row in table.items()}
    assert found["updates"] == 100 and math.isfinite(found["last loss"])
    assert -2000 < found["return of a random policy"] < -800
    # That is 500 steps and then 2 for each update, give or take 200, and some batches read ahead.
    assert 500 <= found["environment steps"] <= 1000


def run_data_suite(recordings):
    data.isolated = in_this_process  # This process is in a namespace already.
    report = Report()
    data.data(Options(recordings, ("pong",), scale=0), report)
    return vars(report)


@pytest.fixture(scope="module")
def stressed():
    return isolated(stress.run_threads, 5, 300)


@pytest.mark.long
@pytest.mark.xdist_group("stress")
def test_threads_that_do_everything_at_once_see_no_wrong_step_and_keep_the_budget(stressed):
    found = stressed
    assert found["steps checked: NumPy"] > 0 and found["checkpoints saved and restored"] > 0
    assert found["wrong steps"] == 0 and found["fullest"] <= 1 < found["least compression"]
    assert found["steps checked: traced sample"] > 0 == found["kept batches that changed"]
    assert found["exits with ops in flight"] > 0 and found["foreign graphs tried"] > 0
    assert any(name.startswith("forks") for name in found) == hasattr(os, "fork")


@pytest.mark.long
@pytest.mark.xdist_group("stress")
def test_a_graph_from_another_process_fails(stressed):
    assert stressed["foreign graphs that ran"] == 0


@pytest.fixture
def stress_steps():
    return Steps(np.random.default_rng(0).integers(256, size=(7, 8, 8, 3), dtype=np.uint8))


@pytest.mark.parametrize("view", VIEWS, ids=repr)
def test_the_stress_suite_sees_a_wrong_value_in_any_leaf(stress_steps, view):
    items, _ = filled_buffer(stress_steps).sample(16, view)
    assert stress_steps.check(items).wrong == 0
    for number in range(len(tf.nest.flatten(items))):
        changed = tf.nest.map_structure(np.copy, items)
        leaf = tf.nest.flatten(changed)[number]
        if leaf.dtype.kind == "f":
            leaf.flat[-1] = -1
        else:
            leaf.flat[-1] = ~leaf.flat[-1]
        assert stress_steps.check(changed).wrong > 0, number


def test_the_stress_suite_sees_a_kept_batch_change(stress_steps, monkeypatch):
    monkeypatch.setattr(checker_module, "_KEPT_SHARE", 1)
    checker, batch = checker_module.Checker(stress_steps), filled_buffer(stress_steps).sample(4)
    checker.check(batch, "NumPy")
    batch[0].observation["image"][3, 7, 7, 2] ^= 1
    checker.check_kept_batches()
    assert checker.counts["kept batches that changed"] == 1
