"""What a view is, and the outputs that views have in common."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.jit.decorators import Kernel
from replay_tf.core.jit.structs import Packed
from replay_tf.core.spec.layout import Layout, Leaf

Setting = int | Packed  # A compiled function gets the number, or the packed tuple's address.
Batch = TypeVar("Batch", covariant=True)  # What `sample` gives for a view.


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


class Lookup(NamedTuple):
    """How a view finds more for each sample while the buffer is locked, such as a return."""

    # `function(rows, cache, random, setting, samples)` is compiled. It fills `samples.found`, and
    # may change `samples.rows`, even their frames.
    function: Kernel
    setting: Setting
    found: int  # How many numbers it finds for a sample.
    cache_name: Hashable  # Lookups with the same name share their cache.
    cache_width: int = 1  # How many values the cache has for each step.


@dataclasses.dataclass(frozen=True)
class Output:
    """One array of a batch: a leaf at a time or at all times, or else something computed."""

    shape: tuple[int, ...]  # Without the batch axis, or a leaf's time axis.
    dtype: Any
    leaf: Leaf | None = None
    time: int | None = None  # For a leaf: one of the rows, or with None all of them.
    # `compute(samples, setting, out)` is compiled. It fills the bytes out[sample, byte].
    compute: Kernel | None = None
    setting: Setting = 0


class View(Generic[Batch]):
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

    def lookup(self, layout: Layout) -> Lookup | None:
        """Returns how it finds what the copied rows do not say, if it needs to."""
        return None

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
