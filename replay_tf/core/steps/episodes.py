"""Finds the episodes among the stored rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replay_tf.core.spec.layout import Layout
from replay_tf.core.steps.rows import BEGINS, IS_BOUNDARY, IS_ENDING, IS_FIRST
from replay_tf.core.steps.step_table import StepTable


class StoredEpisode(NamedTuple):
    """The part of an episode that is stored."""

    stream: int
    positions: range  # They include the boundary step.
    total_reward: float | None  # It is None unless the reward is one number.
    is_complete: bool  # It is stored from its FIRST step to its end.
    is_finished: bool  # It has its FIRST step, and can get no more, though it may have been cut.


def stored_episodes(table: StepTable, layout: Layout) -> Iterator[StoredEpisode]:
    """Yields the episodes stream by stream, oldest first."""
    reward = layout.scalar("reward")
    flag_parts, reward_parts = [np.zeros(0, np.uint8)], [np.zeros(0, bool)]
    for rows in table.read_later():
        flag_parts.append(rows[:, 0].copy())
        reward_parts.append(
            layout.column_in(rows, reward).flatten() if reward else np.zeros(len(rows), bool)
        )
    stream_ends = table.lengths().cumsum()
    flags_by_stream = np.split(np.concatenate(flag_parts), stream_ends)
    rewards_by_stream = np.split(np.concatenate(reward_parts), stream_ends)
    cursors = table.rows.cursors[["oldest", "open_start"]].tolist()

    for stream in np.flatnonzero(table.lengths()).tolist():
        oldest, open_start = cursors[stream]
        flags = flags_by_stream[stream]
        starts = np.union1d([0], np.flatnonzero(flags & BEGINS)).tolist()
        rewards = np.where(flags & IS_BOUNDARY, 0, rewards_by_stream[stream].astype(np.float64))
        totals = np.add.reduceat(rewards, starts).tolist()
        for start, stop, total in zip(starts, [*starts[1:], len(flags)], totals):
            has_first = bool(flags[start] & IS_FIRST)
            yield StoredEpisode(
                stream=stream,
                positions=range(oldest + start, oldest + stop),
                total_reward=total if reward else None,
                is_complete=has_first and bool(flags[stop - 1] & (IS_BOUNDARY | IS_ENDING)),
                is_finished=has_first and oldest + start < open_start,
            )
