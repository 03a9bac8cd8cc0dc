"""No view gives two neighbouring steps that an agent would wrongly take for a transition."""

import collections
import contextlib

import numpy as np
import pytest
import tensorflow as tf

import replay_tf
from replay_tf import (
    ActorHub,
    Episode,
    InvalidArgumentError,
    MonteCarlo,
    NotEnoughDataError,
    NStep,
    Prioritized,
    ReplayBuffer,
    Sequence,
    Uniform,
    Window,
)
from tests.helpers import (
    FIRST,
    INT,
    LAST,
    MID,
    check,
    episode,
    filled,
    mapped,
    restore,
    snapshot_of,
    stacked,
    step,
    trajectory_spec,
)

SAMPLERS = [Uniform(), Prioritized(1)]
UNFINISHED = [step(0, FIRST), step(1), step(2), step(3)]


def windows(buffer, n=2):
    """Each window that can be drawn, with its probability, which all ways to ask agree on."""
    items, info = buffer.get(buffer.starts(Window(n)), Window(n))
    listed = dict(zip(map(tuple, items.observation.tolist()), info.probabilities))
    items, info = buffer.sample(40 * len(listed), Window(n))
    assert dict(zip(map(tuple, items.observation.tolist()), info.probabilities)) == listed
    return listed


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("kind", [FIRST, MID])
def test_no_window_passes_a_reset_or_a_cut_in_mid_episode(sampler, kind):
    buffer = filled(ReplayBuffer(trajectory_spec(), 99, sampler=sampler, seed=0), UNFINISHED)
    if kind == MID:
        buffer.cut()
    filled(buffer, [step(10, kind), step(11)])
    assert windows(buffer) == {(0, 1): 0.25, (1, 2): 0.25, (2, 3): 0.25, (10, 11): 0.25}
    assert windows(buffer, 3) == {(0, 1, 2): 0.5, (1, 2, 3): 0.5}
    with pytest.raises(InvalidArgumentError, match="cannot start at key 3.* no cut or reset"):
        buffer.get([3], Window(2))
    with pytest.raises(NotEnoughDataError, match="have 6 steps, need 5 .* no cut or reset"):
        buffer.sample(1, Window(5))


@pytest.mark.parametrize(
    ("ending", "passes"),
    [
        ({"step_type": LAST}, True),
        ({"next_step_type": FIRST}, True),
        ({"discount": 0.0}, True),
        ({"next_step_type": LAST}, False),
    ],
)
def test_a_window_passes_only_after_a_step_that_nothing_follows_from(ending, passes):
    steps = [step(0, FIRST), step(1, **ending), step(10, FIRST)]
    assert ((1, 10) in windows(filled(ReplayBuffer(trajectory_spec(), 9, seed=0), steps))) == passes


def test_steps_without_types_are_parted_by_a_cut():
    buffer = filled(ReplayBuffer(INT, 9), [0, 1])
    buffer.cut()
    assert filled(buffer, [10, 11]).starts(Window(2)).tolist() == [0, 2]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_new_discount_opens_and_closes_a_gap(sampler):
    buffer = ReplayBuffer(trajectory_spec(), 99, sampler=sampler, seed=0)
    filled(buffer, [*UNFINISHED, step(10, FIRST), step(11)])
    for discount, count in [(1, 2), (0, 4), (1, 2)]:
        buffer.update([3], {"discount": [discount]})
        assert list(windows(buffer, 3).values()) == [1 / count] * count
        check(buffer)


def test_a_restore_cuts_only_a_stream_whose_writer_has_moved_on():
    buffer = ReplayBuffer(trajectory_spec(), 99, num_streams=2, seed=0)
    for one in UNFINISHED:
        buffer.add_batch(stacked([one, one]))
    saved = snapshot_of(buffer)
    buffer.add_batch(step(4), stream=1)
    restore(restore(buffer, saved), saved)
    assert len(buffer.starts(Episode(9))) == 0  # As in the saved buffer, no episode has ended yet.
    for observations in ((4, 5), (5, 6)):
        buffer.add_batch(stacked([*map(step, observations)]))
    assert {*windows(buffer)} == {(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 6)}


@pytest.mark.parametrize("reuse_keys", [False, True])
def test_a_restore_after_a_clear_cuts_too(reuse_keys):
    saved = snapshot_of(buffer := filled(ReplayBuffer(trajectory_spec(), 99, seed=0), UNFINISHED))
    filled(buffer, map(step, range(4, 10)))._core.clear(reuse_keys=reuse_keys)
    filled(restore(buffer, saved), [step(10), step(11)])
    assert {*windows(buffer)} == {(0, 1), (1, 2), (2, 3), (10, 11)}


def test_so_does_one_after_the_restore_of_an_empty_buffer():
    empty = snapshot_of(buffer := ReplayBuffer(trajectory_spec(), 99, seed=0))
    saved = snapshot_of(filled(buffer, UNFINISHED))
    restore(restore(filled(buffer, [step(4)]), empty), saved)
    assert {*windows(filled(buffer, [step(5), step(6)]))} == {(0, 1), (1, 2), (2, 3), (5, 6)}


@pytest.mark.parametrize("view", [Episode(6), Sequence(6, stride=9)])
@pytest.mark.parametrize(("discount", "kind"), [(1.0, LAST), (0.0, MID)])
def test_the_step_before_the_padding_of_a_cut_episode_is_last(view, discount, kind):
    buffer = ReplayBuffer(trajectory_spec(), 9)
    filled(buffer, [step(0, FIRST), step(1), step(2, discount=discount)]).cut()
    items, _ = buffer.sample(1, view)
    assert items.trajectory.step_type.tolist() == [[FIRST, MID, kind, LAST, LAST, LAST]]
    assert items.mask.tolist() == [[True] * 3 + [False] * 3]
    assert next(buffer.episodes()).step_type.tolist() == [FIRST, MID, MID]


def test_an_episode_is_padded_with_boundary_steps_by_default():
    items, _ = filled(ReplayBuffer(trajectory_spec(), 9), episode([1, 1])).sample(1, Episode(6))
    assert items.trajectory.step_type.tolist() == [[FIRST, MID, LAST, LAST, LAST, LAST]]


def test_the_table_of_windows_is_within_the_budget_however_many_the_gaps():
    buffer = ReplayBuffer(trajectory_spec(), 10**6, max_bytes=200_000, seed=0)
    for length in (2, 2, 2, 3000, 3000, 3000):
        numbers = np.arange(3000) + buffer.stats().steps_added
        kinds = np.where(numbers % length, MID, FIRST)
        ones = np.ones(3000, np.int32)
        buffer.extend(step(numbers, kinds, MID * ones, ones, ones, ones))
        items, _ = buffer.sample(50, Window(2))
        assert (items.step_type[:, 1] == MID).all()
        assert buffer.stats().bytes_used <= 200_000
        check(buffer)


class Environment:
    """Numbers its observations, and never shows one twice. After a reset it skips a number."""

    def __init__(self, random, stream):
        self._random, self._number, self._kind = random, (stream + 1) * 10**6, FIRST

    def reset(self):
        self._number, self._kind = self._number + 1, FIRST

    def step(self):
        kind, following, discount = self._kind, MID, 1.0
        if kind == LAST:
            following = FIRST
        elif self._random.random() < 0.15:
            following, discount = LAST, float(self._random.random() < 0.5)
        self._number, self._kind = self._number + 1, following
        one = step(self._number, kind, following, 1.0, discount)
        if kind == LAST:
            self.reset()
        return mapped(lambda value, spec: spec.dtype.type(value), one, trajectory_spec())


def is_sound(steps):
    """For each item of [item, time] steps."""
    happened = np.diff(steps.observation) == 1
    return (happened | (steps.step_type == LAST)[:, :-1] | (steps.discount == 0)[:, :-1]).all(1)


def new_buffer(kind, streams, length):
    spec = mapped(lambda leaf: tf.TensorSpec(leaf.shape, leaf.dtype), trajectory_spec())
    if kind == "PyHashedReplayBuffer":
        return replay_tf.PyHashedReplayBuffer(spec, length, seed=0)
    if kind == "TFHashedReplayBuffer":
        return replay_tf.TFHashedReplayBuffer(spec, streams, length, seed=0)
    return ReplayBuffer(spec, streams * length, num_streams=streams, sampler=kind, seed=0)


def sound_starts(stored, n):
    """Of one stream's steps, among which is a None wherever the program has cut it."""
    steps = [one for one in stored if one]
    was_cut = [one for one, after in zip(stored, stored[1:]) if one and after is None]
    cut_short = [one for one in was_cut if one.discount and one.step_type != LAST]
    for start in range(len(steps) - n + 1):
        window = steps[start : start + n]
        if is_sound(stacked([stacked(window)])) and not {*window[:-1]} & {*cut_short}:
            yield window[0]


def assert_windows_are_sound_and_exact(buffer, stored, n):
    starts = [one for stream in stored for one in sound_starts(stream, n)]
    if buffer._core.is_prioritized:  # A boundary step has priority 0.
        starts = [one for one in starts if one.step_type != LAST]
    count = 40 * len(starts) or 1
    refusal = pytest.raises((NotEnoughDataError, tf.errors.InvalidArgumentError), match="need")
    with contextlib.nullcontext() if starts else refusal:
        if isinstance(buffer, ReplayBuffer):
            items, info = buffer.sample(count, Window(n))
        elif isinstance(buffer, replay_tf.TFHashedReplayBuffer):
            items, info = buffer.get_next(count, n)
        else:
            items, info = buffer.get_next(count, n), None
    if starts:
        items = mapped(np.asarray, items)
        assert is_sound(items).all()
        drawn = collections.Counter(items.observation[:, 0].tolist())
        assert drawn.keys() == {one.observation for one in starts}
        assert 12 < min(drawn.values()) <= max(drawn.values()) < 80
        if info is not None:
            assert (np.asarray(info.probabilities) == np.float32(1 / len(starts))).all()


def assert_other_views_are_sound(buffer):
    for view in (MonteCarlo(1), Episode(7), Sequence(3, burn_in=2)):
        assert is_sound(buffer.get(buffer.starts(view), view)[0].trajectory).all()
    first, _, last = buffer.get(buffer.starts(NStep(1, 1)), NStep(1, 1))[0]
    assert ((last.observation == first.observation + 1) | (last.discount == 0)).all()


DROP_INS = [
    pytest.param(name, marks=pytest.mark.tf_agents)
    for name in ("PyHashedReplayBuffer", "TFHashedReplayBuffer")
]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", [*SAMPLERS, *DROP_INS], ids=str)
def test_random_programs_never_give_a_transition_that_did_not_happen(kind, seed):
    random = np.random.default_rng(seed)
    streams, length = 1 if kind == "PyHashedReplayBuffer" else 1 + seed % 3, (9, 40)[seed % 2]
    buffer = new_buffer(kind, streams, length)
    environments = [Environment(random, stream) for stream in range(streams)]
    stored = [[] for _ in range(streams)]
    saved = snapshot_of(buffer), [[] for _ in range(streams)]

    def keep(stream, *steps):
        stored[stream] = [*stored[stream], *steps]
        while sum(map(bool, stored[stream])) > length:
            del stored[stream][0]

    events = ["add", "reset", "cut", "new actor", "save", "resume", "roll back", "look"]
    for event in random.choice(events, 300, p=[0.7, 0.06, 0.03, 0.02, 0.04, 0.02, 0.03, 0.1]):
        stream = int(random.integers(streams))
        if event == "add":
            steps = [environment.step() for environment in environments]
            buffer.add_batch(stacked(steps))
            for number, one in enumerate(steps):
                keep(number, one)
        elif event == "reset":
            environments[stream].reset()
        elif event == "cut" and isinstance(buffer, ReplayBuffer):
            buffer.cut(stream)
            keep(stream, None)
        elif event == "new actor":
            with ActorHub(buffer) as hub:
                for number, environment in enumerate(environments):
                    environment.step()  # The last actor had not sent this step.
                    with hub.writer(number) as writer:
                        writer.add_batch(one := environment.step())
                    keep(number, None, one)
        elif event == "save":
            saved = snapshot_of(buffer), list(stored)
        elif event in ("resume", "roll back"):
            if event == "resume":
                buffer = new_buffer(kind, streams, length)
                for environment in environments:
                    environment.reset()
            restore(buffer, saved[0])
            stored = list(saved[1])
        elif event == "look":
            assert_windows_are_sound_and_exact(buffer, stored, int(random.integers(2, 5)))
            if isinstance(buffer, ReplayBuffer):
                assert_other_views_are_sound(buffer)
            check(buffer)
