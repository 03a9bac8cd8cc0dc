"""What a buffer holds, as plain values."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.buffer import Buffer
from replay_tf.core.kernels.rows import BEGINS, IS_BOUNDARY, IS_ENDING, IS_FIRST
from replay_tf.core.state import Stats


class StoredEpisode(NamedTuple):
    buffer: Buffer
    first_key: int
    steps: int  # The boundary step included.
    total_reward: float | None
    is_complete: bool  # It is stored from its FIRST step to its end.


def episodes_in(shards: list[Buffer]) -> Iterator[StoredEpisode]:
    for buffer in shards:
        table, reward = buffer.contents.storage.steps, buffer.layout.scalar("reward")
        dtype = buffer.layout.row_dtype(table.rows.row_bytes)
        if not len(table):
            continue
        parts = [
            (rows[:, 0].copy(), rows.view(dtype)[reward.field].flatten() if reward else rows[:0, 0])
            for rows in table.read_later(table.rows.row_bytes)
        ]
        columns = (np.split(np.concatenate(part), table.lengths().cumsum()) for part in zip(*parts))
        for stream, (oldest, flags, earned) in enumerate(
            zip(buffer.bounds()[:, 0].tolist(), *columns)
        ):
            if not len(flags):
                continue
            starts = np.union1d([0], np.flatnonzero(flags & BEGINS))
            stops = np.append(starts[1:], len(flags))
            totals: Any = [None] * len(starts)
            if reward:
                rewards = np.where(flags & IS_BOUNDARY, 0, earned.astype(np.float64))
                totals = np.add.reduceat(rewards, starts).tolist()
            for start, stop, total in zip(starts.tolist(), stops.tolist(), totals):
                is_complete = flags[start] & IS_FIRST and flags[stop - 1] & (
                    IS_BOUNDARY | IS_ENDING
                )
                key = (oldest + start) * buffer.shape.streams + stream
                yield StoredEpisode(buffer, key, stop - start, total, bool(is_complete))


def total_stats(shards: list[Buffer]) -> Stats:
    capacity = sum(shard.shape.capacity for shard in shards)
    streams = sum(shard.shape.streams for shard in shards)
    return Stats.total([shard.stats() for shard in shards], capacity, streams)


def figures_of(shards: list[Buffer]) -> dict[str, Any]:
    """The fields of `stats()`, and beside them the spec, the settings and the episodes."""
    first = shards[0]
    complete = [episode for episode in episodes_in(shards) if episode.is_complete]
    returns = [e.total_reward for e in complete if e.total_reward is not None]
    return {
        **dataclasses.asdict(total_stats(shards)),
        "shards": len(shards),
        "spec": {
            leaf.path: {
                "shape": list(leaf.spec.shape),
                "dtype": leaf.spec.dtype.name,
                "frames": leaf.storage,
            }
            for leaf in first.layout.leaves
        },
        "history": first.layout.history,
        "codec": first.codecs.name,
        "prioritized": first.is_prioritized,
        "episodes": len(complete),
        "episode_steps": _spread([episode.steps for episode in complete]),
        "returns": _spread(returns),
    }


def _spread(values: list) -> dict[str, float] | None:
    finite = [value for value in values if np.isfinite(value)]
    return (
        {"min": min(finite), "mean": sum(finite) / len(finite), "max": max(finite)}
        if finite
        else None
    )
