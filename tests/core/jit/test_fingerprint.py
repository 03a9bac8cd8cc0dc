"""A cached kernel is compiled anew when anything that was compiled into it changes."""

import ast
import importlib
import os
import sys
import time
from pathlib import Path

import numba
import pytest

from replay_tf.core.jit import cache, decorators
from tests.helpers import ROOT

# The kernel imports `middle`, and only that imports `deepest`.
MODULES = {
    "deepest": """
from replay_tf.core.jit.decorators import subroutine

HUNDREDS = 100

@subroutine
def thousands():
    return 1000
""",
    "middle": """
from deepest import (
    HUNDREDS,
    thousands,
)
from replay_tf.core.jit.decorators import subroutine

ONES = 1

@subroutine
def rest():
    return thousands() + HUNDREDS + 10
""",
    "top": """
import middle
from replay_tf.core.jit.decorators import kernel

@kernel
def total():
    return middle.rest() + middle.ONES
""",
    "unrelated": "NUMBER = 1\n",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the kernel as a new process would, and returns its result and its compilations."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    for name, source in MODULES.items():
        (tmp_path / f"{name}.py").write_text(source)

    def forget_modules():
        for name in MODULES:
            sys.modules.pop(name, None)
        cache.fingerprint.cache_clear()
        cache._read_source.cache_clear()

    def run():
        forget_modules()
        monkeypatch.setattr(cache, "_STARTED", time.time())
        importlib.import_module("unrelated")
        total = importlib.import_module("top").total
        return total(), sum(total.stats.cache_misses.values())

    yield run
    forget_modules()


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    "module, old, new, total",
    [
        pytest.param("middle", "ONES = 1", "ONES = 2", 1112, id="a constant"),
        pytest.param("middle", "+ 10", "+ 20", 1121, id="a subroutine"),
        pytest.param("deepest", "= 100", "= 200", 1211, id="an indirect constant"),
        pytest.param("deepest", "return 1000", "return 2000", 2111, id="an indirect subroutine"),
    ],
)
def test_a_change_in_an_imported_module_is_compiled_in(run, tmp_path, module, old, new, total):
    assert [run(), run()] == [(1111, 1), (1111, 0)]
    edit(tmp_path / f"{module}.py", old, new)
    assert [run(), run()] == [(total, 1), (total, 0)]


def test_other_modules_and_the_dates_of_imported_ones_do_not_matter(run, tmp_path):
    run()
    edit(tmp_path / "unrelated.py", "1", "2")
    os.utime(tmp_path / "deepest.py", (0, 0))
    assert run() == (1111, 0)


def test_code_is_cached_under_the_source_that_its_process_read(run, tmp_path):
    """Some kernels are made long after their modules were imported, perhaps after an upgrade."""
    late = "\ndef late():\n    return middle.ONES\n"
    (tmp_path / "top.py").write_text(MODULES["top"] + late)
    run()
    edit(tmp_path / "middle.py", "ONES = 1", "ONES = 2")
    assert decorators.kernel(sys.modules["top"].late)() == 1
    run()
    assert decorators.kernel(sys.modules["top"].late)() == 2


def test_an_upgrade_leaves_no_files_of_the_old_version(run, tmp_path):
    run()
    before = set((tmp_path / "cache").rglob("*"))
    edit(tmp_path / "top.py", "middle.ONES", "2 * middle.ONES")
    assert run() == (1112, 1)
    assert set((tmp_path / "cache").rglob("*")) == before


def test_every_import_within_the_core_is_followed():
    """An indented one would not be, and nor might a relative one. A kernel could go stale."""
    for file in (ROOT / "replay_tf" / "core").rglob("*.py"):
        name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        importlib.import_module(name)
        imported = set()
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, file
                imported |= {node.module, *(f"{node.module}.{one.name}" for one in node.names)}
            elif isinstance(node, ast.Import):
                imported |= {one.name for one in node.names}
        ours = [one for one in imported if one.startswith("replay_tf.") and one in sys.modules]
        files = {Path(sys.modules[one].__file__) for one in ours}
        assert files <= set(cache._read_source.__wrapped__(file).imports), file


def test_a_file_that_changes_before_it_is_first_hashed_poisons_no_cache(run, tmp_path):
    """Nothing here is a kernel when it is imported, as with a view's methods."""
    (tmp_path / "constant.py").write_text("NUMBER = 1\n")
    (tmp_path / "unrelated.py").write_text(
        "from constant import NUMBER\n\ndef late():\n    return NUMBER\n"
    )
    try:
        run()
        edit(tmp_path / "constant.py", "1", "2")
        os.utime(tmp_path / "constant.py", (time.time(), time.time()))  # Its own clock is coarse.
        assert decorators.kernel(sys.modules["unrelated"].late)() == 1
        del sys.modules["constant"]
        run()
        assert decorators.kernel(sys.modules["unrelated"].late)() == 2
    finally:
        sys.modules.pop("constant", None)


def test_a_relative_import_stands_for_its_folder(tmp_path):
    (tmp_path / "kernels.py").write_text("from .constant import NUMBER\n")
    (tmp_path / "constant.py").write_text("NUMBER = 1\n")
    assert tmp_path / "constant.py" in cache._read_source(tmp_path / "kernels.py").imports
