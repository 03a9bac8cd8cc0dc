"""How kernels refer to a frame's payload, and to the codec that decodes it."""

from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import record
from replay_tf.core.jit.vectors import BYTES

# A payload ref says where a frame's payload is, and gives its codec's number in a list of codecs.
# Padding has no payload, so all three fields are 0.
PAYLOAD_REF = record(address="i8", length="i4", codec="i4")
RAW = 0  # The number of the codec whose payload is the frame itself.
JOINED = -3  # As a frame id or a payload's address, it says that the previous slot's frame goes on.
UNDECODABLE = -1  # A sample's payload ref gets this for its length if the decoder fails on it.

# A codec table has one of these for each codec's number.
CODEC = record(
    decoder="i8",  # The address of the compiled `Codec.decode`, or 0.
    dictionary="i8",  # `Codec.dictionary_address`
    spills="i8",  # `Codec.spills`, as 0 or 1.
    users="i8",  # How many stored frames have this codec.
    peak_users="i8",
)
DECODERS = Callbacks(types.void(BYTES, BYTES, BYTES, types.int64))  # The type of `Codec.decode`.

# A payload has three bytes for an offset in its dictionary, and seven bits for a frame's number.
MAX_DICTIONARY_BYTES = 1 << 24
MAX_REFERENCES = 128

# The type of `read_ahead` in `frames/disk/mapping.py`, whose state starts with its own address.
READERS_AHEAD = Callbacks(types.void(*[types.int64] * 5))
