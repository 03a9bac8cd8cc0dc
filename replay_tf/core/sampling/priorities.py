"""Writes new priorities into one buffer or those of a mixture. NumPy and the op both run it."""

import numpy as np
from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import Record, kernel, subroutine
from replay_tf.core.jit.vectors import local_words
from replay_tf.core.limits import MAX_PRIORITY
from replay_tf.core.sampling import sum_tree
from replay_tf.core.sampling.draws import members_at
from replay_tf.core.sampling.packed_tables import Tables, counters_at, tables_at
from replay_tf.core.sampling.queues import append_priority, remote_at
from replay_tf.core.steps import priority_sum
from replay_tf.core.steps.blocks import row_at
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.core.steps.rows import give_priority
from replay_tf.core.threads.gate_kernels import gate_at

# The signature of `update`.
UPDATERS = Callbacks(types.boolean(types.int64, types.int64[::1], types.float64[::1]))
_AT_ONCE = 256  # The trees follow so many keys at a time, which are listed on the stack.


@kernel
def update(members_address: int, keys: np.ndarray, priorities: np.ndarray) -> bool:
    """Sets the priorities in order, and returns True, or else changes nothing.

    It fails if a key or a priority is out of range, or a list of priorities that wait to be sent is
    too short. The caller holds every buffer's gate. A buffer without priorities ignores its keys.
    """
    for number, key in enumerate(keys):
        if key < 0 or not 0 <= priorities[number] <= MAX_PRIORITY:
            return False
    buffers = members_at(members_address).buffers
    for buffer in buffers:
        if buffer.remote and not _has_room(remote_at(buffer.remote), len(keys)):
            return False
    for member in range(len(buffers)):
        tables = tables_at(gate_at(buffers[member].gate).tables)
        if buffers[member].remote:
            _list_for_sending(
                remote_at(buffers[member].remote), member, len(buffers), keys, priorities
            )
        elif tables.rows.priority_offset:
            for first in range(0, len(keys), _AT_ONCE):
                part = slice(first, first + _AT_ONCE)
                _update_member(tables, member, len(buffers), keys[part], priorities[part])
    return True


@subroutine
def _has_room(remote: Record, count: int) -> bool:
    return remote.priority_count + count <= remote.priority_room


@subroutine
def _list_for_sending(
    remote: Record, member: int, members: int, keys: np.ndarray, priorities: np.ndarray
) -> None:
    """Lists those priorities that are this member's, whose steps are in other processes."""
    for number, mixture_key in enumerate(keys):
        owner, key = stream_and_position(mixture_key, members)
        if owner == member and remote.is_prioritized:
            append_priority(remote, key, priorities[number])


@subroutine
def _update_member(
    tables: Tables, member: int, members: int, keys: np.ndarray, priorities: np.ndarray
) -> None:
    """Writes those priorities that are this member's into its rows, and then into its trees."""
    rows = tables.rows
    changed = local_words(_AT_ONCE)
    count = 0
    for number, mixture_key in enumerate(keys):
        owner, key = stream_and_position(mixture_key, members)
        if owner == member:
            stream, position = stream_and_position(key, len(rows.cursors))
            if rows.cursors[stream].oldest <= position < rows.cursors[stream].next:
                row = row_at(rows, stream, position)
                priority_sum.accumulate(rows.priority_sum, row, rows.priority_offset, -1)
                give_priority(rows, row, priorities[number])
                changed[count] = key
                count += 1
            else:
                counters_at(tables.counters).ignored_updates += 1
    for tree in tables.trees:
        sum_tree.refresh(
            rows, sum_tree.tree_at(tree), changed[:count], False, local_words(_AT_ONCE)
        )
