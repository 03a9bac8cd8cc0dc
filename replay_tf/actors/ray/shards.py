"""One shard of a `RayReplayBuffer`: a core buffer in a Ray actor. Imports no TensorFlow."""

import dataclasses
import logging
import secrets
import time
import weakref
from typing import Any, NamedTuple

import numpy as np

from replay_tf.actors.chunks import ChunkDecoder
from replay_tf.actors.ray.transfers import Shipment, ship
from replay_tf.actors.writers import Format, StreamRestarted
from replay_tf.core.buffer import Buffer
from replay_tf.core.compression.codec import restored_codec
from replay_tf.core.compression.copy_runs import Book
from replay_tf.core.errors import ClosedError, ReplayError, ReplayTimeoutError
from replay_tf.core.sampling.samplers import Prioritized, Uniform
from replay_tf.core.sampling.views import View
from replay_tf.core.snapshots import buffers
from replay_tf.core.snapshots.stream import Snapshot
from replay_tf.core.state import Stats

try:
    import ray
except ImportError as error:
    raise ImportError("RayReplayBuffer needs Ray: pip install ray", name="ray") from error

_logger = logging.getLogger("replay_tf")
_MOST_UNCONFIRMED = 4

# Ray reports a lost actor by the cause of its death, and these share no base but `RayError`.
_DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.ActorPlacementGroupRemoved,
    ray.exceptions.RuntimeEnvSetupError,
)


@dataclasses.dataclass(frozen=True)
class Blueprint:
    format: Format
    streams: int
    capacity: int
    alpha: float | None
    max_bytes: int | None

    def build(self) -> Buffer:
        layout = self.format.plain_layout()
        return Buffer(
            layout.data_spec,
            self.capacity,
            num_streams=self.streams,
            sampler=Uniform() if self.alpha is None else Prioritized(self.alpha),
            codec=restored_codec(self.format.codec),
            frames=layout.frames_argument(),
            history=layout.history,
            max_bytes=self.max_bytes,
        )


class Draw(NamedTuple):
    mass: float
    shipment: Shipment | None  # In place of probabilities it has each start's own mass.


class Resets(NamedTuple):
    """How many the learner has ordered. A shard that was out of reach catches up by them."""

    restores: int = 0
    clears: int = 0


class NotStarted(Exception):
    """The shard is dead, or Ray has restarted it and the learner has not yet refilled it."""


class Shard:
    """Ray calls it from one thread, in each caller's order."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._started: Buffer | None = None
        self._verified: Buffer | None = None
        self._resets = Resets()
        self._saving: Snapshot | None = None
        self._links: dict[int, tuple[str, ChunkDecoder]] = {}
        self._book_names: weakref.WeakKeyDictionary[Book, str] = weakref.WeakKeyDictionary()

    @property
    def _buffer(self) -> Buffer:
        if self._started is None:
            raise NotStarted
        return self._started

    def catch_up(self, resets: Resets, *parts: np.ndarray) -> None:
        """Starts from the snapshot if it is new or a restore is due, or clears if that is."""
        if self._started is None or resets.restores > self._resets.restores:
            self._started, self._links = self._loaded(parts), {}
        elif resets.clears > self._resets.clears:
            self._started.clear()
        self._resets = max(resets, self._resets)

    def start(self, resets: Resets) -> None:
        """Catches up with a restore, from the snapshot that has just been verified."""
        verified, self._verified = self._verified, None
        if resets > self._resets:
            if verified is None:
                raise NotStarted
            self._started, self._links, self._resets = verified, {}, resets

    def probe(self, resets: Resets) -> None:
        """Raises if it has to catch up."""
        if self._started is None or resets > self._resets:
            raise NotStarted

    def connect(self, stream: int) -> str:
        buffer, name = self._buffer, secrets.token_hex(8)
        buffer.cut(stream)
        self._links[stream] = name, ChunkDecoder(buffer.layout, buffer.codecs)
        return name

    def write(self, stream: int, name: str, chunk: bytes) -> None:
        self.vouch(stream)
        owner, decoder = self._links[stream]
        if owner != name:
            raise ClosedError("another writer has taken over this stream")
        decoder.decode(chunk).add_to(self._buffer, stream)

    def vouch(self, stream: int) -> None:
        """Raises if the shard has gone back to a snapshot since the stream's writer connected."""
        if stream not in self._links:
            raise NotStarted

    def mass(self, view: View) -> float:
        return self._buffer.mass(self._buffer.recipe(view))

    def draw(self, view: View, fractions: np.ndarray, known: dict[str, int]) -> Draw:
        """`known` says how many references the learner has of each book."""
        buffer, mass = self._buffer, self.mass(view)
        if not mass or not len(fractions):
            buffer.contents.batches_drawn += 1  # Every shard counts every batch.
            return Draw(mass, None)
        selection = buffer.contents.draw(buffer.recipe(view), fractions.copy())
        return Draw(mass, self._shipped(selection, mass, known))

    def get(self, view: View, keys: np.ndarray, known: dict[str, int]) -> Draw:
        buffer, mass = self._buffer, self.mass(view)
        if not len(keys):
            return Draw(mass, None)
        return Draw(mass, self._shipped(buffer.select(buffer.recipe(view), keys), mass, known))

    def shortage(self, view: View) -> str | None:
        return self._buffer.contents.shortage(self._buffer.recipe(view))

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray, top: float) -> None:
        self._buffer.update_priorities(keys, priorities)
        largest = self._buffer.contents.storage.steps.rows.top_priority
        largest[0] = max(largest[0], top)

    def size(self) -> int:
        return self._buffer.size()

    def stats(self) -> Stats:
        return self._buffer.stats()

    def begin_save(self) -> int:
        self._saving = buffers.capture(self._buffer)
        return self._saving.size

    def read(self, size: int) -> np.ndarray:
        if self._saving is None:
            raise NotStarted
        data = np.frombuffer(b"".join(self._saving.read(size)), np.uint8)
        if len(data) < size:
            self._saving = None
        return data

    def verify(self, *parts: np.ndarray) -> None:
        """Loads a snapshot beside the live steps, for `start`."""
        self._verified = None
        self._verified = self._loaded(parts)

    def discard(self) -> None:
        self._verified = None

    def _loaded(self, parts: tuple[np.ndarray, ...]) -> Buffer:
        """No parts mean no steps."""
        buffer = self._blueprint.build()
        if parts:
            loader = buffers.restorer(buffer, sum(map(len, parts)))
            for part in parts:
                loader.feed(part)
            loader.result()()
        return buffer

    def _shipped(self, selection: Any, mass: float, known: dict[str, int]) -> Shipment:
        def name(book: Book) -> str:
            return self._book_names.setdefault(book, secrets.token_hex(8))

        return ship(selection._replace(probabilities=selection.probabilities * mass), name, known)


def require_ray() -> None:
    """Nearly any use of Ray would start it, on every interface, if it were not running."""
    if not ray.is_initialized():
        raise ClosedError("Ray is not running in this process; call ray.init() first")


def result_of(reference: Any, timeout: float) -> Any:
    """A shard's answer. Its own errors come back as themselves; its death as `NotStarted`."""
    require_ray()
    try:
        return ray.get(reference, timeout=timeout)
    except ray.exceptions.GetTimeoutError:
        raise ReplayTimeoutError(f"a shard has not answered in {timeout:g} s") from None
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ReplayError | NotStarted):
            raise error.cause from None
        raise
    except _DEATHS as error:
        raise NotStarted(type(error).__name__) from error


@dataclasses.dataclass(frozen=True)
class ShardRoute:
    shard: Any  # The actor's handle.
    stream: int  # Within the shard.
    timeout: float

    def connect(self) -> "_ShardLink":
        return _ShardLink(self)


class _ShardLink:
    def __init__(self, route: ShardRoute) -> None:
        require_ray()
        self._route = route
        self._unconfirmed: list[Any] = []
        deadline = time.monotonic() + route.timeout
        while True:
            try:
                self._name = result_of(route.shard.connect.remote(route.stream), route.timeout)
                return
            except NotStarted:
                if time.monotonic() > deadline:
                    raise ClosedError(
                        f"the shard has been away for {route.timeout:g} s; has its learner died?"
                    ) from None
                time.sleep(0.1)

    def send(self, chunk: bytes) -> None:
        self._confirm(_MOST_UNCONFIRMED - 1)
        require_ray()
        self._unconfirmed.append(
            self._route.shard.write.remote(self._route.stream, self._name, chunk)
        )

    def wait(self) -> None:
        if self._unconfirmed:  # They may have been stored, and then lost.
            require_ray()
            self._unconfirmed.append(self._route.shard.vouch.remote(self._route.stream))
        self._confirm(0)

    def close(self) -> None:
        self._unconfirmed = []

    def _confirm(self, down_to: int) -> None:
        while len(self._unconfirmed) > down_to:
            try:
                result_of(self._unconfirmed.pop(0), self._route.timeout)
            except NotStarted:
                message = "the shard went back to a snapshot, and lost the steps written since"
                _logger.warning("A writer reconnects: %s.", message)
                raise StreamRestarted(message) from None
