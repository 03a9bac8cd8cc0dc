"""The things that a public class can wrap, as its `_core`."""

import threading
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.options import Options
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.snapshots.saving import Body, Manifest, Purpose, Reading, SavedState
from replay_tf.core.spec.layout import Layout
from replay_tf.core.stats import Stats


@runtime_checkable
class StepSink(Protocol):
    """What takes steps, as flat lists of leaves: a `Buffer`, or an actor's end of a stream."""

    layout: Layout

    def one_stream(self, stream: int | None) -> int:
        """Checks the stream that a writer was given, or chooses one."""

    def add(self, leaves: list, stream: Any = None, priorities: Any = None) -> Any: ...


@runtime_checkable
class BatchSource(Protocol):
    """What gives batches, as flat lists of arrays: a `StoredSource`, or a mixture of buffers."""

    layout: Layout
    is_prioritized: bool
    plan: Callable[[Any], BatchPlan]  # Of a view.

    def sample(self, plan: BatchPlan, count: int) -> list[np.ndarray]:
        """For a `count` that the plan has checked."""

    @staticmethod
    def batch_sampler(plan: BatchPlan, count: int) -> Callable[[Any], list]:
        """A function that samples one batch after another from the source that it is given."""

    def sample_timeout(self, count: int) -> float | None:
        """How long such a batch waits for a rate limiter, if there is one. It may refuse it."""
        return None

    def update_priorities(self, keys: Any, priorities: Any) -> Any: ...

    def close(self) -> None: ...


@runtime_checkable
class StoredSource(BatchSource, Protocol):
    """One that has steps of its own: a `Buffer`, or shards on a cluster."""

    options: Options
    directory: str | None

    def get(self, plan: BatchPlan, keys: Any) -> list[np.ndarray]: ...

    def size(self) -> int: ...

    def stats(self) -> Stats: ...

    def clear(self) -> Any: ...

    def get_state(self, purpose: Purpose = Purpose.COPY) -> SavedState: ...

    def read_state(self, manifest: Manifest, body: Body) -> Reading:
        """The function that it returns checks all, and returns one that puts it in place."""

    def note_save(self, prefix: str, thread: threading.Thread) -> None:
        """Learns the path of the checkpoint that `thread` has captured, and is about to write."""

    def note_restore(self, prefix: str) -> None:
        """Learns the path of the checkpoint that this thread has just restored."""


def sink_of(target: Any) -> StepSink:
    return core_of(target, StepSink, "buffer or writer")


def source_of(target: Any) -> BatchSource:
    return core_of(target, BatchSource, "buffer or mixture")


def stored_source_of(target: Any) -> StoredSource:
    return core_of(target, StoredSource, "buffer")


def core_of(target: Any, kind: type, expected: str) -> Any:
    core = getattr(target, "_core", target)
    if not isinstance(core, kind):
        raise InvalidArgumentError(f"expected a replay_tf {expected}; got {target!r}")
    return core
