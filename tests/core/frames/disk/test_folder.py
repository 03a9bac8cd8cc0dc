"""Who owns a folder, and what is removed from it."""

import os
import shutil
import signal

import pytest

from replay_tf import ReplayBuffer, SnapshotError, StorageError
from replay_tf.core.frames.disk import folder
from tests.core.frames.disk.parts import (
    assert_holds,
    checkpoint_of,
    contents,
    grown,
    new_buffer,
    pages,
)
from tests.helpers import restore, run_python


@pytest.fixture(autouse=True)
def no_wait_for_the_owner(monkeypatch):
    monkeypatch.setattr(folder, "_LOCK_TIMEOUT_SECONDS", 0)


def test_a_second_owner_is_refused_until_the_first_is_closed_or_gone(tmp_path):
    first = grown(new_buffer(tmp_path))
    before = contents(tmp_path)
    (link := tmp_path.with_name(f"{tmp_path.name}-link")).symlink_to(tmp_path)
    for path in (tmp_path, link):
        with pytest.raises(StorageError, match=f"{tmp_path}: another buffer is using it"):
            new_buffer(path)
    assert contents(tmp_path) == before
    first.close()
    second = grown(new_buffer(tmp_path))
    second.cycle = [second]
    del second
    assert_holds(grown(new_buffer(tmp_path)), 80)
    assert_holds(first, 80)


def test_a_closed_buffer_is_checkpointed_unless_another_has_its_folder(tmp_path):
    with new_buffer(tmp_path) as closed:
        grown(closed)
    saved = checkpoint_of(closed)
    assert len(saved) < 80_000
    with restore(new_buffer(tmp_path), saved) as second:
        with pytest.raises(StorageError, match="another buffer is using it"):
            checkpoint_of(closed)
        del closed
        assert_holds(restore(grown(second), saved), 80)
        grown(second)
    new_buffer(tmp_path).close()  # It clears away the pages that `second` has not saved.
    saved = checkpoint_of(second)
    assert_holds(restore(new_buffer(tmp_path), saved), 160)
    second.save(tmp_path / "all")
    assert_holds(ReplayBuffer.load(tmp_path / "all"), 160)


def test_only_unsaved_pages_and_unfinished_records_are_cleared_away(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    other = grown(new_buffer(theirs))
    with new_buffer(ours) as buffer:
        saved = checkpoint_of(grown(buffer))
        needed = set(ours.iterdir())
        grown(buffer)
    assert pages(ours) - needed
    stem = f"replay_tf-{'0' * 16}"
    (folder := ours / f"{stem}-{'1' * 16}.unsaved.page").mkdir()
    (link := ours / f"{stem}-{'2' * 16}.unsaved.page").symlink_to(min(pages(theirs)))
    users = [ours / name for name in ("notes.txt", "1.page", "1.unsaved.page", ".x.tmp")]
    for path in users:
        path.write_text("mine")
    (ours / f"{stem}-{'3' * 16}.unsaved.page").write_bytes(b"half")
    (ours / f".{stem}.save.0123abcd.tmp").write_bytes(b"{")
    buffer = new_buffer(ours, keep_saves=1)
    assert set(ours.iterdir()) == {*needed, folder, link, *users}
    assert_holds(restore(buffer, saved), 80)
    assert_holds(other, 80)


def test_pages_are_read_only(tmp_path):
    checkpoint_of(buffer := grown(new_buffer(tmp_path)))
    grown(buffer)
    assert {path.stat().st_mode & 0o222 for path in pages(tmp_path)} == {0}


def test_a_folder_that_is_replaced_under_a_buffer_is_left_to_its_new_owner(tmp_path):
    first = grown(new_buffer(path := tmp_path / "frames"))
    shutil.rmtree(path)
    with pytest.raises(StorageError, match="No such file"):
        grown(first)
    second = grown(new_buffer(path))
    before = contents(path)
    with pytest.raises(StorageError, match="replaced"):
        grown(first)
    assert_holds(first, first.stats().steps_added)
    assert contents(path) == before and len(second) == 80


def test_a_file_in_the_way_is_named_and_kept(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(StorageError, match="file: File exists"):
        new_buffer(tmp_path / "file")
    assert contents(tmp_path) == {"file": b"mine"}


def test_a_failed_load_leaves_the_folder_free_and_empty(tmp_path):
    grown(new_buffer()).save(file := tmp_path / "file")
    file.write_bytes(file.read_bytes()[:-20] + bytes(20))
    with pytest.raises(SnapshotError, match="checksum") as _held:
        ReplayBuffer.load(file, directory=tmp_path / "frames")
    assert not pages(tmp_path / "frames") and len(grown(new_buffer(tmp_path / "frames"))) == 80


def test_a_forked_child_works_in_memory_and_keeps_no_hold_on_the_folder(tmp_path):
    code = """
        import os, pathlib, sys, time
        from tests.core.frames.disk.parts import *
        from tests.helpers import restore

        path = pathlib.Path(sys.argv[1])
        buffer = grown(new_buffer(path))
        before = contents(path)
        if not os.fork():
            assert_holds(restore(new_buffer(), checkpoint_of(grown(buffer))), 160)
            buffer.clear()
            sys.exit()
        assert os.wait()[1] == 0 and contents(path) == before
        if not (child := os.fork()):
            os.closerange(1, 3)
            time.sleep(200)
        print(child, flush=True)
        os._exit(0)
    """
    child = int(run_python(code, tmp_path))
    try:
        assert pages(tmp_path)
        assert len(new_buffer(tmp_path)) == 0 and not pages(tmp_path)
    finally:
        os.kill(child, signal.SIGKILL)
