"""Transitions over several steps, and the discounting of rewards that other views share."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.jit.decorators import Kernel, inline_subroutine
from replay_tf.core.jit.structs import Struct
from replay_tf.core.jit.vectors import store1
from replay_tf.core.sampling.samples import Samples
from replay_tf.core.sampling.views.base import Output, Rules, View, at_time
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
    """A view that gives a `Transition` over `n` steps, or fewer where the episode ends sooner.

    Over k steps with discounts d, `next_time_step` has the discounted sum of the rewards, and the
    discount `gamma ** (k - 1) * prod(d)`. The agent applies the last gamma, as `DqnAgent` does. As
    in TF-Agents, the reward and discount of `time_step` are NaN. Every leaf is `[B, ...]`, and with
    a TF-Agents spec the classes are TF-Agents' own.

    A step's reward and discount are those that followed its action. At an episode's end, the next
    observation is the final one, and the discount is 0 after a termination but not a time limit.

    Every step but a LAST one is a start, once `n` steps after it are stored or its episode has
    ended. The step before a cut is not a start, since its next observation is unknown. If its
    discount is 0 it is one after all, and its own observation is repeated as the LAST one.

    A reward may be an array or a nest, and the discount one array or a nest like the reward. The
    two broadcast as in NumPy. A discount counts as 0 if all of it is.

    Args:
        n: The most steps that a transition spans, from 1 to 2**24.
        gamma: The discount factor, from 0 to 1.

    Raises:
        InvalidArgumentError: An argument is out of range. At sampling: the spec lacks one of
            `step_type`, `observation`, `action`, `reward` and `discount`, or the last two do not
            fit each other.

    Example:
        >>> steps = {"step_type": [0, 1, 2], "observation": [10, 11, 12], "action": [0, 0, 0]}
        >>> steps |= {"reward": [1, 4, 0], "discount": [1, 1, 1]}
        >>> spec = dict.fromkeys(steps, replay_tf.ArraySpec((), np.int32))
        >>> buffer = replay_tf.ReplayBuffer(spec, 100)
        >>> keys = buffer.extend(steps)
        >>> transitions, info = buffer.get(keys[:1], replay_tf.NStep(2, gamma=0.5))
        >>> after = transitions.next_time_step
        >>> after.observation.tolist(), after.reward.tolist(), after.discount.tolist()
        ([12], [3.0], [0.5])
    """

    n: int
    gamma: float

    def __post_init__(self) -> None:
        self._check_steps("n")
        self._check_fraction("gamma")

    def rules(self) -> Rules:
        needs = f"{self.n + 1:,} consecutive steps of one episode, or a finished episode"
        return Rules(self.n + 1, needs, lookahead=self.n + 1, within_episode=True)

    def outputs(self, layout: Layout) -> Transition:
        return transition_outputs(layout, self.gamma, "NStep")

    @staticmethod
    def is_start(rows: Rows, stream: int, position: int, setting: int) -> bool:
        """Tells whether the step is an action, whose next observation is stored or not needed."""
        if flags_at(rows, stream, position) & IS_BOUNDARY:
            return False
        row = row_at(rows, stream, position)
        return has_successor(rows, stream, position) or is_terminal(rows, row)

    @staticmethod
    def copy_rows(
        rows: Rows, stream: int, position: int, setting: int, out: np.ndarray
    ) -> tuple[int, int]:
        """Copies the rows whose rewards count, and then to `out[-1]` the row to bootstrap from."""
        last = len(out) - 1
        length = 0
        while length < last and has_successor(rows, stream, position + length):
            copy_row(rows, stream, position + length, out[length])
            length += 1
        copy_row(rows, stream, position + length, out[last])
        if length < last and not out[last, 0] & IS_BOUNDARY and is_terminal(rows, out[last]):
            # The stream was cut after a terminal step, which stands in for its own boundary row.
            copy_row(rows, stream, position + length, out[length])
            store1(out[last], rows.step_type_offset, LAST)
            length += 1
        return 0, length


def transition_outputs(layout: Layout, gamma: float, view_name: str) -> Transition:
    """Returns the outputs that make a transition of the rows that `NStep.copy_rows` gives."""
    layout.require(view_name, "step_type", "observation", "action", "reward", "discount")
    # If the spec is of TF-Agents' classes, then so is the transition.
    package = layout.nest.container.__module__.partition(".")[0]
    transition, time_step, policy_step = (
        known_type(package, ours.__name__) or ours for ours in (Transition, TimeStep, PolicyStep)
    )

    def nested(field: str, outputs: Iterable[Output]) -> object:
        return layout.nest.children[field].pack(outputs) if field in layout.nest.children else ()

    def stored(field: str, time: int) -> object:
        return nested(field, (at_time(leaf, time) for leaf in layout.under(field)))

    rewards = [
        terms_of(layout, leaf, view_name).output(gamma, _sum_rewards)
        for leaf in layout.under("reward")
    ]
    discounts = [
        Terms(leaf, layout.numbers(leaf), layout.numbers(leaf)).output(gamma, _multiply_discounts)
        for leaf in layout.under("discount")
    ]
    return transition(
        time_step(
            stored("step_type", 0),
            nested("reward", map(_as_nan, rewards)),
            nested("discount", map(_as_nan, discounts)),
            stored("observation", 0),
        ),
        policy_step(stored("action", 0), (), stored("policy_info", 0)),
        time_step(
            stored("step_type", -1),
            nested("reward", rewards),
            nested("discount", discounts),
            stored("observation", -1),
        ),
    )


def _as_nan(output: Output) -> Output:
    return dataclasses.replace(output, compute=_fill_with_nan)


class Discounting(NamedTuple):
    """The setting of a kernel that works out discounted sums. A part is one number of a sum."""

    rewards: np.ndarray  # NUMBER [part]: where a row has each part's reward.
    discounts: np.ndarray  # NUMBER [part]: where it has the discount for that.
    gamma: float
    float_size: int = 0  # The size and kind of the output's floats, as `store_float` takes them.
    float_kind: int = 0
    first_part: int = 0  # Where the parts start in `Samples.looked_up`, if they are there.


DISCOUNTING = Struct(Discounting(np.zeros(0, NUMBER), np.zeros(0, NUMBER), 0.0))
discounting_at = DISCOUNTING.reader()


class Terms(NamedTuple):
    """A leaf of the reward, and where a row has its numbers and their discounts."""

    leaf: Leaf
    rewards: np.ndarray  # NUMBER, in the shape of the sum.
    discounts: np.ndarray  # NUMBER, in the same shape.

    def output(self, gamma: float, compute: Kernel, first_part: int = 0) -> Output:
        """Returns an output of floats in that shape, whose `compute` gets a `Discounting`."""
        dtype = return_dtype(self.leaf.spec.dtype)
        setting = Discounting(
            rewards=self.rewards.flatten(),
            discounts=self.discounts.flatten(),
            gamma=gamma,
            float_size=dtype.itemsize,
            float_kind=kind_of_float(dtype),
            first_part=first_part,
        )
        return Output(self.rewards.shape, dtype, compute=compute, setting=DISCOUNTING.pack(setting))


def terms_of(layout: Layout, reward: Leaf, view_name: str) -> Terms:
    """Broadcasts a leaf of the reward with the discount, which is one leaf or a nest like it."""
    if not reward.holds_numbers:
        raise InvalidArgumentError(
            f"{view_name} needs the field 'reward' to hold real numbers, and if they are many, "
            f"frames={{{reward.path!r}: 'column'}}"
        )
    by_path = {leaf.path: leaf for leaf in layout.discounts()}
    own_path = reward.path.replace("reward", "discount", 1)
    discount = by_path.get("discount") or by_path.get(own_path)
    if discount is None:
        raise InvalidArgumentError(
            f"{view_name} needs the field 'discount' to be one array, or to have {own_path!r} too"
        )
    discounts = layout.numbers(discount)
    try:
        rewards, discounts = np.broadcast_arrays(
            layout.numbers(reward), discounts.reshape(()) if discounts.size == 1 else discounts
        )
    except ValueError:
        raise InvalidArgumentError(
            f"{view_name} cannot discount {reward.path!r} of shape {reward.spec.shape} by "
            f"{discount.path!r} of shape {discount.spec.shape}"
        ) from None
    return Terms(reward, rewards, discounts)


@inline_subroutine
def _rounded(sums: Discounting, value: float) -> float:
    """Rounds as TF-Agents' arithmetic does, which is in float32 unless the output is float64."""
    return value if sums.float_size == 8 else np.float64(np.float32(value))  # type: ignore[return-value]


def _sum_rewards(samples: Samples, setting: int, out: np.ndarray) -> None:
    sums = discounting_at(setting)
    gamma = _rounded(sums, sums.gamma)
    for part, (reward, discount) in enumerate(zip(sums.rewards, sums.discounts)):
        for sample, header in enumerate(samples.headers):
            total = _rounded(sums, number_in(samples.rows[sample, header.stop_time - 1], reward))
            for time in range(header.stop_time - 2, -1, -1):
                row = samples.rows[sample, time]
                factor = _rounded(sums, gamma * _rounded(sums, number_in(row, discount)))
                later = _rounded(sums, total * factor)
                total = _rounded(sums, later + _rounded(sums, number_in(row, reward)))
            store_float(out[sample], part, sums.float_size, sums.float_kind, total)


def _multiply_discounts(samples: Samples, setting: int, out: np.ndarray) -> None:
    sums = discounting_at(setting)
    for part, discount in enumerate(sums.discounts):
        for sample, header in enumerate(samples.headers):
            product = number_in(samples.rows[sample, 0], discount)
            for time in range(1, header.stop_time):
                product *= sums.gamma * number_in(samples.rows[sample, time], discount)
            store_float(
                out[sample], part, sums.float_size, sums.float_kind, _rounded(sums, product)
            )


def _fill_with_nan(samples: Samples, setting: int, out: np.ndarray) -> None:
    sums = discounting_at(setting)
    for numbers in out:
        for part in range(len(sums.discounts)):
            store_float(numbers, part, sums.float_size, sums.float_kind, np.nan)
