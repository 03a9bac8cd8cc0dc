"""The constants and records that `Layout` shares with the kernels that read its rows."""

from replay_tf.core.jit.decorators import record

IDS_OFFSET = 1  # A row starts with a byte of flags, and then has an int32 frame id for each slot.
STRING = -1  # A string has this in place of a frame's size. Its payload gives its length.

# One leaf's first slot, its number of slots, the bytes of a slice, and the most slices of a frame.
SLOT_RANGE = record(first="i8", count="i8", size="i8", most_channels="i8")
# A copy of a leaf from one row to another. It counts in bytes for a column, and otherwise in slots.
MOVE = record(source="i8", target="i8", length="i8", is_column="i8")
