"""The actor's end of a stream. It never imports TensorFlow."""

import contextlib
import multiprocessing.util
import time
from typing import Any, Protocol

import numpy as np

from replay_tf.actors.chunks import ChunkEncoder
from replay_tf.core.errors import ClosedError, InvalidArgumentError, ReplayError, logger
from replay_tf.core.interfaces import StepSink
from replay_tf.core.options import Options, require_prioritized
from replay_tf.core.sampling import samplers
from replay_tf.core.steps.rows import TOP_PRIORITY

_LONGEST_HOLD_SECONDS = 0.5  # An add sends the waiting steps if the oldest is this old.


class Link(Protocol):
    """A connection that has taken over one stream."""

    def send(self, chunk: bytes) -> None:
        """Waits while too many chunks are unconfirmed."""

    def wait(self) -> None:
        """Returns once every chunk is stored."""

    def close(self) -> None: ...


class Route(Protocol):
    """What it takes to open a link. Picklable."""

    def connect(self) -> Link: ...


class StreamRestarted(ReplayError):
    """The receiver has lost this link's state, but would take a new link."""


class Writer:
    """Hashes and compresses one stream's steps, and sends them in chunks. Use it from one thread.

    It connects at its first use, and then takes the stream over from any earlier writer. If it is
    never closed, it sends its waiting steps when it is deleted or its process exits.
    """

    def __init__(self, options: Options, route: Route, stream: int) -> None:
        self._arguments = options, route, stream
        self._core = _Sender(*self._arguments)

    def __reduce__(self) -> tuple:
        return Writer, self._arguments

    def __repr__(self) -> str:
        return f"<replay_tf writer for stream {self._arguments[2]}>"

    def __enter__(self) -> "Writer":
        self._core.connect()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        # A second error would hide the first. After a ReplayError the link may be gone.
        with contextlib.suppress(StreamRestarted) if kind else contextlib.nullcontext():
            self._core.close(flush=kind is None or self._core.is_connected)

    @property
    def bytes_sent(self) -> int:
        return self._core.bytes_sent

    def add_batch(self, step: Any, *, priorities: Any = None) -> None:
        """Takes one step, unbatched or in a batch of one. A refused step changes nothing."""
        self._core.add(self._core.layout.nest.flatten(step), priorities=priorities)

    def __call__(self, step: Any) -> None:
        """As an observer of a TF-Agents driver."""
        self.add_batch(step)

    def flush(self) -> None:
        """Returns once every step so far is stored. Raises if some since the last were lost."""
        self._core.flush()

    def close(self) -> None:
        self._core.close(flush=True)


class _Sender(StepSink):
    def __init__(self, options: Options, route: Route, stream: int) -> None:
        self._options, self._route, self._stream = options, route, stream
        self.layout = options.layout
        self.bytes_sent = 0
        self._open: tuple[Link, ChunkEncoder] | None = None
        self._finalizer: multiprocessing.util.Finalize | None = None
        self._failure: str | None = None
        self._loss: str | None = None  # Why steps were lost, until a flush has said so.
        self._oldest = 0.0

    @property
    def is_connected(self) -> bool:
        return self._open is not None

    def one_stream(self, stream: int | None) -> int:
        if stream not in (None, self._stream):
            raise InvalidArgumentError(f"this writer is for stream {self._stream}, not {stream}")
        return self._stream

    def connect(self) -> tuple[Link, ChunkEncoder]:
        if self._failure:
            raise ClosedError(f"this writer has failed, and takes no more steps: {self._failure}")
        if self._open is None:
            encoder = ChunkEncoder(self._options)
            self._open = self._route.connect(), encoder
            # Unlike `weakref.finalize`, it runs in a forked `Process`, and only where it was made.
            self._finalizer = multiprocessing.util.Finalize(
                self, _send_rest, self._open, exitpriority=0
            )
        return self._open

    def add(self, leaves: list, stream: int | None = None, priorities: Any = None) -> None:
        priority = TOP_PRIORITY
        if priorities is not None:
            require_prioritized(self._options.is_prioritized, "priorities=")
            priority = samplers.checked_priorities(np.asarray(priorities), 1)[0]
        _, encoder = self.connect()
        encoder.add(leaves, priority)
        if len(encoder) == 1:
            self._oldest = time.monotonic()
        if encoder.is_full or time.monotonic() - self._oldest > _LONGEST_HOLD_SECONDS:
            self._send(wait=False)

    def flush(self) -> None:
        if self._open or self._failure:
            self._send(wait=True)
        loss, self._loss = self._loss, None
        if loss:
            raise StreamRestarted(loss)

    def close(self, flush: bool) -> None:
        try:
            if flush:
                self.flush()
        finally:
            self._drop()

    def _send(self, wait: bool) -> None:
        link, encoder = self.connect()
        try:
            if len(encoder):
                chunk = encoder.take()
                link.send(chunk)
                self.bytes_sent += len(chunk)
            if wait:
                link.wait()
        except StreamRestarted as error:
            self._loss = str(error)
            self._drop()
        except BaseException as error:
            # The two ends may no longer agree on which frames have crossed.
            self._failure = repr(error)
            self._drop()
            raise

    def _drop(self) -> None:
        opened, self._open = self._open, None
        if self._finalizer:
            self._finalizer.cancel()
        if opened:
            opened[0].close()


def _send_rest(link: Link, encoder: ChunkEncoder) -> None:
    """Sends the steps of a writer that was never closed.

    It does not wait until they are stored: the garbage collector may call it on the hub's thread.
    """
    if steps := len(encoder):
        try:
            link.send(encoder.take())
        except (ReplayError, OSError) as error:
            logger.warning(
                "A writer was never closed, and lost its last %d steps: %s", steps, error
            )
