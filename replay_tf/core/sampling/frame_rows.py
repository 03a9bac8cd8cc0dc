"""Works out which of a sample's frames its outputs read, so that no others are looked up."""

from collections.abc import Sequence

import numpy as np

from replay_tf.core.sampling.gathering import UNUSED_SLOTS
from replay_tf.core.sampling.views.base import Output
from replay_tf.core.spec.layout import Layout


def needed_times(outputs: list[Output], width: int) -> Sequence[int]:
    """Returns the rows of a sample that an output reads frames from, in order."""
    runs = {output.times(width) for output in outputs if output.leaf and not output.leaf.is_column}
    if range(width) in runs:  # They may be too many to list.
        return range(width)
    return sorted({time for run in runs for time in run})


def unused_slots(layout: Layout, outputs: list[Output], width: int) -> np.ndarray:
    """Returns an UNUSED_SLOTS for each leaf of each of those rows that no output reads."""
    runs: dict[str, set[range]] = {leaf.path: set() for leaf in layout.leaves}
    for output in outputs:
        if output.leaf:
            runs[output.leaf.path].add(output.times(width))
    times = needed_times(outputs, width)
    unused = [
        (time, leaf.first_slot, leaf.count)
        for leaf in layout.frame_leaves
        if range(width) not in runs[leaf.path]
        for time in times
        if not any(time in run for run in runs[leaf.path])
    ]
    return np.array(unused, UNUSED_SLOTS)
