"""What a buffer holds, as plain values."""

import dataclasses
from typing import Any

import numpy as np

from replay_tf.core.buffer import Buffer
from replay_tf.core.stats import Stats


def total_stats(shards: list[Buffer]) -> Stats:
    capacity = sum(shard.options.capacity for shard in shards)
    streams = sum(shard.options.num_streams for shard in shards)
    return Stats.total([shard.stats() for shard in shards], capacity, streams)


def figures_of(shards: list[Buffer]) -> dict[str, Any]:
    """The fields of `stats()`, and beside them the spec, the settings and the episodes."""
    first = shards[0]
    complete = [one for shard in shards for one in shard.stored_episodes() if one.is_complete]
    returns = [e.total_reward for e in complete if e.total_reward is not None]
    return {
        **dataclasses.asdict(total_stats(shards)),
        "shards": len(shards),
        "spec": {
            leaf.path: {
                "shape": list(leaf.spec.shape),
                "dtype": leaf.spec.dtype.name,
                "frames": leaf.storage if leaf.is_judged else leaf.frames_argument,
            }
            for leaf in first.layout.leaves
        },
        "history": first.layout.history,
        "codec": first.options.codecs.name,
        "prioritized": first.options.is_prioritized,
        "episodes": len(complete),
        "episode_steps": _spread([len(episode.positions) for episode in complete]),
        "returns": _spread(returns),
    }


def _spread(values: list) -> dict[str, float] | None:
    finite = [value for value in values if np.isfinite(value)]
    if not finite:
        return None
    return {"min": min(finite), "mean": sum(finite) / len(finite), "max": max(finite)}
