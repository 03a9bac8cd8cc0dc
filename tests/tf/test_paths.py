"""Where `save`, `load` and `import_checkpoint` can write and read."""

import gzip
import io
import os
import stat
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import replay_tf
from replay_tf import ArraySpec, InvalidArgumentError, ReplayBuffer, SnapshotError
from replay_tf.core.paths import local_path
from replay_tf.core.snapshots.stream import Snapshot
from tests.helpers import INT, everything, filled


def holding(*numbers):
    return filled(ReplayBuffer(INT, 10), numbers)


def numbers_in(path):
    return everything(ReplayBuffer.load(path)).tolist()


@pytest.fixture
def ram(tmp_path, monkeypatch):
    """Returns a new folder on ram://. Nothing may land in the working folder instead."""
    monkeypatch.chdir(tmp_path)
    return f"ram://{tmp_path.name}"


@pytest.fixture(params=["disk", "ram"])
def folder(request, tmp_path, ram):
    return ram if request.param == "ram" else str(tmp_path)


def test_a_path_with_a_scheme_goes_through_gfile(ram):
    holding(1).save(f"{ram}/a/b2")  # To ram://, this makes a/b look like a folder.
    holding(2).save(f"{ram}/a/b")
    holding(3, 4).save(f"{ram}/a/b".encode())
    assert not os.listdir()
    assert sorted(tf.io.gfile.listdir(f"{ram}/a")) == ["b", "b2"]
    tf.io.gfile.copy(f"{ram}/a/b", "copy")
    assert numbers_in(f"{ram}/a/b") == numbers_in("copy") == [3, 4]


def test_a_snapshot_of_many_megabytes_comes_back_from_gfile(ram):
    noise = np.random.default_rng(0).random((3, 1 << 18))
    filled(ReplayBuffer(ArraySpec(noise.shape[1:], noise.dtype), 3), noise).save(f"{ram}/large")
    assert tf.io.gfile.stat(f"{ram}/large").length > noise.nbytes
    assert np.array_equal(everything(ReplayBuffer.load(f"{ram}/large")), noise)


def test_a_file_url_is_the_local_file(ram, tmp_path):
    holding(1).save(f"file://{tmp_path}/b")
    assert os.listdir() == ["b"]
    assert numbers_in(f"file://{tmp_path}/b") == [1]


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(folder, monkeypatch):
    holding(1).save(f"{folder}/file")

    def interrupted(snapshot):
        yield memoryview(b"a start")
        raise KeyboardInterrupt

    monkeypatch.setattr(Snapshot, "__iter__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        holding(2).save(f"{folder}/file")
    assert tf.io.gfile.listdir(folder) == ["file"]
    assert numbers_in(f"{folder}/file") == [1]


def test_errors_are_the_same_on_any_file_system(folder):
    holding(1).save(f"{folder}/a/file")
    with pytest.raises(FileNotFoundError, match="a/fil"):
        ReplayBuffer.load(f"{folder}/a/fil")
    with pytest.raises(SnapshotError, match="not a file"):
        ReplayBuffer.load(f"{folder}/a")
    with pytest.raises(IsADirectoryError):
        holding(2).save(f"{folder}/a")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("nowhere://a/b", "no file system for nowhere://"),
        (Path("ram://a/b"), "pass it as a string"),
        ("~nobody_here/b", "home folder that does not exist"),
    ],
)
def test_a_path_that_leads_nowhere_is_refused(ram, path, message):
    for use in (holding(1).save, ReplayBuffer.load):
        with pytest.raises(InvalidArgumentError, match=message):
            use(path)
    assert not os.listdir()


def test_a_url_is_never_taken_for_a_local_path():
    with pytest.raises(InvalidArgumentError, match="local disk"):
        local_path("ram://a/b")


@pytest.mark.tf_agents
@pytest.mark.parametrize("target", ["", "/ckpt-10", "/ckpt-10.index"])
def test_a_checkpoint_under_a_scheme_is_imported(ram, target):
    from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer

    original = TFUniformReplayBuffer(tf.TensorSpec((), tf.int32), 1, 10)
    for number in (9, 10):
        original.add_batch(tf.constant([number]))
        tf.train.Checkpoint(replay=original).write(f"{ram}/ckpt-{number}")
    buffer = holding()
    assert replay_tf.import_checkpoint(ram + target, buffer) == 2
    assert everything(buffer).tolist() == [9, 10]


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o440], ids=oct)
def test_a_file_that_is_replaced_keeps_its_mode_and_is_never_more_open(tmp_path, monkeypatch, mode):
    path, modes, chunks = tmp_path / "file", [], Snapshot.__iter__
    holding(1).save(path)
    path.chmod(mode)

    def watched(snapshot):
        modes.extend(stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir())
        yield from chunks(snapshot)

    monkeypatch.setattr(Snapshot, "__iter__", watched)
    holding(2).save(path)
    assert [*modes, stat.S_IMODE(path.stat().st_mode)] == [mode] * 3
    assert numbers_in(path) == [2]


def test_a_new_file_gets_the_usual_mode(tmp_path):
    holding(1).save(tmp_path / "ours")
    (tmp_path / "usual").touch()
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="only root gives files away")
def test_a_file_that_is_replaced_keeps_its_owner(tmp_path):
    holding(1).save(path := tmp_path / "file")
    os.chown(path, 123, 456)
    holding(2).save(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (123, 456)


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        holding(1).save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(
    "name",
    ["x" * 245, "x" * 255, "é" * 127, "界" * 85, "\udcff" * 255, "a[1]\\*?"],
    ids=["245", "255", "two-byte", "three-byte", "not UTF-8", "pattern"],
)
def test_any_name_that_the_file_system_takes_will_do(tmp_path, name):
    for number in (1, 2):
        holding(number).save(tmp_path / name)
    assert os.listdir(tmp_path) == [name]
    assert numbers_in(tmp_path / name) == [2]


def test_only_what_a_save_abandoned_long_ago_is_removed(tmp_path, ram):
    old, fresh = ".file.0123abcd.tmp", ".file.4567abcd.tmp"
    for name in (old, fresh):
        (tmp_path / name).touch()
    os.utime(tmp_path / old, (1, 1))
    tf.io.gfile.copy(fresh, f"{ram}/{fresh}")  # ram:// keeps no times.
    for folder in (str(tmp_path), ram):
        holding(1).save(f"{folder}/file")
        assert sorted(tf.io.gfile.listdir(folder)) == [fresh, "file"]


class Trickle(io.RawIOBase):
    """A file that, like a pipe or a socket, cannot seek and moves a few bytes at a time."""

    def __init__(self):
        self.held = bytearray()

    def write(self, data):
        self.held += data[:7]
        return len(data[:7])

    def readinto(self, room):
        count = min(len(room), len(self.held), 7)
        room[:count], self.held = self.held[:count], self.held[count:]
        return count


def test_an_open_file_takes_snapshots_among_other_data(ram):
    memory, pipe = io.BytesIO(), Trickle()
    for opened in (
        lambda mode: gzip.GzipFile(mode=mode, fileobj=memory.seek(0) or memory),
        lambda mode: tf.io.gfile.GFile(f"{ram}/both", mode),
        lambda mode: pipe,
    ):
        file = opened("wb")
        holding(1, 2).save(file)
        holding(3).save(file, progress=True)
        file.write(b"end")
        file is pipe or file.close()
        file = opened("rb")
        assert (numbers_in(file), numbers_in(file), file.read()) == ([1, 2], [3], b"end")


@pytest.mark.parametrize("buffering", [0, -1])
def test_a_pipe_that_does_not_block_is_not_taken_for_done(buffering):
    buffer = ReplayBuffer(INT, 500_000)
    buffer.extend(np.random.default_rng(0).integers(1 << 30, size=500_000))
    ends = os.pipe2(os.O_NONBLOCK)
    with open(ends[1], "wb", 0) as sink, open(ends[0], "rb", buffering) as source:
        with pytest.raises(BlockingIOError, match="takes no more"):
            buffer.save(sink)
        with pytest.raises(BlockingIOError, match="gives no more"):
            ReplayBuffer.load(source)


def test_an_open_file_that_cannot_work_is_refused():
    holding(1).save(file := io.BytesIO())
    for data, message in (
        (b"", "truncated"),
        (file.getvalue()[:20], "truncated"),
        (file.getvalue()[:-1], "truncated"),
        (b"\xff" * 99, "not a replay_tf snapshot"),
        (bytes(99), "not a replay_tf snapshot"),
    ):
        with pytest.raises(SnapshotError, match=message):
            ReplayBuffer.load(io.BytesIO(data))
    for call in (holding(1).save, ReplayBuffer.load):
        for target in (io.StringIO(), None):
            with pytest.raises(
                InvalidArgumentError, match="a path, or a file that is open in binary"
            ):
                call(target)
