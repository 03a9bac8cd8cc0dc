"""Reads slices of an episode's columns, and says where it was if that fails."""

from collections.abc import Callable
from typing import NamedTuple

from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.formats.errors import parsing
from replay_tf.formats.reader import Episode, Reader, Values


class Source(NamedTuple):
    """A leaf of the dataset, and what is done to its values on their way to the user."""

    path: str
    spec: ArraySpec
    convert: Callable[[Values], Values] | None = None


def read_column(reader: Reader, episode: Episode, source: Source, steps: slice) -> Values:
    """Returns some steps of one leaf, or raises `DatasetError` unless they fit its spec."""
    path, spec, convert = source
    try:
        column = episode.leaves[path]
        if len(column) != episode.num_steps:
            raise ValueError(f"it has {len(column)} steps, not {episode.num_steps}")
        values = column[steps]
        expected = (steps.stop - steps.start, *spec.shape)
        if values.shape != expected:
            raise ValueError(f"its shape is {values.shape}, not {expected}")
        return convert(values) if convert else values
    except Exception:  # Entering `parsing` for every slice would slow short episodes down.
        with parsing(episode.file, f"{reader.mismatch} at {path!r}", episode.name):
            raise
