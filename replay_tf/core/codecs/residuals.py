"""Codes 32 pixels at once, as what is left of them after a prediction. Every step is branch-free.

A group is four blocks of 8 pixels. It starts with a uint16 for each channel, which has a nibble for
each block: three bits of width, and one bit of the block's mode. Then, channel by channel, each
block's 8 residuals follow in as many bytes as each has bits. The widths are 0, and 2 to 8.

A mode picks the block's prediction: `origins[mode]` is its distance from the pixels, in bytes.
"""

import functools
import operator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from replay_tf.core.jit.ir_values import Value
from replay_tf.core.jit.vectors import LANES, LINE, Access, has_feature

BLOCKS, MOST_MODES = 4, 8


class Pixels(NamedTuple):
    """How an image's channels lie. The two bytes of a 16-bit number count as two channels."""

    name: str
    planes: int
    unit: int  # Bytes of a pixel in one plane.

    @property
    def channels(self) -> int:
        return self.planes * self.unit


KINDS = (
    Pixels("grey", 1, 1),
    Pixels("16-bit", 1, 2),  # Predicted as a + b - c, whose origins are MOST_MODES apart.
    Pixels("rgb", 1, 3),
    Pixels("rgba", 1, 4),
    Pixels("rgb planes", 3, 1),
)
GREY, WORDS, RGB, RGBA, RGB_PLANES = range(len(KINDS))

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_LOW_BITS, _EVERY_BYTE = 0x1111111111111111, 0x0101010101010101
_WIDTHS = (0, 2, 3, 4, 5, 6, 7, 8) * 2  # For each value of a block's nibble.
_SCALE_TABLES = (  # What `_scales` computes, for each of those.
    [8 - width for width in _WIDTHS],
    [((1 << width) - 1) * 0x01010101 for width in _WIDTHS],
    [(1 << width >> 1) * 0x01010101 for width in _WIDTHS],
)


def _joined(vectors: list[Value]) -> Value:
    """Two to four vectors end to end, padded to four."""
    a, b, c, d = (*vectors, *vectors)[:4]
    return a.picked(range(2 * LANES), b).picked(range(4 * LANES), c.picked(range(2 * LANES), d))


class _Group:
    """Emits an intrinsic whose arguments begin (kind, frame, at, plane_bytes, origins)."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._builder, self._kind = builder, signature.args[0].literal_value
        self._pixels = KINDS[self._kind]
        self._can_expand = has_feature(context, "avx512vbmi2")
        self._access = Access(context, builder, signature.args, arguments)
        self._origins = context.make_array(signature.args[4])(context, builder, arguments[4]).data
        self.arguments = [Value(builder, argument) for argument in arguments]
        plane_bytes, pixels = self.arguments[3], self._pixels
        self._parts = [  # Where each vector of the group lies, and which of a plane's it is.
            (plane_bytes * plane + LANES * part, part)
            for plane in range(pixels.planes)
            for part in range(pixels.unit)
        ]

    def residuals(self, modes: Value) -> list[Value]:
        """Channel by channel."""
        bits, unit = 16 if self._kind == WORDS else 8, self._pixels.unit
        vectors = [
            (self._load(1, LANES, skip).lanes(bits) - guess.lanes(bits))
            for (skip, _), guess in zip(self._parts, self._predictions(modes))
        ]
        if self._kind == WORDS:  # So that a small negative number leaves the high byte 0.
            vectors = [((vector + 0x80) ^ 0x80).lanes(8) for vector in vectors]
        if unit > 1:
            interleaved = _joined(vectors)
            vectors = [interleaved.picked(range(at, unit * LANES, unit)) for at in range(unit)]
        return self._against_green(vectors, operator.sub)

    def restore(self, residuals: list[Value], modes: Value) -> None:
        bits, unit = 16 if self._kind == WORDS else 8, self._pixels.unit
        vectors = self._against_green(residuals, operator.add)
        if unit > 1:
            vectors = _interleaved(vectors)
        if self._kind == WORDS:
            vectors = [(vector.lanes(16) ^ 0x80) - 0x80 for vector in vectors]
        for (skip, _), vector, guess in zip(self._parts, vectors, self._predictions(modes)):
            self._access.store(1, LANES, (vector + guess.lanes(bits)).value, skip.value)

    def widths(self, residuals: list[Value]) -> Value:
        """A nibble for each channel and block."""
        folded = residuals[0].lanes(64).constant(0)
        for channel, residual in enumerate(residuals):
            bits = ((residual + residual) ^ residual.signed_shift(7)).lanes(64)
            for shift in (32, 16, 8):
                bits = bits | bits >> shift
            folded = folded | (bits & 0xFF) << 16 * channel
        folded = folded.lanes(16)
        widths = folded.constant(0)
        for bound in (1, 1, 4, 8, 16, 32, 64, 128):
            widths = widths - folded.at_least(bound)
        widths = widths.lanes(64) << [4 * block for block in range(BLOCKS)]
        return functools.reduce(operator.or_, map(widths.lane, range(BLOCKS)))

    def pack(self, argument: int, residuals: list[Value], modes: Value) -> Value:
        """Returns how many bytes that took."""
        widths = self.widths(residuals)
        header = widths - _are_positive(widths)
        for bit in range(min(len(residuals), 3)):
            header = header | (modes >> bit & 0x1111) << 16 * bit + 3
        self._access.store(argument, 8, header.value)
        starts, end = self._starts(widths)
        for channel, residual in enumerate(residuals):
            gap, mask, middle = _scales(widths, channel)
            words = (residual + middle) & mask
            for bits, shift in ((8, gap), (16, gap + gap), (32, gap.lanes(64) >> 30)):
                wide = max(2 * bits, 32)
                high = words.lanes(8).constant(0).blended(words, bits, 1, 2, 2).lanes(wide)
                words = (words.lanes(wide) ^ high) | high >> shift
            for block, start in enumerate(starts[channel]):
                self._access.store(argument, 8, words.lane(block).value, start.value)
        return end

    def unpack(self, argument: int, mode_mask: Value) -> tuple[list[Value], Value, Value]:
        """The residuals, the modes, and how many bytes they took."""
        header, channels = self._load(argument, 8, kind=_I64), self._pixels.channels
        mode_bits = header & (mode_mask & int("8888" * min(channels, 3), 16))
        modes = mode_bits * (1 << 30 | 1 << 15 | 1) >> 33  # Each block's three meet in one nibble.
        unpack = self._unpack_pairs if self._can_expand else self._unpack_blocks
        residuals, length = unpack(argument, header & int("7777" * channels, 16))
        return residuals, modes, length

    def _unpack_blocks(self, argument: int, codes: Value) -> tuple[list[Value], Value]:
        """Takes one channel at a time, with a load for each block."""
        widths = codes + _are_positive(codes)
        (starts, end), residuals = self._starts(widths), []
        for channel in range(self._pixels.channels):
            words = codes.splat(64)
            for block, start in enumerate(starts[channel]):
                words = words.with_lane(block, self._load(argument, 8, start, _I64).value)
            residuals.append(_spread(words, *_scales(widths, channel)))
        return residuals, end

    def _unpack_pairs(self, argument: int, codes: Value) -> tuple[list[Value], Value]:
        """Takes two channels at a time, with one load that deals their bytes out to the blocks."""
        channels, residuals = self._pixels.channels, []
        end = codes.constant(2 * channels)
        for first in range(0, channels, 2):
            nibbles = self._load(argument, 4, codes.constant(2 * first), _I32).splat(32, LINE)
            nibbles = nibbles >> [4 * (lane // 2) for lane in range(4 * BLOCKS)] & 15
            gap, mask, middle = map(nibbles.looked_up, _SCALE_TABLES)
            mask, middle = mask.lanes(8), middle.lanes(8)
            is_stored = mask & [1 << lane % 8 for lane in range(LINE)]
            pair = _spread(
                self._load_expanded(argument, end, is_stored, nibbles), gap, mask, middle
            )
            residuals += [pair.picked(range(LANES)), pair.picked(range(LANES, LINE))]
            end = end + _total_width(codes >> 16 * first & 0xFFFFFFFF)
        return residuals[:channels], end

    def _load_expanded(self, argument: int, skip: Value, is_wanted: Value, rest: Value) -> Value:
        """Puts consecutive bytes in the lanes where `is_wanted` is not 0. `rest` fills the others.

        With zeros for `rest`, AMD's processors wait for whatever the register last held.
        """
        builder, kind = self._builder, is_wanted.value.type
        pointer = self._access.pointer(argument, kind.element, kind.count, skip.value)
        wanted = builder.icmp_unsigned("!=", is_wanted.value, kind(None))
        signature = ir.FunctionType(kind, [pointer.type, wanted.type, kind])
        name = f"llvm.masked.expandload.v{kind.count}i8"
        load = cgutils.get_or_insert_function(builder.module, signature, name)
        return Value(builder, builder.call(load, [pointer, wanted, rest.lanes(8).value]))

    def _load(self, argument: int, width: int, skip: Any = None, kind: Any = None) -> Value:
        return Value(self._builder, self._access.load(argument, width, kind, skip and skip.value))

    def _predictions(self, modes: Value) -> list[Value]:
        if self._kind != WORDS:
            return self._term(modes, 0)
        terms = zip(*(self._term(modes, term) for term in range(3)))
        return [a.lanes(16) + b.lanes(16) - c.lanes(16) for a, b, c in terms]

    def _term(self, modes: Value, term: int) -> list[Value]:
        """An origin may lie in the dictionary, so these loads are not checked against the frame."""
        builder, unit, vectors = self._builder, self._pixels.unit, []
        pixels = builder.ptrtoint(self._access.pointer(1, ir.IntType(8), 1), _I64)
        numbers = [(modes >> 4 * block & 7) + term * MOST_MODES for block in range(BLOCKS)]
        origins = [builder.load(builder.gep(self._origins, [one.value])) for one in numbers]
        kind = ir.VectorType(_I64, BLOCKS)
        for skip, part in self._parts:
            vector: Any = None
            for block, origin in enumerate(origins):
                first = block * unit - part * BLOCKS  # In 8-byte lanes.
                if -unit < first < BLOCKS:
                    address = Value(builder, origin) + Value(builder, pixels) + skip
                    pointer = builder.inttoptr(address.value, kind.as_pointer())
                    loaded = Value(builder, builder.load(pointer, align=1, typ=kind))
                    vector = vector.blended(loaded, 64, first, BLOCKS, BLOCKS) if vector else loaded
            vectors.append(vector)
        return vectors

    def _against_green(self, channels: list[Value], combine: Any) -> list[Value]:
        """Red and blue mostly move with green."""
        if len(channels) < 3:
            return channels
        red, green, blue, *rest = channels
        return [combine(red, green), green, combine(blue, green), *rest]

    def _starts(self, widths: Value) -> tuple[list[list[Value]], Value]:
        """Of each channel's blocks, and the end of the last. One product sums them all."""
        channels, nibbles = self._pixels.channels, _EVERY_BYTE * 15
        odd = widths >> 4 & nibbles
        ends = ((widths & nibbles) + odd + 2 * channels) * _EVERY_BYTE
        firsts = ends << 8 | 2 * channels, ends - odd
        starts = [
            [firsts[block % 2] >> 16 * channel + block // 2 * 8 & 0xFF for block in range(BLOCKS)]
            for channel in range(channels)
        ]
        return starts, ends >> 56


def _interleaved(channels: list[Value]) -> list[Value]:
    unit, joined = len(channels), _joined(channels)
    order = [channel * LANES + pixel for pixel in range(LANES) for channel in range(unit)]
    return [joined.picked(order[at : at + LANES]) for at in range(0, unit * LANES, LANES)]


def _are_positive(nibbles: Value) -> Value:
    """For nibbles up to 8."""
    return nibbles + 7 * _LOW_BITS >> 3 & _LOW_BITS


def _total_width(codes: Value) -> Value:
    """Of up to eight blocks. The next group waits for it, and it comes sooner than a product."""
    ones, twos, fours = ((codes & 0x11111111 << bit).count_ones() << bit for bit in range(3))
    return (ones + twos) + (fours + (codes + 0x77777777 & 0x88888888).count_ones())


def _spread(words: Value, gap: Value, mask: Value, middle: Value) -> Value:
    """Gives each of the 8 residuals that are packed in a word its own byte."""
    for bits, shift in ((32, gap.lanes(64) >> 30), (16, gap + gap), (8, gap)):
        words = words.blended(words.lanes(max(2 * bits, 32)) << shift, bits, 1, 2, 2)
    return (words & mask) - middle


def _scales(widths: Value, channel: int) -> tuple[Value, Value, Value]:
    """For a channel's blocks: 8 less the width, twice each; and the bytes' mask and mid-range."""
    shifts = [16 * (channel % 2) + 4 * (lane // 2) for lane in range(2 * BLOCKS)]
    width = (widths >> 32 * (channel // 2)).splat(32) >> shifts & 15
    ones = width.constant(_EVERY_BYTE >> 32)
    mask = ((ones << width) - ones).lanes(8)
    return width.constant(8) - width, mask, mask - (mask >> 1)


def _signature(kind: Any, frame: Any, origins: Any, *more: Any) -> Any:
    if isinstance(kind, types.IntegerLiteral):
        return types.int64(kind, frame, types.int64, types.int64, origins, types.int64, *more)
    return None


@intrinsic(prefer_literal=True)
def measure(_: Any, kind: Any, frame: Any, at: Any, plane: Any, origins: Any, modes: Any) -> Any:
    """With a nibble of `modes` for each block: a nibble of width for each channel and block."""

    def emit(*context: Any) -> Any:
        group = _Group(*context)
        return group.widths(group.residuals(group.arguments[5])).value

    return _signature(kind, frame, origins), emit


@intrinsic(prefer_literal=True)
def pack(
    _: Any, kind: Any, frame: Any, at: Any, plane: Any, origins: Any, modes: Any, out: Any, to: Any
) -> Any:
    """Writes a group and returns its length. It may touch 8 bytes more."""

    def emit(*context: Any) -> Any:
        group = _Group(*context)
        return group.pack(6, group.residuals(group.arguments[5]), group.arguments[5]).value

    return _signature(kind, frame, origins, out, types.int64), emit


@intrinsic(prefer_literal=True)
def unpack(
    _: Any,
    kind: Any,
    frame: Any,
    at: Any,
    plane: Any,
    origins: Any,
    mask: Any,
    data: Any,
    read: Any,
) -> Any:
    """Decodes a group and returns its length. `mask` is -1, or 0 to take every mode for 0."""

    def emit(*context: Any) -> Any:
        group = _Group(*context)
        residuals, modes, length = group.unpack(6, group.arguments[5])
        group.restore(residuals, modes)
        return length.value

    return _signature(kind, frame, origins, data, types.int64), emit
