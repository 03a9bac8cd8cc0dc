"""One shard of a `RayReplayBuffer`, and a writer's link to it. This imports no TensorFlow."""

import contextlib
from typing import NamedTuple

import numpy as np

from replay_tf.actors.ray.calls import NotStarted
from replay_tf.actors.ray.intake import Intake, Progress
from replay_tf.actors.transfers import PackedSelection
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import (
    NotEnoughDataError,
    ReplayError,
)
from replay_tf.core.frames.disk.file_pages import FilePages, allocator_for
from replay_tf.core.frames.disk.saves import Save
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.frames.saved_pages import files_named
from replay_tf.core.options import Options
from replay_tf.core.sampling.views.base import View
from replay_tf.core.selecting import select_starts
from replay_tf.core.snapshots.saving import Body, Manifest, Purpose, Reading, Restore
from replay_tf.core.snapshots.stream import Snapshot, loaded
from replay_tf.core.state import State
from replay_tf.core.stats import Stats


class Draw(NamedTuple):
    """A shard's part of a batch, whose probabilities are those within the shard."""

    total_weight: float
    packed: PackedSelection | None = None


class Resets(NamedTuple):
    """The counts of what the learner has ordered. A shard that missed some catches up by them."""

    restores: int = 0
    clears: int = 0


class Shard:
    """A `Buffer` in a Ray actor. Ray calls it from one thread, in each caller's order."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._allocator: PageAllocator | None = None  # It serves each of the buffers in turn.
        self._started: Buffer | None = None
        self._verified: Buffer | None = None
        self._resets = Resets()
        self._saving: Snapshot | None = None
        self._intake: Intake | None = None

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
        """Loads the snapshot if the shard is new or has missed a restore, or makes up a clear."""
        if self._started is None or resets.restores > self._resets.restores:
            self._started, _ = self._loaded(parts)
            self._intake = Intake(self._started, holds_steps=False)
        elif resets.clears > self._resets.clears:
            self._started.clear()
        self._resets = max(resets, self._resets)

    def start(self, resets: Resets) -> None:
        """Catches up with a restore, from the snapshot that has just been verified."""
        verified, self._verified = self._verified, None
        if resets > self._resets:
            if verified is None:
                raise NotStarted
            self._started = verified
            self._intake = Intake(verified, holds_steps=False)
            self._resets = resets

    def probe(self, resets: Resets) -> None:
        """Raises if the shard has to catch up."""
        if self._started is None or resets > self._resets:
            raise NotStarted

    def connect(self, stream: int) -> tuple[str, Progress]:
        if self._intake is None:
            raise NotStarted
        return self._intake.connect(stream)

    def write(
        self, stream: int, token: str, number: int, chunk: bytes
    ) -> Progress | ReplayError | None:
        """Never raises `NotStarted`: only None tells a writer that it may send the chunk again."""
        return self._intake.write(stream, token, number, chunk) if self._intake else None

    def progress(self) -> Progress:
        if self._intake is None:
            raise NotStarted
        return self._intake.progress()

    def total_weight(self, view: View) -> float:
        return self._buffer.with_tables(State.total_weight, self._buffer.plan(view))

    def draw(self, view: View, fractions: np.ndarray, known: dict[str, int]) -> Draw:
        """Draws the starts that lie at these fractions of the shard's total weight."""
        total_weight = self.total_weight(view)
        if len(fractions) and total_weight:
            plan = self._buffer.plan(view)
            with contextlib.suppress(NotEnoughDataError):  # Its tables may have evicted the starts.
                selection = self._buffer.draw(plan, len(fractions), fractions=fractions)
                return Draw(total_weight, PackedSelection.of(selection, known))
        self._buffer.with_state(_count_batch)
        return Draw(total_weight)

    def get(self, view: View, keys: np.ndarray, known: dict[str, int]) -> Draw:
        total_weight = self.total_weight(view)
        if not len(keys):
            return Draw(total_weight)
        selection = self._buffer.with_state(select_starts, self._buffer.plan(view), keys)
        return Draw(total_weight, PackedSelection.of(selection, known))

    def shortage(self, view: View) -> str | None:
        return self._buffer.with_tables(State.shortage, self._buffer.plan(view))

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray, top: float) -> None:
        """Sets priorities. `top` is the largest of any shard, which new steps get."""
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

    def verify(self, *parts: np.ndarray) -> list[str]:
        """Loads a snapshot beside the live steps, for `start`, and returns its page files."""
        self._verified = None  # An earlier one is freed first.
        self._verified, files = self._loaded(parts)
        return files

    def discard_verified(self) -> None:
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
