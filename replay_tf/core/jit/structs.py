"""Lets a kernel read records, arrays and named tuples from an address.

A TensorFlow op or a helper thread gets no Python objects, so this is how it gets its arguments.
"""

import ctypes
import functools
import struct
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from replay_tf.core.jit.decorators import Kernel, Record, kernel
from replay_tf.core.jit.vectors import address_of

_WORD = ir.IntType(64)
_Fields = TypeVar("_Fields", bound=tuple)
_allocate_zeros = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_RawCalloc", ctypes.pythonapi)
)


class Packed(Generic[_Fields]):
    """A named tuple that kernels can read at `address`, for as long as this object lives."""

    def __init__(self, value: _Fields, words: list[int], owners: object) -> None:
        self.value = value
        self.owners = owners
        self._words = (ctypes.c_int64 * len(words))(*words)
        self.address = ctypes.addressof(self._words)


class Struct(Generic[_Fields]):
    """The layout of a named tuple of numbers, contiguous arrays and other such tuples."""

    def __init__(self, example: _Fields) -> None:
        self._example = example
        self.type = numba.typeof(example)

    def pack(self, value: _Fields, owners: object = None) -> Packed[_Fields]:
        """Gives the tuple an address. `owners` is kept alive with it, for addresses in it."""
        return Packed(value, list(_words_of(value, self._example)), owners)

    def reader(self) -> Kernel:
        """Returns a function for kernels, which gives the tuple that is packed at an address."""
        kind = self.type

        @intrinsic
        def read(_, address):  # type: ignore[no-untyped-def]
            def emit(context, builder, _, arguments):  # type: ignore[no-untyped-def]
                return _emit_value(context, builder, kind, _emit_words(builder, arguments[0]))

            return kind(types.int64), emit

        return read


def address_of_array(array: np.ndarray) -> int:
    """Returns where any array starts, with nothing to compile."""
    return array.ctypes.data


@kernel
def locate_array(array: np.ndarray) -> int:
    """Returns where a byte array starts, several times faster than `address_of_array`."""
    return address_of(array)


def memory_at(address: int, size: int) -> np.ndarray:
    """Returns the bytes at an address as an array, for Python. It does not keep them alive."""
    if not size:
        return np.empty(0, np.uint8)
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(_Memory(interface))


class _Memory:
    def __init__(self, interface: dict[str, object]) -> None:
        self.__array_interface__ = interface


def new_record(dtype: np.dtype) -> Record:
    """Returns a zeroed record whose fields Python reads as kernels do, and faster than NumPy's."""
    return _structure_of(dtype)()


def record_in_place(dtype: np.dtype, address: int) -> Record:
    """Returns the record at an address, for Python to read or change."""
    return _structure_of(dtype).from_address(address)


_structure_of = functools.cache(np.ctypeslib.as_ctypes_type)


def record_reader(dtype: np.dtype) -> Kernel:
    """Returns a function for kernels, which gives the record at an address, to read or change."""
    kind = numba.from_dtype(dtype)

    @intrinsic
    def read(_, address):  # type: ignore[no-untyped-def]
        def emit(context, builder, _, arguments):  # type: ignore[no-untyped-def]
            return builder.inttoptr(arguments[0], context.get_value_type(kind))

        return kind(types.int64), emit

    return read


def array_reader(dtype: np.dtype | type, rank: int = 1) -> Kernel:
    """Returns `read(address, shape)` for kernels, which gives the contiguous array there."""
    kind = types.Array(numba.from_dtype(np.dtype(dtype)), rank, "C")

    @intrinsic
    def read(_, address, shape):  # type: ignore[no-untyped-def]
        def emit(context, builder, _, arguments):  # type: ignore[no-untyped-def]
            sizes = cgutils.unpack_tuple(builder, arguments[1])
            return _emit_array(context, builder, kind, arguments[0], sizes)

        return kind(types.int64, types.UniTuple(types.int64, rank)), emit

    return read


def strided_array_reader(dtype: np.dtype | type, rank: int = 1) -> Kernel:
    """Returns `read(address, shape, stride)`, for an array with gaps along its first axis."""
    kind = types.Array(numba.from_dtype(np.dtype(dtype)), rank, "A")

    @intrinsic
    def read(_, address, shape, stride):  # type: ignore[no-untyped-def]
        def emit(context, builder, _, arguments):  # type: ignore[no-untyped-def]
            sizes = cgutils.unpack_tuple(builder, arguments[1])
            return _emit_array(context, builder, kind, arguments[0], sizes, arguments[2])

        return kind(types.int64, types.UniTuple(types.int64, rank), types.int64), emit

    return read


class Global(NamedTuple):
    """Records that are never freed, so that threads may use them while Python shuts down."""

    records: np.ndarray
    address: Kernel  # Kernels call it. They are cached on disk, so they cannot hold the number.


def new_global(name: str, dtype: np.dtype, count: int = 1) -> Global:
    """Allocates zeroed records, which the linker knows by `name`."""
    start = _allocate_zeros(count, dtype.itemsize)
    binding.add_symbol(name, start)

    @intrinsic
    def address(_):  # type: ignore[no-untyped-def]
        def emit(_, builder, *unused):  # type: ignore[no-untyped-def]
            module = builder.module
            symbol = module.globals.get(name) or ir.GlobalVariable(module, _WORD, name)
            return builder.ptrtoint(symbol, _WORD)

        return types.int64(), emit

    return Global(memory_at(start, count * dtype.itemsize).view(dtype), address)


def _words_of(value: object, example: object) -> Iterator[int]:
    """Yields a number as one word, and an array as its address and its shape."""
    if isinstance(example, np.ndarray):
        assert isinstance(value, np.ndarray) and value.flags.c_contiguous
        assert (value.dtype, value.ndim) == (example.dtype, example.ndim)
        yield address_of_array(value)
        yield from value.shape
    elif isinstance(example, tuple):
        assert isinstance(value, tuple)
        for field, field_example in zip(value, example, strict=True):
            yield from _words_of(field, field_example)
    elif isinstance(example, float):
        yield from struct.unpack("q", struct.pack("d", value))
    else:
        yield int(value)  # type: ignore[call-overload]


def _emit_words(builder: ir.IRBuilder, address: ir.Value) -> Iterator[ir.Value]:
    while True:
        yield builder.load(builder.inttoptr(address, _WORD.as_pointer()), typ=_WORD)
        address = builder.add(address, _WORD(8))


def _emit_value(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Type, words: Iterator[ir.Value]
) -> ir.Value:
    """Emits the code that undoes `_words_of`."""
    if isinstance(kind, types.Array):
        address = next(words)
        return _emit_array(context, builder, kind, address, [next(words) for _ in range(kind.ndim)])
    if isinstance(kind, types.BaseTuple):
        fields = [_emit_value(context, builder, field, words) for field in kind]
        return context.make_tuple(builder, kind, fields)
    if kind == types.float64:
        return builder.bitcast(next(words), ir.DoubleType())
    return context.cast(builder, next(words), types.int64, kind)


def _emit_array(
    context: BaseContext,
    builder: ir.IRBuilder,
    kind: types.Array,
    address: ir.Value,
    shape: list[ir.Value],
    first_stride: ir.Value | None = None,
) -> ir.Value:
    item_size = _WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = [item_size]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], size))
    if first_stride is not None:
        strides[0] = first_stride
    array = context.make_array(kind)(context, builder)
    data = builder.inttoptr(address, array.data.type)
    populate_array(array, data, list(shape), strides, item_size, meminfo=None)
    return array._getvalue()
