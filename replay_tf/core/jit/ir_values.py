"""Integers and vectors in LLVM's intermediate representation (IR), with Python's operators.

Each operation emits an instruction, and returns a `Value` that stands for its result. A *lane* is
one element of a vector.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from llvmlite import ir
from numba.core import cgutils

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

# Beside a vector, a number stands for itself in every lane, and a list has a number for each lane.
Operand: TypeAlias = "Value | int | list[int]"


def byte_vector(count: int) -> ir.VectorType:
    return ir.VectorType(I8, count)


def interleaved_order(count: int, length: int, piece: int) -> list[int]:
    """Returns the shuffle that takes `piece` lanes in turn from each of `count` inputs.

    The inputs have `length` lanes each, and are numbered end to end.
    """
    return [
        number * length + start + lane
        for start in range(0, length, piece)
        for number in range(count)
        for lane in range(piece)
    ]


class Value:
    """A value that compiled code will compute. `raw` is llvmlite's object for it."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self._builder = builder
        self.raw = raw
        self.type = raw.type

    def _emit(self, instruction: str, *arguments: object) -> "Value":
        return Value(self._builder, getattr(self._builder, instruction)(*arguments))

    def _binary(self, instruction: str, other: Operand) -> "Value":
        return self._emit(instruction, self.raw, self.like(other).raw)

    __add__ = functools.partialmethod(_binary, "add")
    __sub__ = functools.partialmethod(_binary, "sub")
    __mul__ = functools.partialmethod(_binary, "mul")
    __and__ = functools.partialmethod(_binary, "and_")
    __or__ = functools.partialmethod(_binary, "or_")
    __xor__ = functools.partialmethod(_binary, "xor")
    __lshift__ = functools.partialmethod(_binary, "shl")
    __rshift__ = functools.partialmethod(_binary, "lshr")  # It shifts in zeros.
    signed_shift = functools.partialmethod(_binary, "ashr")  # It shifts in copies of the sign.
    signed_divide = functools.partialmethod(_binary, "sdiv")

    def like(self, other: Operand) -> "Value":
        """Returns a constant of this value's type. A `Value` is returned as it is."""
        if isinstance(other, Value):
            return other
        if isinstance(self.type, ir.VectorType) and isinstance(other, int):
            other = [other] * self.type.count
        return Value(self._builder, self.type(other))

    def compare(self, operator: str, other: Operand) -> "Value":
        """Compares as signed numbers, by an operator such as "<". Each lane gives one bit."""
        return self._emit("icmp_signed", operator, self.raw, self.like(other).raw)

    def choose(self, if_true: "Value", if_false: Operand) -> "Value":
        """Picks one of two values by this result of `compare`, lane by lane."""
        return self._emit("select", self.raw, if_true.raw, if_true.like(if_false).raw)

    def convert(self, instruction: str, kind: ir.Type) -> "Value":
        """Converts to another type, by one of LLVM's casts, such as "zext" or "bitcast"."""
        return self._emit(instruction, self.raw, kind)

    def count_ones(self) -> "Value":
        return self._emit("ctpop", self.raw)

    def fields(self) -> list["Value"]:
        """Returns the fields of a tuple."""
        fields = cgutils.unpack_tuple(self._builder, self.raw)
        return [Value(self._builder, field) for field in fields]

    def splat(self, bits: int, vector_bytes: int) -> "Value":
        """Returns a vector that has this integer's low `bits` in every lane."""
        kind = ir.VectorType(ir.IntType(bits), 8 * vector_bytes // bits)
        vector = Value(self._builder, kind(None)).with_lane(0, self.convert("trunc", kind.element))
        return vector.shuffled([0] * kind.count)

    def as_lanes(self, bits: int) -> "Value":
        """Returns the same bytes as a vector whose lanes have so many bits."""
        count = self.type.count * self.type.element.width // bits
        return self.convert("bitcast", ir.VectorType(ir.IntType(bits), count))

    def lane(self, number: int) -> "Value":
        return self._emit("extract_element", self.raw, I64(number))

    def with_lane(self, number: int, value: "Value") -> "Value":
        return self._emit("insert_element", self.raw, value.raw, I64(number))

    def shuffled(self, order: Iterable[int], other: "Value | None" = None) -> "Value":
        """Returns the lanes with these numbers. Those of `other` are numbered after its own."""
        lanes = list(order)
        mask = ir.VectorType(I32, len(lanes))(lanes)
        return self._emit("shuffle_vector", self.raw, (other or self).raw, mask)

    def joined(self, other: "Value") -> "Value":
        """Returns this vector followed by another of its type."""
        return self.shuffled(range(2 * self.type.count), other)

    def looked_up(self, table: Sequence[int]) -> "Value":
        """Replaces each lane by that entry of `table`, which has as many entries as it has lanes.

        LLVM makes one shuffle of this, if the processor has a suitable one.
        """
        entries = found = self.like(list(table))
        for number in range(len(table)):
            entry = self._emit("extract_element", entries.raw, self.lane(number).raw)
            found = found.with_lane(number, entry)
        return found
