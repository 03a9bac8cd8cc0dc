"""The replay buffer without TensorFlow: one `State`, behind locks and a rate limiter."""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.core import errors, selecting
from replay_tf.core.frames.disk.file_pages import allocator_for
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.interfaces import StepSink, StoredSource, core_of
from replay_tf.core.limiting.limiter import Limiter, LimiterCounters
from replay_tf.core.local_source import Member
from replay_tf.core.options import Options, require_prioritized
from replay_tf.core.resuming import cut_interrupted_streams
from replay_tf.core.sampling import generators, output_pool, samplers
from replay_tf.core.sampling.plans import BatchPlan, planner
from replay_tf.core.sampling.views.windows import Step
from replay_tf.core.seeding import Seeding
from replay_tf.core.snapshots.saving import (
    Body,
    Manifest,
    Purpose,
    Reading,
    Restore,
    SavedState,
    require_kind,
)
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.state import State, StateGate
from replay_tf.core.stats import Stats
from replay_tf.core.steps.changes import Changes, checked_values
from replay_tf.core.steps.series import Series
from replay_tf.core.steps.stager import FileCodecs, Stager
from replay_tf.core.steps.staging import EncodedSteps, StagedSteps
from replay_tf.core.threads.locks import new_lock

SNAPSHOT_KIND = "replay buffer"
_LIMITER_KEY = "pace"  # Where a snapshot's manifest has the rate limiter's counters.
_Result = TypeVar("_Result")


class Buffer(Member, StepSink):
    """A thread-safe replay buffer, which takes and gives steps as flat lists of arrays.

    It has two locks. Writers take the write lock first, and hold it while they compress frames.
    The gate guards the `State`, also against the native ops, and is held only briefly. So samples
    go on while a step is being compressed.

    `LocalSource` gives it `sample` and `update_priorities`. Code that needs more of the stored
    steps passes a function of its own to `with_state` or `with_tables`.
    """

    gate: StateGate
    allocator: PageAllocator

    def __init__(self, options: Options, allocator: PageAllocator | None = None) -> None:
        self.options = options
        self.layout = options.layout
        self.is_prioritized = options.is_prioritized
        self.plan = planner(self.layout)
        self.limiter = Limiter(options.rate_limiter, options.capacity, options.num_streams)
        random = generators.seeded_random(options.seed)
        # The folder is taken only now, so that a bad argument leaves it free.
        self.allocator = allocator or allocator_for(options.directory, options.keep_saves)
        self.directory = self.allocator.directory
        self.gate = StateGate(State.empty(options, self.allocator, random))
        self.seeding = Seeding(self.gate)
        self.changes = Changes(self.layout, options.codecs.jpeg_quality)
        self._write_lock = new_lock()
        self._stager = Stager(
            self.layout, options.num_streams, options.is_prioritized, options.codecs.jpeg_quality
        )
        self._all_streams = np.arange(options.num_streams, dtype=np.int64)
        self._is_closed = False
        self._failure: BaseException | None = None
        self._link_buffers(is_mixture=False)

    @property
    def has_jpegs(self) -> bool:
        return self.gate.state.store.frames.is_slow_to_decode

    def size(self) -> int:
        with self.gate.lock:
            return len(self.gate.state.steps)

    def stats(self) -> Stats:
        return self.with_state(lambda state: state.stats(self.limiter.counters))

    def one_stream(self, stream: int | None) -> int:
        return 0 if stream is None else self.options.checked_stream(stream)

    def add(
        self, leaves: list, stream: int | None = None, priorities: ArrayLike | None = None
    ) -> np.ndarray:
        """Adds one step to `stream`, or one to every stream, and returns their keys."""
        streams = self._all_streams if stream is None else self._only(stream)
        if priorities is not None:
            require_prioritized(self.is_prioritized, "priorities=")
            priorities = samplers.checked_priorities(priorities, len(streams))
        return self.add_to_streams(leaves, len(streams), streams, priorities)

    def add_to_streams(
        self,
        leaves: list,
        count: int,
        streams: np.ndarray,
        priorities: np.ndarray | None = None,
        may_wait: bool = True,
    ) -> np.ndarray:
        """Adds one step to each of some streams, and returns their keys.

        The leaves hold `count` steps. Any beyond the streams' number are padding, which repeats
        the last step. Unless it `may_wait`, the rate limiter only counts the steps.
        """
        if not self.limiter.is_active:  # This saves the commonest add two calls.
            return self._store(leaves, count, streams, priorities)
        return self._when_admitted(
            lambda _: self._store(leaves, count, streams, priorities),
            least=len(streams),
            most=len(streams),
            may_wait=may_wait,
        )

    def extend(
        self, leaves: list, stream: int | None = None, priorities: ArrayLike | None = None
    ) -> np.ndarray:
        """Adds many steps, as leaf[time] or leaf[stream, time], and returns keys of that shape.

        All the steps are checked first. Then `series` hands them out in portions, which are small
        enough to stay in the processor's cache, and no larger than the rate limiter admits.
        For one stream, a leaf of images may be `JpegFiles`.
        """
        streams = self._all_streams if stream is None else self._only(stream)
        series = Series(self.layout, leaves, len(streams), self.options.max_bytes)
        if priorities is not None:
            require_prioritized(self.is_prioritized, "priorities=")
            series.set_priorities(samplers.checked_priorities_like(priorities, series.shape))
        self.check_open()

        def store_portion(admitted: int) -> np.ndarray:
            portion = series.take(admitted)  # This moves the series on.
            count = len(streams) * portion.times
            return self._store(
                portion.leaves,
                count,
                streams,
                portion.priorities,
                portion.times,
                series.file_codecs,
            )

        keys_by_portion = [np.empty((len(streams), 0), np.int64)]
        while wanted := series.next_portion_size():
            keys = self._when_admitted(store_portion, least=len(streams), most=wanted)
            keys_by_portion.append(keys.reshape(len(streams), -1))
        return np.hstack(keys_by_portion).reshape(series.shape)

    def add_encoded(self, stream: int, steps: EncodedSteps) -> None:
        """Adds steps that an actor has compressed, in portions as the rate limiter admits them."""

        def store_first(count: int) -> np.ndarray:
            with self._write_lock:
                self.allocator.flush()
                staged = self.gate.state.store.adopt(self._only(stream), steps, count)
                return self.gate.exclusively(self._append, staged)

        while len(steps.rows):
            keys = self._when_admitted(store_first, least=1, most=len(steps.rows))
            steps = steps._replace(rows=steps.rows[len(keys) :])

    def cut(self, stream: int | None = None) -> None:
        """Ends the episode of `stream`, or of every stream, where it stands."""
        streams = self._all_streams if stream is None else self._only(stream)
        with self._write_lock:
            self.with_state(lambda state: state.steps.cut(streams))
        self.limiter.wake()

    def update(self, keys: ArrayLike, values: dict[Leaf, ArrayLike]) -> None:
        flat_keys = samplers.checked_keys(keys, may_be_padding=True)
        arrays = checked_values(values, np.shape(keys), [self.layout])
        if not (len(flat_keys) and arrays):
            return
        with self._write_lock:
            state = self.gate.state
            change = self.changes.staged(arrays, len(flat_keys))
            if change.frames.staged:
                self.allocator.flush()
                change.frames.compress_missing(state.store.frames)
            self.gate.exclusively(state.rewrite, flat_keys, change)
        self.limiter.wake()

    def get(self, plan: BatchPlan, keys: ArrayLike) -> list[np.ndarray]:
        selection = self.with_state(selecting.select_starts, plan, samplers.checked_keys(keys))
        selection.set_beta(self.options.sampler)
        return plan.build(selection)

    def prepare_for_draw(self, plan: BatchPlan, items: int) -> bool:
        self.with_tables(State.build_tables, plan)
        return True

    def prepare_for_priorities(self, count: int) -> None:
        self.gate.publish_tables()

    def shortage(self, plan: BatchPlan) -> str | None:
        return self.with_tables(State.shortage, plan)

    def with_state(self, action: Callable[..., _Result], *arguments: object) -> _Result:
        """Calls `action(state, *arguments)` under the gate, and returns its result."""
        return self.gate.exclusively(lambda: action(self.gate.state, *arguments))

    def with_tables(
        self, action: Callable[[State, BatchPlan], _Result], plan: BatchPlan
    ) -> _Result:
        """Calls `action(state, plan)` under the gate, once the view's tables fit the budget."""
        results: list[_Result] = []

        def act_if_they_fit(state: State) -> None:
            if state.has_room_for(plan):
                results.append(action(state, plan))

        def make_room_and_act(state: State) -> _Result:
            state.make_room_for(plan)
            return action(state, plan)

        self.with_state(act_if_they_fit)
        if results:
            return results[0]
        # Making room evicts, which must not come between a writer's compressing and its commit.
        with self._write_lock:
            return self.with_state(make_room_and_act)

    def clear(self, *, reuse_keys: bool = False) -> None:
        def replace(old: State) -> None:
            self.gate.state = old.cleared(self.allocator, reuse_keys)
            self.limiter.counters = self.limiter.counters._replace(inserts=0, samples=0)

        with self._write_lock:
            self.with_state(replace)
        self.allocator.sweep()
        self.output_buffers.release()
        output_pool.release()
        self.limiter.wake()

    def close(self, failure: BaseException | None = None) -> None:
        """Ends adding and sampling. With a `failure`, those raise it from now on."""
        self._failure = self._failure or failure
        self._is_closed = True
        self.gate.memory.record.is_ended = True
        self.output_buffers.release()
        output_pool.release()
        self.limiter.close()
        self.allocator.release()

    def check_open(self) -> None:
        if self._failure is not None:
            raise errors.collection_failure(self._failure) from self._failure
        if self._is_closed:
            raise errors.ClosedError("the buffer is closed")

    def get_state(self, purpose: Purpose = Purpose.COPY) -> SavedState:
        """Returns the manifest and the parts of a snapshot of the buffer as it is now."""
        # Writers are held up only while references are taken. `describe` does the slow part.
        describe, counters = self.with_state(
            lambda state: (state.prepare_save(purpose), self.limiter.counters)
        )
        saved, parts = describe()
        manifest = {"kind": SNAPSHOT_KIND, **self.options.to_dict(), **saved}
        manifest[_LIMITER_KEY] = counters._asdict()
        return manifest, parts

    def read_state(self, manifest: Manifest, body: Body) -> Reading[Restore]:
        """Reads a snapshot into a new `State`, and returns the function that puts that in place."""
        require_kind(manifest, SNAPSHOT_KIND)
        restored = State.empty(self.options, self.allocator, self.gate.state.random)
        yield from restored.read_state(manifest, body)
        counters = LimiterCounters.from_dict(manifest[_LIMITER_KEY])
        return functools.partial(self._restore, restored, counters, manifest["store"])

    def note_save(self, prefix: str, thread: threading.Thread) -> None:
        self.allocator.note_save(prefix, thread)

    def note_restore(self, prefix: str) -> None:
        self.allocator.note_restore(prefix)

    def _only(self, stream: int) -> np.ndarray:
        """Checks a stream's number, and returns it as an array of one stream."""
        return np.array([self.options.checked_stream(stream)], np.int64)

    def _when_admitted(
        self, store: Callable[[int], np.ndarray], least: int, most: int, may_wait: bool = True
    ) -> np.ndarray:
        """Calls `store` with the number of steps that the rate limiter admits, once it does."""
        self.check_open()
        return self.limiter.admit_inserts(store, least, most, self.size, may_wait)

    def _store(
        self,
        leaves: list,
        count: int,
        streams: np.ndarray,
        priorities: np.ndarray | None,
        times: int = 1,
        file_codecs: FileCodecs = (),
    ) -> np.ndarray:
        """Stores `times` steps in each stream, from leaves of `count` steps, and returns keys."""
        with self._write_lock:
            if self._is_closed:
                self.check_open()
            if self.directory:
                self.allocator.finish_save()
                self.allocator.flush()
            frames = self.gate.state.store.frames
            staged = self._stager.stage(
                leaves, count, streams, priorities, times, frames, file_codecs
            )
            return self.gate.exclusively(self._append, staged)

    def _append(self, staged: StagedSteps) -> np.ndarray:
        """Stores staged steps, counts them and returns their keys. The caller holds both locks."""
        keys = self.gate.state.append(staged)
        if self.limiter.is_active:
            self.limiter.count_inserts(len(keys))
        return keys

    def _restore(
        self, restored: State, counters: LimiterCounters, frames_manifest: Manifest
    ) -> None:
        """Puts a state that has been read and verified in the place of the present one."""

        def replace(old: State) -> None:
            cut_interrupted_streams(restored, old, self.plan(Step()))
            self.gate.state = restored
            self.limiter.counters = counters

        with self._write_lock:
            self.with_state(replace)
        self.allocator.restored(frames_manifest)


def buffer_of(target: object, user: str = "this") -> Buffer:
    """Returns the `Buffer` inside a public buffer. `user` names who needs it, for the error."""
    core = getattr(target, "_core", None)
    if isinstance(core, StoredSource) and not isinstance(core, Buffer):
        raise errors.InvalidArgumentError(
            f"{user} needs a buffer in this process, and does not work on Ray"
        )
    return core_of(target, Buffer, "buffer in this process")
