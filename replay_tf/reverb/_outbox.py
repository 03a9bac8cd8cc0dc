"""The steps and items of this process's writers, on their way to a server in another process."""

import contextlib
import copy
import dataclasses
import multiprocessing.util
import secrets
import threading
from collections.abc import Callable

import numpy as np

from replay_tf.actors import messages
from replay_tf.actors.chunks import ChunkEncoder
from replay_tf.actors.sockets import Channel
from replay_tf.core.errors import ClosedError, ReplayError, logger
from replay_tf.core.tables.contents import table_named
from replay_tf.core.tables.item_layouts import Columns
from replay_tf.core.tables.step_kernels import NEXT, OLDEST
from replay_tf.core.tables.steps import MOST_IN_USE, CopiedSteps, Writer
from replay_tf.core.tables.table import TableSettings
from replay_tf.core.threads.locks import new_lock
from replay_tf.core.threads.waiting import Waiters
from replay_tf.reverb import _protocol
from replay_tf.reverb._connections import NO_ANSWER, Connections, parsed
from replay_tf.reverb._protocol import StepUnpacker
from replay_tf.reverb._waiting import wait_for_server

_LONGEST_HOLD_SECONDS = 0.02  # An item waits so long for others to share its message.
_IDLE_SECONDS = 0.25  # An idle sender looks this often whether the server is still there.
_FULL_COMMANDS = 1024
_EXIT_SECONDS = 10.0


@dataclasses.dataclass(eq=False)
class _Record:
    """What the outbox knows of one writer."""

    layout: str  # Its layout's JSON.
    id: int = dataclasses.field(default_factory=lambda: secrets.randbits(63))
    made: int = 0  # How many items it has made.
    confirmed: int = 0  # How many of those the server has.
    held_up: int = 0  # At most so many of those wait for a rate limiter.

    @property
    def unconfirmed(self) -> int:
        return self.made - self.confirmed


class Outbox:
    """An `ItemSink` that checks and compresses what writers give it, and sends it in batches.

    A thread of its own sends, so that an item arrives without a flush, and no Ctrl-C can cut a
    message short. Writers go on while one message is under way, and wait only if the next is full.
    Those with equal layouts share an encoder, and so their dictionaries and recent frames.

    Attributes:
        failure: What has ended the sending. Its writers raise that from then on.
    """

    def __init__(
        self, connections: Connections, unpacker: StepUnpacker, tables: dict[str, TableSettings]
    ) -> None:
        self.failure: Exception | None = None
        self._connections = connections
        self._unpacker = unpacker
        self._tables = tables
        self._lock = new_lock()
        self._waiting_writers = Waiters(self._lock)
        self._waiting_sender = Waiters(self._lock)
        self._records: dict[Writer, _Record] = {}
        self._encoders: dict[str, ChunkEncoder] = {}  # By layout, the least recently used first.
        # Messages are numbered from 1. These are the latest that is taken, that is confirmed, and
        # that somebody may wait for. A message of steps alone is sent only once it is full.
        self._taken = self._confirmed = self._wanted = 0
        self._begin_message()
        # Unlike `atexit`, it also runs at the end of a `multiprocessing.Process`.
        self._at_exit = multiprocessing.util.Finalize(None, self.send_rest, exitpriority=0)
        threading.Thread(target=self._run, name="replay_tf-outbox", daemon=True).start()

    def append(self, writer: Writer, leaves: list) -> None:
        self._wait_for_room()
        with self._lock:
            record = self._records.get(writer) or self._open(writer)
            encoder = self._encoders.get(record.layout) or self._new_encoder(record.layout)
            self._add_step(writer, record, encoder, leaves)
            self._send_if_full(encoder.is_full())

    def create_item(
        self, table: str, priority: float, writer: Writer, span: range, columns: Columns
    ) -> None:
        self._wait_for_room()
        table_named(table, self._tables).check_priority(priority)
        writer.check_item(span)
        with self._lock:
            record = self._records[writer]
            number = self._columns.setdefault(columns, len(self._columns))
            self._want_message()
            self._makers.add(record)
            record.made += 1
            self._commands.append(
                ("item", record.id, table, priority, span.start, span.stop, number)
            )
            self._send_if_full()
        if multiprocessing.util.is_exiting():  # A thread has outlasted the call of `send_rest`.
            self.catch_up()

    def read(self, writer: Writer, span: range) -> CopiedSteps:
        writer.check_kept(span)
        with self._lock:
            self._want_message()
        self.catch_up()
        self._check_open()
        held, known = self._unpacker.held()
        id = self._records[writer].id
        reply = self._connections.call("read", id, span.start, span.stop, known)
        with _protocol.checking("step"):
            return self._unpacker.unpack(reply, held)

    def release(self, writer: Writer, *, close: bool = False) -> None:
        """Lets go of the steps that a writer keeps. It is forgotten only once it is dropped."""
        with self._lock:
            if writer in self._records and writer.kept_positions():
                writer.cursor[OLDEST] = writer.cursor[NEXT]
                self._commands.append(("release", self._records[writer].id))
                self._want_message()

    def wait_for_items(self, writer: Writer, max_waiting: int, seconds: float) -> str | None:
        record = self._records[writer]

        def why_unconfirmed() -> str | None:
            if record.unconfirmed + record.held_up <= max_waiting:
                return None
            self._check_open()
            if not record.unconfirmed:
                return None
            self._hurry()
            return f"the server has not yet confirmed {record.unconfirmed:,} item(s)"

        reason = self._waiting_writers.retry(why_unconfirmed, seconds)
        if reason or record.unconfirmed + record.held_up <= max_waiting:
            return reason
        reply = self._connections.call_waiting(
            "wait_for_items", record.id, max_waiting, seconds=seconds
        )
        if reply is None:
            return NO_ANSWER
        reason, record.held_up = reply.result
        return reason

    def catch_up(self, timeout: float | None = None) -> None:
        """Waits until the server has all the items so far, or the sending has failed."""
        wanted = self._wanted
        if self._confirmed < wanted:
            self._wait_until(lambda: self._confirmed >= wanted, timeout)

    def send_rest(self) -> None:
        """Sends the items that were never flushed, as the program ends."""
        with contextlib.suppress(ReplayError):
            self.catch_up(_EXIT_SECONDS)
        with self._lock:
            lost = sum(record.unconfirmed for record in self._records.values())
        if lost and not self._connections.known_end:
            logger.warning("%d item(s) were never flushed, and may not be in their tables.", lost)

    def _open(self, writer: Writer) -> _Record:
        record = _Record(_protocol.layout_to_json(writer.layout))
        self._commands.append(("open", record.id, record.layout, writer.max_kept))
        self._records[writer] = record
        return record

    def _add_step(
        self, writer: Writer, record: _Record, encoder: ChunkEncoder, leaves: list
    ) -> None:
        """Adds a step and its command, or neither, whatever interrupts it."""
        position = writer.next_position()
        oldest = max(writer.cursor.item(OLDEST), position + 1 - writer.max_kept)
        steps_before = len(encoder.waiting)
        commands_before = len(self._commands)
        try:
            encoder.add(leaves)
            self._commands.append(("append", record.id))
            writer.cursor[:] = oldest, position + 1
        except BaseException:
            del encoder.waiting[steps_before:]
            del self._commands[commands_before:]
            writer.cursor[NEXT] = position
            raise

    def _new_encoder(self, layout: str) -> ChunkEncoder:
        encoder = self._encoders[layout] = ChunkEncoder(_protocol.options_for(layout))
        return encoder

    def _check_open(self) -> None:
        if self.failure:
            raise copy.copy(self.failure)
        if self._connections.known_end:
            raise ClosedError(self._connections.known_end)

    def _wait_for_room(self) -> None:
        if self._is_full:
            self._wait_until(lambda: not self._is_full, None)
        self._check_open()

    def _wait_until(self, is_done: Callable[[], bool], timeout: float | None) -> None:
        """Has the sender hurry until `is_done` returns true, or the sending has failed."""

        def why_not_done() -> str | None:
            has_ended = self.failure or self._connections.known_end
            if has_ended or is_done():
                return None
            self._hurry()
            return NO_ANSWER

        wait_for_server(
            "send steps",
            timeout,
            lambda seconds: self._waiting_writers.retry(why_not_done, seconds),
        )

    def _want_message(self) -> None:
        """Has the next message sent soon, whether or not it gets full."""
        if self._wanted <= self._taken:
            self._wanted = self._taken + 1
            self._waiting_sender.wake_all()

    def _hurry(self) -> None:
        """Has the next message sent at once, if it is wanted."""
        if self._wanted > self._taken:
            self._is_urgent = True
            self._waiting_sender.wake_all()

    def _send_if_full(self, is_chunk_full: bool = False) -> None:
        if is_chunk_full or len(self._commands) >= _FULL_COMMANDS:
            self._want_message()
            self._hurry()
            self._is_full = True

    def _begin_message(self) -> None:
        self._commands: list[tuple] = []
        self._columns: dict[Columns, int] = {}  # Items refer to their columns by these numbers.
        self._makers: set[_Record] = set()  # The writers of its items.
        self._is_full = self._is_urgent = False

    def _run(self) -> None:
        try:
            with self._connections.borrowed() as channel:
                while True:
                    self._wait_until_due()
                    self._send(channel)
        except Exception as error:
            self._at_exit.cancel()
            with self._lock:
                self.failure = error.with_traceback(None)
                self._encoders.clear()  # They hold megabytes of recent frames.
                self._waiting_writers.wake_all()

    def _wait_until_due(self) -> None:
        wait = self._waiting_sender.retry
        while wait(lambda: None if self._wanted > self._taken else "it is idle", _IDLE_SECONDS):
            if why := self._connections.why_closed():
                raise ClosedError(why)
            with self._lock:
                self._forget_dropped_writers()
        wait(lambda: None if self._is_urgent else "more may come", _LONGEST_HOLD_SECONDS)

    def _send(self, channel: Channel) -> None:
        with self._lock:
            self._forget_dropped_writers()
            message = self._message()
            made = {record: record.made for record in self._makers}
            self._taken += 1
            self._begin_message()
            self._waiting_writers.wake_all()
        held_up = dict(parsed(self._connections.exchange(channel, message)).result)
        with self._lock:
            for record, count in made.items():
                record.confirmed = count
                record.held_up = held_up.get(record.id, record.held_up)
            self._confirmed += 1
            self._waiting_writers.wake_all()

    def _message(self) -> bytes:
        """Takes the waiting steps, and returns the request for `Session.write`."""
        layouts = [layout for layout, encoder in self._encoders.items() if encoder.waiting]
        chunks = [np.frombuffer(self._encoders[layout].take(), np.uint8) for layout in layouts]
        for layout in layouts:
            self._encoders[layout] = self._encoders.pop(layout)
        unused = list(self._encoders)[:-MOST_IN_USE]
        for layout in unused:
            del self._encoders[layout]
        request = ["write", self._commands, list(self._columns), layouts, unused]
        return messages.encode(request, chunks)

    def _forget_dropped_writers(self) -> None:
        # They are polled, since a weak reference's callback could run in the middle of an append.
        for dropped in [writer for writer in self._records if writer.owner() is None]:
            dropped.cursor[OLDEST] = dropped.cursor[NEXT]
            self._commands.append(("forget", self._records.pop(dropped).id))
            self._want_message()
