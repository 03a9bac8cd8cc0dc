"""Every checkpoint that still exists restores, and files that none needs are deleted."""

import contextlib
import shutil
import signal
import subprocess
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import gen_io_ops

from replay_tf.benchmarks.isolation import loopback_prefix
from replay_tf.core.frames.disk.retention import Retention
from replay_tf.core.frames.saved_pages import files_named
from replay_tf.core.snapshots.saving import Purpose
from tests.core.frames.disk.parts import assert_holds, grown, new_buffer, pages
from tests.core.frames.disk.runs import Killed, Run, checkpoints_in, moved_to, play, restorable
from tests.helpers import python


def assert_sound(root, keep_saves):
    """Beside those that exist, files are kept for few: see `retention._recent`."""
    existing = checkpoints_in(root)
    assert all(restorable(root, existing))
    extra = keep_saves + max(keep_saves, 2) + 2
    assert len(list(root.glob("frames/*.save"))) <= len(existing) + extra + 1
    assert len(pages(root / "frames")) <= 6 * (len(existing) + extra + 1)


@pytest.mark.parametrize("seed", range(3))
def test_random_runs_keep_every_checkpoint_in_a_bounded_directory(tmp_path, seed):
    random, root, keep_saves = np.random.default_rng(seed), tmp_path / "run", 1 + seed % 2
    for number in range(12):
        run = Run(root, keep_saves=keep_saves)

        def die(run=run):
            run.stop_dead()
            raise Killed

        with contextlib.suppress(Killed):
            play(run, random, die)
        if random.random() < 0.3:
            root = root.rename(tmp_path / f"moved-{number}")
        assert_sound(root, keep_saves)
    run = Run(root, keep_saves=keep_saves)
    for _ in range(keep_saves + 2):
        run.save()
    run.grow(1).assert_keeps_at_most(len(checkpoints_in(root)) + keep_saves - 1)


@pytest.mark.long
def test_random_runs_that_are_really_killed_do_too(tmp_path):
    code = """
        import signal, sys
        import numpy as np
        from tests.core.frames.disk.runs import Run, play

        random = np.random.default_rng(int(sys.argv[2]))
        while True:
            run = Run(sys.argv[1], keep_saves=1)
            play(run, random, lambda: signal.raise_signal(signal.SIGKILL))
    """
    root = tmp_path / "run"
    for seed in range(3):
        command, options = python(code, root, seed)
        done = subprocess.run(command, capture_output=True, timeout=280, **options)
        assert done.returncode == -signal.SIGKILL, done.stderr
        root = root.rename(tmp_path / f"moved-{seed}")
        assert checkpoints_in(root)
        assert_sound(root, 1)


def test_the_best_outlasts_any_number_of_latest_ones(tmp_path):
    run = Run(tmp_path, keep_saves=1)
    best, latest = run.save("best"), [run.save() for _ in range(8)][-1]
    assert restorable(tmp_path, [best, latest]) == [True, True]
    run.grow(1).assert_keeps_at_most(2)


@pytest.mark.parametrize(("keep", "kept"), [(1, 1), (3, 3), (None, 6)])
@pytest.mark.parametrize("is_moved_at_once", [False, True])
def test_the_newest_keep_their_files_though_they_are_moved_away(
    tmp_path, keep, kept, is_moved_at_once
):
    run, moved = Run(tmp_path, keep_saves=keep), []
    for number in range(6):
        prefix = run.write("outbox/ckpt")
        if not is_moved_at_once:
            run.grow(1)
        moved.append(moved_to(tmp_path / f"archive-{number}", prefix))
    run.buffer.clear()
    run.buffer.close()
    kept = max(kept, 2 * is_moved_at_once)
    assert restorable(tmp_path, moved) == [False] * (6 - kept) + [True] * kept
    run.assert_keeps_at_most(kept)


@pytest.mark.parametrize("place", ["stays", "is moved", "is moved at once"])
def test_failed_saves_displace_no_checkpoint(tmp_path, place):
    run = Run(tmp_path, keep_saves=1)
    good = run.save()
    if place == "is moved":
        run.grow(1)
    if place != "stays":
        good = moved_to(tmp_path / "archive", good)
    for _ in range(7):
        run.fail_to_save()
    assert restorable(tmp_path, [good]) == [True]
    run.grow(1).assert_keeps_at_most(3)


def test_a_failed_save_over_a_checkpoint_leaves_it_and_a_good_one_frees_its_files(tmp_path):
    run = Run(tmp_path, keep_saves=1)
    prefix = run.write("ckpt")
    with mock.patch.object(gen_io_ops, "merge_v2_checkpoints", side_effect=OSError):
        for _ in range(5):
            with pytest.raises(OSError):
                run.write("ckpt")
    assert restorable(tmp_path, [prefix]) == [True]
    for _ in range(2):
        run.write("ckpt")
    run.grow(1).assert_keeps_at_most(1)


def test_a_later_run_that_restores_nothing_and_keeps_fewer_harms_no_checkpoint(tmp_path):
    first = Run(tmp_path, keep_saves=None)
    earlier = [first.save("first", None) for _ in range(4)]
    first.buffer.close()
    second = Run(tmp_path, keep_saves=1)
    for _ in range(4):
        second.save("second")
    assert restorable(tmp_path, earlier) == [True] * 4


def test_an_older_backup_copied_over_the_directory_costs_no_page(tmp_path):
    run = Run(tmp_path, keep_saves=1)
    run.save()
    shutil.copytree(tmp_path / "frames", tmp_path / "backup")
    newest = [run.save() for _ in range(2)][-1]
    run.buffer.close()
    shutil.copytree(tmp_path / "backup", tmp_path / "frames", dirs_exist_ok=True)
    later = Run(tmp_path, keep_saves=1)
    for _ in range(2):
        later.save("later")
    assert restorable(tmp_path, [newest]) == [True]
    later.grow(1).assert_keeps_at_most(2)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"place": 1}', '{"files": [1]}', None])
def test_a_damaged_or_lost_record_costs_no_page(tmp_path, caplog, text):
    run = Run(tmp_path, keep_saves=1)
    best = run.save("best")
    (record,) = tmp_path.glob("frames/*.save")
    record.unlink() if text is None else record.write_text(text)
    run.grow(20).manager().save()  # It shares pages with the best, which must outlast it.
    for _ in range(3):
        run.save()
    assert restorable(tmp_path, [best]) == [True]
    assert caplog.text.count("checkpoints whose paths are not known") == 1


def test_runs_that_are_all_killed_in_their_first_save_fill_no_disk(tmp_path):
    first = Run(tmp_path)
    good = first.save()
    first.buffer.close()
    for _ in range(12):
        run = Run(tmp_path).restore(good)
        with mock.patch.object(gen_io_ops, "merge_v2_checkpoints", side_effect=Killed):
            with pytest.raises(Killed):
                run.save()
        run.stop_dead()
        run.assert_keeps_at_most(1 + 5 + 1)


@pytest.mark.parametrize("mount_point", ["gone", "empty", "written to"])
def test_checkpoints_on_a_disk_that_is_away_lose_nothing(tmp_path, mount_point):
    run = Run(tmp_path, keep_saves=1)
    away = [run.write(f"disk/step-{number}/ckpt") for number in range(7)]
    away.append(run.write("disk/ckpt"))
    (tmp_path / "elsewhere").mkdir()
    aside = (tmp_path / "disk").rename(tmp_path / "elsewhere" / "disk")
    if mount_point != "gone":
        (tmp_path / "disk").mkdir()
    for _ in range(4):
        run.write("disk/ckpt" if mount_point == "written to" else "ckpt")
    shutil.rmtree(tmp_path / "disk", ignore_errors=True)
    aside.rename(tmp_path / "disk")
    assert all(restorable(tmp_path, away))


@pytest.mark.parametrize("folder", ["step-{}", "step-{}/nested"])
def test_a_folder_for_each_checkpoint_that_is_then_deleted_fills_no_disk(tmp_path, folder):
    run = Run(tmp_path, keep_saves=1)
    for number in range(12):
        shutil.rmtree(Path(run.write(f"{folder.format(number)}/ckpt")).parent)
    run.grow(1).assert_keeps_at_most(6)


@pytest.mark.skipif(loopback_prefix() is None, reason="mounting a disk needs a namespace")
@pytest.mark.long
def test_an_unmounted_disk_loses_nothing_however_many_folders_go_meanwhile(tmp_path):
    code = """
        import pathlib, shutil, subprocess, sys
        from tests.core.frames.disk.runs import Run, restorable

        run = Run(root := pathlib.Path(sys.argv[1]), keep_saves=1)
        for name in ("disk", "aside"):
            (root / name).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "none", root / "disk"], check=True)
        best = run.write("disk/ckpt")
        subprocess.run(["mount", "--move", root / "disk", root / "aside"], check=True)
        for number in range(9):
            run.write("disk/ckpt")
            shutil.rmtree(pathlib.Path(run.write(f"step-{number}/nested/ckpt")).parent)
        subprocess.run(["mount", "--move", root / "aside", root / "disk"], check=True)
        assert restorable(root, [best]) == [True]
    """
    command, options = python(code, tmp_path)
    prefix = ["unshare", loopback_prefix()[1] + "m"]
    done = subprocess.run([*prefix, *command], capture_output=True, timeout=280, **options)
    assert done.returncode == 0, done.stderr


def test_a_folder_that_is_renamed_once_it_is_complete_is_followed(tmp_path):
    run = Run(tmp_path / "run", keep_saves=1)
    for number in range(8):
        Path(run.write("saves/unfinished/ckpt")).parent.rename(run.root / f"saves/step-{number}")
    run.buffer.close()
    moved = Run(run.root.rename(tmp_path / "moved"), keep_saves=1)
    for _ in range(3):
        moved.write("saves/unfinished/ckpt")
    assert restorable(moved.root, checkpoints_in(moved.root)) == [True] * 9


def test_a_run_that_comes_back_from_a_backup_keeps_its_last_checkpoint(tmp_path):
    final = (run := Run(tmp_path / "run", keep_saves=1)).write("final/ckpt")
    run.stop_dead()
    shutil.copytree(run.root.rename(tmp_path / "old"), tmp_path / "run")
    run = Run(tmp_path / "run", keep_saves=1)
    for number in range(8):
        shutil.rmtree(Path(run.write(f"step-{number}/nested/ckpt")).parent)
    assert restorable(run.root, [final]) == [True]


def test_a_copied_run_frees_what_it_deletes(tmp_path):
    run = Run(tmp_path / "run", keep_saves=1)
    for _ in range(3):
        run.save("latest", 2)
    run.stop_dead()
    shutil.copytree(run.root, tmp_path / "copy")
    copied = Run(tmp_path / "copy", keep_saves=1)
    copied.restore(copied.manager("latest", 2).latest_checkpoint)
    for _ in range(4):
        copied.save("latest", 2)
    copied.grow(1).assert_keeps_at_most(2)
    assert restorable(run.root, checkpoints_in(run.root)) == [True] * 2


def test_a_program_may_prune_the_folder_itself(tmp_path):
    run, kept = Run(tmp_path, keep_saves=1), {"ckpt-0"}
    for number in range(9):
        run.write(f"saves/ckpt-{number}")
        for file in (tmp_path / "saves").iterdir():
            if file.stem not in {*kept, f"ckpt-{number}"}:
                file.unlink()
    assert restorable(tmp_path, checkpoints_in(tmp_path)) == [True] * 2
    run.grow(1).assert_keeps_at_most(2)


def test_a_backup_that_is_copied_over_a_checkpoint_and_restored_is_kept(tmp_path):
    run = Run(tmp_path, keep_saves=2)
    best = run.write("best/ckpt")
    shutil.copytree(tmp_path / "best", tmp_path / "backup")
    run.checkpoint.write(best)
    run.grow(1)
    shutil.copytree(tmp_path / "backup", tmp_path / "best", dirs_exist_ok=True)
    run.restore(best)
    for _ in range(5):
        run.save()
    assert restorable(tmp_path, [best]) == [True]


def test_the_files_that_earlier_runs_pinned_for_their_shards_fill_no_disk(tmp_path):
    for _ in range(8):
        with grown(new_buffer(tmp_path)) as buffer:
            manifest, _ = buffer._core.get_state(Purpose.CHECKPOINT)
            retention = Retention(buffer._core.allocator.records, str(tmp_path), keep_saves=1)
            retention.pin(files_named(manifest["store"]))
    assert len(pages(tmp_path)) <= 3 * 6


def test_a_moved_checkpoint_is_kept_from_when_it_is_restored_until_it_is_deleted(tmp_path):
    run = Run(tmp_path, keep_saves=1)
    moved = moved_to(tmp_path / "archive", run.save())
    run.restore(moved)
    for _ in range(4):
        run.save()
    assert restorable(tmp_path, [moved]) == [True]
    moved.with_suffix(".index").unlink()
    run.save()
    run.grow(1).assert_keeps_at_most(1)


def test_a_save_keeps_its_files_while_other_threads_evict_and_save(tmp_path):
    run, write = Run(tmp_path, keep_saves=1), gen_io_ops.save_v2

    def write_late(*arguments, **keywords):
        if threading.current_thread() is threading.main_thread():
            (other := threading.Thread(target=lambda: [run.save() for _ in range(4)])).start()
            other.join()
        return write(*arguments, **keywords)

    run.grow()
    with mock.patch.object(gen_io_ops, "save_v2", write_late):
        slow = tf.train.Checkpoint(replay=run.buffer).write(str(tmp_path / "slow"))
    tf.train.Checkpoint(replay=run.grow().buffer).read(slow)
    assert_holds(run.buffer, 100)


@pytest.mark.parametrize("way", ["async", "graph", "ram://", "relative"])
def test_every_way_to_save_tells_the_path(tmp_path, monkeypatch, way):
    monkeypatch.chdir(tmp_path)
    folder = {"ram://": f"ram://{tmp_path.name}/run", "relative": "run"}.get(way, tmp_path / "run")
    buffer = new_buffer(tmp_path / "frames", keep_saves=1)
    with contextlib.ExitStack() as modes:
        if way == "graph":
            modes.enter_context(tf.Graph().as_default())
            modes.enter_context(tf.compat.v1.Session())
        checkpoint = tf.train.Checkpoint(replay=buffer, step=(step := tf.Variable(0)))
        if way == "graph":
            step.initializer.run()
        options = tf.train.CheckpointOptions(enable_async=way == "async")
        for name in ["best", *["latest"] * 5]:
            grown(buffer, 100)
            checkpoint.write(f"{folder}/{name}", options)
            checkpoint.sync()
        assert len(pages(tmp_path / "frames")) <= 3 * 6
        status = checkpoint.read(f"{folder}/best")
        if way == "graph":
            status.run_restore_ops()
    assert_holds(buffer, 100)
