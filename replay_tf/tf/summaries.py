"""A buffer's statistics for TensorBoard."""

import dataclasses
from typing import Any

import tensorflow as tf

from replay_tf.core.interfaces import StoredSource, stored_source_of
from replay_tf.core.stats import Stats
from replay_tf.tf.ops import call_op, needs_op, unconverted

_DERIVED = ["bytes_in_memory", "references_per_frame", "compression"]
_NAMES = [field.name for field in dataclasses.fields(Stats)] + _DERIVED


@unconverted
def write_summaries(buffer: Any, step: Any = None, *, name: str = "replay") -> None:
    """Writes every field of `buffer.stats()`, and two ratios, to the default summary writer."""
    if needs_op():
        outputs = [((), tf.float64)] * len(_NAMES)
        values = call_op(stored_source_of(buffer), _values, [], outputs, "stats")
    else:
        values = _values(stored_source_of(buffer))
    for field, value in zip(_NAMES, values):
        tf.summary.scalar(f"{name}/{field}", value, step)


def _values(core: StoredSource) -> list[float]:
    stats = core.stats()
    sharing = stats.frame_references / max(stats.unique_frames, 1)
    compression = stats.bytes_uncompressed / max(stats.bytes_used, 1)
    return [*map(float, (*dataclasses.astuple(stats), stats.bytes_in_memory, sharing, compression))]
