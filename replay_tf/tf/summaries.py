"""A buffer's statistics for TensorBoard."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from replay_tf.core.interfaces import StoredSource, stored_source_of
from replay_tf.core.stats import Stats
from replay_tf.tf.base_buffer import AnyBuffer
from replay_tf.tf.ops import call_op, needs_op, unconverted

_DERIVED = ["bytes_in_memory", "references_per_frame", "compression"]
_NAMES = [field.name for field in dataclasses.fields(Stats)] + _DERIVED


@unconverted
def write_summaries(
    buffer: AnyBuffer, step: int | tf.Tensor | None = None, *, name: str = "replay"
) -> None:
    """Writes a buffer's statistics to the default summary writer, as scalars for TensorBoard.

    They are the fields of `buffer.stats()`, and two ratios: `references_per_frame`, and
    `compression`, which is `bytes_uncompressed` over `bytes_used`. Inside `tf.function` it becomes
    an op, which reads them anew at each call.

    Args:
        buffer: A `ReplayBuffer`, a `RayReplayBuffer` or a drop-in.
        step: The step to write them at, which may be a tensor or a variable. The default is
            `tf.summary`'s own.
        name: The prefix of their tags, as in "replay/steps".

    Raises:
        InvalidArgumentError: `buffer` is no such buffer.
    """
    core = stored_source_of(buffer)
    outputs = [((), tf.float64)] * len(_NAMES)
    values = call_op(core, _values, [], outputs, "stats") if needs_op() else _values(core)
    for field, value in zip(_NAMES, values):
        tf.summary.scalar(f"{name}/{field}", value, step)


def _values(core: StoredSource) -> list[float]:
    """Returns the value of each of `_NAMES`."""
    stats = core.stats()
    references_per_frame = stats.frame_references / max(stats.unique_frames, 1)
    compression = stats.bytes_uncompressed / max(stats.bytes_used, 1)
    derived = stats.bytes_in_memory, references_per_frame, compression
    return [float(value) for value in dataclasses.astuple(stats) + derived]
