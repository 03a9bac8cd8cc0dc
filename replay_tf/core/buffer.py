"""The replay buffer without TensorFlow: its state, behind locks and a rate limiter."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from replay_tf.core import errors, memory
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.frames.disk.file_pages import allocator_for
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.interfaces import StepSink, StoredSource, core_of
from replay_tf.core.limiter import Pace, Throttle
from replay_tf.core.local_source import LocalSource
from replay_tf.core.options import Options, require_prioritized
from replay_tf.core.sampling import child_processes, output_pool, samplers
from replay_tf.core.sampling.plans import BatchPlan, planner
from replay_tf.core.sampling.selection import Selection
from replay_tf.core.sampling.views.windows import Step, Window
from replay_tf.core.snapshots.saving import (
    Body,
    Manifest,
    Purpose,
    Reading,
    SavedState,
    require_kind,
)
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.state import State
from replay_tf.core.state_gate import StateGate
from replay_tf.core.stats import Stats
from replay_tf.core.steps.changes import Changes, checked_values
from replay_tf.core.steps.colour import ColourDetector
from replay_tf.core.steps.episodes import StoredEpisode, stored_episodes
from replay_tf.core.steps.keys import key_after
from replay_tf.core.steps.rows import TOP_PRIORITY, find_predecessors
from replay_tf.core.steps.series import Series
from replay_tf.core.steps.staging import EncodedSteps, Stage
from replay_tf.core.steps.step_store import StepStore
from replay_tf.core.threads.locks import new_lock

SNAPSHOT_KIND = "replay buffer"
_STEPS_BEFORE_SHARING_HINT = 4000
_Result = TypeVar("_Result")


class Buffer(LocalSource, StepSink, StoredSource):
    """Thread-safe."""

    gate: StateGate

    def __init__(self, options: Options, allocator: PageAllocator | None = None) -> None:
        self.options, self.layout = options, options.layout
        self.is_prioritized = options.is_prioritized
        self.plan = planner(self.layout)
        self.throttle: Throttle | None = None
        if options.rate_limiter is not None:
            self.throttle = Throttle(options.rate_limiter, options.capacity, options.num_streams)
        random = samplers.seeded_random(options.seed)
        # Only now, so that a bad argument leaves no folder taken.
        self._allocator = allocator or allocator_for(options.directory, options.keep_saves)
        self.directory, self.read_ahead = self._allocator.directory, self._allocator.read_ahead
        # Writers take this lock first, and hold it while they encode. The gate is held briefly.
        self._write_lock = new_lock()
        self.gate = StateGate(State(options, self._new_store(), random))
        self._locked = self.gate.exclusively
        self._link_buffers(is_mixture=False)
        self._all_streams = _range(0, options.num_streams)
        self._stages: dict[int, Stage] = {}
        self.changes = Changes(self.layout)
        self._colour_detector = ColourDetector(self.layout, options.num_streams)
        self._is_closed = False
        self._failure: BaseException | None = None
        has_stacks = not all(leaf.is_one_colour_image for leaf in self.layout.compressed)
        is_watched = has_stacks and not self.layout.history
        self._steps_until_hint = _STEPS_BEFORE_SHARING_HINT if is_watched else 0
        self.children = 0
        self._ancestry: tuple[int, ...] = ()  # Which child this copy is, in each generation.
        child_processes.follow_forks(self)

    @property
    def buffers(self) -> list["Buffer"]:
        return [self]

    @property
    def _state(self) -> State:
        return self.gate.state

    def size(self) -> int:
        with self.gate.lock:
            return len(self._state.steps)

    def one_stream(self, stream: int | None) -> int:
        return 0 if stream is None else self.options.checked_stream(stream)

    def add(self, leaves: list, stream: Any = None, priorities: Any = None) -> np.ndarray:
        """Adds one step to `stream`, or one to every stream."""
        streams = self._all_streams.copy() if stream is None else _range(self.one_stream(stream), 1)
        if priorities is not None:
            require_prioritized(self.is_prioritized, "priorities=")
            priorities = samplers.checked_priorities(priorities, len(streams))
        return self._paced_add(leaves, streams, len(streams), priorities)

    def add_chosen(self, leaves: list, first: int, chosen: np.ndarray, waits: bool = True) -> None:
        """Adds leaf[n] to the stream `first` + n, for each of the chosen n, which ascend.

        Unless it `waits`, it only counts towards the rate limiter's ratio.
        """
        count = len(leaves[0])
        if len(chosen) < count:
            # The last is repeated up to a power of two, so that a few stages serve every number.
            count = min(memory.power_of_two(len(chosen)), count)
            padded = chosen.take(np.arange(count), mode="clip")
            leaves = [leaf.take(padded, 0) for leaf in leaves]
        self._paced_add(leaves, chosen + first, count, None, waits)

    def extend(self, leaves: list, stream: Any = None, priorities: Any = None) -> np.ndarray:
        """Adds leaf[time] or leaf[stream, time] in turn, once all is checked. Gives keys alike."""
        options, first = self.options, self.one_stream(stream)
        count = options.num_streams if stream is None else 1
        series = Series(self.layout, leaves, count, options.max_bytes)
        keys = np.empty((count, series.length), np.int64)
        if priorities is not None:
            require_prioritized(self.is_prioritized, "priorities=")
            priorities = samplers.checked_priorities_like(priorities, series.shape)
            priorities = priorities.reshape(keys.shape)
        self.check_open()
        start = 0
        while start < series.length:
            room, free, counted = series.times_from(start) * count, 0, 0
            if self.throttle:
                room, counted = self.throttle.admit_inserts(count, room, self.size)
                free = room - counted
            try:
                times = 1 << (room // count).bit_length() - 1  # So a few stages serve every length.
                now = slice(start, start + times)
                given = None if priorities is None else priorities[:, now].reshape(-1)
                portion, streams = series.portion(start, times), _range(first, count)
                last = self._add(portion, streams, count * times, given, times)
                counted -= max(count * times - free, 0)
            finally:
                if self.throttle:
                    self.throttle.settle(unused_inserts=counted)
            keys[:, now] = key_after(last[:, None], _range(1 - times, times), options.num_streams)
            start += times
        return keys.reshape(series.shape)

    def add_encoded(self, stream: int, steps: EncodedSteps) -> None:
        """In as many turns as the rate limiter calls for."""
        while count := len(steps.rows):
            self.check_open()
            counted = 0
            if self.throttle:
                count, counted = self.throttle.admit_inserts(1, count, self.size)
            try:
                with self._write_lock:
                    self._allocator.flush()
                    staged, digests, frames = self._state.store.adopt(steps, count)
                    streams = _range(stream, 1)
                    self._locked(self._state.commit, streams, staged, digests, frames.payload_refs)
                    steps, counted = steps._replace(rows=steps.rows[count:]), 0
            finally:
                if self.throttle:
                    self.throttle.settle(unused_inserts=counted)

    def cut(self, stream: Any = None) -> None:
        first = self.one_stream(stream)
        streams = slice(first, None if stream is None else first + 1)
        with self._write_lock:
            self._locked(self._state.steps.cut, streams)
        self.wake()

    def permutation(self, count: int) -> np.ndarray:
        """From the buffer's own generator, which is seeded and saved."""
        return self._locked(lambda: samplers.permutation(self._state.random, count))

    def sample_timeout(self, count: int) -> float | None:
        if self.throttle is None:
            return None
        self.throttle.check_batch(count)
        return self.throttle.limiter.timeout

    def await_batch(self, plan: BatchPlan, count: int, timeout: float) -> float:
        """Waits until the rate limiter lets such a batch be drawn. Returns how long that took."""
        assert self.throttle
        try:
            return self.throttle.await_samples(
                count, self.size, lambda: self.shortage(plan), timeout
            )
        except errors.ClosedError:
            self.check_open()  # A failure says more than that the buffer was closed for it.
            raise

    def build_tables(self, plan: BatchPlan) -> None:
        """Builds the tables that drawing this view takes, within the budget."""
        self._with_tables(State.build_tables, plan)

    def draw_share(self, plan: BatchPlan, fractions: np.ndarray) -> Selection | None:
        """As a shard: the starts at these fractions of its `mass`. Every shard counts the batch."""
        selection = Selection(plan.sample_layout, len(fractions))
        selection.headers["probability"] = fractions

        def count_batch() -> None:
            self._state.counters.batches_drawn += 1

        while len(fractions) and self.total_weight(plan):
            if not (obstacle := self._locked(self._run_draw, plan, selection, True)):
                return selection
            self._overcome(obstacle, plan, timeout=0, waited=0)
        self._locked(count_batch)
        return None

    def shortage(self, plan: BatchPlan) -> str | None:
        """Why nothing can be drawn for this view, if that is so."""
        return self._with_tables(State.shortage, plan)

    def total_weight(self, plan: BatchPlan) -> float:
        """The sum over the view's starts of what each is drawn in proportion to."""
        return self._with_tables(State.total_weight, plan)

    def select(self, plan: BatchPlan, keys: Any) -> Selection:
        keys = samplers.checked_keys(keys)
        plan.checked_size(len(keys), least=0)

        def select() -> Selection:
            chances = self._state.distribution.probabilities(plan.start_rule, keys)
            if len(strays := keys[chances < 0]):
                raise errors.InvalidArgumentError(self._state.why_no_start(plan, strays[0]))
            return self._state.select(plan, keys, chances)

        return self._locked(select)

    def get(self, plan: BatchPlan, keys: Any) -> list[np.ndarray]:
        selection = self.select(plan, keys)
        selection.weigh_by(self.options.sampler)
        return plan.build(selection)

    def begin_epoch(self, plan: BatchPlan) -> np.ndarray:
        """The view's starts, once its tables fit the budget."""
        return self._with_tables(State.starts, plan)

    def get_remaining(self, plan: BatchPlan, keys: np.ndarray, count: int, chance: float) -> tuple:
        """A batch of the first `count` keys that are still starts, and how many keys it used up."""
        self.check_open()

        def select(state: State, _: BatchPlan) -> tuple[np.ndarray, Selection]:
            numbers = state.first_starts(plan, keys, count)
            return numbers, state.select(plan, keys[numbers], chance)

        numbers, selection = self._with_tables(select, plan)
        used = numbers[-1] + 1 if len(numbers) == count else len(keys)
        return plan.build(selection, self._output_buffers), used

    def starts(self, plan: BatchPlan) -> np.ndarray:
        return self._locked(lambda: self._state.starts(plan))

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        with self.gate.lock:
            return self._state.steps.bounds()

    def stored_episodes(self) -> list[StoredEpisode]:
        return self._locked(lambda: list(stored_episodes(self._state.steps, self.layout)))

    def stored_strings(self, leaf: Leaf) -> tuple[Payloads, np.ndarray]:
        return self._locked(lambda: self._state.store.strings_of(leaf))

    def read_episodes(self, episodes: Iterable[StoredEpisode]) -> Iterator[list[np.ndarray]]:
        """The leaves of each as [time, ...], unless it has lost a step by its turn."""
        plan, state = self.plan(Step()), self._state

        def select(episode: StoredEpisode) -> Selection | None:
            oldest = state.steps.rows.cursors["oldest"][episode.stream]
            if state is not self._state or episode.positions.start < oldest:
                return None
            positions = _range(episode.positions.start, len(episode.positions))
            return state.select_stored(plan, episode.stream, positions)

        selections = (self._locked(select, episode) for episode in episodes)
        return map(plan.build_leaves, filter(None, selections))

    def frozen_state(self) -> State:
        """Returns the steps as they are now. It keeps them, whatever is evicted or changed."""
        return self._locked(lambda: self._state.frozen())

    def predecessors(self, streams: np.ndarray, step_types: np.ndarray) -> tuple[np.ndarray, list]:
        """Which such steps would continue an episode if added now, and the steps before those."""
        plan, keys = self.plan(Step()), np.empty(len(streams), np.int64)

        def select() -> Selection:
            find_predecessors(self._state.steps.rows, streams, step_types, keys)
            return self._state.select(plan, keys[keys >= 0], 1.0)

        arrays = plan.build(self._locked(select))
        return keys >= 0, arrays

    def gather_all(self) -> list[np.ndarray]:
        """Every leaf as [stream, time], oldest first, from streams that are equally long."""

        def select() -> tuple[BatchPlan, Selection] | None:
            oldest, end = self.bounds()
            if not (length := int((end - oldest).min())):
                return None
            plan = self.plan(Window(length))
            return plan, self._state.select_stored(plan, _range(0, len(end)), end - length)

        if selected := self._locked(select):
            plan, selection = selected
            return plan.build_leaves(selection)
        specs = (leaf.sampled_spec for leaf in self.layout.leaves)
        return [np.zeros((self.options.num_streams, 0, *spec.shape), spec.dtype) for spec in specs]

    def read_stored(self, streams: np.ndarray, first: int, length: int) -> list[np.ndarray]:
        """Returns every leaf as [stream, time] from the position `first` on, across any cuts."""
        plan = self.plan(Window(length))
        selection = self._locked(lambda: self._state.select_stored(plan, streams, first))
        return plan.build_leaves(selection)

    def update(self, keys: Any, values: dict[Leaf, Any]) -> None:
        """For values that `changes.by_leaf` gave."""
        flat = samplers.checked_keys(keys, may_be_padding=True)
        arrays = checked_values(values, np.shape(keys), [self.layout])
        if not (len(flat) and arrays):
            return
        with self._write_lock:
            change = self.changes.staged(arrays, len(flat))
            if len(change.frames.digests):
                self._allocator.flush()
            if change.frames.staged:
                self._state.store.frames.encode_missing(*change.frames.to_encode)
            self._locked(self._state.rewrite, flat, change)
        self.wake()

    def raise_top_priority(self, least: float) -> None:
        self._locked(lambda: self._state.steps.raise_top_priority(least))

    def reseed(self, seed: int | None) -> None:
        random = samplers.seeded_random(seed, self._ancestry)
        self._locked(lambda: setattr(self._state, "random", random))

    def draw_as_child(self) -> None:
        """Gives this copy, in a new process, draws that differ from its parent's and siblings'."""
        self._ancestry += (self.children,)
        self.children = 0
        self.reseed(samplers.random_state(self._state.random)["state"])

    def wake(self) -> None:
        """Has whoever waits for the rate limiter look again."""
        if self.throttle:
            self.throttle.settle()

    def prefill(self) -> contextlib.AbstractContextManager:
        return self.throttle.prefill() if self.throttle else contextlib.nullcontext()

    def patient(self, is_in_a_hurry: Callable[[], bool]) -> contextlib.AbstractContextManager:
        """A context in which this thread's adds wait without a timeout, unless in a hurry."""
        return self.throttle.patient(is_in_a_hurry) if self.throttle else contextlib.nullcontext()

    def stats(self) -> Stats:
        return self._locked(lambda: self._state.stats(self._pace()))

    def clear(self, *, reuse_keys: bool = False) -> None:
        def replace_state() -> None:
            store, (_, end) = self._new_store(), self.bounds()
            if not reuse_keys:
                store.steps.lay_out(end, end, end)
            new = State(self.options, store, self._state.random)
            new.count_on_from(self._state)
            if reuse_keys:
                new.counters.steps_before_key_reset += int(end.sum())
            self._replace(new, dataclasses.replace(self._pace(), inserts=0, samples=0))

        with self._write_lock:
            self._locked(replace_state)
        self._allocator.sweep()
        self._output_buffers.release()
        output_pool.release()
        self.wake()

    def close(self, failure: BaseException | None = None) -> None:
        """Ends adding and sampling. With a `failure`, those raise it from now on."""
        self._failure = self._failure or failure
        self._is_closed = True
        self.gate.memory.record.is_ended = True
        self._output_buffers.release()
        output_pool.release()
        if self.throttle:
            self.throttle.close()
        self._allocator.release()

    def get_state(self, purpose: Purpose = Purpose.COPY) -> SavedState:
        """The buffer as it is now. Writers are held up only while references are taken."""
        finish, pace = self._locked(lambda: (self._state.get_state(purpose), self._pace()))
        state, parts = finish()
        own = {"kind": SNAPSHOT_KIND, **self.options.to_dict()}
        return {**own, **state, "pace": dataclasses.asdict(pace)}, parts

    def note_save(self, prefix: str, thread: threading.Thread) -> None:
        self._allocator.note_save(prefix, thread)

    def note_restore(self, prefix: str) -> None:
        self._allocator.note_restore(prefix)

    def read_state(self, manifest: Manifest, body: Body) -> Reading:
        require_kind(manifest, SNAPSHOT_KIND)
        state = State(self.options, self._new_store(), self._state.random)
        finish_state = yield from state.read_state(manifest, body)

        def finish() -> Callable[[], None]:
            finish_state()
            return functools.partial(put_in_place, Pace.from_dict(manifest["pace"]))

        def replace_state(pace: Pace) -> None:
            state.take_over_from(self._state, self.plan(Step()))
            self._replace(state, pace)

        def put_in_place(pace: Pace) -> None:
            with self._write_lock:
                self._locked(replace_state, pace)
            self._allocator.restored(manifest["store"])

        return finish

    def check_invariants(self) -> None:
        with self._write_lock:
            self._locked(self._state.store.check_invariants)
            self._locked(self._state.distribution.check_invariants)

    def _new_store(self) -> StepStore:
        options = self.options
        sizes = self.layout, options.num_streams, options.stream_capacity, options.max_bytes
        return StepStore(*sizes, options.is_prioritized, options.codecs, self._allocator)

    def _replace(self, state: State, pace: Pace) -> None:
        """Call it with the write lock and the gate held."""
        self.gate.state = state
        if self.throttle:
            self.throttle.pace = pace

    def _pace(self) -> Pace:
        return self.throttle.pace if self.throttle else Pace()

    def check_open(self) -> None:
        """Raises if the buffer has been closed."""
        if self._failure is not None:
            raise errors.collection_failure(self._failure) from self._failure
        if self._is_closed:
            raise errors.ClosedError("the buffer is closed")

    def _paced_add(
        self, leaves: list, streams: np.ndarray, count: int, priorities: Any, waits: bool = True
    ) -> np.ndarray:
        if self.throttle is None:
            return self._add(leaves, streams, count, priorities)
        self.check_open()
        _, counted = self.throttle.admit_inserts(len(streams), len(streams), self.size, waits)
        try:
            keys, counted = self._add(leaves, streams, count, priorities), 0
        finally:
            self.throttle.settle(unused_inserts=counted)
        return keys

    def _add(
        self, leaves: list, streams: np.ndarray, count: int, priorities: Any, times: int = 1
    ) -> np.ndarray:
        """The leaves hold `count` steps: `times` for each of `streams`, and then only repeats."""
        with self._write_lock:
            if self._is_closed:
                self.check_open()
            if self.directory:
                self._allocator.finish_save()
                self._allocator.flush()
            if count not in self._stages:
                self._stages[count] = Stage(self.layout, count, self._colour_detector)
            stage = self._stages[count]
            frames = stage.fill(leaves)
            if self.is_prioritized:
                stage.priorities[...] = TOP_PRIORITY if priorities is None else priorities
            state = self.gate.state
            if frames.staged:
                new = state.store.frames.encode_missing(*frames.to_encode)
                if self._steps_until_hint:
                    self._watch_sharing(count, is_shared=new < frames.compressible)
            rows = stage.rows if times == 1 else stage.rows.reshape(len(streams), times, -1)
            return self._locked(state.commit, streams, rows, frames.digests, frames.payload_refs)

    def _with_tables(self, ask: Callable[[State, BatchPlan], _Result], plan: BatchPlan) -> _Result:
        """Calls `ask` under the gate, once the view's tables fit the budget."""

        def ask_if_they_fit() -> list[_Result]:
            """Returns a list of the one answer, which may be None, or else an empty list."""
            return [ask(self._state, plan)] if self._state.has_room_for(plan) else []

        def make_room_and_ask() -> _Result:
            self._state.make_room_for(plan)
            return ask(self._state, plan)

        answers = self._locked(ask_if_they_fit)
        if answers:
            return answers[0]
        # Making room evicts, which must not come between a writer's encoding and its commit.
        with self._write_lock:
            return self._locked(make_room_and_ask)

    def _watch_sharing(self, steps: int, is_shared: bool) -> None:
        self._steps_until_hint = 0 if is_shared else max(self._steps_until_hint - steps, 0)
        if not is_shared and not self._steps_until_hint:
            errors.logger.warning(
                "No frame has repeated in %d steps, with frames=%r. If these leaves are stacks of "
                "frames, name their stack axis with frames=.",
                _STEPS_BEFORE_SHARING_HINT,
                {leaf.path: leaf.storage for leaf in self.layout.compressed},
            )


def _range(first: int, count: int) -> np.ndarray:
    return np.arange(first, first + count, dtype=np.int64)


def buffer_of(target: Any, user: str = "this") -> Buffer:
    core = getattr(target, "_core", None)
    if isinstance(core, StoredSource) and not isinstance(core, Buffer):
        raise errors.not_on_ray(user)
    return core_of(target, Buffer, "buffer in this process")
