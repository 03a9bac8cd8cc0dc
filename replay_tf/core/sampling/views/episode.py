"""Whole episodes, padded to one length."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from replay_tf.core.jit.decorators import inline_subroutine
from replay_tf.core.jit.vectors import store1
from replay_tf.core.sampling.views.base import ArrayOrTensor, Rules, View, padding_mask, whole_steps
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.types import Steps
from replay_tf.core.steps.blocks import Rows
from replay_tf.core.steps.rows import (
    BEGINS,
    IS_FIRST,
    LAST,
    copy_row,
    end_before_padding,
    flags_at,
    has_successor,
)

_PADDINGS = "zeros", "boundary"
_BOUNDARY = _PADDINGS.index("boundary")


class EpisodeBatch(NamedTuple):
    """The items that `Episode` gives.

    Attributes:
        trajectory: The steps in the data spec's structure, `[B, max_steps, ...]`.
        mask: Which of them are real and not padding, as bools, `[B, max_steps]`.
    """

    trajectory: Steps
    mask: ArrayOrTensor


@dataclasses.dataclass(frozen=True)
class Episode(View[EpisodeBatch]):
    """A view that gives finished episodes, padded to `max_steps`, as an `EpisodeBatch`.

    An episode can be drawn while its FIRST step is stored, and has that step's priority. Its
    boundary step counts as a step. If it was cut, the step before the padding is given as LAST,
    unless its discount is 0.

    Args:
        max_steps: The length of an item, from 1 to 2**24. A longer episode gives its first steps.
        padding: "boundary" for zeros whose `step_type` is LAST, which agents treat as `Sequence`
            says. Or "zeros" for plain zeros, which read as FIRST steps unless you apply the mask.

    Raises:
        InvalidArgumentError: An argument is out of range or, at sampling, the spec has no
            `step_type`.

    Example:
        >>> buffer = replay_tf.ReplayBuffer({"step_type": replay_tf.ArraySpec((), np.int32)}, 100)
        >>> keys = buffer.extend({"step_type": np.array([0, 1, 2])})
        >>> episodes, info = buffer.sample(1, replay_tf.Episode(4))
        >>> episodes.trajectory["step_type"].tolist(), episodes.mask.tolist()
        ([[0, 1, 2, 2]], [[True, True, True, False]])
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
        padding = _PADDINGS.index(self.padding)
        return Rules(self.max_steps, needs, within_episode=True, copy_setting=padding)

    def outputs(self, layout: Layout) -> EpisodeBatch:
        layout.require("Episode", "step_type")
        return EpisodeBatch(whole_steps(layout), padding_mask(self.max_steps))

    @staticmethod
    def is_start(rows: Rows, stream: int, position: int, setting: int) -> bool:
        """Tells whether the step is a FIRST step."""
        return flags_at(rows, stream, position) & IS_FIRST != 0

    @staticmethod
    def copy_rows(
        rows: Rows, stream: int, position: int, padding: int, out: np.ndarray
    ) -> tuple[int, int]:
        """Copies the episode from its first step."""
        return copy_padded(rows, stream, position, 0, padding == _BOUNDARY, out)


@inline_subroutine
def copy_padded(
    rows: Rows, stream: int, position: int, start_time: int, pads_with_last: bool, out: np.ndarray
) -> tuple[int, int]:
    """Copies a step to `out[start_time]`, with its episode around it. Returns the times filled."""
    origin = position - start_time  # The position that time 0 stands for.
    first = start_time
    while first and not flags_at(rows, stream, origin + first) & BEGINS:
        first -= 1
    stop = start_time + 1
    while stop < len(out) and has_successor(rows, stream, origin + stop - 1):
        stop += 1
    for time in range(len(out)):
        if first <= time < stop:
            copy_row(rows, stream, origin + time, out[time])
        elif pads_with_last:
            store1(out[time], rows.step_type_offset, LAST)
    if stop < len(out):
        end_before_padding(rows, out[stop - 1])
    return first, stop
