"""What `Layout` and the kernels that read its rows agree on."""

from replay_tf.core.jit.decorators import record

IDS_OFFSET = 1  # A row starts with a byte of flags, and then has a frame id for each slot.
STRING = -1  # As a frame's size: it is a string, whose payload says how long it is.

# A leaf's slots, the size of a slice, and how many may be joined.
SLOT_RANGE = record(first="i8", count="i8", size="i8", most_channels="i8")
# Where a leaf is in one row, and where in another: in bytes for a column, and else in slots.
MOVE = record(source="i8", target="i8", length="i8", is_column="i8")
