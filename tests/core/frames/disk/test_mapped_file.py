"""`load(memory_map=True)`, which leaves the frames in the saved file."""

import copy
import gc
import io
import mmap
import os
import shutil
import zlib

import numpy as np
import psutil
import pytest
import tensorflow as tf
import xxhash

import replay_tf
from replay_tf import ArraySpec, Prioritized, ReplayBuffer, SnapshotError, Window
from replay_tf.core.codecs import zstd
from replay_tf.core.frames import regions
from replay_tf.core.frames.disk.mapped_file import MappedFile
from replay_tf.tf.native import sample_op
from tests.helpers import ROOT, STACK, assert_same, check, everything, sliding, strings

NOISE = ArraySpec((32, 32), np.uint8)
SPEC = {"image": STACK, "noise": NOISE, "text": ArraySpec((), object)}


@pytest.fixture(autouse=True)
def small_regions(monkeypatch):
    monkeypatch.setattr(regions, "_REGION_BYTES", 2500)


def steps(start, stop):
    return {
        "image": np.stack([sliding(t) for t in range(start, stop)]),
        "noise": np.stack([noise(t) for t in range(start, stop)]),
        "text": strings([b"task %d" % (t // 3) * (1 + t % 50 * 9) for t in range(start, stop)]),
    }


def noise(t):
    return np.random.default_rng(t).integers(256, size=NOISE.shape, dtype=np.uint8)


def saved(path, count=60, capacity=100, **options):
    buffer = ReplayBuffer(SPEC, capacity, seed=0, **options)
    buffer.extend(steps(0, count))
    buffer.save(path)
    return buffer


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.unlink()  # A mapping of the old file stays as it is.
    path.write_bytes(data)


@pytest.fixture
def damaged(tmp_path):
    """The path of a file in which step 30 is damaged."""
    path = tmp_path / "damaged"
    saved(path)
    flip(path, path.read_bytes().index(noise(30).tobytes()) + 5)
    return path


@pytest.mark.parametrize("codec", ["auto", "zstd", "none", zlib])
def test_it_gives_the_samples_of_the_saved_buffer(tmp_path, codec):
    original = saved(tmp_path / "saved", 150, codec=codec, sampler=Prioritized())
    mapped = ReplayBuffer.load(tmp_path / "saved", memory_map=True, codec=codec)
    for batch in mapped.as_dataset(4, Window(2)).take(3).as_numpy_iterator():
        assert_same(batch, original.sample(4, Window(2)))
    assert_same(mapped.sample(8), original.sample(8))
    assert_same(everything(mapped), steps(50, 150))
    assert mapped.stats().bytes_on_disk > 100 * NOISE.nbytes
    check(mapped)


def test_it_takes_new_steps_and_priorities_and_writes_nothing_to_the_file(tmp_path):
    path = tmp_path / "saved"
    saved(path, 100, sampler=Prioritized())
    before = path.read_bytes()
    mapped = ReplayBuffer.load(path, memory_map=True)
    mapped.update_priorities(np.arange(100), np.arange(100) == 7)
    assert mapped.sample(5)[1].keys.tolist() == [7] * 5
    for stop in range(110, 400, 10):
        mapped.extend(steps(stop - 10, stop))
        assert_same(everything(mapped), steps(stop - 100, stop))
        if stop == 120:  # It now has some frames both in the file and in memory.
            assert_same(everything(copy.deepcopy(mapped)), steps(20, 120))
        check(mapped)
    assert mapped.stats().bytes_on_disk == 0
    assert path.read_bytes() == before


def test_it_may_be_saved_over_its_own_file_and_restored_into(tmp_path):
    path = tmp_path / "saved"
    saved(path)
    mapped = ReplayBuffer.load(path, memory_map=True)
    mapped.extend(steps(60, 70))
    mapped.save(path)
    checkpoint = tf.train.Checkpoint(replay=mapped)
    prefix = checkpoint.write(str(tmp_path / "checkpoint"))
    assert_same(everything(ReplayBuffer.load(path, memory_map=True)), steps(0, 70))
    path.unlink()
    mapped.clear()
    checkpoint.read(prefix)
    assert_same(everything(mapped), steps(0, 70))


def test_only_the_parts_in_use_are_checked_and_each_once(tmp_path, monkeypatch):
    saved(tmp_path / "saved")
    checked = []
    check_region = MappedFile._check_region
    monkeypatch.setattr(
        MappedFile,
        "_check_region",
        lambda file, part: checked.append(part) or check_region(file, part),
    )
    mapped = ReplayBuffer.load(tmp_path / "saved", memory_map=True)
    mapped.get([30])
    assert 0 < len(checked) < 5
    batches = iter(mapped.as_dataset(16))
    next(batches)
    everything(mapped)
    assert len(checked) == len(set(checked)) > 20
    monkeypatch.setattr(sample_op.SampleJob, "answer", lambda *_: pytest.fail("it called Python"))
    next(batches)


def test_every_way_to_read_a_damaged_part_raises_and_the_rest_still_works(damaged, tmp_path):
    mapped = ReplayBuffer.load(damaged, memory_map=True)
    saved(tmp_path / "sound")
    sound = ReplayBuffer.load(tmp_path / "sound", memory_map=True)
    mixture = replay_tf.Mixture([sound, mapped], [0.1, 0.9])
    message = r"the part of .*damaged at byte [\d,]+ fails its checksum"
    for read in [
        lambda: mapped.get([30]),
        lambda: mapped.sample(900),
        lambda: mixture.sample(900),
        lambda: mapped.save(tmp_path / "copy"),
        lambda: copy.deepcopy(mapped),
    ]:
        with pytest.raises(SnapshotError, match=message):
            read()
    for dataset in [mapped.as_dataset(900), mixture.as_dataset(900), mapped.epochs(60)]:
        with pytest.raises(tf.errors.OpError, match=message):
            next(iter(dataset))
    assert not (tmp_path / "copy").exists()
    assert_same(mapped.get(np.arange(40, 60))[0], steps(40, 60))


@pytest.mark.parametrize("max_bytes", [None, 400_000])
def test_adds_evict_a_damaged_file_without_reading_it(tmp_path, max_bytes):
    path = tmp_path / "saved"
    buffer = ReplayBuffer(SPEC, 200, max_bytes=max_bytes)
    for start in range(0, 200, 10):  # The first frames recur, and so outlive their neighbours.
        buffer.extend(steps(start, start + 9))
        buffer.extend(steps(start // 2, start // 2 + 1))
    buffer.save(path)
    first_payload = ReplayBuffer.load(path, memory_map=True)._core.allocator._offset
    for at in range(first_payload, path.stat().st_size, 2000):
        flip(path, at)
    mapped = ReplayBuffer.load(path, memory_map=True)
    for start in range(1000, 1300, 5):
        mapped.extend(steps(start, start + 5))
        stats = mapped.stats()
        assert stats.bytes_on_disk < stats.bytes_used <= (max_bytes or np.inf) and len(mapped) > 100
    assert_same(everything(mapped), steps(1300 - len(mapped), 1300))
    check(mapped)


def test_no_change_to_the_file_gives_a_wrong_step(tmp_path):
    path = tmp_path / "saved"
    saved(path, 12)
    size = path.stat().st_size
    # The last checksum is of the whole file, which is not read.
    places = [
        *np.random.default_rng(0).integers(size - 16, size=120),
        *range(size - 60, size - 16, 7),
    ]
    for at in places:
        flip(path, at)
        with pytest.raises(SnapshotError):
            everything(ReplayBuffer.load(path, memory_map=True))
        flip(path, at)
    assert_same(everything(ReplayBuffer.load(path, memory_map=True)), steps(0, 12))


@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_malformed_payload_with_a_right_checksum_is_refused(tmp_path, monkeypatch, is_compiled):
    if not is_compiled:
        monkeypatch.setattr(zstd, "is_linked", lambda: False)
    buffer = ReplayBuffer(NOISE, 9, codec="zstd")
    buffer.add_batch(np.ones(NOISE.shape, np.uint8))
    buffer.save(tmp_path / "saved")
    data = (tmp_path / "saved").read_bytes()
    start = data.rindex(b"\x28\xb5\x2f\xfd")  # A frame of zstd starts so.
    payload = bytes(len(data) - 24 - start)
    checksum = xxhash.xxh3_64_intdigest(payload).to_bytes(8, "little")
    (tmp_path / "saved").write_bytes(data[:start] + payload + checksum + data[-16:])
    with pytest.raises(SnapshotError, match="malformed payload|cannot be decompressed"):
        ReplayBuffer.load(tmp_path / "saved", memory_map=True).sample(1)


def test_a_file_that_ends_with_a_page_of_memory_can_be_read_on(tmp_path):
    saved(tmp_path / "saved")
    with open(tmp_path / "saved", "ab") as file:
        file.write(bytes(-file.tell() % mmap.PAGESIZE))
    assert not MappedFile(tmp_path / "saved")._map()[-128:].any()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_files_without_checksums_of_parts_are_checked_whole(tmp_path, version):
    for path in (ROOT / "tests" / "fixtures" / f"format_{version}").glob("*.replay"):
        if path.name != "server.replay" and b"region_bytes" not in path.read_bytes():
            mapped = ReplayBuffer.load(path, memory_map=True)
            assert_same(everything(mapped), everything(ReplayBuffer.load(path)))
            flip(shutil.copy(path, tmp_path / "copy"), -20)
            with pytest.raises(SnapshotError, match="checksum"):
                ReplayBuffer.load(tmp_path / "copy", memory_map=True)
    assert (tmp_path / "copy").exists()


def test_a_buffer_without_frames_or_steps_is_mapped_too(tmp_path):
    for buffer in [ReplayBuffer(SPEC, 9), ReplayBuffer(ArraySpec((), np.int32), 9)]:
        buffer.save(tmp_path / "saved")
        assert len(ReplayBuffer.load(tmp_path / "saved", memory_map=True)) == 0


@pytest.mark.parametrize("is_cleared", [False, True])
def test_the_file_is_let_go_with_its_steps(tmp_path, is_cleared):
    saved(tmp_path / "saved")
    mapped = ReplayBuffer.load(tmp_path / "saved", memory_map=True)
    next(iter(mapped.as_dataset(4)))

    def uses():
        process = psutil.Process()
        found = [*process.open_files(), *process.memory_maps()]
        return sum(one.path == str(tmp_path / "saved") for one in found)

    assert uses() == 2
    if is_cleared:
        mapped.clear()
        mapped.extend(steps(0, 60))
        assert_same(everything(mapped), steps(0, 60))
    else:
        del mapped
    gc.collect()
    assert uses() == 0


def test_what_cannot_be_mapped_is_refused(tmp_path):
    path = tmp_path / "saved"
    saved(path)
    for source, options, error, message in [
        (io.BytesIO(path.read_bytes()), {}, replay_tf.InvalidArgumentError, "local disk"),
        ("ram://saved", {}, replay_tf.InvalidArgumentError, "local disk"),
        (path, {"directory": tmp_path / "frames"}, replay_tf.InvalidArgumentError, "no directory"),
        (tmp_path / "missing", {}, FileNotFoundError, "missing"),
        (tmp_path, {}, SnapshotError, "not a file"),
    ]:
        with pytest.raises(error, match=message):
            ReplayBuffer.load(source, memory_map=True, **options)
    os.truncate(path, path.stat().st_size - 3000)
    with pytest.raises(SnapshotError, match="truncated"):
        ReplayBuffer.load(path, memory_map=True)
