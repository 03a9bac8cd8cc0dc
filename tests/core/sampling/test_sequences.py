import numpy as np
import pytest

from replay_tf import Episode, InvalidArgumentError, Prioritized, ReplayBuffer, Sequence, Uniform
from tests.helpers import (
    FIRST,
    LAST,
    MID,
    assert_same,
    check,
    episode,
    everything,
    filled,
    restore,
    snapshot_of,
    trajectory_spec,
)


def holding(steps, capacity=100, **options):
    return filled(ReplayBuffer(trajectory_spec(), capacity, **options), steps)


def test_a_sequence_is_padded_where_it_leaves_its_episode():
    buffer = holding(episode([1], first=1) + episode([1] * 4, first=10) + episode([1], first=20))
    (trajectory, mask, keys), info = buffer.get([2, 4], Sequence(4, burn_in=1, stride=2))
    assert trajectory.observation.tolist() == [[0, 10, 11, 12, 13], [11, 12, 13, 14, 0]]
    assert trajectory.step_type.tolist() == [[LAST, FIRST, MID, MID, MID], [MID] * 3 + [LAST] * 2]
    assert (trajectory.next_step_type[~mask] == FIRST).all()
    assert keys.tolist() == [[-1, 2, 3, 4, 5], [3, 4, 5, 6, -1]]
    assert (mask == (keys >= 0)).all() and info.keys.tolist() == [2, 4]


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized()])
@pytest.mark.parametrize("ends", [False, True])
def test_strides_count_from_a_first_step_that_is_long_gone_also_after_a_restore(sampler, ends):
    steps, view = (
        episode([0] * 2) + episode([0] * 200)[: None if ends else -2],
        Sequence(2, stride=7),
    )
    buffer = holding(steps, 30, sampler=sampler, seed=0)
    expected = [key for key in range(3, 201, 7) if key >= len(steps) - 30]
    smaller = restore(holding([], 20, sampler=sampler, seed=0), snapshot_of(buffer))
    for own, starts in (
        (buffer, expected),
        (smaller, [k for k in expected if k >= len(steps) - 20]),
    ):
        assert (
            own.starts(view).tolist() == np.unique(own.sample(99, view)[1].keys).tolist() == starts
        )
        filled(own, episode([0])[:1])
        assert np.unique(own.sample(99, view)[1].keys % 7).tolist() == [3]
        check(own)


def test_a_start_goes_with_the_first_step_of_its_burn_in():
    buffer, view = holding(episode([0] * 20)[:8], 8), Sequence(1, burn_in=3)
    assert buffer.starts(view).tolist() == list(range(8))
    filled(buffer, episode([0] * 20)[8:9])
    assert buffer.starts(view).tolist() == list(range(4, 9))
    with pytest.raises(InvalidArgumentError, match="key 3: .* no step of the burn-in evicted"):
        buffer.get([3], view)


def test_a_whole_sequence_has_no_padding_and_may_end_in_the_boundary_step():
    buffer = holding(episode([0] * 2) + episode([0] * 7) + episode([0] * 9)[:5])
    view = Sequence(2, burn_in=1, stride=2, whole=True)
    assert everything(buffer, view).keys.tolist() == [
        [4, 5, 6],
        [6, 7, 8],
        [8, 9, 10],
        [12, 13, 14],
    ]


def test_priorities_are_those_of_the_starts():
    buffer, view = holding(episode([0] * 6), sampler=Prioritized(1, 1)), Sequence(3, stride=2)
    buffer.sample(1, view)
    buffer.update_priorities(range(7), [1, 50, 0, 50, 3, 50, 50])
    assert buffer.get([0, 2, 4], view)[1].probabilities.tolist() == [0.25, 0, 0.75]
    buffer.update_priorities([2], 4)
    assert np.bincount(buffer.sample(8, view)[1].keys).tolist() == [1, 0, 4, 0, 3]


def test_an_episode_padded_with_boundary_steps_is_its_first_sequence():
    buffer = holding(episode([1, 2]) + episode([3] * 7, first=10))
    episodes, sequences = (
        everything(buffer, v) for v in (Episode(5, "boundary"), Sequence(5, stride=99))
    )
    assert_same(tuple(episodes), sequences[:2])


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: Sequence(0), "length must be at least 1"),
        (lambda: Sequence(2, burn_in=-1), "burn_in must be at least 0"),
        (lambda: Sequence(2, stride=1.5), "stride must be a whole number"),
        (lambda: Sequence(2, stride=0), "stride must be at least 1"),
        (lambda: Sequence(2, whole=2), "whole must be True or False"),
        (lambda: Episode(2, padding="edge"), r"padding must be one of \['zeros', 'boundary'\]"),
        (lambda: holding([]).sample(99, Sequence(1 << 24)), "the limit is"),
    ],
)
def test_bad_arguments_are_named(make, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        make()
