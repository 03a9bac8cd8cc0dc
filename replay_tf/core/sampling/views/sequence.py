"""Stretches of one episode, for recurrent agents and world models."""

import dataclasses
from collections import namedtuple
from typing import Any

import numpy as np

from replay_tf.core.jit.vectors import store1
from replay_tf.core.sampling.samples import Samples
from replay_tf.core.sampling.views.base import Output, Rules, View, whole_steps
from replay_tf.core.spec.layout import Layout
from replay_tf.core.steps.blocks import Rows
from replay_tf.core.steps.keys import key_after
from replay_tf.core.steps.rows import (
    BEGINS,
    IS_BOUNDARY,
    LAST,
    copy_row,
    end_before_padding,
    episode_start,
    flags_at,
    has_successor,
)

SequenceBatch = namedtuple("SequenceBatch", "trajectory mask keys")
_PAIR = 1 << 32  # Two numbers travel as first * _PAIR + second.


@dataclasses.dataclass(frozen=True)
class Sequence(View[SequenceBatch]):
    """`burn_in` steps before a start and `length` from it, padded where they leave its episode.

    Every `stride`-th action of an episode is a start. Padding is zeros whose `step_type` is LAST,
    with a false `mask` and a key of -1. If the episode was cut, the step before the padding is
    given as LAST too, unless its discount is 0.
    """

    length: int
    _: dataclasses.KW_ONLY
    burn_in: int = 0
    stride: int = 1

    def __post_init__(self) -> None:
        self._check_steps("length")
        self._check_steps("burn_in", least=0)
        self._check_steps("stride")

    @property
    def is_padded_with_boundaries(self) -> bool:
        return True

    def rules(self) -> Rules:
        needs = f"{self.length:,} consecutive step(s) of one episode, or a finished episode"
        needs += f", {self.stride:,} actions apart from its first on" * (self.stride > 1)
        needs += ", with no step of the burn-in evicted" * (self.burn_in > 0)
        setting = self.stride * _PAIR + self.burn_in
        return Rules(self.burn_in + self.length, needs, self.length, True, self.burn_in, setting)

    def outputs(self, layout: Layout) -> Any:
        layout.require("Sequence", "step_type")
        shape = (self.burn_in + self.length,)
        return SequenceBatch(
            whole_steps(layout),
            Output(shape, bool, compute=_mask),
            Output(shape, np.int64, compute=_keys, setting=self.burn_in),
        )

    @staticmethod
    def is_start(rows: Rows, stream: int, position: int, setting: int) -> bool:
        if flags_at(rows, stream, position) & IS_BOUNDARY:
            return False
        stride = setting // _PAIR
        return stride == 1 or (position - episode_start(rows, stream, position)) % stride == 0

    @staticmethod
    def copy_rows(rows: Rows, stream: int, position: int, setting: int, out: np.ndarray) -> int:
        """Returns the first time that is no padding, and the end of those, as a pair."""
        first = setting % _PAIR
        end, origin = first + 1, position - first
        while first and not flags_at(rows, stream, origin + first) & BEGINS:
            first -= 1
        while end < len(out) and has_successor(rows, stream, origin + end - 1):
            end += 1
        for time in range(len(out)):
            if first <= time < end:
                copy_row(rows, stream, origin + time, out[time])
            else:
                store1(out[time], rows.step_type, LAST)
        if end < len(out):
            end_before_padding(rows, out[end - 1])
        return first * _PAIR + end


def _mask(samples: Samples, setting: int, out: np.ndarray) -> None:
    for sample, header in enumerate(samples.headers):
        first, end = divmod(header.length, _PAIR)
        for time in range(out.shape[1]):
            out[sample, time] = first <= time < end


def _keys(samples: Samples, burn_in: int, out: np.ndarray) -> None:
    keys = out.view(np.int64)
    for sample, header in enumerate(samples.headers):
        first, end = divmod(header.length, _PAIR)
        for time in range(keys.shape[1]):
            key = key_after(header.key, time - burn_in, header.num_streams)
            keys[sample, time] = key if first <= time < end else -1
