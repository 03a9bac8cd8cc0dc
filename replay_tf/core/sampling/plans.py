"""For one view of one layout: which rows to read, and how they become a batch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.compression.decoding import Rebuilder, run_codecs
from replay_tf.core.compression.encoder import Scheme
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.kernels import returns, stacks, starts
from replay_tf.core.sampling import views
from replay_tf.core.sampling.samplers import Sampler, importance_weights
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout, Leaf, return_dtype
from replay_tf.core.spec.nests import Nest
from replay_tf.core.support import known_types, limits, memory

_ALL = slice(None)
_INFO_SPEC = views.SampleInfo(
    ArraySpec((), np.int64), ArraySpec((), np.float32), ArraySpec((), np.float32)
)


class Selection(NamedTuple):
    """All that is read under the lock. The batch is built from it afterwards."""

    keys: np.ndarray
    probabilities: np.ndarray
    rows: np.ndarray  # uint8 [sample, time, byte]
    lengths: np.ndarray  # How many rows count: the horizon, or the episode's length.
    returns: list[np.ndarray]  # For MonteCarlo: the returns, and the truncation flags.
    sources: np.ndarray  # int64 [sample, time, slot, field]
    schemes: Sequence[Scheme] | None  # Given if a source needs a codec that Python runs.
    owners: Any  # Keeps the payloads alive.
    batches_drawn: int  # This one included.


@dataclasses.dataclass(frozen=True)
class _Output:
    """One array of a batch: a leaf at a time or at all times, or else something computed."""

    spec: ArraySpec
    leaf: Leaf | None = None
    time: int | None = None
    compute: Callable[[Selection], np.ndarray] | None = None

    @property
    def shape(self) -> tuple[int, ...]:  # With a shape and a dtype, a nest takes it for a leaf.
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype:
        return self.spec.dtype


class Recipe:
    """Thread-safe."""

    def __init__(self, layout: Layout, row_bytes: int, view: views.View) -> None:
        self.view, self._layout = view, layout
        self.kind, self.width, items = _plan(layout, view)
        self.gamma = view.gamma if isinstance(view, views.MonteCarlo) else None  # Of its returns.
        self.frame_times = 2 if self.kind == starts.N_STEP else self.width
        leaves: list = []
        # A batch wraps the data spec in a few more levels, and may hold it twice.
        self.nest = Nest.of((items, _INFO_SPEC), leaves, depth=-3, most=4 * limits.MAX_LEAVES)
        self._outputs: list[_Output] = leaves[: -len(_INFO_SPEC)]
        self.specs = [*(output.spec for output in self._outputs), *_INFO_SPEC]
        self._row_dtype = layout.row_dtype(row_bytes)
        self._slot_sizes = layout.slot_sizes()
        self._rebuilder = Rebuilder(int(self._slot_sizes.max(initial=0)), layout.slots)
        self._item_bytes = (
            sum(spec.nbytes for spec in self.specs)
            + self.width * row_bytes
            + self.frame_times * layout.slots * stacks.SOURCE_FIELDS * 8
        )
        self._columns: list[tuple] = []
        self._computed: list[tuple] = []
        self._stacks, targets = [], []
        for number, output in enumerate(self._outputs):
            leaf = output.leaf
            if leaf is None:
                self._computed.append((number, output.compute))
            elif not output.spec.nbytes:
                self._computed.append((number, _filled(output.spec, 0).compute))
            elif leaf.is_column:
                self._columns.append(
                    (number, leaf.field, (_ALL, _ALL if output.time is None else output.time))
                )
            else:
                self._stacks.append((number, output.shape, output.dtype, output.spec.nbytes))
                first, times = 0, self.width
                if isinstance(output.time, int):
                    first, times = output.time % self.frame_times, 1
                frames = (leaf.first_slot, leaf.count, leaf.frame_bytes, leaf.piece_bytes)
                targets.append([first, times, *frames, 0])
        self._targets = np.array(targets, np.int64)
        self._stack_bytes = sum(size for *_, size in self._stacks)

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
        self, selection: Selection, sampler: Sampler, allocate: Callable[[int], np.ndarray]
    ) -> list[np.ndarray]:
        """The arrays of the batch and of its info, in the order of `specs`."""
        arrays: list = [None] * len(self._outputs)
        weights = importance_weights(sampler, selection.probabilities, selection.batches_drawn)
        rows = selection.rows.view(self._row_dtype)[..., 0]
        for number, field, times in self._columns:
            arrays[number] = rows[field][times].copy()
        for number, compute in self._computed:
            arrays[number] = compute(selection)
        if self._stacks:
            self._build_stacks(selection, arrays, allocate)
        return [*arrays, selection.keys, selection.probabilities.astype(np.float32), weights]

    def _build_stacks(self, selection: Selection, arrays: list, allocate: Callable) -> None:
        count = len(selection.keys)
        slab = allocate(count * self._stack_bytes + memory.ALIGNMENT * len(self._stacks))
        address, start = stacks.locate_array(slab), 0
        targets = self._targets.copy()
        for row, (number, shape, dtype, size) in enumerate(self._stacks):
            arrays[number] = np.ndarray((count, *shape), dtype, slab, start)
            targets[row, stacks.OUTPUT] = address + start
            start += count * size + -count * size % memory.ALIGNMENT
        owners = [slab, selection.owners]
        if selection.schemes is not None:
            owners += run_codecs(selection.sources, self._slot_sizes, selection.schemes)
        self._rebuilder.rebuild(selection.sources, targets, start, owners)


class Recipes:
    """The recipes of the views in recent use. Thread-safe."""

    def __init__(self, layout: Layout, row_bytes: int) -> None:
        # Uniform windows need no table, and so come on top of the limit.
        cached = functools.lru_cache(4 * limits.MAX_VIEWS_IN_USE)
        self._recipe = cached(functools.partial(Recipe, layout, row_bytes))

    def __call__(self, view: Any) -> Recipe:
        return self._recipe(views.checked_view(view))


def _plan(layout: Layout, view: views.View) -> tuple[int, int, Any]:
    """The view's kind, its width in rows, and its items as a nest of outputs."""
    if isinstance(view, views.Step):
        return starts.WINDOW, 1, layout.nest.pack(_at(leaf, 0) for leaf in layout.leaves)
    if isinstance(view, views.Window):
        return starts.WINDOW, view.n, _windows(layout, view.n)
    if isinstance(view, views.NStep):
        return starts.N_STEP, view.n + 1, _transition(layout, view)
    if isinstance(view, views.Episode):
        layout.require("Episode", "step_type")
        steps = view.max_steps
        mask = _Output(
            ArraySpec((steps,), np.bool_),
            compute=lambda selection: np.arange(steps) < selection.lengths[:, None],
        )
        return starts.EPISODE, steps, views.EpisodeBatch(_windows(layout, steps), mask)
    layout.require("MonteCarlo", "step_type", "reward", "discount")
    reward = layout.scalar("reward")
    if reward is None:
        raise InvalidArgumentError("MonteCarlo needs the field 'reward' to be one number")
    dtype = return_dtype(reward.spec.dtype)
    batch = views.MonteCarloBatch(
        _windows(layout, 2),
        _Output(ArraySpec((), dtype), compute=lambda found: found.returns[0].astype(dtype)),
        _Output(ArraySpec((), np.bool_), compute=lambda found: found.returns[1]),
    )
    return starts.FINISHED_STEP, 2, batch


def _at(leaf: Leaf, time: int) -> _Output:
    return _Output(leaf.sampled_spec, leaf, time)


def _windows(layout: Layout, steps: int) -> Any:
    return layout.nest.pack(
        _Output(ArraySpec((steps, *leaf.sampled_spec.shape), leaf.spec.dtype), leaf)
        for leaf in layout.leaves
    )


def _transition(layout: Layout, view: views.NStep) -> Any:
    layout.require("NStep", "step_type", "observation", "action", "reward", "discount")
    if not all(leaf.is_column and leaf.spec.dtype.kind != "c" for leaf in layout.under("reward")):
        raise InvalidArgumentError("NStep needs the field 'reward' to hold a few real numbers")

    def field(name: str, make: Callable[[Leaf], _Output]) -> Any:
        nest = layout.nest.children.get(name)
        return () if nest is None else nest.pack(map(make, layout.under(name)))

    def time_step(time: int, make: Callable[[Leaf], _Output]) -> Any:
        copied = functools.partial(_at, time=time)
        return _type(layout, views.TimeStep)(
            field("step_type", copied),
            field("reward", make),
            field("discount", make),
            field("observation", copied),
        )

    def unknown(leaf: Leaf) -> _Output:
        return _filled(ArraySpec(leaf.spec.shape, return_dtype(leaf.spec.dtype)), np.nan)

    folded = functools.partial(_folded, layout, view.gamma)
    first = functools.partial(_at, time=0)
    action_step = _type(layout, views.PolicyStep)(
        field("action", first), (), field("policy_info", first)
    )
    return _type(layout, views.Transition)(
        time_step(0, unknown), action_step, time_step(-1, folded)
    )


def _filled(spec: ArraySpec, value: float) -> _Output:
    def compute(found: Selection) -> np.ndarray:
        array = np.empty((len(found.keys), *spec.shape), spec.dtype)
        array.fill(value)
        return array

    return _Output(spec, compute=compute)


def _folded(layout: Layout, gamma: float, leaf: Leaf) -> _Output:
    """A reward summed over the horizon or, for the discount itself, its product."""
    spec = ArraySpec(leaf.spec.shape, return_dtype(leaf.spec.dtype))
    work = np.float64 if spec.dtype == np.float64 else np.float32
    parts = spec.nbytes // spec.dtype.itemsize
    fold, fields = returns.multiply_discounts, [layout.number_field(layout.under("discount")[0])]
    if leaf.path != "discount":
        fold, fields = returns.sum_rewards, [layout.number_field(leaf), *fields]

    def compute(found: Selection) -> np.ndarray:
        folded = np.empty((len(found.keys), parts), work)
        fold(found.rows, found.lengths, *fields, gamma, folded)
        return folded.astype(spec.dtype, copy=False).reshape(len(folded), *spec.shape)

    return _Output(spec, compute=compute)


def _type(layout: Layout, ours: type) -> type:
    """TF-Agents' class of the same name if the spec is TF-Agents', or else ours."""
    package = layout.nest.container.__module__.partition(".")[0]
    return known_types.find(package, ours.__name__) or ours
