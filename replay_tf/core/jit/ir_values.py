"""Integers and vectors in LLVM's IR, with Python's operators, for writing vector code."""

import functools
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from replay_tf.core.jit.vectors import LANES

_I64 = ir.IntType(64)


class Value:
    """An integer or a vector in LLVM's IR, with Python's operators."""

    def __init__(self, builder: Any, value: Any) -> None:
        self._builder, self.value = builder, value

    def _like(self, other: Any) -> Any:
        if isinstance(other, Value):
            return other.value
        is_splat = isinstance(self.value.type, ir.VectorType) and isinstance(other, int)
        return self.value.type([other] * self.value.type.count if is_splat else other)

    def _made(self, instruction: str, *arguments: Any) -> "Value":
        return Value(self._builder, getattr(self._builder, instruction)(*arguments))

    def _binary(self, instruction: str, other: Any) -> "Value":
        return self._made(instruction, self.value, self._like(other))

    __add__ = functools.partialmethod(_binary, "add")
    __sub__ = functools.partialmethod(_binary, "sub")
    __and__ = functools.partialmethod(_binary, "and_")
    __or__ = functools.partialmethod(_binary, "or_")
    __lshift__ = functools.partialmethod(_binary, "shl")
    __rshift__ = functools.partialmethod(_binary, "lshr")
    __mul__ = functools.partialmethod(_binary, "mul")
    __xor__ = functools.partialmethod(_binary, "xor")
    signed_shift = functools.partialmethod(_binary, "ashr")

    def constant(self, number: Any) -> "Value":
        return Value(self._builder, self._like(number))

    def lanes(self, bits: int) -> "Value":
        """The same bytes, as numbers of this size."""
        kind = self.value.type
        count = kind.count * kind.element.width // bits
        return self._made("bitcast", self.value, ir.VectorType(ir.IntType(bits), count))

    def splat(self, bits: int, vector_bytes: int = LANES) -> "Value":
        kind = ir.VectorType(ir.IntType(bits), 8 * vector_bytes // bits)
        low = self._builder.trunc(self.value, kind.element)
        return self._made("insert_element", kind(None), low, _I64(0)).picked([0] * kind.count)

    def picked(self, order: Any, other: "Value | None" = None) -> "Value":
        """These lanes, counting on through `other`."""
        order = ir.VectorType(ir.IntType(32), len(order))(list(order))
        return self._made("shuffle_vector", self.value, (other or self).value, order)

    def blended(self, other: "Value", bits: int, first: int, stop: int, period: int) -> "Value":
        """With the lanes from `first` to `stop` of every `period` taken from `other`."""
        count = self.lanes(bits).value.type.count
        order = [at + count * (first <= at % period < stop) for at in range(count)]
        return self.lanes(bits).picked(order, other.lanes(bits))

    def looked_up(self, table: Sequence[int]) -> "Value":
        """With each lane replaced by that entry of `table`, which has as many as there are lanes.

        LLVM makes one shuffle of this, if the processor has a suitable one.
        """
        entries = found = self.constant(list(table))
        for number in range(len(table)):
            entry = self._builder.extract_element(entries.value, self.lane(number).value)
            found = found.with_lane(number, entry)
        return found

    def count_ones(self) -> "Value":
        return self._made("ctpop", self.value)

    def lane(self, number: int) -> "Value":
        return self._made("extract_element", self.value, _I64(number))

    def with_lane(self, number: int, value: Any) -> "Value":
        return self._made("insert_element", self.value, value, _I64(number))

    def at_least(self, bound: int) -> "Value":
        """-1 in the lanes that are, and 0 in the others."""
        passed = self._builder.icmp_signed(">=", self.value, self._like(bound))
        return self._made("sext", passed, self.value.type)
