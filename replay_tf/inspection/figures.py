"""Describes what a buffer holds in plain values, which can be printed as JSON."""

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

_NUM_COMMONEST = 3
_MAX_TEXT_LENGTH = 200


def episodes_of(shards: list[Buffer]) -> list[tuple[Buffer, StoredEpisode]]:
    """Lists each episode with its shard. It takes no lock, since inspected buffers never change."""
    return [
        (shard, episode)
        for shard in shards
        for episode in stored_episodes(shard.gate.state.steps, shard.layout)
    ]


def figures_of(shards: list[Buffer]) -> dict[str, Any]:
    """Returns the fields of `stats()`, and beside them the spec, the settings and the episodes."""
    options = shards[0].options
    stats = Stats.total(
        [shard.stats() for shard in shards],
        sum(shard.options.capacity for shard in shards),
        sum(shard.options.num_streams for shard in shards),
    )
    complete = [episode for _, episode in episodes_of(shards) if episode.is_complete]
    return {
        **dataclasses.asdict(stats),
        "bytes_in_memory": stats.bytes_in_memory,
        "shards": len(shards),
        "directories": [shard.directory for shard in shards if shard.directory],
        "spec": {
            leaf.path: {
                "shape": list(leaf.spec.shape),
                "dtype": leaf.spec.dtype_name,
                "frames": leaf.frames_argument or leaf.storage,
            }
            for leaf in options.layout.leaves
        },
        "strings": {
            leaf.path: _string_figures(shards, leaf)
            for leaf in options.layout.leaves
            if leaf.storage == STRINGS
        },
        "history": options.layout.history,
        "codec": options.codecs.name,
        "prioritized": options.is_prioritized,
        "episodes": len(complete),
        "episode_steps": _min_mean_max([len(episode.positions) for episode in complete]),
        "returns": _min_mean_max([episode.total_reward for episode in complete]),
    }


def as_text(string: bytes) -> str | None:
    """Returns a string as text, shortened if it is long, or None if it is not UTF-8."""
    try:
        text = string.decode()
    except UnicodeDecodeError:
        return None
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}..."


def _string_figures(shards: list[Buffer], leaf: Leaf) -> dict[str, Any]:
    """Counts a leaf's strings. Each shard keeps its own copy of a string, and all copies count."""
    distinct = total_bytes = 0
    uses: collections.Counter[bytes] = collections.Counter()
    for shard in shards:
        payloads, counts = shard.gate.state.store.strings_of(leaf)
        distinct += len(counts)
        total_bytes += int((payloads.payload_refs["length"] - 1).sum())  # Each ends in a zero.
        top = np.argsort(-counts, kind="stable")[: _NUM_COMMONEST * len(shards)]
        uses.update(dict(zip(strings.read(payloads.payload_refs[top]), counts[top].tolist())))
    commonest = [
        {"text": as_text(string), "bytes": len(string), "count": count}
        for string, count in uses.most_common(_NUM_COMMONEST)
    ]
    return {"distinct": distinct, "bytes": total_bytes, "commonest": commonest}


def _min_mean_max(values: list[float | None]) -> dict[str, float] | None:
    finite = [value for value in values if value is not None and np.isfinite(value)]
    if not finite:
        return None
    return {"min": min(finite), "mean": sum(finite) / len(finite), "max": max(finite)}
