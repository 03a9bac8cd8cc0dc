"""Whole episodes."""

import dataclasses
from collections import namedtuple
from typing import Any

import numpy as np

from replay_tf.core.jit.vectors import store1
from replay_tf.core.sampling.samples import Samples
from replay_tf.core.sampling.views.base import Output, Rules, View, whole_steps
from replay_tf.core.spec.layout import Layout
from replay_tf.core.steps.blocks import Rows
from replay_tf.core.steps.rows import (
    IS_FIRST,
    LAST,
    copy_row,
    end_before_padding,
    flags_at,
    has_successor,
)

EpisodeBatch = namedtuple("EpisodeBatch", "trajectory mask")
_PADDINGS = "zeros", "boundary"


@dataclasses.dataclass(frozen=True)
class Episode(View[EpisodeBatch]):
    """Gives a finished episode, padded to `max_steps`, and a mask of the steps that are real.

    If the episode was cut, the step before the padding is given as LAST, unless its discount is 0.

    Args:
        max_steps: the length of an item. A longer episode gives its first `max_steps` steps.
        padding: "boundary" for zeros whose `step_type` is LAST, which agents skip, or "zeros" for
            plain zeros, which read as FIRST steps unless you apply the mask.

    Raises:
        InvalidArgumentError: if an argument is out of range.
    """

    max_steps: int
    padding: str = "boundary"

    def __post_init__(self) -> None:
        self._check_steps("max_steps")
        self._check_choice("padding", _PADDINGS)

    @property
    def is_padded_with_boundaries(self) -> bool:
        return self.padding == "boundary"

    def rules(self) -> Rules:
        needs = "a finished episode whose FIRST step is still stored"
        return Rules(self.max_steps, needs, by_episodes=True, setting=_PADDINGS.index(self.padding))

    def outputs(self, layout: Layout) -> Any:
        layout.require("Episode", "step_type")
        return EpisodeBatch(whole_steps(layout), Output((self.max_steps,), bool, compute=_mask))

    @staticmethod
    def is_start(rows: Rows, stream: int, position: int, setting: int) -> bool:
        return flags_at(rows, stream, position) & IS_FIRST != 0

    @staticmethod
    def copy_rows(rows: Rows, stream: int, position: int, padding: int, out: np.ndarray) -> int:
        length = 1
        while length < len(out) and has_successor(rows, stream, position + length - 1):
            length += 1
        for time in range(length):
            copy_row(rows, stream, position + time, out[time])
        if length < len(out):
            end_before_padding(rows, out[length - 1])
        for time in range(length, len(out) if padding else 0):
            store1(out[time], rows.step_type, LAST)
        return length


def _mask(samples: Samples, setting: int, out: np.ndarray) -> None:
    for sample, header in enumerate(samples.headers):
        for time in range(out.shape[1]):
            out[sample, time] = time < header.length
