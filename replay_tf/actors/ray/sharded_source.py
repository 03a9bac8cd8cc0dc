"""The core of a `RayReplayBuffer`: its shards, its queues and its rate limiter, put together."""

import ctypes
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.actors.ray.admission import Admission
from replay_tf.actors.ray.calls import ray, read_each
from replay_tf.actors.ray.links import ShardLink, ShardSubscription
from replay_tf.actors.ray.prefetching import Prefetcher, QueueGate
from replay_tf.actors.ray.remotes import PART_BYTES, RemoteShard, ShardSnapshot
from replay_tf.actors.ray.shard_group import ShardGroup
from replay_tf.actors.ray.shards import Verified
from replay_tf.actors.ray.upkeep import Upkeep
from replay_tf.actors.writers import Writer
from replay_tf.core.errors import ClosedError, ReplayError
from replay_tf.core.limiting.limiter import Limiter, LimiterCounters
from replay_tf.core.loading import SHARDED_KIND
from replay_tf.core.local_source import Member
from replay_tf.core.options import Options, require_same
from replay_tf.core.sampling import generators, output_pool, samplers
from replay_tf.core.sampling.plans import BatchPlan, planner
from replay_tf.core.snapshots.saving import (
    Body,
    Manifest,
    Part,
    Purpose,
    Reading,
    Restore,
    SavedState,
    count_in,
    require_kind,
)
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.stats import Stats
from replay_tf.core.steps.changes import Changes, checked_values
from replay_tf.core.threads.locks import new_lock

_FETCH_BYTES_A_SHARD = 1 << 23
_TIMEOUTS_A_PAUSE = 10  # A writer must outlast a learner that pauses to evaluate or to save.


class ShardedSource(Member):
    """A thread-safe buffer whose steps are in shards, and whose batches are built here.

    It samples as a `Buffer` does, but the kernels take samples from the queues of a `Prefetcher`.
    """

    gate: QueueGate

    def __init__(
        self,
        options: Options,
        num_shards: int,
        prefetch: int,
        timeout: float,
        ray_options: Mapping[str, object],
    ) -> None:
        self.options = options
        self.layout = options.layout
        self.is_prioritized = options.is_prioritized
        self.directory = options.directory
        self.plan = planner(self.layout)
        self.changes = Changes(self.layout)
        self.limiter = Limiter(options.rate_limiter, options.capacity, options.num_streams)
        self.gate = gate = QueueGate(options.is_prioritized, generators.seeded_random(options.seed))
        self.remote_address = ctypes.addressof(gate.remote)
        self._link_buffers(is_mixture=False)
        self._portable_options = options.portable()
        self._is_closed = False
        self._snapshot_lock = new_lock()  # One save, clear or restore is under way at a time.
        # It holds each shard's page files in a thread's latest checkpoint, until its path is known.
        self._captured_files: dict[threading.Thread, list[list[str]]] = {}

        take_priorities = functools.partial(gate.exclusively, gate.new_priorities.take)
        self._group = ShardGroup(options, num_shards, timeout, ray_options, take_priorities)
        self.shards = self._group.shards
        self._prefetcher = Prefetcher(
            gate, self._group.draw, options.sampler, prefetch, _FETCH_BYTES_A_SHARD * num_shards
        )
        self._admission = Admission(self.shards, self.limiter, gate)
        self._upkeep = Upkeep(self._group, gate)
        weakref.finalize(self, self._admission.stop)
        weakref.finalize(self, self._upkeep.stop)

    def __reduce__(self) -> NoReturn:
        raise ReplayError(
            "a RayReplayBuffer cannot be copied or pickled, as its steps are in other processes: "
            "give those a writer(), or restore a checkpoint into a second buffer"
        )

    def writer(self, stream: int) -> Writer:
        stream = self.options.checked_stream(stream)
        own_stream, number = divmod(stream, len(self.shards))
        shard = self.shards[number]
        limiter_timeout = max(_TIMEOUTS_A_PAUSE * shard.timeout, self.limiter.settings.timeout)
        open_link = functools.partial(
            ShardLink, shard.handle, own_stream, shard.timeout, limiter_timeout
        )
        subscribe = functools.partial(ShardSubscription, shard.handle, shard.timeout)
        return Writer(self._portable_options, open_link, stream, subscribe)

    def publish(self, message: bytes) -> None:
        self.check_open()
        self._group.publish(message)

    def size(self) -> int:
        return sum(self._group.ask_all("size", otherwise=0))

    def size_for_limiter(self) -> int:
        return self._admission.size()

    def stats(self) -> Stats:
        parts = [part for part in self._group.ask_all("stats") if part]
        waits = self.limiter.counters
        return dataclasses.replace(
            Stats.total(parts, self.options.capacity, self.options.num_streams),
            steps_sampled=self.gate.counters.steps_sampled,  # The shards also count those ahead.
            add_wait_seconds=waits.add_wait_seconds,
            sample_wait_seconds=waits.sample_wait_seconds,
        )

    def check_open(self) -> None:
        if self._is_closed:
            raise ClosedError("the buffer is closed")

    def prepare_for_draw(self, plan: BatchPlan, items: int) -> bool:
        return self._prefetcher.refill(plan, items)

    def abandon_draw(self, plan: BatchPlan) -> None:
        if queue := self.gate.queues.get(plan.id):
            queue.is_abandoned = True

    def prepare_for_priorities(self, count: int) -> None:
        self.gate.new_priorities.make_room(count)

    def shortage(self, plan: BatchPlan) -> str | None:
        if plan.id in self.gate.queues:  # This saves calls in every wait for the rate limiter.
            return None
        return self._group.shortage(plan)

    def get(self, plan: BatchPlan, keys: ArrayLike) -> list[np.ndarray]:
        checked = samplers.checked_keys(keys)
        plan.checked_size(len(checked), least=0)
        selection = self._group.get(plan, checked)
        selection.headers["batch_number"] = self.gate.counters.batches_drawn
        selection.set_beta(self.options.sampler)
        return plan.build(selection)

    def update(self, keys: ArrayLike, values: dict[Leaf, ArrayLike]) -> None:
        flat_keys = samplers.checked_keys(keys, may_be_padding=True)
        arrays = checked_values(values, np.shape(keys), [self.layout])
        try:
            self._group.update(flat_keys, {leaf.path: array for leaf, array in arrays.items()})
        finally:
            self._prefetcher.discard()

    def clear(self) -> None:
        self._reset(RemoteShard.clear, self.limiter.counters._replace(inserts=0, samples=0))
        self.output_buffers.release()
        output_pool.release()

    def renew_snapshots(self) -> LimiterCounters:
        """Takes a snapshot of each shard, and returns what the rate limiter had counted by then.

        A shard that is down keeps its last snapshot, with a warning.
        """
        with self._snapshot_lock:
            for shard in self.shards:
                if self._is_closed and not shard.is_up:  # Nothing else watches for its return.
                    shard.check()
            with self._admission.lock:  # So the counts are those of exactly the saved steps.
                calls = self._group.call_all("begin_save")
                counted = self.limiter.counters
            for shard, call in zip(self.shards, calls):
                shard.renew_snapshot(call)
        return counted

    def get_state(self, purpose: Purpose = Purpose.COPY) -> SavedState:
        self._prefetcher.discard()  # So the next batch is the one that a restore would give.
        with self._snapshot_lock:
            counted = self.renew_snapshots()
            snapshots = [shard.snapshot for shard in self.shards]
        if self.directory:
            self._captured_files[threading.current_thread()] = [one.files for one in snapshots]
        manifest = {
            "kind": SHARDED_KIND,
            "num_streams": self.options.num_streams,
            "random": self.gate.exclusively(generators.random_state, self.gate.random),
            "batches_drawn": self.gate.counters.batches_drawn,
            "steps_sampled": self.gate.counters.steps_sampled,
            "rate_limiter": counted._asdict(),
            "shards": [one.size for one in snapshots],
        }
        return manifest, [Part(one.size, map(ray.get, one.parts)) for one in snapshots]

    def read_state(self, manifest: Manifest, body: Body) -> Reading[Restore]:
        require_kind(manifest, SHARDED_KIND)
        require_same("num_shards", len(self.shards), len(manifest["shards"]))
        require_same("num_streams", self.options.num_streams, manifest["num_streams"])
        random = generators.restored_random(manifest["random"])
        snapshots = [ShardSnapshot([], size, []) for size in manifest["shards"]]
        for snapshot in snapshots:
            for part in body.portions(snapshot.size, PART_BYTES, "a shard"):
                yield part
                snapshot.parts.append(ray.put(part))
        yield from body.verify_checksum()

        verified = self._verified(snapshots)
        saved = {  # In format 2 the shards did the counting, and there was no rate limiter.
            "batches_drawn": max(shard.batches_drawn for shard in verified),
            "steps_sampled": sum(shard.steps_sampled for shard in verified),
            "rate_limiter": LimiterCounters()._asdict(),
            **manifest,
        }
        counts = count_in(saved, "batches_drawn"), count_in(saved, "steps_sampled")
        counted = LimiterCounters.from_dict(saved["rate_limiter"])

        def set_draws() -> None:
            self.gate.counters.batches_drawn, self.gate.counters.steps_sampled = counts
            self.gate.random = random
            self.gate.set_queues({})

        def restore() -> None:
            self.gate.exclusively(set_draws)  # `_reset` drops what is drawn meanwhile.
            self._reset(lambda shard: shard.switch_to(snapshots[shard.number]), counted)

        return restore

    def note_save(self, prefix: str, thread: threading.Thread) -> None:
        for shard, files in zip(self.shards, self._captured_files.pop(thread, [])):
            if shard.retention:
                shard.retention.note_save(prefix, files, thread)

    def note_restore(self, prefix: str) -> None:
        for shard in self.shards:
            if shard.retention:
                shard.retention.note_restore(prefix, shard.snapshot.files)

    def close(self) -> None:
        """Ends sampling. The shards store the steps that wait, whatever the rate limiter says."""
        was_open, self._is_closed = not self._is_closed, True
        self.gate.memory.record.is_ended = True
        self.limiter.close()
        self._admission.stop()
        self._upkeep.stop()
        self._prefetcher.discard()
        self._admission.join()
        self._upkeep.join()
        self._prefetcher.join()
        self.output_buffers.release()
        output_pool.release()
        for shard in self.shards:
            shard.stop_watching()
            if shard.retention and ray.is_initialized():
                shard.retention.finish_save()
        if was_open and ray.is_initialized():
            self._group.ask_all("close")

    def _verified(self, snapshots: list[ShardSnapshot]) -> list[Verified]:
        """Has every shard load its snapshot beside its live steps, before any switches to it."""
        calls = [shard.call("verify", *one.parts) for shard, one in zip(self.shards, snapshots)]
        try:
            verified = read_each(RemoteShard.required_answer, zip(self.shards, calls))
        except BaseException:
            for shard in self.shards:
                shard.call("discard_verified")
            raise
        for shard, snapshot, answer in zip(self.shards, snapshots, verified):
            shard.note_run(answer.run)
            snapshot.files.extend(answer.files)
        return verified

    def _reset(
        self, begin: Callable[[RemoteShard], "ray.ObjectRef | None"], counted: LimiterCounters
    ) -> None:
        """Clears or restores every shard, and drops all that was drawn from its earlier steps."""
        with self._snapshot_lock, self._admission.lock:
            self._group.reset(begin)
            self.gate.exclusively(setattr, self.limiter, "counters", counted)
            self._admission.ask_for_sizes_anew()
        self._prefetcher.discard()
        self.limiter.wake()
