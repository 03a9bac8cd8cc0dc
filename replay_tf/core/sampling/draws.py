"""The first step of a batch: draws its starts. NumPy's `sample` and the native op both run it.

The buffers that a batch is drawn from are its members. A mixture has several, each with its share
of the batch, and a lone buffer is its own only member. A member whose steps are in other processes
gives samples that were drawn there, from one of the queues of `queues.py`.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import Record, also_in_kernels, kernel, record, subroutine
from replay_tf.core.jit.structs import Struct, array_reader, record_reader
from replay_tf.core.limiting import arithmetic
from replay_tf.core.sampling.gathering import GATHERERS, DrawArguments, draw_arguments_at, locate
from replay_tf.core.sampling.generators import fill_fractions, shuffle
from replay_tf.core.sampling.packed_tables import Tables, counters_at, tables_at, use_table
from replay_tf.core.sampling.queues import queue_at, remote_at, take_samples
from replay_tf.core.sampling.samples import samples_at
from replay_tf.core.sampling.starts import FINDERS, FOLLOWERS, OUTGROWN
from replay_tf.core.steps.blocks import Rows
from replay_tf.core.steps.keys import key_of
from replay_tf.core.threads.gate_kernels import gate_at

MEMBER = record(
    gate="i8",  # The address of its GATE, which leads to its `Tables`.
    limiter="i8",  # The address of its BUFFER_LIMITER, or 0.
    remote="i8",  # The address of its REMOTE, or 0 if its steps are in this process.
    beta="f8",
    has_share="i8",
    share_end="f8",  # Its share of a batch, together with those of the members before it.
    # The other fields are worked out for the draw that is under way.
    count="i8",  # How many of the batch's items it gives.
    starts="i8",  # How many starts it can draw from.
    entry="i8",  # The index of the TABLE_ENTRY for those.
)
DRAW_STATUS = record(
    batches_drawn="i8",
    blocked="i8",  # The member that held up the latest draw.
    items="i8",  # How many items that member was asked for.
)


class Members(NamedTuple):
    """The buffers that batches are drawn from. Whoever holds all their gates may change it."""

    gates: np.ndarray  # int64: the address of each GATE, once.
    buffers: np.ndarray  # MEMBER [buffer]
    status: np.ndarray  # DRAW_STATUS [1]
    is_mixture: bool  # A mixture's key is `own key * len(buffers) + the buffer's number`.


MEMBERS = Struct(
    Members(np.zeros(0, np.int64), np.zeros(0, MEMBER), np.zeros(1, DRAW_STATUS), False)
)
members_at = MEMBERS.reader()

# The signature of `draw`, and what it returns. With all but DRAWN, it has drawn nothing.
DRAWERS = Callbacks(types.int64(types.int64, types.int64, types.int64, types.int64, types.boolean))
DRAWN, ENDED, NEEDS_TABLES, NO_STARTS, RATE_LIMITED = range(5)

ROUNDING = 1e-6  # Shares may be off by this much, since they may come as float32.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its multiples spread over 0 to 1 the most evenly.

_follow = FOLLOWERS.caller()
_find = FINDERS.caller()
_gather = GATHERERS.caller()
_limiter_at = record_reader(arithmetic.BUFFER_LIMITER)
_words_at = array_reader(np.int64, 2)


@kernel
def draw(
    members_address: int,
    arguments_address: int,
    samples_address: int,
    count: int,
    has_fractions: bool,
) -> int:
    """Draws and gathers `count` samples, all or none. The caller holds every member's gate.

    With `has_fractions`, the caller has chosen each header's `fraction`. Otherwise they are random.
    """
    members = members_at(members_address)
    view = draw_arguments_at(arguments_address)
    status = members.status[0]

    # First the batch is shared out, and each member says whether it can give its part.
    shared_out = 0
    for number, member in enumerate(members.buffers):
        if member.has_share:
            end = items_up_to(member.share_end, count, status.batches_drawn + 1)
            member.count = end - shared_out
            shared_out = end
            status.items = 0
            for earlier in members.buffers[: number + 1]:  # A mixture may list a buffer twice.
                if earlier.has_share and earlier.gate == member.gate:
                    status.items += earlier.count
            outcome = _prepare(member, status.items, view)
            if outcome != DRAWN:
                status.blocked = number
                return outcome

    address = samples_address
    for number, member in enumerate(members.buffers):
        if not member.has_share or (members.is_mixture and not member.count):
            continue
        headers = samples_at(address, member.count, view.layout).headers
        tables_address = gate_at(member.gate).tables
        if member.remote:
            queue = queue_at(tables_at(tables_address).entries[member.entry].address)
            take_samples(queue, member.count, view.layout.size, address)
        else:
            _draw_starts(member, headers, has_fractions)
            _gather(view.gather, (tables_address, arguments_address, address, member.count))
        batch_number = _count_batch(member)
        for header in headers:
            header.batch_number = batch_number
            header.beta = member.beta
            if members.is_mixture:
                header.key = key_of(number, header.key, len(members.buffers))
                header.num_streams *= len(members.buffers)
                header.relative_probability *= member.starts
                header.probability *= member.count / count
        address += member.count * view.layout.size

    status.batches_drawn += 1
    if members.is_mixture:
        random = tables_at(gate_at(members.buffers[0].gate).tables).random
        shuffle(random, _words_at(samples_address, (count, view.layout.size // 8)))
    return DRAWN


@also_in_kernels
def items_up_to(share: float, count: int, batch_number: int) -> int:
    """Returns how many of a batch's items fall within its first `share`.

    A part that is no whole number is rounded up or down, in turns that even out.
    """
    exact = count * share
    nearest = int(exact + 0.5)
    if abs(exact - nearest) < ROUNDING * exact / 4:
        return nearest
    return int(exact + batch_number * _GOLDEN_RATIO % 1)


@subroutine
def _prepare(member: Record, items: int, view: DrawArguments) -> int:
    """Gets a member ready for a draw. Returns DRAWN if it can give the items, or why not."""
    gate = gate_at(member.gate)
    if gate.is_ended:
        return ENDED
    tables = tables_at(gate.tables)
    if member.limiter and not _is_admitted(member, tables.rows, items):
        return RATE_LIMITED
    if member.remote:
        member.entry = use_table(tables, view.plan_id)
        if member.entry < 0:
            return NEEDS_TABLES
        queue = queue_at(tables.entries[member.entry].address)
        member.starts = queue.starts
        return DRAWN if queue.samples_left >= items and queue.batches_left > 0 else NEEDS_TABLES
    return update_tables(member, tables, view)


@subroutine
def update_tables(member: Record, tables: Tables, view: DrawArguments) -> int:
    """Has a view's table of starts catch up. Returns DRAWN, NO_STARTS or NEEDS_TABLES."""
    member.entry = use_table(tables, view.table_id)
    if member.entry < 0 or (view.look_up and use_table(tables, view.cache_id) < 0):
        return NEEDS_TABLES
    entry = tables.entries[member.entry]
    member.starts = (
        _follow(entry.follow, (tables.rows, entry.address)) if entry.follow else OUTGROWN
    )
    if member.starts == OUTGROWN:
        return NEEDS_TABLES
    return DRAWN if member.starts else NO_STARTS


@subroutine
def _is_admitted(member: Record, rows: Rows, items: int) -> bool:
    """Tells whether a buffer's rate limiter lets so many items be drawn now.

    First it widens a default tolerance for them, which a draw that has to wait relies on.
    """
    limiter = _limiter_at(member.limiter)
    size = remote_at(member.remote).size if member.remote else 0
    for cursor in rows.cursors:
        size += cursor.next - cursor.oldest
    arithmetic.make_room_for_batch(limiter, items)
    could_deadlock = arithmetic.could_deadlock(limiter, items)
    return not could_deadlock and arithmetic.may_sample(limiter, size, items)


@subroutine
def _draw_starts(member: Record, headers: np.ndarray, has_fractions: bool) -> None:
    """Fills in the keys and probabilities of one member's part."""
    tables = tables_at(gate_at(member.gate).tables)
    if not has_fractions:
        is_prioritized = tables.rows.priority_offset > 0
        fill_fractions(tables.random, is_prioritized, headers["fraction"])
    entry = tables.entries[member.entry]
    _find(entry.find, (entry.address, headers["fraction"], headers["key"], headers["probability"]))

    total_age = 0
    for header in headers:
        stream, position = locate(tables.rows, header.key)
        total_age += tables.rows.cursors[stream].next - 1 - position
    counters_at(tables.counters).mean_sample_age = total_age / max(len(headers), 1)


@subroutine
def _count_batch(member: Record) -> int:
    """Counts one member's part as sampled, and returns how many batches the member has given."""
    counters = counters_at(tables_at(gate_at(member.gate).tables).counters)
    counters.batches_drawn += 1
    counters.steps_sampled += member.count
    if member.limiter:
        _limiter_at(member.limiter).samples += member.count
    return counters.batches_drawn
