"""The buffers that a batch is drawn from: one alone, or those of a mixture."""

from typing import NamedTuple

import numpy as np
from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import record
from replay_tf.core.jit.structs import Struct

MEMBER = record(
    gate="i8",  # The address of its GATE.
    limiter="i8",  # The address of its BUFFER_LIMITER, or 0.
    beta="f8",
    has_share="i8",
    share_end="f8",  # Its share of a batch, together with those of the buffers before it.
    # The rest is for the draw that is under way.
    count="i8",
    starts="i8",  # How many starts it can draw from.
    table="i8",  # The addresses of its table of starts, and of that one's `find`.
    find="i8",
)
BATCH = record(
    batches_drawn="i8",
    blocked="i8",  # The buffer that held up the latest draw, and how many items it was asked for.
    items="i8",
)


class Members(NamedTuple):
    """Whoever holds all the gates may read and change it."""

    gates: np.ndarray  # int64: the address of each GATE, once.
    buffers: np.ndarray  # MEMBER [buffer]
    batch: np.ndarray  # BATCH [1]
    is_mixture: bool  # Its keys are made as if each buffer were a stream, and its keys positions.


MEMBERS = Struct(Members(np.zeros(0, np.int64), np.zeros(0, MEMBER), np.zeros(1, BATCH), False))
members_at = MEMBERS.reader()

# What `draw` returns. With all but the first, it has drawn nothing, and names a buffer.
DRAWN, ENDED, NEEDS_TABLES, NO_STARTS, HELD_BACK = range(5)
# As `draw` in `sampling/draws.py`, and `update` in `sampling/priorities.py`.
DRAWERS = Callbacks(types.int64(*[types.int64] * 4, types.boolean))
UPDATERS = Callbacks(types.boolean(types.int64, types.int64[::1], types.float64[::1]))
