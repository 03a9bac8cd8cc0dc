"""Which arrays an item gives, out of the steps in its span."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replay_tf.core.snapshots.saving import damaged
from replay_tf.core.spec.layout import Layout

# Positions among a writer's steps. A single int gives an array without a time axis.
Positions = int | range | tuple[int, ...]


class Column(NamedTuple):
    """One array of an item: a leaf at some of the times in the item's span.

    The times are counted from both ends of the span, so that items of many lengths can share it.
    """

    leaf: int
    skipped_before: int = 0
    skipped_after: int = 0
    picks: int | tuple[int, ...] | None = None  # An index into the remaining times; None is all.

    @classmethod
    def at(cls, leaf: int, positions: Positions, span: range) -> "Column":
        if isinstance(positions, int):
            return cls(leaf, positions - span.start, span[-1] - positions, picks=0)
        if isinstance(positions, range) and positions.step == 1:
            return cls(leaf, positions.start - span.start, span.stop - positions.stop)
        return cls(leaf, picks=tuple(position - span.start for position in positions))

    @classmethod
    def from_json(cls, saved: list, layout: Layout) -> "Column":
        leaf, before, after, picks = saved
        numbers = [leaf, before, after, *(picks if isinstance(picks, list) else [picks or 0])]
        if any(type(one) is not int or one < 0 for one in numbers) or leaf >= len(layout.leaves):
            raise damaged("an item's layout is out of range")
        return cls(leaf, before, after, tuple(picks) if isinstance(picks, list) else picks)

    def time_shape(self, length: int) -> tuple[int, ...]:
        """Returns the shape of its time axis in a span of this length, or () if it has none."""
        remaining = length - self.skipped_before - self.skipped_after
        return (remaining,) if self.picks is None else np.shape(self.picks)

    def shortest_span(self) -> int:
        return self.skipped_before + self.skipped_after + 1 + int(np.max(self.picks or 0))

    def take_from(self, leaves: list[np.ndarray]) -> np.ndarray:
        """Returns this column of some items, whose leaves are given as [item, time, ...]."""
        array = leaves[self.leaf]
        if self.skipped_before or self.skipped_after:
            array = array[:, self.skipped_before : array.shape[1] - self.skipped_after]
        return array if self.picks is None else array.take(self.picks, 1)


Columns = tuple[Column, ...]
# The number of the layout of an item's steps, and the arrays that the item makes of them.
ItemLayout = tuple[int, Columns]
# Raises if it does not accept an item with that layout of steps, those columns and that length.
ItemCheck = Callable[[Layout, Columns, int], None]


def accept_any(layout: Layout, columns: Columns, length: int) -> None:
    """Does nothing, and so is the `ItemCheck` that every item passes."""
