"""Detects a loop that feeds `GymnasiumWriter` one environment of a vector, resets and all.

Such a loop has no reset of its own. So when an episode ends it passes one observation twice, as the
final one and as the next first one, and one of the two is false. A single environment can also
start where it ended, so that alone proves nothing: the values must also look sliced from batches.
"""

from collections.abc import Mapping

import numpy as np

from replay_tf.collect.step_format import are_same


class SliceDetector:
    """A watch over one episode, from its first observation, for signs of a vector environment.

    Attributes:
        latest: The leaves of the latest observation.
        may_be_slice: Whether the observations or the flags look sliced from batches.
        is_surely_slice: Whether the observations were one row of a batch of several, or of a batch
            of one whose flags look sliced too.
    """

    def __init__(self, observation: object, leaves: list[np.ndarray]) -> None:
        self.latest = leaves
        self._batch_rows = _batch_rows_in(observation)
        self._has_changed = self.may_be_slice = self.is_surely_slice = False

    def observe(self, observation: object, leaves: list[np.ndarray], has_numpy_flags: bool) -> None:
        """Takes note of a step's observation, as it was given and as it is stored."""
        self._batch_rows &= _batch_rows_in(observation)
        self._has_changed = self._has_changed or not are_same(self.latest, leaves)
        self.latest = leaves
        if self._has_changed:  # A constant may well be a row of a table.
            self.may_be_slice = has_numpy_flags or bool(self._batch_rows)
            self.is_surely_slice = any(
                has_numpy_flags or batch_shape[0] > 1 for batch_shape, _ in self._batch_rows
            )


def _batch_rows_in(observation: object) -> set[tuple[tuple[int, ...], int]]:
    """Returns, for each array that is a row of a batch, that batch's shape and the row's offset."""
    if isinstance(observation, Mapping | tuple):
        parts = observation.values() if isinstance(observation, Mapping) else observation
        return {row for part in parts for row in _batch_rows_in(part)}
    if isinstance(observation, np.ndarray):
        batch = observation.base
        if isinstance(batch, np.ndarray) and batch.shape[1:] == observation.shape:
            return {(batch.shape, observation.ctypes.data - batch.ctypes.data)}
    return set()
