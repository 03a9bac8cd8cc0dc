"""The things that a public class can wrap, as its `_core`.

Every public buffer or writer wraps a `StepSink`, a `BatchSource`, or a `Buffer`, which is both. Get
it with `sink_of`, `source_of`, `stored_source_of` or `buffer.buffer_of`. A core takes and gives
flat lists of arrays, and the public class flattens and packs the nests.
"""

import threading
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.options import Options
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.views.base import View
from replay_tf.core.snapshots.saving import Body, Manifest, Purpose, Reading, Restore, SavedState
from replay_tf.core.spec.layout import Layout
from replay_tf.core.stats import Stats


@runtime_checkable
class StepSink(Protocol):
    """What takes steps, as flat lists of leaves: a `Buffer`, or an actor's end of a stream."""

    layout: Layout

    def one_stream(self, stream: int | None) -> int:
        """Checks the stream that a writer was given, or chooses one."""

    def add(
        self, leaves: list, stream: int | None = None, priorities: ArrayLike | None = None
    ) -> np.ndarray | None:
        """Adds one step to each stream, or to `stream` alone. A buffer returns their keys."""


@runtime_checkable
class BatchSource(Protocol):
    """What gives batches, as flat lists of arrays: a `StoredSource`, or a mixture of buffers."""

    layout: Layout
    is_prioritized: bool
    plan: Callable[[View | None], BatchPlan]  # It caches the plans. None stands for `Step()`.

    def sample(self, plan: BatchPlan, count: int) -> list[np.ndarray]:
        """Draws and builds a batch, whose size the plan has checked."""

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike, /) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class StoredSource(BatchSource, Protocol):
    """A source that has steps of its own, and can be saved: a `Buffer`, or shards on a cluster."""

    options: Options
    directory: str | None

    def get(self, plan: BatchPlan, keys: ArrayLike) -> list[np.ndarray]: ...

    def size(self) -> int: ...

    def stats(self) -> Stats: ...

    def clear(self) -> None: ...

    def get_state(self, purpose: Purpose = Purpose.COPY) -> SavedState:
        """Returns a snapshot's manifest and parts. Later changes do not affect them."""

    def read_state(self, manifest: Manifest, body: Body) -> Reading[Restore]:
        """Reads and verifies a snapshot. Nothing changes until the resulting function is called."""

    def note_save(self, prefix: str, thread: threading.Thread) -> None:
        """Learns the path of the checkpoint that `thread` is about to write."""

    def note_restore(self, prefix: str) -> None:
        """Learns the path of the checkpoint that this thread has just restored."""


def sink_of(target: object) -> StepSink:
    return core_of(target, StepSink, "buffer or writer")


def source_of(target: object) -> BatchSource:
    return core_of(target, BatchSource, "buffer or mixture")


def stored_source_of(target: object) -> StoredSource:
    return core_of(target, StoredSource, "buffer")


def core_of(target: object, kind: type, expected: str) -> Any:
    """Returns what a public object wraps, or raises unless that is of this kind."""
    core = getattr(target, "_core", target)
    if not isinstance(core, kind):
        raise InvalidArgumentError(f"expected a replay_tf {expected}; got {target!r}")
    return core
