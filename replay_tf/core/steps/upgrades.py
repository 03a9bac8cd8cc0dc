"""Reads rows that hold wide vectors themselves, as format 1's do, into a store that shares them."""

import numpy as np

from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.spec.row_format import IDS_OFFSET
from replay_tf.core.steps.changes import Changes
from replay_tf.core.steps.keys import key_of
from replay_tf.core.steps.step_store import StepStore


class Upgrade:
    """From the saved layout to ours. The vectors wait here until the store has been verified."""

    def __init__(self, saved: Layout, ours: Layout) -> None:
        self._ours, self._pairs = ours, list(zip(saved.leaves, ours.leaves))
        self._saved, self._dtype = saved, saved.row_dtype(with_priority=False)
        self._vectors: list[dict[Leaf, np.ndarray]] = []

    def converted(self, saved_rows: np.ndarray) -> np.ndarray:
        """With BLANK in the vectors' slots."""
        rows = np.full((len(saved_rows), self._ours.row_bytes), 0xFF, np.uint8)
        rows[:, :IDS_OFFSET] = saved_rows[:, :IDS_OFFSET]
        self._vectors.append(vectors := {})
        for old, new in self._pairs:
            if old.is_column and not new.is_column:
                vectors[new] = saved_rows.view(self._dtype)[old.field][:, 0]
            else:
                rows[:, _bytes_of(new, self._ours)] = saved_rows[:, _bytes_of(old, self._saved)]
        return rows

    def finish(self, store: StepStore) -> None:
        changes, (oldest, end) = Changes(self._ours), store.steps.bounds()
        streams = np.repeat(np.arange(len(end)), end - oldest)
        positions = np.arange(len(streams)) + (end - np.cumsum(end - oldest))[streams]
        keys = key_of(streams, positions, len(end))
        while self._vectors:
            vectors = self._vectors.pop()
            count = len(next(iter(vectors.values())))
            change = changes.staged(vectors, count)
            store.frames.encode_missing(*change.frames.to_encode)
            store.rewrite(keys[-count:], change)
            keys = keys[:-count]


def _bytes_of(leaf: Leaf, layout: Layout) -> slice:
    if leaf.is_column:
        return slice(layout.offsets[leaf.path], layout.offsets[leaf.path] + leaf.spec.nbytes)
    return slice(IDS_OFFSET + 4 * leaf.first_slot, IDS_OFFSET + 4 * (leaf.first_slot + leaf.count))
