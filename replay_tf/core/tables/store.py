"""Tables and the steps that they share, behind one lock."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core import limits
from replay_tf.core.errors import ClosedError, ReplayTimeoutError
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.sampling.samplers import seeded_random
from replay_tf.core.snapshots.saving import (
    Body,
    Manifest,
    Purpose,
    Reading,
    Restore,
    SavedState,
    require_kind,
)
from replay_tf.core.tables import changes
from replay_tf.core.tables.changes import INFO
from replay_tf.core.tables.contents import Contents
from replay_tf.core.tables.item_layouts import Check, Columns
from replay_tf.core.tables.steps import Source
from replay_tf.core.tables.table import Settings
from replay_tf.core.threads.locks import new_lock
from replay_tf.core.threads.waiting import Waiters

SNAPSHOT_KIND = "Reverb server"
_MOST_BYTES_AT_ONCE = 1 << 23  # Of several items.


class Items(NamedTuple):
    infos: np.ndarray  # INFO [item]
    arrays: list[np.ndarray]  # [item, ...], for each column.
    columns: Columns


class ItemStore:
    """Thread-safe. A wait that runs out raises `ReplayTimeoutError`, with what it waited for."""

    def __init__(self, settings: Sequence[Settings], seed: int | None = None) -> None:
        self._new_contents = functools.partial(
            Contents, settings, PageAllocator(), seeded_random(seed)
        )
        self._contents = self._new_contents()
        # Sampling may free frames, so it must not come between a step's encoding and its commit.
        self._lock = new_lock()
        self._waiters = Waiters(self._lock)
        self.why_closed: str | None = None

    def settings(self, table: str) -> Settings:
        return self._contents.table(table).settings

    def counts(self, table: str) -> dict[str, int]:
        with self._lock:
            return dict(zip(changes.COUNTS.names or (), self._contents.table(table).counts.item()))

    def allows(self, table: str, rule: Callable[[Any, Any, int], bool], count: int) -> bool:
        """By `changes.may_sample` or `changes.may_insert`."""
        with self._lock:
            own = self._contents.table(table)
            return bool(rule(own.rules, own.counts, count))

    def append(self, source: Source, leaves: list) -> None:
        with self._lock:
            self._open().steps.append(source, leaves)

    def recall(self, source: Source, positions: range) -> list[np.ndarray]:
        """The leaves of consecutive steps that a writer holds."""
        with self._lock:
            leaves = self._contents.steps.read(source, positions)
        return leaves()

    def forget(self, source: Source, for_good: bool = False) -> None:
        with self._lock:
            self._contents.steps.forget(source, for_good)

    def create(
        self, table: str, priority: float, source: Source, positions: range, columns: Columns
    ) -> int:
        """Never waits. If the rate limiter holds the item up, it returns its key, and else 0."""
        with self._lock:
            contents = self._open()
            (own := contents.table(table)).settings.check_priority(priority)
            kind, last = contents.steps.locate(source, positions)
            if (size := len(positions) * kind.layout.step_bytes) > limits.MAX_BATCH_BYTES:
                limits.whole_number("an item's size in bytes", size, 0, limits.MAX_BATCH_BYTES)
            form = contents.number_of((kind, columns))
            key = own.create(contents.steps.frames.index, last, len(positions), form, priority)
            self._waiters.wake_all()
            return key

    def is_waiting(self, table: str, key: int) -> bool:
        with self._lock:
            return self._contents.table(table).is_waiting(key)

    def wait(self, obstacle: Callable[[], str | None], timeout: float) -> bool:
        """Returns True once `obstacle`, which is called under the lock, names none."""

        def while_open() -> str | None:
            self._open()
            return obstacle()

        if reason := self._waiters.retry(while_open, timeout):
            raise ReplayTimeoutError(reason)
        return True

    def sample(self, table: str, most: int, check: Check, timeout: float) -> Items:
        """From one to `most` items, of one form and length."""
        drawn: list = []

        def draw() -> str | None:
            own, steps = self._contents.table(table), self._contents.steps
            form, length = changes.peek(own.fields)
            if not length:
                return own.why_no_sample()
            kind, columns = self._contents.forms[form]
            check(kind.layout, columns, length)
            count = min(most, _MOST_BYTES_AT_ONCE // (length * kind.layout.step_bytes + 1) + 1)
            infos, (rows, payload_refs) = np.empty(count, INFO), kind.space_for(count * length)
            count = changes.take(own.fields, steps.frames.index[:], infos, rows, payload_refs)
            used = slice(count * length)
            leaves = steps.leaves(kind, rows[used], payload_refs[used])
            drawn[:] = infos[:count], length, columns, leaves
            if own.settings.max_times_sampled:
                steps.compact_if_emptier()
            self._waiters.wake_all()
            return None

        self.wait(draw, timeout)
        infos, length, columns, leaves = drawn
        steps = [leaf.reshape(len(infos), length, *leaf.shape[1:]) for leaf in leaves()]
        return Items(infos, [column.taken_from(steps) for column in columns], columns)

    def mutate(
        self, table: str, keys: np.ndarray, priorities: np.ndarray, deleted: np.ndarray
    ) -> None:
        """The keys are int64."""
        self.settings(table).check_priorities(priorities)
        self._change(table, changes.mutate, keys, priorities, deleted)

    def reset(self, table: str) -> None:
        self._change(table, changes.reset)

    def close(self, why: str = "the program is ending") -> None:
        """Ends all writing and sampling. It can still be saved."""
        with self._lock:
            self.why_closed = self.why_closed or why
            self._waiters.wake_all()

    def get_state(self, _purpose: Purpose = Purpose.COPY) -> SavedState:
        with self._lock:
            (own, parts), pack = self._contents.get_state(), self._contents.steps.frames.get_state()
        store, frames = pack()
        return {"kind": SNAPSHOT_KIND, **own, "store": store}, [*parts, *frames]

    def read_state(self, manifest: Manifest, body: Body) -> Reading[Restore]:
        require_kind(manifest, SNAPSHOT_KIND)
        contents = self._new_contents()
        yield from contents.read_state(manifest, body)

        def replace() -> None:
            with self._lock:
                contents.take_over(self._contents)
                self._contents = contents
                self._waiters.wake_all()

        return replace

    def check_invariants(self) -> None:
        with self._lock:
            self._contents.check_invariants()

    def _open(self) -> Contents:
        if self.why_closed:
            raise ClosedError(self.why_closed)
        return self._contents

    def _change(self, table: str, change: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            steps = self._open().steps
            change(self._contents.table(table).fields, steps.frames.index[:], *arguments)
            steps.compact_if_emptier()
            self._waiters.wake_all()
