"""Steps with the returns of their episodes."""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.jit.decorators import subroutine
from replay_tf.core.sampling.generators import Random
from replay_tf.core.sampling.rings import Cache, CacheKey, cell_of
from replay_tf.core.sampling.samples import Samples
from replay_tf.core.sampling.views.base import (
    ArrayOrTensor,
    Lookup,
    Output,
    Rules,
    View,
    whole_steps,
)
from replay_tf.core.sampling.views.n_step import (
    DISCOUNTING,
    Discounting,
    NStep,
    Terms,
    discounting_at,
    terms_of,
)
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.numbers import number_in, store_float
from replay_tf.core.spec.types import Steps
from replay_tf.core.steps.blocks import Rows, row_at
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.core.steps.rows import BEGINS, IS_BOUNDARY, flags_at, has_successor, is_terminal


class MonteCarloBatch(NamedTuple):
    """The items that `MonteCarlo` gives.

    Attributes:
        trajectory: Each start and the step after it, in the data spec's structure, `[B, 2, ...]`.
        returns: The start's discounted return, in the reward's structure. For one number it is
            `[B]`.
        truncated: Whether the episode ended without a discount of 0, so that the return is
            partial, as bools, `[B]`.
    """

    trajectory: Steps
    returns: Steps
    truncated: ArrayOrTensor


@dataclasses.dataclass(frozen=True)
class MonteCarlo(View[MonteCarloBatch]):
    """A view that gives actions of finished episodes with their returns, as a `MonteCarloBatch`.

    The return is `G[t] = reward[t] + gamma * discount[t] * G[t + 1]`. An episode's returns are
    worked out once for each of the last 16 gammas, and again if its rewards or discounts are
    updated. Rewards may be arrays or nests, and cuts are treated, as in `NStep`.

    Args:
        gamma: The discount factor, from 0 to 1.

    Raises:
        InvalidArgumentError: `gamma` is out of range. At sampling: the spec lacks one of
            `step_type`, `reward` and `discount`, or the last two do not fit each other.

    Example:
        >>> steps = {"step_type": [0, 1, 2], "reward": [1, 4, 0], "discount": [1, 0, 1]}
        >>> spec = dict.fromkeys(steps, replay_tf.ArraySpec((), np.int32))
        >>> buffer = replay_tf.ReplayBuffer(spec, 100)
        >>> keys = buffer.extend(steps)
        >>> items, info = buffer.get(keys[:2], replay_tf.MonteCarlo(gamma=0.5))
        >>> items.returns.tolist(), items.truncated.tolist()
        ([3.0, 4.0], [False, False])
    """

    gamma: float

    is_start = staticmethod(NStep.is_start)
    copy_rows = staticmethod(NStep.copy_rows)

    def __post_init__(self) -> None:
        self._check_fraction("gamma")

    def rules(self) -> Rules:
        return Rules(2, "a finished episode", within_episode=True)

    def outputs(self, layout: Layout) -> MonteCarloBatch:
        layout.require("MonteCarlo", "step_type", "reward", "discount")
        terms = _all_terms(layout)
        ring_offsets = itertools.accumulate((one.rewards.size for one in terms), initial=0)
        returns = [
            one.output(self.gamma, _write_returns, first) for one, first in zip(terms, ring_offsets)
        ]
        return MonteCarloBatch(
            whole_steps(layout),
            layout.nest.children["reward"].pack(returns),
            Output((), bool, compute=_write_truncated),
        )

    def lookup(self, layout: Layout) -> Lookup:
        """Returns a lookup of each part of the return, and then of whether it is truncated."""
        terms = _all_terms(layout)
        rewards = np.concatenate([one.rewards.flatten() for one in terms])
        discounts = np.concatenate([one.discounts.flatten() for one in terms])
        return Lookup(
            function=_look_up_returns,
            setting=DISCOUNTING.pack(Discounting(rewards, discounts, self.gamma)),
            numbers=len(rewards) + 1,
            cache=CacheKey(("returns", self.gamma), len(rewards)),
        )


def _all_terms(layout: Layout) -> list[Terms]:
    terms = [terms_of(layout, leaf, "MonteCarlo") for leaf in layout.under("reward")]
    if not terms:
        raise InvalidArgumentError("MonteCarlo needs the field 'reward' to hold a number")
    leaf, rewards, discounts = terms[0]
    if layout.scalar("reward") and rewards.size == 1:  # Even a shape of (1,) gives returns of [B].
        return [Terms(leaf, rewards.reshape(()), discounts.reshape(()))]
    return terms


def _write_returns(samples: Samples, setting: int, out: np.ndarray) -> None:
    sums = discounting_at(setting)
    for sample, numbers in enumerate(out):
        for part in range(len(sums.rewards)):
            value = samples.looked_up[sample, sums.first_part + part]
            store_float(numbers, part, sums.float_size, sums.float_kind, value)


def _write_truncated(samples: Samples, setting: int, out: np.ndarray) -> None:
    for sample, looked_up in enumerate(samples.looked_up):
        out[sample, 0] = looked_up[-1] != 0


# A step's cell in the cache has its returns as values. Its tag is 2 * (position + 1), plus 1 if its
# episode was truncated.


def _look_up_returns(
    rows: Rows, cache: Cache, random: Random, setting: int, samples: Samples
) -> None:
    for sample, header in enumerate(samples.headers):
        stream, position = stream_and_position(header.key, len(rows.cursors))
        cell = cell_of(cache.ring_offsets, stream, position)
        if cache.tags[cell] >> 1 != position + 1:
            _cache_episode(rows, cache, discounting_at(setting), stream, position)
        for part in range(cache.values.shape[1]):
            samples.looked_up[sample, part] = cache.values[cell, part]
        samples.looked_up[sample, -1] = cache.tags[cell] & 1


@subroutine
def _cache_episode(rows: Rows, cache: Cache, sums: Discounting, stream: int, position: int) -> None:
    """Works out the returns of all the stored actions of a step's episode, from the last back."""
    last = position
    while has_successor(rows, stream, last):
        last += 1
    if flags_at(rows, stream, last) & IS_BOUNDARY:
        last -= 1
    truncated = 0 if is_terminal(rows, row_at(rows, stream, last)) else 1
    next_cell = -1
    for step in range(last, rows.cursors[stream].oldest - 1, -1):
        row = row_at(rows, stream, step)
        cell = cell_of(cache.ring_offsets, stream, step)
        for part in range(len(sums.rewards)):
            next_return = cache.values[next_cell, part] if step < last else 0.0
            later = sums.gamma * number_in(row, sums.discounts[part]) * next_return
            cache.values[cell, part] = number_in(row, sums.rewards[part]) + later
        cache.tags[cell] = 2 * (step + 1) + truncated
        if row[0] & BEGINS:
            break
        next_cell = cell
