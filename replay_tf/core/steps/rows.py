"""The contents of a row, and the compiled code that reads and checks them.

A row is a byte of flags, an int32 frame id for each slot, the columns, and, in a prioritized
buffer, a float64 priority. A step's *position* counts from the first step of its stream.

An image of several slices is one frame. Its id is in the first of their slots, and JOINED is in the
others. In one row, all the images of a leaf have as many slices.
"""

import numpy as np

from replay_tf.core.codecs.payload_refs import JOINED
from replay_tf.core.jit import vectors
from replay_tf.core.jit.decorators import (
    also_in_kernels,
    inline_subroutine,
    inlined,
    kernel,
    nogil_kernel,
    subroutine,
)
from replay_tf.core.jit.vectors import copy_bytes, load1, store1, store_float64
from replay_tf.core.spec.row_format import IDS_OFFSET
from replay_tf.core.steps import priority_sum
from replay_tf.core.steps.blocks import Rows, row_at
from replay_tf.core.steps.keys import key_of

FIRST, MID, LAST = 0, 1, 2  # The step types, as in TF-Agents and dm_env.

# The flags of a row.
BEGINS = 1  # It is the first row of an episode, or the first after a cut.
IS_FIRST = 2  # Its step type is FIRST.
IS_BOUNDARY = 4  # Its step type is LAST, so it holds only an episode's final observation.
IS_ENDING = 8  # Its next step type is LAST.
_UNUSED_FLAG = 16  # Format 1 marks a discount of zero with it.

BLANK = -1  # A slot with this id stands for zeros.
CARRIED = -2  # A staged slot with this number gets the frame in the next slot of the row before.
TOP_PRIORITY = -1.0  # A staged row with this priority gets the largest so far.


@inline_subroutine
def flags_at(rows: Rows, stream: int, position: int) -> int:
    return load1(row_at(rows, stream, position), 0)


@inlined
def frame_ids(rows: Rows, row: np.ndarray) -> np.ndarray:
    return vectors.int32s_at(vectors.address_of(row) + IDS_OFFSET, rows.slots)


@inline_subroutine
def has_successor(rows: Rows, stream: int, position: int) -> bool:
    """Tells whether the next row is stored, and is of the same episode."""
    following = position + 1
    return following < rows.cursors[stream].next and not flags_at(rows, stream, following) & BEGINS


@inline_subroutine
def is_terminal(rows: Rows, row: np.ndarray) -> bool:
    """Tells whether the row has a discount, and every number of it is zero."""
    bits = 0
    for at in range(rows.discount_bytes):
        holds_sign = (at + 1) % rows.discount_size == 0  # -0.0 is zero too.
        bits |= load1(row, rows.discount_offset + at) & (0x7F if holds_sign else 0xFF)
    return rows.discount_bytes > 0 and bits == 0


@subroutine
def episode_start(rows: Rows, stream: int, position: int) -> int:
    """Returns where a stored step's episode began, even if that row is gone.

    The cursor remembers the latest answer, so asking for steps in order is quickest.
    """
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


@inline_subroutine
def copy_row(rows: Rows, stream: int, position: int, out: np.ndarray) -> None:
    cursor = rows.cursors[stream]
    if vectors.IS_CHECKED and not cursor.oldest <= position < cursor.next:
        raise IndexError("that row is not stored")
    copy_bytes(out, 0, row_at(rows, stream, position), 0, len(out))


@inline_subroutine
def end_before_padding(rows: Rows, copy: np.ndarray) -> None:
    """Makes a copied row LAST unless it is terminal, so that no agent bootstraps from padding."""
    if not is_terminal(rows, copy):
        store1(copy, rows.step_type_offset, LAST)


@also_in_kernels
def carry_history(stack: np.ndarray, earlier: np.ndarray) -> None:
    """Fills all but a stack's newest place from the stack before: with frames, or their ids."""
    for place in range(len(stack) - 1):
        stack[place] = earlier[place + 1]


@inline_subroutine
def _type_flags(step_type: int) -> int:
    if step_type == FIRST:
        return BEGINS | IS_FIRST
    return IS_BOUNDARY if step_type == LAST else 0


@inline_subroutine
def own_flags(rows: Rows, row: np.ndarray) -> int:
    """Returns the flags that follow from the row's own step types, whatever came before it."""
    flags = _type_flags(load1(row, rows.step_type_offset)) if rows.step_type_offset else 0
    is_ending = rows.next_step_type_offset != 0 and load1(row, rows.next_step_type_offset) == LAST
    return flags | IS_ENDING if is_ending else flags


@inline_subroutine
def continues_episode(rows: Rows, stream: int, flags: int) -> bool:
    """Tells whether a step with these `own_flags`, added now, is of the episode under way."""
    cursor = rows.cursors[stream]
    if flags & BEGINS or cursor.open_start == cursor.next or cursor.cuts_next_add:
        return False
    return flags & IS_BOUNDARY != 0 or not flags_at(rows, stream, cursor.next - 1) & IS_ENDING


@kernel
def find_predecessors(
    rows: Rows, streams: np.ndarray, step_types: np.ndarray, keys_out: np.ndarray
) -> None:
    """Finds the key of the step that each of these would follow in its episode, or else -1."""
    for number, stream in enumerate(streams):
        newest = key_of(stream, rows.cursors[stream].next - 1, len(rows.cursors))
        follows = continues_episode(rows, stream, _type_flags(step_types[number]))
        keys_out[number] = newest if follows else -1


@inline_subroutine
def give_priority(rows: Rows, row: np.ndarray, priority: float) -> None:
    """Sets the priority of a row that is not counted in `priority_sum`, and counts it there."""
    if load1(row, 0) & IS_BOUNDARY:
        priority = 0.0
    elif priority == TOP_PRIORITY:
        priority = rows.top_priority[0]
    rows.top_priority[0] = max(rows.top_priority[0], priority)
    store_float64(row, rows.priority_offset, priority)
    priority_sum.accumulate(rows.priority_sum, row, rows.priority_offset, 1)


@nogil_kernel
def write_priorities(rows: Rows, priorities: np.ndarray) -> None:
    """Gives restored rows their priorities, which come stream by stream, oldest first."""
    count = 0
    for stream in range(len(rows.cursors)):
        for position in range(rows.cursors[stream].oldest, rows.cursors[stream].next):
            give_priority(rows, row_at(rows, stream, position), priorities[count])
            count += 1


@subroutine
def count_row(
    ids: np.ndarray, leaves: np.ndarray, references: np.ndarray, sizes: np.ndarray
) -> bool:
    """Adds a row's frames to their counts of `references`, and notes their `sizes`.

    `leaves` are the layout's SLOT_RANGEs. Returns False if the ids do not fit them, or if a frame
    was met before with another size.
    """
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
                if not 0 <= frame < len(sizes) or (sizes[frame] and sizes[frame] != size):
                    return False
                references[frame] += 1
                sizes[frame] = size
    return True


@kernel
def count_staged(
    ids: np.ndarray, leaves: np.ndarray, references: np.ndarray, sizes: np.ndarray
) -> bool:
    """Calls `count_row` for each row of ids[time, slot], and tells whether all are sound."""
    is_sound = True
    for row in ids:
        is_sound &= count_row(row, leaves, references, sizes)
    return is_sound


@nogil_kernel
def count_references(
    rows: Rows, leaves: np.ndarray, references: np.ndarray, sizes: np.ndarray
) -> bool:
    """Calls `count_row` for each stored row, and tells whether all are sound, flags included."""
    for stream in range(len(rows.cursors)):
        cursor = rows.cursors[stream]
        for position in range(cursor.oldest, cursor.next):
            row = row_at(rows, stream, position)
            flags = load1(row, 0) & ~_UNUSED_FLAG
            expected = own_flags(rows, row)
            is_sound = flags == expected or flags == expected | BEGINS
            if position >= cursor.open_start:
                # The unfinished episode begins at its first row alone, and has no boundary step.
                expected = BEGINS if position == cursor.open_start else 0
                is_sound &= flags & (BEGINS | IS_BOUNDARY) == expected
            if not (is_sound and count_row(frame_ids(rows, row), leaves, references, sizes)):
                return False
    return True
