"""What an item gives of the steps in its span."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.snapshots.saving import damaged
from replay_tf.core.spec.layout import Layout


class Column(NamedTuple):
    """One array of an item: a leaf, at all times in the span but for some at either end."""

    leaf: int
    before: int = 0
    after: int = 0
    picks: int | tuple[int, ...] | None = None  # If not None, an index into those times.

    @classmethod
    def of(cls, leaf: int, positions: int | range | tuple, span: range) -> "Column":
        if isinstance(positions, int):
            return cls(leaf, positions - span.start, span[-1] - positions, 0)
        if isinstance(positions, range) and positions.step == 1:
            return cls(leaf, positions.start - span.start, span.stop - positions.stop)
        return cls(leaf, picks=tuple(position - span.start for position in positions))

    @classmethod
    def from_dict(cls, description: Any, layout: Layout) -> "Column":
        leaf, before, after, picks = description
        numbers = [leaf, before, after, *(picks if isinstance(picks, list) else [picks or 0])]
        if any(type(one) is not int or one < 0 for one in numbers) or leaf >= len(layout.leaves):
            raise damaged("an item's form is out of range")
        return cls(leaf, before, after, tuple(picks) if isinstance(picks, list) else picks)

    @property
    def is_squeezed(self) -> bool:
        """It has no time axis."""
        return isinstance(self.picks, int)

    def times(self, length: int) -> tuple[int, ...]:
        """The shape of its time axis, in a span of this length."""
        return (length - self.before - self.after,) if self.picks is None else np.shape(self.picks)

    def shortest_span(self) -> int:
        return self.before + self.after + 1 + int(np.max(self.picks or 0))

    def taken_from(self, steps: list[np.ndarray]) -> np.ndarray:
        """For leaves of [item, time, ...]."""
        array = steps[self.leaf]
        if self.before or self.after:
            array = array[:, self.before : array.shape[1] - self.after]
        return array if self.picks is None else array.take(self.picks, 1)


Columns = tuple[Column, ...]
Check = Callable[[Layout, Columns, int], None]  # It may refuse an item of that length.


def accept(layout: Layout, columns: Columns, length: int) -> None:
    """The `Check` that any item passes."""
