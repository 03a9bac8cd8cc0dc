import copy
import dataclasses
import itertools
import pickle
import zlib

import numpy as np
import pytest

from replay_tf import (
    ArraySpec,
    Chunk,
    ChunkBatch,
    InvalidArgumentError,
    Jpeg,
    NotEnoughDataError,
    Prioritized,
    ReplayBuffer,
)
from replay_tf.core.selecting import select_starts
from tests.core.sampling.test_sequences import holding
from tests.helpers import (
    INT,
    assert_same,
    episode,
    everything,
    filled,
    frame,
    restore,
    snapshot_of,
    trajectory_spec,
)

CAMERAS = {name: ArraySpec((24, 24), np.uint8) for name in ("side", "top", "wrist")}


def filmed(**options):
    """One episode of 20 actions, in which camera number c shows frame 100 * c + t."""
    spec = trajectory_spec({"images": CAMERAS, "task": ArraySpec((), str)})
    buffer = ReplayBuffer(spec, 30, **options)
    for t, one in enumerate(episode([0] * 20)):
        images = {name: frame(100 * number + t) for number, name in enumerate(CAMERAS)}
        buffer.add_batch(one._replace(observation={"images": images, "task": f"go {t}"}, action=t))
    return buffer


@pytest.mark.parametrize(
    "padding, expected",
    [
        ("edge", [[12, 10, 10, 11], [12, 10, 11, 12], [12, 10, 12, 12]]),
        ("zeros", [[12, 0, 10, 11], [0, 0, 11, 12], [0, 10, 12, 0]]),
    ],
)
def test_what_lies_outside_the_episode_s_actions_is_padding(padding, expected):
    buffer = holding(episode([0], first=1) + episode([0] * 3, first=10) + episode([0], first=20))
    view = Chunk({"observation": [2, -2, 0, 1]}, padding=padding)
    assert buffer.starts(view).tolist() == [0, 2, 3, 4, 6]
    steps, mask = buffer.get([2, 3, 4], view)[0]
    assert steps["observation"].tolist() == expected
    assert mask["observation"].tolist() == [[1, 0, 1, 1], [0, 0, 1, 1], [0, 1, 1, 0]]


def test_the_farthest_offsets_give_an_episode_s_first_and_last_actions():
    buffer = holding(episode([0] * 3, first=10) + episode([0] * 2, first=20))
    steps, mask = everything(buffer, Chunk({"observation": [-(1 << 24), 1 << 24]}))
    assert steps["observation"].tolist() == [[10, 12]] * 3 + [[20, 21]] * 2
    assert not mask["observation"].any()


def test_a_start_waits_for_its_offsets_or_for_a_cut():
    buffer, view = holding(episode([0] * 9)[:2]), Chunk({"observation": range(3)})
    with pytest.raises(NotEnoughDataError, match="have 2 steps, need 3 consecutive action"):
        buffer.sample(1, view)
    filled(buffer, episode([0] * 9)[2:4])
    assert buffer.starts(view).tolist() == [0, 1]
    buffer.cut()
    filled(buffer, episode([0] * 9)[4:6])
    chunks = everything(buffer, view).steps["observation"]
    assert chunks.tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 3], [3, 3, 3]]


@pytest.mark.parametrize("whole", [False, True])
def test_an_evicted_step_does_not_pass_for_the_beginning_of_its_episode(whole):
    buffer, view = holding(episode([0] * 20)[:8], 8), Chunk({"observation": [-3]}, whole=whole)
    assert buffer.starts(view).tolist() == list(range(3 * whole, 8))
    filled(buffer, episode([0] * 20)[8:10])
    buffer.cut()
    for own in (buffer, restore(holding([], 8), snapshot_of(buffer))):
        steps, mask = everything(own, view)
        assert steps["observation"].tolist() == [[2], [3], [4], [5], [6]]
        assert mask["observation"].all()
        with pytest.raises(InvalidArgumentError, match="cannot start at key 4"):
            own.get([4], view)


def test_whole_chunks_share_all_of_the_probability():
    buffer = holding(episode([0] * 5) + episode([0] * 2), sampler=Prioritized(1, 1))
    view = Chunk({"observation": [-1], "action": range(3)}, whole=True)
    buffer.update_priorities(range(9), [50, 1, 3, 50, 50, 50, 50, 50, 50])
    assert buffer.starts(view).tolist() == [1, 2]
    assert buffer.get([1, 2], view)[1].probabilities.tolist() == [0.25, 0.75]
    assert np.bincount(buffer.sample(8, view)[1].keys).tolist() == [0, 2, 6]
    with pytest.raises(NotEnoughDataError, match=r"need 6 consecutive action\(s\) of one episode"):
        buffer.sample(1, Chunk({"action": range(6)}, whole=True))


class Recording:
    """A codec that lists the frames that it has decompressed."""

    def __init__(self):
        self.frames = []

    def compress(self, data):
        return zlib.compress(data)

    def decompress(self, payload):
        self.frames.append(zlib.decompress(payload))
        return self.frames[-1]


@pytest.mark.parametrize(
    "offsets, numbers",
    [
        ({"observation/images": [-1, 0]}, [4, 5, 104, 105, 204, 205]),
        ({"observation/images/top": [-1, 0], "observation/images/wrist": [3]}, [104, 105, 208]),
        ({"observation/task": [0]}, []),
        ({}, []),
    ],
)
def test_only_the_frames_that_are_asked_for_are_read_and_decoded(offsets, numbers):
    buffer = filmed(codec=(codec := Recording()))
    view = Chunk({**offsets, "action": range(16)})
    codec.frames.clear()
    assert buffer.get([5], view)[0].steps["action"].tolist() == [[*range(5, 20), 19]]
    assert sorted(codec.frames) == sorted(frame(number).tobytes() for number in numbers)
    # These are what a buffer with a directory reads ahead, and what a shard sends.
    selection = buffer._core.with_state(select_starts, buffer._core.plan(view), np.array([5]))
    payloads = np.count_nonzero(selection.payload_refs["length"])
    assert payloads == len(numbers) + ("observation/task" in offsets)


def test_jpegs_come_as_they_do_in_single_steps_and_zeros_pad_them():
    buffer = filmed(codec=Jpeg())
    top = everything(buffer).observation["images"]["top"][:20]
    steps, _ = everything(buffer, Chunk({"observation/images/top": [0, -1]}, padding="zeros"))
    previous = np.concatenate([np.zeros_like(top[:1]), top[:-1]])
    assert_same(steps["observation/images/top"], np.stack([top, previous], 1))


def test_a_dataset_carries_the_dicts_the_strings_and_empty_nests():
    buffer = filmed(history=2)
    offsets = {"observation": [-1, 0], "observation/task": [19, 0], "policy_info": [0]}
    view = Chunk(offsets, padding="zeros")
    passed_on = buffer.as_dataset(4, view).map(lambda chunks, info: (chunks, info))
    for dataset in (buffer.as_dataset(4, view), passed_on, buffer.epochs(4, view)):
        chunks, info = next(iter(dataset))
        assert type(chunks) is ChunkBatch and chunks.steps["policy_info"] == ()
        assert chunks.steps["observation"]["images"]["top"].shape == (4, 2, 24, 24, 2)
        assert_same(chunks, buffer.get(info.keys, view)[0])
    assert buffer.sample_spec(view).mask["observation/task"].shape == (2,)


def test_views_with_the_same_offsets_are_equal_however_those_were_given():
    given = {"observation": np.array([-1, 0], np.int8), "action": [0, 2, 4]}
    view = Chunk(given)
    given["action"].append(6)
    same = [
        Chunk({"action": range(0, 6, 2), "observation": (-1, 0)}, whole=np.False_),
        pickle.loads(pickle.dumps(view)),
        copy.deepcopy(view),
        dataclasses.replace(view),
    ]
    others = [
        Chunk({"observation": [0, -1], "action": [0, 2, 4]}),
        dataclasses.replace(view, padding="zeros"),
        dataclasses.replace(view, whole=True),
    ]
    assert {view, *same} == {view} and len({view, *others}) == 4


def test_equal_views_lay_out_their_samples_alike():
    """A shard draws by its own plan, which may be that of an equal view."""
    offsets = {"observation": [1, -1], "action": [3], "reward": [0, 2]}
    drawer, builder = (holding(episode([1, 2, 3, 4]))._core for _ in range(2))
    reordered = Chunk(dict(reversed(offsets.items())))
    selection = drawer.with_state(select_starts, drawer.plan(reordered), np.array([1]))
    plan = builder.plan(Chunk(offsets))
    steps = plan.nest.pack(plan.build(selection))[0].steps
    assert list(steps) == list(offsets)
    assert (steps["observation"].tolist(), steps["reward"].tolist()) == ([[2, 0]], [[2, 4]])


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: Chunk({}), "a dict from paths to offsets"),
        (lambda: Chunk(range(16)), "a dict from paths to offsets"),
        (lambda: Chunk({("observation", "top"): [0]}), "a dict from paths to offsets"),
        (lambda: Chunk({"action": 16}), r"'action' must be a sequence .* range\(16\); got 16"),
        (lambda: Chunk({"action": range(0)}), "one or more whole numbers"),
        (lambda: Chunk({"action": {1, 0}}), "must be a sequence"),
        (lambda: Chunk({"action": [0, 0.1]}), "'action' must be a whole number; got 0.1"),
        (lambda: Chunk({"action": np.zeros((2, 2), int)}), "must be a whole number"),
        (lambda: Chunk({"action": [1 << 25]}), "at most 16,777,216"),
        (lambda: Chunk({"action": range(10**30)}), "more than 65,536 offsets"),
        (lambda: Chunk({"action": itertools.count()}), "more than 65,536 offsets"),
        (lambda: Chunk({"action": [0]}, padding="last"), r"one of \['edge', 'zeros'\]"),
        (lambda: Chunk({"action": [0]}, whole="no"), "whole must be True or False"),
        (lambda: holding([]).sample(1, Chunk({"act": [0]})), "names 'act', .* leaves are .*action"),
        (lambda: ReplayBuffer({"a": INT}, 9).starts(Chunk({"a": [0]})), r"lacks \['step_type'\]"),
    ],
)
def test_bad_arguments_are_named(make, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        make()
