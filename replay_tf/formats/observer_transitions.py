"""Turns recorded transitions, which hold two observations each, into steps, which hold one."""

import numpy as np

from replay_tf.core.steps.rows import FIRST, LAST, MID
from replay_tf.formats.reader import Leaves, is_under


def transitions_to_steps(records: Leaves, next_record: Leaves) -> Leaves:
    """Returns the steps of consecutive transitions, or {} if they are all resets.

    The records have a `Trajectory`'s leaves, and those of "next/observation". `next_record` is the
    one that follows them, or {} at the end of a file. A transition that the next does not continue
    ends its episode, and is followed by a boundary step with its second observation.
    """
    kept = np.flatnonzero(~_is_reset(records))
    if not len(kept):
        return {}
    ends_episode = ~_is_continued(records, next_record)[kept]
    steps_per_record = np.where(ends_episode, 2, 1)
    record_of_step = kept.repeat(steps_per_record)
    boundaries = steps_per_record.cumsum()[ends_episode] - 1
    steps = {path: records[path][record_of_step] for path in records if not is_under(path, "next")}
    for path, array in steps.items():
        if is_under(path, "observation"):
            array[boundaries] = records[f"next/{path}"][record_of_step[boundaries]]
        else:
            array[boundaries] = 1 if is_under(path, "discount") else 0
    step_types = steps["step_type"]
    step_types[step_types == LAST] = FIRST  # No transition can start at a boundary step.
    step_types[boundaries] = LAST
    steps["next_step_type"][boundaries] = FIRST
    steps["next_step_type"][boundaries - 1] = LAST
    return steps


def _is_continued(records: Leaves, next_record: Leaves) -> np.ndarray:
    """Returns for each transition whether the next starts where it ends, within an episode."""

    def equals_next(ending: np.ndarray, path: str) -> np.ndarray:
        last = _same_bits(ending[-1:], next_record[path]) if next_record else np.zeros(1, bool)
        return np.append(_same_bits(ending[:-1], records[path][1:]), last)

    next_step_types = records["next_step_type"]
    is_continued = (next_step_types == MID) & equals_next(next_step_types, "step_type")
    for path in records:
        if is_under(path, "observation"):
            is_continued &= equals_next(records[f"next/{path}"], path)
    return is_continued


def _is_reset(records: Leaves) -> np.ndarray:
    """Returns which transitions are only a driver's restart, with reward 0 and discount 1."""
    is_reset = (records["step_type"] == LAST) & (records["next_step_type"] == FIRST)
    for path, array in records.items():
        if is_under(path, "reward", "discount"):
            is_reset &= _all_per_record(array == (1 if is_under(path, "discount") else 0))
    return is_reset


def _same_bits(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """Compares records bit for bit, since as floats a NaN equals nothing and -0.0 equals 0.0."""
    if these.dtype.kind == "f":
        these, those = (array.view(f"u{array.itemsize}") for array in (these, those))
    return _all_per_record(these == those)


def _all_per_record(flags: np.ndarray) -> np.ndarray:
    return flags.all(axis=tuple(range(1, flags.ndim)))
