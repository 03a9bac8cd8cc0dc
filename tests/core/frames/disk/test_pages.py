"""Sealed pages as files: what is stored, what it costs, and a disk that refuses."""

import copy
import errno
import functools
import gc
import itertools
import os
import pickle
import resource
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import (
    ArraySpec,
    InvalidArgumentError,
    Mixture,
    NStep,
    Prioritized,
    ReplayBuffer,
    StorageError,
    Window,
)
from replay_tf.benchmarks.isolation import loopback_prefix
from replay_tf.core.frames.disk import mapping
from replay_tf.core.selecting import select_starts
from replay_tf.core.snapshots.saving import Purpose
from replay_tf.core.snapshots.stream import Snapshot, loaded
from tests.core.frames.disk.parts import (
    assert_holds,
    checkpoint_of,
    grown,
    new_buffer,
    noise,
    pages,
)
from tests.core.test_interruptions import failing_at_line
from tests.endurance import cold
from tests.helpers import (
    ROOT,
    assert_same,
    check,
    everything,
    python,
    restore,
    snapshot_of,
    spec_like,
)
from tests.threads import repeating

linux = pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")


def test_real_frames_come_back_as_from_memory(tmp_path, seaquest):
    options = {"sampler": Prioritized(), "seed": 1, "codec": "zstd"}
    spec = spec_like(seaquest[0])
    twins = [ReplayBuffer(spec, 700, directory=at, **options) for at in (None, tmp_path)]
    for buffer, one in itertools.product(twins, seaquest):
        buffer.add_batch(one)
    assert_same(*(buffer.sample(64, NStep(3, 0.9)) for buffer in twins))
    memory, disk = (buffer.stats() for buffer in twins)
    assert memory.bytes_used == disk.bytes_used == disk.bytes_in_memory + disk.bytes_on_disk
    assert memory.bytes_on_disk == 0 < disk.bytes_in_memory < disk.bytes_on_disk
    assert "on disk" in repr(twins[1]) and "on disk" not in repr(twins[0])


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_calls_gives_what_a_list_does(tmp_path, seed):
    random = np.random.default_rng(seed)
    spec = ArraySpec((48, 48, 3), "uint8"), ArraySpec((), bytes)
    new = lambda: ReplayBuffer(spec, 120, num_streams=2, directory=tmp_path, keep_saves=2)  # noqa: E731
    favourites = random.integers(256, size=(3, 48, 48, 3), dtype=np.uint8)

    def one():
        image = random.integers(random.choice([4, 256]), size=(48, 48, 3), dtype=np.uint8)
        shown = favourites[random.integers(3)] if random.random() < 0.1 else image
        return shown, random.bytes(random.integers(3000))

    buffer, streams, saves = new(), [[], []], []
    calls = ["add", "update", "save", "restore", "reopen", "clear"]
    for call in random.choice(calls, 80, p=[0.5, 0.15, 0.17, 0.08, 0.07, 0.03]):
        if call == "add":
            stream = int(random.random() < 0.2)  # The slow one makes pages half dead.
            for step in (one() for _ in range(random.integers(40))):
                buffer.add_batch(step, stream=stream)
                streams[stream] = [*streams[stream], step][-60:]
        elif call == "update" and streams[0]:
            at, image = random.integers(len(streams[0])), one()[0]
            buffer.update(buffer.starts()[at], {"0": image})
            streams[0] = [*streams[0][:at], (image, streams[0][at][1]), *streams[0][at + 1 :]]
        elif call == "save":
            saves = [*saves, (checkpoint_of(buffer), list(streams))][-2:]
        elif call == "clear":
            buffer.clear()
            streams = [[], []]
        elif call in ("restore", "reopen") and saves:
            if call == "reopen":
                buffer.close()
                buffer = new()
            data, kept = saves[random.integers(len(saves))]
            restore(buffer, data)
            streams = list(kept)
        check(buffer)
        images, texts = everything(buffer)
        expected = [(image.tobytes(), text) for stream in streams for image, text in stream]
        assert [(image.tobytes(), text) for image, text in zip(images, texts)] == expected


def test_the_budget_covers_memory_and_files(tmp_path):
    buffer = new_buffer(tmp_path, 10**6, max_bytes=1_000_000)
    for _ in range(100):
        stats = grown(buffer, 10).stats()
        assert stats.bytes_used <= 1_000_000
        assert sum(path.stat().st_size for path in pages(tmp_path)) < 1_020_000
    assert stats.bytes_on_disk > 850_000 and stats.bytes_in_memory < 100_000
    assert_holds(buffer, 1000, len(buffer))


def test_files_go_with_their_steps_and_with_the_buffer(tmp_path):
    buffer = new_buffer(tmp_path)
    assert {len(pages(tmp_path)) for _ in range(20) if grown(buffer)} <= {4, 5, 6}
    buffer.clear()
    assert not pages(tmp_path) and pages(grown(buffer) and tmp_path)
    del buffer
    gc.collect()
    assert not pages(tmp_path)


@linux
def test_pages_are_mapped_read_only_and_hold_no_descriptors(tmp_path):
    buffer, descriptors = new_buffer(tmp_path, 2000), len(os.listdir("/proc/self/fd"))
    grown(buffer, 2000)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if ".page" in line]
    modes = [line.split()[1] for line in lines if str(tmp_path) in line]
    assert modes == ["r--s"] * len(pages(tmp_path)) and len(modes) > 100
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@linux
@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_batch_is_asked_for_only_once_its_pages_have_left_the_cache(
    tmp_path, is_mixed, is_traced
):
    buffer = grown(new_buffer(tmp_path, 400), 400)
    source = Mixture([grown(new_buffer()), buffer], [0.1, 0.9]) if is_mixed else buffer
    sample = functools.partial(source.sample, 50, Window(2))
    sample = tf.function(sample) if is_traced else sample
    state = buffer._core.allocator.read_ahead.state
    checkpoint_of(buffer)
    sample()
    assert (state.batches, state.cold_until) == (1, 0)

    frames = buffer._core.with_state(
        select_starts, buffer._core.plan(Window(2)), np.asarray(range(0, 300, 6))
    ).frames
    cold.drop_from_cache(buffer)
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    (alone := mapping.ReadAhead())(frames.payload_refs)
    if not alone.state.cold_until:
        pytest.skip("this file system is in memory")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks > 50 * 4096 / 512
    cold.drop_from_cache(buffer)
    sample()
    assert state.cold_until > state.batches == 2


def test_a_batch_and_a_save_outlive_the_files_that_they_read(tmp_path):
    buffer = grown(new_buffer(tmp_path))

    def sample():
        items, _ = buffer.sample(16)
        assert_same(items["image"], np.stack([noise(at)["image"] for at in items["number"]]))

    def save():
        copied = restore(new_buffer(), snapshot_of(buffer))
        assert_holds(copied, copied.stats().steps_added)

    def checkpoint():
        # It is verified, and not put in place.
        loaded(buffer._core.read_state, checkpoint_of(buffer))

    with repeating(sample, save, checkpoint):
        grown(buffer, 1500)
    assert_holds(buffer, 1580)


def test_a_refused_write_refuses_every_change_until_there_is_room(tmp_path):
    buffer, usual = grown(new_buffer(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, usual[1]))
    try:
        with pytest.raises(
            StorageError, match=f"cannot write to the directory {tmp_path}"
        ) as caught:
            grown(buffer)
        added, image = buffer.stats().steps_added, noise(0)["image"]
        for change in (
            lambda: grown(buffer, 1),
            lambda: buffer.extend({"number": [1], "image": [image]}),
            lambda: buffer.update(added - 1, {"image": image}),
        ):
            with pytest.raises(StorageError):
                change()
        buffer.update(added - 1, {"number": added - 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert isinstance(caught.value, OSError) and caught.value.errno == errno.EFBIG
    assert all(path.stat().st_size > 60_000 for path in pages(tmp_path))
    assert_holds(buffer, added)
    assert_holds(grown(buffer), added + 80)


@pytest.mark.long
@pytest.mark.skipif(loopback_prefix() is None, reason="mounting a small disk needs a namespace")
def test_a_full_disk_and_a_read_only_one_leave_the_buffer_whole(tmp_path):

    code = """
        import pathlib, subprocess, sys
        import pytest
        from replay_tf import StorageError
        from tests.core.frames.disk.parts import *
        from tests.helpers import restore

        disk = pathlib.Path(sys.argv[1])
        mount = lambda *words: subprocess.run(["mount", *words, disk], check=True)
        mount("-t", "tmpfs", "-o", "size=500k", "none")
        buffer = new_buffer(disk, 999)
        with pytest.raises(StorageError, match="No space left"):
            grown(buffer, 999)
        assert_holds(buffer, added := len(buffer), 999)
        mount("-o", "remount,size=5m")
        saved = checkpoint_of(grown(buffer, 50))
        mount("--bind", disk)
        mount("-o", "remount,bind,ro")
        with pytest.raises(StorageError, match="Read-only"):
            grown(buffer, 999)
        assert_holds(buffer, len(buffer), 999)
        buffer.close()
        assert_holds(restore(new_buffer(disk, 999), saved), added + 50, 999)
    """
    command, options = python(code, tmp_path, PYTHONPATH=str(ROOT))
    prefix = ["unshare", loopback_prefix()[1] + "m"]
    done = subprocess.run([*prefix, *command], capture_output=True, timeout=280, **options)
    assert done.returncode == 0, done.stderr


def test_an_interrupted_add_or_save_leaves_the_buffer_and_its_last_save_whole(tmp_path):
    buffer, random = new_buffer(tmp_path, keep_saves=1), np.random.default_rng(0)
    saved, interrupted = b"".join(Snapshot(*grown(buffer)._core.get_state())), np.zeros(2, int)
    prefix = tmp_path / "ckpt"
    for _ in range(150):
        with failing_at_line(random.integers(5000), KeyboardInterrupt) as raised:
            grown(buffer, 17)
        assert_holds(buffer, buffer.stats().steps_added)
        with failing_at_line(random.integers(4000), KeyboardInterrupt) as raised_in_save:
            saving = Snapshot(*buffer._core.get_state(Purpose.CHECKPOINT))
            buffer._core.note_save(str(prefix), threading.current_thread())
        if not raised_in_save:
            prefix.with_suffix(".index").write_bytes(saved := b"".join(saving))
        loaded(buffer._core.read_state, saved)  # It is verified, and not put in place.
        interrupted += bool(raised), bool(raised_in_save)
    assert 10 < interrupted.min() and interrupted.max() < 145


def test_a_copy_is_in_memory_and_independent(tmp_path):
    buffer = grown(new_buffer(tmp_path))
    copies = [copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))]
    buffer.clear()
    for one in copies:
        assert_holds(grown(one, 40), 120)
        assert one.stats().bytes_on_disk == 0 and not pages(tmp_path)


@pytest.mark.parametrize("given", ["~/a b/é", b"a b/\xc3\xa9", Path("a b/é/"), "file://{}/a b/é"])
def test_a_directory_is_taken_as_other_paths_are(tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    buffer = new_buffer(given.format(tmp_path) if isinstance(given, str) else given)
    monkeypatch.chdir("/")
    assert grown(buffer) and pages(tmp_path / "a b" / "é")


@pytest.mark.parametrize(
    "bad",
    [{"directory": at} for at in ("ram://frames", "", 3, True)]
    + [{"keep_saves": 0}, {"keep_saves": 1.5}, {"capacity": 0}],
)
def test_a_bad_argument_makes_no_folder(tmp_path, bad):
    with pytest.raises(InvalidArgumentError):
        new_buffer(**{"directory": tmp_path / "frames", **bad})
    assert not os.listdir(tmp_path)
