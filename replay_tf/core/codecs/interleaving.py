"""Vector code that interleaves frames and deals them out, compiled for each shape of stack.

It works in blocks: the fewest pieces of each frame that fill whole vectors. The last block of a
frame overlaps the one before it, so nothing outside the frames and the stack is read or written.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from replay_tf.core.codecs import line_tables
from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import Kernel, nogil_kernel
from replay_tf.core.jit.vectors import (
    BYTES,
    IS_CHECKED,
    LANES,
    LINE,
    has_feature,
    store_past_cache,
)

# Takes a stack to fill, its frames' addresses, and the size of each. Where `takes_line_tables`, a
# frame may be given by its line table instead (see `line_tables.py`).
INTERLEAVERS = Callbacks(types.void(BYTES, types.int64[::1], types.int64))

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_HALF = LANES // 2  # A processor's quick shuffles move no byte from one half to the other.
_MOST_SHUFFLES = 1024  # In a block. More would take too long to compile.

_Byte = tuple[int, int]  # Which input a byte comes from, and where it lies in that input's block.
_Load = Callable[[int, int, int], Any]  # Emits a load from an input, at an offset, of a width.


def interleaver(count: int, size: int, piece: int, is_streamed: bool = False) -> int:
    """The address of one of the INTERLEAVERS, or 0 if vectors do not suit such a stack.

    Streamed stacks lie end to end from an aligned address, and may be written past the cache.
    """
    if not _suits(count, size, piece):
        return 0
    make = _line_interleaver if takes_line_tables(count, size, piece) else _interleaver
    return INTERLEAVERS.address_of(make(count, piece, is_streamed and count * size % _HALF == 0))


def takes_line_tables(count: int, size: int, piece: int) -> bool:
    """Whether such a stack has a interleaver that reads line tables."""
    return count in (2, 4) and piece < LANES and LANES % piece == 0 and size >= LINE


def splitter(count: int, size: int, piece: int) -> Kernel | None:
    """A kernel `split(stacks, frames, size)`, if vectors suit such stacks."""
    return _splitter(count, piece) if _suits(count, size, piece) else None


def _suits(count: int, size: int, piece: int) -> bool:
    block = math.lcm(piece, LANES)
    is_small = piece < LANES and count * count * block // LANES <= _MOST_SHUFFLES
    return count > 1 and size >= block and is_small


@functools.cache
def _interleaver(count: int, piece: int, is_streamed: bool) -> Kernel:
    block = math.lcm(piece, LANES)

    def interleave(stack: Any, frames: Any, size: int) -> None:
        payload_refs = _addresses(frames, count)
        for at in range(0, size - block, block):
            _interleave_block(stack, at * count, payload_refs, at, size, piece, is_streamed)
        _interleave_block(
            stack, (size - block) * count, payload_refs, size - block, size, piece, is_streamed
        )

    interleave.__qualname__ = f"interleave_{count}_by_{piece}" + "_streamed" * is_streamed
    return interleave


@functools.cache
def _line_interleaver(count: int, piece: int, is_streamed: bool) -> Kernel:
    def interleave(stack: Any, frames: Any, size: int) -> None:
        tables, whole_lines = line_tables.tables_of(frames, count), size // LINE
        # The frames' last LINE bytes are interleaved first. Their source is right only for those that
        # follow the last whole line, and that line then overwrites the others.
        at, payload_refs = size - LINE, line_tables.payload_refs_of(tables, whole_lines)
        _interleave_line(stack, at * count, payload_refs, at, size, piece, is_streamed)
        for line in range(whole_lines):
            at, payload_refs = line * LINE, line_tables.payload_refs_of(tables, line)
            _interleave_line(stack, at * count, payload_refs, at, size, piece, is_streamed)

    interleave.__qualname__ = f"interleave_lines_{count}_by_{piece}" + "_streamed" * is_streamed
    return interleave


@functools.cache
def _splitter(count: int, piece: int) -> Kernel:
    block = math.lcm(piece, LANES)

    def split(stacks: Any, frames: Any, size: int) -> None:
        for start in range(0, len(stacks), count * size):
            for step in range(0, size, block):
                at = min(step, size - block)
                _split_block(frames, start + at, stacks, start + at * count, size, count, piece)

    split.__qualname__ = f"split_{count}_by_{piece}"
    return nogil_kernel(split)


@intrinsic(prefer_literal=True)
def _addresses(_: Any, array: Any, count: Any) -> Any:
    """As a tuple, which stays in registers: any store might have changed the array."""
    kind = types.UniTuple(types.int64, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        values = [builder.load(builder.gep(data, [_I64(at)])) for at in range(len(kind))]
        return context.make_tuple(builder, kind, values)

    return kind(array, count), emit


@intrinsic(prefer_literal=True)
def _interleave_line(
    _: Any, stack: Any, to: Any, frames: Any, at: Any, size: Any, piece: Any, is_streamed: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        output, inputs = _blocks(context, builder, arguments, is_streamed.literal_value)
        if has_feature(context, "avx512bw"):
            lines = [block.load(0, LINE) for block in inputs]
            for number, line in enumerate(_zipped_lines(builder, lines, piece.literal_value)):
                output.store(number * LINE, line)
        else:
            for first in range(0, LINE, LANES):
                vectors = [block.load(first, LANES) for block in inputs]
                output.store(first * len(inputs), _zipped(builder, vectors, piece.literal_value))

    return types.void(
        stack, types.int64, frames, types.int64, types.int64, piece, is_streamed
    ), emit


@intrinsic(prefer_literal=True)
def _interleave_block(
    _: Any, stack: Any, to: Any, frames: Any, at: Any, size: Any, piece: Any, is_streamed: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        output, inputs = _blocks(context, builder, arguments, is_streamed.literal_value)
        order = _interleaved_order(len(inputs), piece.literal_value)
        length = len(order) // len(inputs)
        if _is_even(len(inputs), piece.literal_value):
            vectors = [block.load(0, LANES) for block in inputs]
            output.store(0, _zipped(builder, vectors, piece.literal_value))
        elif len(inputs) <= 4 and has_feature(context, "avx512vbmi"):
            for first in range(0, len(order), LINE):
                output.store(first, _permuted(builder, inputs, order[first : first + LINE], length))
        else:
            output.fill(inputs, length, order)

    return types.void(
        stack, types.int64, frames, types.int64, types.int64, piece, is_streamed
    ), emit


@intrinsic(prefer_literal=True)
def _split_block(
    _: Any, frames: Any, to: Any, stack: Any, at: Any, size: Any, count: Any, piece: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        interleaved = _Block.in_array(context, builder, *arguments[2:4])
        order = _interleaved_order(count.literal_value, piece.literal_value)
        is_even = _is_even(count.literal_value, piece.literal_value)
        whole = interleaved.load(0, len(order)) if is_even else None
        for frame in range(count.literal_value):
            start = builder.add(arguments[1], builder.mul(arguments[4], _I64(frame)))
            output = _Block.in_array(context, builder, arguments[0], start)
            own = [place for place, (owner, _) in enumerate(order) if owner == frame]
            if is_even:
                output.store(0, _shuffled(builder, whole, whole, own))
            else:
                output.fill([interleaved], len(order), [(0, place) for place in own])

    return types.void(frames, types.int64, stack, types.int64, types.int64, count, piece), emit


class _Block:
    """Emits the accesses to a block, which is at `start` in `size` bytes of `data`."""

    def __init__(self, context: Any, builder: Any, data: Any, start: Any, size: Any) -> None:
        self._context, self._builder = context, builder
        self._data, self._start, self._size = data, start, size

    @classmethod
    def in_array(cls, context: Any, builder: Any, value: Any, start: Any) -> "_Block":
        array = context.make_array(BYTES)(context, builder, value)
        return cls(context, builder, array.data, start, array.nitems)

    def load(self, offset: int, width: int) -> Any:
        kind = ir.VectorType(_I8, width)
        return self._builder.load(self._pointer(offset, kind), align=1, typ=kind)

    def store(self, offset: int, vector: Any) -> None:
        self._builder.store(vector, self._pointer(offset, vector.type), align=1)

    def fill(self, inputs: list["_Block"], length: int, order: list[_Byte]) -> None:
        """With these bytes of other blocks, each of `length`."""
        load = functools.cache(lambda source, at, width: inputs[source].load(at, width))
        for first in range(0, len(order), LANES):
            self.store(first, _gathered(self._builder, load, order[first : first + LANES], length))

    def _pointer(self, offset: int, kind: Any) -> Any:
        builder = self._builder
        at = builder.add(self._start, _I64(offset))
        if IS_CHECKED:
            for index in (at, builder.add(at, _I64(kind.count - 1))):
                cgutils.do_boundscheck(self._context, builder, index, self._size)
        return builder.bitcast(builder.gep(self._data, [at]), kind.as_pointer())


class _StreamedBlock(_Block):
    def store(self, offset: int, vector: Any) -> None:
        # As words, or LLVM joins the shuffle and the store into a store of its own.
        builder, count = self._builder, vector.type.count // 8
        words = builder.bitcast(vector, ir.VectorType(_I64, count))
        for at in range(0, count, _HALF // 8):
            part = _shuffled(builder, words, words, range(at, at + _HALF // 8))
            half = builder.bitcast(part, ir.VectorType(_I8, _HALF))
            store_past_cache(builder, half, self._pointer(offset + 8 * at, half.type))


def _blocks(
    context: Any, builder: Any, arguments: Any, is_streamed: bool
) -> tuple[_Block, list[_Block]]:
    """The stack's block and the frames', for arguments that begin (stack, to, frames, at, size)."""
    stack, to, frames, at, size = arguments[:5]
    output = (_StreamedBlock if is_streamed else _Block).in_array(context, builder, stack, to)
    inputs = [
        _Block(context, builder, builder.inttoptr(address, _I8.as_pointer()), at, size)
        for address in cgutils.unpack_tuple(builder, frames)
    ]
    return output, inputs


def _shuffled(builder: Any, first: Any, second: Any, order: Iterable[int]) -> Any:
    lanes = list(order)
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def _is_even(count: int, piece: int) -> bool:
    """Whether LLVM knows a shorter way than `_gathered`, given the whole shuffle at once."""
    return (count in (2, 4) and LANES % piece == 0) or (count, piece) == (3, 1)


def _zipped(builder: Any, vectors: list, piece: int) -> Any:
    """One vector of the pieces of up to four, in turn."""
    a, b, c, d = (vectors * 2)[:4]
    low, high = (_shuffled(builder, *pair, range(2 * LANES)) for pair in ((a, b), (c, d)))
    order = (frame * LANES + at for frame, at in _interleaved_order(len(vectors), piece))
    return _shuffled(builder, low, high, order)


def _zipped_lines(builder: Any, lines: Sequence[ir.Value], piece: int) -> list[ir.Value]:
    """The pieces of two or four lines in turn, as that many lines."""
    if len(lines) == 4:
        halves = [_zipped_lines(builder, pair, piece) for pair in (lines[:2], lines[2:])]
        return [line for pair in zip(*halves) for line in _zipped_lines(builder, pair, 2 * piece)]
    order = [
        frame * LINE + start + byte
        for start in range(0, LINE, piece)
        for frame in range(2)
        for byte in range(piece)
    ]
    return [_shuffled(builder, lines[0], lines[1], order[at : at + LINE]) for at in (0, LINE)]


def _interleaved_order(count: int, piece: int) -> list[_Byte]:
    return [
        (frame, start + byte)
        for start in range(0, math.lcm(piece, LANES), piece)
        for frame in range(count)
        for byte in range(piece)
    ]


def _permuted(builder: Any, inputs: list[_Block], wanted: Sequence[_Byte], limit: int) -> Any:
    """Up to a LINE of bytes from up to four blocks, for a processor that shuffles two lines freely.

    The two lines hold a window of each block, which ends by `limit`.
    """
    width = LINE if len(inputs) == 2 else LANES
    starts = [limit - width] * len(inputs)
    for source, offset in wanted:
        starts[source] = min(starts[source], offset)
    lines = windows = [block.load(start, width) for block, start in zip(inputs, starts)]
    if width < LINE:
        pairs = windows[:2], (windows[2], windows[-1])
        lines = [_shuffled(builder, first, second, range(LINE)) for first, second in pairs]
    order = [source * width + offset - starts[source] for source, offset in wanted]
    return _shuffled(builder, lines[0], lines[1], order)


def _windows(wanted: Sequence[_Byte], limit: int) -> list[_Byte]:
    """The starts of the fewest half vectors that hold these bytes, and end by `limit`."""
    starts: list[_Byte] = []
    for source, offset in sorted(wanted):
        if not starts or starts[-1][0] != source or offset >= starts[-1][1] + _HALF:
            starts.append((source, min(offset, limit - _HALF)))
    return starts


def _gathered(builder: Any, load: _Load, wanted: Sequence[_Byte], limit: int) -> Any:
    """A vector of these bytes. Each load is shuffled into place among zeros, and all are merged."""
    low, high = _windows(wanted[:_HALF], limit), _windows(wanted[_HALF:], limit)
    if len(shared := _windows(wanted, limit)) <= max(len(low), len(high)):
        low = high = shared  # Then one instruction loads both halves.
    merged = zeros = ir.Constant(ir.VectorType(_I8, LANES), None)
    for turn in range(max(len(low), len(high))):
        windows = [half[min(turn, len(half) - 1)] for half in (low, high)]
        halves = [load(source, start, _HALF) for source, start in windows]
        order = []
        for lane, (source, offset) in enumerate(wanted):
            held, start = windows[lane // _HALF]
            is_held = source == held and 0 <= offset - start < _HALF
            order.append(lane - lane % _HALF + offset - start if is_held else LANES + lane)
        both = _shuffled(builder, halves[0], halves[1], range(LANES))
        merged = builder.or_(merged, _shuffled(builder, both, zeros, order))
    return merged
