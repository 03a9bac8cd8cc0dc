"""A client's connections to one run of a server in another process."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from replay_tf.actors import messages, sockets
from replay_tf.actors.messages import JsonValue
from replay_tf.actors.sockets import Channel
from replay_tf.core.errors import ClosedError
from replay_tf.core.threads.locks import new_lock, tell_of_forks
from replay_tf.reverb import _ports, _protocol
from replay_tf.reverb._protocol import Reply
from replay_tf.reverb._waiting import LONGEST_SECONDS, wait_for_server
from replay_tf.reverb.errors import DeadlineExceededError

NO_ANSWER = "the server does not answer; its process may be busy or suspended"
_HANGING_UP_SECONDS = 1.0
_LATE_SECONDS = 0.4
_FORKED = "this was made before the process was forked; make a new writer or iterator"


class Connections:
    """Sends requests to a server, each over a connection that no other thread is using.

    One more connection carries nothing, and so has something to read only once the server is gone.

    Attributes:
        known_end: Why it is closed, if that has been noticed already.

    Raises:
        FileNotFoundError: No server listens at the port.
        ConnectionError: The same, since the last one was killed.
    """

    def __init__(self, port: int) -> None:
        self.known_end: str | None = None
        self._port = port
        self._path = _ports.socket_path(port)
        self._lock = new_lock()
        self._sentinel = sockets.connect(self._path, LONGEST_SECONDS)
        self._idle: list[Channel] = []
        self._busy: set[Channel] = set()
        tell_of_forks(self)

    def why_closed(self) -> str | None:
        with self._lock:
            if not self.known_end and self._sentinel.has_unread():
                self.close(server_gone(self._port))
            return self.known_end

    def call(
        self, *request: JsonValue, arrays: Sequence[np.ndarray] = (), timeout: float | None = None
    ) -> Reply:
        """Has the server run a method of `Session`, and returns its reply or raises its error."""
        message = messages.encode(request, arrays)
        with self.borrowed() as channel:
            reply = self.exchange(channel, message, timeout)
        return parsed(reply)

    def call_waiting(self, *request: JsonValue, seconds: float) -> Reply | None:
        """Has the server wait for so many seconds, or returns None if it takes much longer."""
        try:
            return self.call(*request, seconds, timeout=seconds + _LATE_SECONDS)
        except DeadlineExceededError:
            return None

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Channel]:
        """Lends a connection. After an error it is closed, since a reply may be on its way."""
        channel = None
        try:
            channel = self._take()
            yield channel
        except BaseException as error:
            if channel:
                self._give_back(channel, is_sound=False)
            if isinstance(error, ConnectionError | FileNotFoundError):
                raise self._closed_error(error) from None
            raise
        self._give_back(channel, is_sound=True)

    def exchange(self, channel: Channel, request: bytes, timeout: float | None = None) -> bytes:
        """Sends a request, and returns the reply."""

        def wait_for_reply(seconds: float) -> str | None:
            if channel.has_unread(seconds):
                return None
            if why := self.why_closed():
                raise ClosedError(why)
            return NO_ANSWER

        channel.send(request)
        wait_for_server(f"hear from localhost:{self._port}", timeout, wait_for_reply)
        return channel.receive()

    def close(self, why: str) -> None:
        """Hangs up. The connections that are in use follow within a slice of waiting."""
        with self._lock:
            self.known_end = self.known_end or why
            for channel in (self._sentinel, *self._idle):
                channel.close()
            self._idle.clear()

    def forget_other_threads(self) -> None:
        """Closes a forked child's copies of the sockets, without hanging up for the parent."""
        for channel in (self._sentinel, *self._idle, *self._busy):
            channel.socket.close()
        self.close(_FORKED)

    def _take(self) -> Channel:
        with self._lock:
            if self.known_end:
                raise ClosedError(self.known_end)
            if not self._idle:
                self._idle.append(sockets.connect(self._path, LONGEST_SECONDS))
                if why := self.why_closed():  # Then the new connection is to a successor.
                    raise ClosedError(why)
            channel = self._idle.pop()
            self._busy.add(channel)
            return channel

    def _give_back(self, channel: Channel, is_sound: bool) -> None:
        with self._lock:
            self._busy.discard(channel)
            if is_sound and not self.known_end:
                self._idle.append(channel)
            else:
                channel.close()

    def _closed_error(self, cause: OSError) -> ClosedError:
        """Explains a lost connection. A server that ends closes all of them, but one by one."""
        with self._lock:
            if not self.known_end:
                self._sentinel.has_unread(_HANGING_UP_SECONDS)
            lost = f"the connection to the server at localhost:{self._port} was lost: {cause}"
            return ClosedError(self.why_closed() or lost)


def server_gone(port: int) -> str:
    return f"the server has stopped or died, at localhost:{port}"


def parsed(reply: bytes) -> Reply:
    """Returns what a server has answered, or raises the error that it has sent."""
    header, arrays = messages.decode(reply)
    with _protocol.checking("reply"):
        result, description = cast(list, header)
        error = description and _protocol.error_from_json(description)
    if error:
        raise error
    return Reply(result, arrays)
