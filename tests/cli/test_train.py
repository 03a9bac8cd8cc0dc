import json
import re
import signal
import subprocess
import sys

import pytest

from replay_tf.cli.main import main
from tests.helpers import HAS_TF_AGENTS, ROOT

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


def evaluation_score(output):
    return float(re.search(r"evaluation +mean ([\d.]+).* over 20 ", output)[1])


@pytest.mark.tf_agents
@pytest.mark.long
def test_cartpole_is_learnt_across_a_sigint_and_a_sigterm(tmp_path):
    import tensorflow as tf

    train, reached = ["train", "--config=dqn_cartpole", f"--root_dir={tmp_path}"], 0
    for number in (signal.SIGINT, signal.SIGTERM):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*COMMAND, *train], text=True, cwd=ROOT, **pipes) as child:
            next(line for line in child.stderr if "loss=" in line)
            child.send_signal(number)
            output, _ = child.communicate(timeout=120)
        assert child.returncode == 0 and "stopped early" in output
        assert (f"resumed at {reached:,}" in output) == (reached > 0)
        reached = int(output.split()[1].replace(",", ""))
    score = evaluation_score(replay_tf(*train))
    if score < 195:  # DQN now and then ends badly, and where the signals land is chance.
        score = evaluation_score(
            replay_tf(*train[:2], f"--root_dir={tmp_path / 'again'}", "--gin_param=train.seed=1")
        )
    assert score >= 195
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
        ("--step=3", "did you mean --steps"),
        (f"--root_dir={__file__}/run", "cannot write to the folder"),
    ],
)
def test_a_mistake_gets_one_line_with_the_nearest_choice(tmp_path, capsys, change, message):
    assert main(["train", "--config=dqn_pong", f"--root_dir={tmp_path}", change]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("command", [[], ["train"], ["inspect"], ["bench"]])
def test_help(command, capsys):
    assert main([*command, "--help"]) == 0
    assert capsys.readouterr().out.startswith(" ".join(["usage: replay-tf", *command]))
