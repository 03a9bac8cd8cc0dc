"""Sampling across shards, with the methods that `Buffer` has for it."""

import collections
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_tf.actors.ray.remotes import RemoteShard
from replay_tf.actors.ray.shards import Blueprint, Draw, ShardRoute, require_ray
from replay_tf.actors.ray.transfers import Shelf, merged
from replay_tf.actors.writers import Format, Writer
from replay_tf.core.compression.codec import CodecSet
from replay_tf.core.errors import ClosedError, InvalidArgumentError, NotEnoughDataError, ReplayError
from replay_tf.core.sampling import samplers
from replay_tf.core.sampling.plans import Recipe, Recipes, Selection
from replay_tf.core.sampling.samplers import Prioritized, Sampler
from replay_tf.core.sampling.slabs import SlabPool, fresh_slab
from replay_tf.core.state import Stats
from replay_tf.core.store.staging import PRIORITY_BYTES
from replay_tf.core.store.step_store import Shape
from replay_tf.core.support import limits

_IN_FLIGHT = 3
_NO_DRAW = Draw(0.0, None)


@dataclasses.dataclass
class _Request:
    owners: np.ndarray  # For each item, the number of the shard that was asked for it.
    shares: np.ndarray | None  # The chance that each shard had. None: as its mass is now.
    calls: list[tuple[RemoteShard, Any, dict]]  # With the books that the shard was told of.
    epoch: int


class ShardedCore:
    """Stream s belongs to shard s % shards. Thread-safe."""

    throttle = None

    def __init__(
        self,
        shape: Shape,
        shards: int,
        sampler: Sampler,
        codec: Any,
        seed: Any,
        timeout: float,
        options: dict,
    ) -> None:
        self.shape, self.layout = shape, shape.layout
        self.sampler = samplers.checked_sampler(sampler)
        self.is_prioritized = isinstance(sampler, Prioritized)
        self.recipe = Recipes(
            self.layout, self.layout.row_bytes + PRIORITY_BYTES * self.is_prioritized
        )
        self.random = samplers.seeded_random(seed)
        self.lock = threading.RLock()
        self.epoch = 0  # Batches in flight from before a clear or a restore are dropped.
        self._format = Format.of(self.layout, codec, self.is_prioritized)
        self._top_priority = 0.0
        self._is_closed = False
        codecs = CodecSet(codec)
        require_ray()
        self.shards = [
            RemoteShard(
                number, self._blueprint(number, shards), Shelf(codecs, shards), timeout, options
            )
            for number in range(shards)
        ]
        for shard, call in [(shard, shard.catch_up()) for shard in self.shards]:
            shard.insist(call)
        for shard in self.shards:
            shard.watch()

    def writer(self, stream: Any) -> Writer:
        stream = limits.whole_number("stream", stream, 0, self.shape.streams - 1)
        own, number = divmod(stream, len(self.shards))
        shard = self.shards[number]
        return Writer(self._format, ShardRoute(shard.handle, own, shard.timeout), stream)

    def ask(self, method: str, *arguments: Any, otherwise: Any = None) -> list:
        """Every shard's answer, or `otherwise` for one that is down."""
        calls = [shard.call(method, *arguments) if shard.is_up else None for shard in self.shards]
        return [
            otherwise if call is None else shard.answer(call, otherwise)
            for shard, call in zip(self.shards, calls)
        ]

    def size(self) -> int:
        return sum(self.ask("size", otherwise=0))

    def sample(
        self, recipe: Recipe, count: int, allocate: Callable[[int], np.ndarray] = fresh_slab
    ) -> list[np.ndarray]:
        for _ in range(len(self.shards) + 2):  # Each failure takes a shard out of the draw.
            selection, _ = self.collect(self.request(recipe, count, self.masses(recipe)))
            if selection:
                return recipe.build(selection, self.sampler, allocate)
        raise ReplayError("the shards keep dying, or being emptied, while a batch is drawn")

    @staticmethod
    def batch_source(recipe: Recipe, count: int) -> Callable[[Any], list[np.ndarray]]:
        return _Pipeline(recipe, count)

    def masses(self, recipe: Recipe) -> np.ndarray:
        self._check_open()
        masses = np.array(self.ask("mass", recipe.view, otherwise=0.0))
        if not masses.any():
            lacks = self.ask("shortage", recipe.view, otherwise="it is down")
            reasons = "; ".join(f"shard {number}: {lack}" for number, lack in enumerate(lacks))
            raise NotEnoughDataError(f"cannot sample {recipe.view}: {reasons}")
        return masses

    def request(self, recipe: Recipe, count: int, masses: np.ndarray) -> _Request:
        """Asks each shard for the part of a batch that falls in its share of `masses`."""
        self._check_open()
        shares = masses / masses.sum()
        ends = np.cumsum(shares)
        with self.lock:
            fractions = samplers.draw_fractions(self.sampler, self.random, count)
            owners = np.minimum(
                np.searchsorted(ends, fractions, "right"), np.flatnonzero(shares)[-1]
            )
            within = np.clip((fractions - (ends - shares)[owners]) / shares[owners], 0, 1)
            return _Request(owners, shares, self._calls("draw", recipe, owners, within), self.epoch)

    def collect(self, request: _Request) -> tuple[Selection | None, np.ndarray]:
        """The selection, unless a shard could not give its part, and each shard's mass."""
        masses, shipments, schemes = np.zeros(len(self.shards)), [], []
        for shard, call, lent in request.calls:
            masses[shard.number], shipment = shard.answer(call, _NO_DRAW)
            if shipment:
                with self.lock:
                    schemes.append([shard.shelf.scheme(sent, lent) for sent in shipment.schemes])
                shipments.append(shipment)
        owners = request.owners
        if sum(len(part.frames) for part in shipments) < len(owners) or request.epoch != self.epoch:
            return None, masses
        selection = merged(shipments, schemes, np.argsort(np.argsort(owners, kind="stable")))
        positions, own = np.divmod(selection.keys, self._stream_counts()[owners])
        keys = positions * self.shape.streams + own * len(self.shards) + owners
        if request.shares is None:
            chances = selection.probabilities / (masses.sum() or 1)
        else:
            chances = selection.probabilities * request.shares[owners] / masses[owners]
        return selection._replace(keys=keys, probabilities=chances), masses

    def get(self, recipe: Recipe, keys: Any) -> list[np.ndarray]:
        owners, own_keys = self._routed(samplers.checked_keys(keys))
        recipe.checked_size(len(owners))
        with self.lock:
            request = _Request(
                owners, None, self._calls("get", recipe, owners, own_keys), self.epoch
            )
        selection, _ = self.collect(request)
        if selection is None:
            raise InvalidArgumentError("some of the keys belong to a shard that is down")
        return recipe.build(selection, self.sampler, fresh_slab)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Does not wait: a shard takes this process's calls in order."""
        samplers.require_prioritized(self.is_prioritized, "update_priorities")
        owners, own_keys = self._routed(samplers.checked_keys(keys))
        priorities = samplers.checked_priorities(priorities, len(owners))
        self._top_priority = top = float(priorities.max(initial=self._top_priority))
        for shard in self.shards:
            own = owners == shard.number
            if shard.is_up or own.any():  # One that is only slow still has these steps.
                shard.call("update_priorities", own_keys[own], priorities[own], top)

    def stats(self) -> Stats:
        return Stats.total(
            [*filter(None, self.ask("stats"))], self.shape.capacity, self.shape.streams
        )

    def clear(self) -> None:
        with self.lock:
            self._forget()
            self._await([shard.clear() for shard in self.shards])

    def switch_to(self, snapshots: list[list], random: np.random.Generator) -> None:
        """Completes a restore, once each shard has verified its snapshot."""
        with self.lock:
            self._forget()
            self.random = random
            self._await([shard.switch_to(own) for shard, own in zip(self.shards, snapshots)])

    def renew_snapshots(self) -> list[list]:
        """Each shard's snapshot: a new one or, with a warning, its last."""
        with self.lock:
            for shard in self.shards:
                if self._is_closed and not shard.is_up:  # Nothing else watches for its return.
                    shard.check()
            calls = [shard.call("begin_save") if shard.is_up else None for shard in self.shards]
            for shard, begun in zip(self.shards, calls):
                shard.take_snapshot(begun)
            return [shard.snapshot for shard in self.shards]

    def close(self) -> None:
        self._is_closed = True
        for shard in self.shards:
            shard.close()

    def _forget(self) -> None:
        self.epoch += 1
        self._top_priority = 0.0

    def _await(self, calls: list) -> None:
        for shard, call in zip(self.shards, calls):
            if shard.is_up:
                shard.answer(call)

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError("the buffer is closed")

    def _blueprint(self, number: int, shards: int) -> Blueprint:
        shape = self.shape
        streams = len(range(number, shape.streams, shards))
        budget = shape.max_bytes and shape.max_bytes * streams // shape.streams
        alpha = self.sampler.alpha if isinstance(self.sampler, Prioritized) else None
        return Blueprint(self._format, streams, streams * shape.stream_capacity, alpha, budget)

    def _calls(self, method: str, recipe: Recipe, owners: np.ndarray, values: np.ndarray) -> list:
        calls = []
        for shard in self.shards:
            if shard.is_up:
                lent = shard.shelf.contents()
                known = {name: book.count for name, book in lent.items()}
                own = values[owners == shard.number]
                calls.append((shard, shard.call(method, recipe.view, own, known), lent))
        return calls

    def _stream_counts(self) -> np.ndarray:
        return np.array([shard.streams for shard in self.shards])

    def _routed(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each key's shard, and what that shard calls it."""
        positions, streams = np.divmod(keys, self.shape.streams)
        own, owners = np.divmod(streams, len(self.shards))
        return owners, positions * self._stream_counts()[owners] + own


class _Pipeline:
    """Keeps requests in flight, each shared out by the masses that came with the latest answer."""

    def __init__(self, recipe: Recipe, count: int) -> None:
        self._recipe, self._count, self._slabs = recipe, count, SlabPool()
        self._requests: collections.deque[_Request] = collections.deque()
        self._lock = threading.Lock()

    def __call__(self, core: ShardedCore) -> list[np.ndarray]:
        recipe, count = self._recipe, self._count
        with self._lock:
            if not self._requests:
                self._requests.append(core.request(recipe, count, core.masses(recipe)))
            selection, masses = core.collect(self._requests.popleft())
            if selection is None:
                self._requests.clear()
                return core.sample(recipe, count, self._slabs)
            while len(self._requests) < _IN_FLIGHT:
                self._requests.append(core.request(recipe, count, masses))
        return recipe.build(selection, core.sampler, self._slabs)
