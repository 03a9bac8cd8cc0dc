"""Line tables, which let a interleaver read most of a frame straight from a dictionary.

A frame's line table has an int64 for each LINE bytes of it: the address that the line's offset in
the frame counts from. Its last entry is for the bytes after the last whole line, even if there are
none. Where a interleaver takes a frame's address, it gets the table's address, negated.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from replay_tf.core.jit.decorators import also_in_kernels
from replay_tf.core.jit.vectors import LINE, SLACK

_I64 = ir.IntType(64)


@also_in_kernels
def table_bytes(frame_bytes: int) -> int:
    """The room that a frame's table needs, with its SLACK spare bytes."""
    return 8 * (frame_bytes // LINE + 1) + SLACK


@intrinsic(prefer_literal=True)
def tables_of(_: Any, frames: Any, count: Any) -> Any:
    """For each of a interleaver's frames, its table's address and a mask for the numbers of its lines.

    A frame that lies in one place has a mask of 0, and its own entry in `frames` for a table.
    """
    pair = types.UniTuple(types.int64, 2)
    kind = types.UniTuple(pair, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data, pairs = context.make_array(frames)(context, builder, arguments[0]).data, []
        for number in range(len(kind)):
            entry = builder.gep(data, [_I64(number)])
            address = builder.load(entry)
            has_table = builder.icmp_signed("<", address, _I64(0))
            table = builder.select(has_table, builder.neg(address), builder.ptrtoint(entry, _I64))
            # In a shift of 63, LLVM would see a condition, and copy the interleaver for each case.
            mask = builder.ashr(address, _I64(62))
            pairs.append(context.make_tuple(builder, pair, [table, mask]))
        return context.make_tuple(builder, kind, pairs)

    return kind(frames, count), emit


@intrinsic
def payload_refs_of(_: Any, tables: Any, line: Any) -> Any:
    """Each frame's entry for this line, given what `tables_of` returned."""
    kind = types.UniTuple(types.int64, len(tables))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        payload_refs = []
        for pair in cgutils.unpack_tuple(builder, arguments[0]):
            table, mask = cgutils.unpack_tuple(builder, pair)
            entries = builder.inttoptr(table, _I64.as_pointer())
            payload_refs.append(
                builder.load(builder.gep(entries, [builder.and_(arguments[1], mask)]))
            )
        return context.make_tuple(builder, kind, payload_refs)

    return kind(tables, types.int64), emit
