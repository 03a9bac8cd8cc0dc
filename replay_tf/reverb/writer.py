"""Appends steps, and makes items of them."""

import collections
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.spec.arrays import ArraySpec, as_array
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.nests import Nest, named
from replay_tf.core.tables.item_layouts import Columns
from replay_tf.core.tables.steps import Source
from replay_tf.reverb.addresses import Service
from replay_tf.reverb.errors import MisuseError, unsupported
from replay_tf.reverb.history import (
    ColumnHistory,
    Episode,
    Part,
    TrajectoryColumn,
    span_and_columns,
)
from replay_tf.reverb.waiting import Wait, checked_timeout
from replay_tf.tf.interrupts import Lookout


class TrajectoryWriter:
    """Not thread-safe. Its first step fixes the fields, shapes and dtypes of all."""

    def __init__(
        self,
        service: Service,
        num_keep_alive_refs: int,
        validate_items: bool,
        lookout: Lookout | None = None,
    ) -> None:
        self._service, self._store, self._validates = service, service.store, validate_items
        self._most_held = _checked_most_held(num_keep_alive_refs)
        self._episode: Episode | None = None
        self._history: Any = None
        self._waiting: collections.deque[tuple[str, int]] = collections.deque()  # Tables and keys.
        self._is_closed, self._lookout = False, lookout
        self.episode_steps = 0

    def __enter__(self) -> "TrajectoryWriter":
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        """As in Reverb, it flushes, and stays open."""
        if error is None and not self._is_closed:
            self.flush()

    @property
    def history(self) -> Any:
        if self._episode is None:
            raise MisuseError("the writer has no history before its first append")
        return self._history

    def configure(self, path: Any, *, num_keep_alive_refs: int, max_chunk_length: Any) -> None:
        """There are no chunks, so this can only ask for what is already so."""
        if _checked_most_held(num_keep_alive_refs) > self._most_held:
            raise unsupported("a longer history for one column", "a larger num_keep_alive_refs")

    def append(self, data: Any, *, partial_step: bool = False) -> None:
        self._check_open()
        if partial_step:
            raise unsupported("partial steps", "one append of all a step's fields")
        if (episode := self._episode) is None:
            episode = Episode(self._store, Source(self, _layout_of(data), self._most_held))
            nest, leaves = episode.source.layout.nest, range(len(episode.source.layout.leaves))
            self._history = nest.pack(ColumnHistory(episode, leaf) for leaf in leaves)
        episode.append(episode.source.layout.nest.flatten(data))
        self._episode = episode
        self.episode_steps += 1

    def create_item(self, table: str, priority: float, trajectory: Any) -> None:
        """It never waits: an item that the rate limiter holds up goes in when it may."""
        self._check_open()
        priority, given = _number(priority), tf.nest.flatten(trajectory)
        if not given or not {Part, TrajectoryColumn}.issuperset(map(type, given)):
            raise TypeError(
                "every leaf of a trajectory must be an indexed part of the writer's history, such "
                f"as history['reward'][-2:]; got {trajectory!r:.300}"
            )
        if (episode := self._episode) is None or {one.episode for one in given} != {episode}:
            raise InvalidArgumentError("an item can refer only to its own writer's steps")
        span, columns = span_and_columns(given)
        if self._validates:
            self._service.table(table).check_item(episode.source.layout, columns, len(span))
        self._create(table, priority, episode.source, span, columns)

    def append_as_items(self, data: Any, priorities: dict[str, float]) -> None:
        """One step as an item of each table, or of none."""
        self.append(data)
        given = [column[-1:] for column in tf.nest.flatten(self.history)]
        source, (span, columns) = given[0].episode.source, span_and_columns(given)
        numbers = {name: _number(priority) for name, priority in priorities.items()}
        for name, priority in numbers.items():
            table = self._service.table(name)
            table.check_step(source.layout, columns, len(span))
            table.settings.check_priority(priority)
        for name, priority in numbers.items():
            self._create(name, priority, source, span, columns)

    def flush(self, block_until_num_items: int = 0, timeout_ms: int | None = None) -> None:
        most = limits.whole_number("block_until_num_items", block_until_num_items, 0, 1 << 62)
        timeout = checked_timeout("timeout_ms", timeout_ms)
        if len(self._waiting) > most:
            obstacle = functools.partial(self._obstacle, most)
            wait = Wait("flush", timeout, self._lookout)
            wait.until_done(functools.partial(self._store.wait, obstacle))

    def end_episode(self, clear_buffers: bool = True, timeout_ms: int | None = None) -> None:
        self._check_open()
        checked_timeout("timeout_ms", timeout_ms)
        self.episode_steps = 0
        if clear_buffers and self._episode:
            self._episode.clear()
        self.flush(0, timeout_ms)

    def close(self) -> None:
        """Items that the rate limiter still holds up go in later."""
        self._is_closed = True
        if self._episode:
            self._store.forget(self._episode.source, for_good=True)

    def _check_open(self) -> None:
        if self._is_closed:
            raise MisuseError("the writer is closed")

    def _create(
        self, table: str, priority: float, source: Source, span: range, columns: Columns
    ) -> None:
        if key := self._store.create(table, priority, source, span, columns):
            while self._waiting and not self._store.is_waiting(*self._waiting[0]):
                self._waiting.popleft()
            self._waiting.append((table, key))

    def _obstacle(self, most: int) -> str | None:
        waiting = (item for item in self._waiting if self._store.is_waiting(*item))
        self._waiting = collections.deque(waiting)
        if len(self._waiting) <= most:
            return None
        return (
            f"{len(self._waiting):,} item(s) wait for room in the table {self._waiting[0][0]!r}, "
            "which only sampling makes"
        )


def _checked_most_held(count: Any) -> int:
    return limits.whole_number("num_keep_alive_refs", count, 1, limits.MAX_HELD_STEPS)


def _number(priority: Any) -> float:
    try:
        return float(priority if type(priority) in (int, float) else np.asarray(priority).item())
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgumentError(f"a priority must be one number; got {priority!r:.80}") from None


def _layout_of(step: Any) -> Layout:
    leaves: list = []
    nest, specs = Nest.of(step, leaves), []
    for path, leaf in zip(nest.paths(), leaves):
        try:
            specs.append(ArraySpec((array := as_array(leaf)).shape, array.dtype))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise InvalidStepError(f"{named(path)} cannot be stored: {error}") from None
    return Layout(nest.pack(specs))
