"""Steps as packed rows.

A row is a byte of flags, an int32 frame id for each slot, the small leaves, and, in a prioritized
buffer, a float64 priority. A step's position counts from the first step of its stream.

An image of several slices is one frame. Its id is in the first of their slots, and JOINED is in the
others. In one row, all the images of a leaf have as many slices.
"""

from typing import Any

import numpy as np

from replay_tf.core.codecs.payload_refs import JOINED
from replay_tf.core.frames import index_kernels
from replay_tf.core.frames.index_kernels import Index
from replay_tf.core.jit import vectors
from replay_tf.core.jit.decorators import (
    also_in_kernels,
    inlined,
    kernel,
    nogil_kernel,
    per_row,
    subroutine,
)
from replay_tf.core.jit.vectors import copy_bytes, load1, load_float64, store1, store_float64
from replay_tf.core.spec.row_format import IDS_OFFSET
from replay_tf.core.steps import blocks, priority_sum
from replay_tf.core.steps.blocks import Rows, row_at
from replay_tf.core.steps.keys import key_of

FIRST, MID, LAST = 0, 1, 2  # Step types, as in TF-Agents and dm_env.

BEGINS = 1  # The first row of an episode, or the first after a cut. IS_FIRST is its step type.
IS_FIRST = 2
IS_BOUNDARY = 4
IS_ENDING = 8  # The next step type is LAST.
_RETIRED = 16  # Format 1 marks a discount of zero with it.

BLANK = -1  # As a frame id: zeros.
CARRIED = -2  # On the way in: the frame in the next slot of the row before.
TOP_PRIORITY = -1.0  # On the way in: the largest priority so far.


@per_row
def flags_at(rows: Rows, stream: int, position: int) -> int:
    return load1(row_at(rows, stream, position), 0)


@per_row
def has_successor(rows: Rows, stream: int, position: int) -> bool:
    """Whether the next row is stored, and is of the same episode."""
    following = position + 1
    return following < rows.cursors[stream].next and not flags_at(rows, stream, following) & BEGINS


@per_row
def is_terminal(rows: Rows, row: Any) -> bool:
    """Whether the row has a discount, and every number of it is zero."""
    bits = int(rows.discount_bytes == 0)
    for at in range(rows.discount_bytes):
        holds_sign = (at + 1) % rows.discount_size == 0  # -0.0 is zero too.
        bits |= load1(row, rows.discount + at) & (0x7F if holds_sign else 0xFF)
    return bits == 0


@subroutine
def episode_start(rows: Rows, stream: int, position: int) -> int:
    """Where a stored step's episode began, even if that row is gone. It is quickest in order."""
    cursor = rows.cursors[stream]
    if position >= cursor.open_start:
        return cursor.open_start
    start = position
    while not cursor.known_start <= start < cursor.known_end:
        if start < cursor.oldest or flags_at(rows, stream, start) & BEGINS:
            cursor.known_start = start if start >= cursor.oldest else cursor.evicted_start
            cursor.known_end = position + 1
            break
        start -= 1
    cursor.known_end = max(cursor.known_end, position + 1)
    return cursor.known_start


@per_row
def copy_row(rows: Rows, stream: int, position: int, out: Any) -> None:
    cursor = rows.cursors[stream]
    if vectors.IS_CHECKED and not cursor.oldest <= position < cursor.next:
        raise IndexError("that row is not stored")
    copy_bytes(out, 0, row_at(rows, stream, position), 0, len(out))


@per_row
def end_before_padding(rows: Rows, copy: Any) -> None:
    """Makes a copied row LAST unless it is terminal, so that no agent bootstraps from padding."""
    if not is_terminal(rows, copy):
        store1(copy, rows.step_type, LAST)


@inlined
def frame_ids(rows: Rows, row: Any) -> Any:
    return vectors.int32s_at(vectors.address_of(row) + IDS_OFFSET, rows.slots)


@also_in_kernels
def carry_history(stack: Any, earlier: Any) -> None:
    """Fills all but a stack's newest place from the stack before: with frames, or their ids."""
    for place in range(len(stack) - 1):
        stack[place] = earlier[place + 1]


@per_row
def _type_flags(step_type: int) -> int:
    return (BEGINS | IS_FIRST) * (step_type == FIRST) | IS_BOUNDARY * (step_type == LAST)


@per_row
def _continues(rows: Rows, stream: int, flags: int) -> bool:
    """Whether a step with these flags of its own, added now, is of the episode under way."""
    cursor = rows.cursors[stream]
    if flags & BEGINS or cursor.open_start == cursor.next or cursor.cuts_next_add:
        return False
    return flags & IS_BOUNDARY != 0 or not flags_at(rows, stream, cursor.next - 1) & IS_ENDING


@per_row
def _own_flags(rows: Rows, row: Any) -> int:
    """The flags that follow from the row's own fields."""
    flags = _type_flags(load1(row, rows.step_type)) if rows.step_type else 0
    if rows.next_step_type and load1(row, rows.next_step_type) == LAST:
        flags |= IS_ENDING
    return flags


@per_row
def give_priority(rows: Rows, row: Any, priority: float) -> None:
    """For a row whose priority is not in the sum."""
    if load1(row, 0) & IS_BOUNDARY:
        priority = 0.0
    elif priority == TOP_PRIORITY:
        priority = rows.top_priority[0]
    rows.top_priority[0] = max(rows.top_priority[0], priority)
    store_float64(row, rows.priority, priority)
    priority_sum.accumulate(rows.priority_sum, row, rows.priority, 1)


@per_row
def _evict(rows: Rows, index: Index, stream: int, keep: int) -> None:
    cursor = rows.cursors[stream]
    oldest = max(cursor.oldest, cursor.next - keep)
    for position in range(cursor.oldest, oldest):
        row = row_at(rows, stream, position)
        if load1(row, 0) & BEGINS:
            cursor.evicted_start = position
        for frame in frame_ids(rows, row):
            if frame >= 0:
                index_kernels.release(index, frame)
        if rows.priority:
            priority_sum.accumulate(rows.priority_sum, row, rows.priority, -1)
    blocks.advance(rows, stream, oldest)


@per_row
def _append(
    rows: Rows, index: Index, stream: int, staged: Any, digests: Any, payload_refs: Any
) -> None:
    cursor = rows.cursors[stream]
    position = cursor.next
    if position >= cursor.room_end:
        blocks.extend(rows, stream)
    row = row_at(rows, stream, position)
    copy_bytes(row, 0, staged, 0, rows.row_bytes)
    flags, ids = _own_flags(rows, row), frame_ids(rows, row)
    if _continues(rows, stream, flags):
        carry_history(ids, frame_ids(rows, row_at(rows, stream, position - 1)))
    else:
        flags |= BEGINS
        ids[:] = BLANK
        if position > cursor.oldest and not flags_at(rows, stream, position - 1) & IS_BOUNDARY:
            cursor.latest_cut = position
    cursor.cuts_next_add = False
    store1(row, 0, flags)
    for slot, number in enumerate(frame_ids(rows, staged)):
        if number == JOINED:
            ids[slot] = JOINED
        elif number != CARRIED:
            ids[slot] = index_kernels.acquire(index, digests[number], payload_refs[number])
        elif ids[slot] != BLANK:
            index_kernels.retain(index, ids[slot])
    if rows.priority:
        give_priority(rows, row, load_float64(row, rows.priority))
    cursor.next = position + 1
    if flags & IS_BOUNDARY:
        cursor.open_start = position + 1
    elif flags & BEGINS:
        cursor.open_start = position


@kernel
def commit(
    tables: tuple,
    streams: np.ndarray,
    staged: np.ndarray,
    digests: np.ndarray,
    payload_refs: np.ndarray,
    keys_out: np.ndarray,
) -> bool:
    """Appends `StagedSteps` to their streams, evicts the oldest, and fills in the new steps' keys.

    One call does it all, so no signal can split it. Without room it changes nothing and returns
    False.
    """
    rows, index, times = Rows(*tables[0]), Index(*tables[1]), staged.shape[1]
    if not index_kernels.has_room_for(index, payload_refs):
        return False
    if not blocks.has_room(rows, streams, times):
        return False
    for number, stream in enumerate(streams):
        for time in range(times):
            position = rows.cursors[stream].next
            keys_out[number * times + time] = key_of(stream, position, len(rows.cursors))
            _append(rows, index, stream, staged[number, time], digests, payload_refs)
    # Evict only now: a frame that came without a payload may belong to a step that is leaving.
    for stream in streams:
        _evict(rows, index, stream, rows.capacity)
    return True


@kernel
def find_predecessors(
    rows: Rows, streams: np.ndarray, step_types: np.ndarray, keys: np.ndarray
) -> None:
    """The key of the step whose episode each of these would continue if added now, or -1."""
    for number, stream in enumerate(streams):
        keys[number] = -1
        if _continues(rows, stream, _type_flags(step_types[number])):
            keys[number] = key_of(stream, rows.cursors[stream].next - 1, len(rows.cursors))


@kernel
def evict(rows: Rows, index: Index, keep: int) -> None:
    """Leaves each stream its newest `keep` steps."""
    for stream in range(len(rows.cursors)):
        _evict(rows, index, stream, keep)


@kernel
def renumber_frames(rows: Rows, index: Index, numbers: np.ndarray) -> None:
    """Gives the frames the lowest ids. `numbers` is scratch space, one for each id in use."""
    index_kernels.renumber(index, numbers)
    for stream in range(len(rows.cursors)):
        for position in range(rows.cursors[stream].oldest, rows.cursors[stream].next):
            ids = frame_ids(rows, row_at(rows, stream, position))
            for slot in range(rows.slots):
                if ids[slot] >= 0:
                    ids[slot] = numbers[ids[slot]]


@nogil_kernel
def write_priorities(rows: Rows, priorities: np.ndarray) -> None:
    """For steps that have none yet: stream by stream, oldest first."""
    count = 0
    for stream in range(len(rows.cursors)):
        for position in range(rows.cursors[stream].oldest, rows.cursors[stream].next):
            give_priority(rows, row_at(rows, stream, position), priorities[count])
            count += 1


@subroutine
def count_row(ids: Any, leaves: Any, references: Any, sizes: Any) -> bool:
    for leaf in leaves:
        channels = 1
        while channels < leaf.count and ids[leaf.first + channels] == JOINED:
            channels += 1
        if channels > leaf.most_channels or leaf.count % channels:
            return False
        size = leaf.size * channels
        for slot in range(leaf.count):
            frame = ids[leaf.first + slot]
            if slot % channels:
                if frame != JOINED:
                    return False
            elif frame != BLANK or channels > 1:
                if not 0 <= frame < len(sizes) or 0 != sizes[frame] != size:
                    return False
                references[frame] += 1
                sizes[frame] = size
    return True


@kernel
def count_staged(
    ids: np.ndarray, leaves: np.ndarray, references: np.ndarray, sizes: np.ndarray
) -> bool:
    """As `count_references`, for ids[time, slot]."""
    is_sound = True
    for row in ids:
        is_sound &= count_row(row, leaves, references, sizes)
    return is_sound


@nogil_kernel
def count_references(
    rows: Rows, leaves: np.ndarray, references: np.ndarray, sizes: np.ndarray
) -> bool:
    """Finds each frame's reference count and size. Returns False if the rows are not sound."""
    for stream in range(len(rows.cursors)):
        cursor = rows.cursors[stream]
        for position in range(cursor.oldest, cursor.next):
            row = row_at(rows, stream, position)
            flags, own = load1(row, 0) & ~_RETIRED, _own_flags(rows, row)
            if flags != own and flags != own | BEGINS:
                return False
            if position > cursor.open_start and flags & BEGINS:
                return False
            if position == cursor.open_start and not flags & BEGINS:
                return False
            if position >= cursor.open_start and flags & IS_BOUNDARY:
                return False
            if not count_row(frame_ids(rows, row), leaves, references, sizes):
                return False
    return True
