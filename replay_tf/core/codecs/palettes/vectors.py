"""Looks up 64 of a palette's codes at once, on processors that have AVX-512 VBMI.

Each byte of a value is looked up by itself, in a table of 256 bytes that four registers hold. LLVM
has no portable instruction for that, so other processors look up one code at a time.
"""

from collections.abc import Sequence

from numba import types
from numba.core import cgutils

from replay_tf.core.codecs.palettes.palette import CODES
from replay_tf.core.jit.intrinsics import Emitter, Int, Memory, intrinsic
from replay_tf.core.jit.ir_values import Value, byte_vector, interleaved_order

_LANES = 64
_VECTOR = byte_vector(_LANES)

_Vectors = list[Value]  # A sequence of bytes, as vectors end to end.


@intrinsic(returns=types.int64)
def look_up(
    code: Emitter,
    frame: Memory,
    to: Int,
    codes: Memory,
    at: Int,
    entries: Memory,
    first_entry: Int,
    count: Int,
    width: int,
    tables: int,
    is_split: bool,
) -> Value:
    """Writes the values of as many of `count` codes as fill whole vectors, and returns how many.

    The codes take their values, of `width` bytes, from each of the `tables` in turn. If `is_split`,
    a value's bytes are written `count` apart.
    """
    if not code.has_feature("avx512vbmi"):
        return code.integer(0)
    palette = [_byte_tables(entries.at(first_entry), table, width) for table in range(tables)]
    block = _LANES * tables
    blocks = count.signed_divide(block)
    with cgutils.for_range(code.builder, blocks.raw) as loop:
        first = code.value(loop.index) * block
        channels = _bytes_of_values(code, _load(codes.at(at + first), block), palette)
        if is_split:
            for plane, vector in enumerate(channels[0]):
                frame.store(to + first + count * plane, vector)
        else:
            values = [_interleaved(code, [[byte] for byte in own], 1) for own in channels]
            for number, vector in enumerate(_interleaved(code, values, width)):
                frame.store(to + first * width + _LANES * number, vector)
    return blocks * block


def _load(memory: Memory, size: int) -> _Vectors:
    return [memory.load(at, _VECTOR) for at in range(0, size, _LANES)]


def _byte_tables(entries: Memory, table: int, width: int) -> list[_Vectors]:
    """Returns, for each byte of a value, that byte of all of one table's entries."""
    entry_bytes = width + width % 2
    size = CODES * entry_bytes
    vectors = _load(entries.at(table * size), size)
    return [_picked(entries.code, vectors, range(byte, size, entry_bytes)) for byte in range(width)]


def _bytes_of_values(
    code: Emitter, codes: _Vectors, palette: list[list[_Vectors]]
) -> list[_Vectors]:
    """Returns a vector for each table and each byte of a value, from one block of codes."""
    channels = []
    for table, byte_tables in enumerate(palette):
        (own,) = _picked(code, codes, range(table, _LANES * len(palette), len(palette)))
        channels.append([_looked_up(code, own, byte_table) for byte_table in byte_tables])
    return channels


def _looked_up(code: Emitter, codes: Value, table: _Vectors) -> Value:
    """Returns the entry for each code in a table of 256 bytes."""
    low = _permuted(code, table[0], table[1], codes)
    high = _permuted(code, table[2], table[3], codes)
    return codes.compare("<", 0).choose(high, low)


def _interleaved(code: Emitter, parts: list[_Vectors], piece: int) -> _Vectors:
    """Returns `piece` bytes of each part in turn."""
    if len(parts) == 1:
        return parts[0]
    if len(parts) > 3:  # To go by halves takes fewer instructions.
        half = len(parts) // 2
        halves = [_interleaved(code, own, piece) for own in (parts[:half], parts[half:])]
        return _interleaved(code, halves, piece * half)
    order = interleaved_order(len(parts), _LANES * len(parts[0]), piece)
    return _picked(code, [vector for part in parts for vector in part], order)


def _picked(code: Emitter, vectors: _Vectors, order: Sequence[int]) -> _Vectors:
    """Returns these bytes. LLVM's own shuffles of more than two vectors are far slower."""
    picked = []
    for start in range(0, len(order), _LANES):
        wanted = order[start : start + _LANES]
        first, *others = sorted({at // _LANES for at in wanted})
        vector = vectors[first]
        lanes = [at % _LANES for at in wanted]  # Where in `vector` each byte is, once it is there.
        for other in others:
            lanes = [
                _LANES + at % _LANES if at // _LANES == other else lane
                for at, lane in zip(wanted, lanes)
            ]
            vector = _permuted(code, vector, vectors[other], vector.like(lanes))
            lanes = list(range(_LANES))
        picked.append(vector)
    return picked


def _permuted(code: Emitter, first: Value, second: Value, lanes: Value) -> Value:
    """Picks bytes from two vectors, by the low seven bits of `lanes`."""
    return code.call("llvm.x86.avx512.vpermi2var.qi.512", _VECTOR, first, lanes, second)
