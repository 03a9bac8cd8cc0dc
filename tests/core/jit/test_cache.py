"""Damaged files and a full disk cost the cache of kernels only time."""

import errno
import importlib.util
import os
import random
import sys

import numba
import pytest

SOURCE = """
from replay_tf.core.jit.decorators import kernel

@kernel
def double(x):
    return 2 * x
"""


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Makes the kernel as a new process would, with its cache under `tmp_path`."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    (path := tmp_path / "doubling.py").write_text(SOURCE)
    os.utime(path, (0, 0))  # A file that is newer than the process is not cached for others.

    def load():
        spec = importlib.util.spec_from_file_location("doubling", path)
        monkeypatch.setitem(sys.modules, "doubling", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["doubling"])
        return sys.modules["doubling"].double

    return load


def compilations(double):
    assert (double(4), double(1.25)) == (8, 2.5)
    return sum(double.stats.cache_misses.values())


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: random.Random(0).randbytes(len(data)),
    ],
    ids=["empty", "truncated", "zeros", "garbage"],
)
def test_a_damaged_file_is_compiled_anew_and_replaced(suffix, damage, fresh, tmp_path):
    assert compilations(fresh()) == 2
    for path in tmp_path.rglob(f"*.{suffix}"):
        path.write_bytes(damage(path.read_bytes()))
    assert [compilations(fresh()) for _ in range(2)] == [2, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the code by its ELF header")
def test_damaged_machine_code_is_not_run(fresh, tmp_path):
    compilations(fresh())
    for path in tmp_path.rglob("*.nbc"):
        data = bytearray(path.read_bytes())
        data[data.index(b"\x7fELF") + 70] ^= 0xFF
        path.write_bytes(data)
    assert [compilations(fresh()) for _ in range(2)] == [2, 0]


def fill_disk(patch, suffixes):
    def replace(source, target, replace=os.replace):
        if str(target).endswith(suffixes):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    patch.setattr(os, "replace", replace)


@pytest.mark.parametrize("suffixes", [("nbi", "nbc"), ("nbc",)])
def test_a_full_disk_costs_only_time(suffixes, fresh):
    with pytest.MonkeyPatch.context() as patch:
        fill_disk(patch, suffixes)
        assert compilations(fresh()) == 2
    assert [compilations(fresh()) for _ in range(2)] == [2, 0]


def test_an_index_that_was_written_without_its_data_runs_no_other_code(fresh, tmp_path):
    fresh()(4)
    next(tmp_path.rglob("*.nbi")).unlink()
    with pytest.MonkeyPatch.context() as patch:
        fill_disk(patch, ("nbc",))
        fresh()(1.25)  # The index now gives it the file with the code for integers.
    assert fresh()(1.25) == 2.5
