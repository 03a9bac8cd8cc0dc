"""A writer's connections to its shard: for its steps, and for what the learner publishes."""

import collections
import contextlib
import time
from typing import NamedTuple

from replay_tf.actors.chunks import ChunkContents, ChunkEncoder
from replay_tf.actors.ray.calls import NotStarted, ray, require_ray, result_of
from replay_tf.actors.ray.intake import Progress
from replay_tf.actors.writers import MAX_UNCONFIRMED_CHUNKS, StreamRestarted
from replay_tf.core.errors import ClosedError, ReplayError, ReplayTimeoutError, logger

_RECONNECT_SECONDS = 0.1
_FIRST_POLL_SECONDS = 0.001  # The pause between two polls doubles, up to the next.
_LONGEST_POLL_SECONDS = 0.05
_TRUSTED_SECONDS = 0.05  # For so long after an answer, a shard is taken to be alive.
_LOSS = (
    "the shard went back to a snapshot or was out of reach, and may have lost the steps written "
    "since the last flush"
)


class _Write(NamedTuple):
    """A chunk on its way. Its contents are kept, in case the shard does not take it."""

    call: ray.ObjectRef
    contents: ChunkContents


class _Absence:
    """Tells a shard that is away for now from one that will not return."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._began_at: float | None = None
        self._was_dead = False

    def note(self, error: NotStarted) -> None:
        """Notes a call that has failed, and raises `ClosedError` if there is no more hope."""
        # A call that a death cuts short may get this error. A later one gets it only if Ray will
        # not restart the shard.
        is_dead = isinstance(error.__cause__, ray.exceptions.ActorDiedError)
        if is_dead and self._was_dead:
            raise ClosedError("the shard has gone for good; has its learner died?") from None
        self._was_dead = is_dead
        if self._began_at is None:
            self._began_at = time.monotonic()
        if time.monotonic() - self._began_at > self._timeout:
            raise ClosedError(
                f"the shard has been away for {self._timeout:g} s; has its learner died?"
            ) from None


class ShardLink:
    """A writer's `Link` to a shard, which connects anew if the shard goes back to a snapshot.

    The shard answers a chunk as soon as it has taken it, and is then polled until that is stored.
    A chunk is sent again only if the shard has said that it did not take it. One that got no answer
    may be in the snapshot, and would be stored twice.

    Args:
        shard: The shard's handle.
        stream: The stream's number within the shard.
        timeout: How many seconds it waits for an answer, or for a shard that is away.
        limiter_timeout: How many seconds it waits while the shard stores none of its waiting steps.
    """

    _progress: Progress  # It is the shard's latest answer.
    _answered_at: float

    def __init__(
        self, shard: "ray.actor.ActorHandle", stream: int, timeout: float, limiter_timeout: float
    ) -> None:
        self.bytes_sent = 0
        self._shard = shard
        self._stream = stream
        self._timeout = timeout
        self._limiter_timeout = limiter_timeout
        self._unanswered: collections.deque[_Write] = collections.deque()
        # For each chunk that waits in the shard, it has the `Progress.stored` that confirms it.
        self._held: collections.deque[int] = collections.deque()
        self._unflushed_chunks = 0
        self._has_lost_steps = False
        self._token: str | None = None  # It is None while there is no connection.
        self._connect()

    def send(self, encoder: ChunkEncoder) -> None:
        self._await_confirmations(encoder, MAX_UNCONFIRMED_CHUNKS - 1)
        has_been_quiet = time.monotonic() - self._answered_at > _TRUSTED_SECONDS
        if self._token and not self._unflushed_chunks and has_been_quiet:
            # Nothing is lost so far, and a chunk that was sent to a dead shard would be.
            self._poll(encoder)
        token = self._token or self._connect()
        contents = encoder.contents()
        chunk = encoder.take()
        require_ray()
        call = self._shard.write.remote(self._stream, token, self._chunks_sent, chunk)
        self._unanswered.append(_Write(call, contents))
        self._chunks_sent += 1
        self._unflushed_chunks += 1
        self.bytes_sent += len(chunk)

    def send_last(self, encoder: ChunkEncoder) -> None:
        while encoder.waiting or self._unanswered:
            if encoder.waiting:
                self.send(encoder)
            else:
                self._receive_answer(encoder)

    def flush(self, encoder: ChunkEncoder) -> None:
        has_news = bool(encoder.waiting)  # The answer to a new chunk will be as good as a poll.
        self.send_last(encoder)
        if self._unflushed_chunks and not has_news:  # They may have been stored, and then lost.
            self._poll(encoder)
        self._await_confirmations(encoder, 0)
        self._unflushed_chunks = 0
        if self._has_lost_steps:
            self._has_lost_steps = False
            raise StreamRestarted(_LOSS)

    def close(self) -> None:
        self._unanswered.clear()

    def _connect(self) -> str:
        """Takes the stream over, once the shard is there, and returns the connection's token."""
        absence = _Absence(self._timeout)
        while True:
            require_ray()
            try:
                token, progress = result_of(self._shard.connect.remote(self._stream), self._timeout)
            except NotStarted as error:
                absence.note(error)
                time.sleep(_RECONNECT_SECONDS)
                continue
            self._token = token
            self._confirm(progress)
            self._chunks_sent = 0
            return token

    def _await_confirmations(self, encoder: ChunkEncoder, max_unconfirmed: int) -> None:
        """Returns once all but so many chunks are stored, or the connection has ended."""
        while self._unanswered and len(self._unanswered) + len(self._held) > max_unconfirmed:
            self._receive_answer(encoder)
        pause = _FIRST_POLL_SECONDS
        waited = 0.0  # Only the pauses count, and so not the time when the process was suspended.
        while len(self._held) > max_unconfirmed:
            if waited > self._limiter_timeout:
                raise ReplayTimeoutError(
                    f"the shard has stored nothing for {self._limiter_timeout:g} s, with "
                    f"{len(self._held)} chunk(s) waiting; the learner may be stuck, or its rate "
                    "limiter shut"
                )
            time.sleep(pause)
            stored = self._progress.stored
            self._poll(encoder)
            waited = waited + pause if self._progress.stored == stored else 0.0
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)

    def _receive_answer(self, encoder: ChunkEncoder) -> None:
        """Waits for the answer to the oldest chunk that has none."""
        with contextlib.suppress(NotStarted):
            if progress := self._answer_to(self._unanswered[0]):
                self._unanswered.popleft()
                self._held.append(progress.arrived)
                self._confirm(progress)
                return
        self._disconnect(encoder)

    def _answer_to(self, write: _Write) -> Progress | None:
        answer = result_of(write.call, self._timeout)
        if isinstance(answer, ReplayError):
            raise answer
        return answer

    def _poll(self, encoder: ChunkEncoder) -> None:
        """Asks how many steps are stored, and ends the connection if the shard has lost it."""
        require_ray()
        with contextlib.suppress(NotStarted):
            progress = result_of(self._shard.progress.remote(), self._timeout)
            if progress.intake_id == self._progress.intake_id:
                self._confirm(progress)
                return
            if not self._unflushed_chunks:
                # The answer to a chunk will tell whether a new writer has the stream by now.
                return
        self._disconnect(encoder)

    def _confirm(self, progress: Progress) -> None:
        self._progress = progress
        self._answered_at = time.monotonic()
        while self._held and self._held[0] <= progress.stored:
            self._held.popleft()

    def _disconnect(self, encoder: ChunkEncoder) -> None:
        """Ends the connection, and gives the chunks that were not taken back to the encoder."""
        # After one refusal the shard takes no more from a connection.
        while self._unanswered and not self._is_refused(self._unanswered[0]):
            self._unanswered.popleft()
        if self._unflushed_chunks > len(self._unanswered):
            self._has_lost_steps = True
            logger.warning("A writer reconnects: %s.", _LOSS)
        encoder.start_over([write.contents for write in self._unanswered])
        self._unanswered.clear()
        self._held.clear()
        self._unflushed_chunks = 0
        self._token = None

    def _is_refused(self, write: _Write) -> bool:
        try:
            return self._answer_to(write) is None
        except NotStarted:
            return False


class ShardSubscription:
    """A writer's `Subscription` to a shard, which knows where Ray keeps what was last published."""

    def __init__(self, shard: "ray.actor.ActorHandle", timeout: float) -> None:
        self._shard = shard
        self._timeout = timeout

    def newer_than(self, version: int) -> tuple[int, bytes] | None:
        absence = _Absence(self._timeout)
        for _ in range(2):  # The second try tells whether a dead shard will return.
            try:
                return self._fetch(version)
            except NotStarted as error:
                absence.note(error)
        return None

    def close(self) -> None:
        """Does nothing, since it holds no connection."""

    def _fetch(self, known_version: int) -> tuple[int, bytes] | None:
        require_ray()
        latest = result_of(self._shard.latest.remote(), self._timeout)
        if latest is None or latest[0] <= known_version:
            return None
        version, (reference,) = latest
        return version, result_of(reference, self._timeout)
