"""Many steps of each stream: checked as a whole, and then handed out in portions."""

import math
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.errors import InvalidStepError
from replay_tf.core.spec.arrays import as_values, cast_to
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.spec.nests import named

_PORTION_BYTES = 1 << 19  # With its staged copies, it stays in the processor's cache.
_SLOT_BYTES = 256  # What staging takes for each slot.
_BUDGET_SHARES = 64  # A portion arrives before the steps that it replaces are evicted.


def outer_shape(layout: Layout, shapes: list[tuple], streams: int) -> tuple[int, ...]:
    """What comes before each leaf's own shape: (streams, T) or, for one stream, (T,)."""
    first = layout.leaves[0]
    outer = shapes[0][: max(len(shapes[0]) - len(first.spec.shape), 0)]
    if not (len(outer) == 2 and outer[0] == streams or len(outer) == streams == 1):
        wanted = ", ".join(map(str, [streams] * (streams > 1) + ["T", *first.spec.shape]))
        raise InvalidStepError(
            f"for T steps of {streams} stream{'s' * (streams > 1)}, {named(first.path)} must have "
            f"shape ({wanted}); got {shapes[0]}"
        )
    for leaf, shape in zip(layout.leaves, shapes):
        if shape != (expected := (*outer, *leaf.spec.shape)):
            why = f", as {named(first.path)} has {outer[-1]:,} steps" * (leaf is not first)
            raise InvalidStepError(
                f"{named(leaf.path)} must have shape {expected}{why}; got {shape}"
            )
    return outer


class Portion(NamedTuple):
    """Some consecutive steps of each stream."""

    leaves: list[np.ndarray]  # [step, ...], stream by stream.
    priorities: np.ndarray | None
    times: int  # How many steps each stream has in it.


class Series:
    """Many steps of each stream, checked at once, and copied no more than a portion at a time."""

    def __init__(self, layout: Layout, values: list, streams: int, max_bytes: int | None) -> None:
        arrays = [as_values(leaf.path, leaf.spec, one) for leaf, one in zip(layout.leaves, values)]
        self.shape = outer_shape(layout, [array.shape for array in arrays], streams)
        self.length, self._leaves = self.shape[-1], layout.leaves
        self._arrays = arrays if len(self.shape) == 2 else [array[None] for array in arrays]
        self._streams = streams
        self._priorities: np.ndarray | None = None
        self._taken = 0  # Steps of each stream.
        self._room = min(_PORTION_BYTES, (max_bytes or math.inf) / _BUDGET_SHARES)
        step_bytes = layout.step_bytes + layout.row_bytes + _SLOT_BYTES * layout.slots
        self._most_times = max(int(self._room / (streams * step_bytes)), 1)
        self._string_ends: Any = None  # The bytes of all the strings before each time.
        for leaf, array in zip(self._leaves, self._arrays):
            if leaf.spec.is_string:
                self._check_strings(layout, leaf, array)
            elif array.dtype != leaf.spec.dtype:
                for start in range(0, self.length, self._most_times):
                    _cast(leaf, array[:, start : start + self._most_times])

    def set_priorities(self, priorities: np.ndarray) -> None:
        """Gives each step a priority. They are checked, and come stream by stream."""
        self._priorities = priorities.reshape(self._streams, self.length)

    def next_portion_size(self) -> int:
        """Returns how many steps the next portion may hold, over all streams, or 0 at the end."""
        start = self._taken
        stop = min(start + self._most_times, self.length)
        if (ends := self._string_ends) is not None:
            stop = start + int(np.searchsorted(ends[start:stop], ends[start] + self._room))
        return (stop - start) * self._streams

    def take(self, most_steps: int) -> Portion:
        """Returns the next portion, of at most so many steps.

        Each stream gets a power of two of steps, so that a few stages serve every length.
        """
        times = 2 ** int(math.log2(most_steps // self._streams))
        now = slice(self._taken, self._taken + times)
        self._taken += times
        leaves = [
            _cast(leaf, array[:, now]).reshape(self._streams * times, *leaf.spec.shape)
            for leaf, array in zip(self._leaves, self._arrays)
        ]
        priorities = None if self._priorities is None else self._priorities[:, now].reshape(-1)
        return Portion(leaves, priorities, times)

    def _check_strings(self, layout: Layout, leaf: Leaf, array: np.ndarray) -> None:
        sizes, start, times = np.zeros(self.length + 1, np.int64), 0, 1
        while start < self.length:
            part = _cast(leaf, array[:, start : start + times].swapaxes(0, 1))
            layout.check_lengths(leaf, part)
            lengths = np.fromiter(map(len, part.flat), np.int64, part.size)
            sizes[start + 1 : start + 1 + times] = lengths.reshape(len(part), -1).sum(1)
            # Text is copied as it is encoded, so long strings are checked few at a time.
            fitting = int(times * self._room / max(lengths.sum(), 1))
            start, times = start + times, max(min(fitting, 2 * times, self._most_times), 1)
        self._string_ends = sizes.cumsum() + (0 if self._string_ends is None else self._string_ends)


def _cast(leaf: Leaf, array: np.ndarray) -> np.ndarray:
    return cast_to(leaf.path, leaf.spec, array, leaf.is_image)
