import json
import os
import re
import signal
import subprocess
import sys

import pytest

from replay_tf.cli.main import main
from replay_tf.core.paths import locate
from replay_tf.training import run_folder
from tests.helpers import HAS_TF_AGENTS, ROOT, run_python

COMMAND = [sys.executable, "-m", "replay_tf.cli.main"]


def replay_tf(*arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert all(re.match("warm-up|training|$", line) for line in done.stderr.splitlines()), (
        done.stderr
    )
    return done.stdout


def inspected(root, capsys):
    assert main(["inspect", str(root), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.tf_agents
def test_pong_trains_quietly_and_resumes(tmp_path, capsys):
    root = tmp_path / "my run é"
    train = ["train", "--config=dqn_pong", f"--root_dir={root}"]
    assert "1,040, with 10 updates" in replay_tf(*train, "--steps=1040")
    assert "1,080, resumed at 1,040, with 20 updates" in replay_tf(*train, "--steps=1080")
    figures = inspected(root, capsys)
    assert figures["steps"] == 1080 + figures["episodes"]
    assert figures["bytes_used"] < figures["bytes_uncompressed"] / 20
    assert main([*train, "--gin_param=environment.game=breakout"]) == 1
    assert "plays 'pong', not 'breakout'" in capsys.readouterr().err


@pytest.mark.tf_agents
@pytest.mark.long
def test_a_run_with_a_directory_resumes_after_it_has_moved(tmp_path, capsys):
    bindings = ["replay.directory=frames", "replay.codec=none", "train.warmup_steps=900"]
    train = ["train", "--config=dqn_pong", *(f"--gin_param={one}" for one in bindings)]
    assert main([*train, f"--root_dir={tmp_path / 'run'}", "--steps=100"]) == 0
    (tmp_path / "run").rename(moved := tmp_path / "moved")
    assert main([*train, f"--root_dir={moved}", "--steps=200"]) == 0
    assert re.search("resumed at 100.* on disk", capsys.readouterr().out, re.DOTALL)
    figures = inspected(moved, capsys)
    assert (figures["steps"], figures["directories"]) == (200, [str(moved / "frames")])
    assert figures["bytes_on_disk"] > 0.8 * figures["bytes_used"]


@pytest.mark.tf_agents
@pytest.mark.long
def test_cartpole_is_learnt(tmp_path, monkeypatch):
    for pool in ("INTRA", "INTER"):  # With one thread and one seed, every run is the same run.
        monkeypatch.setenv(f"TF_NUM_{pool}OP_THREADS", "1")
    output = replay_tf("train", "--config=dqn_cartpole", f"--root_dir={tmp_path}")
    assert float(re.search(r"evaluation +mean ([\d.]+).* over 20 ", output)[1]) >= 195


@pytest.mark.tf_agents
@pytest.mark.long
def test_a_sigint_and_a_sigterm_each_save_the_run(tmp_path, capsys):
    import tensorflow as tf

    train = ["train", "--config=dqn_cartpole", f"--root_dir={tmp_path}", "--steps=90000"]
    reached = 0
    for number in (signal.SIGINT, signal.SIGTERM):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*COMMAND, *train], text=True, cwd=ROOT, **pipes) as child:
            next(line for line in child.stderr if "loss=" in line)
            child.send_signal(number)
            output, _ = child.communicate(timeout=120)
        assert child.returncode == 0 and "stopped early" in output
        assert (f"resumed at {reached:,}" in output) == (reached > 0)
        reached = int(output.split()[1].replace(",", ""))
        figures = inspected(tmp_path, capsys)
        assert figures["steps"] - figures["episodes"] == reached
    files = (tmp_path / "summaries").iterdir()
    events = (e for file in files for e in tf.compat.v1.train.summary_iterator(str(file)))
    tags = {value.tag for event in events for value in event.summary.value}
    assert {"score/mean", "learner/loss", "replay/bytes_used"} <= tags


@pytest.mark.tf_agents
def test_ape_x_trains_from_actor_processes(tmp_path, capsys):
    options = ["--config=apex_pong", "--steps=1400", "--gin_param=actors.count=2"]
    assert "1,400, with 25 updates" in replay_tf("train", f"--root_dir={tmp_path}", *options)
    figures = inspected(tmp_path, capsys)
    assert (figures["num_streams"], figures["steps"] - figures["episodes"]) == (2, 1400)
    assert figures["prioritized"] and 0 < figures["mean_priority"] != 1


@pytest.mark.tf_agents
def test_a_run_can_live_under_a_scheme(tmp_path):
    """It runs in a new process, where the path itself loads TensorFlow, and with no OpenCV."""
    code = """
        import os, sys
        sys.modules["cv2"] = None
        os.environ.pop("TF_USE_LEGACY_KERAS", None)
        from replay_tf.cli.main import main
        os.chdir(sys.argv[1])
        train = ["train", "--config=dqn_pong", "--root_dir=ram://runs/pong/"]
        print(main([*train, "--steps=10"]), main([*train, "--steps=20"]))
        print(main(["inspect", "ram://runs/pong"]))
        print("another game:", main([*train, "--gin_param=environment.game=qbert"]))
    """
    output = run_python(code, tmp_path)
    assert not os.listdir(tmp_path)
    assert "20, resumed at 10" in output and "ram://runs/pong/checkpoints/ckpt-20" in output
    assert "another game: 1" in output


@pytest.mark.tf_agents
def test_a_budget_that_holds_too_few_steps_to_learn_from_is_refused(tmp_path, capsys):
    bindings = ["replay.max_bytes=1e6", "replay.codec='none'", "agent.n_step=200"]
    bindings += ["train.warmup_steps=300", "network.dense=(8,)"]
    train = ["train", "--config=dqn_pong", f"--root_dir={tmp_path}", "--steps=400"]
    assert main([*train, *(f"--gin_param={binding}" for binding in bindings)]) == 1
    assert "replay.max_bytes = 1,000,000 holds only" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.skipif(HAS_TF_AGENTS, reason="TF-Agents is installed")
def test_without_tf_agents_the_recipe_is_given(tmp_path, capsys):
    import replay_tf

    assert main(["train", "--config=dqn_pong", f"--root_dir={tmp_path}"]) == 1
    assert "pip install --no-deps tf-agents" in capsys.readouterr().err
    with pytest.raises(ImportError, match="pip install --no-deps tf-agents"):
        replay_tf.PyHashedReplayBuffer  # noqa: B018


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--config=dqn_png", "did you mean 'dqn_pong'"),
        ("--gin_param=train.batchsize=3", "did you mean 'train.batch_size'"),
        ("--gin_param=environment.game=breakuot", "did you mean 'breakout'"),
        ("--gin_param=environment.game=cartpole", "did you mean 'CartPole-v1'"),
        ("--steps=many", "train.steps must be a whole number"),
        ("--root_dir=run[1]", "has a '[' in it"),
        ("--root_dir=run\\1", "has a '\\' in it"),
        ("--root_dir=run\udcff", "is not UTF-8"),
        ("--root_dir=~nobody_here/x", "home folder that does not exist"),
        ("--config=~nobody_here/x", "home folder that does not exist"),
        ("--root_dir=nowhere://x", "no file system for nowhere://"),
        ("--gin_param=replay.capacity=1", "needs at least 2"),
        ("--step=3", "did you mean --steps"),
        (f"--root_dir={__file__}/run", "cannot write to the folder"),
    ],
)
def test_a_mistake_gets_one_line_with_the_nearest_choice(
    tmp_path, monkeypatch, capsys, change, message
):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--config=dqn_pong", "--root_dir=run", "--steps=5", change]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("wildcard", ["*", "?"])
def test_a_run_folder_is_refused_only_if_its_wildcard_fits_another(tmp_path, capsys, wildcard):
    root = tmp_path / f"run{wildcard}"
    for _ in range(2):
        run_folder.claim(locate(root), "pong")
    (tmp_path / "run1").mkdir()
    assert main(["train", "--config=dqn_pong", f"--root_dir={root}"]) == 1
    assert f"has a '{wildcard}' in it" in capsys.readouterr().err


@pytest.mark.parametrize("game", ["combat", "joust", "ALE/MazeCraze-v5", "warlords"])
def test_a_game_that_would_end_the_process_gets_one_line(tmp_path, game):
    train = ["train", "--config=dqn_pong", f"--root_dir={tmp_path}"]
    command = [*COMMAND, *train, f"--gin_param=environment.game={game}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 1
    assert re.fullmatch(r"replay-tf: ale-py does not offer .*\n", done.stderr)


@pytest.mark.parametrize("command", [[], ["train"], ["inspect"], ["bench"]])
def test_help(command, capsys):
    assert main([*command, "--help"]) == 0
    assert capsys.readouterr().out.startswith(" ".join(["usage: replay-tf", *command]))
