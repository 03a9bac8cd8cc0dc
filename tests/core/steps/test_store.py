import collections
import dataclasses
import logging
import threading
import zlib

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import (
    ArraySpec,
    ClosedError,
    InvalidArgumentError,
    InvalidStepError,
    NotEnoughDataError,
    Prioritized,
    ReplayBuffer,
    Uniform,
    Window,
)
from tests.helpers import (
    FLOAT,
    INT,
    STACK,
    assert_same,
    check,
    everything,
    filled,
    frame,
    restore,
    run_python,
    sliding,
    snapshot_of,
    spec_like,
    stack,
    stacked,
)

SPEC = {"image": STACK, "action": ArraySpec((), np.int8), "reward": FLOAT}
CLEAN = {"image": sliding(0), "action": np.int8(3), "reward": np.float32(0.5)}


def test_overwriting_the_callers_array_leaves_the_step_alone():
    image = sliding(0)
    buffer = filled(ReplayBuffer(STACK, 4, codec="none"), [image])
    image[:] = 0
    everything(buffer)[:] = 0
    assert_same(everything(buffer)[0], sliding(0))


@pytest.mark.parametrize("padding", ["zero", "repeat", "none"])
def test_stacks_come_back_whatever_their_padding(padding):
    stacks = [stack(0, 1, 2), stack(1, 2, 3), stack(1, 1, 1)]
    for length in (1, 2, 3):
        frames = [frame(10 * length + t) for t in range(-2, length)]
        frames[:2] = {"zero": [0 * frames[2]] * 2, "repeat": [frames[2]] * 2}.get(
            padding, frames[:2]
        )
        stacks += [np.stack(frames[t : t + 3], -1) for t in range(length)]
    assert_same(everything(filled(ReplayBuffer(STACK, 99), stacks)), np.stack(stacks))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": np.stack([sliding(0)] * 8)}, r"'image'.*\(24, 24, 3\).*got \(8, 24, 24, 3\)"),
        ({"image": sliding(0)[1:]}, r"'image'.*\(24, 24, 3\).*got \(23, 24, 3\)"),
        ({"image": sliding(0) / 255}, "'image' must have dtype uint8; got float64"),
        ({"image": np.zeros(STACK.shape)}, "'image' must have dtype uint8; got float64"),
        ({"action": 300}, "'action' must have dtype int8.* 300"),
        ({"action": 0.5}, "'action' must have dtype int8.* 0.5"),
        ({"action": 2**70}, "'action' must be an array"),
        ({"reward": 1e300}, "'reward' must have dtype float32"),
        ({"reward": None}, "'reward' must be an array of float32.*got None"),
        ({"reward": "1"}, "'reward' must be an array"),
        ({"reward": [[1], [2, 3]]}, "'reward' must be an array"),
        ({"reward": ...}, r"missing \['reward'\]"),
        ({"done": True}, r"extra \['done'\]"),
    ],
)
def test_a_bad_step_is_refused_by_name_and_changes_nothing(change, message):
    buffer = filled(ReplayBuffer(SPEC, 1), [CLEAN])
    bad = {
        key: value
        for key, value in {**CLEAN, "image": sliding(9), **change}.items()
        if value is not ...
    }
    with pytest.raises(InvalidStepError, match=message):
        buffer.add_batch(bad)
    assert_same(everything(buffer), stacked([CLEAN]))
    check(buffer)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "given",
    [
        {"reward": 0.5, "action": 3, "image": sliding(0).tolist()},
        {"reward": np.float64(0.5), "action": np.int64(3), "image": np.asfortranarray(sliding(0))},
        {"reward": [0.5], "action": [3.0], "image": read_only(sliding(0))[None]},
        {**CLEAN, "image": sliding(0).repeat(2, axis=1)[:, ::2]},
        {**CLEAN, "reward": np.array(0.5, ">f4")},
        collections.namedtuple("Fields", "reward image action")(**CLEAN),
        "tensors",
    ],
)
def test_input_as_people_pass_it_is_stored_like_clean_input(given):
    given = tf.nest.map_structure(tf.constant, CLEAN) if given == "tensors" else given
    assert_same(everything(filled(ReplayBuffer(SPEC, 2), [given])), stacked([CLEAN]))


def test_a_dataclass_spec_gives_dataclass_batches():
    kind = dataclasses.make_dataclass("Sample", ["image", "reward"])
    batch = everything(filled(ReplayBuffer(kind(STACK, FLOAT), 2), [kind(sliding(0), 2)]))
    assert isinstance(batch, kind) and batch.reward.tolist() == [2]


def test_odd_floats_keep_their_bits():
    values = np.array([0x7FC01234, 0x80000000, 0xFF800000, 1], np.uint32).view(np.float32)
    spec = {"f": ArraySpec((4,), "float32"), "b": tf.TensorSpec((600, 2), tf.bfloat16)}
    one = {"f": values, "b": np.resize(values, (600, 2)).astype(tf.bfloat16.as_numpy_dtype)}
    assert_same(everything(filled(ReplayBuffer(spec, 2), [one])), stacked([one]))


def test_windows_start_only_where_they_are_whole():
    buffer = filled(ReplayBuffer(INT, 5, seed=0), range(8))
    windows, info = buffer.sample(200, Window(3))
    assert set(windows[:, 0]) == {3, 4, 5}
    assert (np.diff(windows) == 1).all()
    np.testing.assert_allclose(info.probabilities, 1 / 3)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((84, 84, 4), 2), ((4, 84, 84), 0), ((84, 84, 9), 2), ((9, 84, 84), 0), ((4, 84, 84, 3), 0)],
)
def test_the_stack_axis_is_inferred(shape, axis):
    buffer, depth = ReplayBuffer(ArraySpec(shape, np.uint8), 99), shape[axis]
    for t in range(10):
        frames = [frame(t + at, tuple(np.delete(shape, axis))) for at in range(depth)]
        buffer.add_batch(np.stack(frames, axis))
    assert buffer.stats().unique_frames == 9 + depth


def test_image_leaves_share_one_store():
    pair = collections.namedtuple("Pair", "s_tm1 s_t")
    steps = [pair(sliding(t), sliding(t + 1)) for t in range(10)]
    assert filled(ReplayBuffer(pair(STACK, STACK), 99), steps).stats().unique_frames == 13


@pytest.mark.parametrize(("codec", "most"), [("auto", 1200), ("zstd", 1200), ("snappy", 2000)])
def test_real_frames_come_back_exactly_from_a_fraction_of_their_size(seaquest, codec, most):
    buffer = filled(ReplayBuffer(spec_like(seaquest[0]), 1000, codec=codec), seaquest)
    assert_same(everything(buffer), stacked(seaquest[-1000:]))
    assert buffer.stats().bytes_used < most * 1000
    assert buffer.stats().bytes_uncompressed == 1000 * (84 * 84 * 4 + 24)


def test_no_sharing_is_logged_once(caplog):
    random = np.random.default_rng(0)
    unshared, shared = ReplayBuffer(ArraySpec((24, 24, 4), np.uint8), 10), ReplayBuffer(STACK, 10)
    with caplog.at_level(logging.WARNING, "replay_tf"):
        filled(shared, map(sliding, range(4100)))
        filled(ReplayBuffer(STACK, 10), random.integers(0, 256, (4100, *STACK.shape), np.uint8))
        assert not caplog.records  # A colour image is no stack.
        filled(unshared, random.integers(0, 256, (8200, 24, 24, 4), np.uint8))
    assert ["frames=" in record.message for record in caplog.records] == [True]


def test_keys_are_not_reused_and_gone_ones_are_named():
    buffer = filled(ReplayBuffer(INT, 2), range(3))
    with pytest.raises(InvalidArgumentError, match="key 0 has been evicted"):
        buffer.get([0])
    with pytest.raises(InvalidArgumentError, match="key 3 has not been given"):
        buffer.get([3])
    with pytest.raises(InvalidArgumentError, match="cannot start at key 2"):
        buffer.get([2], Window(2))
    buffer.clear()
    assert (len(buffer), buffer.add_batch(0).tolist()) == (0, [3])


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized()])
def test_a_seed_fixes_the_draws_however_often_sampling_failed(sampler):
    one, other = (ReplayBuffer(INT, 99, sampler=sampler, seed=5) for _ in range(2))
    with pytest.raises(NotEnoughDataError, match="have 0 steps, need 1"):
        other.sample(3)
    draws = [filled(buffer, range(99)).sample(9)[0].tolist() for buffer in (one, other)]
    assert draws[0] == draws[1]


def test_a_closed_buffer_refuses_work_but_can_be_saved(tmp_path):
    with filled(ReplayBuffer(INT, 5), [7]) as buffer:
        assert repr(buffer).startswith("<ReplayBuffer: 1 of 5 steps")
        assert " in memory, 4 B uncompressed" in repr(buffer)
    for call in (lambda: buffer.add_batch(1), lambda: buffer.sample(1)):
        with pytest.raises(ClosedError):
            call()
    buffer.save(tmp_path / "file")
    assert everything(ReplayBuffer.load(tmp_path / "file")).tolist() == [7]


def test_a_lossy_codec_is_refused():
    class Lossy:
        compress = staticmethod(lambda data: zlib.compress(bytes(len(data))))
        decompress = staticmethod(zlib.decompress)

    with pytest.raises(InvalidArgumentError, match="lossless"):
        ReplayBuffer(STACK, 5, codec=Lossy()).add_batch(sliding(0))


def nested(depth):
    return INT if depth == 0 else [nested(depth - 1)]


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (tf.TensorSpec([None]), {}, "must be known"),
        ({"a": tf.TensorSpec([], tf.variant)}, {}, "'a'.*numeric, bool or a string"),
        ({"a": None}, {}, "'a' must be an ArraySpec"),
        ((), {}, "no leaves"),
        ([INT] * 5000, {}, "4,096 leaves"),
        (nested(40), {}, "more than 32 deep"),
        (ArraySpec((20_000, 20_000), np.uint8), {}, "the limit is 256 frames of 268,435,456"),
        (STACK, {"num_streams": 10**7, "capacity": 10**7}, "num_streams must be at most 1,048,576"),
        (ArraySpec((2000, 2000), np.uint8), {"num_streams": 999, "capacity": 999}, "the limit is"),
        (INT, {"capacity": 0}, "capacity must be at least 1"),
        (INT, {"capacity": 2.5}, "capacity must be a whole number"),
        (INT, {"capacity": 2, "num_streams": 3}, "each of 3 streams"),
        (INT, {"codec": "zsdt"}, "Did you mean 'zstd'"),
        (INT, {"sampler": "uniform"}, "sampler must be"),
        (INT, {"max_bytes": 10}, "max_bytes must be at least"),
        (SPEC, {"frames": {"imag": 0}}, "did you mean 'image'"),
        (SPEC, {"frames": 3}, "an axis of"),
        (SPEC, {"frames": (3, 3)}, r"an axis of .* or a pair \(axis, channels\); got \(3, 3\)"),
        (SPEC, {"frames": [-1, 3, 1]}, "or a pair"),
        (SPEC, {"frames": (-1, 2)}, "'image' must divide 3, the length of axis 2"),
        (SPEC, {"frames": {"image": (-1, 0)}}, "channels .*'image' must be at least 1"),
        (SPEC, {"frames": (0, 24)}, "channels .* must be at most 16"),
        (SPEC, {"frames": (-1, "rgb")}, "channels .* must be a whole number"),
        (SPEC, {"history": 4}, r"lacks \['step_type', 'observation'\]"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(spec, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        ReplayBuffer(spec, **{"capacity": 10, **options})


@pytest.mark.parametrize("capacity", [3000, 1260])  # With the second, frames leave meanwhile.
def test_a_large_index_grows_a_little_at_each_add(capacity, monkeypatch):
    monkeypatch.setattr("replay_tf.core.frames.frame_index._MOST_REBUILT", 100)
    buffer = ReplayBuffer(ArraySpec((2,), np.int64), capacity, frames={"": "whole"})
    store, sizes, places = buffer._core.gate.state.store.frames, [], set()
    for t in range(4500):
        buffer.add_batch([t, 0] if t % 50 else [0, 0])
        if t > 128:
            places.add(id(store.index.places))
        if size := len(store.index.next_table):
            sizes.append(size)
            if t < 1400:
                check(buffer)
    check(buffer)
    assert sizes.count(4096) > 50 and len(store.index.table) >= 4096 and len(places) <= 2
    assert everything(buffer)[:, 0].tolist() == [t * (t % 50 > 0) for t in range(4500)][-capacity:]


def test_very_many_streams_come_back_from_a_snapshot():
    streams = np.arange(90_000, dtype=np.int32)
    buffer, restored = (ReplayBuffer(INT, 270_000, num_streams=90_000) for _ in range(2))
    filled(buffer, (10 * streams + t for t in range(5))).add_batch(75, stream=7)
    expected = 10 * streams[:, None] + np.arange(2, 5, dtype=np.int32)
    expected[7] += 1
    assert_same(everything(restore(restored, snapshot_of(buffer))), expected.reshape(-1))
    check(restored)


def test_an_oversized_batch_is_refused():
    with pytest.raises(InvalidArgumentError, match="the limit is 8.6 GB"):
        filled(ReplayBuffer(STACK, 1e3), [sliding(0)]).sample(10**7)


def test_readers_see_whole_steps_while_writers_evict_them():
    spec = {"t": INT, "image": ArraySpec((64, 64, 4), np.uint8)}
    buffer, failures = ReplayBuffer(spec, 16, num_streams=2), []
    frames = np.random.default_rng(0).integers(0, 3, (1504, 64, 64), np.uint8).cumsum(0, np.uint8)
    frames[::2] = [frame(t, (64, 64)) for t in range(752)]

    def write(stream, times):
        for t in times:
            buffer.add_batch({"t": t, "image": frames[t : t + 4].transpose(1, 2, 0)}, stream=stream)

    def read():
        while any(writer.is_alive() for writer in writers):
            batch, _ = buffer.sample(120, Window(2))
            expected = frames[batch["t"][..., None] + np.arange(4)]
            failures.append(not np.array_equal(np.moveaxis(batch["image"], -1, 2), expected))

    write(0, range(2))
    writers = [threading.Thread(target=write, args=(stream, range(2, 1500))) for stream in (0, 1)]
    threads = [*writers, threading.Thread(target=read), threading.Thread(target=read)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures and not any(failures)
    check(buffer)


def test_an_empty_buffer_of_a_million_steps_takes_no_memory_and_no_tensorflow():
    code = """
        import sys, psutil, replay_tf
        from replay_tf.core.buffer import Buffer
        from replay_tf.core.options import Options
        before = psutil.Process().memory_info().rss
        spec = replay_tf.ArraySpec((84, 84, 4), "uint8")
        buffer = Buffer(Options(spec, 1_000_000, sampler=replay_tf.Prioritized()))
        print(psutil.Process().memory_info().rss - before < 20e6, "tensorflow" in sys.modules)
    """
    assert run_python(code).split() == ["True", "False"]
