"""Runs the manual's code blocks and the examples."""

import math
import os
import re
import shlex
import subprocess
import sys

import pytest

from replay_tf.benchmarks import suites
from replay_tf.benchmarks.isolation import loopback_prefix
from replay_tf.benchmarks.report import Report
from replay_tf.cli.main import main
from tests.helpers import ROOT, code_blocks, documented_names

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = sorted((ROOT / "docs" / "examples").glob("*.py"))
# Run before each example, so that its claim does not depend on luck.
SEEDING = f"""
import runpy, tensorflow
runpy.run_path({str(ROOT / "tests" / "seeding.py")!r})["seed_by_name"]("example")
tensorflow.random.set_seed(0)
"""
WITHOUT_CLOUD_STORAGE = """
from replay_tf.benchmarks.robot_data import offline_tfds
offline_tfds()
"""
# What an example is there to show, checked at its end.
CLAIMS = {
    "behaviour_cloning": """
first, *_, last = run.history["val_loss"]
assert last < min(first / 2, 0.15) and len(training) == 4 * len(validation)
chunks, info = validation.get(validation.starts(view), view)
chunks = tf.nest.map_structure(tf.constant, chunks)
observations, targets, _ = for_keras(chunks, info)
errors = tf.boolean_mask(policy(observations) - targets, chunks.mask["action"])
assert abs(tf.reduce_mean(errors**2) / last - 1) < 0.05
""",
    "hindsight": "assert with_it >= 0.9 > without_it",
    "offline_then_online": """
assert len(offline) == len(recorded) and offline_updates >= 2 * (1000 // 64)
assert offline.stats().steps_sampled >= 32 * 50 <= online.stats().steps_sampled
assert agent.train_step_counter.numpy() == offline_updates + 50
""",
    "pixel_control": """
transitions, info = next(iter(buffer.as_dataset(8, replay_tf.NStep(3, GAMMA))))
plain, moved = (x[0].observation.numpy() for x in (transitions, augmented(transitions, info)[0]))
assert plain.shape == moved.shape == (8, 80, 80, 4) and (plain != moved).any()
assert buffer.stats().steps_sampled >= 32 * 49
""",
    "rainbow": """
items, info = next(iter(buffer.as_dataset(64, view)))
assert info.weights.numpy().min() < 0.95
each = agent.loss(items).extra.td_loss
weighted = agent.train(items, weights=info.weights).loss
assert abs(weighted - tf.reduce_mean(each * info.weights)) < 1e-4 < tf.reduce_mean(each) - weighted
""",
    "recurrent_dqn": """
def stored_states():
    return buffer.get(buffer.starts())[0].policy_info["state"]

before = stored_states()
train()
is_refreshed = (stored_states() != before).any(1)
assert 32 < is_refreshed.sum() <= 32 * 9 and before.any(1).mean() > 0.8
""",
}


def scripts(page):
    """A page's blocks run as one script, but for whole programs. test_ray.py runs Ray's."""
    blocks = [block for block in code_blocks(page, "python") if "import ray" not in block]
    together = "\n".join(block for block in blocks if "__main__" not in block)
    return [script for script in (together, *(b for b in blocks if "__main__" in b)) if script]


def case(script, path):
    return pytest.param(
        script, id=path.name, marks=[pytest.mark.tf_agents] * ("tf_agents" in script)
    )


def run_script(text, folder):
    if "load_dataset" in text:
        text = WITHOUT_CLOUD_STORAGE + text
    (folder / "script.py").write_text(text, encoding="utf-8")
    command = [*(loopback_prefix() or []), sys.executable, "script.py"]
    environment = {**os.environ, "NO_GCE_CHECK": "true"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("script", [case(s, page) for page in PAGES for s in scripts(page)])
def test_the_python_in_the_manual_runs(script, tmp_path):
    run_script(script, tmp_path)


def test_no_python_in_the_manual_escapes_the_tests():
    for page in PAGES:
        fences = re.findall(r"^ *```(.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        assert set(fences[::2]) <= {"python", "sh", "diff", "text", "gin", "json"}, page
    with_ray = [page for page in PAGES for b in code_blocks(page, "python") if "import ray" in b]
    assert with_ray == [ROOT / "docs" / "actors.md"]


@pytest.mark.parametrize(
    "example",
    [case(path.read_text(encoding="utf-8") + CLAIMS.get(path.stem, ""), path) for path in EXAMPLES],
)
def test_an_example_trains(example, tmp_path):
    output = run_script(SEEDING + example, tmp_path)
    assert math.isfinite(float(re.search(r"loss (\S+), <\w+: [1-9]", output)[1]))


@pytest.mark.tf_agents
def test_the_commands_in_the_manual_run_in_brief(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(suites, "run", lambda *_: Report())  # test_bench.py runs a benchmark.
    lines = [
        line for page in PAGES for block in code_blocks(page, "sh") for line in block.splitlines()
    ]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("replay-tf ")
    ]
    assert len(commands) > 5
    for command in commands:
        assert main(command + ["--steps=5"] * (command[0] == "train")) == 0, command


def links(page):
    """Each of its links within the project, as a path and an anchor."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    return [((page.parent / (target or page.name)).resolve(), anchor) for target, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists(), path
        if path.parent.name == "reference" and anchor.startswith("replay_tf"):
            # `make docs` checks that a class has the method.
            assert {anchor, anchor.rpartition(".")[0]} & set(documented_names(path)), anchor
        elif anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings
            ], anchor


def test_the_manual_links_to_every_example():
    """Of an example that is a folder, any one file will do."""
    linked = [path for page in PAGES if page.parent != ROOT for path, _ in links(page)]
    for example in (ROOT / "docs" / "examples").resolve().glob("[a-z]*"):
        assert any(path.is_relative_to(example) for path in linked), example.name


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md", "docs/checkpoints.md"])
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"`([\w/]+/(?:\w+\.pyi?)?)`", (ROOT / page).read_text(encoding="utf-8"))
    assert named
    for path in named:
        assert any(ROOT.glob(path)) or any(ROOT.glob(f"replay_tf/**/{path}")), path
