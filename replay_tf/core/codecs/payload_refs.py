"""How kernels refer to a frame's payload, and to the codec that decodes it."""

from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import record

# Where a frame's payload is, and its codec's number. With no payload, all three are 0.
PAYLOAD_REF = record(address="i8", length="i4", codec="i4")
# The first two are addresses, or 0.
CODEC = record(decoder="i8", dictionary="i8", spills="i8", users="i8", peak_users="i8")
RAW = 0  # The number of the codec whose payload is the frame.
JOINED = -3  # As a frame id, or a payload's address: this slice is in the frame of the slot before.

# As `read_ahead` in `frames/disk/mapping.py`, whose state starts with that function's address.
READERS_AHEAD = Callbacks(types.void(*[types.int64] * 5))
