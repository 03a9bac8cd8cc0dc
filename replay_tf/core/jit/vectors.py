"""What kernels use to read, write and compare bytes: as unaligned words, and as vectors.

The vectors are LLVM's portable ones. An array is followed by the offset at which it is accessed.
"""

from collections.abc import Callable
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config

from replay_tf.core.jit.intrinsics import Emitter, Int, Memory, intrinsic
from replay_tf.core.jit.ir_values import I8, I32, I64, Value, byte_vector

BYTES = types.Array(types.uint8, 1, "C")
_WORDS = types.Array(types.int64, 1, "C")

IS_CHECKED = bool(getattr(config, "BOUNDSCHECK", False))  # Whether NUMBA_BOUNDSCHECK is set.
LANES = 32  # The bytes in a vector.
LINE = 64  # The bytes in a cache line.
# Codecs copy whole vectors, and so touch up to this many bytes past the end of a frame, a payload
# or a dictionary. Each of those is therefore followed by so many bytes of padding.
SLACK = 128


def _loader(kind: types.Number, widened: types.Number = types.int64) -> Callable[..., Any]:
    """Returns `load(array, offset)`, which reads a number of this type and widens it."""

    @intrinsic(returns=widened)
    def load(code: Emitter, array: Memory, offset: Int) -> Value:
        number = array.load(offset, code.context.get_value_type(kind))
        return code.value(code.context.cast(code.builder, number.raw, kind, widened))

    return load


def _storer(kind: types.Number, widened: types.Number = types.int64) -> Callable[..., None]:
    """Returns `store(array, offset, number)`, which narrows a number to this type and writes it."""

    @intrinsic()
    def store(code: Emitter, array: Memory, offset: Int, number: Annotated[Value, widened]) -> None:
        array.store(offset, code.value(code.context.cast(code.builder, number.raw, widened, kind)))

    return store


def _copier(width: int) -> Callable[..., None]:
    """Returns `copy(target, to, source, at)`, which copies so many bytes."""

    @intrinsic()
    def copy(code: Emitter, target: Memory, to: Int, source: Memory, at: Int) -> None:
        target.store(to, source.load(at, byte_vector(width)))

    return copy


def _viewer(kind: types.Array) -> Callable[..., Any]:
    """Returns `view(address, count)`, which gives the array there and does not keep it alive."""

    @intrinsic(returns=kind)
    def view(code: Emitter, address: Int, count: Int) -> Value:
        return code.array_at(kind, address, [count])

    return view


# The number in a name counts bytes, unless it is that of a dtype.
load1, load4, load8 = map(_loader, (types.uint8, types.uint32, types.int64))
store1, store4, store8 = map(_storer, (types.uint8, types.uint32, types.int64))
load_float32 = _loader(types.float32, types.float64)
load_float64 = _loader(types.float64, types.float64)
store_float64 = _storer(types.float64, types.float64)
copy1, copy2, copy4, copy8 = map(_copier, (1, 2, 4, 8))
copy16, copy32, copy64, copy128 = map(_copier, (16, 32, 64, 128))
bytes_at = _viewer(BYTES)
int32s_at = _viewer(types.Array(types.int32, 1, "C", aligned=False))


@intrinsic(returns=types.int64)
def address_of(code: Emitter, array: Memory) -> Value:
    return array.data.convert("ptrtoint", I64)


@intrinsic(returns=_WORDS)
def local_words(code: Emitter, count: int) -> Value:
    """Returns an array of int64 on the call stack. It lasts until the calling function returns."""
    words = code.value(cgutils.alloca_once(code.builder, I64, count))
    return code.array_at(_WORDS, words.convert("ptrtoint", I64), [code.integer(count)])


@intrinsic()
def copy_bytes(code: Emitter, target: Memory, to: Int, source: Memory, at: Int, count: Int) -> None:
    """Copies bytes as `memcpy` does. With a count below 1, it does nothing."""
    with code.builder.if_then(count.compare(">", 0).raw):
        # These two pointers are made only for their bounds checks.
        target.pointer(to + count - 1, I8)
        source.pointer(at + count - 1, I8)
        cgutils.raw_memcpy(
            code.builder, target.pointer(to, I8).raw, source.pointer(at, I8).raw, count.raw, 1
        )


@intrinsic()
def fill128(code: Emitter, target: Memory, to: Int, word: Int) -> None:
    """Fills 128 bytes with copies of an int64."""
    target.store(to, word.splat(64, 128))


@intrinsic()
def copy_line_past_cache(code: Emitter, target: Memory, to: Int, source: Memory, at: Int) -> None:
    """Copies LINE bytes to the start of a cache line, without bringing that into the cache."""
    target.store_past_cache(to, source.load(at, byte_vector(LINE)))


def _mask_of_equals(left: Value, right: Value) -> Value:
    return left.compare("==", right).convert("bitcast", ir.IntType(LANES)).convert("zext", I64)


@intrinsic(returns=types.int64)
def equal_lanes(code: Emitter, left: Memory, left_at: Int, right: Memory, right_at: Int) -> Value:
    """Compares LANES bytes, and returns a mask whose bit i is set if byte i is the same in both."""
    kind = byte_vector(LANES)
    return _mask_of_equals(left.load(left_at, kind), right.load(right_at, kind))


@intrinsic(returns=types.int64)
def lanes_holding(code: Emitter, array: Memory, offset: Int, byte: Int) -> Value:
    """Searches LANES bytes, and returns a mask whose bit i is set if byte i equals `byte`."""
    return _mask_of_equals(array.load(offset, byte_vector(LANES)), byte.splat(8, LANES))


@intrinsic(returns=types.int64)
def select(
    code: Emitter, condition: Annotated[Value, types.boolean], if_true: Int, if_false: Int
) -> Value:
    """Picks one of two integers without a branch, for conditions that follow no pattern."""
    picked = condition.choose(if_true, if_false)
    picked.raw.set_metadata("unpredictable", code.builder.module.add_metadata([]))
    return picked


@intrinsic(returns=types.int64)
def trailing_zeros(code: Emitter, word: Int) -> Value:
    return code.value(code.builder.cttz(word.raw, cgutils.false_bit))


@intrinsic(returns=types.int64)
def count_ones(code: Emitter, word: Int) -> Value:
    return word.count_ones()


@intrinsic()
def keep_out_of_line(code: Emitter) -> None:
    """Stops its caller from being inlined, so that a tight loop has all the registers."""
    code.builder.function.attributes.add("noinline")


@intrinsic()
def prefetch(code: Emitter, address: Int) -> None:
    """Asks the processor to bring an address into its cache. The address need not be valid."""
    for_reading, into_every_cache, as_data = (code.value(I32(flag)) for flag in (0, 3, 1))
    pointer = address.convert("inttoptr", I8.as_pointer())
    code.call("llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_every_cache, as_data)


@intrinsic(returns=types.int64)
def fetch_and_add(code: Emitter, counter: Memory, amount: Int) -> Value:
    """Atomically adds to counter[0], an int64, and returns what it held."""
    return code.value(code.builder.atomic_rmw("add", counter.data.raw, amount.raw, "acq_rel"))
