"""Syncing on macOS, whose call is stood in for."""

import errno
import os
import types

import pytest

from replay_tf.core import paths

fcntl = pytest.importorskip("fcntl")
F_FULLFSYNC = 51


@pytest.fixture
def mac(monkeypatch):
    """It notes each call, and fails a full sync with its `errno`, if that is set."""
    mac = types.SimpleNamespace(platform="darwin", calls=[], errno=None)

    def control(descriptor, command):
        mac.calls.append(command)
        if mac.errno:
            raise OSError(mac.errno, os.strerror(mac.errno))

    monkeypatch.setattr(paths, "sys", mac)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _: mac.calls.append("fsync"))
    return mac


def test_a_file_and_its_folder_are_synced_in_full(mac, tmp_path):
    paths.write(str(tmp_path / "file"), [b"new"])
    assert mac.calls == [F_FULLFSYNC, F_FULLFSYNC]


def test_a_file_system_without_a_full_sync_gets_a_plain_one(mac, tmp_path):
    mac.errno = errno.ENOTSUP
    paths.write(str(tmp_path / "file"), [b"new"])
    assert mac.calls == [F_FULLFSYNC, "fsync"] * 2


def test_a_sync_that_fails_leaves_the_old_file(mac, tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    mac.errno = errno.EIO
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        paths.write(str(tmp_path / "file"), [b"new"])
    assert (tmp_path / "file").read_bytes() == b"old"
