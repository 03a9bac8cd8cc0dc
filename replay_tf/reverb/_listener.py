"""A server's socket, and a thread for each connection to it."""

import contextlib
import socket
import threading

from replay_tf.actors import sockets
from replay_tf.actors.sockets import Channel
from replay_tf.core.errors import InvalidArgumentError, logger
from replay_tf.core.threads.locks import new_lock, tell_of_forks
from replay_tf.reverb import _ports
from replay_tf.reverb._sessions import Hosted, Session

_lock = new_lock()  # It guards the claims on ports, and every listener's connections.


class Listener:
    """Holds a port, and serves whoever connects to it. It does not keep its server running.

    Where there can be no socket, it only picks the port.

    Args:
        port: The port to claim, or 0 for an automatic one.
        hosted: What it serves.

    Raises:
        InvalidArgumentError: A running server has the port.
        ReverbError: The user's folder of sockets is not private.
    """

    def __init__(self, port: int, hosted: Hosted) -> None:
        self.port = port or _ports.automatic_port()
        self._claim: _ports.Claim | None = None  # It is None again once the listener is closed.
        self._channels: set[Channel] = set()
        if not _ports.HAS_SOCKETS:
            return
        try:
            with _lock:
                self._listen(is_automatic=not port)
        except OSError as error:  # A program of one process needs no socket.
            logger.warning("Only this process can reach the server at %d: %s", self.port, error)
            return
        threading.Thread(
            target=self._accept, args=(hosted,), name="replay_tf-server", daemon=True
        ).start()

    def close(self) -> None:
        """Hangs up on every client, and frees the port. It waits for no thread."""
        with _lock:
            claim, self._claim = self._claim, None
            if claim:
                with self._socket, contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                for channel in list(self._channels):
                    with contextlib.suppress(OSError):  # Its own thread wakes, and closes it.
                        channel.socket.shutdown(socket.SHUT_RDWR)
                claim.release()

    def forget_other_threads(self) -> None:
        """Closes a forked child's copies of the sockets, which would hide the parent's death."""
        claim, self._claim = self._claim, None
        if claim:
            self._socket.close()
            for channel in self._channels:
                channel.socket.close()
            claim.forget()

    def _listen(self, is_automatic: bool) -> None:
        with contextlib.ExitStack() as on_failure:
            claim = self._claim_port(is_automatic)
            on_failure.callback(claim.release)
            _ports.remove_leftovers()
            self._socket = sockets.listen_at(str(claim.socket_path))
            on_failure.pop_all()
        self._claim = claim
        tell_of_forks(self)

    def _claim_port(self, is_automatic: bool) -> _ports.Claim:
        while True:
            try:
                return _ports.Claim(self.port)
            except BlockingIOError:
                if not is_automatic:
                    raise port_in_use(self.port, "another process") from None
                self.port = _ports.automatic_port()

    def _accept(self, hosted: Hosted) -> None:
        for connection in sockets.accepted(self._socket, lambda: self._claim is None):
            channel = Channel(connection, timeout=None)  # A client may idle, or be suspended.
            with _lock:
                if self._claim is None:
                    return channel.close()
                self._channels.add(channel)
            threading.Thread(
                target=self._serve, args=(channel, hosted), name="replay_tf-client", daemon=True
            ).start()

    def _serve(self, channel: Channel, hosted: Hosted) -> None:
        session = Session(hosted)
        try:
            with contextlib.suppress(OSError):  # The client has gone, or the server has stopped.
                while True:
                    channel.send(session.answer(channel.receive()))
        finally:
            session.close()
            with _lock:
                self._channels.remove(channel)
                channel.close()


def port_in_use(port: int, where: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"a server already has port {port}, in {where}; stop it first, or leave the port out"
    )
