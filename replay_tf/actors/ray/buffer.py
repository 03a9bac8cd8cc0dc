"""A replay buffer in shards on a Ray cluster."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replay_tf.actors.ray.remotes import PART_BYTES
from replay_tf.actors.ray.sharded_source import ShardedCore
from replay_tf.actors.ray.shards import ray
from replay_tf.actors.writers import Writer
from replay_tf.core.sampling import samplers
from replay_tf.core.sampling.samplers import Sampler, Uniform
from replay_tf.core.snapshots import sharded
from replay_tf.core.snapshots.buffers import misfit
from replay_tf.core.snapshots.stream import Body, Loader, Part, Reading, Snapshot
from replay_tf.core.spec.layout import Layout
from replay_tf.core.store.step_store import Shape
from replay_tf.core.support import limits
from replay_tf.tf.base_buffer import Sampled


class RayReplayBuffer(Sampled):
    """`ReplayBuffer`'s sampling interface over `num_shards` Ray actors, each with whole streams.

    Call `ray.init()` first. Steps come through `writer(stream)`. A shard that does not answer in
    `timeout` seconds counts as down. `shard_options` go to Ray's `options()`. The other arguments
    are those of `ReplayBuffer`.
    """

    _core: ShardedCore

    def __init__(
        self,
        data_spec: Any,
        capacity: int,
        *,
        num_shards: int,
        num_streams: int | None = None,
        sampler: Sampler = Uniform(),  # noqa: B008
        codec: Any = "auto",
        frames: Any = None,
        history: int | None = None,
        max_bytes: int | None = None,
        seed: int | None = None,
        timeout: float = 60.0,
        shard_options: dict[str, Any] | None = None,
    ) -> None:
        streams = num_shards if num_streams is None else num_streams
        shape = Shape.checked(Layout(data_spec, frames, history), capacity, streams, max_bytes)
        shards = limits.whole_number("num_shards", num_shards, 1, shape.streams)
        seconds = limits.real_number("timeout", timeout, 0.001)
        super().__init__(
            ShardedCore(shape, shards, sampler, codec, seed, seconds, shard_options or {})
        )

    def writer(self, stream: int = 0) -> Writer:
        """A writer for one stream, to pass to a Ray task or actor."""
        return self._core.writer(stream)

    def snapshot_shards(self) -> None:
        """Renews the snapshots that dead shards return from, as every checkpoint does."""
        self._core.renew_snapshots()

    def _capture(self) -> Snapshot:
        core = self._core
        parts = [
            Part(sum(size for _, size in snapshot), _fetched(snapshot))
            for snapshot in core.renew_snapshots()
        ]
        return sharded.capture(parts, core.shape.streams, samplers.random_state(core.random))

    def _restorer(self, size: int) -> Loader:
        return Loader(size, self._read)

    def _read(self, manifest: dict[str, Any], body: Body) -> Reading:
        core, sizes = self._core, sharded.shard_sizes(manifest, body)
        for name, mine, theirs in (
            ("num_shards", len(core.shards), len(sizes)),
            ("num_streams", core.shape.streams, manifest["num_streams"]),
        ):
            if mine != theirs:
                raise misfit(f"{name} is {theirs!r} in the snapshot, but {mine} in the buffer")
        random = samplers.restored_random(manifest["random"])
        snapshots: list[list] = [[] for _ in sizes]
        for snapshot, size in zip(snapshots, sizes):
            for start in range(0, size, PART_BYTES):
                part = np.empty(min(PART_BYTES, size - start), np.uint8)
                yield part
                snapshot.append((ray.put(part), len(part)))
        return functools.partial(self._verified, snapshots, random)

    def _verified(self, snapshots: list[list], random: np.random.Generator) -> Callable[[], None]:
        """Has every shard load its part, and only then lets any of them switch to it."""
        core = self._core
        calls = [
            shard.call("verify", *(part for part, _ in snapshot))
            for shard, snapshot in zip(core.shards, snapshots)
        ]
        try:
            for shard, call in zip(core.shards, calls):
                shard.insist(call)
        except BaseException:
            for shard in core.shards:
                shard.call("discard")
            raise
        return functools.partial(core.switch_to, snapshots, random)


def _fetched(parts: list[tuple[Any, int]]) -> Iterator[np.ndarray]:
    for reference, _ in parts:
        yield ray.get(reference)
