"""Draws a batch from one buffer, or from several in their shares. NumPy and the op both run it."""

import math

import numpy as np

from replay_tf.core.jit.decorators import Record, also_in_kernels, kernel, subroutine
from replay_tf.core.jit.structs import array_reader, record_reader
from replay_tf.core.limiting import arithmetic
from replay_tf.core.sampling.gathering import GATHERERS, Reading, place_of, reading_at
from replay_tf.core.sampling.generators import Random, uniform
from replay_tf.core.sampling.members import (
    DRAWN,
    ENDED,
    HELD_BACK,
    NEEDS_TABLES,
    NO_STARTS,
    members_at,
)
from replay_tf.core.sampling.packed_tables import counters_at, find_listed, tables_at
from replay_tf.core.sampling.samples import samples_at
from replay_tf.core.sampling.starts import FINDERS, FOLLOWERS, OUTGROWN
from replay_tf.core.steps.blocks import Rows
from replay_tf.core.steps.keys import key_of
from replay_tf.core.threads.gate_kernels import gate_at

ROUNDING = 1e-6  # Shares may come as float32.
_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples spread over 0 to 1 the most evenly.

_follow, _find, _gather = FOLLOWERS.caller(), FINDERS.caller(), GATHERERS.caller()
_limiter_at = record_reader(arithmetic.BUFFER_LIMITER)
_words_at = array_reader(np.int64, 2)


@also_in_kernels
def items_up_to(share: float, count: int, batch_number: int) -> int:
    """Returns how many of a batch's items fall within its first `share`.

    A part that is no whole number is rounded up or down, in turns that even out.
    """
    exact = count * share
    nearest = int(exact + 0.5)
    if abs(exact - nearest) < ROUNDING * exact / 4:
        return nearest
    return int(exact + batch_number * _GOLDEN % 1)


@subroutine
def _is_admitted(limiter: Record, rows: Rows, items: int) -> bool:
    """Tells whether a buffer's rate limiter lets so many items be drawn now."""
    size = 0
    for cursor in rows.cursors:
        size += cursor.next - cursor.oldest
    arithmetic.make_room_for_batch(limiter, items)
    if arithmetic.could_deadlock(limiter, items):
        return False
    return arithmetic.may_sample(limiter, size, items)


@subroutine
def _obstacle(member: Record, items: int, reading: Reading) -> int:
    """Returns why the buffer cannot give so many items now, or else DRAWN. Counts its starts."""
    gate = gate_at(member.gate)
    if gate.is_ended:
        return ENDED
    tables = tables_at(gate.tables)
    if member.limiter and not _is_admitted(_limiter_at(member.limiter), tables.rows, items):
        return HELD_BACK
    place = find_listed(tables.listed, reading.table_id)
    if place < 0 or not tables.listed[place].follow:
        return NEEDS_TABLES
    if reading.look_up and find_listed(tables.listed, reading.cache_id) < 0:
        return NEEDS_TABLES
    listed = tables.listed[place]
    listed.last_use = counters_at(tables.counters).batches_drawn + 1
    member.find, member.table = listed.find, listed.address
    member.starts = _follow(listed.follow, (tables.rows, listed.address))
    if member.starts == OUTGROWN:
        return NEEDS_TABLES
    return DRAWN if member.starts else NO_STARTS


@kernel
def draw_fractions(random: Random, is_stratified: bool, fractions: np.ndarray) -> None:
    """Chooses where along the total mass to draw. Stratified, it is once in each equal share."""
    for number in range(len(fractions)):
        fractions[number] = uniform(random)
    for number in range(len(fractions) if is_stratified else 0):
        fraction = (fractions[number] + number) / len(fractions)
        other = min(int(uniform(random) * (number + 1)), number)
        fractions[number] = fractions[other]
        fractions[other] = fraction


@subroutine
def _draw_starts(member: Record, headers: np.ndarray, has_fractions: bool) -> None:
    """Fills in the keys and chances of one buffer's part, and counts that part."""
    tables = tables_at(gate_at(member.gate).tables)
    rows, counters = tables.rows, counters_at(tables.counters)
    if not has_fractions:
        draw_fractions(tables.random, rows.priority > 0, headers["probability"])
    _find(member.find, (member.table, headers["probability"], headers["key"]))
    total_age = 0
    for header in headers:
        stream, position = place_of(rows, header.key)
        total_age += rows.cursors[stream].next - 1 - position
    counters.batches_drawn += 1
    counters.steps_sampled += len(headers)
    counters.mean_sample_age = total_age / max(len(headers), 1)
    if member.limiter:
        _limiter_at(member.limiter).samples += len(headers)


@kernel
def shuffle(random: Random, samples: np.ndarray) -> None:
    """Puts samples[sample, word] in random order."""
    for number in range(len(samples)):
        other = min(int(uniform(random) * (number + 1)), number)
        for word in range(samples.shape[1]):
            held = samples[number, word]
            samples[number, word] = samples[other, word]
            samples[other, word] = held


@kernel
def draw(
    members_address: int,
    reading_address: int,
    samples_address: int,
    count: int,
    has_fractions: bool,
) -> int:
    """Draws and gathers `count` samples, all or none. The caller holds every buffer's gate.

    With `has_fractions`, each sample's probability holds the fraction of the mass to draw it at.
    """
    members, reading = members_at(members_address), reading_at(reading_address)
    buffers, batch = members.buffers, members.batch[0]
    given = 0
    for number, member in enumerate(buffers):
        if member.has_share:
            member.count = items_up_to(member.share_end, count, batch.batches_drawn + 1) - given
            given += member.count
            batch.items = 0
            for earlier in buffers[: number + 1]:  # A mixture may list a buffer twice.
                batch.items += earlier.count * (earlier.has_share and earlier.gate == member.gate)
            obstacle = _obstacle(member, batch.items, reading)
            if obstacle != DRAWN:
                batch.blocked = number
                return obstacle

    address, size = samples_address, reading.layout.size
    for number, member in enumerate(buffers):
        if not member.has_share or (members.is_mixture and not member.count):
            continue
        headers = samples_at(address, member.count, reading.layout).headers
        _draw_starts(member, headers, has_fractions)
        tables = gate_at(member.gate).tables
        _gather(reading.gather, (tables, reading_address, address, member.count))
        for header in headers:
            header.beta = member.beta
            if members.is_mixture:
                header.key = key_of(number, header.key, len(buffers))
                header.num_streams *= len(buffers)
                header.boost *= member.starts
                header.probability *= member.count / count
        address += member.count * size

    batch.batches_drawn += 1
    if members.is_mixture:
        random = tables_at(gate_at(buffers[0].gate).tables).random
        shuffle(random, _words_at(samples_address, (count, size // 8)))
    return DRAWN
