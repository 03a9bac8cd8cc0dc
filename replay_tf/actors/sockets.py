"""Messages between processes of one user, over a local socket. Nothing here unpickles.

`multiprocessing.connection` would not do: it cannot limit how long a send or a handshake waits.
"""

import contextlib
import io
import multiprocessing.connection
import os
import socket
import struct
import tempfile
import time
from collections.abc import Callable, Iterator

from replay_tf.core import limits
from replay_tf.core.errors import logger

MAX_MESSAGE_BYTES = limits.MAX_ADD_BYTES * 3
Location = str | tuple[str, int]  # It is a socket's path, or on Windows a host and a port.

_LENGTH = struct.Struct("<I")
_ACCEPT_SECONDS = 0.1  # An accepting thread looks this often whether to stop.
_PORTION_BYTES = 1 << 20
_MAX_UNREAD_BYTES = 1 << 24  # This is more than a system holds for one socket.
_LONGEST_TEMP_FOLDER = 69  # A socket's whole path may have only about 100 bytes.


def listen(cleanup: contextlib.ExitStack) -> socket.socket:
    """Opens a Unix socket in a folder that only this user can enter, or on Windows a local port."""
    if not hasattr(socket, "AF_UNIX"):
        return socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    parent = None if len(tempfile.gettempdirb()) <= _LONGEST_TEMP_FOLDER else "/tmp"
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="replay-", dir=parent))
    return listen_at(os.path.join(folder, "hub"))


def listen_at(path: str) -> socket.socket:
    """Opens a Unix socket, which must be in a folder that only this user can enter."""
    return socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)


def accepted(listener: socket.socket, is_closed: Callable[[], bool]) -> Iterator[socket.socket]:
    """Yields each new connection to a listening socket, until `is_closed` returns true."""
    while not is_closed():
        try:
            listener.settimeout(_ACCEPT_SECONDS)
            yield listener.accept()[0]
        except TimeoutError:
            continue
        except OSError as error:  # It may be out of file descriptors until a process leaves.
            if not is_closed():
                logger.warning("A connection cannot be accepted: %s", error)
                time.sleep(1)


def connect(location: Location, timeout: float) -> "Channel":
    """Connects to a socket that `listen` has opened. Every wait ends after `timeout` seconds."""
    family = socket.AF_UNIX if isinstance(location, str) else socket.AF_INET
    channel = Channel(socket.socket(family), timeout)
    try:
        channel.socket.connect(location)
    except BaseException:
        channel.close()
        raise
    return channel


class Channel:
    """A connected socket that carries whole messages, each after its length."""

    def __init__(self, connection: socket.socket, timeout: float | None) -> None:
        connection.settimeout(timeout)
        self.socket = connection
        self._is_stopping = False
        self._unread: io.BytesIO | None = None  # It holds what had arrived when receiving stopped.

    def send(self, message: bytes) -> None:
        # Only the first portion is copied to go with the length.
        self.socket.sendall(_LENGTH.pack(len(message)) + message[:_PORTION_BYTES])
        if len(message) > _PORTION_BYTES:
            self.socket.sendall(memoryview(message)[_PORTION_BYTES:])

    def receive(self, max_bytes: int = MAX_MESSAGE_BYTES) -> bytes:
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if size > max_bytes:
            raise ConnectionError(f"a message of {size:,} bytes is too long")
        return self._read(size)

    def has_unread(self, seconds: float = 0) -> bool:
        """Tells whether something arrives within this time, or the other end hangs up."""
        return bool(multiprocessing.connection.wait([self.socket], seconds))

    def stop_receiving(self) -> None:
        """Makes `receive` raise, also in another thread, once what has arrived has been read."""
        self._is_stopping = True
        # A shutdown wakes the reader, but outside Linux it also drops what is unread. If there is
        # any, the reader wakes anyway, and drains it first.
        with contextlib.suppress(OSError, ValueError):  # It may be closed already.
            if not self.has_unread():
                self.socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        with self.socket, contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            parts.append(self._read_some(min(size, _PORTION_BYTES)))
            if not parts[-1]:
                raise ConnectionError("the other end has gone")
            size -= len(parts[-1])
        return b"".join(parts)

    def _read_some(self, max_bytes: int) -> bytes:
        if not self._is_stopping:
            return self.socket.recv(max_bytes)
        if self._unread is None:
            unread = self.socket.recv(_MAX_UNREAD_BYTES) if self.has_unread() else b""
            self._unread = io.BytesIO(unread)
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RD)
        return self._unread.read(max_bytes)
