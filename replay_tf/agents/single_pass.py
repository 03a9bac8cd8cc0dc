"""One pass over everything stored, in the order that `TFUniformReplayBuffer` gives it."""

import numpy as np
import tensorflow as tf

from replay_tf.agents.requests import EMPTY_MESSAGE, Request, static_value
from replay_tf.core import limits
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.sampling.views.windows import Window
from replay_tf.core.selecting import select_stored
from replay_tf.core.state import State
from replay_tf.tf.datasets import mapped, with_our_options
from replay_tf.tf.ops import call_op, outputs_for, unconverted


class SinglePass:
    """Goes through groups of streams in turn, and through each group's windows oldest first.

    An iterator first lists the *regions* to read, and then reads one for each element. A region is
    four numbers: its first stream, its count of streams, its first position and its length.
    """

    def __init__(
        self, core: Buffer, request: Request, drop_remainder: bool, window_shift: int | None = None
    ) -> None:
        self._request = request
        self._drop_short_batches = drop_remainder
        self._drop_short_windows = drop_remainder or request.batch is not None
        self._shift = None
        if request.steps is not None and window_shift is not None:
            shift = static_value(window_shift)
            self._shift = limits.whole_number("dataset_window_shift", shift, 1, 1 << 62)
        for name, asked, held in (
            ("sample_batch_size", request.batch, core.options.num_streams),
            ("num_steps", request.steps, core.options.stream_capacity),
        ):
            if drop_remainder and (asked or 0) > held:
                raise InvalidArgumentError(
                    f"{name} is {asked}, but the buffer has only {held} along that axis, so with "
                    "dataset_drop_remainder ALL data will be dropped"
                )

    def dataset(
        self, core: Buffer, sizes: list[tf.Tensor], num_parallel_calls: int | None
    ) -> tf.data.Dataset:
        """Returns a dataset of (items, ids). Each iterator sees the steps and `sizes` anew."""
        request = self._request
        outer_shape = list(request.outer_shape)
        if request.batch is not None and not self._drop_short_batches:
            outer_shape[0] = None
        if request.steps is not None and not self._drop_short_windows:
            outer_shape[-1] = None
        outputs = [*outputs_for(request.specs, *outer_shape), (outer_shape, tf.int64)]

        def list_op(owner: Buffer, _: tf.Tensor) -> tf.Tensor:
            return call_op(owner, self._regions, sizes, [((None, 4), tf.int64)], "list_regions")[0]

        def read_op(owner: Buffer, region: tf.Tensor) -> tuple[object, tf.Tensor]:
            *leaves, ids = call_op(owner, self._read, [region], outputs, "read_region")
            return request.nest.for_datasets().pack(leaves), ids

        one_list = mapped(tf.data.Dataset.range(1), core, list_op)
        regions = one_list.flat_map(unconverted(lambda x: tf.data.Dataset.from_tensor_slices(x)))
        return with_our_options(mapped(regions, core, read_op, num_parallel_calls))

    def _regions(self, core: Buffer, *sizes: np.ndarray) -> list[np.ndarray]:
        """Returns one array, with a row for each region."""
        bounds = core.with_state(lambda state: state.steps.bounds())
        oldest, end = (int(positions[0]) for positions in bounds)
        if oldest == end:
            if self._request.is_tf_uniform:
                raise InvalidArgumentError(EMPTY_MESSAGE.format("asking the buffer for data"))
            return [np.zeros((0, 4), np.int64)]
        request = self._request.resolved(core, sizes)
        group = _at_least_one("sample_batch_size", request.batch)
        steps = _at_least_one("num_steps", request.steps)
        streams = core.options.num_streams
        firsts = _range(0, streams - group + 1 if self._drop_short_batches else streams, group)
        last_start = end - steps if self._drop_short_windows else end - 1
        starts = _range(oldest, last_start + 1, self._shift or steps)
        first, start = (grid.reshape(-1) for grid in np.meshgrid(firsts, starts, indexing="ij"))
        columns = [first, np.minimum(group, streams - first), start, np.minimum(steps, end - start)]
        return [np.stack(columns, axis=1)]

    def _read(self, core: Buffer, region: np.ndarray) -> list[np.ndarray]:
        """Returns a region's leaves and then its ids, without the axes that were not asked for."""
        first, count, start, length = region.tolist()
        streams = _range(first, first + count)
        plan = core.plan(Window(length))
        leaves = plan.build_leaves(core.with_state(select_stored, plan, streams, start))
        ids = streams[:, None] * core.options.stream_capacity + _range(start, start + length)
        sizes = self._request.batch, self._request.steps
        unwanted_axes = tuple(axis for axis, size in enumerate(sizes) if size is None)
        return [array.squeeze(unwanted_axes) for array in (*leaves, ids)]


def _at_least_one(name: str, size: int | None) -> int:
    return limits.whole_number(f"{name} of a single pass", 1 if size is None else size, 1, 1 << 62)


def gather_all(core: Buffer) -> list[np.ndarray]:
    """Returns every leaf as [stream, time], oldest first, from streams that are equally long."""
    streams = _range(0, core.options.num_streams)

    def select_all(state: State) -> tuple[BatchPlan, Selection] | None:
        oldest, end = state.steps.bounds()
        length = int((end - oldest).min())
        if not length:
            return None
        plan = core.plan(Window(length))
        return plan, select_stored(state, plan, streams, end - length)

    if selected := core.with_state(select_all):
        plan, selection = selected
        return plan.build_leaves(selection)
    specs = [leaf.sampled_spec for leaf in core.layout.leaves]
    return [np.zeros((len(streams), 0, *spec.shape), spec.dtype) for spec in specs]


def _range(start: int, stop: int, step: int = 1) -> np.ndarray:
    # The default is int32 on Windows with NumPy 1.
    return np.arange(start, max(start, stop), step, dtype=np.int64)
