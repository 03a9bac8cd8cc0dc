"""What a view is, and the outputs that views have in common."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.compression.payloads import Payloads
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.kernels.blocks import Rows
from replay_tf.core.kernels.trees import Cache
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.support import limits


class SampleInfo(NamedTuple):
    """For each item: its start's key, the chance of drawing it, and its importance weight."""

    keys: Any
    probabilities: Any
    weights: Any


class Rules(NamedTuple):
    width: int  # How many rows are copied for an item.
    needs: str  # What the buffer must hold, for an error to say.
    # A step is judged once `reach` rows from it are stored or, with `by_episodes`, once its
    # episode has ended. With neither, the reach is the width. Without `by_episodes`, a step is no
    # start if a gap lies within its reach.
    reach: int = 0
    by_episodes: bool = False
    lead: int = 0  # A step is a start only while so many before it in its episode are stored.
    setting: int = 0  # Any number that the view's compiled methods need.
    cache_key: Hashable = None  # If there is one, the view's `looker` gets the cache of that name.
    edits_rows: bool = False  # The `looker` changes the copied rows, and perhaps their frames.


class Selection(NamedTuple):
    """All that is read under the lock. The batch is built from it afterwards."""

    keys: np.ndarray
    probabilities: np.ndarray
    rows: np.ndarray  # uint8 [sample, time, byte]
    lengths: np.ndarray  # What `copy_rows` returned.
    looked_up: list[np.ndarray]
    frames: Payloads  # [sample, time, slot], for the times whose frames are wanted.
    batches_drawn: int  # This one included.
    num_streams: Any  # That the keys were made with: one number, or [sample, 1].


class Lookup(NamedTuple):
    """What a view's `looker` works with."""

    rows: Rows
    cache: Cache
    keys: np.ndarray
    copies: np.ndarray  # As `Selection.rows`.
    random: np.random.Generator


@dataclasses.dataclass(frozen=True)
class Output:
    """One array of a batch: a leaf at a time or at all times, or else something computed."""

    shape: tuple[int, ...]  # Without the batch axis, or a leaf's time axis.
    dtype: Any
    leaf: Leaf | None = None
    time: int | None = None  # For a leaf: one of the rows, or with None all of them.
    compute: Callable[[Selection], np.ndarray] | None = None


class View:
    """Subclasses are frozen dataclasses. Their static methods are compiled, as kernels are."""

    # A static method `is_start(rows, stream, position, setting)` that judges a step. The answer is
    # kept, so it must not depend on earlier rows, which may be evicted. Without it, all are starts.
    is_start: Any = None
    # A static method `copy_rows(rows, stream, position, setting, out)` that copies stored rows to
    # out[time]. The rest stay zeros. It returns any int64. Without it, consecutive rows are read.
    copy_rows: Any = None
    # A method `complete(layout, items, selection)`, to change a batch's arrays once all are built.
    complete: Any = None
    # Whether it, and all that it needs, can go to a shard.
    is_portable = True

    @property
    def is_padded_with_boundaries(self) -> bool:
        """Whether an item has a `mask`, and a `trajectory` that an agent can train on as it is."""
        return False

    def rules(self) -> Rules:
        raise NotImplementedError

    def outputs(self, layout: Layout) -> Any:
        """An item, as a nest of `Output`s. It raises if the layout does not suit the view."""
        raise NotImplementedError

    def cache_width(self, layout: Layout) -> int:
        """How many values its cache has for each step."""
        return 1

    def looker(self, layout: Layout) -> Callable[[Lookup], list[np.ndarray]]:
        """A function that finds the arrays for `Selection.looked_up`, under the lock."""
        raise NotImplementedError

    def _check_steps(self, field: str, least: int = 1) -> None:
        name = f"{type(self).__name__}'s {field}"
        steps = limits.whole_number(name, getattr(self, field), least, limits.MAX_VIEW_STEPS)
        object.__setattr__(self, field, steps)

    def _check_fraction(self, field: str) -> None:
        value = limits.real_number(f"{type(self).__name__}'s {field}", getattr(self, field), 0, 1)
        object.__setattr__(self, field, value)

    def _check_choice(self, field: str, choices: Sequence[str]) -> None:
        value = getattr(self, field)
        if not isinstance(value, str) or value not in choices:
            raise InvalidArgumentError(
                f"{type(self).__name__}'s {field} must be one of {list(choices)}; got {value!r}"
            )


def at_time(leaf: Leaf, time: int | None) -> Output:
    return Output(leaf.sampled_spec.shape, leaf.spec.dtype, leaf, time)


def whole_steps(layout: Layout, time: int | None = None) -> Any:
    return layout.nest.pack(at_time(leaf, time) for leaf in layout.leaves)


def filled(spec: ArraySpec, value: float) -> Output:
    def compute(found: Selection) -> np.ndarray:
        array = np.empty((len(found.keys), *spec.shape), spec.dtype)
        array.fill(value)
        return array

    return Output(spec.shape, spec.dtype, compute=compute)
