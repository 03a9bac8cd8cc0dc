"""The learner's side of one shard: its calls, its last snapshot, and its return after a death."""

import contextlib
import dataclasses
import os
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from replay_tf.actors.ray.calls import NotStarted, ray, read_each, require_ray, result_of
from replay_tf.actors.ray.keys import ShardKeys
from replay_tf.actors.ray.shards import Published, Resets, Shard
from replay_tf.core.errors import ReplayError, ReplayTimeoutError, logger
from replay_tf.core.frames.disk.retention import Retention
from replay_tf.core.frames.disk.saves import Save, SaveStore
from replay_tf.core.options import Options

_WATCH_SECONDS = 0.5
PART_BYTES = 1 << 24


class ShardSnapshot(NamedTuple):
    """The steps that a shard returns to after a death."""

    parts: list[ray.ObjectRef]  # They lie in Ray's object store.
    size: int
    files: list[str]  # These are the page files that it refers to.


_NO_SNAPSHOT = ShardSnapshot([], 0, [])


class RemoteShard:
    """A shard as the learner sees it.

    One that is down may be dead, or only slow or out of reach, and then it keeps its steps. A
    thread watches for both its going and its return.
    """

    def __init__(
        self,
        number: int,
        num_shards: int,
        whole: Options,
        timeout: float,
        ray_options: Mapping[str, object],
    ) -> None:
        self.number = number
        self.timeout = timeout
        options = _options_of_shard(whole, number, num_shards)
        keys = ShardKeys(number, num_shards, whole.num_streams)
        holds_steps = bool(whole.rate_limiter and whole.rate_limiter.samples_per_insert)
        ray_options = {**_placement(number), **ray_options, "max_restarts": -1}
        self.handle = ray.remote(Shard).options(**ray_options).remote(options, keys, holds_steps)
        self.is_up = True
        self.snapshot = _NO_SNAPSHOT
        self._resets = Resets()
        self._published: Published | None = None
        self._next_run = 0  # All the keys that have been handed out are of earlier runs.
        # It keeps `is_up` and the order of calls in step with the snapshot and the resets.
        self._lock = threading.RLock()
        self.retention: Retention | None = None
        if options.directory:
            records = _RemoteRecords(weakref.proxy(self))
            self.retention = Retention(records, options.directory, options.keep_saves)

    def call(self, method: str, *arguments: object) -> ray.ObjectRef:
        """Begins a call of one of `Shard`'s methods."""
        require_ray()
        return getattr(self.handle, method).remote(*arguments)

    def call_if_up(self, method: str, *arguments: object) -> "ray.ObjectRef | None":
        return self.call(method, *arguments) if self.is_up else None

    def answer(
        self, call: "ray.ObjectRef | None", otherwise: object = None, waited: float = 0.0
    ) -> Any:
        """Returns a call's result, or `otherwise` if there was no call or the shard is down."""
        try:
            return otherwise if call is None else result_of(call, self.timeout, waited)
        except (NotStarted, ReplayTimeoutError) as error:
            self.mark_down(error)
            return otherwise

    def mark_down(self, error: NotStarted | ReplayTimeoutError) -> None:
        """Leaves the shard out from now on, until its watcher finds it again."""
        if self.is_up:
            self.is_up = False
            logger.warning(
                "Shard %d is down (%s); sampling goes on without it. If it has died, it will "
                "return from its last snapshot, without what was written since.",
                self.number,
                str(error) or "it was restarted",
            )

    def required_answer(self, call: ray.ObjectRef) -> Any:
        """Returns a call's result, for work that cannot go on without this shard."""
        try:
            return result_of(call, self.timeout)
        except NotStarted as error:
            raise ReplayError(f"shard {self.number} is down; try again when it is back") from error

    def catch_up(self) -> ray.ObjectRef:
        """Begins the call that starts the shard, or has it make up for the resets it missed."""
        with self._lock:
            self.call("publish", self._published)
            return self.call("catch_up", self._resets, self._next_run, *self.snapshot.parts)

    def publish(self, published: Published) -> "ray.ObjectRef | None":
        """Begins the call that hands it over. A shard that is down gets it on its return."""
        with self._lock:
            self._published = published
            return self.call_if_up("publish", published)

    def note_run(self, number: int) -> None:
        """Learns of a run of the shard, which must come before any of its keys is handed out."""
        self._next_run = max(self._next_run, number + 1)

    def clear(self) -> "ray.ObjectRef | None":
        """Begins the call that empties the shard. If it is down, it is emptied on its return."""
        with self._lock:
            resets = self._resets._replace(clears=self._resets.clears + 1)
            self.snapshot, self._resets = _NO_SNAPSHOT, resets  # They must change together.
            return self.call_if_up("clear", resets)

    def switch_to(self, snapshot: ShardSnapshot) -> ray.ObjectRef:
        """Begins the call that starts the shard from a snapshot that it has just verified."""
        with self._lock:
            resets = self._resets._replace(restores=self._resets.restores + 1)
            self.snapshot, self._resets = snapshot, resets  # They must change together.
            self._mark_up()  # It has just answered, and takes this call before any draw.
            return self.call("start", resets)

    def renew_snapshot(self, begin_save: "ray.ObjectRef | None") -> None:
        """Fetches what that call has captured. If the shard is down, its last snapshot stands."""
        if snapshot := self._fetched_snapshot(begin_save):
            if self.retention:  # The earlier files are still needed if this call is lost.
                self.retention.pin(sorted({*self.snapshot.files, *snapshot.files}))
            if self.is_up:
                self.snapshot = snapshot
                return
        logger.warning(
            "Shard %d is down and gave no snapshot: a checkpoint saved now holds %s.",
            self.number,
            "its last one, which is stale" if self.snapshot.parts else "none of its steps",
        )

    def start_watching(self) -> None:
        self._stop = threading.Event()
        self._watcher = threading.Thread(
            target=_watch, args=(weakref.ref(self), self._stop), name="replay_tf-shard", daemon=True
        )
        self._watcher.start()

    def stop_watching(self) -> None:
        """Ends the thread. The shard itself goes with the last handle to it."""
        self._stop.set()
        self._watcher.join(self.timeout)

    def check(self) -> None:
        """Finds out whether a shard that is up has gone, or tries to bring back one that has."""
        if self.is_up:
            with self._lock:
                call = self.call("probe", self._resets)
            self.answer(call)
            return
        resets = self._resets
        with contextlib.suppress(NotStarted, ReplayTimeoutError):
            self.note_run(result_of(self.catch_up(), self.timeout))
            with self._lock:
                if resets != self._resets:  # It has fallen behind again.
                    return
                self._mark_up()
            logger.warning("Shard %d is back.", self.number)

    def _mark_up(self) -> None:
        """Counts the shard in again. The caller holds the lock."""
        self.call("publish", self._published)
        self.is_up = True

    def _fetched_snapshot(self, begin_save: "ray.ObjectRef | None") -> ShardSnapshot | None:
        size, files = self.answer(begin_save, otherwise=(None, []))
        if size is None:
            return None
        parts = []
        for _ in range(size // PART_BYTES + 1):
            data = self.answer(self.call("read", PART_BYTES))
            if data is None:
                return None
            parts.append(ray.put(data))  # This copy does not go down with the shard's machine.
        return ShardSnapshot(parts, size, files)


def answers_of(
    calls: Iterable[tuple[RemoteShard, "ray.ObjectRef | None"]], otherwise: object = None
) -> list:
    """Returns each shard's `answer`. Several shards that hang take one timeout together."""
    began_at = time.monotonic()

    def answer(shard: RemoteShard, call: "ray.ObjectRef | None") -> object:
        return shard.answer(call, otherwise, waited=time.monotonic() - began_at)

    return read_each(answer, calls)


class _RemoteRecords(SaveStore):
    """The records in a shard's directory. New ones wait here while the shard is down."""

    def __init__(self, shard: RemoteShard) -> None:
        self._shard = shard
        self._unsent: list[Save] = []

    def saves(self) -> list[Save]:
        self._send()
        return self._ask("saves") or []

    def record(self, save: Save) -> None:
        self._unsent.append(save)
        self._send()

    def drop(self, names: list[str]) -> None:
        self._ask("drop", names)

    def _send(self) -> None:
        while self._unsent and self._ask("record", self._unsent[0]):
            del self._unsent[0]

    def _ask(self, method: str, *arguments: object) -> Any:
        return self._shard.answer(self._shard.call_if_up(method, *arguments))


def _options_of_shard(whole: Options, number: int, num_shards: int) -> Options:
    """Returns the options of one shard, which has its streams' part of the limits."""
    streams = len(range(number, whole.num_streams, num_shards))
    return dataclasses.replace(
        whole.portable(),
        capacity=streams * whole.stream_capacity,
        num_streams=streams,
        max_bytes=whole.max_bytes * streams // whole.num_streams if whole.max_bytes else None,
        directory=os.path.join(whole.directory, f"shard-{number}") if whole.directory else None,
        keep_saves=whole.keep_saves,
    )


def _placement(number: int) -> dict[str, object]:
    """Returns Ray's options that put shards on the nodes in turn, and take no CPU from actors."""
    nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    in_turn = strategy(nodes[number % len(nodes)], soft=True)
    # Ray ignores the strategy of an actor that asks for no resource at all, and picks at random.
    return {"num_cpus": 0, "memory": 1 << 20, "scheduling_strategy": in_turn}


def _watch(reference: "weakref.ref[RemoteShard]", stop: threading.Event) -> None:
    """Checks a shard now and then. In between it holds no reference, so the shard can be freed."""
    while not stop.wait(_WATCH_SECONDS) and ray.is_initialized():
        shard = reference()
        if shard is None:
            return
        try:
            shard.check()
        except Exception as error:
            if ray.is_initialized():
                logger.warning("Shard %d cannot be brought back: %r", shard.number, error)
        del shard
