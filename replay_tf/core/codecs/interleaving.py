"""Vector code that interleaves frames into a stack or splits one, compiled for each shape.

`stacks.py` says what `depth`, `size` and `piece` are. This code works in *blocks*: the fewest
pieces of each frame that fill whole vectors. The last block of a frame overlaps the one before it,
so nothing outside the frames and the stack is read or written.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numba import types

from replay_tf.core.codecs import line_tables
from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import Kernel, nogil_kernel, specialized
from replay_tf.core.jit.intrinsics import Emitter, Int, Memory, intrinsic
from replay_tf.core.jit.ir_values import I8, I64, Value, byte_vector, interleaved_order
from replay_tf.core.jit.vectors import BYTES, LANES, LINE

# An interleaver takes a stack to fill, its frames' addresses, and the size of each. Where
# `takes_line_tables`, a frame may be given by its line table instead (see `line_tables.py`).
INTERLEAVERS = Callbacks(types.void(BYTES, types.int64[::1], types.int64))

_HALF = LANES // 2  # A processor's quick shuffles move no byte between the halves of a vector.
_MOST_SHUFFLES = 1024  # A block with more would take too long to compile.


class _Byte(NamedTuple):
    """Where a byte of the output comes from."""

    block: int  # The number of an input's block.
    offset: int


def interleaver(depth: int, size: int, piece: int, is_streamed: bool = False) -> int:
    """Returns the address of one of the INTERLEAVERS, or 0 if vectors do not suit such a stack.

    Streamed stacks lie end to end from an aligned address, and may be written past the cache.
    """
    if not vectors_suit(depth, size, piece):
        return 0
    make = _line_interleaver if takes_line_tables(depth, size, piece) else _block_interleaver
    return INTERLEAVERS.address_of(make(depth, piece, is_streamed and depth * size % _HALF == 0))


def takes_line_tables(depth: int, size: int, piece: int) -> bool:
    """Returns whether such a stack has an interleaver that reads line tables."""
    return depth in (2, 4) and piece < LANES and LANES % piece == 0 and size >= LINE


def vectors_suit(depth: int, size: int, piece: int) -> bool:
    """Returns whether such a stack can be split and interleaved by the code in this module."""
    block = math.lcm(piece, LANES)
    is_small = piece < LANES and depth * depth * block // LANES <= _MOST_SHUFFLES
    return depth > 1 and size >= block and is_small


@functools.cache
def _block_interleaver(depth: int, piece: int, is_streamed: bool) -> Kernel:
    block = math.lcm(piece, LANES)

    def interleave(stack: np.ndarray, frames: np.ndarray, size: int) -> None:
        addresses = _as_tuple(frames, depth)
        for at in range(0, size - block, block):
            _interleave_block(stack, addresses, at, size, piece, is_streamed)
        _interleave_block(stack, addresses, size - block, size, piece, is_streamed)

    return specialized(interleave, depth, piece, is_streamed)


@functools.cache
def _line_interleaver(depth: int, piece: int, is_streamed: bool) -> Kernel:
    def interleave(stack: np.ndarray, frames: np.ndarray, size: int) -> None:
        tables = line_tables.tables_of(frames, depth)
        whole_lines = size // LINE
        # The frames' last LINE bytes go first. The tables' last entries are right only for the
        # bytes that follow the last whole line, and that line then overwrites the others.
        addresses = line_tables.entries_for(tables, whole_lines)
        _interleave_line(stack, addresses, size - LINE, size, piece, is_streamed)
        for line in range(whole_lines):
            addresses = line_tables.entries_for(tables, line)
            _interleave_line(stack, addresses, line * LINE, size, piece, is_streamed)

    return specialized(interleave, depth, piece, is_streamed)


@functools.cache
def splitter(depth: int, piece: int) -> Kernel:
    """Returns a kernel `split(stacks, frames, size)`, for stacks that vectors suit."""
    block = math.lcm(piece, LANES)

    def split(stacks: np.ndarray, frames: np.ndarray, size: int) -> None:
        for start in range(0, len(stacks), depth * size):
            for step in range(0, size, block):
                at = min(step, size - block)
                _split_block(frames, start + at, stacks, start + at * depth, size, depth, piece)

    return nogil_kernel(specialized(split, depth, piece))


@intrinsic(returns=lambda words, count: types.UniTuple(types.int64, count.literal_value))
def _as_tuple(code: Emitter, words: Memory, count: int) -> Value:
    """Returns an array's first words. They stay in registers, as no store can change a tuple."""
    return code.tuple_of([words.load(number, I64) for number in range(count)])


@intrinsic()
def _interleave_line(
    code: Emitter, stack: Memory, frames: Value, at: Int, size: Int, piece: int, is_streamed: bool
) -> None:
    """Interleaves LINE bytes from offset `at` of each of a tuple of addresses."""
    inputs = _blocks_at(code, frames, at, size)
    output = stack.at(at * len(inputs))
    if code.has_feature("avx512bw"):
        lines = [block.load(0, byte_vector(LINE)) for block in inputs]
        for number, line in enumerate(_zipped_lines(lines, piece)):
            _store(output, number * LINE, line, is_streamed)
    else:
        for first in range(0, LINE, LANES):
            _store(output, first * len(inputs), _zipped(inputs, first, piece), is_streamed)


@intrinsic()
def _interleave_block(
    code: Emitter, stack: Memory, frames: Value, at: Int, size: Int, piece: int, is_streamed: bool
) -> None:
    """Interleaves the block at offset `at` of each of a tuple of addresses."""
    inputs = _blocks_at(code, frames, at, size)
    output = stack.at(at * len(inputs))
    length = math.lcm(piece, LANES)
    wanted = [_Byte(*divmod(at, length)) for at in interleaved_order(len(inputs), length, piece)]
    if _is_one_shuffle(len(inputs), piece):
        _store(output, 0, _zipped(inputs, 0, piece), is_streamed)
    elif len(inputs) <= 4 and code.has_feature("avx512vbmi"):
        for to in range(0, len(wanted), LINE):
            _store(output, to, _permuted(inputs, length, wanted[to : to + LINE]), is_streamed)
    else:
        for to, vector in _gathered_vectors(inputs, length, wanted):
            _store(output, to, vector, is_streamed)


@intrinsic()
def _split_block(
    code: Emitter,
    frames: Memory,
    to: Int,
    stack: Memory,
    at: Int,
    size: Int,
    depth: int,
    piece: int,
) -> None:
    """Splits the block at offset `at` of a stack among frames that lie `size` bytes apart."""
    length = math.lcm(piece, LANES)
    order = interleaved_order(depth, length, piece)
    block = stack.at(at)
    whole = block.load(0, byte_vector(len(order))) if _is_one_shuffle(depth, piece) else None
    for frame in range(depth):
        output = frames.at(to + size * frame)
        own = [offset for offset, origin in enumerate(order) if origin // length == frame]
        if whole:
            output.store(0, whole.shuffled(own))
        else:
            wanted = [_Byte(0, offset) for offset in own]
            for first, vector in _gathered_vectors([block], len(order), wanted):
                output.store(first, vector)


def _blocks_at(code: Emitter, addresses: Value, at: Value, size: Value) -> list[Memory]:
    """Returns the frames of `size` bytes at a tuple of addresses, each from offset `at` on."""
    pointers = (address.convert("inttoptr", I8.as_pointer()) for address in addresses.fields())
    return [Memory(code, pointer, size, start=at) for pointer in pointers]


def _store(output: Memory, to: int, vector: Value, is_streamed: bool) -> None:
    if is_streamed:
        words = vector.as_lanes(64)  # With bytes, LLVM would merge the shuffle and the store.
        for at in range(0, vector.type.count, _HALF):
            half = words.shuffled(range(at // 8, (at + _HALF) // 8))
            output.store_past_cache(to + at, half.as_lanes(8))
    else:
        output.store(to, vector)


def _is_one_shuffle(depth: int, piece: int) -> bool:
    """Returns whether LLVM finds a shorter way than `_gathered`, given a block's whole shuffle."""
    return (depth in (2, 4) and LANES % piece == 0) or (depth, piece) == (3, 1)


def _zipped(inputs: list[Memory], at: int, piece: int) -> Value:
    """Interleaves LANES bytes of each of up to four inputs into one long vector."""
    vectors = [block.load(at, byte_vector(LANES)) for block in inputs]
    a, b, c, d = (vectors * 2)[:4]
    return a.joined(b).shuffled(interleaved_order(len(inputs), LANES, piece), c.joined(d))


def _zipped_lines(lines: Sequence[Value], piece: int) -> list[Value]:
    """Interleaves two or four vectors of LINE bytes into as many others."""
    if len(lines) == 4:
        halves = [_zipped_lines(pair, piece) for pair in (lines[:2], lines[2:])]
        return [line for pair in zip(*halves) for line in _zipped_lines(pair, 2 * piece)]
    order = interleaved_order(2, LINE, piece)
    return [lines[0].shuffled(order[at : at + LINE], lines[1]) for at in (0, LINE)]


def _permuted(inputs: list[Memory], length: int, wanted: Sequence[_Byte]) -> Value:
    """Picks up to LINE bytes from up to four blocks, for a processor that shuffles lines freely.

    It loads a window of each block, whose `length` it stays within. Together they fill two lines.
    """
    width = LINE if len(inputs) == 2 else LANES
    starts = [length - width] * len(inputs)
    for block, offset in wanted:
        starts[block] = min(starts[block], offset)
    lines = windows = [one.load(start, byte_vector(width)) for one, start in zip(inputs, starts)]
    if width < LINE:
        lines = [windows[0].joined(windows[1]), windows[2].joined(windows[-1])]
    order = [block * width + offset - starts[block] for block, offset in wanted]
    return lines[0].shuffled(order, lines[1])


def _gathered_vectors(
    inputs: list[Memory], length: int, wanted: list[_Byte]
) -> Iterator[tuple[int, Value]]:
    """Yields the wanted bytes of any blocks of `length` as vectors, each after its offset."""

    @functools.cache
    def load_half(start: _Byte) -> Value:
        return inputs[start.block].load(start.offset, byte_vector(_HALF))

    for first in range(0, len(wanted), LANES):
        yield first, _gathered(load_half, length, wanted[first : first + LANES])


def _gathered(load_half: Callable[[_Byte], Value], length: int, wanted: list[_Byte]) -> Value:
    """Returns a vector of bytes. It shuffles each load into place among zeros, and ORs them."""
    low, high = _windows(wanted[:_HALF], length), _windows(wanted[_HALF:], length)
    shared = _windows(wanted, length)
    if len(shared) <= max(len(low), len(high)):
        low = high = shared  # Then one instruction loads both halves.
    parts = []
    for turn in range(max(len(low), len(high))):
        windows = [half[min(turn, len(half) - 1)] for half in (low, high)]
        order = []
        for lane, (block, offset) in enumerate(wanted):
            half = lane // _HALF
            in_window = offset - windows[half].offset
            is_loaded = block == windows[half].block and 0 <= in_window < _HALF
            order.append(half * _HALF + in_window if is_loaded else LANES + lane)
        loaded = load_half(windows[0]).joined(load_half(windows[1]))
        parts.append(loaded.shuffled(order, loaded.like(0)))
    return functools.reduce(operator.or_, parts)


def _windows(wanted: Sequence[_Byte], length: int) -> list[_Byte]:
    """Returns the starts of the fewest half vectors that hold these bytes and end by `length`."""
    starts: list[_Byte] = []
    for block, offset in sorted(wanted):
        if not starts or starts[-1].block != block or offset >= starts[-1].offset + _HALF:
            starts.append(_Byte(block, min(offset, length - _HALF)))
    return starts
