"""Restores rows that hold wide vectors as columns, as format 1's do, into a store that shares them.

The rows are read first, with empty slots for the vectors. Those are then stored as an update is.
"""

import numpy as np

from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.spec.row_format import IDS_OFFSET
from replay_tf.core.steps.changes import Changes
from replay_tf.core.steps.keys import key_of
from replay_tf.core.steps.step_store import StepStore


class Upgrade:
    """Converts rows from a saved layout to ours, and keeps their vectors until `finish`."""

    def __init__(self, saved: Layout, ours: Layout) -> None:
        self._saved = saved
        self._ours = ours
        self._vectors: list[dict[Leaf, np.ndarray]] = []  # One dict for each portion of rows.

    def converted(self, saved_rows: np.ndarray) -> np.ndarray:
        """Returns the next saved rows in our layout, with BLANK in the vectors' slots."""
        rows = np.full((len(saved_rows), self._ours.row_bytes), 0xFF, np.uint8)  # BLANK's bytes.
        rows[:, :IDS_OFFSET] = saved_rows[:, :IDS_OFFSET]
        vectors = {}
        for old, new in zip(self._saved.leaves, self._ours.leaves):
            if old.is_column and not new.is_column:
                vectors[new] = self._saved.column_in(saved_rows, old)
            else:
                rows[:, self._ours.bytes_of(new)] = saved_rows[:, self._saved.bytes_of(old)]
        self._vectors.append(vectors)
        return rows

    def finish(self, store: StepStore) -> None:
        """Stores the vectors, once the store has been verified. Each portion is freed in turn."""
        changes = Changes(self._ours)
        oldest, end = store.steps.bounds()
        streams = np.repeat(np.arange(len(end)), end - oldest)
        positions = np.arange(len(streams)) + (end - np.cumsum(end - oldest))[streams]
        keys = key_of(streams, positions, len(end))
        while self._vectors:
            vectors = self._vectors.pop()
            count = len(next(iter(vectors.values())))
            change = changes.staged(vectors, count)
            change.frames.compress_missing(store.frames)
            store.rewrite(keys[-count:], change)
            keys = keys[:-count]
