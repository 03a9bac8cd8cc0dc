"""Line tables, which let an interleaver read most of a frame straight from a dictionary.

A frame's line table has an int64 for each LINE bytes of it: the address that the line's offset in
the frame counts from. Its last entry is for the bytes after the last whole line, even if there are
none. Where an interleaver takes a frame's address, it gets the table's address, negated.
"""

from numba import types

from replay_tf.core.jit.decorators import also_in_kernels
from replay_tf.core.jit.intrinsics import Emitter, Int, Memory, intrinsic
from replay_tf.core.jit.ir_values import I64, Value
from replay_tf.core.jit.vectors import LINE, SLACK

_PAIR = types.UniTuple(types.int64, 2)


@also_in_kernels
def table_bytes(frame_bytes: int) -> int:
    """Returns the room that a frame's table needs, with SLACK bytes of padding."""
    return 8 * (frame_bytes // LINE + 1) + SLACK


@intrinsic(returns=lambda frames, count: types.UniTuple(_PAIR, count.literal_value))
def tables_of(code: Emitter, frames: Memory, count: int) -> Value:
    """Returns, for each of an interleaver's frames, its table's address and a mask for its lines.

    A frame that lies in one place has a mask of 0, and its own entry in `frames` for a table.
    """
    pairs = []
    for number in range(count):
        address = frames.load(number, I64)
        own_entry = frames.pointer(number, I64).convert("ptrtoint", I64)
        table = address.compare("<", 0).choose(code.integer(0) - address, own_entry)
        # In a shift of 63, LLVM would see a condition, and copy the interleaver for each case.
        pairs.append(code.tuple_of([table, address.signed_shift(62)]))
    return code.tuple_of(pairs)


@intrinsic(returns=lambda tables, line: types.UniTuple(types.int64, len(tables)))
def entries_for(code: Emitter, tables: Value, line: Int) -> Value:
    """Returns each frame's entry for this line, given what `tables_of` returned."""
    entries = []
    for pair in tables.fields():
        table, mask = pair.fields()
        first = table.convert("inttoptr", I64.as_pointer())
        entry = code.builder.gep(first.raw, [(line & mask).raw])
        entries.append(code.value(code.builder.load(entry)))
    return code.tuple_of(entries)
