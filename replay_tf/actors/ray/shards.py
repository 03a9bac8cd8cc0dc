"""One shard of a `RayReplayBuffer`: a core buffer in a Ray actor. Imports no TensorFlow."""

import contextlib
import dataclasses
import secrets
import time
from typing import Any, NamedTuple

import numpy as np

from replay_tf.actors.chunks import ChunkDecoder
from replay_tf.actors.ray.transfers import PackedSelection
from replay_tf.actors.writers import StreamRestarted
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import (
    ClosedError,
    NotEnoughDataError,
    ReplayError,
    ReplayTimeoutError,
    logger,
)
from replay_tf.core.frames.disk.file_pages import FilePages, allocator_for
from replay_tf.core.frames.disk.saves import Save
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.frames.saved_pages import files_named
from replay_tf.core.options import Options
from replay_tf.core.sampling.selection import Selection
from replay_tf.core.sampling.views.base import View
from replay_tf.core.selecting import select_starts
from replay_tf.core.snapshots.saving import Body, Manifest, Purpose, Reading, Restore
from replay_tf.core.snapshots.stream import Snapshot, loaded
from replay_tf.core.state import State
from replay_tf.core.stats import Stats

try:
    import ray
except ImportError as error:
    raise ImportError("RayReplayBuffer needs Ray: pip install ray", name="ray") from error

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


class Draw(NamedTuple):
    mass: float
    packed: PackedSelection | None  # In place of probabilities it has each start's own mass.

    @classmethod
    def of(cls, mass: float, selection: Selection, known: dict[str, int]) -> "Draw":
        selection.headers["probability"] *= mass
        return cls(mass, PackedSelection.of(selection, known))


class Resets(NamedTuple):
    """How many the learner has ordered. A shard that was out of reach catches up by them."""

    restores: int = 0
    clears: int = 0


class NotStarted(Exception):
    """The shard is dead, or Ray has restarted it and the learner has not yet refilled it."""


class Shard:
    """Ray calls it from one thread, in each caller's order."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._allocator: PageAllocator | None = None  # For each of its buffers in turn.
        self._started: Buffer | None = None
        self._verified: Buffer | None = None
        self._resets = Resets()
        self._saving: Snapshot | None = None
        self._links: dict[int, tuple[str, ChunkDecoder]] = {}

    @property
    def _buffer(self) -> Buffer:
        if self._started is None:
            raise NotStarted
        return self._started

    @property
    def _file_pages(self) -> FilePages:
        if not isinstance(self._allocator, FilePages):
            raise NotStarted
        return self._allocator

    def catch_up(self, resets: Resets, *parts: np.ndarray) -> None:
        """Starts from the snapshot if it is new or a restore is due, or clears if that is."""
        if self._started is None or resets.restores > self._resets.restores:
            self._started, _ = self._loaded(parts)
            self._links = {}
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
        self._links[stream] = name, ChunkDecoder(buffer.options)
        return name

    def write(self, stream: int, name: str, chunk: bytes) -> None:
        self.vouch(stream)
        owner, decoder = self._links[stream]
        if owner != name:
            raise ClosedError("another writer has taken over this stream")
        self._buffer.add_encoded(stream, decoder.decode(chunk))

    def vouch(self, stream: int) -> None:
        """Raises if the shard has gone back to a snapshot since the stream's writer connected."""
        if stream not in self._links:
            raise NotStarted

    def total_weight(self, view: View) -> float:
        return self._buffer.with_tables(State.total_weight, self._buffer.plan(view))

    def draw(self, view: View, fractions: np.ndarray, known: dict[str, int]) -> Draw:
        """`known` says how many references the learner has of each dictionary."""
        plan, mass = self._buffer.plan(view), self.total_weight(view)
        if len(fractions) and mass:
            with contextlib.suppress(NotEnoughDataError):  # Its tables may have evicted the starts.
                return Draw.of(
                    mass, self._buffer.draw(plan, len(fractions), fractions=fractions), known
                )
        self._buffer.with_state(_count_batch)
        return Draw(mass, None)

    def get(self, view: View, keys: np.ndarray, known: dict[str, int]) -> Draw:
        plan, mass = self._buffer.plan(view), self.total_weight(view)
        if not len(keys):
            return Draw(mass, None)
        return Draw.of(mass, self._buffer.with_state(select_starts, plan, keys), known)

    def shortage(self, view: View) -> str | None:
        return self._buffer.with_tables(State.shortage, self._buffer.plan(view))

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray, top: float) -> None:
        self._buffer.update_priorities(keys, priorities)
        self._buffer.with_state(lambda state: state.steps.raise_top_priority(top))

    def size(self) -> int:
        return self._buffer.size()

    def stats(self) -> Stats:
        return self._buffer.stats()

    def begin_save(self) -> tuple[int, list[str]]:
        """Captures a snapshot, and returns its size and the page files that it refers to."""
        manifest, parts = self._buffer.get_state(Purpose.CHECKPOINT)
        self._saving = Snapshot(manifest, parts)
        return self._saving.size, files_named(manifest["store"])

    def saves(self) -> list[Save]:
        return self._file_pages.records.saves()

    def record(self, save: Save) -> bool:
        self._file_pages.records.record(save)
        return True

    def drop(self, names: list[str]) -> None:
        self._file_pages.records.drop(names)
        self._file_pages.sweep()

    def read(self, size: int) -> np.ndarray:
        if self._saving is None:
            raise NotStarted
        data = np.frombuffer(b"".join(self._saving.read(size)), np.uint8)
        if len(data) < size:
            self._saving = None
        return data

    def verify(self, *parts: np.ndarray) -> list[str]:
        """Loads a snapshot beside the live steps, for `start`, and returns its page files."""
        self._verified = None
        self._verified, files = self._loaded(parts)
        return files

    def discard(self) -> None:
        self._verified = None

    def release(self) -> None:
        if self._allocator:
            self._allocator.release()

    def _loaded(self, parts: tuple[np.ndarray, ...]) -> tuple[Buffer, list[str]]:
        """Returns a buffer, and the page files that the snapshot needs. No parts mean no steps."""
        options = self._options
        self._allocator = self._allocator or allocator_for(options.directory, options.keep_saves)
        buffer = Buffer(options, self._allocator)
        files: list[str] = []

        def read(manifest: Manifest, body: Body) -> Reading[Restore]:
            restore = yield from buffer.read_state(manifest, body)
            files.extend(files_named(manifest["store"]))
            return restore

        if parts:
            loaded(read, *parts)()
        return buffer, files


def _count_batch(state: State) -> None:
    """Counts a batch in which the shard had no part, so that all shards number batches alike."""
    state.counters.batches_drawn += 1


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
        call = self._route.shard.write.remote(self._route.stream, self._name, chunk)
        self._unconfirmed.append(call)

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
                logger.warning("A writer reconnects: %s.", message)
                raise StreamRestarted(message) from None
