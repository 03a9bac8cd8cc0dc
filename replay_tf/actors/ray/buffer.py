"""A replay buffer in shards on a Ray cluster."""

from typing import Any

from replay_tf.actors.ray.sharded_source import ShardedSource
from replay_tf.actors.writers import Writer
from replay_tf.core import limits
from replay_tf.core.options import KEEP_SAVES, Options
from replay_tf.core.paths import PathLike
from replay_tf.core.sampling.samplers import Sampler, Uniform
from replay_tf.tf.base_buffer import BaseReplayBuffer


class RayReplayBuffer(BaseReplayBuffer):
    """`ReplayBuffer`'s sampling interface over `num_shards` Ray actors, each with whole streams.

    Call `ray.init()` first. Steps come through `writer(stream)`. A shard that does not answer in
    `timeout` seconds counts as down. `shard_options` go to Ray's `options()`. Each shard has a
    folder of its own in `directory`. The other arguments are those of `ReplayBuffer`.
    """

    _core: ShardedSource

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
        directory: PathLike | None = None,
        keep_saves: int | None = KEEP_SAVES,
    ) -> None:
        streams = num_shards if num_streams is None else num_streams
        storing = sampler, codec, frames, history, max_bytes
        files: dict[str, Any] = {"directory": directory, "keep_saves": keep_saves}
        options = Options(data_spec, capacity, streams, *storing, seed=seed, **files)
        shards = limits.whole_number("num_shards", num_shards, 1, options.num_streams)
        seconds = limits.real_number("timeout", timeout, 0.001)
        super().__init__(ShardedSource(options, shards, seconds, shard_options or {}))

    def writer(self, stream: int = 0) -> Writer:
        """A writer for one stream, to pass to a Ray task or actor."""
        return self._core.writer(stream)

    def snapshot_shards(self) -> None:
        """Renews the snapshots that dead shards return from, as every checkpoint does."""
        self._core.renew_snapshots()
