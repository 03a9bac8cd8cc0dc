"""Runs the manual's code blocks and the examples."""

import importlib.metadata
import math
import re
import runpy
import shlex
import subprocess
import sys
import types

import pytest
from packaging.requirements import Requirement

from replay_tf.benchmarks import suites
from replay_tf.benchmarks.report import Report
from replay_tf.cli.main import main
from tests.helpers import ROOT, code_blocks, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = sorted((ROOT / "docs" / "examples").glob("*.py"))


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
    (folder / "script.py").write_text(text, encoding="utf-8")
    done = subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("script", [case(s, page) for page in PAGES for s in scripts(page)])
def test_the_python_in_the_manual_runs(script, tmp_path):
    run_script(script, tmp_path)


@pytest.mark.parametrize(
    "example", [case(path.read_text(encoding="utf-8"), path) for path in EXAMPLES]
)
def test_an_example_trains(example, tmp_path):
    output = run_script(example, tmp_path)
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


def requirements(monkeypatch):
    """Those of a plain install, and those of the extras."""
    declared = {}
    stand_in = types.SimpleNamespace(setup=declared.update, find_packages=lambda **_: [])
    monkeypatch.setitem(sys.modules, "setuptools", stand_in)
    runpy.run_path(str(ROOT / "setup.py"))
    groups = declared["install_requires"], sum(declared["extras_require"].values(), [])
    return [[Requirement(text) for text in group] for group in groups]


def test_the_recipe_that_keeps_tensorflow_has_every_other_requirement(monkeypatch):
    blocks = code_blocks(ROOT / "docs" / "install.md", "sh")
    (recipe,) = (shlex.split(block) for block in blocks if "--no-deps ." in block)
    for needed in requirements(monkeypatch)[0]:
        if needed.name not in ("tensorflow", "tf-agents"):
            assert (needed.name if needed.marker else str(needed)) in recipe


def test_every_requirement_has_a_floor_and_none_overwrites_opencv(monkeypatch):
    plain, extras = requirements(monkeypatch)
    assert not [needed for needed in plain + extras if "opencv" in needed.name]
    assert not [needed for needed in plain if ">=" not in str(needed.specifier)]


def test_a_plain_install_can_write_summaries(monkeypatch):
    """They need TensorBoard, which TensorFlow may or may not bring."""
    ours = requirements(monkeypatch)[0]
    brought = map(Requirement, importlib.metadata.requires("tensorflow"))
    assert "tensorboard" in [
        needed.name
        for needed in (*ours, *brought)
        if not needed.marker or needed.marker.evaluate({"extra": ""})
    ]


@pytest.mark.parametrize("distribution", ["tensorflow", "tensorflow-cpu"])
def test_the_printed_recipe_is_the_manuals_for_the_installed_tensorflow(tmp_path, distribution):
    record = tmp_path / f"{distribution.replace('-', '_')}-2.19.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {distribution}\nVersion: 2.19.1\n")
    code = """
        import sys, sysconfig
        sys.path = [sys.argv[1], "", sysconfig.get_path("stdlib"), *(
            folder for folder in sys.path if folder.endswith("lib-dynload")
        )]
        try:
            import replay_tf.agents
        except ImportError as error:
            print(error)
    """
    printed = re.findall("pip install .*", run_python(code, tmp_path))
    blocks = code_blocks(ROOT / "docs" / "install.md", "sh")
    (recipe,) = (block for block in blocks if "tf-keras" in block)
    assert printed == re.findall("pip install .*", recipe)
    (keras,) = (line for line in printed if "tf-keras" in line)
    assert "--no-deps" in keras and "tf-keras==2.19.*" in keras


def test_the_benchmark_skips_its_drawn_scenes_without_opencv(tmp_path):
    code = """
        import sys
        sys.modules["cv2"] = None
        from replay_tf.benchmarks import comparison, report, workloads
        measured, found = [], report.Report()

        def memory(peer, names, options, steps):
            step = workloads.Workload.in_folder(names[0], options.folder).example()
            measured.append(step.observation.shape)
            return {"resident": 1, "frames": 1}

        comparison._memory, comparison.available = memory, lambda *_: []
        comparison._speed = comparison._times_beside_uniform = lambda *_: {}
        comparison.workloads(report.Options(sys.argv[1], ("pong",), 0), found)
        print(measured, found.notes)
    """
    output = run_python(code, tmp_path)
    assert output.startswith("[(4, 84, 84), (84, 84, 4), (17,)]")
    assert "Skipped the scenes that OpenCV draws" in output


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor
