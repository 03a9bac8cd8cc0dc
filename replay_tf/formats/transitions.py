"""Turns recorded transitions, which each hold two observations, into steps, which hold one."""

import numpy as np

from replay_tf.core.steps.rows import FIRST, LAST, MID
from replay_tf.formats.reader import Leaves, is_under

_DECIDING = "step_type", "next_step_type", "observation", "next", "reward", "discount"


def is_needed(path: str) -> bool:
    """Whether the leaf has a say in which steps there are."""
    return any(is_under(path, field) for field in _DECIDING)


def as_steps(records: Leaves, after: Leaves) -> Leaves:
    """The records have a `Trajectory`'s leaves, and those of "next/observation".

    `after` has the record that follows them, if there is one. A transition that the next does not
    go on from ends its episode, and gets a boundary step for its second observation.
    """
    ends = ~_is_continued(records, after)
    kept = np.flatnonzero(~_is_reset(records))
    if not len(kept):
        return {}
    counts = 1 + ends[kept]
    sources, boundaries = kept.repeat(counts), (counts.cumsum() - 1)[ends[kept]]
    steps = {path: array[sources] for path, array in records.items() if not is_under(path, "next")}
    for path, array in steps.items():
        if is_under(path, "observation"):
            array[boundaries] = records[f"next/{path}"][sources[boundaries]]
        else:
            array[boundaries] = is_under(path, "discount")
    step_types, following = steps["step_type"], steps["next_step_type"]
    step_types[step_types == LAST] = FIRST  # No transition could start at a boundary step.
    step_types[boundaries], following[boundaries], following[boundaries - 1] = LAST, FIRST, LAST
    return steps


def _is_continued(records: Leaves, after: Leaves) -> np.ndarray:
    def leads_to(mine: np.ndarray, path: str) -> np.ndarray:
        last = _are_same(mine[-1:], after[path]) if after else np.zeros(1, bool)
        return np.append(_are_same(mine[:-1], records[path][1:]), last)

    following = records["next_step_type"]
    is_continued = (following == MID) & leads_to(following, "step_type")
    for path in records:
        if is_under(path, "observation"):
            is_continued &= leads_to(records[f"next/{path}"], path)
    return is_continued


def _is_reset(records: Leaves) -> np.ndarray:
    """Drivers also record the restart after an episode, in which nothing was done or earned."""
    is_reset = (records["step_type"] == LAST) & (records["next_step_type"] == FIRST)
    for path, array in records.items():
        if is_under(path, "reward") or is_under(path, "discount"):
            is_reset &= _for_each(array == is_under(path, "discount"))
    return is_reset


def _are_same(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """Bit for bit, since a NaN equals nothing, and -0.0 equals 0.0."""
    if these.dtype.kind == "f":
        these, those = (array.view(f"u{array.itemsize}") for array in (these, those))
    return _for_each(these == those)


def _for_each(flags: np.ndarray) -> np.ndarray:
    return flags.all(tuple(range(1, flags.ndim)))
