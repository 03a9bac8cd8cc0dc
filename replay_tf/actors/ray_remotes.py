"""The learner's hold on one shard: its calls, its last snapshot, and its return after a death."""

import contextlib
import logging
import threading
import weakref
from typing import Any

from replay_tf.actors.ray_shards import Blueprint, NotStarted, Shard, ray, require_ray, result_of
from replay_tf.actors.transfers import Shelf
from replay_tf.core.errors import ReplayError, ReplayTimeoutError

_logger = logging.getLogger("replay_tf")
_WATCH_SECONDS = 0.5
PART_BYTES = 1 << 24


class RemoteShard:
    def __init__(
        self, number: int, blueprint: Blueprint, shelf: Shelf, timeout: float, options: dict
    ) -> None:
        self.number, self.streams, self.shelf = number, blueprint.streams, shelf
        self.timeout = timeout
        options = {**_placement(number), **options, "max_restarts": -1}
        self.handle = ray.remote(Shard).options(**options).remote(blueprint)
        self.is_up = True
        self.snapshot: list[tuple[Any, int]] = []  # Parts in Ray's object store, and their sizes.
        self._stop = threading.Event()

    def call(self, method: str, *arguments: Any) -> Any:
        require_ray()
        return getattr(self.handle, method).remote(*arguments)

    def answer(self, reference: Any, otherwise: Any = None) -> Any:
        """A call's result, or `otherwise` if the shard has died or is stuck."""
        try:
            return result_of(reference, self.timeout)
        except (NotStarted, ReplayTimeoutError):
            if self.is_up:
                self.is_up = False
                _logger.warning(
                    "Shard %d is down; sampling goes on without it. It will return from its last "
                    "snapshot, without the steps and priorities written since.",
                    self.number,
                )
            return otherwise

    def insist(self, reference: Any) -> Any:
        """A call's result, for work that cannot go on without this shard."""
        try:
            return result_of(reference, self.timeout)
        except NotStarted:
            raise ReplayError(f"shard {self.number} is down; try again when it is back") from None

    def take_snapshot(self, begun: Any) -> None:
        """Fetches what `begin_save` captured. If the shard dies, the snapshot before stands."""
        size, parts = self.answer(begun), []
        if size is None:
            return
        for _ in range(size // PART_BYTES + 1):
            data = self.answer(self.call("read", PART_BYTES))
            if data is None:
                return
            # Put anew, so that it does not go down with the shard's machine.
            parts.append((ray.put(data), len(data)))
        self.snapshot = parts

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
            self.answer(self.call("size"))
            return
        with contextlib.suppress(NotStarted, ReplayTimeoutError):
            result_of(self.call("revive", *(part for part, _ in self.snapshot)), self.timeout)
            self.is_up = True
            _logger.warning("Shard %d is back.", self.number)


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
                _logger.warning("Shard %d cannot be brought back: %r", shard.number, error)
        del shard
