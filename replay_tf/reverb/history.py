"""References to the steps that a writer has appended, one leaf at a time."""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.tables.item_layouts import Column, Columns
from replay_tf.core.tables.steps import Source
from replay_tf.core.tables.store import ItemStore


class Episode:
    """A writer's steps since its history was last cleared."""

    def __init__(self, store: ItemStore, source: Source) -> None:
        self.store, self.source = store, source
        self.positions = range(0)

    def append(self, leaves: list) -> None:
        self.store.append(self.source, leaves)
        self.positions = range(self.positions.start, self.source.end())

    def clear(self) -> None:
        end = self.source.end()
        self.positions = range(end, end)
        self.store.forget(self.source)


class TrajectoryColumn:
    """One leaf at some positions. At a single int, it has no time axis."""

    episode: Episode
    leaf: int
    positions: int | range | tuple

    def __init__(
        self, data_references: Iterable, *, squeeze: bool = False, path: Any = None
    ) -> None:
        """From single steps, as iterating a column or a history gives them."""
        steps = list(data_references)
        is_single = all(isinstance(one, Part) and type(one.positions) is int for one in steps)
        if not is_single or len({(one.episode, one.leaf) for one in steps}) != 1:
            raise InvalidArgumentError("a column needs single steps of one field of one writer")
        if squeeze and len(steps) > 1:
            raise InvalidArgumentError(f"only one step can be squeezed; got {len(steps)}")
        self.episode, self.leaf = steps[0].episode, steps[0].leaf
        self.positions = steps[0].positions if squeeze else tuple(one.positions for one in steps)

    def span(self) -> range:
        """From the first position to the last."""
        positions = self.positions
        if isinstance(positions, range) and positions.step == 1:
            return positions
        return range(int(np.min(positions)), int(np.max(positions)) + 1)

    @property
    def is_squeezed(self) -> bool:
        """Whether the column is one step without a time axis."""
        return isinstance(self.positions, int)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*np.shape(self.positions), *self._spec.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._spec.dtype

    def numpy(self) -> np.ndarray:
        leaves = self.episode.store.recall(self.episode.source, span := self.span())
        return leaves[self.leaf][np.subtract(self.positions, span.start)]

    def __len__(self) -> int:
        return int(np.size(self.positions))

    def __getitem__(self, index: Any) -> "TrajectoryColumn":
        positions = (self.positions,) if isinstance(self.positions, int) else self.positions
        return Part(self.episode, self.leaf, _chosen(positions, index))

    @property
    def _spec(self) -> Any:
        return self.episode.source.layout.leaves[self.leaf].spec


class Part(TrajectoryColumn):
    """What indexing gives."""

    def __init__(self, episode: Episode, leaf: int, positions: int | range | tuple) -> None:
        self.episode, self.leaf, self.positions = episode, leaf, positions


class ColumnHistory:
    """Index it for a `TrajectoryColumn`."""

    def __init__(self, episode: Episode, leaf: int) -> None:
        self._episode, self._leaf = episode, leaf

    def __len__(self) -> int:
        return len(self._episode.positions)

    def __iter__(self) -> Iterator[TrajectoryColumn]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> TrajectoryColumn:
        positions = self._episode.positions
        # Python would shorten the slice, and so give an item that is too short.
        if isinstance(index, slice) and (index.start or 0) < -len(positions):
            raise InvalidArgumentError(
                f"the last {-index.start:,} steps are asked for, but the writer's history has "
                f"{len(positions):,}"
            )
        return Part(self._episode, self._leaf, _chosen(positions, index))


def span_and_columns(given: list[TrajectoryColumn]) -> tuple[range, Columns]:
    """Of an item."""
    span = given[0].span()
    if all([column.positions == span for column in given]):
        return span, _whole(*[column.leaf for column in given])
    spans = [column.span() for column in given]
    span = range(min(one.start for one in spans), max(one.stop for one in spans))
    return span, tuple(Column.of(column.leaf, column.positions, span) for column in given)


@functools.lru_cache
def _whole(*leaves: int) -> Columns:
    return tuple(map(Column, leaves))


def _chosen(positions: range | tuple, index: Any) -> int | range | tuple:
    if isinstance(index, slice):
        chosen = positions[index]
    elif isinstance(index, list | tuple) or np.ndim(index):
        chosen = tuple(positions[operator.index(one)] for one in index)
    else:
        return positions[operator.index(index)]
    if not chosen:
        raise InvalidArgumentError(f"{index} selects none of {len(positions):,} steps")
    return chosen
