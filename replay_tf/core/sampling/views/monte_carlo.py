"""Steps with the returns of their episodes."""

import dataclasses
from collections import namedtuple
from typing import Any

import numpy as np

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.kernels.blocks import Rows, row_at
from replay_tf.core.kernels.jit import kernel
from replay_tf.core.kernels.keys import stream_and_position
from replay_tf.core.kernels.numbers import Field, number_in
from replay_tf.core.kernels.rows import BEGINS, IS_BOUNDARY, IS_TERMINAL, flags_at, has_successor
from replay_tf.core.kernels.trees import Cache, cell_of
from replay_tf.core.sampling.views.base import Output, Rules, View, whole_steps
from replay_tf.core.sampling.views.n_step import NStep
from replay_tf.core.spec.layout import Layout, return_dtype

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
        reward = layout.scalar("reward")
        if reward is None:
            raise InvalidArgumentError("MonteCarlo needs the field 'reward' to be one number")
        dtype = return_dtype(reward.spec.dtype)
        return MonteCarloBatch(
            whole_steps(layout),
            Output((), dtype, compute=lambda found: found.looked_up[0].astype(dtype)),
            Output((), bool, compute=lambda found: found.looked_up[1]),
        )

    def look_up(
        self, layout: Layout, rows: Rows, cache: Cache, keys: np.ndarray
    ) -> list[np.ndarray]:
        found = [np.empty(len(keys)), np.empty(len(keys), np.bool_)]
        fields = (layout.number_field(layout.under(name)[0]) for name in ("reward", "discount"))
        _episode_returns(rows[:], *fields, self.gamma, cache[:], keys, *found)
        return found


@kernel
def _episode_returns(
    row_fields: tuple,
    reward: Field,
    discount: Field,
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
        cell = cell_of(firsts, stream, position)
        if tags[cell] >> 1 != position + 1:
            step = position
            while has_successor(rows, stream, step):
                step += 1
            if flags_at(rows, stream, step) & IS_BOUNDARY:
                step -= 1
            cut_short = not flags_at(rows, stream, step) & IS_TERMINAL
            total = 0.0
            while step >= rows.cursors[stream].oldest:
                row = row_at(rows, stream, step)
                total = number_in(row, reward) + gamma * number_in(row, discount) * total
                known[cell_of(firsts, stream, step)] = total
                tags[cell_of(firsts, stream, step)] = 2 * (step + 1) + cut_short
                if row[0] & BEGINS:
                    break
                step -= 1
        returns[sample] = known[cell]
        truncated[sample] = tags[cell] & 1
