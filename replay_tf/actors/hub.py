"""The learner's end of the streams that actor processes on this machine write."""

import contextlib
import threading
import time
from typing import Any

from replay_tf.actors.chunks import ChunkDecoder
from replay_tf.actors.sockets import STORED, Channel, HubRoute, Listener
from replay_tf.actors.writers import Writer
from replay_tf.core import limits
from replay_tf.core.buffer import buffer_of
from replay_tf.core.errors import ClosedError, ReplayError, ReplayTimeoutError, logger

_GREETING_SECONDS = 10.0


class _Session:
    """One writer's connection, served by a thread of its own so that it can block nobody."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.ending: str | None = None  # Why the hub is hanging up.
        self.has_ended = threading.Event()

    def end(self, reason: str) -> None:
        """The chunks that have arrived are still stored, whatever the rate limiter says."""
        self.ending = reason
        self.channel.stop_receiving()


class ActorHub:
    """Stores in `buffer` what its writers send from other processes on this machine.

    A writer that hears nothing for `timeout` seconds raises. Leaving the `with` block, or `close`,
    stores every chunk that has arrived.
    """

    def __init__(self, buffer: Any, *, timeout: float = 600.0) -> None:
        self._buffer = buffer_of(buffer, "ActorHub")
        self._timeout = limits.real_number("timeout", timeout, 0.001)
        self._options = self._buffer.options.portable()
        self._listener = Listener()
        self._lock = threading.Lock()
        self._sessions: set[_Session] = set()
        self._owners: dict[int, _Session] = {}
        self._is_closed = False
        self._acceptor = threading.Thread(target=self._accept, name="replay_tf-hub", daemon=True)
        self._acceptor.start()

    def __enter__(self) -> "ActorHub":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def writer(self, stream: int = 0) -> Writer:
        """A picklable writer for one stream. Treat its pickle as a password."""
        stream = self._options.checked_stream(stream)
        if self._is_closed:
            raise ClosedError("the hub is closed")
        route = HubRoute(self._listener.address, self._listener.secret, stream, self._timeout)
        return Writer(self._options, route, stream)

    def close(self) -> None:
        self._is_closed = True
        self._acceptor.join()
        self._listener.close()
        with self._lock:
            sessions = list(self._sessions)
        for session in sessions:
            session.end("it was closed")
        self._buffer.limiter.wake()
        deadline = time.monotonic() + self._timeout
        for session in sessions:
            if not session.has_ended.wait(max(deadline - time.monotonic(), 0)):
                raise ReplayTimeoutError(f"the hub could not drain in {self._timeout:g} s")

    def _accept(self) -> None:
        while not self._is_closed:
            try:
                channel = self._listener.accept(_GREETING_SECONDS)
            except OSError as error:  # Out of file descriptors, say, until a writer leaves.
                logger.warning("The hub cannot accept a writer: %s", error)
                time.sleep(1)
                continue
            if channel:
                session = _Session(channel)
                with self._lock:
                    self._sessions.add(session)
                name = "replay_tf-writer"
                threading.Thread(None, self._serve, name, (session,), daemon=True).start()

    def _serve(self, session: _Session) -> None:
        channel = session.channel
        try:
            stream = self._options.checked_stream(self._listener.greeted_stream(channel))
            self._take_over(stream, session)
            self._receive(stream, session)
        except (ReplayError, MemoryError) as error:
            session.ending = str(error) or type(error).__name__
            if not isinstance(error, ClosedError):
                logger.warning("The hub dropped a writer: %s", session.ending)
        except OSError:
            pass  # The writer has gone, or the hub is ending the session.
        finally:
            with contextlib.suppress(OSError):
                if session.ending:
                    channel.send(session.ending.encode()[:1000])
            channel.close()
            with self._lock:
                self._sessions.discard(session)
            session.has_ended.set()

    def _take_over(self, stream: int, session: _Session) -> None:
        with self._lock:
            previous, self._owners[stream] = self._owners.get(stream), session
        if previous:
            previous.end(f"another writer has taken over stream {stream}")
            self._buffer.limiter.wake()
            previous.has_ended.wait(self._timeout)
        self._buffer.cut(stream)

    def _receive(self, stream: int, session: _Session) -> None:
        decoder = ChunkDecoder(self._buffer.options)
        session.channel.set_timeout(None)  # An actor may idle; `end` wakes this thread.
        with self._buffer.limiter.in_background(lambda: session.ending is not None):
            while True:
                with contextlib.suppress(OSError):  # A writer that has gone may have sent more.
                    session.channel.send(STORED)
                self._buffer.add_encoded(stream, decoder.decode(session.channel.receive()))
