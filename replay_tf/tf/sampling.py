"""The public methods that draw batches, from a buffer or from a mixture.

Each asks its core for the `BatchPlan` of the view. A batch is a flat list of arrays or tensors,
which the plan's nest packs into `(items, info)`. Outside a graph, the core's `sample` gives that
list as NumPy arrays. In a graph it comes from the op in `native/sample_op.py`.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Generator, Iterator
from typing import Any, overload

import tensorflow as tf
from numpy.typing import ArrayLike

from replay_tf.core.local_source import LocalSource
from replay_tf.core.options import require_prioritized
from replay_tf.core.sampling.views.base import Batch, SampleInfo, View
from replay_tf.core.spec.types import Steps
from replay_tf.tf.datasets import local_dataset
from replay_tf.tf.native.priority_op import priority_op
from replay_tf.tf.native.sample_op import BatchSpec, sample_op
from replay_tf.tf.ops import needs_op, unconverted


class Sampling:
    """The base class of whatever gives batches: the replay buffers and `Mixture`."""

    _core: LocalSource

    def sample_spec(self, view: View | None = None) -> Steps:
        """Describes one item of a view, as an agent or a network needs to know it.

        Args:
            view: The view to describe. The default is `Step()`.

        Returns:
            A `tf.TensorSpec` for each array, in the structure of the items that `sample` gives.
            The shapes have no batch axis.

        Raises:
            InvalidArgumentError: The data spec lacks a field that the view needs.
        """
        plan = self._core.plan(view)
        return plan.nest.pack(tf.TensorSpec(spec.shape, spec.dtype) for spec in plan.specs)[0]

    @overload
    def sample(self, batch_size: int, view: View[Batch]) -> tuple[Batch, SampleInfo]: ...
    @overload
    def sample(self, batch_size: int, view: None = None) -> tuple[Steps, SampleInfo]: ...
    @unconverted
    def sample(self, batch_size: int, view: View | None = None) -> tuple[Any, SampleInfo]:
        """Draws a batch at random, with replacement.

        The buffer's sampler draws a start for each item, among the steps that the view can start
        from. The view builds the item from there, and no item mixes two streams. With a rate
        limiter, the call waits until that allows the batch.

        Inside `tf.function` it becomes an op that draws anew at each call, and that cannot be
        compiled with `jit_compile=True`. An error in that op arrives as a `tf.errors.OpError`
        with the same message.

        Args:
            batch_size: The number of items, at least 1. A batch may take up to 8 GiB.
            view: What to build from each start: `Step`, `Window`, `NStep`, `MonteCarlo`,
                `Episode`, `Sequence`, `Chunk` or `Hindsight`. The default is `Step()`, which gives
                single steps in the structure of the data spec. Any call may use another view.

        Returns:
            The pair `(items, info)`. The view decides the structure of `items`, such as a
            `Transition` for `NStep`, and its arrays are `[batch_size, ...]`. `info` is a
            `SampleInfo` with each item's key, probability and importance weight. The arrays are
            NumPy's, and yours to keep or change. Inside `tf.function` they are tensors.

        Raises:
            NotEnoughDataError: The view has no start that can be drawn, and there is no rate
                limiter. The message says what the buffer has, and what the view needs.
            ReplayTimeoutError: The rate limiter did not allow the batch within its timeout.
            InvalidArgumentError: The batch size is out of range, the data spec lacks a field that
                the view needs, or the rate limiter could never allow such a batch.
            ClosedError: The buffer has been closed.
            DatasetError: A JPEG from a dataset is damaged.
            SnapshotError: A frame is in a damaged part of a memory-mapped file.

        Example:
            >>> buffer = replay_tf.ReplayBuffer({"x": replay_tf.ArraySpec((3,), np.float32)}, 100)
            >>> keys = buffer.extend({"x": np.ones((10, 3))})
            >>> steps, info = buffer.sample(32)
            >>> steps["x"].shape, info.keys.shape
            ((32, 3), (32,))
            >>> windows, info = buffer.sample(32, replay_tf.Window(4))
            >>> windows["x"].shape
            (32, 4, 3)
        """
        core = self._core
        plan = core.plan(view)
        count = plan.checked_size(batch_size)
        batch = sample_op(core, BatchSpec(plan, count)) if needs_op() else core.sample(plan, count)
        return plan.nest.pack(batch)

    @overload
    def batches(self, batch_size: int, view: View[Batch]) -> Iterator[tuple[Batch, SampleInfo]]: ...
    @overload
    def batches(self, batch_size: int, view: None = None) -> Iterator[tuple[Steps, SampleInfo]]: ...
    def batches(
        self, batch_size: int, view: View | None = None
    ) -> Iterator[tuple[Any, SampleInfo]]:
        """Returns an endless generator of NumPy batches.

        Each `next` may raise what `sample` raises. Unlike other generators, this one goes on after
        an error, so it can be made before there is any data. It also fits `Dataset.from_generator`.

        Args:
            batch_size: The number of items in a batch, at least 1.
            view: What to build from each start. The default is `Step()`.

        Returns:
            A generator of the `(items, info)` pairs that `sample` gives.

        Raises:
            InvalidArgumentError: The batch size is out of range, or the data spec lacks a field
                that the view needs.
        """
        core = self._core
        plan = core.plan(view)
        sample = core.batch_sampler(plan, plan.checked_size(batch_size))
        return _EndlessBatches(lambda: plan.nest.pack(sample(core)))

    @unconverted
    def as_dataset(
        self, batch_size: int, view: View | None = None, *, num_parallel_calls: int | None = None
    ) -> tf.data.Dataset:
        """Returns an endless dataset of batches.

        A batch is drawn when it is asked for, so the dataset can be made before there is any data.
        What `sample` would raise then arrives as a `tf.errors.OpError` with the same message, and
        the iterator can go on. With `num_parallel_calls` or `prefetch`, batches are drawn ahead, so
        as many errors may still be queued once there is data. With a rate limiter the iterator
        waits for data instead.

        `.prefetch(n)` overlaps drawing with training, at the price of n batches that were drawn
        with older priorities. Frames are handed to TensorFlow without a copy.

        Args:
            batch_size: The number of items in a batch, at least 1.
            view: What to build from each start. The default is `Step()`.
            num_parallel_calls: How many batches to draw ahead, or `tf.data.AUTOTUNE`. Those are
                drawn before your latest priority updates. Every batch uses several cores anyway.

        Returns:
            A dataset of the `(items, info)` pairs that `sample` gives, as tensors with static
            shapes. tf.data has no lists or dataclasses, so a list comes as a tuple, and a dataclass
            as a namedtuple. An attrs class stays itself unless it has keyword-only fields. If an
            agent wants the lists back, use `tf.nest.pack_sequence_as(spec, tf.nest.flatten(x))`.

        Raises:
            InvalidArgumentError: A number is out of range, the data spec lacks a field that the
                view needs, or the rate limiter could never allow such a batch.

        Example:
            >>> buffer = replay_tf.ReplayBuffer(replay_tf.ArraySpec((3,), np.float32), 100)
            >>> dataset = buffer.as_dataset(32, replay_tf.Window(2))
            >>> keys = buffer.extend(np.ones((10, 3)))
            >>> windows, info = next(iter(dataset))
            >>> windows.shape.as_list()
            [32, 2, 3]

        Options:
            The dataset sets three options, which spread to any pipeline that it joins. To undo
            one, set it at the pipeline's end. `inject_prefetch` and `map_parallelization` are off,
            or tf.data would draw batches before they are asked for; your own `prefetch` and
            parallel `map` work as usual. `experimental_external_state_policy` is `IGNORE`, or
            tf.data would refuse to save the iterator.

            As in any pipeline, tf.data's autotuner can hold up the deletion of an iterator for up
            to a minute. To avoid that, set `options.autotune.enabled = False` on a
            `tf.data.Options()`, and use `dataset.with_options(options)`.

        Iterators:
            The dataset, its iterators and the datasets derived from it keep the stored steps
            alive. One that travels as a tensor does not, so keep the buffer if the dataset is an
            element of another, or comes out of a `tf.function`. After `close` it raises.

            An iterator can be in a checkpoint. Restored, it gives any batches that it had read
            ahead, and then draws from the buffer of the dataset that it was made from. The buffer
            is saved only if it is in the checkpoint too.

            Ctrl-C arrives as `KeyboardInterrupt`, and what your handler for SIGINT or SIGTERM
            raises arrives as itself. After a `map` or the like with no `prefetch`, TensorFlow may
            report either as an error of its own. If you turn synchronous execution off, do so
            before you make an iterator, or it misses its end.
        """
        core = self._core
        plan = core.plan(view)
        count = plan.checked_size(batch_size)
        pack = plan.nest.for_datasets().pack
        return local_dataset(core, BatchSpec(plan, count), pack, num_parallel_calls)

    @unconverted
    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> tf.Tensor | None:
        """Sets the priorities of stored steps, all or none.

        Of duplicate keys the last wins. Keys that are no longer stored are ignored, and counted in
        `stats().ignored_priority_updates`. A boundary step keeps its priority of 0.

        Args:
            keys: The steps' keys, such as a batch's `info.keys`, as an array or a tensor.
            priorities: A number for each key, or one for all, from 0 to 3.4e38. Nothing is added
                to them, so a start whose priority is 0 is never drawn.

        Returns:
            None. Inside `tf.function` the call becomes an op, and this is its output.

        Raises:
            InvalidArgumentError: The sampler is not `Prioritized`, a key is negative or no
                integer, a priority is NaN or out of range, or their numbers differ.

        Example:
            >>> spec = replay_tf.ArraySpec((), np.int32)
            >>> buffer = replay_tf.ReplayBuffer(spec, 100, sampler=replay_tf.Prioritized())
            >>> keys = buffer.extend([10, 11, 12])
            >>> buffer.update_priorities(keys, [0, 5, 0])
            >>> buffer.sample(4)[0].tolist()
            [11, 11, 11, 11]
        """
        if not needs_op([keys, priorities]):
            self._core.update_priorities(keys, priorities)
            return None
        require_prioritized(self._core.is_prioritized, "update_priorities")
        return priority_op(self._core, keys, priorities)


class _EndlessBatches(Generator):
    """A generator that goes on after an error of its own, as one made with `yield` cannot."""

    # Keras 3 takes only what `isinstance` calls a real generator.
    __class__ = property(lambda _: types.GeneratorType)  # type: ignore[assignment]

    def __init__(self, draw: Callable[[], tuple]) -> None:
        self._draw: Callable[[], tuple] | None = draw  # It is None once the generator is closed.

    def send(self, value: None) -> tuple:
        if self._draw is None:
            raise StopIteration
        return self._draw()

    def throw(self, *exception: Any) -> tuple:  # noqa: ANN401
        self._draw = None
        return super().throw(*exception)
