"""The kernels that change rows and their frames together, each in a call that nothing can split.

`commit` and `rewrite` take `Rows` and `Index` as plain tuples, which Numba unpacks a microsecond
sooner than named ones.
"""

import numpy as np

from replay_tf.core.codecs.payload_refs import JOINED
from replay_tf.core.frames import index_kernels
from replay_tf.core.frames.index_kernels import Index
from replay_tf.core.jit.decorators import inline_subroutine, kernel
from replay_tf.core.jit.vectors import (
    address_of,
    copy_bytes,
    int32s_at,
    load1,
    load_float64,
    store1,
)
from replay_tf.core.spec.row_format import IDS_OFFSET
from replay_tf.core.steps import blocks, priority_sum
from replay_tf.core.steps.blocks import Rows, row_at
from replay_tf.core.steps.keys import key_of, stream_and_position
from replay_tf.core.steps.rows import (
    BEGINS,
    BLANK,
    CARRIED,
    IS_BOUNDARY,
    carry_history,
    continues_episode,
    flags_at,
    frame_ids,
    give_priority,
    own_flags,
)


@kernel
def commit(
    rows_fields: tuple,
    index_fields: tuple,
    streams: np.ndarray,
    staged: np.ndarray,
    digests: np.ndarray,
    payload_refs: np.ndarray,
    keys_out: np.ndarray,
) -> bool:
    """Appends `StagedSteps` to their streams, evicts the oldest, and fills in the new steps' keys.

    If the rows or the frames lack room, it changes nothing and returns False.
    """
    rows, index = Rows(*rows_fields), Index(*index_fields)
    times = staged.shape[1]
    if not (
        index_kernels.has_room_for(index, payload_refs) and blocks.has_room(rows, streams, times)
    ):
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


@inline_subroutine
def _append(
    rows: Rows,
    index: Index,
    stream: int,
    staged: np.ndarray,
    digests: np.ndarray,
    payload_refs: np.ndarray,
) -> None:
    """Stores one staged row as a stream's newest, with its frames."""
    cursor = rows.cursors[stream]
    position = cursor.next
    if position >= cursor.room_end:
        blocks.extend(rows, stream)
    row = row_at(rows, stream, position)
    copy_bytes(row, 0, staged, 0, rows.row_bytes)

    # Every slot first gets what history would put there. Only the CARRIED ones keep that.
    ids = frame_ids(rows, row)
    flags = own_flags(rows, row)
    if continues_episode(rows, stream, flags):
        carry_history(ids, frame_ids(rows, row_at(rows, stream, position - 1)))
    else:
        flags |= BEGINS
        ids[:] = BLANK
        if position > cursor.oldest and not flags_at(rows, stream, position - 1) & IS_BOUNDARY:
            cursor.latest_cut = position
    store1(row, 0, flags)
    for slot, number in enumerate(frame_ids(rows, staged)):
        if number == JOINED:
            ids[slot] = JOINED
        elif number != CARRIED:
            ids[slot] = index_kernels.acquire(index, digests[number], payload_refs[number])
        elif ids[slot] != BLANK:
            index_kernels.retain(index, ids[slot])
    if rows.priority_offset:
        give_priority(rows, row, load_float64(row, rows.priority_offset))

    cursor.next = position + 1
    cursor.cuts_next_add = False
    if flags & IS_BOUNDARY:
        cursor.open_start = position + 1
    elif flags & BEGINS:
        cursor.open_start = position


@inline_subroutine
def _evict(rows: Rows, index: Index, stream: int, keep: int) -> None:
    """Leaves a stream its newest `keep` steps, and releases the frames of the others."""
    cursor = rows.cursors[stream]
    oldest = max(cursor.oldest, cursor.next - keep)
    for position in range(cursor.oldest, oldest):
        row = row_at(rows, stream, position)
        if load1(row, 0) & BEGINS:
            cursor.evicted_start = position
        for frame in frame_ids(rows, row):
            if frame >= 0:
                index_kernels.release(index, frame)
        if rows.priority_offset:
            priority_sum.accumulate(rows.priority_sum, row, rows.priority_offset, -1)
    blocks.advance(rows, stream, oldest)


@kernel
def evict(rows: Rows, index: Index, keep: int) -> None:
    """Leaves each stream its newest `keep` steps."""
    for stream in range(len(rows.cursors)):
        _evict(rows, index, stream, keep)


@kernel
def rewrite(
    rows_fields: tuple,
    index_fields: tuple,
    keys: np.ndarray,
    moves: np.ndarray,
    staged: np.ndarray,
    digests: np.ndarray,
    payload_refs: np.ndarray,
    new_ids: np.ndarray,
) -> bool:
    """Gives the step of keys[n], if it is stored, the leaves that `moves` take from staged[n].

    If the frames lack room, it changes nothing and returns False. `new_ids` is scratch space for
    the id of each staged frame.
    """
    rows, index = Rows(*rows_fields), Index(*index_fields)
    if not index_kernels.has_room_for(index, payload_refs):
        return False
    # Hold them all meanwhile: a frame that came without a payload may be one that is replaced.
    index_kernels.acquire_all(index, digests, payload_refs, new_ids)
    for key, given in zip(keys, staged):
        stream, position = stream_and_position(key, len(rows.cursors))
        if not rows.cursors[stream].oldest <= position < rows.cursors[stream].next:
            continue
        row = row_at(rows, stream, position)
        for move in moves:
            if move.is_column:
                copy_bytes(row, move.target, given, move.source, move.length)
                continue
            ids = frame_ids(rows, row)[move.target :]
            numbers = int32s_at(address_of(given) + IDS_OFFSET + 4 * move.source, move.length)
            for slot, number in enumerate(numbers):
                if ids[slot] >= 0:
                    index_kernels.release(index, ids[slot])
                ids[slot] = new_ids[number] if number >= 0 else number
                if ids[slot] >= 0:
                    index_kernels.retain(index, ids[slot])
    index_kernels.release_all(index, new_ids)
    return True


@kernel
def renumber_frames(rows: Rows, index: Index, new_ids: np.ndarray) -> None:
    """Gives the frames the lowest ids. `new_ids` is scratch space, one for each id in use."""
    index_kernels.renumber(index, new_ids)
    for stream in range(len(rows.cursors)):
        for position in range(rows.cursors[stream].oldest, rows.cursors[stream].next):
            ids = frame_ids(rows, row_at(rows, stream, position))
            for slot in range(rows.slots):
                if ids[slot] >= 0:
                    ids[slot] = new_ids[ids[slot]]
