"""A writer's connections to its hub, and what the two say to each other.

A writer greets the hub with a secret and its stream, and then sends chunks. The hub confirms each.

For what the learner publishes it has a second connection, which greets with `NO_STREAM`. There it
sends the version that it has. The hub answers with the newest, and if they differ with its nest.
"""

import dataclasses
import hmac
import struct

from replay_tf.actors.chunks import ChunkEncoder
from replay_tf.actors.sockets import Channel, Location, connect
from replay_tf.actors.writers import MAX_UNCONFIRMED_CHUNKS
from replay_tf.core.errors import ClosedError, ReplayTimeoutError

STORED = b""  # This reply confirms a message. Any other is the reason why the hub hung up.
NO_STREAM = -1
VERSION = struct.Struct("<Q")

_GREETING = struct.Struct("<32si")  # It holds the secret and the stream.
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


def receive_version(channel: Channel) -> int:
    message = channel.receive(VERSION.size)
    if len(message) != VERSION.size:
        raise ConnectionError("a version is cut short")
    return VERSION.unpack(message)[0]


class HubLink:
    """A writer's `Link` to a hub."""

    def __init__(self, address: HubAddress, stream: int, timeout: float) -> None:
        self.bytes_sent = 0
        self._timeout = timeout
        self._unconfirmed = 0
        try:
            self._channel = connect(address.location, timeout)
        except OSError as error:
            raise self._explained(error) from None
        try:
            self._send(_GREETING.pack(address.secret, stream))
            self._wait()
        except BaseException:
            self.close()
            raise

    def send(self, encoder: ChunkEncoder) -> None:
        chunk = encoder.take()
        self._send(chunk)
        self.bytes_sent += len(chunk)

    def send_last(self, encoder: ChunkEncoder) -> None:
        if encoder.waiting:
            self.send(encoder)

    def flush(self, encoder: ChunkEncoder) -> None:
        self.send_last(encoder)
        self._wait()

    def close(self) -> None:
        self._channel.close()

    def _send(self, message: bytes) -> None:
        self._wait(MAX_UNCONFIRMED_CHUNKS - 1)
        self._unconfirmed += 1
        try:
            self._channel.send(message)
        except TimeoutError as error:
            raise self._explained(error) from None
        except OSError:
            self._wait()  # This raises the hub's reason, if it gave one.
            raise

    def _wait(self, max_unconfirmed: int = 0) -> None:
        while self._unconfirmed > max_unconfirmed:
            try:
                reply = self._channel.receive(_MAX_REPLY_BYTES)
            except OSError as error:
                raise self._explained(error) from None
            if reply != STORED:
                raise ClosedError(f"the hub hung up: {reply.decode(errors='replace')}")
            self._unconfirmed -= 1

    def _explained(self, error: OSError) -> Exception:
        if isinstance(error, TimeoutError):
            return ReplayTimeoutError(
                f"the hub has stored nothing for {self._timeout:g} s, with "
                f"{self._unconfirmed} chunk(s) waiting; the learner may be stuck, or its rate "
                "limiter shut"
            )
        return _hub_has_gone(error)


class HubSubscription:
    """A writer's `Subscription` to a hub."""

    def __init__(self, address: HubAddress, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._channel: Channel | None = None

    def newer_than(self, version: int) -> tuple[int, bytes] | None:
        try:
            return self._ask(version)
        except BaseException as error:
            self.close()  # Part of an answer may still be on its way.
            if isinstance(error, TimeoutError):
                message = f"the hub has not answered in {self._timeout:g} s"
                raise ReplayTimeoutError(message) from None
            if isinstance(error, OSError):
                raise _hub_has_gone(error) from None
            raise

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def _ask(self, version: int) -> tuple[int, bytes] | None:
        if self._channel is None:
            self._channel = connect(self._address.location, self._timeout)
            self._channel.send(_GREETING.pack(self._address.secret, NO_STREAM))
        self._channel.send(VERSION.pack(version))
        newest = receive_version(self._channel)
        return None if newest == version else (newest, self._channel.receive())


def _hub_has_gone(error: OSError) -> ClosedError:
    return ClosedError(f"the hub is closed, or its learner has died ({error})")
