"""The first step of an epoch's batch, which takes the next keys of a list in place of a draw."""

import numpy as np
from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import kernel, record, subroutine
from replay_tf.core.jit.structs import array_reader, record_reader
from replay_tf.core.sampling.draws import NEEDS_TABLES, members_at, update_tables
from replay_tf.core.sampling.gathering import GATHERERS, draw_arguments_at, locate
from replay_tf.core.sampling.packed_tables import tables_at
from replay_tf.core.sampling.samples import samples_at
from replay_tf.core.sampling.starts import StartRule, end_of_candidates, first_candidate, is_start
from replay_tf.core.steps.blocks import Rows
from replay_tf.core.threads.gate_kernels import gate_at

EPOCH = record(
    keys="i8",  # The address of the int64 keys that were starts when it began.
    num_keys="i8",
    offset="i8",  # How many of them are behind it.
)
epoch_at = record_reader(EPOCH)

# The signature of `take_next`, and what it returns if Python must build a table or raise.
TAKERS = Callbacks(types.int64(types.int64, types.int64, types.int64, types.int64, types.int64))
NEEDS_PYTHON = -1

_gather = GATHERERS.caller()
_keys_at = array_reader(np.int64)


@kernel
def take_next(
    members_address: int,
    arguments_address: int,
    samples_address: int,
    most: int,
    epoch_address: int,
) -> int:
    """Gathers the samples at an epoch's next keys that are still starts, and moves the epoch on.

    It returns how many there are, which is less than `most` only at the epoch's end. The caller
    holds the gate of the one member.
    """
    member = members_at(members_address).buffers[0]
    view = draw_arguments_at(arguments_address)
    gate = gate_at(member.gate)
    tables = tables_at(gate.tables)
    # No table of starts is read here. But a view's cache is known to have room for every step only
    # once that table has caught up.
    if gate.is_ended or update_tables(member, tables, view) == NEEDS_TABLES:
        return NEEDS_PYTHON

    epoch = epoch_at(epoch_address)
    keys = _keys_at(epoch.keys, (epoch.num_keys,))
    headers = samples_at(samples_address, most, view.layout).headers
    count = 0
    offset = epoch.offset
    while count < most and offset < len(keys):
        if _is_still_a_start(tables.rows, keys[offset], view.start_rule):
            headers[count].key = keys[offset]
            headers[count].probability = 1 / len(keys)
            count += 1
        offset += 1
    _gather(view.gather, (gate.tables, arguments_address, samples_address, count))
    epoch.offset = offset
    return count


@subroutine
def _is_still_a_start(rows: Rows, key: int, rule: StartRule) -> bool:
    stream, position = locate(rows, key)
    first = first_candidate(rows, stream, rule, 0)
    is_candidate = first <= position < end_of_candidates(rows, stream, rule)
    return is_candidate and is_start(rows, stream, position, rule)
