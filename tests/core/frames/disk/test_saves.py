"""Checkpoints that refer to page files."""

import os
import shutil
import subprocess

import pytest
import tensorflow as tf

from replay_tf import ReplayBuffer, SnapshotError, StorageError, Window
from replay_tf.core.snapshots.saving import Purpose
from replay_tf.core.snapshots.stream import Snapshot
from tests.core.frames.disk.parts import (
    assert_holds,
    checkpoint_of,
    contents,
    grown,
    new_buffer,
    noise,
    pages,
)
from tests.core.frames.disk.runs import Run
from tests.endurance import crashes
from tests.helpers import assert_same, python, restore, run_python


def test_a_checkpoint_is_small_and_restores_from_a_folder_that_has_moved(tmp_path):
    run, moved = tmp_path / "run", tmp_path / "moved"
    with grown(new_buffer(run / "frames", 900), 1000) as buffer:
        tf.train.Checkpoint(replay=buffer).save(str(run / "ckpt"))
        expected = buffer.sample(20, Window(2))
    assert (run / "ckpt-1.data-00000-of-00001").stat().st_size < buffer.stats().bytes_used / 30
    run.rename(moved)
    restored = new_buffer(moved / "frames", 900)
    tf.train.Checkpoint(replay=restored).restore(str(moved / "ckpt-1")).assert_consumed()
    assert_same(restored.sample(20, Window(2)), expected)
    assert_holds(restored, 1000, 900)
    restored.add_batch(noise(500))
    assert restored.stats().unique_frames == 899


def test_a_page_may_be_sealed_between_get_state_and_the_writing(tmp_path):
    buffer = grown(new_buffer(tmp_path), 85)
    store = buffer._core.gate.state.store.frames
    pack = store.prepare_save(Purpose.CHECKPOINT)
    store.get_state = lambda _: lambda: grown(buffer, 30) and pack()
    assert_holds(restore(buffer, checkpoint_of(buffer)), 85)


def test_a_process_that_dies_of_a_failed_checkpoint_keeps_the_one_before(tmp_path):
    code = """
        import resource, sys
        import tensorflow as tf
        from tests.core.frames.disk.parts import grown, new_buffer

        with grown(new_buffer(f"{sys.argv[1]}/frames", keep_saves=1)) as buffer:
            next(iter(buffer.as_dataset(1)))  # So it is closed once more, at exit.
            manager = tf.train.CheckpointManager(tf.train.Checkpoint(replay=buffer), sys.argv[1], 1)
            manager.save()
            grown(buffer, 200)
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
            manager.save()
    """
    command, options = python(code, tmp_path)
    done = subprocess.run(command, capture_output=True, timeout=280, **options)
    assert done.returncode == 1 and "File too large" in done.stderr, done.stderr
    buffer = new_buffer(tmp_path / "frames")
    tf.train.Checkpoint(replay=buffer).restore(
        tf.train.latest_checkpoint(tmp_path)
    ).expect_partial()
    assert_holds(buffer, 80)


def flip(path, _):
    data = bytearray(path.read_bytes())
    data[1000] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "harm",
    [
        lambda path, _: path.unlink(),
        lambda path, _: os.truncate(path, 1000),
        lambda path, _: os.truncate(path, 0),
        lambda path, _: (path.unlink(), os.mkfifo(path)),
        lambda path, other: shutil.copy(other, path),
        flip,
    ],
)
def test_a_file_that_is_gone_damaged_or_foreign_is_named_and_nothing_changes(tmp_path, harm):
    buffer, other = new_buffer(ours := tmp_path / "ours"), new_buffer(tmp_path / "other")
    saved, needed = checkpoint_of(grown(buffer)), pages(ours)
    grown(buffer, 200), grown(other, 400)
    (harmed := min(needed)).chmod(0o644)
    harm(harmed, min(pages(tmp_path / "other")))
    before = contents(ours)
    with pytest.raises(SnapshotError, match=str(harmed)):
        restore(buffer, saved)
    assert contents(ours) == before
    assert_holds(buffer, 280)


def test_another_buffers_checkpoint_says_where_its_files_are(tmp_path):
    buffer = grown(new_buffer(tmp_path / "first"))
    path = tf.train.Checkpoint(replay=buffer).write(str(tmp_path / "ckpt"))
    for other in (grown(new_buffer(tmp_path / "second"), 30), grown(new_buffer(), 30)):
        with pytest.raises(SnapshotError, match=rf"\.page.*directory='{tmp_path}/first'"):
            tf.train.Checkpoint(replay=other).read(path)
        assert_holds(other, 30)


def test_a_save_writes_a_removed_page_anew_and_notices_a_truncated_one(tmp_path):
    with grown(new_buffer(tmp_path)) as buffer:
        for _ in range(2):
            min(pages(tmp_path)).unlink()
            saved = checkpoint_of(buffer)
    with restore(new_buffer(tmp_path), saved) as buffer:
        assert_holds(buffer, 80)
        (harmed := min(pages(tmp_path))).chmod(0o644)
        os.truncate(harmed, harmed.stat().st_size - 1)
        with pytest.raises(StorageError, match=f"{harmed}: something else has changed its size"):
            checkpoint_of(buffer)


def test_an_exit_handler_that_is_older_than_the_buffer_can_checkpoint_it(tmp_path):
    code = """
        import atexit, sys

        atexit.register(lambda: run.checkpoint.write(f"{sys.argv[1]}/ckpt"))
        from tests.core.frames.disk.runs import Run

        run = Run(sys.argv[1]).grow()
    """
    run_python(code, tmp_path)
    assert len(Run(tmp_path).restore(tmp_path / "ckpt").buffer) == 80


def test_each_file_is_synced_once_and_before_the_save_is_listed(tmp_path, monkeypatch):
    buffer, synced, sync = new_buffer(tmp_path, 999), [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda at: (synced.append(os.fstat(at).st_ino), sync(at)))
    for _ in range(2):
        old_pages = {path.stat().st_ino for path in pages(tmp_path)}
        old_records = set(tmp_path.glob("*.save"))
        grown(buffer)
        synced.clear()
        checkpoint_of(buffer)
        new_pages = {path.stat().st_ino for path in pages(tmp_path)} - old_pages
        (record,) = set(tmp_path.glob("*.save")) - old_records
        assert sorted(synced[: len(new_pages)]) == sorted(new_pages)
        assert not (old_pages | new_pages) & set(synced[len(new_pages) :])
        assert synced[-3:] == [record.stat().st_ino, *[tmp_path.stat().st_ino] * 2]


def test_a_saved_file_needs_no_folder_and_loads_into_one(tmp_path):
    with grown(new_buffer(tmp_path / "first"), 100) as buffer:
        buffer.save(tmp_path / "file")
    shutil.rmtree(tmp_path / "first")
    assert_holds(ReplayBuffer.load(tmp_path / "file"), 100)
    loaded = ReplayBuffer.load(tmp_path / "file", directory=tmp_path / "second", keep_saves=1)
    assert_holds(loaded, 100)
    assert loaded.stats().bytes_on_disk == 80 * 4096
    assert_holds(restore(loaded, checkpoint_of(grown(loaded, 30))), 130)


def test_a_load_writes_each_page_before_it_reads_on(tmp_path):
    grown(new_buffer(capacity=3000), 3000).save(tmp_path / "file")

    class Watched:
        def read(self, size):
            written = sum(path.stat().st_size for path in pages(tmp_path / "frames"))
            assert file.tell() - written < 300_000
            return file.read(min(size, 500_000))

    with open(tmp_path / "file", "rb") as file:
        assert len(ReplayBuffer.load(Watched(), directory=tmp_path / "frames")) == 3000


@pytest.mark.parametrize("directory", [None, "frames"])
@pytest.mark.parametrize("options", [{}, {"capacity": 30}, {"max_bytes": 200_000}])
def test_either_kind_of_checkpoint_restores_into_a_directory(tmp_path, directory, options):
    with grown(new_buffer(directory and tmp_path / directory), 100) as buffer:
        path = tf.train.Checkpoint(replay=buffer).write(str(tmp_path / "ckpt"))
    restored = new_buffer(tmp_path / "frames", **options)
    tf.train.Checkpoint(replay=restored).read(path).assert_consumed()
    assert_holds(restored, 100, steps := len(restored))
    assert (steps == 80, steps >= 30) == (not options, True)
    assert restored.stats().bytes_on_disk > 0


@pytest.mark.parametrize(
    ("field", "value"),
    [("page", -1), ("page", 99), ("offset", -1), ("offset", 1 << 20), ("offset", 1)],
)
def test_a_frame_in_an_impossible_place_is_refused(tmp_path, field, value):
    buffer = grown(new_buffer(tmp_path))
    manifest, parts = buffer._core.get_state(Purpose.CHECKPOINT)
    (places,) = parts[-2].chunks
    places[field][0] = value
    with pytest.raises(SnapshotError, match="damaged"):
        restore(buffer, b"".join(Snapshot(manifest, parts)))
    assert_holds(buffer, 80)


def test_a_name_cannot_lead_out_of_the_folder(tmp_path):
    buffer = grown(new_buffer(tmp_path / "frames"))
    manifest, parts = buffer._core.get_state(Purpose.CHECKPOINT)
    page = next(page for page in manifest["store"]["pages"] if "file" in page)
    page["file"] = f"../frames/{page['file']}"
    with pytest.raises(SnapshotError, match="not the name of a page"):
        restore(buffer, b"".join(Snapshot(manifest, parts)))


@pytest.mark.long
def test_the_last_checkpoint_survives_kills():
    assert crashes.kill_savers(4, on_disk=True)["lost"] == 0
