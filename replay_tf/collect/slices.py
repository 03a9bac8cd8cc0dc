"""Notices a loop that feeds `GymnasiumWriter` one environment of a vector, resets and all.

Such a loop has no reset of its own. So when an episode ends it passes one observation twice, as the
final one and as the next first one, and one of the two is false. A single environment can also
start where it ended, so that alone proves nothing: the values must look cut from batches too.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from replay_tf.collect.step_format import are_same


class SliceDetector:
    """Watches one episode, from its first observation."""

    def __init__(self, observation: object, leaves: list[np.ndarray]) -> None:
        self._rows = _rows_in(observation)
        self._latest = leaves
        self._has_changed = self._has_numpy_flags = False

    def see(self, observation: object, leaves: list[np.ndarray], *flags: object) -> None:
        """Takes a step's observation, as given and as stored, and its two flags."""
        self._rows &= _rows_in(observation)
        self._has_numpy_flags = all(isinstance(flag, np.bool_) for flag in flags)
        self._has_changed = self._has_changed or not are_same(self._latest, leaves)
        self._latest = leaves

    @property
    def surely_sees_a_vector(self) -> bool:
        """Whether the observations were one row of a batch of several, or of one like the flags."""
        is_row = any(shape[0] > 1 or self._has_numpy_flags for shape, _ in self._rows)
        return self._has_changed and is_row

    @property
    def may_see_a_vector(self) -> bool:
        """Whether the observations or the flags look cut from batches."""
        return self._has_changed and (bool(self._rows) or self._has_numpy_flags)

    def is_repeat(self, leaves: list[np.ndarray]) -> bool:
        """Whether a reset to this observation only repeats the final one."""
        return are_same(self._latest, leaves)


def _rows_in(observation: object) -> set[tuple]:
    """For each array that is a row of another: the shape of that one, and where the row lies."""
    rows = set()
    for part in _parts(observation):
        if isinstance(part, np.ndarray) and isinstance(batch := part.base, np.ndarray):
            if batch.shape[1:] == part.shape:
                rows.add((batch.shape, part.ctypes.data - batch.ctypes.data))
    return rows


def _parts(value: object) -> Iterator[object]:
    if isinstance(value, Mapping | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(part)
    else:
        yield value
