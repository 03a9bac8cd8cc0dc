"""A view that the library has never heard of is one class, and works wherever its own do."""

import dataclasses
import tracemalloc

import numpy as np
import pytest

from replay_tf import (
    ArraySpec,
    Episode,
    InvalidArgumentError,
    NotEnoughDataError,
    NStep,
    Prioritized,
    ReplayBuffer,
    Uniform,
    Window,
)
from replay_tf.core.sampling.views.base import Output, Rules, View, at_time, padding_mask
from replay_tf.core.steps.rows import IS_BOUNDARY, copy_row, episode_start, flags_at, has_successor
from tests.helpers import STACK, assert_same, check, episode, filled, sliding, trajectory_spec


def write_landed(samples, setting, out):
    for sample, header in enumerate(samples.headers):
        out[sample, 0] = header.stop_time == 2


@dataclasses.dataclass(frozen=True)
class Leap(View):
    """From every `n`-th position: its observation, and the one `n` steps on in its episode."""

    n: int

    def rules(self):
        return Rules(
            2,
            "a leap",
            lookahead=self.n + 1,
            within_episode=True,
            start_setting=self.n,
            copy_setting=self.n,
        )

    def outputs(self, layout):
        [seen] = layout.under("observation")
        landed = Output((), bool, compute=write_landed)
        return {"before": at_time(seen, 0), "after": at_time(seen, 1), "landed": landed}

    @staticmethod
    def is_start(rows, stream, position, n):
        return position % n == 0

    @staticmethod
    def copy_rows(rows, stream, position, n, out):
        copy_row(rows, stream, position, out[0])
        for step in range(position, position + n):
            if not has_successor(rows, stream, step):
                return 0, 1
        copy_row(rows, stream, position + n, out[1])
        return 0, 2


STEPS = [one._replace(observation=sliding(t)) for t, one in enumerate(episode([1] * 4) * 9)]


def expected(keys, n):
    landed = keys % 5 + n < 5
    after = [sliding(key + n) * is_there for key, is_there in zip(keys, landed)]
    return {"before": np.stack([*map(sliding, keys)]), "after": np.stack(after), "landed": landed}


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized()])
@pytest.mark.parametrize("n", [2, 3])
def test_it_is_sampled_by_its_own_rule(sampler, n):
    buffer = ReplayBuffer(trajectory_spec(STACK), 30, sampler=sampler, seed=0)
    filled(buffer, STEPS[:44])
    starts = [key for key in range(14, 44 - n) if key % n == 0]
    assert buffer.starts(Leap(n)).tolist() == starts
    assert_same(buffer.get(starts, Leap(n))[0], expected(np.array(starts), n))
    # A boundary step has a priority of 0.
    drawable = [key for key in starts if sampler == Uniform() or key % 5 != 4]
    for items, info in (buffer.sample(300, Leap(n)), next(iter(buffer.as_dataset(300, Leap(n))))):
        assert_same(items, expected(np.array(info.keys), n))
        assert np.unique(info.keys).tolist() == drawable
        np.testing.assert_allclose(info.probabilities, 1 / len(drawable), rtol=1e-6)
    check(buffer)


@dataclasses.dataclass(frozen=True)
class PreviousAction(View):
    """Gives a step's observation, and the action before it if its episode has one."""

    def rules(self):
        needs = "a step that is not LAST"
        return Rules(width=2, needs=needs, lookahead=1, lookback=1, within_episode=True)

    def outputs(self, layout):
        layout.require("PreviousAction", "step_type", "observation", "action")
        [observation] = layout.under("observation")  # For a nest, it lists several leaves.
        [action] = layout.under("action")
        return {
            "action": at_time(action, 0),
            "seen": at_time(observation, 1),
            "mask": padding_mask(2),
        }

    @staticmethod
    def is_start(rows, stream, position, setting):
        return not flags_at(rows, stream, position) & IS_BOUNDARY

    @staticmethod
    def copy_rows(rows, stream, position, setting, out):
        copy_row(rows, stream, position, out[1])
        if position == episode_start(rows, stream, position):
            return 1, 2  # Only time 1 holds a step, and time 0 stays zeros.
        copy_row(rows, stream, position - 1, out[0])
        return 0, 2


def test_a_view_can_look_back_and_mask_what_lies_before_its_episode():
    steps = {"step_type": [0, 1, 2], "observation": [10, 11, 12], "action": [7, 8, 0]}
    buffer = ReplayBuffer(dict.fromkeys(steps, ArraySpec((), "int32")), 100)
    buffer.extend(steps)
    items, _ = buffer.get(buffer.starts(PreviousAction()), PreviousAction())
    assert items["seen"].tolist() == [10, 11]
    assert items["action"].tolist() == [0, 7]
    assert items["mask"][:, 0].tolist() == [False, True]


def test_errors_say_what_it_needs():
    buffer = ReplayBuffer(trajectory_spec(ArraySpec((), np.int32)), 30)
    filled(buffer, episode([1] * 4)[:2])
    with pytest.raises(NotEnoughDataError, match=r"Leap\(n=2\): have 2 steps, need a leap"):
        buffer.sample(1, Leap(2))
    with pytest.raises(InvalidArgumentError, match="key 1: it needs the start of a leap"):
        buffer.get([1], Leap(2))


@pytest.mark.parametrize("times", [(-1, 0), (1,), (2, None, -2)])
def test_a_view_that_says_only_its_width_reads_any_rows_of_whole_windows(times):
    @dataclasses.dataclass(frozen=True)
    class Picks(View):
        def rules(self):
            return Rules(3, "three steps")

        def outputs(self, layout):
            return [at_time(layout.leaves[0], time) for time in times]

    buffer = filled(ReplayBuffer(STACK, 9, seed=0), map(sliding, range(5)))
    items, info = buffer.sample(99, Picks())
    assert np.unique(info.keys).tolist() == [0, 1, 2]
    windows = np.array([[sliding(key + time) for time in range(3)] for key in info.keys])
    assert_same(items, [windows if time is None else windows[:, time] for time in times])


def test_the_widest_views_cost_nothing_until_they_are_drawn():
    buffer, views = (
        ReplayBuffer(trajectory_spec(STACK), 9),
        (Window, Episode, lambda n: NStep(n, 1)),
    )
    for view in views:
        buffer.sample_spec(view(2))  # Loads its kernels.
    tracemalloc.start()
    try:
        for view in views:
            buffer.sample_spec(view(1 << 24))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("time", [2, -3])
def test_a_row_beyond_the_width_is_refused(time):
    @dataclasses.dataclass(frozen=True)
    class Beyond(View):
        def rules(self):
            return Rules(2, "two steps")

        def outputs(self, layout):
            return at_time(layout.leaves[0], time)

    with pytest.raises(InvalidArgumentError, match=f"width 2 has no row at time {time}"):
        ReplayBuffer(STACK, 9).sample_spec(Beyond())
