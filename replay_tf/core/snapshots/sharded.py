"""The snapshots of several shards, end to end inside one more."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replay_tf.core.buffer import Buffer
from replay_tf.core.snapshots import buffers
from replay_tf.core.snapshots.stream import Body, Loader, Part, Reading, Snapshot, require_kind

_KIND = "sharded replay buffer"
_READ_BYTES = 1 << 22


def capture(shards: list[Part], streams: int, random: dict[str, int]) -> Snapshot:
    """A shard of no bytes is empty."""
    sizes = [shard.size for shard in shards]
    manifest = {"kind": _KIND, "num_streams": streams, "random": random, "shards": sizes}
    return Snapshot(manifest, shards)


def shard_sizes(manifest: dict[str, Any], body: Body) -> list[int]:
    require_kind(manifest, _KIND)
    for size in manifest["shards"]:
        body.claim(size, "a shard")
    return list(manifest["shards"])


def loader_for_reading(size: int) -> Loader:
    """A loader whose result is a list of buffers: one, or one for each shard."""

    def read(manifest: dict[str, Any], body: Body) -> Reading:
        finishes: list[Callable[[], Buffer]] = []
        if manifest["kind"] != _KIND:
            finishes.append((yield from buffers.read_new(manifest, body, read_only=True)))
        else:
            for left in filter(None, shard_sizes(manifest, body)):
                inner = buffers.loader(left, read_only=True)
                finishes.append(inner.result)
                for start in range(0, left, _READ_BYTES):
                    part = np.empty(min(_READ_BYTES, left - start), np.uint8)
                    yield part
                    inner.feed(part)
        return lambda: [finish() for finish in finishes]

    return Loader(size, read)
