"""Stretches of one episode, for recurrent agents and world models."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from replay_tf.core.sampling.samples import Samples
from replay_tf.core.sampling.views.base import (
    ArrayOrTensor,
    Output,
    Rules,
    View,
    padding_mask,
    whole_steps,
)
from replay_tf.core.sampling.views.episode import copy_padded
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.types import Steps
from replay_tf.core.steps.blocks import Rows
from replay_tf.core.steps.keys import key_after
from replay_tf.core.steps.rows import IS_BOUNDARY, episode_start, flags_at


class SequenceBatch(NamedTuple):
    """The items that `Sequence` gives, each of T = `burn_in + length` steps.

    Attributes:
        trajectory: The steps in the data spec's structure, `[B, T, ...]`.
        mask: Which of them are real and not padding, as bools, `[B, T]`.
        keys: The int64 key of each step, or -1 for padding, `[B, T]`. `update` takes them.
    """

    trajectory: Steps
    mask: ArrayOrTensor
    keys: ArrayOrTensor


@dataclasses.dataclass(frozen=True)
class Sequence(View[SequenceBatch]):
    """A view that gives `burn_in` steps before a start and `length` from it, as a `SequenceBatch`.

    The batch has `trajectory`, `mask` and `keys`, which all start with `[B, burn_in + length]`.

    A sequence never leaves its episode, whose LAST step counts as a step. The rest is padding:
    zeros whose `step_type` is LAST and whose `next_step_type` is FIRST, with a false `mask` and a
    key of -1. If the episode was cut, the step before the padding is given as LAST too, unless its
    discount is 0, so that no agent bootstraps from zeros. In a loss of your own, count a step only
    where the next one's `mask` is true.

    A start can be drawn once `length` steps from it are stored or its episode has ended, and until
    any step of its sequence is evicted. A sequence has the priority of its start.

    TF-Agents' agents take the padding, and that of `Episode`, for boundary steps, and they also
    train on the burn-in. This is how a padded batch's loss compares with that of a trimmed one:

    - `DqnAgent` and `DdqnAgent` give the same. Padding before an episode changes the targets
      slightly, since it lets the target network see the FIRST step.
    - `ReinforceAgent` gives the same with `normalize_returns=False`.
    - `PPOAgent` differs, since it averages over the padding too.
    - `SacAgent`, `Td3Agent`, `DdpgAgent` and `CategoricalDqnAgent` differ, since they do not skip
      boundary steps.

    Args:
        length: How many steps it has from the start on, from 1 to 2**24.
        burn_in: How many steps it has before the start, from 0 to 2**24.
        stride: How many steps apart the starts in an episode are, from 1 to 2**24. They are counted
            from the episode's first step, even once that is evicted. A LAST step is never a start.
            In a checkpoint of format 1, a finished episode that had lost its first step counts from
            its oldest.
        whole: Whether only the starts that need no padding are drawn.

    Raises:
        InvalidArgumentError: An argument is out of range or, at sampling, the spec has no
            `step_type`.

    Example:
        >>> buffer = replay_tf.ReplayBuffer({"step_type": replay_tf.ArraySpec((), np.int32)}, 100)
        >>> keys = buffer.extend({"step_type": np.array([0, 1, 1, 2])})
        >>> view = replay_tf.Sequence(3, burn_in=1, stride=2)
        >>> sequences, info = buffer.get(buffer.starts(view), view)
        >>> sequences.keys.tolist()
        [[-1, 0, 1, 2], [1, 2, 3, -1]]
    """

    length: int
    _: dataclasses.KW_ONLY
    burn_in: int = 0
    stride: int = 1
    whole: bool = False

    def __post_init__(self) -> None:
        self._check_steps("length")
        self._check_steps("burn_in", least=0)
        self._check_steps("stride")
        self._check_flag("whole")

    @property
    def is_padded_with_boundaries(self) -> bool:
        return True

    def rules(self) -> Rules:
        width = self.burn_in + self.length
        steps = f"{self.length:,} consecutive step(s) of one episode, or a finished episode"
        if self.whole:
            steps = f"{width:,} consecutive step(s) of one episode"
        apart = f", {self.stride:,} actions apart from its first on" if self.stride > 1 else ""
        intact = ", with no step of the burn-in evicted" if self.burn_in else ""
        return Rules(
            width=width,
            needs=f"{steps}{apart}{intact}",
            lookahead=self.length,
            lookback=self.burn_in,
            within_episode=True,
            whole=self.whole,
            start_setting=self.stride,
            copy_setting=self.burn_in,
        )

    def outputs(self, layout: Layout) -> SequenceBatch:
        layout.require("Sequence", "step_type")
        width = self.burn_in + self.length
        keys = Output((width,), np.int64, compute=_write_keys, setting=self.burn_in)
        return SequenceBatch(whole_steps(layout), padding_mask(width), keys)

    @staticmethod
    def is_start(rows: Rows, stream: int, position: int, stride: int) -> bool:
        """Tells whether the step is an action, a multiple of `stride` into its episode."""
        if flags_at(rows, stream, position) & IS_BOUNDARY:
            return False
        return stride == 1 or (position - episode_start(rows, stream, position)) % stride == 0

    @staticmethod
    def copy_rows(
        rows: Rows, stream: int, position: int, burn_in: int, out: np.ndarray
    ) -> tuple[int, int]:
        """Copies the steps before and after the start that are of its episode."""
        return copy_padded(rows, stream, position, burn_in, True, out)


def _write_keys(samples: Samples, burn_in: int, out: np.ndarray) -> None:
    keys = out.view(np.int64)
    for sample, header in enumerate(samples.headers):
        for time in range(keys.shape[1]):
            key = key_after(header.key, time - burn_in, header.num_streams)
            keys[sample, time] = key if header.first_time <= time < header.stop_time else -1
