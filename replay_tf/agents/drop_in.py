"""What the two drop-ins share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import replay_buffer

from replay_tf.core import limits
from replay_tf.core.buffer import Buffer
from replay_tf.core.contents import Stats
from replay_tf.core.recipes import Recipe
from replay_tf.core.snapshots import buffers
from replay_tf.core.snapshots.stream import Loader, Snapshot
from replay_tf.core.views import Step, Window
from replay_tf.tf.checkpoints import Checkpointed
from replay_tf.tf.ops import call_op, unconverted


class DropIn(Checkpointed, replay_buffer.ReplayBuffer):
    """TF-Agents' buffer interface over a core `Buffer`."""

    def __init__(self, core: Buffer, stateful_dataset: bool = False) -> None:
        super().__init__(core.layout.data_spec, core.shape.capacity, stateful_dataset)
        self._core = core
        self._track_snapshot()

    @property
    def size(self) -> int:
        """How many steps are stored."""
        return self._core.size()

    def stats(self) -> Stats:
        return self._core.stats()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.stats().summary()}>"

    def _capture(self) -> Snapshot:
        return buffers.capture(self._core)

    def _restorer(self, size: int) -> Loader:
        return buffers.restorer(self._core, size)

    def _num_frames_op(self) -> tf.Tensor:
        count = lambda core: [np.int64(core.size())]  # noqa: E731
        return call_op(self._core, count, [], [((), tf.int64)], "num_frames")[0]

    def _gather_all_op(self) -> Any:
        core = self._core
        outputs = [
            ((core.shape.streams, None, *leaf.spec.shape), leaf.spec.dtype)
            for leaf in core.layout.leaves
        ]
        return core.layout.nest.pack(call_op(core, Buffer.gather_all, [], outputs, "gather_all"))


class Request:
    """A `sample_batch_size` and a `num_steps`. Where one is None, the result lacks its axis."""

    def __init__(self, core: Buffer, sample_batch_size: Any, num_steps: Any) -> None:
        self.steps = _optional_size("num_steps", num_steps, limits.MAX_VIEW_STEPS)
        self.batch = _optional_size("sample_batch_size", sample_batch_size, limits.MAX_BATCH_BYTES)
        self.recipe: Recipe = core.recipe(Step() if self.steps is None else Window(self.steps))
        self.count = self.recipe.checked_size(self.batch or 1)
        self.outer_shape = tuple(size for size in (self.batch, self.steps) if size is not None)
        self.nest = core.layout.nest
        self.specs = [leaf.spec for leaf in core.layout.leaves]

    def outputs(self, outer_shape: tuple | None = None) -> list[tuple[tuple, Any]]:
        outer = self.outer_shape if outer_shape is None else outer_shape
        return [((*outer, *spec.shape), spec.dtype) for spec in self.specs]

    def shaped(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Arrays that have a batch axis, without it if none was asked for."""
        return arrays if self.batch else [array[0, ...] for array in arrays]

    def unstacked(self, leaves: list) -> list[list]:
        """For each of `num_steps`, its slice of every leaf."""
        before = (slice(None),) if self.batch else ()
        return [[leaf[(*before, time)] for leaf in leaves] for time in range(self.steps or 0)]


def preprocessed(
    dataset: tf.data.Dataset, request: Request, function: Callable[..., Any]
) -> tf.data.Dataset:
    """Applies `function` to each window of each batch. Elements are tuples of its arguments."""
    if request.batch is None:
        return dataset.map(function)
    is_whole = tf.nest.flatten(dataset.element_spec)[0].shape[0] is not None

    @unconverted
    def by_window(*parts: Any) -> tf.data.Dataset:
        windows = tf.data.Dataset.from_tensor_slices(parts)
        return windows.map(function).batch(request.batch, drop_remainder=is_whole)

    return dataset.flat_map(by_window)


def _optional_size(name: str, value: Any, most: int) -> int | None:
    if value is None:
        return None
    known = tf.get_static_value(value) if tf.is_tensor(value) else value
    return limits.whole_number(name, value if known is None else known, 1, most)
