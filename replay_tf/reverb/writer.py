"""Appends steps, and makes items of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat, TypeAlias

import numpy as np
import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.spec import types
from replay_tf.core.spec.arrays import ArraySpec, as_array
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.nests import Nest, named
from replay_tf.core.tables.item_layouts import Column, Columns
from replay_tf.core.tables.steps import Writer
from replay_tf.reverb._service import Service
from replay_tf.reverb._unsupported import UnsupportedError, lacks
from replay_tf.reverb._waiting import Wait, timeout_seconds
from replay_tf.reverb.errors import MisuseError
from replay_tf.reverb.history import FieldHistory, History, TrajectoryColumn
from replay_tf.tf.interrupts import SignalMonitor

NestedColumn: TypeAlias = (
    TrajectoryColumn
    | Mapping[Any, "NestedColumn"]
    | Sequence["NestedColumn"]
    | types.Dataclass
    | types.AttrsClass
)


class TrajectoryWriter:
    """Appends steps to a server, and makes items that refer to them. It is not thread-safe.

    Get one from `Client.trajectory_writer`. A step is stored once, however many items refer to it.
    Unlike in Reverb, the first step fixes the fields, shapes and dtypes of all, and there are no
    chunks to fill before an item goes in. Leaving a `with` block flushes, and does not close.

    For a server in another process it compresses the frames itself, and a thread sends them. From
    its first step on it belongs to one server and one process, so after that server's death or a
    fork, make a new writer.

    Args:
        find_service: Returns the running server, as the client knows it.
        num_keep_alive_refs: How many of the latest steps a new item may refer to.
        validate_items: Whether to check each item against its table's signature.

    Attributes:
        episode_steps: How many steps have been appended since `end_episode` was last called.
    """

    def __init__(
        self, find_service: Callable[[], Service], num_keep_alive_refs: int, validate_items: bool
    ) -> None:
        self._find_service = find_service
        self._service = find_service()  # Holding it keeps a server of this process running.
        self._max_kept = _checked_max_kept(num_keep_alive_refs)
        self._validates_items = validate_items
        self._history: History | None = None
        self._is_closed = False
        self.episode_steps = 0

    def __enter__(self) -> TrajectoryWriter:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None and not self._is_closed:
            self.flush()

    @property
    def history(self) -> types.Steps:
        """Returns the steps so far, as a nest like a step's in which each field can be indexed.

        An int, a slice or a list of ints gives a `TrajectoryColumn`.

        Raises:
            MisuseError: No step has been appended yet. It is a `RuntimeError`.
        """
        if self._history is None:
            raise MisuseError("the writer has no history before its first append")
        return self._fields

    def configure(
        self, path: tuple[str | int, ...], *, num_keep_alive_refs: int, max_chunk_length: int | None
    ) -> None:
        """Changes nothing, since there are no chunks, and all fields keep the same steps.

        Args:
            path: The field. It is ignored.
            num_keep_alive_refs: It may be at most the writer's own.
            max_chunk_length: It is ignored.

        Raises:
            UnsupportedError: It asks for more steps than the writer keeps. It is a `ReverbError`.
        """
        if _checked_max_kept(num_keep_alive_refs) > self._max_kept:
            raise UnsupportedError(
                lacks("a longer history for one column", "a larger num_keep_alive_refs")
            )

    def append(self, data: types.NestedArray, *, partial_step: bool = False) -> None:
        """Stores a step at the end of the history.

        Args:
            data: A nest of numbers, bools or strings, with the first step's fields and shapes.
                Values are cast to the first step's dtypes if at most a float's precision is lost.
            partial_step: It must be False, since only Reverb has partial steps.

        Raises:
            InvalidStepError: The step cannot be stored, or is not like the first.
            ClosedError: The server has stopped.
            RuntimeError: The writer is closed.
            UnsupportedError: The step is partial. It is a `ReverbError`.
        """
        self._check_open()
        if partial_step:
            raise UnsupportedError(lacks("partial steps", "one append of all a step's fields"))
        history = self._history
        if history is None:
            layout = _layout_of(data)
            self._service = self._find_service()
            history = History(self._service.sink(), Writer(self, layout, self._max_kept))
            fields = [FieldHistory(history, leaf) for leaf in range(len(layout.leaves))]
            self._fields = layout.nest.pack(fields)
        history.sink.append(history.writer, history.writer.layout.nest.flatten(data))
        history.positions = range(history.positions.start, history.writer.next_position())
        self._history = history  # A first step that is refused fixes nothing.
        self.episode_steps += 1

    def create_item(self, table: str, priority: SupportsFloat, trajectory: NestedColumn) -> None:
        """Adds an item to a table, without waiting.

        The item goes in at once, or is sent to another process within about 20 ms. If the rate
        limiter holds it up, it goes in as soon as it may. `flush` waits for both.

        Args:
            table: The table's name.
            priority: One number. A `Prioritized` selector needs it to be from 0 to 3.4e38.
            trajectory: A nest of columns from `history`. Only their order is stored, not the nest.

        Raises:
            TypeError: A leaf of the trajectory is no `TrajectoryColumn`.
            InvalidArgumentError: The table is unknown, the priority is out of range, the item does
                not fit the signature, or this writer does not keep one of its steps.
            ClosedError: The server has stopped.
            RuntimeError: The writer is closed.
        """
        self._check_open()
        priority = _checked_priority(priority)
        given = tf.nest.flatten(trajectory)
        if not given or not all([isinstance(column, TrajectoryColumn) for column in given]):
            raise TypeError(
                "every leaf of a trajectory must be an indexed part of the writer's history, such "
                f"as history['reward'][-2:]; got {trajectory!r:.300}"
            )
        if {column._history for column in given} != {self._history}:
            raise InvalidArgumentError("an item can refer only to its own writer's steps")
        history = given[0]._history
        writer = history.writer
        span, columns = _span_and_columns(given)
        if self._validates_items:
            self._service.settings(table).signature.check_item(writer.layout, columns, len(span))
        history.sink.create_item(table, priority, writer, span, columns)

    def flush(self, block_until_num_items: int = 0, timeout_ms: int | None = None) -> None:
        """Waits until this writer's items are in their tables, which rate limiters may delay.

        Args:
            block_until_num_items: How many items may still be waiting when it returns.
            timeout_ms: The longest wait. With None or -1 it warns after a minute, and unlike Reverb
                gives up after a day.

        Raises:
            DeadlineExceededError: The time ran out. The items still go in when they may.
            ClosedError: The server has stopped while items were waiting.
        """
        max_waiting = limits.whole_number(
            "block_until_num_items", block_until_num_items, 0, 1 << 62
        )
        self._flush(max_waiting, timeout_seconds("timeout_ms", timeout_ms))

    def end_episode(self, clear_buffers: bool = True, timeout_ms: int | None = None) -> None:
        """Sets `episode_steps` to 0, and flushes.

        Args:
            clear_buffers: Whether to empty the history, so that no new item can reach back.
            timeout_ms: The longest wait, as for `flush`.

        Raises:
            DeadlineExceededError: The time ran out. The episode has ended all the same.
            RuntimeError: The writer is closed.
        """
        self._check_open()
        timeout = timeout_seconds("timeout_ms", timeout_ms)
        self.episode_steps = 0
        if clear_buffers and self._history:
            end = self._history.writer.next_position()
            self._history.positions = range(end, end)
            self._history.sink.release(self._history.writer)
        self._flush(0, timeout)

    def close(self) -> None:
        """Lets go of the history, without waiting. Items that are still held up go in later."""
        self._is_closed = True
        if self._history:
            self._history.sink.release(self._history.writer, close=True)

    def _check_open(self) -> None:
        if self._is_closed:
            raise MisuseError("the writer is closed")

    def _flush(
        self, max_waiting: int, timeout: float | None, signals: SignalMonitor | None = None
    ) -> None:
        history = self._history
        if history and history.sink.wait_for_items(history.writer, max_waiting, 0):
            wait_for = functools.partial(history.sink.wait_for_items, history.writer, max_waiting)
            Wait("flush", timeout, signals).finish(wait_for)


def insert_step(
    service: Service,
    step: types.NestedArray,
    priorities: Mapping[str, SupportsFloat],
    signals: SignalMonitor | None = None,
) -> None:
    """Makes a step an item of all these tables or of none, and waits until the items are in."""
    if not (isinstance(priorities, Mapping) and priorities):
        raise InvalidArgumentError(f"priorities must map tables to numbers; got {priorities!r}")
    writer = TrajectoryWriter(lambda: service, 1, validate_items=False)
    try:
        writer.append(step)
        trajectory = [field[-1:] for field in tf.nest.flatten(writer.history)]
        _, columns = _span_and_columns(trajectory)
        for table, priority in priorities.items():
            settings = service.settings(table)
            settings.signature.check_step(trajectory[0]._history.writer.layout, columns, 1)
            settings.check_priority(_checked_priority(priority))
        for table, priority in priorities.items():
            writer.create_item(table, priority, trajectory)
    finally:
        writer.close()
    writer._flush(0, None, signals)


def _span_and_columns(given: list[TrajectoryColumn]) -> tuple[range, Columns]:
    """Returns the positions that an item spans, and its columns in relation to that span."""
    span = given[0]._span()
    if all([column._positions == span for column in given]):  # This is a fast path.
        return span, _whole_columns(*[column._leaf for column in given])
    spans = [column._span() for column in given]
    span = range(min(one.start for one in spans), max(one.stop for one in spans))
    return span, tuple(Column.at(column._leaf, column._positions, span) for column in given)


@functools.lru_cache
def _whole_columns(*leaves: int) -> Columns:
    return tuple(map(Column, leaves))


def _checked_max_kept(count: int) -> int:
    return limits.whole_number("num_keep_alive_refs", count, 1, limits.MAX_KEPT_STEPS)


def _checked_priority(priority: SupportsFloat) -> float:
    try:
        return float(priority if type(priority) in (int, float) else np.asarray(priority).item())
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgumentError(f"a priority must be one number; got {priority!r:.80}") from None


def _layout_of(step: types.NestedArray) -> Layout:
    leaves: list = []
    nest = Nest.of(step, leaves)
    specs = []
    for path, leaf in zip(nest.paths(), leaves):
        try:
            array = as_array(leaf)
            specs.append(ArraySpec(array.shape, array.dtype))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise InvalidStepError(f"{named(path)} cannot be stored: {error}") from None
    return Layout(nest.pack(specs))
