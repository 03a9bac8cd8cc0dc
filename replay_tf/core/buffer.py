"""The replay buffer without TensorFlow: its contents, behind locks and a rate limiter."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from replay_tf.core.compression.codec import AUTO, CodecSet
from replay_tf.core.compression.encoder import Scheme
from replay_tf.core.errors import ClosedError, InvalidArgumentError, NotEnoughDataError, ReplayError
from replay_tf.core.kernels.blocks import NEXT, OLDEST
from replay_tf.core.kernels.rows import TOP_PRIORITY
from replay_tf.core.limiter import Pace, RateLimiter, Throttle
from replay_tf.core.sampling import samplers
from replay_tf.core.sampling.plans import Recipe, Recipes, Selection
from replay_tf.core.sampling.samplers import Prioritized, Sampler, Uniform
from replay_tf.core.sampling.slabs import SlabPool, fresh_slab
from replay_tf.core.sampling.views import Window
from replay_tf.core.spec.layout import Layout
from replay_tf.core.state import Contents, Stats
from replay_tf.core.store.staging import Stage, frame_ids_in
from replay_tf.core.store.step_store import Shape, Storage
from replay_tf.core.support import limits
from replay_tf.core.support.locks import new_lock

_logger = logging.getLogger("replay_tf")
_STEPS_BEFORE_SHARING_HINT = 4000
_Result = TypeVar("_Result")


class Buffer:
    """Thread-safe. Steps come as flat lists of leaves; batches leave as flat lists of arrays."""

    first_stream = 0

    def __init__(
        self,
        data_spec: Any,
        capacity: int,
        *,
        num_streams: int = 1,
        sampler: Sampler = Uniform(),  # noqa: B008
        codec: Any = AUTO,
        frames: Any = None,
        history: int | None = None,
        max_bytes: int | None = None,
        rate_limiter: RateLimiter | None = None,
        seed: int | None = None,
    ) -> None:
        self.layout = Layout(data_spec, frames, history)
        self.shape = Shape.checked(self.layout, capacity, num_streams, max_bytes)
        self.sampler = samplers.checked_sampler(sampler)
        self.codecs = CodecSet(codec)
        self.throttle: Throttle | None = None
        if rate_limiter is not None:
            self.throttle = Throttle(rate_limiter, self.shape.capacity, self.shape.streams)
        self.contents = Contents(self.new_storage(), sampler, samplers.seeded_random(seed))
        self.recipe = Recipes(self.layout, self.contents.storage.steps.rows.row_bytes)
        # Writers take the first and hold it while they encode. The second guards the contents, and
        # is held briefly.
        self._write_lock, self.lock = new_lock(), new_lock()
        self._stages: dict[int, Stage] = {}
        self._is_closed = False
        self._failure: BaseException | None = None
        has_images = self.layout.frame_leaves and not self.layout.history
        self._steps_until_hint = _STEPS_BEFORE_SHARING_HINT if has_images else 0

    @property
    def is_prioritized(self) -> bool:
        return isinstance(self.sampler, Prioritized)

    def size(self) -> int:
        with self.lock:
            return len(self.contents.storage.steps)

    def new_storage(self) -> Storage:
        return Storage(self.shape, self.codecs, self.is_prioritized)

    def checked_stream(self, stream: Any) -> int:
        return limits.whole_number("stream", stream, 0, self.shape.streams - 1)

    def check_open(self) -> None:
        if self._failure is not None:
            kind = type(self._failure).__name__
            raise ReplayError(f"collection failed: {kind}: {self._failure}") from self._failure
        if self._is_closed:
            raise ClosedError("the buffer is closed")

    def add(self, leaves: list, stream: Any = None, priorities: Any = None) -> np.ndarray:
        """Adds one step to `stream`, or one to every stream."""
        first, count = (
            (0, self.shape.streams) if stream is None else (self.checked_stream(stream), 1)
        )
        if priorities is not None:
            samplers.require_prioritized(self.is_prioritized, "priorities=")
            priorities = samplers.checked_priorities(priorities, count)
        if self.throttle is None:
            return self._add(leaves, first, count, priorities)
        self.check_open()
        _, counted = self.throttle.admit_inserts(count, count, self.size)
        try:
            keys, counted = self._add(leaves, first, count, priorities), 0
        finally:
            self.throttle.settle(unused_inserts=counted)
        return keys

    def add_encoded(
        self,
        stream: int,
        rows: np.ndarray,
        digests: np.ndarray,
        payloads: np.ndarray,
        schemes: Sequence[Scheme],
    ) -> int:
        """Adds as many of rows[time] as the limiter allows, at least one, and returns how many.

        Every frame has a payload, whose scheme is a number into `schemes`.
        """
        self.check_open()
        count, counted = len(rows), 0
        if self.throttle:
            count, counted = self.throttle.admit_inserts(1, count, self.size)
        try:
            with self._write_lock:
                storage, taken = self.contents.storage, rows[None, :count].copy()
                ids = frame_ids_in(taken, self.layout)
                used, ids[ids >= 0] = np.unique(ids[ids >= 0], return_inverse=True)
                adopted, _owners = storage.frames.adopt(
                    digests[used], payloads[used], schemes, storage.takes_actors_books
                )
                with self.lock:
                    self.contents.commit(stream, taken, digests[used], adopted)
                counted = 0
        finally:
            if self.throttle:
                self.throttle.settle(unused_inserts=counted)
        return count

    def cut(self, stream: Any = None) -> None:
        first = 0 if stream is None else self.checked_stream(stream)
        with self._write_lock, self.lock:
            self.contents.storage.steps.cut(slice(first, None if stream is None else first + 1))
        self.wake()

    def sample(
        self, recipe: Recipe, count: int, allocate: Callable[[int], np.ndarray] = fresh_slab
    ) -> list[np.ndarray]:
        """For a `count` that the recipe has checked."""
        self.check_open()
        if self.throttle:
            self.await_batch(recipe, count)
        return self.sample_admitted(recipe, count, allocate)

    def sample_admitted(
        self, recipe: Recipe, count: int, allocate: Callable[[int], np.ndarray]
    ) -> list[np.ndarray]:
        """For a batch that the rate limiter, if there is one, has already counted."""
        try:
            selection = self._with_tables(self._draw, recipe, count)
            return recipe.build(selection, self.sampler, allocate)
        except BaseException:
            if self.throttle:
                self.throttle.settle(unused_samples=count)
            raise

    @staticmethod
    def batch_source(recipe: Recipe, count: int) -> Callable[[Any], list[np.ndarray]]:
        """A function that samples one batch after another from the buffer that it is given."""
        slabs = SlabPool()
        return lambda buffer: buffer.sample(recipe, count, slabs)

    def await_batch(self, recipe: Recipe, count: int, timeout: float | None = None) -> None:
        """Waits until the rate limiter lets such a batch be sampled, and counts it."""
        shortage = functools.partial(self._with_tables, Contents.shortage, recipe)
        assert self.throttle is not None
        try:
            self.throttle.admit_samples(count, self.size, shortage, timeout)
        except ClosedError:
            self.check_open()  # A failure says more than that the buffer was closed for it.
            raise

    def mass(self, recipe: Recipe) -> float:
        """The sum over the view's starts of what each is drawn in proportion to."""
        return self._with_tables(Contents.mass, recipe)

    def select(self, recipe: Recipe, keys: Any) -> Selection:
        keys = samplers.checked_keys(keys)
        recipe.checked_size(len(keys), least=0)
        with self.lock:
            if reason := self.contents.why_no_start(recipe, keys):
                raise InvalidArgumentError(reason)
            chances = self.contents.distribution.probabilities(recipe.kind, recipe.width, keys)
            return self.contents.select(recipe, keys, chances)

    def get(self, recipe: Recipe, keys: Any) -> list[np.ndarray]:
        return recipe.build(self.select(recipe, keys), self.sampler, fresh_slab)

    def starts(self, recipe: Recipe) -> np.ndarray:
        with self.lock:
            return self.contents.starts(recipe)

    def bounds(self) -> np.ndarray:
        """For each stream, the position of its oldest step and of its next one."""
        with self.lock:
            return self.contents.storage.steps.rows.cursors[:, [OLDEST, NEXT]]

    def gather_all(self) -> list[np.ndarray]:
        """Every leaf as [stream, time], oldest first, from streams that are equally long."""
        with self.lock:
            oldest, end = self.bounds().T
            length = int((end - oldest).min())
            if length == 0:
                specs = (leaf.sampled_spec for leaf in self.layout.leaves)
                return [np.zeros((len(end), 0, *spec.shape), spec.dtype) for spec in specs]
            recipe = self.recipe(Window(length))
            selection = self.select(recipe, (end - length) * len(end) + np.arange(len(end)))
        return recipe.build(selection, self.sampler, fresh_slab)[: len(self.layout.leaves)]

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        samplers.require_prioritized(self.is_prioritized, "update_priorities")
        keys = samplers.checked_keys(keys)
        priorities = samplers.checked_priorities(priorities, len(keys))
        with self.lock:
            self.contents.ignored_updates += self.contents.distribution.update(keys, priorities)
        self.wake()

    def wake(self) -> None:
        """Has whoever waits for the rate limiter look again."""
        if self.throttle:
            self.throttle.settle()

    def prefill(self) -> contextlib.AbstractContextManager:
        return self.throttle.prefill() if self.throttle else contextlib.nullcontext()

    def patient(self, is_in_a_hurry: Callable[[], bool]) -> contextlib.AbstractContextManager:
        """A context in which this thread's adds wait without a timeout, unless in a hurry."""
        return self.throttle.patient(is_in_a_hurry) if self.throttle else contextlib.nullcontext()

    def pace(self) -> Pace:
        return dataclasses.replace(self.throttle.pace) if self.throttle else Pace()

    def stats(self) -> Stats:
        with self.lock:
            return self.contents.stats(self.pace())

    def clear(self, *, reuse_keys: bool = False) -> None:
        with self._write_lock, self.lock:
            old, storage = self.contents, self.new_storage()
            if not reuse_keys:
                storage.steps.lay_out(self.bounds()[:, [1, 1, 1]])
            new = Contents(storage, self.sampler, old.random)
            new.batches_drawn = old.batches_drawn
            new.steps_sampled, new.ignored_updates = old.steps_sampled, old.ignored_updates
            self.replace(new, dataclasses.replace(self.pace(), inserts=0, samples=0))
        self.wake()

    def replace(self, contents: Contents, pace: Pace) -> None:
        with self._write_lock, self.lock:
            self.contents = contents
            if self.throttle:
                self.throttle.pace = pace

    def close(self, failure: BaseException | None = None) -> None:
        """Ends adding and sampling. With a `failure`, those raise it from now on."""
        self._failure = self._failure or failure
        self._is_closed = True
        if self.throttle:
            self.throttle.close()

    def check_invariants(self) -> None:
        with self._write_lock, self.lock:
            self.contents.storage.check_invariants()
            self.contents.distribution.check_invariants()

    def _add(self, leaves: list, first: int, count: int, priorities: Any) -> np.ndarray:
        with self._write_lock:
            if self._is_closed:
                self.check_open()
            if count not in self._stages:
                self._stages[count] = Stage(self.layout, count)
            stage = self._stages[count]
            stage.fill(leaves)
            stage.priorities[...] = TOP_PRIORITY if priorities is None else priorities
            if stage.frames:
                store = self.contents.storage.frames
                new = store.encode_missing(stage.frames, stage.digests, stage.payloads)
                if self._steps_until_hint:
                    self._watch_sharing(count, is_shared=new < len(stage.frames))
            with self.lock:
                return self.contents.commit(first, stage.rows, stage.digests, stage.payloads)

    def _with_tables(self, function: Callable[..., _Result], recipe: Recipe, *more: Any) -> _Result:
        """Calls `function(contents, recipe, *more)` once the view's tables fit the budget."""
        with self.lock:
            if self.contents.has_room_for(recipe):
                return function(self.contents, recipe, *more)
        # Making room evicts, which must not come between a writer's encoding and its commit.
        with self._write_lock, self.lock:
            self.contents.make_room_for(recipe)
            return function(self.contents, recipe, *more)

    def _draw(self, contents: Contents, recipe: Recipe, count: int) -> Selection:
        selection = contents.draw(
            recipe, samplers.draw_fractions(self.sampler, contents.random, count)
        )
        if selection is None:
            # A failed call leaves the random sequence alone, however often it is retried.
            samplers.take_back_fractions(self.sampler, contents.random, count)
            raise NotEnoughDataError(f"cannot sample {recipe.view}: {contents.shortage(recipe)}")
        return selection

    def _watch_sharing(self, steps: int, is_shared: bool) -> None:
        self._steps_until_hint = 0 if is_shared else max(self._steps_until_hint - steps, 0)
        if not is_shared and not self._steps_until_hint:
            _logger.warning(
                "No frame has repeated in %d steps, with frames=%r. If these leaves are stacks of "
                "frames, name their stack axis with frames=.",
                _STEPS_BEFORE_SHARING_HINT,
                {leaf.path: leaf.storage for leaf in self.layout.frame_leaves},
            )


def core_of(buffer: Any) -> Buffer:
    """The core of a `ReplayBuffer` or of a drop-in."""
    core = getattr(buffer, "_core", buffer)
    if not isinstance(core, Buffer):
        raise InvalidArgumentError(f"expected a replay_tf buffer in this process; got {buffer!r}")
    return core
