"""Checks the many steps of an `extend` as a whole, and then hands them out in portions."""

import math
from typing import NamedTuple

import numpy as np

from replay_tf.core.codecs.jpeg.files import JpegFiles
from replay_tf.core.errors import InvalidStepError
from replay_tf.core.spec.arrays import as_values, cast_to
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.spec.nests import named

_PORTION_BYTES = 1 << 19  # With its staged copies, it stays in the processor's cache.
_SLOT_BYTES = 256  # What staging takes for each slot.
_BUDGET_FRACTION = 1 / 64  # A portion arrives before the steps that it replaces are evicted.


def outer_shape(layout: Layout, shapes: list[tuple], streams: int) -> tuple[int, ...]:
    """Returns the axes before every leaf's own shape: (streams, T) or, for one stream, (T,)."""
    first = layout.leaves[0]
    outer = shapes[0][: max(len(shapes[0]) - len(first.spec.shape), 0)]
    if not ((len(outer) == 2 and outer[0] == streams) or len(outer) == streams == 1):
        noun, axes = ("streams", [streams, "T"]) if streams > 1 else ("stream", ["T"])
        raise InvalidStepError(
            f"for T steps of {streams} {noun}, {named(first.path)} must have shape "
            f"({', '.join(map(str, [*axes, *first.spec.shape]))}); got {shapes[0]}"
        )
    for leaf, shape in zip(layout.leaves, shapes):
        expected = (*outer, *leaf.spec.shape)
        if shape != expected:
            why = "" if leaf is first else f", as {named(first.path)} has {outer[-1]:,} steps"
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
    """Many steps of each stream, checked at once, and copied no more than a portion at a time.

    Attributes:
        shape: The axes before each leaf's own.
        file_codecs: The leaves whose portions are JPEG files, as [step, frame], with their codecs.
    """

    def __init__(self, layout: Layout, values: list, streams: int, max_bytes: int | None) -> None:
        self._jpegs: dict[Leaf, JpegFiles] = {}
        arrays = []
        shapes = []
        for leaf, value in zip(layout.leaves, values):
            if isinstance(value, JpegFiles) and value.suits(leaf):
                self._jpegs[leaf] = value
                arrays.append(value.files)
                shapes.append(value.shape)
            else:
                arrays.append(as_values(leaf.path, leaf.spec, value))
                shapes.append(arrays[-1].shape)
        self.shape = outer_shape(layout, shapes, streams)
        self.file_codecs = tuple((leaf, jpegs.codec) for leaf, jpegs in self._jpegs.items())
        self._leaves = layout.leaves
        self._arrays = arrays if len(self.shape) == 2 else [array[None] for array in arrays]
        self._streams = streams
        self._length = self.shape[-1]
        self._taken = 0  # How many steps of each stream have been handed out.
        self._priorities: np.ndarray | None = None
        self._portion_bytes = min(_PORTION_BYTES, (max_bytes or math.inf) * _BUDGET_FRACTION)
        step_bytes = layout.step_bytes + layout.row_bytes + _SLOT_BYTES * layout.slots
        for leaf, jpegs in self._jpegs.items():
            step_bytes += jpegs.nbytes // max(self._length, 1) - leaf.spec.nbytes
        self._most_times = max(int(self._portion_bytes / (streams * step_bytes)), 1)

        string_bytes = []
        for leaf, array in zip(self._leaves, self._arrays):
            if leaf.spec.is_string:
                string_bytes.append(self._measure_strings(layout, leaf, array))
            elif array.dtype != leaf.spec.dtype and leaf not in self._jpegs:
                # Casting checks it. The copies are dropped.
                for start in range(0, self._length, self._most_times):
                    _cast(leaf, array[:, start : start + self._most_times])
        # For each time, the bytes of all the strings before it.
        self._string_offsets = np.cumsum(np.sum(string_bytes, 0)) if string_bytes else None

    def set_priorities(self, priorities: np.ndarray) -> None:
        """Gives each step a priority. They are checked, and come stream by stream."""
        self._priorities = priorities.reshape(self._streams, self._length)

    def next_portion_size(self) -> int:
        """Returns how many steps the next portion may hold, over all streams, or 0 at the end."""
        start = self._taken
        times = min(self._most_times, self._length - start)
        if self._string_offsets is not None:
            limit = self._string_offsets[start] + self._portion_bytes
            times = int(np.searchsorted(self._string_offsets[start : start + times], limit))
        return times * self._streams

    def take(self, most_steps: int) -> Portion:
        """Returns the next portion, of at most so many steps.

        Each stream gets a power of two of steps, so that a few stages serve every length.
        """
        times = 2 ** int(math.log2(most_steps // self._streams))
        now = slice(self._taken, self._taken + times)
        self._taken += times
        leaves = [
            array[0, now].reshape(times, -1)
            if self._jpegs and leaf in self._jpegs
            else _cast(leaf, array[:, now]).reshape(self._streams * times, *leaf.spec.shape)
            for leaf, array in zip(self._leaves, self._arrays)
        ]
        priorities = None if self._priorities is None else self._priorities[:, now].reshape(-1)
        return Portion(leaves, priorities, times)

    def _measure_strings(self, layout: Layout, leaf: Leaf, array: np.ndarray) -> np.ndarray:
        """Checks a leaf's strings, and returns a 0 and then their total length at each time."""
        sizes = [np.zeros(1, np.int64)]
        start, times = 0, 1
        while start < self._length:
            part = _cast(leaf, array[:, start : start + times].swapaxes(0, 1))
            layout.check_lengths(leaf, part)
            lengths = np.fromiter(map(len, part.flat), np.int64, part.size)
            sizes.append(lengths.reshape(len(part), -1).sum(axis=1))
            start += times
            # Text is copied as it is encoded, so long strings are checked few at a time.
            fitting = int(times * self._portion_bytes / max(lengths.sum(), 1))
            times = max(min(fitting, 2 * times, self._most_times), 1)
        return np.concatenate(sizes)


def _cast(leaf: Leaf, array: np.ndarray) -> np.ndarray:
    return cast_to(leaf.path, leaf.spec, array, leaf.is_image)
