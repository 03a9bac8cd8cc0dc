"""For one view of one layout: how its rows are read, and how they become a batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.compression import strings
from replay_tf.core.compression.decoding import Rebuilder
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.kernels.stacks import SOURCE
from replay_tf.core.kernels.starts import ROW_COPIERS, START_TESTS, StartRule
from replay_tf.core.sampling.distribution import CacheKey
from replay_tf.core.sampling.samplers import Sampler, Uniform, importance_weights
from replay_tf.core.sampling.slabs import Allocate, fresh_slab
from replay_tf.core.sampling.views.base import Output, SampleInfo, Selection, View, filled
from replay_tf.core.sampling.views.windows import Step
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.nests import Nest
from replay_tf.core.support import limits, memory

_ALL = slice(None)
_INFO = SampleInfo(Output((), np.int64), Output((), np.float32), Output((), np.float32))


class _SlabShape(NamedTuple):
    samples: int
    size: int
    arrays: list[tuple]  # Each one's number in the batch, shape, dtype and offset.
    offsets: np.ndarray


class BatchPlan:
    """Thread-safe."""

    def __init__(self, layout: Layout, prioritized: bool, view: View) -> None:
        outputs: list[Output] = []
        # A batch wraps the data spec in a few more levels, and may hold it twice.
        self.nest = Nest.of((view.outputs(layout), _INFO), outputs, "", -3, 4 * limits.MAX_LEAVES)
        self.view, self.rules = view, (rules := view.rules())
        self.specs = [
            ArraySpec((rules.width,) * bool(out.leaf and out.time is None) + out.shape, out.dtype)
            for out in outputs
        ]
        self.copier = ROW_COPIERS.address_of(view.copy_rows)
        test, reach = START_TESTS.address_of(view.is_start), rules.reach
        reach = reach if reach or rules.by_episodes else rules.width
        self.start_rule = StartRule(test, rules.setting, reach, rules.by_episodes, rules.lead)
        self.cache_key: CacheKey | None = None
        if rules.cache_key is not None:
            self.cache_key = CacheKey(rules.cache_key, view.cache_width(layout))
            self.look_up = view.looker(layout)
        self._layout = layout
        # The rows whose frames are wanted. If that is all of them, none is listed.
        times: set = {out.time for out in outputs if out.leaf and not out.leaf.is_column}
        listed = [] if None in times else sorted({time % rules.width for time in times})
        self.frame_times = np.array(listed, np.int64)
        self.frame_rows = len(listed) or rules.width
        self._row_dtype = layout.row_dtype(prioritized)
        self._item_bytes = (
            sum(spec.nbytes for spec in self.specs)
            + rules.width * self._row_dtype.itemsize
            + self.frame_rows * layout.slots * SOURCE.itemsize
        )
        self._columns: list[tuple] = []
        self._computed: list[tuple] = []
        self._strings: list[tuple] = []
        self._stacks, targets = [], []
        for number, (output, spec) in enumerate(zip(outputs[: -len(_INFO)], self.specs)):
            leaf, time = output.leaf, output.time
            if leaf is None or not spec.nbytes:
                self._computed.append((number, output.compute or filled(spec, 0).compute))
            elif leaf.is_column:
                self._columns.append((number, leaf.field, time))
            else:
                row = (time or 0) % rules.width
                first = listed.index(row) if listed else row
                if leaf.spec.is_string:
                    slots = slice(leaf.first_slot, leaf.first_slot + leaf.count)
                    self._strings.append((number, (_ALL, _ALL if time is None else first, slots)))
                    continue
                self._stacks.append((number, spec))
                frames = leaf.first_slot, leaf.count, leaf.frame_bytes, leaf.piece_bytes
                targets.append((first, rules.width if time is None else 1, *frames, leaf.channels))
        sizes = (leaf.frame_bytes * leaf.most_channels for leaf in layout.frame_leaves)
        self._rebuilder = Rebuilder(layout.slot_sizes(), targets, max([0, *sizes]))
        self._latest_slab = self._slab_shape(0)

    def checked_size(self, batch_size: Any, least: int = 1) -> int:
        count = limits.whole_number("batch_size", batch_size, least, limits.MAX_BATCH_BYTES)
        if count * self._item_bytes > limits.MAX_BATCH_BYTES:
            raise InvalidArgumentError(
                f"a batch of {count:,} of {self.view} would take "
                f"{limits.readable_bytes(count * self._item_bytes)}; "
                f"the limit is {limits.readable_bytes(limits.MAX_BATCH_BYTES)}"
            )
        return count

    def build(
        self, selection: Selection, sampler: Sampler, allocate: Allocate = fresh_slab
    ) -> list[np.ndarray]:
        """The arrays of the batch and of its info, in the order of `specs`."""
        if read_ahead := selection.frames.read_ahead:
            read_ahead(selection.frames.sources)
        arrays: list = [None] * (len(self.specs) - len(_INFO))
        weights = importance_weights(sampler, selection.probabilities, selection.batches_drawn)
        rows: np.ndarray = np.ndarray(selection.rows.shape[:2], self._row_dtype, selection.rows)
        for number, field, time in self._columns:
            column = rows[field] if time is None else rows[field][:, time]
            arrays[number] = column.copy()
        for number, compute in self._computed:
            arrays[number] = compute(selection)
        for number, place in self._strings:
            found = strings.read(selection.frames.sources[place])
            arrays[number] = found.reshape(len(rows), *self.specs[number].shape)
        if self._stacks:
            if (shape := self._latest_slab).samples != len(rows):
                shape = self._latest_slab = self._slab_shape(len(rows))
            slab = allocate(shape.size)
            for number, array_shape, dtype, offset in shape.arrays:
                arrays[number] = np.ndarray(array_shape, dtype, slab, offset)
            self._rebuilder.rebuild(selection.frames, slab, shape.offsets)
        arrays += [selection.keys, selection.probabilities.astype(np.float32), weights]
        if self.view.complete:
            self.view.complete(self._layout, self.nest.pack(arrays)[0], selection)
        return arrays

    def build_leaves(self, selection: Selection) -> list[np.ndarray]:
        """Returns the arrays of the batch without those of its info."""
        return self.build(selection, Uniform())[: -len(_INFO)]

    def _slab_shape(self, count: int) -> _SlabShape:
        arrays, size = [], 0
        for number, spec in self._stacks:
            arrays.append((number, (count, *spec.shape), spec.dtype, size))
            size += memory.padded(count * spec.nbytes)
        return _SlabShape(
            count, size, arrays, np.array([offset for *_, offset in arrays], np.int64)
        )


def planner(layout: Layout, prioritized: bool) -> Callable[[View | None], BatchPlan]:
    """A thread-safe function that gives a view's plan, and keeps those in recent use."""
    # Uniform windows need no table, and so come on top of the limit.
    cached = functools.lru_cache(4 * limits.MAX_VIEWS_IN_USE)
    plan_of = cached(functools.partial(BatchPlan, layout, prioritized))

    def plan(view: View | None) -> BatchPlan:
        if not isinstance(view, View) and view is not None:
            raise InvalidArgumentError(
                "view must be one of Step(), Window(n), NStep(n, gamma), MonteCarlo(gamma), "
                f"Episode(max_steps), Sequence(length) and Hindsight(reward_fn); got {view!r}"
            )
        return plan_of(view or Step())

    return plan
