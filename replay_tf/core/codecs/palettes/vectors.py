"""Looks up 64 of a palette's codes at once, on processors that have AVX-512 VBMI.

Each byte of a value is looked up by itself, in a table of 256 bytes that four registers hold. LLVM
has no portable instruction for that, so other processors look up one code at a time.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from replay_tf.core.codecs.palettes.palette import CODES
from replay_tf.core.jit.vectors import Access

_LANES = 64
_I64 = ir.IntType(64)
_VECTOR = ir.VectorType(ir.IntType(8), _LANES)
_FRAME, _CODES, _ENTRIES = 0, 2, 4  # Where each array and its offset are among the arguments.

_Vectors = list[ir.Value]  # Bytes, as vectors end to end.


@intrinsic(prefer_literal=True)
def look_up(
    _: Any,
    frame: Any,
    to: Any,
    codes: Any,
    at: Any,
    entries: Any,
    first_entry: Any,
    count: Any,
    width: Any,
    tables: Any,
    is_split: Any,
) -> Any:
    """Writes the values of as many of `count` codes as fill whole vectors, and returns how many.

    The codes take their values, of `width` bytes, from each of the `tables` in turn. If `is_split`,
    a value's bytes lie `count` apart. The last three arguments are constants.
    """
    if not isinstance(width, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        features = context.codegen().magic_tuple()[2].split(",")
        if "+avx512vbmi" not in features:
            return _I64(0)
        access = Access(context, builder, signature.args, arguments)
        emitter = _Emitter(builder, access, width.literal_value, tables.literal_value)
        return emitter.loop(arguments[6], is_split.literal_value)

    word = types.int64
    return word(frame, word, codes, word, entries, word, word, width, tables, is_split), emit


class _Emitter:
    """Emits the code of `look_up`."""

    def __init__(self, builder: Any, access: Access, width: int, tables: int) -> None:
        self._builder, self._access, self._width = builder, access, width
        self._tables = [self._byte_tables(table) for table in range(tables)]

    def loop(self, count: Any, is_split: bool) -> Any:
        """Emits the loop over whole blocks of codes, and returns how many codes those are."""
        builder, block = self._builder, _I64(_LANES * len(self._tables))
        blocks = builder.sdiv(count, block)
        with cgutils.for_range(builder, blocks) as loop:
            first = builder.mul(loop.index, block)
            channels = self._bytes_of_values(first)
            if is_split:
                vectors, start, step = channels[0], first, count
            else:
                values = [self._interleaved([[one] for one in own], 1) for own in channels]
                vectors = self._interleaved(values, self._width)
                start, step = builder.mul(first, _I64(self._width)), _I64(_LANES)
            for number, vector in enumerate(vectors):
                to = builder.add(start, builder.mul(step, _I64(number)))
                self._access.store(_FRAME, _LANES, vector, to)
        return builder.mul(blocks, block)

    def _byte_tables(self, table: int) -> list[_Vectors]:
        """Returns, for each byte of a value, that byte of all of one table's entries."""
        entry_bytes = self._width + self._width % 2
        size = CODES * entry_bytes
        entries = self._loaded(_ENTRIES, _I64(table * size), size)
        return [
            self._picked(entries, range(byte, size, entry_bytes)) for byte in range(self._width)
        ]

    def _bytes_of_values(self, first: Any) -> list[_Vectors]:
        """Returns a vector for each table and each byte of a value, from one block of codes."""
        tables = len(self._tables)
        codes = self._loaded(_CODES, first, _LANES * tables)
        channels = []
        for table, byte_tables in enumerate(self._tables):
            (own,) = self._picked(codes, range(table, _LANES * tables, tables))
            channels.append([self._looked_up(own, byte_table) for byte_table in byte_tables])
        return channels

    def _looked_up(self, codes: Any, table: _Vectors) -> Any:
        is_high = self._builder.icmp_signed("<", codes, _VECTOR(None))
        low = self._permuted(table[0], table[1], codes)
        high = self._permuted(table[2], table[3], codes)
        return self._builder.select(is_high, high, low)

    def _interleaved(self, parts: list[_Vectors], piece: int) -> _Vectors:
        """Returns `piece` bytes of each part in turn."""
        if len(parts) == 1:
            return parts[0]
        if len(parts) > 3:  # By halves, which takes fewer instructions.
            half = len(parts) // 2
            halves = [self._interleaved(own, piece) for own in (parts[:half], parts[half:])]
            return self._interleaved(halves, piece * half)
        length = _LANES * len(parts[0])
        order = [
            number * length + start + byte
            for start in range(0, length, piece)
            for number in range(len(parts))
            for byte in range(piece)
        ]
        return self._picked([vector for part in parts for vector in part], order)

    def _picked(self, vectors: _Vectors, order: Sequence[int]) -> _Vectors:
        """Returns these bytes. LLVM's own shuffles of more than two vectors are far slower."""
        picked = []
        for start in range(0, len(order), _LANES):
            wanted = order[start : start + _LANES]
            first, *others = sorted({at // _LANES for at in wanted})
            vector = vectors[first]
            lanes = [at % _LANES for at in wanted]  # Where in `vector` each byte is, once it is.
            for other in others:
                lanes = [
                    _LANES + at % _LANES if at // _LANES == other else lane
                    for at, lane in zip(wanted, lanes)
                ]
                vector = self._permuted(vector, vectors[other], _VECTOR(lanes))
                lanes = list(range(_LANES))
            picked.append(vector)
        return picked

    def _permuted(self, first: Any, second: Any, lanes: Any) -> Any:
        """Picks bytes from two vectors, by the low seven bits of `lanes`."""
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        name = "llvm.x86.avx512.vpermi2var.qi.512"
        permute = cgutils.get_or_insert_function(self._builder.module, kind, name)
        return self._builder.call(permute, [first, lanes, second])

    def _loaded(self, argument: int, start: Any, size: int) -> _Vectors:
        places = (self._builder.add(start, _I64(at)) for at in range(0, size, _LANES))
        return [self._access.load(argument, _LANES, skip=place) for place in places]
