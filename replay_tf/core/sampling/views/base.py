"""What a view must provide, and the outputs that views have in common.

A view is a frozen dataclass that extends `View`. For each item of a batch, a start is drawn and
`width` rows are copied, which are numbered by their time from 0. Those make a *sample*, from which
the item's outputs are built.

Every view has two methods:

- `rules()` returns its `Rules`: how many rows an item has, and when a step can be a start.
- `outputs(layout)` returns an item, as any nest of `Output`s. `at_time` and `whole_steps` make
  those that hold stored leaves. Call `layout.require` first, to refuse a spec that lacks a field.

That is enough for a view of consecutive steps, as `windows.py` shows. It then works with both
samplers, in `sample`, `get`, `starts` and datasets. The rest is optional:

- A static method `is_start(rows, stream, position, setting) -> bool` rules out more steps as
  starts. Its answer is kept, so it must not depend on earlier rows, which may be evicted.
- A static method `copy_rows(rows, stream, position, setting, out) -> (first_time, stop_time)`
  chooses the rows, in place of those from the start on. It copies each to `out[time]` with
  `copy_row`, and the others stay zeros. It returns the range of times that hold real steps.
  `padding_mask` makes an output of that, and an `Output.compute` finds it in
  `samples.headers[sample].first_time` and `.stop_time`. Nothing else reads the two, so a view
  without that mask may use them to pass any two int32s to its `compute`.
- `lookup(layout)` returns a `Lookup`, to read more of the buffer than those rows.
- A method `complete(layout, items, selection)` changes the built arrays in place. It is Python, so
  a native op takes the GIL for every batch.

The two static methods, `Output.compute` and `Lookup.function` are compiled by Numba at their first
use. Give them no other decorator, and use loops: they can allocate no arrays. They may read only
stored rows, which are the start's and those that `Rules.lookahead` and `lookback` ask for. With
`within_episode`, those end where the episode does.
`tests/core/sampling/test_new_view.py` has a whole example. These helpers are in `steps/rows.py`:

- `copy_row(rows, stream, position, out[time])` copies one row.
- `flags_at(rows, stream, position)` returns a row's flags. `IS_BOUNDARY` marks a LAST step, and
  `BEGINS` the first step of an episode, or the first after a cut.
- `has_successor(rows, stream, position)` tells whether the episode's next step is stored.
- `episode_start(rows, stream, position)` returns the position at which the episode began.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.jit.structs import Packed
from replay_tf.core.sampling.generators import Random
from replay_tf.core.sampling.rings import Cache, CacheKey
from replay_tf.core.sampling.samples import Samples
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.spec.types import Steps
from replay_tf.core.steps.blocks import Rows

# Which of the two it is depends on the call: `sample` gives arrays, but tensors when it is traced.
# So checkers are left to accept what either allows, such as `weights * loss` or `keys.numpy()`.
ArrayOrTensor: TypeAlias = Annotated[Any, "np.ndarray | tf.Tensor"]
Setting = int | Packed  # A compiled function gets the number, or the packed tuple's address.
Batch = TypeVar("Batch", covariant=True)  # The type of the items that `sample` gives for a view.


class SampleInfo(NamedTuple):
    """What a batch says about how each of its B items was drawn.

    The fields are NumPy arrays, or tensors from a dataset and inside `tf.function`.

    Attributes:
        keys: The int64 key of each item's start, `[B]`, for `update_priorities` and `get`.
        probabilities: The float32 probability of drawing that start, `[B]`.
        weights: The float32 importance weights, `[B]`, to multiply the items' losses by. The
            largest is 1, and with `Uniform` all are.
    """

    keys: ArrayOrTensor
    probabilities: ArrayOrTensor
    weights: ArrayOrTensor


class Rules(NamedTuple):
    """How many rows a view's item has, and what must be stored for a step to be its start.

    `lookahead` and `within_episode` decide how long a step waits before it can be a start:

        lookahead   within_episode   It waits until
        None        False            `width` steps are stored, from itself on, without a gap
        n           False            n steps are stored, from itself on, without a gap
        None        True             its episode has ended
        n           True             n steps are stored, from itself on, or its episode has ended

    So a view that reads nothing after its start has a lookahead of 1.
    """

    width: int  # How many rows are copied for an item.
    needs: str  # What the buffer must hold. An error says "have 3 steps, need ..." with it.
    lookahead: int | None = None
    # How many earlier steps of its episode a start needs. It stops being one when such a step is
    # evicted. Steps of earlier episodes are never kept for it, so `copy_rows` must not read those.
    lookback: int = 0
    within_episode: bool = False  # If True, `copy_rows` must stop at the episode's ends.
    # If True, a start's own episode must hold all the steps of its lookback and its lookahead.
    whole: bool = False
    start_setting: int = 0  # The `setting` that `is_start` gets.
    copy_setting: Setting = 0  # The `setting` that `copy_rows` gets.


@dataclasses.dataclass(frozen=True)
class Output:
    """One array of a batch. It has either a stored `leaf`, or a function to `compute` it."""

    shape: tuple[int, ...]  # It leaves out the batch axis, and a leaf's time axis.
    dtype: DTypeLike
    leaf: Leaf | None = None
    # The row that the leaf is taken from. Consecutive rows, or None for all, give it a time axis.
    time: int | range | None = None
    # `compute(samples, setting, out)` fills `out[sample, byte]`. For an int32, it would write
    # `out.view(np.int32)[sample, 0]`.
    compute: Callable[[Samples, int, np.ndarray], None] | None = None
    setting: Setting = 0

    def times(self, width: int) -> range:
        """Returns the rows that the leaf is taken from, in a sample that has `width` of them."""
        if self.time is None:
            return range(width)
        if isinstance(self.time, range):
            return self.time
        if not -width <= self.time < width:
            raise InvalidArgumentError(f"a view of width {width} has no row at time {self.time}")
        return range(self.time % width, self.time % width + 1)


class Lookup(NamedTuple):
    """How a view reads more for each sample than its rows, such as a return, under the gate."""

    # `function(rows, cache, random, setting, samples)` fills `samples.looked_up`. It may also
    # change `samples.rows`, even their frames.
    function: Callable[[Rows, Cache, Random, int, Samples], None]
    setting: Setting
    numbers: int  # How many it looks up for each sample.
    cache: CacheKey


class View(Generic[Batch]):
    """The base class of the views, which say what one item of a batch is.

    Use it in annotations and with `isinstance`. Its type parameter is the type of a batch's items.
    Views are immutable, and are computed when sampled, so any of them goes with any sampler, and a
    buffer may be sampled with several.
    """

    # The optional methods, which the top of this file describes.
    is_start: Any = None
    copy_rows: Any = None
    complete: Any = None

    def rules(self) -> Rules:
        """Returns the width of an item, and when a step can be its start."""
        raise NotImplementedError

    def outputs(self, layout: Layout) -> object:
        """Returns an item as a nest of `Output`s, or raises if the layout is unsuitable."""
        raise NotImplementedError

    def lookup(self, layout: Layout) -> Lookup | None:
        """Returns how to read what the copied rows do not say, or None if they say it all."""
        return None

    def for_drawing(self) -> View:
        """Returns the view without what only `complete` needs, to be sent to Ray's shards."""
        return self

    @property
    def is_padded_with_boundaries(self) -> bool:
        """Whether an item has a `mask`, and a `trajectory` that an agent can train on as it is."""
        return False

    # A view's `__post_init__` checks its fields with these.

    def _check_steps(self, field: str, least: int = 1) -> None:
        name = f"{type(self).__name__}'s {field}"
        steps = limits.whole_number(name, getattr(self, field), least, limits.MAX_VIEW_STEPS)
        object.__setattr__(self, field, steps)

    def _check_fraction(self, field: str) -> None:
        value = limits.real_number(f"{type(self).__name__}'s {field}", getattr(self, field), 0, 1)
        object.__setattr__(self, field, value)

    def _check_flag(self, field: str) -> None:
        value = limits.flag(f"{type(self).__name__}'s {field}", getattr(self, field))
        object.__setattr__(self, field, value)

    def _check_choice(self, field: str, choices: Sequence[str]) -> None:
        value = getattr(self, field)
        if not isinstance(value, str) or value not in choices:
            raise InvalidArgumentError(
                f"{type(self).__name__}'s {field} must be one of {list(choices)}; got {value!r}"
            )


def at_time(leaf: Leaf, time: int | range | None) -> Output:
    """Returns a leaf of one row, where -1 is the last, of consecutive rows, or with None of all."""
    return Output(leaf.sampled_spec.shape, leaf.spec.dtype, leaf, time)


def whole_steps(layout: Layout, time: int | None = None) -> Steps:
    """Returns all the leaves of one row, or with None of every row, in the data's structure."""
    return layout.nest.pack(at_time(leaf, time) for leaf in layout.leaves)


def padding_mask(width: int) -> Output:
    """Returns a bool for each row, which is true within the range that `copy_rows` returned."""
    return Output((width,), bool, compute=_write_mask)


def _write_mask(samples: Samples, setting: int, out: np.ndarray) -> None:
    for sample, header in enumerate(samples.headers):
        for time in range(out.shape[1]):
            out[sample, time] = header.first_time <= time < header.stop_time
