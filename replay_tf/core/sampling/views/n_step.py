"""Transitions over several steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.jit.decorators import Kernel, per_row
from replay_tf.core.jit.structs import Struct
from replay_tf.core.jit.vectors import store1
from replay_tf.core.sampling.samples import Samples
from replay_tf.core.sampling.views.base import Output, Rules, View, at_time
from replay_tf.core.sampling.views.rewards import Terms, terms_of
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout, Leaf, return_dtype
from replay_tf.core.spec.nests import known_type
from replay_tf.core.spec.numbers import NUMBER, kind_of_float, number_in, store_float
from replay_tf.core.spec.trajectories import PolicyStep, TimeStep, Transition
from replay_tf.core.steps.blocks import Rows, row_at
from replay_tf.core.steps.rows import (
    IS_BOUNDARY,
    LAST,
    copy_row,
    flags_at,
    has_successor,
    is_terminal,
)


@dataclasses.dataclass(frozen=True)
class NStep(View[Transition]):
    """A transition over `n` steps, or fewer where the episode ends sooner: `[B, ...]`."""

    n: int
    gamma: float

    def __post_init__(self) -> None:
        self._check_steps("n")
        self._check_fraction("gamma")

    def rules(self) -> Rules:
        needs = f"{self.n + 1:,} consecutive steps of one episode, or a finished episode"
        return Rules(self.n + 1, needs, reach=self.n + 1, by_episodes=True)

    def outputs(self, layout: Layout) -> Any:
        return transition_outputs(layout, self.gamma, "NStep")

    @staticmethod
    def is_start(rows: Rows, stream: int, position: int, setting: int) -> bool:
        if flags_at(rows, stream, position) & IS_BOUNDARY:
            return False
        row = row_at(rows, stream, position)
        return has_successor(rows, stream, position) or is_terminal(rows, row)

    @staticmethod
    def copy_rows(rows: Rows, stream: int, position: int, setting: int, out: np.ndarray) -> int:
        """The rows whose rewards count and, in the last place, the row to bootstrap from."""
        last, length = len(out) - 1, 0
        while length < last and has_successor(rows, stream, position + length):
            copy_row(rows, stream, position + length, out[length])
            length += 1
        copy_row(rows, stream, position + length, out[last])
        if length < last and not out[last, 0] & IS_BOUNDARY and is_terminal(rows, out[last]):
            # The stream was cut after a terminal step, which stands in for its own boundary row.
            copy_row(rows, stream, position + length, out[length])
            store1(out[last], rows.step_type, LAST)
            length += 1
        return length


def transition_outputs(layout: Layout, gamma: float, user: str) -> Any:
    """For the rows that `NStep.copy_rows` gives."""
    layout.require(user, "step_type", "observation", "action", "reward", "discount")
    package = layout.nest.container.__module__.partition(".")[0]
    # TF-Agents' classes of the same names, if the spec is TF-Agents'.
    transition, time_step, policy_step = (
        known_type(package, ours.__name__) or ours for ours in (Transition, TimeStep, PolicyStep)
    )

    def field(name: str, make: Callable[[Leaf], Output]) -> Any:
        nest = layout.nest.children.get(name)
        return () if nest is None else nest.pack(map(make, layout.under(name)))

    def step(copied: Callable[[Leaf], Output], *made: Callable[[Leaf], Output]) -> Any:
        numbers = map(field, ("reward", "discount"), made)
        return time_step(field("step_type", copied), *numbers, field("observation", copied))

    def summed(leaf: Leaf) -> Output:
        return _folded(terms_of(layout, leaf, user), gamma, _sum_rewards)

    def multiplied(leaf: Leaf) -> Output:
        spec = ArraySpec(leaf.spec.shape, return_dtype(leaf.spec.dtype))
        discounts = layout.numbers(leaf).flatten()
        return _folded(Terms(spec, discounts, discounts), gamma, _multiply_discounts)

    def unknown(make: Callable[[Leaf], Output], leaf: Leaf) -> Output:
        return dataclasses.replace(make(leaf), compute=_fill_with_nan)

    first, last = (functools.partial(at_time, time=time) for time in (0, -1))
    return transition(
        step(first, functools.partial(unknown, summed), functools.partial(unknown, multiplied)),
        policy_step(field("action", first), (), field("policy_info", first)),
        step(last, summed, multiplied),
    )


class _Fold(NamedTuple):
    """How the numbers of a transition's rows become one output."""

    rewards: np.ndarray  # NUMBER [part]
    discounts: np.ndarray
    gamma: float
    size: int  # Of the output's floats, and their kind.
    kind: int


_FOLD = Struct(_Fold(np.zeros(0, NUMBER), np.zeros(0, NUMBER), 0.0, 0, 0))
_fold_at = _FOLD.reader()


def _folded(terms: Terms, gamma: float, fold: Kernel) -> Output:
    spec, rewards, discounts = terms
    setting = _Fold(rewards, discounts, gamma, spec.dtype.itemsize, kind_of_float(spec.dtype))
    return Output(spec.shape, spec.dtype, compute=fold, setting=_FOLD.pack(setting))


@per_row
def _rounded(fold: _Fold, value: float) -> float:
    """Rounds as TF-Agents' arithmetic does, which is in float32 unless the output is float64."""
    return value if fold.size == 8 else np.float64(np.float32(value))  # type: ignore[return-value]


def _sum_rewards(samples: Samples, setting: int, out: np.ndarray) -> None:
    fold = _fold_at(setting)
    gamma = _rounded(fold, fold.gamma)
    for part, (reward, discount) in enumerate(zip(fold.rewards, fold.discounts)):
        for sample, header in enumerate(samples.headers):
            total = _rounded(fold, number_in(samples.rows[sample, header.length - 1], reward))
            for time in range(header.length - 2, -1, -1):
                row = samples.rows[sample, time]
                kept = _rounded(fold, gamma * _rounded(fold, number_in(row, discount)))
                later = _rounded(fold, total * kept)
                total = _rounded(fold, later + _rounded(fold, number_in(row, reward)))
            store_float(out[sample], part, fold.size, fold.kind, total)


def _multiply_discounts(samples: Samples, setting: int, out: np.ndarray) -> None:
    fold = _fold_at(setting)
    for part, discount in enumerate(fold.discounts):
        for sample, header in enumerate(samples.headers):
            product = number_in(samples.rows[sample, 0], discount)
            for time in range(1, header.length):
                product *= fold.gamma * number_in(samples.rows[sample, time], discount)
            store_float(out[sample], part, fold.size, fold.kind, _rounded(fold, product))


def _fill_with_nan(samples: Samples, setting: int, out: np.ndarray) -> None:
    fold = _fold_at(setting)
    for numbers in out:
        for part in range(len(fold.discounts)):
            store_float(numbers, part, fold.size, fold.kind, np.nan)
