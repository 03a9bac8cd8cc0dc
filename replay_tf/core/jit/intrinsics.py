"""Intrinsics: functions for kernels that emit their own LLVM code, for what Python cannot say."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import signature as signature_of
from numba.np.arrayobj import populate_array

from replay_tf.core.jit.ir_values import I32, I64, Operand, Value

Int = Annotated[Value, types.int64]  # Marks an argument that is converted to an int64.


@dataclasses.dataclass
class Emitter:
    """Emits the code of one call of an intrinsic, whose arguments have `argument_types`."""

    context: BaseContext
    builder: ir.IRBuilder
    argument_types: Sequence[types.Type]

    def value(self, raw: ir.Value) -> Value:
        return Value(self.builder, raw)

    def integer(self, number: int) -> Value:
        return self.value(I64(number))

    def has_feature(self, name: str) -> bool:
        """Returns whether the processor that Numba compiles for has a feature, by LLVM's name."""
        _, _, features = self.context.codegen().magic_tuple()
        return f"+{name}" in features.split(",")

    def call(self, name: str, return_type: ir.Type, *arguments: Value) -> Value:
        """Calls one of LLVM's own intrinsic functions."""
        kind = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.value(self.builder.call(function, [argument.raw for argument in arguments]))

    def tuple_of(self, fields: Sequence[Value]) -> Value:
        """Returns a tuple of values that all have one type."""
        return self.value(cgutils.pack_array(self.builder, [field.raw for field in fields]))

    def array_at(
        self, kind: types.Array, address: Value, shape: list[Value], stride: Value | None = None
    ) -> Value:
        """Returns the array at an address. It is contiguous, unless its first axis has `stride`."""
        item_size = I64(self.context.get_abi_sizeof(self.context.get_data_type(kind.dtype)))
        strides = [item_size]
        for size in reversed(shape[1:]):
            strides.insert(0, self.builder.mul(strides[0], size.raw))
        if stride:
            strides[0] = stride.raw
        array = self.context.make_array(kind)(self.context, self.builder)
        data = self.builder.inttoptr(address.raw, array.data.type)
        populate_array(array, data, [size.raw for size in shape], strides, item_size, meminfo=None)
        return self.value(array._getvalue())


@dataclasses.dataclass
class Memory:
    """The `length` elements at the pointer `data`, which an intrinsic reads or writes.

    Offsets count elements from `start`. An access need not be aligned. With NUMBA_BOUNDSCHECK it
    is checked over its whole width, which the fuzz tests rely on.
    """

    code: Emitter
    data: Value
    length: Value
    start: Value

    def at(self, offset: Operand) -> "Memory":
        """Returns the same memory, with offsets that count from this one."""
        return dataclasses.replace(self, start=self.start + offset)

    def pointer(self, offset: Operand, kind: ir.Type) -> Value:
        """Returns a pointer to a value of this type."""
        context, builder = self.code.context, self.code.builder
        first = self.start + offset
        if context.enable_boundscheck:
            if isinstance(kind, ir.VectorType):  # LLVM would round its size up.
                width = kind.count * kind.element.width // 8
            else:
                width = context.get_abi_sizeof(kind)
            elements = width // context.get_abi_sizeof(self.data.type.pointee)
            for index in (first, first + max(elements - 1, 0)):
                cgutils.do_boundscheck(context, builder, index.raw, self.length.raw)
        element = self.code.value(builder.gep(self.data.raw, [first.raw]))
        return element.convert("bitcast", kind.as_pointer())

    def load(self, offset: Operand, kind: ir.Type) -> Value:
        pointer = self.pointer(offset, kind)
        return self.code.value(self.code.builder.load(pointer.raw, align=1, typ=kind))

    def store(self, offset: Operand, value: Value) -> None:
        self.code.builder.store(value.raw, self.pointer(offset, value.type).raw, align=1)

    def store_past_cache(self, offset: Operand, vector: Value) -> None:
        """Stores bytes without caching them. Their address must be a multiple of their count."""
        builder = self.code.builder
        pointer = self.pointer(offset, vector.type)
        store = builder.store(vector.raw, pointer.raw, align=vector.type.count)
        store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


def intrinsic(
    returns: types.Type | Callable[..., types.Type] = types.void,
) -> Callable[[Callable[..., Value | None]], Callable[..., Any]]:
    """Returns a decorator that turns `emit(code, ...)` into a function that kernels call.

    `emit` runs while a caller is compiled. `code` is an `Emitter`, and each further parameter is
    an argument of the kernel's call. Its annotation says in what shape it arrives:

        Int                   A `Value`, converted to an int64.
        Annotated[Value, T]   A `Value`, converted to the Numba type T.
        Value                 A `Value`, of whatever type was passed.
        Memory                The elements of an array.
        int, bool or str      A constant of the kernel, as that Python object.

    Args:
        returns: The result's Numba type, or a function that gives it from those of the arguments.
    """

    def decorate(emit: Callable[..., Value | None]) -> Callable[..., Any]:
        _, *annotations = (one.annotation for one in inspect.signature(emit).parameters.values())

        def lower(context: BaseContext, builder: ir.IRBuilder, signature: Any, raws: Any) -> Any:
            code = Emitter(context, builder, signature.args)
            arguments = zip(annotations, signature.args, raws)
            result = emit(code, *(_argument(code, *argument) for argument in arguments))
            return result.raw if result else None

        @functools.wraps(emit)  # Numba takes the parameters' names from it.
        def resolve_types(_typing_context: object, *passed: types.Type) -> tuple | None:
            kinds = [_type_taken(*argument) for argument in zip(annotations, passed, strict=True)]
            if None in kinds:
                return None
            return_type = returns if isinstance(returns, types.Type) else returns(*kinds)
            return signature_of(return_type, *kinds), lower

        has_constants = any(annotation in _CONSTANTS for annotation in annotations)
        return extending.intrinsic(prefer_literal=has_constants)(resolve_types)

    return decorate


_CONSTANTS = (int, bool, str)


def _type_taken(annotation: object, passed: types.Type) -> types.Type | None:
    """Returns the type that an argument is converted to, or None if it should be a constant."""
    if annotation in _CONSTANTS:
        return passed if isinstance(passed, types.Literal) else None
    return typing.get_args(annotation)[1] if typing.get_origin(annotation) is Annotated else passed


def _argument(code: Emitter, annotation: object, kind: types.Type, raw: ir.Value) -> object:
    if annotation in _CONSTANTS:
        return kind.literal_value
    if annotation is Memory:
        array = code.context.make_array(kind)(code.context, code.builder, raw)
        return Memory(code, code.value(array.data), code.value(array.nitems), code.integer(0))
    return code.value(raw)
