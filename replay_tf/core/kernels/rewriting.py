"""Writes new fields into stored rows."""

import numpy as np

from replay_tf.core.kernels import index as lookup
from replay_tf.core.kernels.blocks import Rows, row_at
from replay_tf.core.kernels.index import Index
from replay_tf.core.kernels.jit import kernel, record
from replay_tf.core.kernels.keys import stream_and_position
from replay_tf.core.kernels.rows import IDS_OFFSET, frame_ids
from replay_tf.core.kernels.vectors import address_of, copy_bytes, int32s_at

# Where a leaf is in one row, and where in another: in bytes for a column, and else in slots.
MOVE = record(source="i8", target="i8", length="i8", is_column="i8")


@kernel
def rewrite(
    tables: tuple,
    keys: np.ndarray,
    moves: np.ndarray,
    staged: np.ndarray,
    digests: np.ndarray,
    sources: np.ndarray,
    frames: np.ndarray,
) -> bool:
    """Gives the step of keys[n], if it is stored, the leaves in staged[n].

    The rest is as for `rows.commit`. `frames` is scratch space, one for each digest.
    """
    rows, index = Rows(*tables[0]), Index(*tables[1])
    if not lookup.has_room_for(index, sources):
        return False
    # Held meanwhile: a frame that came without a payload may be one that is being replaced.
    lookup.acquire_all(index, digests, sources, frames)
    for number, key in enumerate(keys):
        stream, position = stream_and_position(key, len(rows.cursors))
        if not rows.cursors[stream].oldest <= position < rows.cursors[stream].next:
            continue
        row, given = row_at(rows, stream, position), staged[number]
        for move in moves:
            if move.is_column:
                copy_bytes(row, move.target, given, move.source, move.length)
                continue
            ids = frame_ids(rows, row)
            numbers = int32s_at(address_of(given) + IDS_OFFSET + 4 * move.source, move.length)
            for at, new in enumerate(numbers):
                if ids[move.target + at] >= 0:
                    lookup.release(index, ids[move.target + at])
                ids[move.target + at] = frames[new] if new >= 0 else new
                if new >= 0:
                    lookup.retain(index, frames[new])
    lookup.release_all(index, frames)
    return True
