"""A replay buffer in shards on a Ray cluster."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn, SupportsIndex

from replay_tf.actors import publishing
from replay_tf.actors.ray.sharded_source import ShardedSource
from replay_tf.actors.writers import Writer
from replay_tf.core import limits
from replay_tf.core.codecs.choice import CodecLike
from replay_tf.core.limiting.settings import RateLimiter
from replay_tf.core.options import KEEP_SAVES, Options
from replay_tf.core.paths import PathLike
from replay_tf.core.sampling.samplers import Sampler, Uniform
from replay_tf.core.spec.storage import FramesLike
from replay_tf.core.spec.types import NestedArray, NestedSpec
from replay_tf.tf.base_buffer import BaseReplayBuffer

_PREFETCH_A_SHARD = 256


class RayReplayBuffer(BaseReplayBuffer):
    """A replay buffer whose steps lie in shards, which are Ray actors. It is thread-safe.

    Call `ray.init()` first; the library never does. Steps come only through `writer(stream)`, and
    stream s lives in shard `s % num_shards`. Each batch is shared out over all the shards in
    proportion to their total weights, and its frames cross still compressed. Views, priorities,
    updates, mixtures and checkpoints are as for `ReplayBuffer`, but `epochs` and copies are
    refused.

    **Drawing ahead**

    Once you have sampled eight batches of a view without a pause, a thread fetches many at a time:
    what you are likely to use in half a second, and at most about 8 MB a shard. That holds for
    `sample`, `batches` and `as_dataset` alike, whose ops call Python once for each fetch.

    - A batch may miss the steps and priorities of the last `prefetch` batches, but not of more than
      about two seconds. A dataset that reads ahead adds its own delay.
    - Its probabilities and weights are what a local buffer would have reported at the draw.
    - `update`, `clear` and a restore show in the next batch, since they drop what was drawn ahead.
      So a learner that calls `update` for every batch calls every shard for every batch.
    - `update_priorities` does not wait. The priorities are sent before any later draw, `get` or
      save, and otherwise four times a second.

    **The rate limiter**

    It counts the steps of all shards, and the samples that the learner has been given. With
    `samples_per_insert`, steps wait in their shard until the learner admits them, and the shards
    take turns. So the ratio stays within the same `tolerance` as in one process, also while a shard
    is down. Admitting steps takes a call, so a tolerance of many batches is faster than the
    default.

    - Steps that wait are stored by `close`, outlast a `clear`, and are in no checkpoint.
    - If a shard cannot store them, as on a full disk, they go on waiting, with a warning.
    - Steps that a dead shard has lost stay counted. If fewer than `min_size` are left after its
      return, that many are collected anew.

    **Checkpoints, and shards that are down**

    A checkpoint holds every shard, each captured at its own moment, and restores into the same
    number of shards. The learner keeps the latest snapshots in its own node's object store. With a
    `directory` they are small.

    A shard is down when it has died, also at the hands of Ray's memory monitor, or has not answered
    for `timeout` seconds. The logger `replay_tf` warns of it. Meanwhile:

    - Sampling, `len` and `stats` go on from the other shards. Batches that were drawn ahead may
      still hold its steps, but `get` raises for its keys.
    - `update_priorities` and `update` reach it if it is alive.
    - `clear` does not wait for it. It is emptied before it is sampled again.
    - A checkpoint or `snapshot_shards` keeps its last snapshot, or none of its steps, and warns.
    - A restore raises and changes nothing, unless the shard answers within `timeout`.

    A shard that was only slow returns with its steps. Ray restarts a dead one on any node, and it
    returns from the snapshot of the last checkpoint or `snapshot_shards`, or empty. The steps and
    priorities since then are lost. Their keys are never given out again, so a late update of one is
    ignored. The snapshot's steps keep their keys, and new steps get far larger ones, which need
    int64.

    Its writers reconnect, with a cut, and send again what it had not taken, so that no step is
    stored twice. If steps since a writer's last flush may be lost, its next `flush` or `close`
    raises `StreamRestarted`, once. Writers do the same after a restore.

    **With a `directory`**

    A dead shard needs its folder in order to return, as do a restore and `replay-tf inspect`. So
    use a file system that the nodes share, or pin the shards to one node with `shard_options`. The
    shards need not see the checkpoints, since the learner looks for those.

    The files of the latest two calls of `snapshot_shards` are kept too. A shard that was down
    during a checkpoint is told of it at the next save or snapshot. If the learner ends first, that
    checkpoint counts as moved away until it is restored.

    **Security**

    By default Ray listens on every interface, and runs code for whoever connects. On every node set
    `RAY_AUTH_MODE=token`, with `RAY_AUTH_TOKEN` or `RAY_AUTH_TOKEN_PATH`. To encrypt traffic, set
    `RAY_USE_TLS=1`, `RAY_TLS_SERVER_CERT`, `RAY_TLS_SERVER_KEY` and `RAY_TLS_CA_CERT`.
    `RAY_USAGE_STATS_ENABLED=0` stops Ray's usage reports.

    Args:
        data_spec: A nest of `ArraySpec` or `tf.TensorSpec` that describes one step.
        capacity: The most steps to keep, split evenly over the streams.
        num_shards: How many Ray actors hold the steps. They go to the cluster's nodes in turn.
        num_streams: How many environments add steps: at least `num_shards`, which is the default.
        sampler: `Uniform()` or `Prioritized(alpha, beta)`.
        codec: How frames are compressed, as for `ReplayBuffer`. A codec of your own must be
            picklable, or a module.
        frames: How leaves are split into frames, as for `ReplayBuffer`.
        history: With k, steps hold single frames, and samples hold stacks of the last k.
        max_bytes: A budget for all shards together, which each has a share of by its streams.
        rate_limiter: A `RateLimiter` for the steps and samples of all shards together. A writer
            waits for it for ten times `timeout`, or for the limiter's own if that is longer.
        seed: The seed of the draws.
        prefetch: The most batches of a view that are drawn ahead. The default is 256 a shard.
            With 0, each batch is drawn when it is asked for, which takes calls to every shard.
        timeout: After how many seconds without an answer a shard counts as down.
        shard_options: Arguments for Ray's `options()` of each shard, such as its resources.
        directory: A folder to keep the frames in. Shard n uses `directory/shard-n` on its node.
        keep_saves: How many of the newest checkpoints keep their files in `directory` even if they
            have been moved or deleted. None keeps all.

    Raises:
        InvalidArgumentError: An argument is out of range, or does not suit the others.
        ClosedError: Ray is not running in this process.
        StorageError: A shard's folder is in use, or cannot be written.
        ReplayTimeoutError: A shard did not start within `timeout`.
        ReplayError: A shard died as it started.
    """

    _core: ShardedSource

    def __init__(
        self,
        data_spec: NestedSpec,
        capacity: int,
        *,
        num_shards: int,
        num_streams: int | None = None,
        sampler: Sampler = Uniform(),  # noqa: B008
        codec: CodecLike = "auto",
        frames: FramesLike | None = None,
        history: int | None = None,
        max_bytes: int | None = None,
        rate_limiter: RateLimiter | None = None,
        seed: int | None = None,
        prefetch: int | None = None,
        timeout: float = 60.0,
        shard_options: Mapping[str, object] | None = None,
        directory: PathLike | None = None,
        keep_saves: int | None = KEEP_SAVES,
    ) -> None:
        options = Options(
            data_spec,
            capacity,
            num_streams=num_shards if num_streams is None else num_streams,
            sampler=sampler,
            codec=codec,
            frames=frames,
            history=history,
            max_bytes=max_bytes,
            rate_limiter=rate_limiter,
            seed=seed,
            directory=directory,
            keep_saves=keep_saves,
        )
        num_shards = limits.whole_number("num_shards", num_shards, 1, options.num_streams)
        if prefetch is None:
            prefetch = _PREFETCH_A_SHARD * num_shards
        prefetch = limits.whole_number("prefetch", prefetch, 0, 1 << 31)
        timeout = limits.real_number("timeout", timeout, 0.001)
        super().__init__(ShardedSource(options, num_shards, prefetch, timeout, shard_options or {}))

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        self._core.__reduce__()  # It refuses.

    def writer(self, stream: int = 0) -> Writer:
        """Returns a writer for one stream, to pass to a Ray task or actor.

        Args:
            stream: The stream that it writes.

        Returns:
            A writer that sends its steps straight to the stream's shard.

        Raises:
            InvalidArgumentError: The buffer has no such stream.
        """
        return self._core.writer(stream)

    def publish(self, nest: NestedArray) -> None:
        """Copies a nest, such as a network's weights, for `Writer.latest` to return.

        The copy lies in Ray's object store. The call waits for the shards, but for no actor, and
        only the newest nest is kept.

        Args:
            nest: Dicts, lists, tuples and namedtuples of arrays, numbers, strings, variables or
                eager tensors, with up to 2 GB in all.

        Raises:
            InvalidArgumentError: A leaf is none of those, or the nest is too large.
            ClosedError: The buffer is closed, or Ray is not running in this process.
        """
        self._core.publish(publishing.encoded(nest))

    def snapshot_shards(self) -> None:
        """Renews the snapshots that dead shards return from, as every checkpoint does.

        They are kept in the object store of this node. A shard that is down keeps its last one,
        with a warning.

        Raises:
            ClosedError: Ray is not running in this process.
        """
        self._core.renew_snapshots()
