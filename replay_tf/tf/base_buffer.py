"""The base classes of the public buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, TypeVar, overload

import tensorflow as tf
from numpy.typing import ArrayLike

from replay_tf.core.buffer import buffer_of
from replay_tf.core.local_source import Member
from replay_tf.core.sampling.views.base import Batch, SampleInfo, View
from replay_tf.core.spec.types import NestedArray, Steps
from replay_tf.core.stats import Stats
from replay_tf.tf.checkpoints import Checkpointed
from replay_tf.tf.epochs import epoch_dataset
from replay_tf.tf.ops import call_op, needs_op, now_or_as_op, outputs_for, unconverted
from replay_tf.tf.sampling import Sampling
from replay_tf.tf.write_ops import update_steps

_Self = TypeVar("_Self", bound="BaseReplayBuffer")


class AnyBuffer(Checkpointed):
    """The base class of `ReplayBuffer`, `RayReplayBuffer` and the two drop-ins."""

    @property
    def size(self) -> int:
        """The number of stored steps, over all streams. `tf.function` reads it when it traces."""
        return self._core.size()

    def stats(self) -> Stats:
        """Reports what the buffer holds, the memory that takes, and how it has been used.

        Returns:
            The figures at this moment. Inside `tf.function` that is when it is traced, so use
            `write_summaries` there.
        """
        return self._core.stats()

    def close(self) -> None:
        """Ends adding and sampling, and frees the `directory` for another buffer.

        Adds and samples then raise `ClosedError`, also those that are waiting. A buffer in this
        process keeps its steps, and can still be saved. Closing it again does nothing.
        """
        self._core.close()


class BaseReplayBuffer(AnyBuffer, Sampling):
    """The learner's side of a buffer, whether its steps are in this process or on a cluster."""

    _core: Member

    def __init__(self, core: Member) -> None:
        super().__init__(name="replay_buffer")
        self._core = core
        self._track_snapshot()

    @property
    def data_spec(self) -> Steps:
        """The nest of specs that describes one step."""
        return self._core.layout.data_spec

    @property
    def capacity(self) -> int:
        """The most steps that it keeps, over all streams. It is a multiple of `num_streams`."""
        return self._core.options.capacity

    @property
    def num_streams(self) -> int:
        """The number of streams, each of which holds the steps of one environment."""
        return self._core.options.num_streams

    def __len__(self) -> int:
        return self._core.size()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.stats().summary()}, {self._core.options.sampler}>"

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def get(self, keys: ArrayLike, view: View[Batch]) -> tuple[Batch, SampleInfo]: ...
    @overload
    def get(self, keys: ArrayLike, view: None = None) -> tuple[Steps, SampleInfo]: ...
    @unconverted
    def get(self, keys: ArrayLike, view: View | None = None) -> tuple[Any, SampleInfo]:
        """Builds the batch whose items start at these keys.

        The rate limiter plays no part. Inside `tf.function` the call becomes an op.

        Args:
            keys: The keys of the starts, as an array or a tensor. Any shape is flattened.
            view: What to build from each start. The default is `Step()`.

        Returns:
            The pair `(items, info)` that `sample` would give, had it drawn these starts.

        Raises:
            InvalidArgumentError: A key is not stored, or the view cannot start there.
        """
        plan = self._core.plan(view)
        if not needs_op([keys]):
            return plan.nest.pack(self._core.get(plan, keys))
        tensor = tf.convert_to_tensor(keys)
        outputs = outputs_for(plan.specs, tensor.shape.num_elements())
        batch = call_op(self._core, lambda core, at: core.get(plan, at), [tensor], outputs, "get")
        return plan.nest.pack(batch)

    @unconverted
    def epochs(
        self,
        batch_size: int,
        view: View | None = None,
        *,
        count: int = 1,
        shuffle: bool = True,
        drop_remainder: bool = False,
    ) -> tf.data.Dataset:
        """Returns a dataset that gives every start once in each epoch, and then ends.

        An epoch lists the view's starts when it begins, and passes over those that are evicted
        meanwhile. Priorities and the rate limiter play no part, so the weights are 1.

        Args:
            batch_size: The number of items in a batch. An epoch's last batch can be short.
            view: What to build from each start. The default is `Step()`.
            count: The number of epochs, up to 2**31.
            shuffle: Whether each epoch has a random order. Otherwise it goes stream by stream,
                oldest first.
            drop_remainder: Whether to leave out short batches, which makes the shapes static.

        Returns:
            A dataset of `(items, info)` pairs, as from `as_dataset`. With no starts it is empty.

        Raises:
            InvalidArgumentError: An argument is out of range, the data spec lacks a field that the
                view needs, or this is a `RayReplayBuffer`.
        """
        core = buffer_of(self, "epochs")
        return epoch_dataset(core, core.plan(view), batch_size, count, shuffle, drop_remainder)

    @unconverted
    def update(self, keys: ArrayLike, values: Mapping[str, NestedArray]) -> tf.Tensor | None:
        """Writes new values into fields of stored steps, all or none.

        A batch, or a save under way, sees all of an update or none of it. Cached returns follow
        new rewards and discounts.

        Args:
            keys: The steps' keys, in any shape. Evicted keys and -1 are ignored, and of duplicates
                the last wins.
            values: The new values by path, such as `{"policy_info/state": states}`. A path names
                a leaf or a nest, and each array is `[*keys.shape, ...]`.

        Returns:
            None. Inside `tf.function` the call becomes an op, and this is its output.

        Raises:
            InvalidArgumentError: A path is unknown, or names a step type or an observation that
                has `history`. Or the update is over 1 GiB.
            InvalidStepError: A value does not fit its field's spec.
            StorageError: The update has frames, and the `directory` cannot be written.
        """
        return update_steps(self._core, keys, self._core.changes.by_leaf(values))

    def prefill(self) -> contextlib.AbstractContextManager[None]:
        """Lets adds bypass the rate limiter, as for a warm-up before the learner starts.

        Returns:
            A context in which adds neither wait for the rate limiter nor count towards its ratio.
        """
        return self._core.limiter.prefill()

    @unconverted
    def clear(self) -> tf.Tensor | None:
        """Drops every step. Their keys are not used again.

        Returns:
            None. Inside `tf.function` the call becomes an op, and this is its output.
        """
        return now_or_as_op(self._core, lambda core: core.clear(), [], "clear")
