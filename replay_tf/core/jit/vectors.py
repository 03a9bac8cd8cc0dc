"""Unaligned word and vector access to byte arrays, in LLVM's portable vector types.

Every access honours NUMBA_BOUNDSCHECK over its whole width, which is what the fuzz tests rely on.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
BYTES = types.Array(types.uint8, 1, "C")

IS_CHECKED = bool(getattr(config, "BOUNDSCHECK", False))
LANES = 32
LINE = 64  # Bytes in a cache line.
SLACK = 128  # Copies are whole vectors, so this much past a frame, a payload or a dictionary is touched.


def _lanes(order: Any) -> Any:
    order = list(order)
    return ir.Constant(ir.VectorType(_I32, len(order)), order)


def has_feature(context: Any, name: str) -> bool:
    """Whether the processor that Numba compiles for has this feature, by LLVM's name for it."""
    _, _, features = context.codegen().magic_tuple()
    return f"+{name}" in features.split(",")


class Access:
    """Emits the loads and stores of one intrinsic, whose arguments come as (array, offset)."""

    def __init__(self, context: Any, builder: Any, kinds: Any, arguments: Any) -> None:
        self._context, self._builder = context, builder
        self._types, self._values = kinds, arguments

    def pointer(self, argument: int, kind: Any, width: int, skip: Any = None) -> Any:
        context, builder = self._context, self._builder
        array = context.make_array(self._types[argument])(context, builder, self._values[argument])
        offset = self._values[argument + 1]
        if skip is not None:
            offset = builder.add(offset, skip)
        if IS_CHECKED:
            for index in (offset, builder.add(offset, _I64(width - 1))):
                cgutils.do_boundscheck(context, builder, index, array.nitems)
        return builder.bitcast(builder.gep(array.data, [offset]), kind.as_pointer())

    def load(self, argument: int, width: int, kind: Any = None, skip: Any = None) -> Any:
        kind = kind or ir.VectorType(_I8, width)
        return self._builder.load(self.pointer(argument, kind, width, skip), align=1, typ=kind)

    def store(self, argument: int, width: int, value: Any, skip: Any = None) -> None:
        self._builder.store(value, self.pointer(argument, value.type, width, skip), align=1)


def _accessors(kind: Any) -> tuple[Any, Any]:
    """To load and to store a number of this kind, as an int64 or a float64."""
    width, wide = kind.bitwidth // 8, types.float64 if kind in types.real_domain else types.int64

    @intrinsic
    def load(_: Any, array: Any, offset: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            access = Access(context, builder, signature.args, arguments)
            value = access.load(0, width, context.get_value_type(kind))
            return context.cast(builder, value, kind, wide)

        return wide(array, types.int64), emit

    @intrinsic
    def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            narrow = context.cast(builder, arguments[2], wide, kind)
            Access(context, builder, signature.args, arguments).store(0, width, narrow)

        return types.void(array, types.int64, wide), emit

    return load, store


def _copier(width: int) -> Any:
    @intrinsic
    def copy(_: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            access = Access(context, builder, signature.args, arguments)
            access.store(0, width, access.load(2, width))

        return types.void(target, types.int64, source, types.int64), emit

    return copy


load1, store1 = _accessors(types.uint8)
load4, store4 = _accessors(types.uint32)
load8, store8 = _accessors(types.int64)
load_float32, _ = _accessors(types.float32)
load_float64, store_float64 = _accessors(types.float64)
copy1, copy2, copy4, copy8 = map(_copier, (1, 2, 4, 8))
copy16, copy32, copy64, copy128 = map(_copier, (16, 32, 64, 128))


@intrinsic
def fill128(_: Any, target: Any, to: Any, word: Any) -> Any:
    """Fills 128 bytes with copies of an int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        one = builder.insert_element(ir.VectorType(_I64, 16)(None), arguments[2], _I32(0))
        words = builder.shuffle_vector(one, one, _lanes([0] * 16))
        Access(context, builder, signature.args, arguments).store(0, 128, words)

    return types.void(target, types.int64, types.int64), emit


@intrinsic
def select(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Picks one of two integers without a branch, for conditions that follow no pattern."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        picked = builder.select(*arguments)
        picked.set_metadata("unpredictable", builder.module.add_metadata([]))
        return picked

    return types.int64(types.boolean, types.int64, types.int64), emit


@intrinsic
def copy_bytes(_: Any, target: Any, to: Any, source: Any, at: Any, count: Any) -> Any:
    """memcpy."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        access = Access(context, builder, signature.args, arguments)
        with builder.if_then(builder.icmp_signed(">", arguments[4], _I64(0))):
            for argument in (0, 2):  # Emitted for the bounds check on the last byte alone.
                access.pointer(argument, _I8, 1, builder.sub(arguments[4], _I64(1)))
            cgutils.raw_memcpy(
                builder, access.pointer(0, _I8, 1), access.pointer(2, _I8, 1), arguments[4], 1
            )

    return types.void(target, types.int64, source, types.int64, types.int64), emit


def store_past_cache(builder: Any, vector: Any, pointer: Any) -> None:
    """Emits a store of bytes to a multiple of their count. It does not fetch what was there."""
    store = builder.store(vector, pointer, align=vector.type.count)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


@intrinsic
def stream_line(_: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
    """Copies a LINE to an aligned place, past the cache."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        access = Access(context, builder, signature.args, arguments)
        line = access.load(2, LINE)
        store_past_cache(builder, line, access.pointer(0, line.type, LINE))

    return types.void(target, types.int64, source, types.int64), emit


@intrinsic
def equal_lanes(_: Any, left: Any, left_at: Any, right: Any, right_at: Any) -> Any:
    """A mask with bit i set where byte i of the next LANES is the same on both sides."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        access = Access(context, builder, signature.args, arguments)
        same = builder.icmp_unsigned("==", access.load(0, LANES), access.load(2, LANES))
        return builder.zext(builder.bitcast(same, ir.IntType(LANES)), _I64)

    return types.int64(left, types.int64, right, types.int64), emit


@intrinsic
def lanes_holding(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """A mask with bit i set where byte i of the next LANES equals `value`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = Access(context, builder, signature.args, arguments).load(0, LANES)
        one = builder.insert_element(vector, builder.trunc(arguments[2], _I8), _I32(0))
        everywhere = builder.shuffle_vector(one, one, _lanes([0] * LANES))
        same = builder.icmp_unsigned("==", vector, everywhere)
        return builder.zext(builder.bitcast(same, ir.IntType(LANES)), _I64)

    return types.int64(array, types.int64, types.int64), emit


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


@intrinsic
def address_of(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        return builder.ptrtoint(data, _I64)

    return types.int64(array), emit


def _viewer(kind: Any) -> Any:
    @intrinsic
    def view(_: Any, address: Any, count: Any) -> Any:
        """The memory at `address` as an array. The caller keeps its owner alive."""

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            array, size = context.make_array(kind)(context, builder), _I64(kind.dtype.bitwidth // 8)
            data = builder.inttoptr(arguments[0], array.data.type)
            populate_array(array, data, [arguments[1]], [size], size, meminfo=None)
            return array._getvalue()

        return kind(types.int64, types.int64), emit

    return view


bytes_at, int32s_at = _viewer(BYTES), _viewer(types.Array(types.int32, 1, "C", aligned=False))


@intrinsic(prefer_literal=True)
def local_words(_: Any, count: Any) -> Any:
    """An array of so many int64, a constant number, which lasts until its maker returns."""
    kind = types.Array(types.int64, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, data = (
            context.make_array(kind)(context, builder),
            cgutils.alloca_once(builder, _I64, count.literal_value),
        )
        populate_array(array, data, [_I64(count.literal_value)], [_I64(8)], _I64(8), meminfo=None)
        return array._getvalue()

    return (kind(count), emit) if isinstance(count, types.IntegerLiteral) else None


@intrinsic
def keep_out_of_line(_: Any) -> Any:
    """Stops its caller from being inlined, so that a tight loop has all the registers."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.function.attributes.add("noinline")

    return types.void(), emit


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], _I8.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])

    return types.void(types.int64), emit


@intrinsic
def fetch_and_add(_: Any, counter: Any, amount: Any) -> Any:
    """Atomically adds to counter[0], an int64, and returns what it held."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        return builder.atomic_rmw("add", array.data, arguments[1], "acq_rel")

    return types.int64(counter, types.int64), emit
