"""Vector code that packs and unpacks 32 pixels at once, without a branch.

A pixel's *residual* is its value minus a prediction. A *block* is 8 consecutive pixels, and a
*group* is four blocks. Each block has a *mode*, which picks its prediction: `origins[mode]` is how
many bytes from the block the predicting pixels lie. In each channel, a block also has a *width*:
the bits that each of its residuals takes, which is 0, or from 2 to 8.

A packed group starts with a uint16 for each channel, which has a nibble for each block. Three of
its bits are a code for the width, and the top one is a bit of the block's mode. Then, channel by
channel, each block's 8 residuals follow, in as many bytes as its width.

Where an int64 holds all of a group's widths or codes, their nibbles are in that same order.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir
from numba import types

from replay_tf.core.jit.intrinsics import Emitter, Int, Memory, intrinsic
from replay_tf.core.jit.ir_values import I8, I32, I64, Value, byte_vector, interleaved_order
from replay_tf.core.jit.vectors import LANES, LINE

BLOCKS = 4
MOST_MODES = 8


class PixelKind(NamedTuple):
    """How an image's channels lie. The two bytes of a 16-bit number count as two channels."""

    name: str  # Snapshots keep it, in the codec's name.
    planes: int
    pixel_bytes: int  # In one plane.

    @property
    def channels(self) -> int:
        return self.planes * self.pixel_bytes


# Kernels can take only numbers as constants, so a `kind` is an index into this.
KINDS = (
    PixelKind("grey", planes=1, pixel_bytes=1),
    PixelKind("16-bit", planes=1, pixel_bytes=2),
    PixelKind("rgb", planes=1, pixel_bytes=3),
    PixelKind("rgba", planes=1, pixel_bytes=4),
    PixelKind("rgb planes", planes=3, pixel_bytes=1),
)
GREY, SIXTEEN_BIT, RGB, RGBA, RGB_PLANES = range(len(KINDS))

_EVERY_NIBBLE = 0x1111111111111111
_EVERY_BYTE = 0x0101010101010101
_WIDTHS = (0, 2, 3, 4, 5, 6, 7, 8) * 2  # The width that each value of a header's nibble gives.
_SCALE_TABLES = (  # The `_Scale` of each of those.
    [8 - width for width in _WIDTHS],
    [((1 << width) - 1) * 0x01010101 for width in _WIDTHS],
    [(1 << width >> 1) * 0x01010101 for width in _WIDTHS],
)


class _Scale(NamedTuple):
    """What it takes to pack each block's residuals, as vectors with 64 bits for each block."""

    unused_bits: Value  # 8 minus the width, in both 32-bit lanes.
    mask: Value  # As many low bits as the width, in every byte.
    bias: Value  # Half of the width's range, in every byte. It makes a residual unsigned.

    def gaps(self) -> list[tuple[int, Value]]:
        """Returns each size of lane in bits, with how many of them its residuals leave unused."""
        gap = self.unused_bits
        return [(8, gap), (16, gap + gap), (32, gap.as_lanes(64) >> 30)]


@intrinsic(returns=types.int64)
def measure(
    code: Emitter, kind: int, frame: Memory, at: Int, plane_bytes: Int, origins: Memory, modes: Int
) -> Value:
    """Returns the widths of the group at `at`, given a nibble of `modes` for each block."""
    group = _Group(code, kind, frame.at(at), plane_bytes, origins)
    return _widths(group.residuals(modes))


@intrinsic(returns=types.int64)
def pack(
    code: Emitter,
    kind: int,
    frame: Memory,
    at: Int,
    plane_bytes: Int,
    origins: Memory,
    modes: Int,
    payload: Memory,
    to: Int,
) -> Value:
    """Packs the group at `at` and returns its packed length. It may touch 8 bytes more."""
    group = _Group(code, kind, frame.at(at), plane_bytes, origins)
    residuals = group.residuals(modes)
    packed = payload.at(to)
    widths = _widths(residuals)
    header = widths - _nonzero_nibbles(widths)
    for bit in range(min(len(residuals), 3)):
        header |= (modes >> bit & 0x1111) << (16 * bit + 3)
    packed.store(0, header)
    starts, length = _block_starts(widths, len(residuals))
    for channel, residual in enumerate(residuals):
        blocks = _squeezed(residual, _scale_of(widths, channel))
        for block, start in enumerate(starts[channel]):
            packed.store(start, blocks.lane(block))
    return length


@intrinsic(returns=types.int64)
def unpack(
    code: Emitter,
    kind: int,
    frame: Memory,
    at: Int,
    plane_bytes: Int,
    origins: Memory,
    mode_mask: Int,
    payload: Memory,
    read: Int,
) -> Value:
    """Decodes the group at `at` and returns its packed length.

    `mode_mask` is -1, or 0 to have every block use mode 0, whatever the payload says.
    """
    group = _Group(code, kind, frame.at(at), plane_bytes, origins)
    channels = KINDS[kind].channels
    packed = payload.at(read)
    header = packed.load(0, I64)
    mode_bits = header & (mode_mask & int("8888" * min(channels, 3), 16))
    # The product brings each block's three bits together in one nibble.
    modes = mode_bits * (1 << 30 | 1 << 15 | 1) >> 33
    width_codes = header & int("7777" * channels, 16)
    unpacker = _unpack_by_pairs if code.has_feature("avx512vbmi2") else _unpack_by_blocks
    residuals, length = unpacker(packed, width_codes, channels)
    group.restore(residuals, modes)
    return length


class _Group:
    """Turns the group that starts at `pixels` into a vector of residuals a channel, and back."""

    def __init__(
        self, code: Emitter, kind: int, pixels: Memory, plane_bytes: Value, origins: Memory
    ) -> None:
        self._code = code
        self._pixels = pixels
        self._origins = origins
        self._is_16_bit = kind == SIXTEEN_BIT
        self._lane_bits = 16 if self._is_16_bit else 8
        _, planes, self._pixel_bytes = KINDS[kind]
        # A group fills `pixel_bytes` vectors of each plane. This is where each vector lies.
        self._offsets = [
            plane_bytes * plane + LANES * vector
            for plane in range(planes)
            for vector in range(self._pixel_bytes)
        ]

    def residuals(self, modes: Value) -> list[Value]:
        bits, step = self._lane_bits, self._pixel_bytes
        vectors = [
            self._pixels.load(offset, byte_vector(LANES)).as_lanes(bits) - guess.as_lanes(bits)
            for offset, guess in zip(self._offsets, self._predictions(modes))
        ]
        if self._is_16_bit:  # This leaves the high byte of a small negative number 0.
            vectors = [((vector + 0x80) ^ 0x80).as_lanes(8) for vector in vectors]
        if step > 1:  # It separates the channels.
            joined = _joined(vectors)
            vectors = [joined.shuffled(range(first, step * LANES, step)) for first in range(step)]
        return _combined_with_green(vectors, operator.sub)

    def restore(self, residuals: list[Value], modes: Value) -> None:
        """Undoes `residuals`, and stores the pixels."""
        vectors = _combined_with_green(residuals, operator.add)
        if self._pixel_bytes > 1:
            joined = _joined(vectors)
            order = interleaved_order(len(vectors), LANES, piece=1)
            vectors = [
                joined.shuffled(order[at : at + LANES]) for at in range(0, len(order), LANES)
            ]
        if self._is_16_bit:
            vectors = [(vector.as_lanes(16) ^ 0x80) - 0x80 for vector in vectors]
        for offset, vector, guess in zip(self._offsets, vectors, self._predictions(modes)):
            self._pixels.store(offset, vector + guess.as_lanes(self._lane_bits))

    def _predictions(self, modes: Value) -> list[Value]:
        """Returns the prediction of each vector. That of 16-bit pixels has three terms."""
        if not self._is_16_bit:
            return self._term(modes, 0)
        terms = zip(*(self._term(modes, term) for term in range(3)))
        return [a.as_lanes(16) + b.as_lanes(16) - c.as_lanes(16) for a, b, c in terms]

    def _term(self, modes: Value, term: int) -> list[Value]:
        """Loads each block's pixels from origins[term * MOST_MODES + mode]."""
        address = self._pixels.pointer(0, I8).convert("ptrtoint", I64)
        origins = [
            self._origins.load((modes >> 4 * block & 7) + term * MOST_MODES, I64)
            for block in range(BLOCKS)
        ]
        vectors = []
        for number, offset in enumerate(self._offsets):
            # A vector is four words, and a block is `pixel_bytes` of a plane's words.
            first_word = number % self._pixel_bytes * 4
            blocks = [(first_word + word) // self._pixel_bytes for word in range(4)]
            vector = self._load_words(origins[blocks[0]] + address + offset)
            for block in range(blocks[0] + 1, blocks[-1] + 1):
                order = [word if blocks[word] < block else 4 + word for word in range(4)]
                vector = vector.shuffled(order, self._load_words(origins[block] + address + offset))
            vectors.append(vector)
        return vectors

    def _load_words(self, address: Value) -> Value:
        """Loads four words. They may lie in the dictionary, so no bounds check applies."""
        kind = ir.VectorType(I64, 4)
        pointer = address.convert("inttoptr", kind.as_pointer())
        return self._code.value(self._code.builder.load(pointer.raw, align=1, typ=kind))


def _joined(vectors: list[Value]) -> Value:
    """Returns two to four vectors end to end, padded to four."""
    a, b, c, d = (vectors * 2)[:4]
    return a.joined(b).joined(c.joined(d))


def _combined_with_green(
    channels: list[Value], combine: Callable[[Value, Value], Value]
) -> list[Value]:
    """Subtracts green from red and blue, which mostly move with it, or adds it back."""
    if len(channels) < 3:
        return channels
    red, green, blue, *alpha = channels
    return [combine(red, green), green, combine(blue, green), *alpha]


def _widths(residuals: list[Value]) -> Value:
    """Returns the least widths that hold each channel's residuals."""
    used_bits = residuals[0].as_lanes(64).like(0)  # It has 16 bits for each block and channel.
    for channel, residual in enumerate(residuals):
        # Zigzag coding makes small negative numbers small. A block's 8 bytes are then ORed.
        bits = ((residual + residual) ^ residual.signed_shift(7)).as_lanes(64)
        for shift in (32, 16, 8):
            bits |= bits >> shift
        used_bits |= (bits & 0xFF) << 16 * channel
    used_bits = used_bits.as_lanes(16)
    widths = used_bits.like(0)
    for bound in (1, 1, 4, 8, 16, 32, 64, 128):  # A comparison that holds extends to -1.
        widths -= used_bits.compare(">=", bound).convert("sext", widths.type)
    nibbles = widths.as_lanes(64) << [4 * block for block in range(BLOCKS)]
    return functools.reduce(operator.or_, map(nibbles.lane, range(BLOCKS)))


def _nonzero_nibbles(nibbles: Value) -> Value:
    """Turns each nibble from 1 to 8 into 1. A width is that much more than its code."""
    return (nibbles + 7 * _EVERY_NIBBLE) >> 3 & _EVERY_NIBBLE


def _block_starts(widths: Value, channels: int) -> tuple[list[list[Value]], Value]:
    """Returns where each channel's blocks start in a packed group, and the group's length."""
    header_bytes = 2 * channels
    # Each byte has the widths of a pair of blocks. One product gives the running sums of all.
    seconds = widths >> 4 & _EVERY_BYTE * 15
    pair_ends = ((widths & _EVERY_BYTE * 15) + seconds + header_bytes) * _EVERY_BYTE
    in_pair = [pair_ends << 8 | header_bytes, pair_ends - seconds]  # The starts of its two blocks.
    starts = [
        [in_pair[block % 2] >> (16 * channel + block // 2 * 8) & 0xFF for block in range(BLOCKS)]
        for channel in range(channels)
    ]
    return starts, pair_ends >> 56


def _scale_of(widths: Value, channel: int) -> _Scale:
    shifts = [16 * (channel % 2) + 4 * (lane // 2) for lane in range(2 * BLOCKS)]
    width = (widths >> 32 * (channel // 2)).splat(32, LANES) >> shifts & 15
    ones = width.like(0x01010101)
    mask = ((ones << width) - ones).as_lanes(8)
    return _Scale(width.like(8) - width, mask, mask - (mask >> 1))


def _with_odd_lanes(even: Value, odd: Value, bits: int) -> Value:
    """Returns a vector whose lanes of so many bits come from two others in turn."""
    count = even.as_lanes(bits).type.count
    order = [count + lane if lane % 2 else lane for lane in range(count)]
    return even.as_lanes(bits).shuffled(order, odd.as_lanes(bits))


def _squeezed(residuals: Value, scale: _Scale) -> Value:
    """Returns a word for each block, with its 8 residuals side by side in the low bits."""
    words = (residuals + scale.bias) & scale.mask
    for bits, gap in scale.gaps():  # Every odd lane moves down to meet its neighbour.
        shifted_bits = max(2 * bits, 32)
        odd = _with_odd_lanes(words.like(0), words, bits).as_lanes(shifted_bits)
        words = (words.as_lanes(shifted_bits) ^ odd) | odd >> gap
    return words


def _spread(words: Value, scale: _Scale) -> Value:
    """Undoes `_squeezed`, which gives each residual a byte of its own."""
    for bits, gap in reversed(scale.gaps()):
        words = _with_odd_lanes(words, words.as_lanes(max(2 * bits, 32)) << gap, bits)
    return (words & scale.mask) - scale.bias


def _unpack_by_blocks(packed: Memory, codes: Value, channels: int) -> tuple[list[Value], Value]:
    """Returns a group's residuals and packed length. It takes a load for each block."""
    widths = codes + _nonzero_nibbles(codes)
    starts, length = _block_starts(widths, channels)
    residuals = []
    for channel in range(channels):
        words = codes.splat(64, LANES)  # Every lane of this is replaced.
        for block, start in enumerate(starts[channel]):
            words = words.with_lane(block, packed.load(start, I64))
        residuals.append(_spread(words, _scale_of(widths, channel)))
    return residuals, length


def _unpack_by_pairs(packed: Memory, codes: Value, channels: int) -> tuple[list[Value], Value]:
    """Returns a group's residuals and packed length. It takes one load for two channels."""
    residuals = []
    length = codes.like(2 * channels)
    for first in range(0, channels, 2):
        nibbles = packed.load(2 * first, I32).splat(32, LINE)
        nibbles = nibbles >> [4 * (lane // 2) for lane in range(4 * BLOCKS)] & 15
        unused_bits, mask, bias = map(nibbles.looked_up, _SCALE_TABLES)
        scale = _Scale(unused_bits, mask.as_lanes(8), bias.as_lanes(8))
        is_stored = (scale.mask & [1 << lane % 8 for lane in range(LINE)]).compare("!=", 0)
        # This load puts consecutive bytes in the lanes that are stored. The others may hold
        # anything but zeros, with which AMD's processors wait for what the register last held.
        pointer = packed.pointer(length, byte_vector(LINE)).convert("bitcast", I8.as_pointer())
        name = f"llvm.masked.expandload.v{LINE}i8"
        words = packed.code.call(name, byte_vector(LINE), pointer, is_stored, nibbles.as_lanes(8))
        pair = _spread(words, scale)
        residuals += [pair.shuffled(range(LANES)), pair.shuffled(range(LANES, LINE))]
        length += _total_width(codes >> 16 * first & 0xFFFFFFFF)
    return residuals[:channels], length


def _total_width(codes: Value) -> Value:
    """Sums the widths of eight codes. The next group waits for this, and a product is slower."""
    ones, twos, fours = ((codes & 0x11111111 << bit).count_ones() << bit for bit in range(3))
    nonzero = ((codes + 0x77777777) & 0x88888888).count_ones()
    return (ones + twos) + (fours + nonzero)
