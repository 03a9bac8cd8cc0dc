"""Sampling across shards, and saving and restoring them together."""

import collections
import dataclasses
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_tf.actors.ray.remotes import PART_BYTES, RemoteShard
from replay_tf.actors.ray.shards import Draw, ShardRoute, ray, require_ray
from replay_tf.actors.ray.transfers import Unpacker
from replay_tf.actors.writers import Writer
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
from replay_tf.core.sampling import samplers
from replay_tf.core.sampling.output_buffers import (
    Allocate,
    OutputBufferPool,
    RecurringOutputBuffers,
)
from replay_tf.core.sampling.plans import BatchPlan, planner
from replay_tf.core.sampling.selection import Selection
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

_IN_FLIGHT = 3
_NO_DRAW = Draw(0.0, None)


@dataclasses.dataclass
class _Request:
    owners: np.ndarray  # For each item, the number of the shard that was asked for it.
    shares: np.ndarray | None  # The chance that each shard had. None: as its mass is now.
    calls: list[tuple[RemoteShard, Any, dict]]  # With the dictionaries that the shard was told of.
    epoch: int


class ShardedSource(StoredSource):
    """Stream s belongs to shard s % shards. Thread-safe."""

    def __init__(self, options: Options, shards: int, timeout: float, ray_options: dict) -> None:
        self.options, self.layout, self._portable = options, options.layout, options.portable()
        self.is_prioritized = options.is_prioritized
        self.plan = functools.partial(_portable_plan, planner(self.layout))
        self._output_buffers = RecurringOutputBuffers()
        self._random = samplers.seeded_random(options.seed)
        self._lock = threading.RLock()
        self._epoch = 0  # Batches in flight from before a clear or a restore are dropped.
        self._top_priority = 0.0
        self._is_closed = False
        self.directory = options.directory
        # Each shard's page files in a thread's latest checkpoint, until its path is known.
        self._captured_files: dict[threading.Thread, list[list[str]]] = {}
        self._stream_counts = np.bincount(np.arange(options.num_streams) % shards)
        require_ray()
        all_options = [*map(self._shard_options, range(shards))]
        self.shards = [
            RemoteShard(number, own, timeout, ray_options, Unpacker(options.codecs, shards))
            for number, own in enumerate(all_options)
        ]
        try:
            for shard, call in [(shard, shard.catch_up()) for shard in self.shards]:
                shard.insist(call)
        except BaseException:
            self._begin("release")  # The error's traceback keeps the shards alive.
            raise
        for shard in self.shards:
            shard.watch()

    def writer(self, stream: Any) -> Writer:
        stream = self.options.checked_stream(stream)
        own, number = divmod(stream, len(self.shards))
        shard = self.shards[number]
        return Writer(self._portable, ShardRoute(shard.handle, own, shard.timeout), stream)

    def size(self) -> int:
        return sum(self._ask("size", otherwise=0))

    def sample(
        self, plan: BatchPlan, count: int, allocate: Allocate | None = None
    ) -> list[np.ndarray]:
        for _ in range(len(self.shards) + 2):  # Each failure takes a shard out of the draw.
            selection, _ = self.collect(self.request(plan, count, self.masses(plan)))
            if selection:
                return plan.build(selection, allocate or self._output_buffers)
        raise ReplayError("the shards keep dying, or being emptied, while a batch is drawn")

    @staticmethod
    def batch_sampler(plan: BatchPlan, count: int) -> Callable[[Any], list]:
        return _Pipeline(plan, count)

    def masses(self, plan: BatchPlan) -> np.ndarray:
        self._check_open()
        masses = np.array(self._ask("total_weight", plan.view, otherwise=0.0))
        if not masses.any():
            lacks = self._ask("shortage", plan.view, otherwise="it is down")
            reasons = "; ".join(f"shard {number}: {lack}" for number, lack in enumerate(lacks))
            raise NotEnoughDataError(f"cannot sample {plan.view}: {reasons}")
        return masses

    def request(self, plan: BatchPlan, count: int, masses: np.ndarray) -> _Request:
        """Asks each shard for the part of a batch that falls in its share of `masses`."""
        self._check_open()
        shares = masses / masses.sum()
        ends = np.cumsum(shares)
        with self._lock:
            fractions = samplers.draw_fractions(self.options.sampler, self._random, count)
            last = np.flatnonzero(shares)[-1]
            owners = np.minimum(np.searchsorted(ends, fractions, "right"), last)
            within = np.clip((fractions - (ends - shares)[owners]) / shares[owners], 0, 1)
            return _Request(owners, shares, self._calls("draw", plan, owners, within), self._epoch)

    def collect(self, request: _Request) -> tuple[Selection | None, np.ndarray]:
        """The selection, unless a shard could not give its part, and each shard's mass."""
        masses, owners = np.zeros(len(self.shards)), request.owners
        parts: list[Selection] = []
        for shard, call, lent in request.calls:
            masses[shard.number], packed = shard.answer(call, _NO_DRAW)
            if packed:
                with self._lock:
                    parts.append(shard.unpacker.unpack(packed, lent))
        if sum(part.count for part in parts) < len(owners) or request.epoch != self._epoch:
            return None, masses
        places, streams = np.argsort(owners, kind="stable"), self.options.num_streams
        selection = Selection.merged(parts, places)
        headers = selection.headers
        own, positions = stream_and_position(headers["key"], self._stream_counts[owners])
        headers["key"] = key_of(own * len(self.shards) + owners, positions, streams)
        headers["num_streams"] = streams
        if request.shares is None:
            headers["probability"] /= masses.sum() or 1
        else:
            headers["probability"] *= request.shares[owners] / masses[owners]
        headers["boost"] = headers["probability"]
        selection.weigh_by(self.options.sampler)
        return selection, masses

    def get(self, plan: BatchPlan, keys: Any) -> list[np.ndarray]:
        owners, own_keys = self._routed(samplers.checked_keys(keys))
        plan.checked_size(len(owners))
        with self._lock:
            calls = self._calls("get", plan, owners, own_keys)
            request = _Request(owners, None, calls, self._epoch)
        selection, _ = self.collect(request)
        if selection is None:
            raise InvalidArgumentError("some of the keys belong to a shard that is down")
        return plan.build(selection)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Does not wait: a shard takes this process's calls in order."""
        require_prioritized(self.is_prioritized, "update_priorities")
        owners, own_keys = self._routed(samplers.checked_keys(keys))
        priorities = samplers.checked_priorities(priorities, len(owners))
        self._top_priority = top = float(priorities.max(initial=self._top_priority))
        for shard in self.shards:
            own = owners == shard.number
            if shard.is_up or own.any():  # One that is only slow still has these steps.
                shard.call("update_priorities", own_keys[own], priorities[own], top)

    def stats(self) -> Stats:
        parts = [part for part in self._ask("stats") if part]
        return Stats.total(parts, self.options.capacity, self.options.num_streams)

    def clear(self) -> None:
        self._output_buffers.release()
        with self._lock:
            self._forget()
            self._await([shard.clear() for shard in self.shards])

    def renew_snapshots(self) -> list[list]:
        """Each shard's snapshot: a new one or, with a warning, its last."""
        with self._lock:
            for shard in self.shards:
                if self._is_closed and not shard.is_up:  # Nothing else watches for its return.
                    shard.check()
            for shard, begun in zip(self.shards, self._begin("begin_save")):
                shard.take_snapshot(begun)
            return [shard.snapshot for shard in self.shards]

    def get_state(self, purpose: Purpose = Purpose.COPY) -> SavedState:
        with self._lock:
            snapshots = self.renew_snapshots()
            if self.directory:
                files = [shard.files for shard in self.shards]
                self._captured_files[threading.current_thread()] = files
        parts = [
            Part(sum(size for _, size in snapshot), (ray.get(part) for part, _ in snapshot))
            for snapshot in snapshots
        ]
        manifest = {"kind": SHARDED_KIND, "num_streams": self.options.num_streams}
        manifest["random"] = samplers.random_state(self._random)
        return {**manifest, "shards": [part.size for part in parts]}, parts

    def read_state(self, manifest: Manifest, body: Body) -> Reading[Restore]:
        require_kind(manifest, SHARDED_KIND)
        require_same("num_shards", len(self.shards), len(manifest["shards"]))
        require_same("num_streams", self.options.num_streams, manifest["num_streams"])
        random = samplers.restored_random(manifest["random"])
        snapshots: list[list] = [[] for _ in self.shards]
        for snapshot, size in zip(snapshots, manifest["shards"]):
            for part in body.portions(size, PART_BYTES, "a shard"):
                yield part
                snapshot.append((ray.put(part), len(part)))
        yield from body.verify_checksum()
        return self._verified(snapshots, random)

    def note_save(self, prefix: str, thread: threading.Thread) -> None:
        for shard, files in zip(self.shards, self._captured_files.pop(thread, [])):
            if shard.retention:
                shard.retention.note_save(prefix, files, thread)

    def note_restore(self, prefix: str) -> None:
        for shard in self.shards:
            if shard.retention:
                shard.retention.note_restore(prefix, shard.files)

    def close(self) -> None:
        self._is_closed = True
        self._output_buffers.release()
        for shard in self.shards:
            shard.close()
        if self.options.directory and ray.is_initialized():
            for shard in self.shards:
                if shard.retention:
                    shard.retention.finish_save()
            self._ask("release")

    def _ask(self, method: str, *arguments: Any, otherwise: Any = None) -> list:
        """Every shard's answer, or `otherwise` for one that is down."""
        return [
            otherwise if call is None else shard.answer(call, otherwise)
            for shard, call in zip(self.shards, self._begin(method, *arguments))
        ]

    def _begin(self, method: str, *arguments: Any) -> list:
        return [shard.call(method, *arguments) if shard.is_up else None for shard in self.shards]

    def _verified(self, snapshots: list[list], random: np.random.Generator) -> Callable[[], None]:
        """Has every shard load its part, and only then lets any of them switch to it."""
        calls = [
            shard.call("verify", *(part for part, _ in snapshot))
            for shard, snapshot in zip(self.shards, snapshots)
        ]
        try:
            files = [shard.insist(call) for shard, call in zip(self.shards, calls)]
        except BaseException:
            for shard in self.shards:
                shard.call("discard")
            raise
        return functools.partial(self._switch_to, snapshots, files, random)

    def _switch_to(
        self, snapshots: list[list], files: list[list[str]], random: np.random.Generator
    ) -> None:
        """Completes a restore, once each shard has verified its snapshot."""
        with self._lock:
            self._forget()
            self._random = random
            self._await(list(map(RemoteShard.switch_to, self.shards, snapshots, files)))

    def _forget(self) -> None:
        self._epoch += 1
        self._top_priority = 0.0

    def _await(self, calls: list) -> None:
        for shard, call in zip(self.shards, calls):
            if shard.is_up:
                shard.answer(call)

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError("the buffer is closed")

    def _shard_options(self, number: int) -> Options:
        whole, streams = self._portable, int(self._stream_counts[number])
        if directory := self.options.directory:
            own = os.path.join(directory, f"shard-{number}")
            whole = dataclasses.replace(whole, directory=own, keep_saves=self.options.keep_saves)
        budget = whole.max_bytes and whole.max_bytes * streams // whole.num_streams
        capacity = streams * whole.stream_capacity
        return dataclasses.replace(whole, capacity=capacity, num_streams=streams, max_bytes=budget)

    def _calls(self, method: str, plan: BatchPlan, owners: np.ndarray, values: np.ndarray) -> list:
        calls = []
        for shard in self.shards:
            if shard.is_up:
                lent = shard.unpacker.lend()
                known = {id: dictionary.count for id, dictionary in lent.items()}
                own = values[owners == shard.number]
                calls.append((shard, shard.call(method, plan.view, own, known), lent))
        return calls

    def _routed(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each key's shard, and what that shard calls it."""
        streams, positions = stream_and_position(keys, self.options.num_streams)
        own, owners = np.divmod(streams, len(self.shards))
        return owners, key_of(own, positions, self._stream_counts[owners])


def _portable_plan(plan_of: Callable[[Any], BatchPlan], view: Any) -> BatchPlan:
    if not getattr(view, "is_portable", True):
        raise not_on_ray(type(view).__name__)
    return plan_of(view)


class _Pipeline:
    """Keeps requests in flight, each shared out by the masses that came with the latest answer."""

    def __init__(self, plan: BatchPlan, count: int) -> None:
        self._plan, self._count, self._output_buffers = plan, count, OutputBufferPool()
        self._requests: collections.deque[_Request] = collections.deque()
        self._lock = threading.Lock()

    def __call__(self, core: ShardedSource) -> list[np.ndarray]:
        plan, count = self._plan, self._count
        with self._lock:
            if not self._requests:
                self._requests.append(core.request(plan, count, core.masses(plan)))
            selection, masses = core.collect(self._requests.popleft())
            if selection is None:
                self._requests.clear()
                return core.sample(plan, count, self._output_buffers)
            while len(self._requests) < _IN_FLIGHT:
                self._requests.append(core.request(plan, count, masses))
        return plan.build(selection, self._output_buffers)
