"""The learner's hold on one shard: its calls, its last snapshot, and its return after a death."""

import contextlib
import threading
import weakref
from typing import Any, NamedTuple

from replay_tf.actors.ray.shards import NotStarted, Resets, Shard, ray, require_ray, result_of
from replay_tf.actors.ray.transfers import Unpacker
from replay_tf.core.errors import ReplayError, ReplayTimeoutError, logger
from replay_tf.core.frames.disk.retention import Retention
from replay_tf.core.frames.disk.saves import Save, SaveStore
from replay_tf.core.options import Options

_WATCH_SECONDS = 0.5
PART_BYTES = 1 << 24


class _Baseline(NamedTuple):
    """What a shard returns to."""

    resets: Resets
    snapshot: list[tuple[Any, int]]  # Parts in Ray's object store, and their sizes.
    files: list[str]  # The page files that the snapshot refers to.


class RemoteShard:
    """A shard that is down may be dead, or only slow or out of reach, and then keeps its steps."""

    def __init__(
        self, number: int, options: Options, timeout: float, ray_options: dict, unpacker: Unpacker
    ) -> None:
        self.number, self.timeout, self.unpacker = number, timeout, unpacker
        ray_options = {**_placement(number), **ray_options, "max_restarts": -1}
        self.handle = ray.remote(Shard).options(**ray_options).remote(options)
        self.is_up = True
        self._baseline = _Baseline(Resets(), [], [])
        self._lock = threading.Lock()  # Keeps `is_up` and calls in step with the baseline.
        self._stop = threading.Event()
        self.retention: Retention | None = None
        if options.directory:
            records = _RemoteRecords(weakref.proxy(self))
            self.retention = Retention(records, options.directory, options.keep_saves)

    @property
    def files(self) -> list[str]:
        return self._baseline.files

    @property
    def snapshot(self) -> list[tuple[Any, int]]:
        return self._baseline.snapshot

    def call(self, method: str, *arguments: Any) -> Any:
        require_ray()
        return getattr(self.handle, method).remote(*arguments)

    def answer(self, reference: Any, otherwise: Any = None) -> Any:
        """A call's result, or `otherwise` if the shard has died or is stuck."""
        try:
            return result_of(reference, self.timeout)
        except (NotStarted, ReplayTimeoutError) as error:
            if self.is_up:
                self.is_up = False
                logger.warning(
                    "Shard %d is down (%s); sampling goes on without it. If it has died, it will "
                    "return from its last snapshot, without what was written since.",
                    self.number,
                    str(error) or "it was restarted",
                )
            return otherwise

    def insist(self, reference: Any) -> Any:
        """A call's result, for work that cannot go on without this shard."""
        try:
            return result_of(reference, self.timeout)
        except NotStarted as error:
            raise ReplayError(f"shard {self.number} is down; try again when it is back") from error

    def catch_up(self) -> Any:
        """Begins the call that starts the shard, or has it make up for the resets it missed."""
        resets, snapshot, _ = self._baseline
        return self.call("catch_up", resets, *(part for part, _ in snapshot))

    def clear(self) -> Any:
        """Begins the call that empties it. Should that be lost, it is emptied on its return."""
        with self._lock:
            restores, clears = self._baseline.resets
            self._baseline = _Baseline(Resets(restores, clears + 1), [], [])
            return self.catch_up()

    def switch_to(self, snapshot: list[tuple[Any, int]], files: list[str]) -> Any:
        """Begins the call that starts it from a snapshot that it has just verified."""
        with self._lock:
            restores, clears = self._baseline.resets
            self._baseline = _Baseline(Resets(restores + 1, clears), snapshot, files)
            self.is_up = True  # It has just answered, and takes this call before any draw.
            return self.call("start", self._baseline.resets)

    def take_snapshot(self, begun: Any) -> None:
        """Fetches what `begin_save` captured. If the shard is down, the snapshot before stands."""
        if begun is not None and (fetched := self._fetched(begun)):
            parts, files = fetched
            if self.retention:  # With the earlier files, which are needed if this call is lost.
                self.retention.pin(sorted({*self.files, *files}))
            if self.is_up:
                self._baseline = self._baseline._replace(snapshot=parts, files=files)
                return
        logger.warning(
            "Shard %d is down and gave no snapshot: a checkpoint saved now holds %s.",
            self.number,
            "its last one, which is stale" if self.snapshot else "none of its steps",
        )

    def watch(self) -> None:
        arguments = (weakref.ref(self), self._stop)
        self._watcher = threading.Thread(None, _watch, "replay_tf-shard", arguments, daemon=True)
        self._watcher.start()

    def close(self) -> None:
        """Stops watching. The shard itself goes with the last handle to it."""
        self._stop.set()
        self._watcher.join(self.timeout)

    def check(self) -> None:
        if self.is_up:
            with self._lock:
                call = self.call("probe", self._baseline.resets)
            self.answer(call)
            return
        resets = self._baseline.resets
        with contextlib.suppress(NotStarted, ReplayTimeoutError):
            result_of(self.catch_up(), self.timeout)
            with self._lock:
                if resets != self._baseline.resets:
                    return
                self.is_up = True
            logger.warning("Shard %d is back.", self.number)

    def _fetched(self, begun: Any) -> tuple[list[tuple[Any, int]], list[str]] | None:
        (size, files), parts = self.answer(begun, (None, [])), []
        if size is None:
            return None
        for _ in range(size // PART_BYTES + 1):
            data = self.answer(self.call("read", PART_BYTES))
            if data is None:
                return None
            # Put anew, so that it does not go down with the shard's machine.
            parts.append((ray.put(data), len(data)))
        return parts, files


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
        shard = self._shard
        return shard.answer(shard.call(method, *arguments)) if shard.is_up else None


def _placement(number: int) -> dict[str, Any]:
    """Puts shards on the nodes in turn, and leaves every CPU to the actors."""
    nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    in_turn = strategy(nodes[number % len(nodes)], soft=True)
    # Ray ignores the strategy of an actor that asks for no resource at all, and picks at random.
    return {"num_cpus": 0, "memory": 1 << 20, "scheduling_strategy": in_turn}


def _watch(reference: "weakref.ref[RemoteShard]", stop: threading.Event) -> None:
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
