"""One shard of a `RayReplayBuffer`. This imports no TensorFlow."""

from typing import NamedTuple

import numpy as np

from replay_tf.actors.ray.calls import NotStarted, ray
from replay_tf.actors.ray.intake import Intake, Progress
from replay_tf.actors.ray.keys import ShardKeys
from replay_tf.actors.transfers import PackedSelection
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import (
    InvalidArgumentError,
    NotEnoughDataError,
    ReplayError,
)
from replay_tf.core.frames.disk.file_pages import FilePages, allocator_for
from replay_tf.core.frames.disk.saves import Save
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.frames.saved_pages import files_named
from replay_tf.core.options import Options
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.queues import NEW_PRIORITY
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.sampling.views.base import View
from replay_tf.core.selecting import select_starts
from replay_tf.core.snapshots.saving import Body, Manifest, Purpose, Reading
from replay_tf.core.snapshots.stream import Snapshot
from replay_tf.core.snapshots.stream import loaded as read_snapshot
from replay_tf.core.state import State
from replay_tf.core.stats import Stats


class Starts(NamedTuple):
    """The starts that a shard has for a view."""

    total_weight: float = 0.0
    number: int = 0


class Verified(NamedTuple):
    """What a shard has found in a snapshot."""

    files: list[str]  # The page files that it refers to.
    run: int  # The number of the shard's latest run.
    batches_drawn: int
    steps_sampled: int


class Admitted(NamedTuple):
    """What a shard has stored of its waiting steps, and what it then has."""

    stored: int
    waiting: int
    size: int
    error: str | None  # Why it could store no more, such as a full disk.


class Published(NamedTuple):
    """What the learner has last published for the actors."""

    version: int
    message: list[ray.ObjectRef]  # It has one element, which Ray would fetch if it stood alone.


class _Loaded(NamedTuple):
    """A snapshot that a shard can start from."""

    buffer: Buffer
    keys: ShardKeys
    files: list[str]


class Resets(NamedTuple):
    """The counts of what the learner has ordered. A shard that missed some catches up by them."""

    restores: int = 0
    clears: int = 0


class Shard:
    """A `Buffer` in a Ray actor. Ray calls it from one thread, in each caller's order."""

    def __init__(self, options: Options, keys: ShardKeys, holds_steps: bool) -> None:
        self._options = options
        self._keys = keys
        self._holds_steps = holds_steps  # Whether steps wait until the learner admits them.
        self._allocator: PageAllocator | None = None  # It serves each of the buffers in turn.
        self._started: Buffer | None = None
        self._verified: _Loaded | None = None
        self._resets = Resets()
        self._saving: Snapshot | None = None
        self._intake: Intake | None = None
        self._published: Published | None = None

    @property
    def _writers(self) -> Intake:
        if self._intake is None:
            raise NotStarted
        return self._intake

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

    def catch_up(self, resets: Resets, next_run: int, *parts: np.ndarray) -> int:
        """Loads the snapshot if the shard is new or has missed a restore, or makes up a clear.

        It returns the number of the shard's run, which after a death is at least `next_run`.
        """
        has_died = self._started is None and next_run > 0
        if self._started is None or resets.restores > self._resets.restores:
            loaded = self._loaded(parts)
            if has_died:
                _, ends = loaded.buffer.with_state(lambda state: state.steps.bounds())
                loaded.keys.begin_run(next_run, ends)
            self._switch_to(loaded, resets)
        self.clear(resets)
        return self._keys.run

    def clear(self, resets: Resets) -> None:
        """Drops the steps, unless it has done so for these resets already."""
        if self._started is None or resets.restores > self._resets.restores:
            raise NotStarted
        if resets > self._resets:
            self._started.clear()
            self._resets = resets

    def start(self, resets: Resets) -> None:
        """Catches up with a restore, from the snapshot that has just been verified."""
        verified, self._verified = self._verified, None
        if resets > self._resets:
            if verified is None:
                raise NotStarted
            self._switch_to(verified, resets)

    def probe(self, resets: Resets) -> None:
        """Raises if the shard has to catch up."""
        if self._started is None or resets > self._resets:
            raise NotStarted

    def connect(self, stream: int) -> tuple[str, Progress]:
        return self._writers.connect(stream)

    def write(
        self, stream: int, token: str, number: int, chunk: bytes
    ) -> Progress | ReplayError | None:
        """Never raises `NotStarted`: only None tells a writer that it may send the chunk again."""
        return self._intake.write(stream, token, number, chunk) if self._intake else None

    def progress(self) -> Progress:
        return self._writers.progress()

    def admit(self, count: int) -> Admitted:
        """Stores up to so many waiting steps. With 0 it only reports."""
        waiting = self._writers.waiting
        error = None
        try:
            self._writers.admit(count)
        except (ReplayError, MemoryError) as raised:  # The steps stored before it must count.
            error = repr(raised)
        return Admitted(waiting - self._writers.waiting, self._writers.waiting, self.size(), error)

    def publish(self, published: Published | None) -> None:
        self._published = published

    def latest(self) -> Published | None:
        if self._started is None:
            raise NotStarted
        return self._published

    def starts(self, view: View) -> Starts:
        return self._buffer.with_tables(_starts, self._buffer.plan(view))

    def draw(
        self, view: View, fractions: np.ndarray, known: dict[str, int]
    ) -> PackedSelection | None:
        """Draws the starts that lie at these fractions of the shard's total weight, if any do."""
        try:
            selection = self._buffer.draw(
                self._buffer.plan(view), len(fractions), fractions=fractions
            )
        except NotEnoughDataError:  # They have been evicted or cleared since it was asked.
            return None
        return self._packed(selection, known)

    def get(self, view: View, keys: np.ndarray, known: dict[str, int]) -> PackedSelection:
        plan = self._buffer.plan(view)
        own_keys, is_lost = self._keys.own(keys)
        if is_lost.any():
            raise InvalidArgumentError(
                f"key {keys[is_lost][0]} was lost with a shard that died, or was never given out"
            )
        return self._packed(self._buffer.with_state(select_starts, plan, own_keys, keys), known)

    def shortage(self, view: View) -> str | None:
        return self._buffer.shortage(self._buffer.plan(view))

    def update_priorities(self, records: bytes, top: float) -> None:
        """Sets NEW_PRIORITY records. `top` is the largest of any shard, which new steps get."""
        if self._started:  # Nobody reads the answer, so Ray would print an error.
            new = np.frombuffer(records, NEW_PRIORITY)
            own_keys, _ = self._keys.own(new["key"])
            self._started.update_priorities(own_keys, new["priority"])
            self._started.with_state(lambda state: state.steps.raise_top_priority(top))

    def update(self, keys: np.ndarray, arrays: dict[str, np.ndarray]) -> None:
        """Writes new values, which are by path, into the steps that it still has."""
        if self._started:
            own_keys, _ = self._keys.own(keys)
            self._started.update(own_keys, self._started.changes.by_leaf(arrays))

    def size(self) -> int:
        return self._buffer.size()

    def stats(self) -> Stats:
        return self._buffer.stats()

    def begin_save(self) -> tuple[int, list[str]]:
        """Captures a snapshot, and returns its size and the page files that it refers to."""
        manifest, parts = self._buffer.get_state(Purpose.CHECKPOINT)
        self._saving = Snapshot(manifest | self._keys.to_dict(), parts)
        return self._saving.size, files_named(manifest["store"])

    def saves(self) -> list[Save]:
        return self._file_pages.records.saves()

    def record(self, save: Save) -> bool:
        """Writes a checkpoint's record. It returns True so that the learner sees it has arrived."""
        self._file_pages.records.record(save)
        return True

    def drop(self, names: list[str]) -> None:
        self._file_pages.records.drop(names)
        self._file_pages.sweep()

    def read(self, size: int) -> np.ndarray:
        """Returns the next bytes of the snapshot that `begin_save` captured."""
        if self._saving is None:
            raise NotStarted
        data = np.frombuffer(b"".join(self._saving.read(size)), np.uint8)
        if len(data) < size:
            self._saving = None
        return data

    def verify(self, *parts: np.ndarray) -> Verified:
        """Loads a snapshot beside the live steps, for `start`."""
        self._verified = None  # An earlier one is freed first.
        self._verified = loaded = self._loaded(parts)
        counts = loaded.buffer.gate.state.counters
        return Verified(loaded.files, loaded.keys.run, counts.batches_drawn, counts.steps_sampled)

    def discard_verified(self) -> None:
        self._verified = None

    def close(self) -> None:
        """Stores the waiting steps and all later ones, and lets another buffer have the folder."""
        self._holds_steps = False
        try:
            if self._intake:
                self._intake.stop_holding()
        finally:
            if self._allocator:
                self._allocator.release()

    def _packed(self, selection: Selection, known: dict[str, int]) -> PackedSelection:
        """Packs samples for the learner, under the keys that users know them by."""
        headers = selection.headers
        headers["key"] = self._keys.public(headers["key"])
        headers["num_streams"] = self._keys.num_streams
        return PackedSelection.of(selection, known)

    def _switch_to(self, loaded: _Loaded, resets: Resets) -> None:
        self._started = loaded.buffer
        self._keys = loaded.keys
        self._intake = Intake(loaded.buffer, self._holds_steps)
        self._resets = resets

    def _loaded(self, parts: tuple[np.ndarray, ...]) -> _Loaded:
        """Reads a snapshot into a new buffer. No parts mean no steps."""
        options = self._options
        self._allocator = self._allocator or allocator_for(options.directory, options.keep_saves)
        buffer = Buffer(options, self._allocator)
        if not parts:
            return _Loaded(buffer, self._keys.restored({}), [])

        def read(manifest: Manifest, body: Body) -> Reading[_Loaded]:
            restore = yield from buffer.read_state(manifest, body)
            keys = self._keys.restored(manifest)
            restore()
            return _Loaded(buffer, keys, files_named(manifest["store"]))

        return read_snapshot(read, *parts)


def _starts(state: State, plan: BatchPlan) -> Starts:
    return Starts(state.total_weight(plan), state.distribution.count_starts(plan.start_rule))
