"""Writes new fields into stored rows."""

import numpy as np

from replay_tf.core.frames import index_kernels
from replay_tf.core.frames.index_kernels import Index
from replay_tf.core.jit.decorators import kernel
from replay_tf.core.jit.vectors import address_of, copy_bytes, int32s_at
from replay_tf.core.spec.row_format import IDS_OFFSET
from replay_tf.core.steps.blocks import Rows, row_at
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.core.steps.rows import frame_ids


@kernel
def rewrite(
    tables: tuple,
    keys: np.ndarray,
    moves: np.ndarray,
    staged: np.ndarray,
    digests: np.ndarray,
    payload_refs: np.ndarray,
    frames: np.ndarray,
) -> bool:
    """Gives the step of keys[n], if it is stored, the leaves in staged[n].

    The rest is as for `rows.commit`. `frames` is scratch space, one for each digest.
    """
    rows, index = Rows(*tables[0]), Index(*tables[1])
    if not index_kernels.has_room_for(index, payload_refs):
        return False
    # Held meanwhile: a frame that came without a payload may be one that is being replaced.
    index_kernels.acquire_all(index, digests, payload_refs, frames)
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
                    index_kernels.release(index, ids[move.target + at])
                ids[move.target + at] = frames[new] if new >= 0 else new
                if new >= 0:
                    index_kernels.retain(index, frames[new])
    index_kernels.release_all(index, frames)
    return True
