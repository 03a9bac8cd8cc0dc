"""Steps with the returns of their episodes."""

import dataclasses
import itertools
from collections import namedtuple
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.kernels.blocks import Rows, row_at
from replay_tf.core.kernels.jit import kernel
from replay_tf.core.kernels.keys import stream_and_position
from replay_tf.core.kernels.numbers import number_in
from replay_tf.core.kernels.rows import BEGINS, IS_BOUNDARY, flags_at, has_successor, is_terminal
from replay_tf.core.kernels.trees import cell_of
from replay_tf.core.sampling.views.base import Lookup, Output, Rules, Selection, View, whole_steps
from replay_tf.core.sampling.views.n_step import NStep
from replay_tf.core.sampling.views.rewards import Terms, terms_of
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout

MonteCarloBatch = namedtuple("MonteCarloBatch", "trajectory returns truncated")


@dataclasses.dataclass(frozen=True)
class MonteCarlo(View):
    """A step of a finished episode, the step after it, and its discounted return."""

    gamma: float

    is_start, copy_rows = staticmethod(NStep.is_start), staticmethod(NStep.copy_rows)

    def __post_init__(self) -> None:
        self._check_fraction("gamma")

    def rules(self) -> Rules:
        return Rules(2, "a finished episode", by_episodes=True, cache_key=("returns", self.gamma))

    def outputs(self, layout: Layout) -> Any:
        layout.require("MonteCarlo", "step_type", "reward", "discount")
        terms = _all_terms(layout)
        ends = itertools.accumulate(len(one.rewards) for one in terms)
        return MonteCarloBatch(
            whole_steps(layout),
            layout.nest.children["reward"].pack(map(_returns, terms, ends)),
            Output((), bool, compute=lambda found: found.looked_up[1]),
        )

    def cache_width(self, layout: Layout) -> int:
        return sum(len(one.rewards) for one in _all_terms(layout))

    def looker(self, layout: Layout) -> Callable[[Lookup], list[np.ndarray]]:
        _, *numbers = zip(*_all_terms(layout))
        rewards, discounts = map(np.concatenate, numbers)

        def look_up(at: Lookup) -> list[np.ndarray]:
            found = [np.empty((len(at.keys), len(rewards))), np.empty(len(at.keys), np.bool_)]
            rule = rewards, discounts, self.gamma
            _episode_returns(at.rows[:], *rule, at.cache[:], at.keys, *found)
            return found

        return look_up


def _all_terms(layout: Layout) -> list[Terms]:
    terms = [terms_of(layout, leaf, "MonteCarlo") for leaf in layout.under("reward")]
    if not terms:
        raise InvalidArgumentError("MonteCarlo needs the field 'reward' to hold a number")
    if layout.scalar("reward") and len(terms[0].rewards) == 1:  # Even one of shape (1,).
        return [terms[0]._replace(spec=ArraySpec((), terms[0].spec.dtype))]
    return terms


def _returns(terms: Terms, end: int) -> Output:
    spec, parts = terms.spec, slice(end - len(terms.rewards), end)

    def compute(found: Selection) -> np.ndarray:
        return found.looked_up[0][:, parts].astype(spec.dtype).reshape(len(found.keys), *spec.shape)

    return Output(spec.shape, spec.dtype, compute=compute)


@kernel
def _episode_returns(
    row_fields: tuple,
    rewards: np.ndarray,
    discounts: np.ndarray,
    gamma: float,
    cache: tuple,
    keys: np.ndarray,
    returns: np.ndarray,
    truncated: np.ndarray,
) -> None:
    """Looks up returns in the steps' cells, working out an episode on a miss.

    A tag is twice (position + 1), plus 1 if the episode was truncated.
    """
    rows, (firsts, known, tags) = Rows(*row_fields), cache
    for sample in range(len(keys)):
        stream, position = stream_and_position(keys[sample], len(rows.cursors))
        cell, totals = cell_of(firsts, stream, position), returns[sample]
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
        truncated[sample] = tags[cell] & 1
