"""What setup.py asks for, and the recipes that go round it. `make test-lowest` tries the floors."""

import importlib.metadata
import re
import runpy
import shlex
import sys
import types

import pytest
from packaging.requirements import Requirement

import replay_tf
from replay_tf.formats.errors import needing_extra
from tests.helpers import ROOT, code_blocks, run_python


def declared_by_setup(monkeypatch):
    declared = {}
    stand_in = types.SimpleNamespace(setup=declared.update, find_packages=lambda **_: [])
    monkeypatch.setitem(sys.modules, "setuptools", stand_in)
    runpy.run_path(str(ROOT / "setup.py"))
    return declared


def requirements(monkeypatch):
    """Those of a plain install, and those of the extras."""
    declared = declared_by_setup(monkeypatch)
    groups = declared["install_requires"], sum(declared["extras_require"].values(), [])
    return [[Requirement(text) for text in group] for group in groups]


def test_setup_has_the_package_s_version(monkeypatch):
    assert declared_by_setup(monkeypatch)["version"] == replay_tf.__version__


def test_the_recipe_that_keeps_tensorflow_has_every_other_requirement(monkeypatch):
    blocks = code_blocks(ROOT / "docs" / "install.md", "sh")
    (recipe,) = (shlex.split(block) for block in blocks if "--no-deps ." in block)
    for needed in requirements(monkeypatch)[0]:
        is_for_one_platform = "sys_platform" in str(needed.marker)  # --prefer-binary serves.
        if needed.name not in ("tensorflow", "tf-agents") and not is_for_one_platform:
            assert (needed.name if needed.marker else str(needed)) in recipe


@pytest.mark.parametrize(("machine", "is_allowed"), [("x86_64", False), ("arm64", True)])
@pytest.mark.parametrize(("name", "version"), [("numba", "0.63.0"), ("ale-py", "0.12.0")])
def test_an_intel_mac_gets_only_versions_with_wheels(
    monkeypatch, name, version, machine, is_allowed
):
    mac = {"sys_platform": "darwin", "platform_machine": machine}
    specifiers = [
        needed.specifier
        for needed in requirements(monkeypatch)[0]
        if needed.name == name and (not needed.marker or needed.marker.evaluate(mac))
    ]
    assert all(version in specifier for specifier in specifiers) == is_allowed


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
        import lazy_loader, sys, sysconfig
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


@pytest.mark.parametrize("error", [ImportError("no h5py"), Exception("too old a protobuf")])
def test_the_advice_for_datasets_is_the_extra_beside_the_installed_tensorflow(monkeypatch, error):
    with pytest.raises(ImportError) as raised, needing_extra():
        raise error
    advice = shlex.split(str(raised.value).splitlines()[-1])
    extra = declared_by_setup(monkeypatch)["extras_require"]["datasets"]
    kept = f"tensorflow=={importlib.metadata.version('tensorflow')}"
    assert advice == ["pip", "install", kept, *extra]
    blocks = code_blocks(ROOT / "docs" / "install.md", "sh")
    (recipe,) = (block for block in blocks if "tensorflow-datasets" in block)
    assert shlex.split(recipe.replace("\\\n", ""))[3:] == extra


def test_nothing_advises_installing_this_package_by_name():
    """No index has it, so pip would find nothing, or a stranger's package."""
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("replay_tf/**/*.py")]
    for file in files:
        assert not re.search(r"pip install\W+replay.tf", file.read_text(encoding="utf-8")), file
