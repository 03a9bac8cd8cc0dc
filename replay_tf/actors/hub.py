"""The learner's end of the streams that actor processes on this machine write."""

from __future__ import annotations

import contextlib
import functools
import secrets
import socket
import threading
import time

from replay_tf.actors import publishing
from replay_tf.actors.chunks import ChunkDecoder
from replay_tf.actors.hub_link import (
    NO_STREAM,
    STORED,
    VERSION,
    HubAddress,
    HubLink,
    HubSubscription,
    receive_greeting,
    receive_version,
)
from replay_tf.actors.sockets import Channel, accepted, listen
from replay_tf.actors.writers import Writer
from replay_tf.collect.types import LocalBuffer
from replay_tf.core import limits
from replay_tf.core.buffer import buffer_of
from replay_tf.core.errors import ClosedError, ReplayError, ReplayTimeoutError, logger
from replay_tf.core.spec.types import NestedArray

_GREETING_SECONDS = 10.0


class _Session(Channel):
    """One writer's connection, served by a thread of its own so that it can block nobody."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection, _GREETING_SECONDS)
        self.reason_to_end: str | None = None
        self.has_ended = threading.Event()
        self.is_subscription = False

    def end(self, reason: str) -> None:
        """Hangs up once the chunks that have arrived are stored, whatever the rate limiter says."""
        self.reason_to_end = reason
        if self.is_subscription:  # Its thread may be sending to an actor that does not read.
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)
        else:
            self.stop_receiving()


class ActorHub:
    """A server that stores in a buffer what its writers send from other processes on this machine.

    It listens on a Unix socket in a folder that only your user can enter, or on Windows on a
    loopback port. A writer must show a random secret. Nothing that it sends is unpickled, and all
    of it is checked. An actor that dies affects no other. Leaving a `with` block closes the hub.

    Writers compress their frames, each against reference frames of its own, which take about 1 MB
    for each stream. If the buffer's `max_bytes` is under 16 times their total, the hub compresses
    arriving frames anew against the buffer's own, which takes about as long as `add_batch` would.

    Args:
        buffer: A buffer in this process. If it has a codec of your own, that must be picklable or
            a module.
        timeout: How many seconds a writer waits for the hub to store a chunk before it raises.
            That includes any time when a process is suspended. Raise it if the buffer has a rate
            limiter, and the learner may pause for longer.

    Raises:
        InvalidArgumentError: The buffer is not in this process, or the timeout is under 0.001.

    Example:
        Here the writer stays in this process. An actor would get it as an argument of its
        `multiprocessing.Process`.

        >>> buffer = replay_tf.ReplayBuffer(replay_tf.ArraySpec((), np.int32), 100)
        >>> with replay_tf.ActorHub(buffer) as hub, hub.writer() as writer:
        ...     for number in range(5):
        ...         writer.add_batch(number)
        >>> len(buffer)
        5
    """

    def __init__(self, buffer: LocalBuffer, *, timeout: float = 600.0) -> None:
        self._buffer = buffer_of(buffer, "ActorHub")
        self._timeout = limits.real_number("timeout", timeout, 0.001)
        self._options = self._buffer.options.portable()
        self._cleanup = contextlib.ExitStack()
        self._listener = self._cleanup.enter_context(listen(self._cleanup))
        self._address = HubAddress(self._listener.getsockname(), secrets.token_bytes(32))
        self._sessions: list[_Session] = []  # Only the accepting thread changes it.
        self._owners: dict[int, _Session] = {}
        self._owners_lock = threading.Lock()
        self._published = 0, b""  # It is the newest nest's version and its message.
        self._publishing_lock = threading.Lock()
        self._is_closed = False
        self._acceptor = threading.Thread(target=self._accept, name="replay_tf-hub", daemon=True)
        self._acceptor.start()

    def __enter__(self) -> ActorHub:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def writer(self, stream: int = 0) -> Writer:
        """Returns a writer for one stream, to pass to an actor's process.

        Args:
            stream: The stream that it writes.

        Returns:
            A picklable writer. Its pickle holds the hub's secret, so treat it as a password.

        Raises:
            InvalidArgumentError: The buffer has no such stream.
            ClosedError: The hub is closed.
        """
        stream = self._options.checked_stream(stream)
        self._check_open()
        open_link = functools.partial(HubLink, self._address, stream, self._timeout)
        subscribe = functools.partial(HubSubscription, self._address, self._timeout)
        return Writer(self._options, open_link, stream, subscribe)

    def publish(self, nest: NestedArray) -> None:
        """Copies a nest, such as a network's weights, for `Writer.latest` to return.

        It waits for no actor, and keeps only the newest nest.

        Args:
            nest: Dicts, lists, tuples and namedtuples of arrays, numbers, strings, variables or
                eager tensors, with up to 2 GB in all.

        Raises:
            InvalidArgumentError: A leaf is none of those, or the nest is too large.
            ClosedError: The hub is closed.
        """
        self._check_open()
        message = publishing.encoded(nest)
        with self._publishing_lock:
            version, _ = self._published
            self._published = version + 1, message

    def close(self) -> None:
        """Stores every chunk that has arrived, whatever the rate limiter says, and hangs up.

        The buffer stays open. A writer raises `ClosedError` when it next sends, or asks for
        the latest nest.

        Raises:
            ReplayTimeoutError: The chunks were not stored within the hub's `timeout`.
        """
        self._is_closed = True
        self._acceptor.join()
        self._cleanup.close()
        for session in self._sessions:
            session.end("it was closed")
        self._buffer.limiter.wake()
        deadline = time.monotonic() + self._timeout
        for session in self._sessions:
            if not session.has_ended.wait(max(deadline - time.monotonic(), 0)):
                raise ReplayTimeoutError(f"the hub could not drain in {self._timeout:g} s")

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError("the hub is closed")

    def _accept(self) -> None:
        for connection in accepted(self._listener, lambda: self._is_closed):
            session = _Session(connection)
            self._sessions = [one for one in self._sessions if not one.has_ended.is_set()]
            self._sessions.append(session)
            threading.Thread(
                target=self._serve, args=(session,), name="replay_tf-writer", daemon=True
            ).start()

    def _serve(self, session: _Session) -> None:
        try:
            stream = receive_greeting(session, self._address.secret)
            if stream == NO_STREAM:
                self._serve_subscription(session)
            else:
                self._take_over(self._options.checked_stream(stream), session)
                self._store_chunks(stream, session)
        except (ReplayError, MemoryError) as error:
            session.reason_to_end = str(error) or type(error).__name__
            if not isinstance(error, ClosedError):
                logger.warning("The hub dropped a writer: %s", session.reason_to_end)
        except OSError:
            pass  # The writer has gone, or the hub is ending the session.
        finally:
            if session.reason_to_end and not session.is_subscription:
                with contextlib.suppress(OSError):
                    session.send(session.reason_to_end.encode()[:1000])
            session.close()
            session.has_ended.set()

    def _serve_subscription(self, session: _Session) -> None:
        session.is_subscription = True
        session.socket.settimeout(None)  # An actor may idle, and `end` wakes this thread.
        while session.reason_to_end is None:
            self._send_published(session, receive_version(session))

    def _send_published(self, session: _Session, known_version: int) -> None:
        version, message = self._published
        session.send(VERSION.pack(version))
        if version != known_version:
            session.send(message)

    def _take_over(self, stream: int, session: _Session) -> None:
        with self._owners_lock:
            previous = self._owners.get(stream)
            self._owners[stream] = session
        if previous:
            previous.end(f"another writer has taken over stream {stream}")
            self._buffer.limiter.wake()
            previous.has_ended.wait(self._timeout)
        self._buffer.cut(stream)

    def _store_chunks(self, stream: int, session: _Session) -> None:
        decoder = ChunkDecoder(self._buffer.options)
        session.socket.settimeout(None)  # An actor may idle, and `end` wakes this thread.
        with self._buffer.limiter.in_background(lambda: session.reason_to_end is not None):
            while True:
                with contextlib.suppress(OSError):  # A writer that has gone may have sent more.
                    session.send(STORED)  # The first of these confirms the greeting.
                self._buffer.add_encoded(stream, decoder.decode(session.receive()))
