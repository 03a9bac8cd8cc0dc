"""Finds the episodes among the stored rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.spec.layout import Layout
from replay_tf.core.steps.rows import BEGINS, IS_BOUNDARY, IS_ENDING, IS_FIRST
from replay_tf.core.steps.step_table import StepTable


class StoredEpisode(NamedTuple):
    stream: int
    positions: range  # The boundary step included.
    total_reward: float | None
    is_complete: bool  # It is stored from its FIRST step to its end.
    is_finished: bool  # It has its FIRST step, and can get no more, though it may have been cut.


def stored_episodes(table: StepTable, layout: Layout) -> Iterator[StoredEpisode]:
    """Stream by stream, oldest first."""
    reward, dtype = layout.scalar("reward"), layout.row_dtype(with_priority=False)
    parts = [
        (rows[:, 0].copy(), rows.view(dtype)[reward.field].flatten() if reward else rows[:0, 0])
        for rows in table.read_later()
    ]
    if not parts:
        return
    open_starts = table.rows.cursors["open_start"].tolist()
    columns = [np.split(np.concatenate(part), table.lengths().cumsum()) for part in zip(*parts)]
    for stream, (oldest, flags, earned) in enumerate(zip(table.bounds()[0].tolist(), *columns)):
        if not len(flags):
            continue
        starts = np.union1d([0], np.flatnonzero(flags & BEGINS))
        stops = np.append(starts[1:], len(flags))
        totals: Any = [None] * len(starts)
        if reward:
            rewards = np.where(flags & IS_BOUNDARY, 0, earned.astype(np.float64))
            totals = np.add.reduceat(rewards, starts).tolist()
        for start, stop, total in zip(starts.tolist(), stops.tolist(), totals):
            is_complete = flags[start] & IS_FIRST and flags[stop - 1] & (IS_BOUNDARY | IS_ENDING)
            positions = range(oldest + start, oldest + stop)
            is_finished = flags[start] & IS_FIRST and positions.start < open_starts[stream]
            yield StoredEpisode(stream, positions, total, bool(is_complete), bool(is_finished))
