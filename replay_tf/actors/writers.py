"""The actor's end of a stream. It never imports TensorFlow."""

from __future__ import annotations

import contextlib
import multiprocessing.util
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.actors.chunks import ChunkEncoder
from replay_tf.actors.publishing import Subscriber, Subscription
from replay_tf.core.errors import ClosedError, InvalidArgumentError, ReplayError, logger
from replay_tf.core.interfaces import StepSink
from replay_tf.core.options import Options, require_prioritized
from replay_tf.core.sampling import samplers
from replay_tf.core.spec.types import NestedArray, Steps
from replay_tf.core.steps.rows import TOP_PRIORITY

MAX_UNCONFIRMED_CHUNKS = 4
_LONGEST_HOLD_SECONDS = 0.5  # An add sends the waiting steps if the oldest is this old.


class Link(Protocol):
    """A connection to a hub or a shard, which has taken over one stream there."""

    bytes_sent: int

    def send(self, encoder: ChunkEncoder, /) -> None:
        """Sends the waiting steps, once fewer than `MAX_UNCONFIRMED_CHUNKS` are on their way."""

    def send_last(self, encoder: ChunkEncoder, /) -> None:
        """Sends any waiting steps, so that they are stored even if this process now ends."""

    def flush(self, encoder: ChunkEncoder, /) -> None:
        """Sends any waiting steps, and returns once all are stored, or raises `StreamRestarted`."""

    def close(self) -> None:
        """Hangs up without waiting."""


class StreamRestarted(ReplayError):
    """A Ray shard went back to a snapshot, and may have lost steps that a `Writer` had not flushed.

    The writer's next `flush` or `close` raises it, once. The writer can go on, after a cut.
    Steps that had not reached the shard yet are not lost, and do not cause it.
    """


class Writer:
    """An actor's end of one stream, which compresses steps and sends them to the learner's buffer.

    Get one from `ActorHub.writer` or `RayReplayBuffer.writer`, pass it to the actor's process, and
    use it there from one thread. It imports no TensorFlow. It is also a TF-Agents observer, and a
    target for `GymnasiumWriter`.

    At its first add, or on entering a `with` block, it takes the stream over from any earlier
    writer, which then gets `ClosedError`. That cuts the stream: the episode under way ends where it
    stands. A writer that only calls `latest`, as an evaluator's does, takes nothing over.

    Leaving the block closes it. If it is never closed, it sends its waiting steps when it is
    deleted or its process exits, and warns if it cannot. If its process is killed, the steps since
    the last `flush` may be lost.

    A frame is sent again only if the writer has not used it among its last thousand or so, or
    among its last 8 MB of them.

    Args:
        options: The buffer's options. The hub or the Ray buffer supplies all four arguments.
        open_link: A picklable function that connects to the buffer.
        stream: The stream that it writes.
        subscribe: A picklable function that gives access to what the learner publishes.
    """

    def __init__(
        self,
        options: Options,
        open_link: Callable[[], Link],
        stream: int,
        subscribe: Callable[[], Subscription],
    ) -> None:
        self._core = _Sender(options, open_link, stream)
        self._subscribe = subscribe
        self._subscriber = Subscriber(subscribe())

    def __reduce__(self) -> tuple:
        return Writer, (
            self._core.options,
            self._core.open_link,
            self._core.stream,
            self._subscribe,
        )

    def __repr__(self) -> str:
        return f"<replay_tf writer for stream {self._core.stream}>"

    def __enter__(self) -> Writer:
        self._core.connect()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif self._core.link:  # The error may have been that the link is gone.
            with contextlib.suppress(StreamRestarted):  # A second error would hide the first.
                self.close()

    @property
    def bytes_sent(self) -> int:
        """The size of the chunks that this writer has sent."""
        return self._core.bytes_sent

    def add_batch(self, step: NestedArray, *, priorities: ArrayLike | None = None) -> None:
        """Adds one step to those that wait to be sent.

        It sends them as a chunk after 128 steps, 1 MB or half a second, and waits while four
        chunks are unconfirmed. After a closed connection or a timeout it takes no more steps.

        Args:
            step: One step, unbatched or in a batch of one.
            priorities: Its priority. By default it gets the largest so far.

        Raises:
            InvalidStepError: The step does not fit the spec. Nothing changes.
            InvalidArgumentError: The priority is out of range, or the buffer is not prioritized.
            ClosedError: The learner has gone, another writer has taken over the stream, or an
                earlier send has failed.
            ReplayTimeoutError: Nothing was stored within the hub's `timeout`, or on Ray within the
                time that `RayReplayBuffer` gives for its `rate_limiter`.
        """
        self._core.add(self._core.layout.nest.flatten(step), priorities=priorities)

    def __call__(self, step: NestedArray) -> None:
        """Calls `add_batch`, so that the writer can be an observer for a TF-Agents driver.

        Args:
            step: One step, unbatched or in a batch of one.
        """
        self.add_batch(step)

    def flush(self) -> None:
        """Sends the waiting steps, and returns once every step so far is stored.

        Raises:
            StreamRestarted: A Ray shard may have lost some of the steps since the last flush.
            ClosedError: The learner has gone, another writer has taken over the stream, or an
                earlier send has failed.
            ReplayTimeoutError: Nothing was stored within the hub's `timeout`, or on Ray within the
                time that `RayReplayBuffer` gives for its `rate_limiter`.
        """
        self._core.flush()

    def latest(self) -> Steps:
        """Returns the nest that the learner has last published, or None before the first.

        Only a new nest is transferred, so it is cheap to ask often. It neither takes the stream
        over nor waits for steps to be stored. While its Ray shard is being restarted, it returns
        the last nest that it had.

        Returns:
            The nest, with a read-only NumPy array for each leaf. Text is UTF-8 bytes. A namedtuple
            or a dataclass is a namedtuple with the same name and fields.

        Raises:
            ClosedError: The hub is closed, or the learner has died.
            ReplayTimeoutError: No answer came within the hub's or Ray buffer's `timeout`.
        """
        return self._subscriber.latest()

    def close(self) -> None:
        """Flushes and disconnects. It raises what `flush` does, and disconnects even then."""
        try:
            self.flush()
        finally:
            self._core.disconnect()
            self._subscriber.subscription.close()


class _Sender(StepSink):
    """A writer's connection, and the steps that wait to be sent over it."""

    def __init__(self, options: Options, open_link: Callable[[], Link], stream: int) -> None:
        self.options = options
        self.layout = options.layout
        self.open_link = open_link
        self.stream = stream
        self.link: Link | None = None
        self.failure: str | None = None
        self._bytes_of_closed_links = 0

    @property
    def bytes_sent(self) -> int:
        return self._bytes_of_closed_links + (self.link.bytes_sent if self.link else 0)

    def one_stream(self, stream: int | None) -> int:
        if stream not in (None, self.stream):
            raise InvalidArgumentError(f"this writer is for stream {self.stream}, not {stream}")
        return self.stream

    def connect(self) -> Link:
        if self.failure:
            raise ClosedError(f"this writer has failed, and takes no more steps: {self.failure}")
        if self.link is None:
            self._encoder = ChunkEncoder(self.options)
            link = self.open_link()
            # Unlike `weakref.finalize`, it runs in a forked `Process`, and only where it was made.
            self._finalizer = multiprocessing.util.Finalize(
                self, _send_rest, (link, self._encoder), exitpriority=0
            )
            self.link = link
        return self.link

    def disconnect(self) -> None:
        link, self.link = self.link, None
        if link:
            self._finalizer.cancel()
            self._bytes_of_closed_links += link.bytes_sent
            link.close()
            del self._encoder  # It holds megabytes of recent frames.

    def add(
        self, leaves: list, stream: int | None = None, priorities: ArrayLike | None = None
    ) -> None:
        priority = TOP_PRIORITY
        if priorities is not None:
            require_prioritized(self.options.is_prioritized, "priorities=")
            priority = samplers.checked_priorities(np.asarray(priorities), 1)[0]
        link = self.connect()
        self._encoder.add(leaves, priority)
        if self._encoder.is_due(_LONGEST_HOLD_SECONDS):
            with self._failing_for_good():
                link.send(self._encoder)

    def flush(self) -> None:
        if self.link or self.failure:
            link = self.connect()
            with self._failing_for_good():
                link.flush(self._encoder)

    @contextlib.contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        """Opens a context in which any error but `StreamRestarted` ends this writer."""
        try:
            yield
        except StreamRestarted:
            raise
        except BaseException as error:
            # The two ends may no longer agree on which frames have crossed.
            self.failure = repr(error)
            self.disconnect()
            raise


def _send_rest(link: Link, encoder: ChunkEncoder) -> None:
    """Sends the steps of a writer that was never closed.

    It does not wait until they are stored: the garbage collector may call it on the hub's thread.
    """
    count = len(encoder.waiting)
    try:
        link.send_last(encoder)
    except (ReplayError, OSError) as error:
        if lost := len(encoder.waiting) or count:
            logger.warning("A writer was never closed, and lost its last %d steps: %s", lost, error)
