"""The tables of one server and the steps that they share, behind one lock."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from replay_tf.core.errors import ClosedError
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.jit.decorators import Record
from replay_tf.core.sampling.generators import seeded_random
from replay_tf.core.snapshots.saving import (
    Body,
    Manifest,
    Purpose,
    Reading,
    Restore,
    SavedState,
    require_kind,
)
from replay_tf.core.steps.staging import EncodedSteps
from replay_tf.core.tables import table_kernels
from replay_tf.core.tables.contents import Contents
from replay_tf.core.tables.item_layouts import Columns, ItemCheck
from replay_tf.core.tables.steps import CopiedSteps, Writer, empty_rows, step_bytes
from replay_tf.core.tables.table import TableSettings
from replay_tf.core.threads.locks import new_lock
from replay_tf.core.threads.waiting import Waiters

SNAPSHOT_KIND = "Reverb server"
_MAX_BYTES_PER_SAMPLE_CALL = 1 << 23  # A single item may be larger.


class Counts(NamedTuple):
    """What a client can ask of a table's state."""

    num_items: int
    inserts: int
    samples: int
    unique_samples: int
    resets: int  # A restore counts as one too.


class SampledItems(NamedTuple):
    """Some items of one layout and length."""

    infos: np.ndarray  # SAMPLE_INFO [item]
    columns: Columns
    arrays: list[np.ndarray]  # [item, ...], for each column.


class DrawnItems(NamedTuple):
    """Items that have been sampled, but whose frames are still compressed."""

    infos: np.ndarray
    columns: Columns
    steps: CopiedSteps  # Those of all the items, end to end.

    @property
    def length(self) -> int:
        """How many steps each item has."""
        return self.steps.selection.count // len(self.infos)

    def split(self, count: int) -> tuple["DrawnItems", "DrawnItems | None"]:
        """Returns so many of the first items, and the others if there are any."""
        if count >= len(self.infos):
            return self, None
        steps = self.steps.selection.count
        middle = count * self.length
        first = DrawnItems(self.infos[:count], self.columns, self.steps.part(0, middle))
        return first, DrawnItems(self.infos[count:], self.columns, self.steps.part(middle, steps))

    def decoded(self) -> SampledItems:
        count, length = len(self.infos), self.length
        leaves = [leaf.reshape(count, length, *leaf.shape[1:]) for leaf in self.steps.decoded()]
        arrays = [column.take_from(leaves) for column in self.columns]
        return SampledItems(self.infos, self.columns, arrays)


class ItemStore:
    """A thread-safe store of tables, which takes and gives steps as flat lists of arrays.

    One lock guards everything, since a sample may free frames, and so must not come between the
    encoding of a step and its commit. Only decoding is done outside the lock.

    No method waits for a rate limiter but the two that say so, which callers use between attempts.

    Attributes:
        why_closed: The message of the `ClosedError` that it raises, or None while it is open.
    """

    def __init__(self, settings: Sequence[TableSettings], seed: int | None = None) -> None:
        self._new_contents = functools.partial(
            Contents, settings, PageAllocator(), seeded_random(seed)
        )
        self._contents = self._new_contents()
        self._lock = new_lock()
        self._waiters = Waiters(self._lock)
        self.why_closed: str | None = None
        self._resets = {table.name: 0 for table in settings}

    def table_state(self, table: str) -> Record:
        """Returns a copy of a table's TABLE_STATE."""
        with self._lock:
            return self._contents.table(table).state.copy()

    def counts(self, table: str) -> Counts:
        with self._lock:
            state = self._contents.table(table).state
            fields = state["num_items"], state["inserts"], state["samples"], state["unique_samples"]
            return Counts._make([*map(int, fields), self._resets[table]])

    def append(self, writer: Writer, leaves: list) -> None:
        """Stores a writer's next step, for items to refer to."""
        with self._lock:
            self._open_contents().steps.append(writer, leaves)

    def append_encoded(self, writer: Writer, steps: EncodedSteps, time: int) -> None:
        """Stores as a writer's next step one of those that another process has compressed."""
        with self._lock:
            self._open_contents().steps.append_encoded(writer, steps, time)

    def read(self, writer: Writer, span: range) -> CopiedSteps:
        """Returns some of the steps that a writer keeps."""
        with self._lock:
            return self._contents.steps.read(writer, span)

    def release(self, writer: Writer, *, close: bool = False) -> None:
        """Lets go of the steps that a writer keeps. With `close`, it will append no more."""
        with self._lock:
            self._contents.steps.release(writer, close=close)

    def create_item(
        self, table: str, priority: float, writer: Writer, span: range, columns: Columns
    ) -> None:
        """Adds an item, which goes into its table as soon as the rate limiter allows."""
        with self._lock:
            contents = self._open_contents()
            target = contents.table(table)
            target.settings.check_priority(priority)
            writer.check_item(span)
            step_layout_number, last_step = contents.steps.locate(writer, span)
            item_layout_number = contents.item_layout_number((step_layout_number, columns))
            index = contents.steps.frames.index
            key = target.create_item(index, last_step, len(span), item_layout_number, priority)
            while writer.held_up and not self._is_waiting(*writer.held_up[0]):
                writer.held_up.popleft()
            if key:
                writer.held_up.append((table, key))
            self._waiters.wake_all()

    def wait_for_items(self, writer: Writer, max_waiting: int, seconds: float) -> str | None:
        """Waits until at most so many of a writer's items are held up, or returns why more are."""

        def why_blocked() -> str | None:
            still_waiting = (item for item in writer.held_up if self._is_waiting(*item))
            writer.held_up = collections.deque(still_waiting)
            if len(writer.held_up) <= max_waiting:
                return None
            return (
                f"{len(writer.held_up):,} item(s) wait for room in the table "
                f"{writer.held_up[0][0]!r}, which only sampling makes"
            )

        return self._wait(why_blocked, seconds) if len(writer.held_up) > max_waiting else None

    def draw(self, table: str, max_items: int, check: ItemCheck) -> DrawnItems | None:
        """Samples from one to `max_items` items, or returns None if the rate limiter allows none.

        If `check` refuses the first item, nothing is sampled.
        """
        with self._lock:
            contents = self._open_contents()
            steps, source = contents.steps, contents.table(table)
            first = table_kernels.preview_sample(source.arrays)
            if first is None:
                return None
            item_layout_number, length = first
            step_layout_number, columns = contents.item_layouts[item_layout_number]
            layout = steps.layouts[step_layout_number]
            check(layout, columns, length)

            room = min(max_items, _MAX_BYTES_PER_SAMPLE_CALL // (length * step_bytes(layout)) + 1)
            infos = np.empty(room, table_kernels.SAMPLE_INFO)
            rows, payload_refs = empty_rows(layout, room * length)
            index = steps.frames.index[:]  # A plain tuple of its fields, which is quicker to pass.
            count = table_kernels.sample(
                source.arrays, index, item_layout_number, infos, rows, payload_refs
            )
            copied = steps.copied(layout, rows[: count * length], payload_refs[: count * length])
            if source.settings.max_times_sampled:
                steps.compact_if_halved()
            self._waiters.wake_all()
        return DrawnItems(infos[:count], columns, copied)

    def wait_to_sample(self, table: str, seconds: float) -> str | None:
        """Waits until a table's rate limiter allows a sample, or returns why it does not."""
        return self._wait(lambda: self._contents.table(table).why_no_sample(), seconds)

    def mutate(
        self, table: str, keys: np.ndarray, priorities: np.ndarray, deleted_keys: np.ndarray
    ) -> None:
        """Sets the priorities of some items, and deletes others. The keys are int64."""
        self._contents.table(table).settings.check_priorities(priorities)
        with self._lock:
            steps = self._open_contents().steps
            arrays = self._contents.table(table).arrays
            table_kernels.mutate(arrays, steps.frames.index[:], keys, priorities, deleted_keys)
            steps.compact_if_halved()
            self._waiters.wake_all()

    def reset(self, table: str) -> None:
        """Empties a table, and resets its rate limiter."""
        with self._lock:
            steps = self._open_contents().steps
            arrays = table_kernels.TableArrays(*self._contents.table(table).arrays)
            table_kernels.reset(arrays, steps.frames.index)
            self._resets[table] += 1
            steps.compact_if_halved()
            self._waiters.wake_all()

    def close(self, why: str = "the program is ending") -> None:
        """Ends all writing, sampling and waiting. The store can still be saved."""
        with self._lock:
            self.why_closed = self.why_closed or why
            self._waiters.wake_all()

    def get_state(self, _purpose: Purpose = Purpose.COPY) -> SavedState:
        with self._lock:
            manifest, parts = self._contents.get_state()
            finish_frames = self._contents.steps.frames.prepare_save()
        # The slow part holds up no other thread.
        frames_manifest, frames_parts = finish_frames()
        return {"kind": SNAPSHOT_KIND, **manifest, "store": frames_manifest}, parts + frames_parts

    def read_state(self, manifest: Manifest, body: Body) -> Reading[Restore]:
        require_kind(manifest, SNAPSHOT_KIND)
        restored = self._new_contents()
        yield from restored.read_state(manifest, body)
        return functools.partial(self._restore, restored)

    def _restore(self, restored: Contents) -> None:
        """Puts contents that have been read and verified in the place of the present ones."""
        with self._lock:
            # Keys are made from the clock, and none that has been given out may be given again.
            restored.clock[0] = max(restored.clock.item(), self._contents.clock.item())
            restored.steps.adopt_writers(self._contents.steps)
            self._contents = restored
            self._resets = {table: count + 1 for table, count in self._resets.items()}
            self._waiters.wake_all()

    def _is_waiting(self, table: str, key: int) -> bool:
        return self._contents.table(table).is_waiting(key)

    def _wait(self, why_blocked: Callable[[], str | None], seconds: float) -> str | None:
        """Waits until `why_blocked` returns None, or the time is up, and returns its last result.

        It is called under the lock, at once and after every change to a table.
        """

        def ask_if_open() -> str | None:
            self._open_contents()
            return why_blocked()

        return self._waiters.retry(ask_if_open, seconds)

    def _open_contents(self) -> Contents:
        if self.why_closed:
            raise ClosedError(self.why_closed)
        return self._contents
