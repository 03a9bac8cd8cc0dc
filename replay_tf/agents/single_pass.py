"""One pass over everything stored, in the order that `TFUniformReplayBuffer` gives it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.agents.requests import Request, static_value
from replay_tf.core import limits
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.selection import Selection
from replay_tf.core.sampling.views.windows import Window
from replay_tf.core.selecting import select_stored
from replay_tf.core.state import State
from replay_tf.tf.datasets import mapped, with_our_options
from replay_tf.tf.ops import call_op, unconverted


class SinglePass:
    """Goes through groups of streams in turn, and through each group's windows oldest first."""

    def __init__(
        self,
        core: Buffer,
        request: Request,
        drop_remainder: bool = False,
        window_shift: int | None = None,
        on_empty: Callable[[], None] | None = None,
    ) -> None:
        self._request, self._drop_remainder, self._on_empty = request, drop_remainder, on_empty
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
        self._whole_windows = drop_remainder or request.batch is not None

    def dataset(self, core: Buffer, sizes: list, num_parallel_calls: Any) -> tf.data.Dataset:
        """Of (items, ids). What is stored, and the request's `sizes`, are read by each iterator."""
        request = self._request
        is_whole = [self._drop_remainder] * (request.batch is not None) + [self._whole_windows]
        outer = tuple(size if whole else None for size, whole in zip(request.outer_shape, is_whole))
        outputs, nest = [*request.outputs(outer), (outer, tf.int64)], request.nest.for_datasets()

        def list_parts(owner: Buffer, _: Any) -> tf.Tensor:
            return call_op(owner, self._parts, sizes, [((None, 4), tf.int64)], "list_parts")[0]

        def read(owner: Buffer, part: tf.Tensor) -> tuple[Any, tf.Tensor]:
            *leaves, ids = call_op(owner, self._read, [part], outputs, "read_part")
            return nest.pack(leaves), ids

        lists = mapped(tf.data.Dataset.range(1), core, list_parts)
        parts = lists.flat_map(unconverted(lambda rows: tf.data.Dataset.from_tensor_slices(rows)))
        return with_our_options(mapped(parts, core, read, num_parallel_calls))

    def _parts(self, core: Buffer, *sizes: np.ndarray) -> list[np.ndarray]:
        """Each element's first stream, stream count, first position and length."""
        bounds = core.with_state(lambda state: state.steps.bounds())
        oldest, end = (int(positions[0]) for positions in bounds)
        if oldest == end:
            if self._on_empty:
                self._on_empty()
            return [np.zeros((0, 4), np.int64)]
        request, streams = self._request.resolved(core, sizes), core.options.num_streams
        group, steps = (
            limits.whole_number(f"{name} of a single pass", 1 if size is None else size, 1, 1 << 62)
            for name, size in (("sample_batch_size", request.batch), ("num_steps", request.steps))
        )
        firsts = _range(0, streams - (group - 1) * self._drop_remainder, group)
        starts = _range(oldest, end - (steps - 1) * self._whole_windows, self._shift or steps)
        first, start = (grid.reshape(-1) for grid in np.meshgrid(firsts, starts, indexing="ij"))
        columns = [first, np.minimum(group, streams - first), start, np.minimum(steps, end - start)]
        return [np.stack(columns, axis=1)]

    def _read(self, core: Buffer, part: np.ndarray) -> list[np.ndarray]:
        first, count, start, length = part.tolist()
        streams = _range(first, first + count)
        plan = core.plan(Window(length))
        arrays = plan.build_leaves(core.with_state(select_stored, plan, streams, start))
        ids = streams[:, None] * core.options.stream_capacity + _range(start, start + length)
        arrays = [*arrays, ids]
        return self._request.shaped(arrays if self._request.steps else [a[:, 0] for a in arrays])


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
