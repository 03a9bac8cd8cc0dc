"""String leaves and shared vectors. The property tests take them through every view."""

import copy
import io

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import (
    ActorHub,
    ArraySpec,
    FrameBuffer,
    Hindsight,
    InvalidArgumentError,
    InvalidStepError,
    Mixture,
    NStep,
    ReplayBuffer,
    SnapshotError,
    Window,
)
from replay_tf.actors.chunks import ChunkDecoder, ChunkEncoder
from replay_tf.core import limits
from replay_tf.core.snapshots.stream import Snapshot
from tests.helpers import (
    assert_same,
    check,
    episode,
    everything,
    filled,
    frame,
    mapped,
    restore,
    strings,
    trajectory_spec,
)

TEXT = ArraySpec((), bytes)
AWKWARD = [b"", b"\0", b"a\0\0", b"\0a", b"\xff\xfe", "ü".encode(), b"a"]


@pytest.mark.parametrize(
    "leaf",
    [
        tf.TensorSpec([2], tf.string),
        *(ArraySpec((2,), dtype) for dtype in (bytes, str, object, "S3", "U1", np.str_, "string")),
    ],
)
def test_every_dtype_for_strings_gives_bytes_of_any_length(leaf):
    buffer = filled(ReplayBuffer(leaf, 3), [["große Tür", b"\0"]])
    assert_same(everything(buffer), strings([["große Tür".encode(), b"\0"]]))
    assert buffer.sample_spec() == tf.TensorSpec([2], tf.string)


@pytest.mark.parametrize(
    "make",
    [
        bytes,
        bytes.decode,
        bytearray,
        memoryview,
        np.bytes_,
        lambda data: np.str_(data.decode()),
        strings,
        tf.constant,
        tf.Variable,
    ],
)
def test_zero_bytes_survive_every_type_of_string(make):
    buffer = ReplayBuffer({"one": TEXT, "two": ArraySpec((2,), bytes)}, 9)
    for data in (b"", b"go\0\0"):
        buffer.add_batch({"one": make(data), "two": [make(data), b"x"]})
        buffer.add_batch({"one": [make(data)], "two": tf.constant([[data, b"x"]])})
    given = [b"", b"", b"go\0\0", b"go\0\0"]
    expected = {"one": strings(given), "two": strings([[data, b"x"] for data in given])}
    assert_same(everything(buffer), expected)


def test_fixed_widths_are_taken_without_their_padding():
    steps = [np.array(["a", "bü"], "U9"), np.array([b"a", b"b\0c"], "S9")]
    expected = strings([[b"a", "bü".encode()], [b"a", b"b\0c"]])
    assert_same(everything(filled(ReplayBuffer(ArraySpec((2,), str), 9), steps)), expected)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "'text' must hold bytes or str; got None"),
        (3, "'text' must hold bytes or str; got 3"),
        (strings([3]), "must hold bytes or str"),
        (np.zeros(1), r"must be an array of string\[\]"),
        (["a", "b"], "must have shape"),
        ("\ud800", "not Unicode"),
        (b"x" * 250_001, "250,001 bytes; the limit for this buffer's .* is 250,000"),
    ],
    ids=range(7),
)
def test_a_bad_string_changes_nothing(value, message):
    buffer = filled(ReplayBuffer({"text": TEXT}, 9, max_bytes=1e6), [{"text": "kept"}])
    listed = strings([b"fine", None])
    listed[1] = value
    with pytest.raises(InvalidStepError, match=message):
        buffer.add_batch({"text": value})
    with pytest.raises(InvalidStepError, match="'text'"):
        buffer.extend({"text": listed})
    with pytest.raises(InvalidStepError, match="'text'"):
        buffer.update([0], {"text": listed[1:]})
    check(buffer)
    assert_same(everything(buffer), {"text": strings([b"kept"])})


def test_a_mixture_is_updated_in_all_its_buffers_or_in_none():
    buffers = [filled(ReplayBuffer(TEXT, 9, max_bytes=size), ["kept"]) for size in (None, 1e5)]
    keys = (mixture := Mixture(buffers, [0.5, 0.5])).sample(2)[1].keys
    with pytest.raises(InvalidStepError, match="the limit"):
        mixture.update(keys, {"": [bytes(30_000)] * 2})
    assert [everything(buffer).tolist() for buffer in buffers] == [[b"kept"]] * 2


def test_the_limits():
    longest, buffer = bytes(limits.MAX_STRING_BYTES), ReplayBuffer(TEXT, 2)
    with pytest.raises(InvalidStepError, match="the limit is 67,108,864"):
        buffer.add_batch(longest + b"x")
    assert everything(copy.deepcopy(filled(buffer, [longest]))).tolist() == [longest]
    with pytest.raises(InvalidArgumentError, match="number of strings in the step .* 65,536"):
        ReplayBuffer(ArraySpec((300, 300), bytes), 2)


def test_what_is_no_string_is_not_taken_for_one():
    with pytest.raises(InvalidArgumentError, match="numeric, bool or a string"):
        ArraySpec((), dict)
    with pytest.raises(InvalidArgumentError, match="'a' holds strings"):
        ReplayBuffer({"a": TEXT}, 9, frames={"a": "column"})
    with pytest.raises(InvalidArgumentError, match="numeric or bool"):
        FrameBuffer().add_frame(strings([b"a"] * 99))
    with pytest.raises(InvalidArgumentError, match="'reward' to hold real numbers"):
        ReplayBuffer(trajectory_spec()._replace(reward=TEXT), 9).sample(1, NStep(1, 1))


@pytest.mark.parametrize("leaf", [np.array(b"x" * 200, object), np.ones(512, np.float32)])
def test_what_repeats_is_kept_once_and_goes_with_its_last_step(leaf):
    buffer = ReplayBuffer({"leaf": ArraySpec(leaf.shape, leaf.dtype)}, 100_000)
    for repeated in (leaf, leaf * 2):
        buffer.extend(
            {"leaf": np.broadcast_to(np.array(repeated, leaf.dtype), (100_000, *leaf.shape))}
        )
        assert buffer.stats().unique_frames == 1 and buffer.stats().bytes_used < 10 * 100_000


def test_only_wide_vectors_that_no_view_adds_up_are_shared():
    wide, narrow = ArraySpec((257,), np.float32), ArraySpec((256,), np.float32)
    spec = trajectory_spec(wide)._replace(action=narrow, reward=wide)

    def shared(**options):
        storage = ReplayBuffer(spec, 9, **options)._core.layout.frames_argument()
        return [path for path, kind in storage.items() if kind == "shared"]

    assert shared() == ["observation"] and shared(frames="column") == []
    assert shared(frames={"observation": "column", "action": "shared"}) == ["action"]


def test_a_budget_holds_with_distinct_strings():
    buffer, random = ReplayBuffer(TEXT, 10**6, max_bytes=300_000), np.random.default_rng(0)
    added = [random.bytes(size) for size in random.integers(3000, size=2000)]
    for first in range(0, len(added), 200):
        filled(buffer, added[first : first + 100]).extend(added[first + 100 : first + 200])
        assert buffer.stats().bytes_used <= 300_000
    assert len(buffer) > 140 and everything(buffer).tolist() == added[-len(buffer) :]
    check(buffer)


def test_they_go_through_graphs_datasets_mixtures_and_checkpoints(tmp_path):
    buffer, restored = ReplayBuffer({"a": TEXT}, 99), ReplayBuffer({"a": TEXT}, 99)

    @tf.function
    def write(first, rest):
        buffer.add_batch({"a": first})
        buffer.add_batch({"a": AWKWARD[1]})
        buffer.extend({"a": AWKWARD[2:4]})
        keys = buffer.extend({"a": rest})
        buffer.update(keys[-1], {"a": AWKWARD[-1]})
        return buffer.get(tf.range(7))[0]["a"]

    written = write(tf.constant(AWKWARD[0]), tf.constant([*AWKWARD[4:-1], b"replaced"]))
    assert written.numpy().tolist() == AWKWARD
    tf.train.Checkpoint(replay=restored).read(
        tf.train.Checkpoint(replay=buffer).write(tmp_path / "c")
    )
    mixture = Mixture([buffer, restored], [0.5, 0.5])
    for dataset in (restored.epochs(2, Window(7)), mixture.as_dataset(2, Window(7))):
        assert next(iter(dataset))[0]["a"][0].numpy().tolist() == AWKWARD
    assert len(filled(restored, [{"a": b"\0"}])) == 8 and restored.stats().unique_frames == 7


@pytest.mark.parametrize("history", [None, 2])
def test_goals_may_be_strings(history):
    words = ArraySpec((2,), bytes)
    spec = trajectory_spec({"achieved_goal": words, "desired_goal": words})
    buffer = ReplayBuffer(spec, 9, history=history)
    for one in episode([0, 0]):
        goals = {"achieved_goal": [f"at {one.observation}", "x"], "desired_goal": ["far", "y"]}
        buffer.add_batch(one._replace(observation=goals))
    view = Hindsight(lambda got, goal, _: (got == goal).all(1), strategy="final", share=1)
    after = buffer.get([0, 1], view)[0].next_time_step
    goal = [[b"at 2"] * 2, [b"x"] * 2] if history else [b"at 2", b"x"]
    assert after.observation["desired_goal"].tolist() == [goal] * 2
    assert after.reward.tolist() == [0, 1]


ACTED = trajectory_spec({"a": ArraySpec((2,), bytes), "b": ArraySpec((24, 24), np.uint8)})._replace(
    policy_info=ArraySpec((300,), np.float32)
)


def acted_steps():
    for t, one in enumerate(episode([1] * 40)):
        seen = {"a": [AWKWARD[t % 7], frame(t).tobytes()], "b": frame(t)}
        yield one._replace(observation=seen, policy_info=np.full(300, t // 9))


@pytest.mark.parametrize("history", [None, 3])
def test_they_come_from_an_actor(history):
    buffer, direct = (ReplayBuffer(ACTED, 30, history=history) for _ in range(2))
    with ActorHub(buffer) as hub, hub.writer() as writer:
        for t, one in enumerate(acted_steps()):
            writer.add_batch(one)
            if t % 6 == 0:
                writer.flush()
    check(buffer)
    assert_same(everything(buffer), everything(filled(direct, acted_steps())))
    assert buffer.stats().unique_frames == direct.stats().unique_frames


def test_both_ends_of_a_connection_forget_the_same_long_strings():
    options = ReplayBuffer(TEXT, 9)._core.options
    encoder, decoder, sizes = ChunkEncoder(options), ChunkDecoder(options), []
    for letter in b"abacdea":
        encoder.add([bytes([letter]) * 3_000_000])
        sizes.append(len(chunk := encoder.take()))
        assert decoder.decode(chunk).frames.owners[0] == letter
    assert [size > 3_000_000 for size in sizes] == [True, True, False, True, True, True, True]


def test_a_snapshot_whose_string_is_a_frame_is_refused():
    spec = {"a": TEXT, "b": ArraySpec((24, 24), np.uint8)}
    buffer = filled(ReplayBuffer(spec, 2), [{"a": "x", "b": frame(0)}])
    manifest, parts = buffer._core.get_state()
    (rows,) = parts[2].chunks = list(parts[2].chunks)
    rows[0, 1:9] = np.roll(rows[0, 1:9], 4)
    with pytest.raises(SnapshotError, match="payload is malformed"):
        ReplayBuffer.load(io.BytesIO(b"".join(Snapshot(manifest, parts))))


def test_vectors_that_were_saved_in_their_rows_restore_into_a_buffer_that_shares_them():
    saved = ReplayBuffer(ACTED, 3000, num_streams=3, frames={"policy_info": "column"})
    for turn in range(60):
        for one in acted_steps():
            saved.add_batch(one, stream=turn % 2 * 2)
    restored = restore(
        ReplayBuffer(ACTED, 2700, num_streams=3), b"".join(Snapshot(*saved._core.get_state()))
    )
    check(restored)
    assert_same(everything(restored), saved.get(restored.starts())[0])
    assert len(restored) == 1800 and restored.stats().bytes_used < saved.stats().bytes_used / 5
    assert mapped(len, next(restored.episodes())).reward == 41
