"""A writer's connection to its hub, and what the two say to each other.

A writer greets the hub with a secret and its stream, and then sends chunks. The hub confirms each.
"""

import dataclasses
import hmac
import struct

from replay_tf.actors.sockets import Channel, Location, connect
from replay_tf.actors.writers import MAX_UNCONFIRMED_CHUNKS
from replay_tf.core.errors import ClosedError, ReplayTimeoutError

STORED = b""  # This reply confirms a message. Any other is the reason why the hub hung up.

_GREETING = struct.Struct("<32sI")  # It holds the secret and the stream.
_MAX_REPLY_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True)
class HubAddress:
    """Where a hub listens, and the secret that it asks for."""

    location: Location
    secret: bytes = dataclasses.field(repr=False)


def receive_greeting(channel: Channel, expected_secret: bytes) -> int:
    """Checks a new writer's secret, and returns the stream that it asks for."""
    secret, stream = _GREETING.unpack(channel.receive(_GREETING.size).ljust(_GREETING.size))
    if not hmac.compare_digest(secret, expected_secret):
        raise ConnectionError("wrong secret")
    return stream


class HubLink:
    """A writer's `Link` to a hub."""

    def __init__(self, address: HubAddress, stream: int, timeout: float) -> None:
        self._timeout = timeout
        self._unconfirmed = 0
        try:
            self._channel = connect(address.location, timeout)
        except OSError as error:
            raise self._explained(error) from None
        try:
            self.send(_GREETING.pack(address.secret, stream))
            self.wait()
        except BaseException:
            self.close()
            raise

    def send(self, message: bytes) -> None:
        self.wait(MAX_UNCONFIRMED_CHUNKS - 1)
        self._unconfirmed += 1
        try:
            self._channel.send(message)
        except TimeoutError as error:
            raise self._explained(error) from None
        except OSError:
            self.wait()  # This raises the hub's reason, if it gave one.
            raise

    def wait(self, max_unconfirmed: int = 0) -> None:
        while self._unconfirmed > max_unconfirmed:
            try:
                reply = self._channel.receive(_MAX_REPLY_BYTES)
            except OSError as error:
                raise self._explained(error) from None
            if reply != STORED:
                raise ClosedError(f"the hub hung up: {reply.decode(errors='replace')}")
            self._unconfirmed -= 1

    def close(self) -> None:
        self._channel.close()

    def _explained(self, error: OSError) -> Exception:
        if isinstance(error, TimeoutError):
            return ReplayTimeoutError(
                f"the hub has stored nothing for {self._timeout:g} s, with "
                f"{self._unconfirmed} chunk(s) waiting; the learner may be stuck, or its rate "
                "limiter shut"
            )
        return ClosedError(f"the hub is closed, or its learner has died ({error})")
