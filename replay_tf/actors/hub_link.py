"""A writer's connection to its hub."""

import socket

from replay_tf.actors.sockets import _GREETING, _MAX_REPLY_BYTES, STORED, Channel, HubAddress
from replay_tf.actors.writers import MAX_UNCONFIRMED_CHUNKS
from replay_tf.core.errors import ClosedError, ReplayTimeoutError


class HubLink(Channel):
    """A writer's `Link` to a hub."""

    def __init__(self, address: HubAddress, stream: int, timeout: float) -> None:
        family = socket.AF_UNIX if isinstance(address.location, str) else socket.AF_INET
        super().__init__(socket.socket(family), timeout)
        self._unconfirmed = 0
        try:
            self.socket.connect(address.location)
            self.send(_GREETING.pack(address.secret, stream))
            self.wait()
        except BaseException as error:
            self.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise self._explained(error) from None
            raise

    def send(self, message: bytes) -> None:
        self.wait(MAX_UNCONFIRMED_CHUNKS - 1)
        self._unconfirmed += 1
        try:
            super().send(message)
        except TimeoutError as error:
            raise self._explained(error) from None
        except OSError:
            self.wait()  # This raises the hub's reason, if it gave one.
            raise

    def wait(self, max_unconfirmed: int = 0) -> None:
        while self._unconfirmed > max_unconfirmed:
            try:
                reply = self.receive(_MAX_REPLY_BYTES)
            except OSError as error:
                raise self._explained(error) from None
            if reply != STORED:
                raise ClosedError(f"the hub hung up: {reply.decode(errors='replace')}")
            self._unconfirmed -= 1

    def _explained(self, error: OSError) -> Exception:
        if isinstance(error, TimeoutError):
            return ReplayTimeoutError(
                f"the hub has stored nothing for {self.socket.gettimeout():g} s, with "
                f"{self._unconfirmed} chunk(s) waiting; the learner may be stuck, or its rate "
                "limiter shut"
            )
        return ClosedError(f"the hub is closed, or its learner has died ({error})")
