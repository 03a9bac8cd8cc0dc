"""One shard of a `RayReplayBuffer`: a core buffer in a Ray actor. Imports no TensorFlow."""

import dataclasses
import logging
import secrets
import time
import weakref
from typing import Any, NamedTuple

import numpy as np

from replay_tf.actors.chunks import ChunkDecoder
from replay_tf.actors.transfers import Shipment, ship
from replay_tf.actors.writers import Format, StreamRestarted
from replay_tf.core.books import Book
from replay_tf.core.buffer import Buffer
from replay_tf.core.codecs import restored_codec
from replay_tf.core.contents import Stats
from replay_tf.core.errors import ClosedError, ReplayError, ReplayTimeoutError
from replay_tf.core.samplers import Prioritized, Uniform
from replay_tf.core.snapshots import buffers
from replay_tf.core.snapshots.stream import Snapshot
from replay_tf.core.views import View

try:
    import ray
except ImportError as error:
    raise ImportError("RayReplayBuffer needs Ray: pip install ray", name="ray") from error

_logger = logging.getLogger("replay_tf")
_MOST_UNCONFIRMED = 4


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


class NotStarted(Exception):
    """Ray has restarted this shard's process, and the learner has not yet refilled it."""


class Shard:
    """Ray calls it from one thread, in each caller's order."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._started: Buffer | None = None
        self._verified: Buffer | None = None
        self._saving: Snapshot | None = None
        self._links: dict[int, tuple[str, ChunkDecoder]] = {}
        self._book_names: weakref.WeakKeyDictionary[Book, str] = weakref.WeakKeyDictionary()

    @property
    def _buffer(self) -> Buffer:
        if self._started is None:
            raise NotStarted
        return self._started

    def start(self) -> None:
        """Starts from the snapshot that has just been verified."""
        self._started, self._verified, self._links = self._verified, None, {}

    def revive(self, *parts: np.ndarray) -> None:
        """Starts from a snapshot, unless it is running after all."""
        if self._started is None:
            self.verify(*parts)
            self.start()

    def connect(self, stream: int) -> str:
        buffer, name = self._buffer, secrets.token_hex(8)
        buffer.cut(stream)
        self._links[stream] = name, ChunkDecoder(buffer.layout, buffer.codecs)
        return name

    def write(self, stream: int, name: str, chunk: bytes) -> None:
        if stream not in self._links:
            raise NotStarted
        owner, decoder = self._links[stream]
        if owner != name:
            raise ClosedError("another writer has taken over this stream")
        decoder.decode(chunk).add_to(self._buffer, stream)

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

    def clear(self) -> None:
        self._buffer.clear()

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
        """Loads a snapshot beside the live steps, for `start`. No parts mean no steps."""
        self._verified = None
        buffer = self._blueprint.build()
        if parts:
            loader = buffers.restorer(buffer, sum(map(len, parts)))
            for part in parts:
                loader.feed(part)
            loader.result()()
        self._verified = buffer

    def discard(self) -> None:
        self._verified = None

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
    except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError):
        raise NotStarted from None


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
