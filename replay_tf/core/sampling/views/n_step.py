"""Transitions over several steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.kernels.blocks import Rows
from replay_tf.core.kernels.jit import kernel
from replay_tf.core.kernels.numbers import Field, number_in
from replay_tf.core.kernels.rows import (
    IS_BOUNDARY,
    IS_TERMINAL,
    LAST,
    copy_row,
    flags_at,
    has_successor,
)
from replay_tf.core.kernels.vectors import store1
from replay_tf.core.sampling.views.base import Output, Rules, Selection, View, at_time, filled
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
        layout.require("NStep", "step_type", "observation", "action", "reward", "discount")
        if not all(one.is_column and one.spec.dtype.kind != "c" for one in layout.under("reward")):
            raise InvalidArgumentError("NStep needs the field 'reward' to hold a few real numbers")
        package = layout.nest.container.__module__.partition(".")[0]
        # TF-Agents' classes of the same names, if the spec is TF-Agents'.
        transition, time_step, policy_step = (
            known_type(package, ours.__name__) or ours
            for ours in (Transition, TimeStep, PolicyStep)
        )

        def field(name: str, make: Callable[[Leaf], Output]) -> Any:
            nest = layout.nest.children.get(name)
            return () if nest is None else nest.pack(map(make, layout.under(name)))

        def step(copied: Callable[[Leaf], Output], made: Callable[[Leaf], Output]) -> Any:
            numbers = field("reward", made), field("discount", made)
            return time_step(field("step_type", copied), *numbers, field("observation", copied))

        first, last = (functools.partial(at_time, time=time) for time in (0, -1))
        return transition(
            step(first, lambda leaf: filled(_returns_spec(leaf), np.nan)),
            policy_step(field("action", first), (), field("policy_info", first)),
            step(last, functools.partial(self._folded, layout)),
        )

    @staticmethod
    def is_start(rows: Rows, stream: int, position: int, setting: int) -> bool:
        flags = flags_at(rows, stream, position)
        if flags & IS_BOUNDARY:
            return False
        return flags & IS_TERMINAL != 0 or has_successor(rows, stream, position)

    @staticmethod
    def copy_rows(rows: Rows, stream: int, position: int, setting: int, out: np.ndarray) -> int:
        """The rows whose rewards count and, in the last place, the row to bootstrap from."""
        last, length = len(out) - 1, 0
        while length < last and has_successor(rows, stream, position + length):
            copy_row(rows, stream, position + length, out[length])
            length += 1
        copy_row(rows, stream, position + length, out[last])
        if length < last and out[last, 0] & (IS_TERMINAL | IS_BOUNDARY) == IS_TERMINAL:
            # The stream was cut after a terminal step, which stands in for its own boundary row.
            copy_row(rows, stream, position + length, out[length])
            store1(out[last], rows.step_type, LAST)
            length += 1
        return length

    def _folded(self, layout: Layout, leaf: Leaf) -> Output:
        """A reward summed over the horizon or, for the discount itself, its product."""
        spec, gamma = _returns_spec(leaf), self.gamma
        work = np.float64 if spec.dtype == np.float64 else np.float32
        parts = spec.nbytes // spec.dtype.itemsize
        fold, fields = _multiply_discounts, [layout.number_field(layout.under("discount")[0])]
        if leaf.path != "discount":
            fold, fields = _sum_rewards, [layout.number_field(leaf), *fields]

        def compute(found: Selection) -> np.ndarray:
            folded = np.empty((len(found.keys), parts), work)
            fold(found.rows, found.lengths, *fields, gamma, folded)
            return folded.astype(spec.dtype, copy=False).reshape(len(folded), *spec.shape)

        return Output(spec.shape, spec.dtype, compute=compute)


def _returns_spec(leaf: Leaf) -> ArraySpec:
    return ArraySpec(leaf.spec.shape, return_dtype(leaf.spec.dtype))


@kernel
def _sum_rewards(
    rows: np.ndarray,
    lengths: np.ndarray,
    reward: Field,
    discount: Field,
    gamma: float,
    totals: np.ndarray,
) -> None:
    """Sums each part of the rewards in rows[sample, :length]. It rounds as TF-Agents does."""
    real = totals.dtype.type
    offset, size, kind = reward
    for sample in range(len(lengths)):
        for part in range(totals.shape[1]):
            field, last = (offset + part * size, size, kind), lengths[sample] - 1
            total = real(number_in(rows[sample, last], field))
            for time in range(last - 1, -1, -1):
                row = rows[sample, time]
                kept = real(gamma) * real(number_in(row, discount))
                total = total * kept + real(number_in(row, field))
            totals[sample, part] = total


@kernel
def _multiply_discounts(
    rows: np.ndarray, lengths: np.ndarray, discount: Field, gamma: float, products: np.ndarray
) -> None:
    for sample in range(len(lengths)):
        product = number_in(rows[sample, 0], discount)
        for time in range(1, lengths[sample]):
            product *= gamma * number_in(rows[sample, time], discount)
        products[sample, 0] = product
