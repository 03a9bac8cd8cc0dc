"""Steps with the returns of their episodes."""

import dataclasses
import itertools
from collections import namedtuple
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.jit.structs import Struct
from replay_tf.core.sampling.generators import Random
from replay_tf.core.sampling.samples import Samples
from replay_tf.core.sampling.sum_tree import Cache, cell_of
from replay_tf.core.sampling.views.base import Lookup, Output, Rules, View, whole_steps
from replay_tf.core.sampling.views.n_step import NStep
from replay_tf.core.sampling.views.rewards import Terms, terms_of
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.numbers import NUMBER, kind_of_float, number_in, store_float
from replay_tf.core.steps.blocks import Rows, row_at
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.core.steps.rows import BEGINS, IS_BOUNDARY, flags_at, has_successor, is_terminal

MonteCarloBatch = namedtuple("MonteCarloBatch", "trajectory returns truncated")


@dataclasses.dataclass(frozen=True)
class MonteCarlo(View[MonteCarloBatch]):
    """A step of a finished episode, the step after it, and its discounted return."""

    gamma: float

    is_start, copy_rows = staticmethod(NStep.is_start), staticmethod(NStep.copy_rows)

    def __post_init__(self) -> None:
        self._check_fraction("gamma")

    def rules(self) -> Rules:
        return Rules(2, "a finished episode", by_episodes=True)

    def outputs(self, layout: Layout) -> Any:
        layout.require("MonteCarlo", "step_type", "reward", "discount")
        terms = _all_terms(layout)
        ends = itertools.accumulate(len(one.rewards) for one in terms)
        return MonteCarloBatch(
            whole_steps(layout),
            layout.nest.children["reward"].pack(map(_returns, terms, ends)),
            Output((), bool, compute=_write_truncated),
        )

    def lookup(self, layout: Layout) -> Lookup:
        """Finds each part of the return, and then whether the episode was truncated."""
        _, *numbers = zip(*_all_terms(layout))
        rewards, discounts = map(np.concatenate, numbers)
        setting = _DISCOUNTING.pack(_Discounting(rewards, discounts, self.gamma))
        parts = len(rewards)
        return Lookup(_episode_returns, setting, parts + 1, ("returns", self.gamma), parts)


class _Discounting(NamedTuple):
    """Where a row has each part of the reward, and its discount."""

    rewards: np.ndarray  # NUMBER [part]
    discounts: np.ndarray
    gamma: float


class _Returns(NamedTuple):
    """Which of the parts go to one output, and as what kind of float."""

    first_part: int
    size: int
    kind: int


_DISCOUNTING = Struct(_Discounting(np.zeros(0, NUMBER), np.zeros(0, NUMBER), 0.0))
_RETURNS = Struct(_Returns(0, 0, 0))
_discounting_at, _returns_at = _DISCOUNTING.reader(), _RETURNS.reader()


def _all_terms(layout: Layout) -> list[Terms]:
    terms = [terms_of(layout, leaf, "MonteCarlo") for leaf in layout.under("reward")]
    if not terms:
        raise InvalidArgumentError("MonteCarlo needs the field 'reward' to hold a number")
    if layout.scalar("reward") and len(terms[0].rewards) == 1:  # Even one of shape (1,).
        return [terms[0]._replace(spec=ArraySpec((), terms[0].spec.dtype))]
    return terms


def _returns(terms: Terms, end: int) -> Output:
    dtype = terms.spec.dtype
    setting = _Returns(end - len(terms.rewards), dtype.itemsize, kind_of_float(dtype))
    return Output(terms.spec.shape, dtype, compute=_write_returns, setting=_RETURNS.pack(setting))


def _write_returns(samples: Samples, setting: int, out: np.ndarray) -> None:
    first_part, size, kind = _returns_at(setting)
    for sample, numbers in enumerate(out):
        for part in range(len(numbers) // size):
            store_float(numbers, part, size, kind, samples.found[sample, first_part + part])


def _write_truncated(samples: Samples, setting: int, out: np.ndarray) -> None:
    for sample, found in enumerate(samples.found):
        out[sample, 0] = found[-1] != 0


def _episode_returns(
    rows: Rows, cache: Cache, random: Random, setting: int, samples: Samples
) -> None:
    """Looks up returns in the steps' cells, working out an episode on a miss.

    A tag is twice (position + 1), plus 1 if the episode was truncated.
    """
    firsts, known, tags = cache
    rewards, discounts, gamma = _discounting_at(setting)
    for sample, header in enumerate(samples.headers):
        stream, position = stream_and_position(header.key, len(rows.cursors))
        cell, totals = cell_of(firsts, stream, position), samples.found[sample, :-1]
        if tags[cell] >> 1 != position + 1:
            step = position
            while has_successor(rows, stream, step):
                step += 1
            if flags_at(rows, stream, step) & IS_BOUNDARY:
                step -= 1
            cut_short = not is_terminal(rows, row_at(rows, stream, step))
            totals[:] = 0
            while step >= rows.cursors[stream].oldest:
                row, own = row_at(rows, stream, step), cell_of(firsts, stream, step)
                for part in range(len(totals)):
                    later = gamma * number_in(row, discounts[part]) * totals[part]
                    known[own, part] = totals[part] = number_in(row, rewards[part]) + later
                tags[own] = 2 * (step + 1) + cut_short
                if row[0] & BEGINS:
                    break
                step -= 1
        for part in range(len(totals)):
            totals[part] = known[cell, part]
        samples.found[sample, -1] = tags[cell] & 1
