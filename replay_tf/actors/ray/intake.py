"""A shard's side of its writers. It needs no Ray, and none of its calls waits."""

import collections
import dataclasses
import secrets
from typing import NamedTuple

from replay_tf.actors.chunks import ChunkDecoder
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import ClosedError, ReplayError
from replay_tf.core.steps.staging import EncodedSteps


class Progress(NamedTuple):
    """How many steps have arrived from all writers, and how many of them are stored.

    Steps are stored in their order of arrival. So a chunk is stored once `stored` reaches what
    `arrived` was just after it.
    """

    intake_id: str  # Another id means that the shard has gone back to a snapshot.
    arrived: int
    stored: int


@dataclasses.dataclass
class _Connection:
    """The writer that a stream belongs to."""

    token: str
    decoder: ChunkDecoder
    chunks_taken: int = 0


class _Arrival(NamedTuple):
    """Some steps that wait to be stored, or with None the cut before a new writer's steps."""

    stream: int
    steps: EncodedSteps | None


class Intake:
    """Takes the chunks that writers send to a shard, and stores their steps in its buffer.

    A shard has a new one whenever it starts or is restored.

    Args:
        buffer: The shard's buffer, which has no rate limiter of its own.
        holds_steps: Whether steps wait here, in their order of arrival, until they are admitted.
    """

    def __init__(self, buffer: Buffer, holds_steps: bool) -> None:
        self._buffer = buffer
        self._holds_steps = holds_steps
        self._id = secrets.token_hex(8)
        self._connections: dict[int, _Connection] = {}  # By stream.
        self._queue: collections.deque[_Arrival] = collections.deque()
        self._arrived = 0
        self._stored = 0

    @property
    def waiting(self) -> int:
        """How many steps wait to be admitted."""
        return self._arrived - self._stored

    def progress(self) -> Progress:
        return Progress(self._id, self._arrived, self._stored)

    def connect(self, stream: int) -> tuple[str, Progress]:
        """Gives a stream to a new writer, with a cut, and returns the token that it must show."""
        if self._queue:
            self._queue.append(_Arrival(stream, None))
        else:
            self._buffer.cut(stream)
        token = secrets.token_hex(8)
        self._connections[stream] = _Connection(token, ChunkDecoder(self._buffer.options))
        return token, self.progress()

    def write(
        self, stream: int, token: str, number: int, chunk: bytes
    ) -> Progress | ReplayError | None:
        """Takes a connection's chunk. The first is number 0.

        It returns None, and takes nothing, if the writer has to connect anew: it had connected to
        an earlier intake, or a chunk before this one is missing. It returns an error rather than
        raise it, since Ray prints every raised one that a failed writer no longer asks for.
        """
        connection = self._connections.get(stream)
        if connection and connection.token != token:
            return ClosedError("another writer has taken over this stream")
        if connection is None or number != connection.chunks_taken:
            return None
        try:
            self._take(stream, connection.decoder.decode(chunk))
        except ReplayError as error:
            return error
        connection.chunks_taken += 1
        return self.progress()

    def admit(self, count: int) -> int:
        """Stores up to so many of the waiting steps, oldest first, and returns how many."""
        admitted = 0
        while self._queue:
            stream, steps = self._queue[0]
            if steps is None:
                self._buffer.cut(stream)
            elif admitted >= count:
                break
            else:
                rows = steps.rows[: count - admitted]
                self._store(stream, steps._replace(rows=rows))
                admitted += len(rows)
                if len(rows) < len(steps.rows):
                    self._queue[0] = _Arrival(stream, steps._replace(rows=steps.rows[len(rows) :]))
                    break
            self._queue.popleft()
        return admitted

    def stop_holding(self) -> None:
        """Stores every waiting step, and from now on each as it arrives."""
        self.admit(self.waiting)
        self._holds_steps = False

    def _take(self, stream: int, steps: EncodedSteps) -> None:
        if self._holds_steps:
            self._queue.append(_Arrival(stream, steps))
        else:
            self._store(stream, steps)
        self._arrived += len(steps.rows)

    def _store(self, stream: int, steps: EncodedSteps) -> None:
        self._buffer.add_encoded(stream, steps)
        self._stored += len(steps.rows)
