"""Reads slices of an episode's columns, and says where it was if that fails."""

import numpy as np

from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.formats.errors import parsing
from replay_tf.formats.reader import Episode, Reader


def read_column(
    reader: Reader, episode: Episode, path: str, spec: ArraySpec, steps: slice
) -> np.ndarray:
    """Returns some steps of one leaf, or raises `DatasetError` unless they fit its spec."""
    try:
        column = episode.leaves[path]
        if len(column) != episode.num_steps:
            raise ValueError(f"it has {len(column)} steps, not {episode.num_steps}")
        values = column[steps]
        expected = (steps.stop - steps.start, *spec.shape)
        if values.shape != expected:
            raise ValueError(f"its shape is {values.shape}, not {expected}")
    except Exception:  # Entering `parsing` for every slice would slow small episodes down.
        with parsing(episode.file, f"{reader.mismatch} at {path!r}", episode.name):
            raise
    return values
