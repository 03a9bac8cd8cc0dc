"""Steps as packed rows.

A row is a byte of flags, an int32 frame id for each slot, the small leaves, and, in a prioritized
buffer, a float64 priority. A step's position counts from the first step of its stream.
"""

from typing import Any

import numpy as np

from replay_tf.core.kernels import blocks, sums
from replay_tf.core.kernels import index as frames
from replay_tf.core.kernels.blocks import NEXT, OLDEST, OPEN_START, ROOM_END, Rows, row_at
from replay_tf.core.kernels.index import Index
from replay_tf.core.kernels.jit import kernel, nogil_kernel, per_row, subroutine
from replay_tf.core.kernels.stacks import LENGTH
from replay_tf.core.kernels.vectors import (
    copy_bytes,
    load1,
    load4,
    load_float64,
    store1,
    store4,
    store_float64,
)

FIRST, MID, LAST = 0, 1, 2  # Step types, as in TF-Agents and dm_env.

BEGINS = 1  # Nothing that follows episodes may link this row to the one before.
IS_FIRST = 2
IS_BOUNDARY = 4
IS_ENDING = 8  # The next step type is LAST.
IS_TERMINAL = 16  # The discount is zero.

IDS_OFFSET = 1
BLANK = -1  # As a frame id: zeros.
CARRIED = -2  # On the way in: the frame in the next slot of the row before.
TOP_PRIORITY = -1.0  # On the way in: the largest priority so far.


@per_row
def flags_at(rows: Rows, stream: int, position: int) -> int:
    return load1(row_at(rows, stream, position), 0)


@subroutine
def frame_in(row: Any, slot: int) -> int:
    return (load4(row, IDS_OFFSET + 4 * slot) << 32) >> 32


@per_row
def _own_flags(rows: Rows, row: Any) -> int:
    """The flags that follow from the row's own fields."""
    flags = 0
    if rows.step_type:
        step_type = load1(row, rows.step_type)
        flags |= (BEGINS | IS_FIRST) * (step_type == FIRST) | IS_BOUNDARY * (step_type == LAST)
    if rows.next_step_type and load1(row, rows.next_step_type) == LAST:
        flags |= IS_ENDING
    if rows.discount:
        bits = load1(row, rows.discount + rows.discount_bytes - 1) & 0x7F  # -0.0 is zero too.
        for at in range(rows.discount, rows.discount + rows.discount_bytes - 1):
            bits |= load1(row, at)
        flags |= IS_TERMINAL * (bits == 0)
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
    sums.accumulate(rows.priority_sum, row, rows.priority, 1)


@per_row
def _evict(rows: Rows, index: Index, stream: int, keep: int) -> None:
    cursor = rows.cursors[stream]
    oldest = max(cursor[OLDEST], cursor[NEXT] - keep)
    for position in range(cursor[OLDEST], oldest):
        row = row_at(rows, stream, position)
        for slot in range(rows.slots):
            if frame_in(row, slot) != BLANK:
                frames.release(index, frame_in(row, slot))
        if rows.priority:
            sums.accumulate(rows.priority_sum, row, rows.priority, -1)
    blocks.advance(rows, stream, oldest)


@per_row
def _append(
    rows: Rows, index: Index, stream: int, staged: Any, digests: Any, payloads: Any
) -> None:
    cursor = rows.cursors[stream]
    position = cursor[NEXT]
    if position >= cursor[ROOM_END]:
        blocks.extend(rows, stream)
    row = row_at(rows, stream, position)
    copy_bytes(row, 0, staged, 0, rows.row_bytes)
    flags = _own_flags(rows, row)
    if cursor[OPEN_START] == position:
        flags |= BEGINS
    elif flags_at(rows, stream, position - 1) & IS_ENDING and not flags & IS_BOUNDARY:
        flags |= BEGINS
    store1(row, 0, flags)
    for slot in range(rows.slots):
        frame = frame_in(row, slot)
        if frame != CARRIED:
            frame = frames.acquire(index, digests[frame], payloads[frame])
        else:
            frame = (
                BLANK if flags & BEGINS else frame_in(row_at(rows, stream, position - 1), slot + 1)
            )
            if frame != BLANK:
                frames.retain(index, frame)
        store4(row, IDS_OFFSET + 4 * slot, frame)
    if rows.priority:
        give_priority(rows, row, load_float64(row, rows.priority))
    cursor[NEXT] = position + 1
    if flags & IS_BOUNDARY:
        cursor[OPEN_START] = position + 1
    elif flags & BEGINS:
        cursor[OPEN_START] = position


@kernel
def commit(
    rows: Rows,
    index: Index,
    first_stream: int,
    staged: np.ndarray,
    digests: np.ndarray,
    payloads: np.ndarray,
    keys: np.ndarray,
) -> bool:
    """Appends staged[stream, time], whose slots hold numbers into `digests` and `payloads`.

    One call does it all, so no signal can split it. Without room it changes nothing and returns
    False. `keys` gets the key of each stream's last new step.
    """
    streams, times = staged.shape[0], staged.shape[1]
    new_frames = payload_bytes = 0
    for payload in payloads:
        new_frames += payload[LENGTH] > 0
        payload_bytes += payload[LENGTH]
    if not frames.has_room(index, new_frames, payload_bytes):
        return False
    if not blocks.has_room(rows, first_stream, streams, times):
        return False
    for number in range(streams):
        stream = first_stream + number
        for time in range(times):
            _append(rows, index, stream, staged[number, time], digests, payloads)
        keys[number] = (rows.cursors[stream, NEXT] - 1) * len(rows.cursors) + stream
    # Only now: a frame that came without a payload may belong to a step that is leaving.
    for stream in range(first_stream, first_stream + streams):
        _evict(rows, index, stream, rows.capacity)
    return True


@kernel
def evict(rows: Rows, index: Index, keep: int) -> None:
    """Leaves each stream its newest `keep` steps."""
    for stream in range(len(rows.cursors)):
        _evict(rows, index, stream, keep)


@kernel
def renumber_frames(rows: Rows, index: Index, numbers: np.ndarray) -> None:
    """Gives the frames the lowest ids. `numbers` is scratch space, one for each id in use."""
    frames.renumber(index, numbers)
    for stream in range(len(rows.cursors)):
        for position in range(rows.cursors[stream, OLDEST], rows.cursors[stream, NEXT]):
            row = row_at(rows, stream, position)
            for slot in range(rows.slots):
                if frame_in(row, slot) != BLANK:
                    store4(row, IDS_OFFSET + 4 * slot, numbers[frame_in(row, slot)])


@nogil_kernel
def write_priorities(rows: Rows, priorities: np.ndarray) -> None:
    """Gives steps that have no priority yet what `read_priorities` listed."""
    count = 0
    for stream in range(len(rows.cursors)):
        for position in range(rows.cursors[stream, OLDEST], rows.cursors[stream, NEXT]):
            give_priority(rows, row_at(rows, stream, position), priorities[count])
            count += 1


@nogil_kernel
def read_priorities(rows: Rows, priorities: np.ndarray) -> None:
    """Lists the priorities of all steps, stream by stream."""
    count = 0
    for stream in range(len(rows.cursors)):
        for position in range(rows.cursors[stream, OLDEST], rows.cursors[stream, NEXT]):
            priorities[count] = load_float64(row_at(rows, stream, position), rows.priority)
            count += 1


@nogil_kernel
def count_references(
    rows: Rows, slot_sizes: np.ndarray, references: np.ndarray, sizes: np.ndarray
) -> bool:
    """Finds each frame's reference count and size. Returns False if the rows are not sound."""
    for stream in range(len(rows.cursors)):
        cursor = rows.cursors[stream]
        for position in range(cursor[OLDEST], cursor[NEXT]):
            row = row_at(rows, stream, position)
            flags, own = load1(row, 0), _own_flags(rows, row)
            if flags != own and flags != own | BEGINS:
                return False
            if position > cursor[OPEN_START] and flags & BEGINS:
                return False
            if position == cursor[OPEN_START] and not flags & BEGINS:
                return False
            if position >= cursor[OPEN_START] and flags & IS_BOUNDARY:
                return False
            for slot in range(rows.slots):
                frame = frame_in(row, slot)
                if frame == BLANK:
                    continue
                if not 0 <= frame < len(sizes) or 0 != sizes[frame] != slot_sizes[slot]:
                    return False
                references[frame] += 1
                sizes[frame] = slot_sizes[slot]
    return True
