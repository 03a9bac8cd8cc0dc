import collections
import pickle
import struct
import sys
import zlib

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import (
    ArraySpec,
    FrameBuffer,
    InvalidArgumentError,
    Prioritized,
    ReplayBuffer,
    ReplayError,
    SnapshotError,
    Window,
)
from replay_tf.core.spec import nests
from tests.endurance import crashes
from tests.endurance.fuzzing import fuzz_in_checked_process
from tests.helpers import (
    FLOAT,
    INT,
    STACK,
    assert_same,
    check,
    everything,
    filled,
    frame,
    run_python,
    sliding,
)

SPEC = {"image": STACK, "t": INT}


def steps(times):
    return [{"image": sliding(t), "t": t} for t in times]


def used(capacity=20, **options):
    buffer = filled(
        ReplayBuffer(SPEC, capacity, sampler=Prioritized(), **options), steps(range(30))
    )
    buffer.update_priorities(buffer.starts(), buffer.starts() % 5)
    buffer.sample(3, Window(2))
    return buffer


def save(buffer, folder):
    return tf.train.Checkpoint(replay=buffer).save(str(folder / "ckpt"))


def restore(buffer, path):
    tf.train.Checkpoint(replay=buffer).restore(path).assert_consumed()
    return buffer


def segments_of(buffer):
    return list(buffer._replay_tf_snapshot)


def test_restoring_twice_gives_the_same_steps_priorities_and_next_samples(tmp_path):
    original, other = used(), filled(ReplayBuffer(SPEC, 20, sampler=Prioritized()), steps([99]))
    path, iterator = save(original, tmp_path), iter(other.as_dataset(8, Window(2)))
    expected, frames = original.sample(8, Window(2)), original.stats().unique_frames
    for _ in range(2):
        restore(other, path)
        assert_same(next(iterator), expected)
        assert other.add_batch(steps([20])[0]).tolist() == [30]
        assert other.stats().unique_frames == frames - 1
        check(other)


def test_a_new_process_restores_through_a_manager(tmp_path):
    original = used()
    tf.train.CheckpointManager(tf.train.Checkpoint(replay=original), tmp_path, 1).save()
    code = """
        import sys, tensorflow as tf, replay_tf
        from tests.tf.test_checkpoints import SPEC
        buffer = replay_tf.ReplayBuffer(SPEC, 20, sampler=replay_tf.Prioritized())
        checkpoint = tf.train.Checkpoint()
        tf.train.CheckpointManager(checkpoint, sys.argv[1], 1).restore_or_initialize()
        checkpoint.replay = buffer  # A restore can be deferred.
        items, info = buffer.sample(9)
        print(info.keys.tolist(), items["image"].sum())
    """
    items, info = original.sample(9)
    assert run_python(code, tmp_path) == f"{info.keys.tolist()} {items['image'].sum()}\n"


def test_an_empty_buffer_restores_also_as_the_root(tmp_path):
    path = tf.train.Checkpoint(used()).write(str(tmp_path / "full"))
    buffer = ReplayBuffer(SPEC, 20, sampler=Prioritized())
    empty = save(buffer, tmp_path)
    tf.train.Checkpoint(buffer).read(path)
    assert len(buffer) == 20
    assert len(restore(buffer, empty)) == 0


def test_a_larger_capacity_restores_and_a_smaller_keeps_the_newest(tmp_path, caplog):
    path = save(used(), tmp_path)
    larger = filled(
        restore(ReplayBuffer(SPEC, 99, sampler=Prioritized(), codec="none"), path), steps([30])
    )
    assert everything(larger)["t"].tolist() == list(range(10, 31))
    assert "kept the newest" not in caplog.text
    smaller = restore(ReplayBuffer(SPEC, 3), path)
    assert_same(everything(smaller)["image"], np.stack([sliding(t) for t in (27, 28, 29)]))
    assert "kept the newest 3" in caplog.text and "priorities are dropped" in caplog.text
    check(larger), check(smaller)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ({**SPEC, "t": FLOAT}, {}, r"'t' is int32\[\] in the snapshot, but float32\[\]"),
        ({**SPEC, "image": ArraySpec((24, 24, 4), "uint8")}, {}, r"'image' is uint8\[24, 24, 3\]"),
        ({**SPEC, "more": INT}, {}, "'more' is missing in the snapshot"),
        (SPEC, {"num_streams": 2}, "num_streams is 1 in the snapshot, but 2"),
        (SPEC, {"frames": "whole"}, "frames= for field 'image'"),
    ],
)
def test_a_snapshot_of_another_buffer_is_refused_by_field(tmp_path, spec, options, message):
    buffer = ReplayBuffer(spec, 20, **options)
    buffer.add_batch({k: np.ones((buffer.num_streams, *v.shape), v.dtype) for k, v in spec.items()})
    before = everything(buffer)
    with pytest.raises(SnapshotError, match=message):
        restore(buffer, save(used(), tmp_path))
    assert_same(everything(buffer), before)


class Counting(ReplayBuffer):
    def __init__(self, *arguments, **options):
        self._last_id = tf.Variable(0)
        super().__init__(*arguments, **options)


class Text(tf.train.experimental.PythonState):
    def serialize(self):
        return b"text"

    def deserialize(self, string_value):
        pass


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize(
    "foreign",
    [
        lambda: tf.train.Checkpoint(steps=tf.Variable([1, 2])),
        lambda: tf.train.Checkpoint(deep=[{"steps": tf.Variable([1, 2])}]),
        lambda: tf.Variable([1, 2]),
        Text,
    ],
)
def test_any_other_state_in_a_buffer_s_place_is_refused(tmp_path, foreign, deferred):
    path, buffer, frames = save(foreign(), tmp_path), used(), FrameBuffer()
    frames.compress(sliding(0))
    for ours in (buffer, frames):
        checkpoint = tf.train.Checkpoint(**({} if deferred else {"replay": ours}))
        with pytest.raises(SnapshotError):
            checkpoint.restore(path).expect_partial()
            checkpoint.replay = ours
    assert (len(buffer), len(frames)) == (20, 3)
    assert len(restore(used(), save(buffer, tmp_path))) == 20


def test_a_buffer_and_a_frame_buffer_refuse_each_other_s_checkpoint(tmp_path):
    for saved, other in ((used(), FrameBuffer()), (FrameBuffer(), used())):
        with pytest.raises(SnapshotError, match="something else in this buffer's place"):
            restore(other, save(saved, tmp_path))


def test_a_place_that_holds_no_state_is_no_error(tmp_path):
    path = save(tf.train.Checkpoint(nothing=tf.Module()), tmp_path)
    tf.train.Checkpoint(replay=(buffer := used())).restore(path).expect_partial()
    assert len(buffer) == 20


def test_a_subclass_s_variables_restore_now_or_later_or_not_at_all(tmp_path):
    original = filled(Counting(SPEC, 20), steps(range(3)))
    original._last_id.assign(5)
    original.late = tf.Variable(6)
    path, restored, plain = save(original, tmp_path), Counting(SPEC, 20), ReplayBuffer(SPEC, 20)
    for buffer in (restored, plain):
        tf.train.Checkpoint(replay=buffer).restore(path).expect_partial()
        assert_same(everything(buffer), everything(original))
    assert plain.variables == ()
    restored.late = tf.Variable(0)
    assert list(map(int, restored.variables)) == [5, 6]


def test_segments_may_come_in_any_order_but_not_from_two_saves():
    original, buffer = used(), filled(ReplayBuffer(SPEC, 20), steps([99]))
    order = np.random.default_rng(0).permutation(128)
    segments_of(original)[0].serialize()  # A save that was abandoned.
    first, second = (
        {at: segments_of(original)[at].serialize() for at in [0, *order[order > 0]]}
        for _ in range(2)
    )
    for wrong, message in (
        (second[77], "mixed up"),
        (first[78], "mixed up"),
        (first[77][:-1], "truncated"),
    ):
        with pytest.raises(SnapshotError, match=message):
            for at in range(128):
                segments_of(buffer)[at].deserialize(wrong if at == 77 else first[at])
        assert everything(buffer)["t"].tolist() == [99]
    for at in order:
        segments_of(buffer)[at].deserialize(first[at])
    assert_same(everything(buffer), everything(original))


def test_saving_inside_a_function_is_refused(tmp_path):
    buffer = used()
    checkpoint = tf.train.Checkpoint(replay=buffer)
    for call in (checkpoint.write, buffer.save):
        with pytest.raises(ReplayError, match="inside tf.function"):
            tf.function(lambda call=call: call(str(tmp_path / "ckpt")))()


def test_an_asynchronous_save_is_one_consistent_snapshot(tmp_path):
    buffer = used()
    checkpoint = tf.train.Checkpoint(replay=buffer, step=tf.Variable(1))
    options = tf.train.CheckpointOptions(enable_async=True)
    for start in (30, 330):
        path = checkpoint.save(str(tmp_path / "ckpt"), options)
        filled(buffer, steps(range(start, start + 300)))
        checkpoint.sync()
        restored = ReplayBuffer(SPEC, 20, sampler=Prioritized())
        tf.train.Checkpoint(replay=restored).restore(path).expect_partial()
        stored = everything(restored)
        assert stored["t"][-1] >= start - 1 and (np.diff(stored["t"]) == 1).all()
        assert_same(stored["image"], np.stack([sliding(t) for t in stored["t"]]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data + b"\0", "damaged"),
        (lambda data: data[:-30] + bytes([data[-30] ^ 1]) + data[-29:], "fails its checksum"),
        (lambda data: data.replace(b"uint8", b"int16"), "manifest fails its checksum"),
        (lambda data: data[:8] + struct.pack("<I", 99) + data[12:], "version 99.*upgrade"),
        (lambda data: pickle.dumps(list(range(99))), "not a replay_tf snapshot"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, damage, message):
    path = tmp_path / "new folder" / "é.replay"
    used().save(path, progress=True)
    assert list(path.parent.iterdir()) == [path]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SnapshotError, match=message):
        ReplayBuffer.load(path)


def test_load_gives_unknown_types_as_namedtuples_and_imports_nothing(tmp_path):
    kind = collections.namedtuple("Zen", "b a", module="this")  # Importing `this` prints.
    spec = kind(collections.OrderedDict(y=INT, x=[INT]), {1: (INT,)})
    filled(ReplayBuffer(spec, 5), [kind({"y": 1, "x": [2]}, {1: (3,)})]).save(tmp_path / "file")
    loaded = everything(ReplayBuffer.load(tmp_path / "file"))
    assert (type(loaded).__name__, loaded._fields, list(loaded.b)) == (
        "Zen",
        ("b", "a"),
        ["y", "x"],
    )
    assert loaded.a[1][0].tolist() == [3] and "this" not in sys.modules
    assert type(everything(ReplayBuffer.load(tmp_path / "file", data_spec=spec))) is kind


def test_a_type_name_in_a_snapshot_is_only_ever_text():
    description = {"kind": "named", "type": [7, "Odd"], "children": []}
    assert type(nests.rebuilt(description, None)).__module__ == "7"


def test_a_users_codec_and_schedule_must_be_passed_again(tmp_path):
    sampler = Prioritized(beta=lambda: 1)
    filled(ReplayBuffer(SPEC, 9, codec=zlib, sampler=sampler), steps([1])).save(tmp_path / "file")
    for given, message in (({"sampler": sampler}, "'zlib'.*codec="), ({"codec": zlib}, "sampler=")):
        with pytest.raises(SnapshotError, match=message):
            ReplayBuffer.load(tmp_path / "file", **given)
    loaded = ReplayBuffer.load(tmp_path / "file", codec=zlib, sampler=sampler)
    assert_same(everything(loaded)["image"][0], sliding(1))


@pytest.mark.parametrize("on_disk", [False, True])
def test_no_save_is_torn_by_concurrent_adds_samples_and_updates(on_disk):
    assert crashes.count_torn_saves(10, on_disk) == 0


def test_the_last_checkpoint_survives_a_kill():
    assert crashes.kill_savers(2, on_disk=False)["lost"] == 0


@pytest.mark.long
def test_mutated_snapshots_are_refused_or_load_soundly_with_bounds_checks_on():
    found = fuzz_in_checked_process(1000)
    assert found["refused"] > 300 and found["loaded"] > 100
    assert found["payloads refused"] > 5000 and found["payloads decoded"] > 1000


def test_a_frame_buffer_keeps_its_handles_through_a_checkpoint(tmp_path):
    frames = FrameBuffer()
    floats = np.float32([frame(1), frame(2)])
    handles = [frames.compress(sliding(0)), frames.compress(sliding(1)), frames.compress(floats, 0)]
    frames.on_delete(handles[0])
    restored = restore(FrameBuffer(), save(frames, tmp_path))
    assert len(restored) == 5
    assert_same(restored.decompress(handles[1]), sliding(1))
    assert_same(restored.decompress(handles[2], 0), floats)
    assert restored.compress(sliding(1)).tolist() == handles[1].tolist()
    restored.add_frame(frame(77)[..., None])  # It takes the id of the deleted frame.
    for bad in (
        lambda: restored.decompress(handles[0]),
        lambda: restored.on_delete([handles[2][0]] * 2),
    ):
        with pytest.raises(InvalidArgumentError):
            bad()
    assert len(restored) == 6
    with pytest.raises(SnapshotError, match="import_checkpoint"):
        restored.deserialize(pickle.dumps({}))
