"""References to the steps that a writer has appended, one leaf at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.tables.item_layouts import Positions
from replay_tf.core.tables.steps import Writer
from replay_tf.reverb._service import ItemSink

_Index = int | np.integer | slice | Sequence[int] | np.ndarray


class History:
    """One writer's steps, which all its columns share.

    Attributes:
        sink: Where the steps go.
        writer: The sink's record of the writer.
        positions: The positions of the steps since the history was last cleared.
    """

    def __init__(self, sink: ItemSink, writer: Writer) -> None:
        self.sink = sink
        self.writer = writer
        self.positions = range(0)


class TrajectoryColumn:
    """One field of a writer's steps at some times, which can become one array of an item.

    Indexing a field of `TrajectoryWriter.history` gives one, and so does indexing a column.
    Iterating gives columns of one step each, where Reverb gives references to cells.

    Args:
        data_references: Single steps of one field of one writer, in any order.
        squeeze: Whether to leave out the time axis, for which there must be just one step.
        path: It is ignored.

    Raises:
        InvalidArgumentError: The references are not such steps, or several are to be squeezed.
    """

    def __init__(
        self,
        data_references: Iterable[TrajectoryColumn],
        *,
        squeeze: bool = False,
        path: tuple[str | int, ...] | None = None,
    ) -> None:
        steps = list(data_references)
        are_single = all(isinstance(one, _IndexedColumn) and one.is_squeezed for one in steps)
        if not are_single or len({(one._history, one._leaf) for one in steps}) != 1:
            raise InvalidArgumentError("a column needs single steps of one field of one writer")
        if squeeze and len(steps) > 1:
            raise InvalidArgumentError(f"only one step can be squeezed; got {len(steps)}")
        self._history: History = steps[0]._history
        self._leaf: int = steps[0]._leaf
        positions = tuple(one._positions for one in steps if isinstance(one._positions, int))
        self._positions: Positions = positions[0] if squeeze else positions

    @property
    def is_squeezed(self) -> bool:
        """Tells whether the column is one step without a time axis."""
        return isinstance(self._positions, int)

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of its array, whose first axis is time unless it is squeezed."""
        return np.shape(self._positions) + self._history.writer.layout.leaves[self._leaf].spec.shape

    @property
    def dtype(self) -> np.dtype:
        """Returns the dtype that the field had in the writer's first step."""
        return self._history.writer.layout.leaves[self._leaf].spec.dtype

    def numpy(self) -> np.ndarray:
        """Reads the column's values back from the server.

        Returns:
            A new array of the column's shape.

        Raises:
            InvalidArgumentError: The writer no longer keeps one of the steps.
        """
        span = self._span()
        leaves = self._history.sink.read(self._history.writer, span).decoded()
        return leaves[self._leaf][np.subtract(self._positions, span.start)]

    def __len__(self) -> int:
        return int(np.size(self._positions))

    def __getitem__(self, index: _Index) -> TrajectoryColumn:
        positions = (self._positions,) if isinstance(self._positions, int) else self._positions
        return _IndexedColumn(self._history, self._leaf, positions, index)

    def _span(self) -> range:
        """Returns every position from the column's earliest to its latest."""
        if isinstance(self._positions, range) and self._positions.step == 1:
            return self._positions
        return range(int(np.min(self._positions)), int(np.max(self._positions)) + 1)


class _IndexedColumn(TrajectoryColumn):
    """The column that results from indexing some positions, as NumPy would index one axis."""

    def __init__(
        self, history: History, leaf: int, positions: range | tuple[int, ...], index: _Index
    ) -> None:
        self._history = history
        self._leaf = leaf
        if isinstance(index, slice):
            self._positions = positions[index]
        elif isinstance(index, list | tuple) or np.ndim(index):
            self._positions = tuple(positions[one] for one in cast("Iterable[int]", index))
        else:
            self._positions = positions[cast(int, index)]
        if not (self._positions or self.is_squeezed):
            raise InvalidArgumentError(f"{index} selects none of {len(positions):,} steps")


class FieldHistory:
    """One field of `TrajectoryWriter.history`. Indexing it gives a `TrajectoryColumn`."""

    def __init__(self, history: History, leaf: int) -> None:
        self._history = history
        self._leaf = leaf

    def __len__(self) -> int:
        return len(self._history.positions)

    def __iter__(self) -> Iterator[TrajectoryColumn]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: _Index) -> TrajectoryColumn:
        positions = self._history.positions
        # Python would shorten the slice, and so give an item that is too short.
        if isinstance(index, slice) and (index.start or 0) < -len(positions):
            raise InvalidArgumentError(
                f"the last {-index.start:,} steps are asked for, but the writer's history has "
                f"{len(positions):,}"
            )
        return _IndexedColumn(self._history, self._leaf, positions, index)
