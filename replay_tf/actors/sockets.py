"""Messages over a local socket, with a time limit on every wait. Nothing here unpickles."""

import contextlib
import dataclasses
import hmac
import io
import multiprocessing.connection
import os
import secrets
import socket
import struct
import tempfile

from replay_tf.actors.chunks import MAX_CHUNK_BYTES
from replay_tf.core.errors import ClosedError, ReplayTimeoutError

_LENGTH = struct.Struct("<I")
_HELLO = struct.Struct("<32sI")  # The secret, and the stream.
_MAX_REPLY_BYTES = 1 << 16
_MAX_UNREAD_BYTES = 1 << 24  # More than a system holds for one socket.
_MOST_UNCONFIRMED = 4
_LONGEST_SOCKET_PATH = 90

STORED = b""  # Any other reply is the reason why the hub hung up.


class Channel:
    def __init__(self, connection: socket.socket, timeout: float | None) -> None:
        self._socket = connection
        self._is_stopping = False
        self._rest: io.BytesIO | None = None  # What had arrived when receiving stopped.
        self.set_timeout(timeout)

    def set_timeout(self, timeout: float | None) -> None:
        self._socket.settimeout(timeout)

    def send(self, message: bytes) -> None:
        self._socket.sendall(_LENGTH.pack(len(message)) + message)

    def receive(self, most: int = MAX_CHUNK_BYTES) -> bytes:
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if size > most:
            raise ConnectionError(f"a message of {size:,} bytes is too long")
        return self._read(size)

    def stop_receiving(self) -> None:
        """What has arrived can still be read; then `receive` raises, also in another thread."""
        self._is_stopping = True
        # A shutdown wakes the reader, but outside Linux it also drops what is unread. If there is
        # any, the reader wakes anyway, and drains it first.
        with contextlib.suppress(OSError, ValueError):  # It may be closed already.
            if not self._has_unread():
                self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            parts.append(self._read_some(min(size, 1 << 20)))
            if not parts[-1]:
                raise ConnectionError("the other end has gone")
            size -= len(parts[-1])
        return b"".join(parts)

    def _read_some(self, most: int) -> bytes:
        if not self._is_stopping:
            return self._socket.recv(most)
        if self._rest is None:
            unread = self._socket.recv(_MAX_UNREAD_BYTES) if self._has_unread() else b""
            self._rest = io.BytesIO(unread)
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)
        return self._rest.read(most)

    def _has_unread(self) -> bool:
        return bool(multiprocessing.connection.wait([self._socket], 0))


class Listener:
    """A Unix socket in a folder that only this user can enter, or, on Windows, a loopback port.

    Either way a client must first show a secret that only writers have.
    """

    def __init__(self) -> None:
        self.secret = secrets.token_bytes(32)
        self._folder: tempfile.TemporaryDirectory | None = None
        if hasattr(socket, "AF_UNIX"):
            is_short = len(os.fsencode(tempfile.gettempdir())) + 20 < _LONGEST_SOCKET_PATH
            self._folder = tempfile.TemporaryDirectory(
                None, "replay-", None if is_short else "/tmp"
            )
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.bind(os.path.join(self._folder.name, "hub"))
        else:
            self._socket = socket.socket()
            self._socket.bind(("127.0.0.1", 0))
        self._socket.listen(socket.SOMAXCONN)
        self._socket.settimeout(0.1)
        self.address = self._socket.getsockname()

    def accept(self, timeout: float) -> Channel | None:
        """The next client, if one comes soon."""
        try:
            return Channel(self._socket.accept()[0], timeout)
        except TimeoutError:
            return None

    def greeted_stream(self, channel: Channel) -> int:
        hello = channel.receive(_HELLO.size).ljust(_HELLO.size)
        secret, stream = _HELLO.unpack(hello)
        if not hmac.compare_digest(secret, self.secret):
            raise ConnectionError("wrong secret")
        return stream

    def close(self) -> None:
        self._socket.close()
        if self._folder:
            self._folder.cleanup()


@dataclasses.dataclass(frozen=True)
class HubRoute:
    address: str | tuple[str, int]
    secret: bytes = dataclasses.field(repr=False)
    stream: int
    timeout: float

    def connect(self) -> "_HubLink":
        return _HubLink(self)


class _HubLink:
    def __init__(self, route: HubRoute) -> None:
        self._timeout = route.timeout
        family = socket.AF_UNIX if isinstance(route.address, str) else socket.AF_INET
        connection = socket.socket(family)
        self._channel = Channel(connection, route.timeout)
        self._unconfirmed = 0
        try:
            connection.connect(route.address)
            self.send(_HELLO.pack(route.secret, route.stream))
            self.wait()
        except BaseException as error:
            connection.close()
            if type(error) in (FileNotFoundError, ConnectionRefusedError):
                raise self._explained(error) from None
            raise

    def send(self, chunk: bytes) -> None:
        self._confirm(_MOST_UNCONFIRMED - 1)
        self._unconfirmed += 1
        try:
            self._channel.send(chunk)
        except TimeoutError as error:
            raise self._explained(error) from None
        except OSError:
            self.wait()  # Raises the hub's reason, if it gave one.
            raise

    def wait(self) -> None:
        self._confirm(0)

    def close(self) -> None:
        self._channel.close()

    def _confirm(self, down_to: int) -> None:
        while self._unconfirmed > down_to:
            try:
                reply = self._channel.receive(_MAX_REPLY_BYTES)
            except OSError as error:
                raise self._explained(error) from None
            if reply != STORED:
                raise ClosedError(f"the hub hung up: {reply.decode(errors='replace')}")
            self._unconfirmed -= 1

    def _explained(self, error: BaseException) -> Exception:
        if isinstance(error, TimeoutError):
            return ReplayTimeoutError(
                f"the hub has stored nothing for {self._timeout:g} s, with {self._unconfirmed} "
                "chunk(s) waiting; the learner may be stuck, or its rate limiter shut"
            )
        return ClosedError(f"the hub is closed, or its learner has died ({error})")
