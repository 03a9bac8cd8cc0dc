"""Whole episodes."""

import dataclasses
from collections import namedtuple
from typing import Any

import numpy as np

from replay_tf.core.kernels.blocks import Rows
from replay_tf.core.kernels.rows import IS_FIRST, copy_row, flags_at, has_successor
from replay_tf.core.sampling.views.base import Output, Rules, View, whole_steps
from replay_tf.core.spec.layout import Layout

EpisodeBatch = namedtuple("EpisodeBatch", "trajectory mask")


@dataclasses.dataclass(frozen=True)
class Episode(View):
    """A finished episode, padded with zeros. A longer one gives its first `max_steps` steps."""

    max_steps: int

    def __post_init__(self) -> None:
        self._check_steps("max_steps")

    def rules(self) -> Rules:
        needs = "a finished episode whose FIRST step is still stored"
        return Rules(self.max_steps, needs, by_episodes=True)

    def outputs(self, layout: Layout) -> Any:
        layout.require("Episode", "step_type")
        size = self.max_steps
        mask = Output((size,), bool, compute=lambda found: np.arange(size) < found.lengths[:, None])
        return EpisodeBatch(whole_steps(layout), mask)

    @staticmethod
    def is_start(rows: Rows, stream: int, position: int, setting: int) -> bool:
        return flags_at(rows, stream, position) & IS_FIRST != 0

    @staticmethod
    def copy_rows(rows: Rows, stream: int, position: int, setting: int, out: np.ndarray) -> int:
        length = 1
        while length < len(out) and has_successor(rows, stream, position + length - 1):
            length += 1
        for time in range(length):
            copy_row(rows, stream, position + time, out[time])
        return length
