"""What a buffer holds, as plain values."""

import collections
import dataclasses
from typing import Any

import numpy as np

from replay_tf.core.buffer import Buffer
from replay_tf.core.codecs import strings
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.spec.storage import STRINGS
from replay_tf.core.stats import Stats
from replay_tf.core.steps.episodes import StoredEpisode, stored_episodes

_COMMONEST, _LONGEST_TEXT = 3, 200


def total_stats(shards: list[Buffer]) -> Stats:
    capacity = sum(shard.options.capacity for shard in shards)
    streams = sum(shard.options.num_streams for shard in shards)
    return Stats.total([shard.stats() for shard in shards], capacity, streams)


def episodes_of(shard: Buffer) -> list[StoredEpisode]:
    """Lists the episodes of a buffer that was loaded to be inspected, and so does not change."""
    return list(stored_episodes(shard.gate.state.steps, shard.layout))


def figures_of(shards: list[Buffer]) -> dict[str, Any]:
    """The fields of `stats()`, and beside them the spec, the settings and the episodes."""
    first = shards[0]
    complete = [one for shard in shards for one in episodes_of(shard) if one.is_complete]
    returns = [e.total_reward for e in complete if e.total_reward is not None]
    return {
        **dataclasses.asdict(stats := total_stats(shards)),
        "bytes_in_memory": stats.bytes_in_memory,
        "shards": len(shards),
        "directories": [shard.directory for shard in shards if shard.directory],
        "spec": {
            leaf.path: {
                "shape": list(leaf.spec.shape),
                "dtype": leaf.spec.dtype_name,
                "frames": leaf.storage if leaf.is_judged else leaf.frames_argument,
            }
            for leaf in first.layout.leaves
        },
        "strings": {
            leaf.path: _strings(shards, leaf)
            for leaf in first.layout.leaves
            if leaf.storage == STRINGS
        },
        "history": first.layout.history,
        "codec": first.options.codecs.name,
        "prioritized": first.options.is_prioritized,
        "episodes": len(complete),
        "episode_steps": _spread([len(episode.positions) for episode in complete]),
        "returns": _spread(returns),
    }


def as_text(string: bytes) -> str | None:
    """Its start, unless it is no UTF-8."""
    try:
        text = string.decode()
    except UnicodeDecodeError:
        return None
    return text[:_LONGEST_TEXT] + "..." * (len(text) > _LONGEST_TEXT)


def _strings(shards: list[Buffer], leaf: Leaf) -> dict[str, Any]:
    """Each shard keeps its own copy of a string, and all of those count."""
    stored = size = 0
    common: collections.Counter[bytes] = collections.Counter()
    for payloads, counts in (shard.gate.state.store.strings_of(leaf) for shard in shards):
        stored, size = stored + len(counts), size + int((payloads.payload_refs["length"] - 1).sum())
        top = np.argsort(-counts, kind="stable")[: _COMMONEST * len(shards)]
        common.update(dict(zip(strings.read(payloads.payload_refs[top]), counts[top].tolist())))
    commonest = [
        {"text": as_text(string), "bytes": len(string), "count": count}
        for string, count in common.most_common(_COMMONEST)
    ]
    return {"distinct": stored, "bytes": size, "commonest": commonest}


def _spread(values: list) -> dict[str, float] | None:
    finite = [value for value in values if np.isfinite(value)]
    if not finite:
        return None
    return {"min": min(finite), "mean": sum(finite) / len(finite), "max": max(finite)}
