"""Transitions over several steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_tf.core.kernels.blocks import Rows, row_at
from replay_tf.core.kernels.jit import kernel
from replay_tf.core.kernels.numbers import number_in
from replay_tf.core.kernels.rows import (
    IS_BOUNDARY,
    LAST,
    copy_row,
    flags_at,
    has_successor,
    is_terminal,
)
from replay_tf.core.kernels.vectors import store1
from replay_tf.core.sampling.views.base import Output, Rules, Selection, View, at_time, filled
from replay_tf.core.sampling.views.rewards import terms_of
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout, Leaf, return_dtype
from replay_tf.core.spec.nests import known_type
from replay_tf.core.spec.trajectories import PolicyStep, TimeStep, Transition


@dataclasses.dataclass(frozen=True)
class NStep(View):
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

    def unknown(make: Callable[[Leaf], Output], leaf: Leaf) -> Output:
        return filled(ArraySpec((like := make(leaf)).shape, like.dtype), np.nan)

    def summed(leaf: Leaf) -> Output:
        spec, *numbers = terms_of(layout, leaf, user)
        return _folded(spec, _sum_rewards, *numbers, gamma)

    def multiplied(leaf: Leaf) -> Output:
        spec = ArraySpec(leaf.spec.shape, return_dtype(leaf.spec.dtype))
        discounts = layout.numbers(leaf).flatten()
        return _folded(spec, _multiply_discounts, discounts, gamma)

    first, last = (functools.partial(at_time, time=time) for time in (0, -1))
    return transition(
        step(first, functools.partial(unknown, summed), functools.partial(unknown, multiplied)),
        policy_step(field("action", first), (), field("policy_info", first)),
        step(last, summed, multiplied),
    )


def _folded(spec: ArraySpec, fold: Callable[..., None], *arguments: Any) -> Output:
    work, parts = np.float64 if spec.dtype == np.float64 else np.float32, len(arguments[0])

    def compute(found: Selection) -> np.ndarray:
        folded = np.empty((len(found.keys), parts), work)
        fold(found.rows, found.lengths, *arguments, folded)
        return folded.astype(spec.dtype, copy=False).reshape(len(folded), *spec.shape)

    return Output(spec.shape, spec.dtype, compute=compute)


@kernel
def _sum_rewards(
    rows: np.ndarray,
    lengths: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
    gamma: float,
    totals: np.ndarray,
) -> None:
    """Sums each part of the rewards in rows[sample, :length]. It rounds as TF-Agents does."""
    real = totals.dtype.type
    for part, (reward, discount) in enumerate(zip(rewards, discounts)):
        for sample, length in enumerate(lengths):
            total = real(number_in(rows[sample, length - 1], reward))
            for time in range(length - 2, -1, -1):
                row = rows[sample, time]
                kept = real(gamma) * real(number_in(row, discount))
                total = total * kept + real(number_in(row, reward))
            totals[sample, part] = total


@kernel
def _multiply_discounts(
    rows: np.ndarray, lengths: np.ndarray, discounts: np.ndarray, gamma: float, products: np.ndarray
) -> None:
    for part, discount in enumerate(discounts):
        for sample, length in enumerate(lengths):
            product = number_in(rows[sample, 0], discount)
            for time in range(1, length):
                product *= gamma * number_in(rows[sample, time], discount)
            products[sample, part] = product
