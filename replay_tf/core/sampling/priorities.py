"""Writes new priorities into one buffer or those of a mixture. NumPy and the op both run it."""

import numpy as np

from replay_tf.core.jit.decorators import kernel, subroutine
from replay_tf.core.jit.structs import array_reader
from replay_tf.core.jit.vectors import address_of, local_words
from replay_tf.core.limits import MAX_PRIORITY
from replay_tf.core.sampling import sum_tree
from replay_tf.core.sampling.members import members_at
from replay_tf.core.sampling.packed_tables import Tables, counters_at, tables_at
from replay_tf.core.sampling.sum_tree import tree_at
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.core.threads.gate_kernels import gate_at

_AT_ONCE = 256
_floats_at = array_reader(np.float64)


@subroutine
def _update_buffer(tables: Tables, keys: np.ndarray, priorities: np.ndarray) -> None:
    ignored = sum_tree.set_priorities(tables.rows, keys, priorities)
    counters_at(tables.counters).ignored_updates += ignored
    scratch = local_words(_AT_ONCE)
    for address in tables.trees:
        sum_tree.refresh(tables.rows, tree_at(address), keys, False, scratch)


@kernel
def update(members_address: int, keys: np.ndarray, priorities: np.ndarray) -> bool:
    """Sets the priorities, unless a key or a priority is out of range. Returns whether it did.

    The caller holds every buffer's gate.
    """
    for number in range(len(keys)):
        if keys[number] < 0 or not 0 <= priorities[number] <= MAX_PRIORITY:
            return False
    buffers = members_at(members_address).buffers
    own_keys = local_words(_AT_ONCE)
    own_priorities = _floats_at(address_of(local_words(_AT_ONCE)), (_AT_ONCE,))
    for member in range(len(buffers)):
        tables, count = tables_at(gate_at(buffers[member].gate).tables), 0
        for number in range(len(keys) if tables.rows.priority else 0):
            owner, own_keys[count] = stream_and_position(keys[number], len(buffers))
            own_priorities[count] = priorities[number]
            count += owner == member
            if count == _AT_ONCE or number == len(keys) - 1:
                _update_buffer(tables, own_keys[:count], own_priorities[:count])
                count = 0
    return True
