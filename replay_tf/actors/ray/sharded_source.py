"""Sampling across shards, and saving and restoring them together."""

import collections
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.actors.ray.calls import ray, require_ray
from replay_tf.actors.ray.links import ShardLink, ShardSubscription
from replay_tf.actors.ray.remotes import PART_BYTES, RemoteShard, ShardSnapshot
from replay_tf.actors.ray.shards import Draw
from replay_tf.actors.transfers import Unpacker
from replay_tf.actors.writers import Writer
from replay_tf.core.codecs.codec import Dictionary
from replay_tf.core.errors import (
    ClosedError,
    InvalidArgumentError,
    NotEnoughDataError,
    ReplayError,
    not_on_ray,
)
from replay_tf.core.interfaces import StoredSource
from replay_tf.core.loading import SHARDED_KIND
from replay_tf.core.options import Options, require_prioritized, require_same
from replay_tf.core.sampling import generators, samplers
from replay_tf.core.sampling.output_buffers import (
    Allocate,
    OutputBufferPool,
    RecurringOutputBuffers,
)
from replay_tf.core.sampling.plans import BatchPlan, planner
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.sampling.views.base import View
from replay_tf.core.snapshots.saving import (
    Body,
    Manifest,
    Part,
    Purpose,
    Reading,
    Restore,
    SavedState,
    require_kind,
)
from replay_tf.core.stats import Stats
from replay_tf.core.steps.keys import key_of, stream_and_position

_REQUESTS_IN_FLIGHT = 3


class _Request(NamedTuple):
    """A batch that the shards have been asked for."""

    owners: np.ndarray  # For each item, this is the number of the shard that was asked for it.
    shares: np.ndarray | None  # These were the shards' chances. With None, no draw was made.
    calls: list["ray.ObjectRef | None"]
    dictionaries: list[dict[str, Dictionary]]  # Each shard was told that these are here.
    generation: int


class ShardedSource(StoredSource):
    """The thread-safe core of a `RayReplayBuffer`. Stream s belongs to shard s % num_shards."""

    def __init__(
        self, options: Options, num_shards: int, timeout: float, ray_options: Mapping[str, object]
    ) -> None:
        self.options = options
        self.layout = options.layout
        self.is_prioritized = options.is_prioritized
        self.directory = options.directory
        self.plan = functools.partial(_portable_plan, planner(self.layout))
        self._portable_options = options.portable()
        self._output_buffers = RecurringOutputBuffers()
        self._random = generators.seeded_random(options.seed)
        self._lock = threading.RLock()  # It also guards the unpackers.
        self._unpackers = [Unpacker(options.codecs, num_shards) for _ in range(num_shards)]
        self._generation = 0  # Each clear or restore begins a new one.
        self._top_priority = 0.0
        self._is_closed = False
        # It holds each shard's page files in a thread's latest checkpoint, until its path is known.
        self._captured_files: dict[threading.Thread, list[list[str]]] = {}
        self._stream_counts = np.bincount(np.arange(options.num_streams) % num_shards)
        require_ray()
        shard_options = [self._options_of_shard(number) for number in range(num_shards)]
        self.shards = [
            RemoteShard(number, own, timeout, ray_options)
            for number, own in enumerate(shard_options)
        ]
        try:
            for shard, call in [(shard, shard.catch_up()) for shard in self.shards]:
                shard.required_answer(call)
        except BaseException:
            self._call_all("release")  # The error's traceback keeps the shards alive.
            raise
        for shard in self.shards:
            shard.start_watching()

    def writer(self, stream: int) -> Writer:
        stream = self.options.checked_stream(stream)
        own_stream, number = divmod(stream, len(self.shards))
        shard = self.shards[number]
        open_link = functools.partial(
            ShardLink, shard.handle, own_stream, shard.timeout, shard.timeout
        )
        subscribe = functools.partial(ShardSubscription, shard.handle, shard.timeout)
        return Writer(self._portable_options, open_link, stream, subscribe)

    def size(self) -> int:
        return sum(self._ask_all("size", otherwise=0))

    def stats(self) -> Stats:
        parts = [part for part in self._ask_all("stats") if part]
        return Stats.total(parts, self.options.capacity, self.options.num_streams)

    def sample(
        self, plan: BatchPlan, count: int, allocate: Allocate | None = None
    ) -> list[np.ndarray]:
        for _ in range(len(self.shards) + 2):  # Each failure takes a shard out of the draw.
            selection, _ = self._receive(self._draw(plan, count, self._total_weights(plan)))
            if selection:
                return plan.build(selection, allocate or self._output_buffers)
        raise ReplayError("the shards keep dying, or being emptied, while a batch is drawn")

    @staticmethod
    def batch_sampler(plan: BatchPlan, count: int) -> Callable[["ShardedSource"], list]:
        """Returns a sampler that keeps requests in flight, shared out by the latest weights."""
        output_buffers = OutputBufferPool()
        requests: collections.deque[_Request] = collections.deque()
        lock = threading.Lock()

        def sample(source: ShardedSource) -> list[np.ndarray]:
            with lock:
                if not requests:
                    requests.append(source._draw(plan, count, source._total_weights(plan)))
                selection, total_weights = source._receive(requests.popleft())
                if selection is None:
                    requests.clear()
                    return source.sample(plan, count, output_buffers)
                while len(requests) < _REQUESTS_IN_FLIGHT:
                    requests.append(source._draw(plan, count, total_weights))
            return plan.build(selection, output_buffers)

        return sample

    def get(self, plan: BatchPlan, keys: ArrayLike) -> list[np.ndarray]:
        owners, own_keys = self._split_keys(keys)
        plan.checked_size(len(owners))
        selection, _ = self._receive(self._request("get", plan, owners, own_keys, shares=None))
        if selection is None:
            raise InvalidArgumentError("some of the keys belong to a shard that is down")
        return plan.build(selection)

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> None:
        """Sends the priorities without waiting, since a shard takes our calls in order."""
        require_prioritized(self.is_prioritized, "update_priorities")
        owners, own_keys = self._split_keys(keys)
        checked = samplers.checked_priorities(priorities, len(owners))
        self._top_priority = top = float(checked.max(initial=self._top_priority))
        for shard in self.shards:
            is_own = owners == shard.number
            if shard.is_up or is_own.any():  # One that is only slow still has these steps.
                shard.call("update_priorities", own_keys[is_own], checked[is_own], top)

    def clear(self) -> None:
        self._output_buffers.release()
        self._reset_shards(RemoteShard.clear)

    def renew_snapshots(self) -> None:
        """Takes a snapshot of each shard. One that is down keeps its last, with a warning."""
        with self._lock:
            for shard in self.shards:
                if self._is_closed and not shard.is_up:  # Nothing else watches for its return.
                    shard.check()
            for shard, call in zip(self.shards, self._call_all("begin_save")):
                shard.renew_snapshot(call)

    def get_state(self, purpose: Purpose = Purpose.COPY) -> SavedState:
        with self._lock:
            self.renew_snapshots()
            snapshots = [shard.snapshot for shard in self.shards]
        if self.directory:
            self._captured_files[threading.current_thread()] = [one.files for one in snapshots]
        manifest = {
            "kind": SHARDED_KIND,
            "num_streams": self.options.num_streams,
            "random": generators.random_state(self._random),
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

        # Every shard loads its snapshot beside its live steps before any of them switches to it.
        calls = [shard.call("verify", *one.parts) for shard, one in zip(self.shards, snapshots)]
        try:
            for shard, snapshot, call in zip(self.shards, snapshots, calls):
                snapshot.files.extend(shard.required_answer(call))
        except BaseException:
            for shard in self.shards:
                shard.call("discard_verified")
            raise

        def restore() -> None:
            with self._lock:
                self._random = random
                self._reset_shards(lambda shard: shard.switch_to(snapshots[shard.number]))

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
        self._is_closed = True
        self._output_buffers.release()
        for shard in self.shards:
            shard.stop_watching()
            if shard.retention and ray.is_initialized():
                shard.retention.finish_save()
        if self.directory and ray.is_initialized():
            self._ask_all("release")

    def _total_weights(self, plan: BatchPlan) -> np.ndarray:
        """Asks each shard for the total weight of the view's starts, and raises if all are 0."""
        self._check_open()
        total_weights = np.array(self._ask_all("total_weight", plan.view, otherwise=0.0))
        if not total_weights.any():
            shortages = self._ask_all("shortage", plan.view, otherwise="it is down")
            reasons = "; ".join(f"shard {number}: {text}" for number, text in enumerate(shortages))
            raise NotEnoughDataError(f"cannot sample {plan.view}: {reasons}")
        return total_weights

    def _draw(self, plan: BatchPlan, count: int, total_weights: np.ndarray) -> _Request:
        """Asks each shard for the part of a batch that falls in its share of the weight."""
        self._check_open()
        shares = total_weights / total_weights.sum()
        ends = np.cumsum(shares)
        last = np.flatnonzero(shares)[-1]  # Rounding may leave a fraction beyond its end.
        with self._lock:
            fractions = samplers.draw_fractions(self.options.sampler, self._random, count)
            owners = np.minimum(np.searchsorted(ends, fractions, "right"), last)
            own_fractions = np.clip((fractions - (ends - shares)[owners]) / shares[owners], 0, 1)
            return self._request("draw", plan, owners, own_fractions, shares)

    def _request(
        self,
        method: str,
        plan: BatchPlan,
        owners: np.ndarray,
        values: np.ndarray,
        shares: np.ndarray | None,
    ) -> _Request:
        """Calls `draw` or `get` on each shard that is up, with the fractions or keys it owns."""
        with self._lock:
            dictionaries = [dict(unpacker.dictionaries) for unpacker in self._unpackers]
            calls = []
            for shard, held in zip(self.shards, dictionaries):
                known = {id: dictionary.count for id, dictionary in held.items()}
                own_values = values[owners == shard.number]
                calls.append(shard.call_if_up(method, plan.view, own_values, known))
            return _Request(owners, shares, calls, dictionaries, self._generation)

    def _receive(self, request: _Request) -> tuple[Selection | None, np.ndarray]:
        """Returns the selection, or None if a part is missing or stale, and the shards' weights."""
        total_weights = np.zeros(len(self.shards))
        parts: list[Selection] = []
        for number, shard in enumerate(self.shards):
            total_weights[number], packed = shard.answer(request.calls[number], Draw(0.0))
            if packed:
                with self._lock:
                    held = request.dictionaries[number]
                    parts.append(self._unpackers[number].unpack(packed, held))
        owners = request.owners
        is_complete = sum(part.count for part in parts) >= len(owners)
        if not is_complete or request.generation != self._generation:
            return None, total_weights

        selection = Selection.merged(parts, np.argsort(owners, kind="stable"))
        headers = selection.headers
        own_streams, positions = stream_and_position(headers["key"], self._stream_counts[owners])
        streams = own_streams * len(self.shards) + owners
        headers["key"] = key_of(streams, positions, self.options.num_streams)
        headers["num_streams"] = self.options.num_streams
        shares = request.shares
        if shares is None:
            shares = total_weights / (total_weights.sum() or 1)
        headers["probability"] *= shares[owners]
        headers["relative_probability"] = headers["probability"]
        selection.set_beta(self.options.sampler)
        return selection, total_weights

    def _split_keys(self, keys: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Checks keys, and returns each one's shard and what that shard calls it."""
        checked = samplers.checked_keys(keys)
        streams, positions = stream_and_position(checked, self.options.num_streams)
        own_streams, owners = np.divmod(streams, len(self.shards))
        return owners, key_of(own_streams, positions, self._stream_counts[owners])

    def _call_all(self, method: str, *arguments: object) -> list["ray.ObjectRef | None"]:
        return [shard.call_if_up(method, *arguments) for shard in self.shards]

    def _ask_all(self, method: str, *arguments: object, otherwise: object = None) -> list:
        """Returns every shard's answer, or `otherwise` for one that is down."""
        calls = self._call_all(method, *arguments)
        return [shard.answer(call, otherwise) for shard, call in zip(self.shards, calls)]

    def _reset_shards(self, begin: Callable[[RemoteShard], ray.ObjectRef]) -> None:
        """Clears or restores every shard, and drops the batches that are in flight."""
        with self._lock:
            self._generation += 1
            self._top_priority = 0.0
            for shard, call in [(shard, begin(shard)) for shard in self.shards]:
                if shard.is_up:
                    shard.answer(call)

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError("the buffer is closed")

    def _options_of_shard(self, number: int) -> Options:
        whole = self._portable_options
        streams = int(self._stream_counts[number])
        max_bytes = whole.max_bytes * streams // whole.num_streams if whole.max_bytes else None
        return dataclasses.replace(
            whole,
            capacity=streams * whole.stream_capacity,
            num_streams=streams,
            max_bytes=max_bytes,
            directory=os.path.join(self.directory, f"shard-{number}") if self.directory else None,
            keep_saves=self.options.keep_saves,
        )


def _portable_plan(plan_of: Callable[[View | None], BatchPlan], view: View | None) -> BatchPlan:
    if not getattr(view, "is_portable", True):
        raise not_on_ray(type(view).__name__)
    return plan_of(view)
