"""How a server answers the requests that come over one connection from another process."""

import collections
from collections.abc import Callable
from typing import cast

import numpy as np

from replay_tf.actors import messages
from replay_tf.actors.chunks import ChunkDecoder
from replay_tf.actors.sockets import MAX_MESSAGE_BYTES
from replay_tf.core import limits
from replay_tf.core.errors import ClosedError
from replay_tf.core.spec.layout import Layout
from replay_tf.core.tables.item_layouts import Column, Columns
from replay_tf.core.tables.steps import Writer
from replay_tf.core.tables.store import ItemStore
from replay_tf.reverb import _protocol
from replay_tf.reverb._checks import Demand
from replay_tf.reverb._descriptions import table_to_json
from replay_tf.reverb._protocol import Reply
from replay_tf.reverb._waiting import SLICE_SECONDS
from replay_tf.reverb.checkpointers import CheckpointerBase
from replay_tf.reverb.table import Table


class Hosted:
    """What the sessions of one server share.

    Attributes:
        writers: The writers of other processes, by the ids that those have given them.
    """

    def __init__(
        self, store: ItemStore, tables: list[Table], checkpointer: CheckpointerBase
    ) -> None:
        self.store = store
        self.tables = tables
        self.checkpointer = checkpointer
        self.writers: dict[int, Writer] = {}


class Session:
    """The server's end of one connection.

    No request waits for longer than a slice, and none both waits and samples. So a client that is
    killed or suspended while it waits takes no item.
    """

    def __init__(self, hosted: Hosted) -> None:
        self._hosted = hosted
        self._store = hosted.store
        self._writers: dict[int, tuple[Writer, str]] = {}  # Each has its layout's JSON, by its id.
        self._decoders: dict[str, ChunkDecoder] = {}  # By their layouts' JSON.

    def answer(self, request: bytes) -> bytes:
        """Carries out a request, and returns the reply, which has the error if there is one."""
        try:
            header, arrays = messages.decode(request)
            with _protocol.checking("request"):
                name, *arguments = cast(list, header)
                result, arrays_out = _REQUESTS[name](self, *arguments, *arrays)
            reply = messages.encode([result, None], arrays_out)
            what = "the size in bytes of an item that goes to another process"
            limits.whole_number(what, len(reply), 0, MAX_MESSAGE_BYTES)
            return reply
        except Exception as error:
            return messages.encode([None, _protocol.error_to_json(error)])

    def close(self) -> None:
        """Lets go of the steps that its writers keep. Their items stay."""
        for id in list(self._writers):
            self._forget(id)

    def greet(self) -> Reply:
        return Reply([_protocol.VERSION, list(map(table_to_json, self._hosted.tables))])

    def counts(self) -> Reply:
        names = [table.name for table in self._hosted.tables]
        return Reply({name: self._store.counts(name) for name in names})

    def sample(self, table: str, max_items: int, demand: str, known: dict[str, int]) -> Reply:
        max_items = limits.whole_number("max_items", max_items, 1, 1 << 80)
        _check_counts(known)
        counts = self._store.counts(table)
        items = self._store.draw(table, max_items, Demand.from_json(demand).check)
        if items is None:
            return Reply([counts, None, None])
        steps = _protocol.packed_steps(items.steps, known)
        infos = items.infos.view(np.uint8)
        return Reply([counts, steps.result, items.columns], [*steps.arrays, infos])

    def wait_to_sample(self, table: str, seconds: float) -> Reply:
        return Reply(self._store.wait_to_sample(table, _checked_slice(seconds)))

    def mutate(
        self, table: str, keys: np.ndarray, priorities: np.ndarray, deleted_keys: np.ndarray
    ) -> Reply:
        arrays = keys, priorities, deleted_keys
        kinds = [(array.dtype, array.ndim) for array in arrays]
        if kinds != [(np.int64, 1), (np.float64, 1), (np.int64, 1)] or len(keys) != len(priorities):
            raise ValueError("the keys and priorities do not fit")
        self._store.mutate(table, *map(np.copy, arrays))  # The kernel is for writable arrays.
        return Reply()

    def reset(self, table: str) -> Reply:
        self._store.reset(table)
        return Reply()

    def checkpoint(self) -> Reply:
        return Reply(self._hosted.checkpointer._save(self._store))

    def read(self, id: int, start: int, stop: int, known: dict[str, int]) -> Reply:
        writer = self._any_writer(id)
        _check_counts(known)
        steps = self._store.read(writer, _checked_span(writer, start, stop))
        return _protocol.packed_steps(steps, known)

    def wait_for_items(self, id: int, max_waiting: int, seconds: float) -> Reply:
        writer = self._any_writer(id)
        reason = self._store.wait_for_items(writer, max_waiting, _checked_slice(seconds))
        return Reply([reason, len(writer.held_up)])

    def write(
        self,
        commands: list,
        columns: list,
        layouts: list[str],
        unused: list[str],
        *chunks: np.ndarray,
    ) -> Reply:
        """Does what a process's writers have done, in order, as `Outbox` has recorded it.

        Args:
            commands: Each is a name, a writer's id, and further arguments.
            columns: The columns of the new items, which refer to them by number.
            layouts: The JSON of each chunk's layout.
            unused: The layouts whose encoders the client has dropped since.
            *chunks: The new steps of each layout.

        Returns:
            The id of each writer that has made items, with how many of its items may be held up.

        Raises:
            ValueError: The request is malformed.
        """
        steps = {
            layout: self._decoder(layout).decode(chunk.tobytes())
            for layout, chunk in zip(layouts, chunks, strict=True)
        }
        for layout in unused:
            self._decoders.pop(layout, None)
        appended: collections.Counter[str] = collections.Counter()
        checked: dict[tuple[str, int], tuple[Columns, int]] = {}
        held_up = {}
        for name, id, *arguments in commands:
            if name == "open":
                self._open(id, *arguments)
                continue
            writer, layout = self._writers[id]
            if name == "append":
                self._store.append_encoded(writer, steps[layout], appended[layout])
                appended[layout] += 1
            elif name == "item":
                table, priority, start, stop, number = arguments
                if (layout, number) not in checked:
                    checked[layout, number] = _checked_columns(columns[number], writer.layout)
                own_columns, shortest = checked[layout, number]
                span = _checked_span(writer, start, stop, shortest)
                self._store.create_item(table, float(priority), writer, span, own_columns)
                held_up[id] = len(writer.held_up)
            elif name == "release":
                self._store.release(writer)
            elif name == "forget":
                self._forget(id)
            else:
                raise ValueError(f"there is no command {name!r:.80}")
        return Reply(list(held_up.items()))

    def _decoder(self, layout: str) -> ChunkDecoder:
        if layout not in self._decoders:
            self._decoders[layout] = ChunkDecoder(_protocol.options_for(layout))
        return self._decoders[layout]

    def _open(self, id: int, layout: str, max_kept: int) -> None:
        if id in self._hosted.writers:
            raise ValueError("two writers have one id")
        max_kept = limits.whole_number("num_keep_alive_refs", max_kept, 1, limits.MAX_KEPT_STEPS)
        writer = Writer(self, _protocol.options_for(layout).layout, max_kept)
        self._writers[id] = writer, layout
        self._hosted.writers[id] = writer

    def _forget(self, id: int) -> None:
        writer, _ = self._writers.pop(id)
        del self._hosted.writers[id]
        self._store.release(writer, close=True)

    def _any_writer(self, id: int) -> Writer:
        """Returns a writer, whose steps may come over another of its process's connections."""
        writer = self._hosted.writers.get(id)
        if writer is None:
            raise ClosedError("the writer has lost its connection to the server")
        return writer


_REQUESTS: dict[str, Callable[..., Reply]] = {
    name: getattr(Session, name)
    for name in "greet counts sample wait_to_sample mutate reset checkpoint".split()
    + "read wait_for_items write".split()
}


def _checked_slice(seconds: float) -> float:
    return limits.real_number("a wait", seconds, 0, SLICE_SECONDS)


def _check_counts(known: dict[str, int]) -> None:
    if not all(type(count) is int and count >= 0 for count in known.values()):
        raise ValueError("a count of references is out of range")


def _checked_span(writer: Writer, start: int, stop: int, shortest: int = 1) -> range:
    """Returns positions that a writer has reached. The store checks that it still keeps them."""
    span = range(start, stop)
    if len(span) < shortest or stop > writer.next_position():
        raise ValueError("a span is out of range")
    return span


def _checked_columns(description: list, layout: Layout) -> tuple[Columns, int]:
    """Returns an item's columns, and the fewest steps that they fit."""
    columns = tuple(Column.from_json(column, layout) for column in description)
    return columns, max(map(Column.shortest_span, columns))
