"""Lets a kernel read records, arrays and named tuples from an address.

A TensorFlow op or a helper thread gets no Python objects, so this is how it gets its arguments.
"""

import ctypes
import functools
import struct
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Annotated, Generic, NamedTuple, TypeVar

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types

from replay_tf.core.jit.decorators import Kernel, Record, kernel
from replay_tf.core.jit.intrinsics import Emitter, Int, intrinsic
from replay_tf.core.jit.ir_values import I64, Value
from replay_tf.core.jit.vectors import address_of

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
    """The layout of a named tuple of numbers, contiguous arrays and other such tuples.

    It takes the fields' types from an example. Python packs such a tuple, and a kernel reads it.
    """

    def __init__(self, example: _Fields) -> None:
        self._example = example
        self.type = numba.typeof(example)

    def pack(self, value: _Fields, owners: object = None) -> Packed[_Fields]:
        """Gives the tuple an address. `owners` is kept alive with it, for addresses in it."""
        return Packed(value, list(_words_of(value, self._example)), owners)

    def reader(self) -> Kernel:
        """Returns `read(address)` for kernels, which gives the tuple that is packed there."""

        @intrinsic(returns=self.type)
        def read(code: Emitter, address: Int) -> Value:
            return _unpack(code, self.type, _load_words(code, address))

        return read


def address_of_array(array: np.ndarray) -> int:
    """Returns where an array starts. Unlike `locate_array`, it needs nothing compiled."""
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
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def new_record(dtype: np.dtype) -> Record:
    """Returns a zeroed record whose fields Python reads as kernels do, and faster than NumPy's."""
    return _structure_of(dtype)()


def record_in_place(dtype: np.dtype, address: int) -> Record:
    """Returns the record at an address, for Python to read or change."""
    return _structure_of(dtype).from_address(address)


_structure_of = functools.cache(np.ctypeslib.as_ctypes_type)


def record_reader(dtype: np.dtype) -> Kernel:
    """Returns `read(address)` for kernels, which gives the record there, to read or change."""
    kind = numba.from_dtype(dtype)

    @intrinsic(returns=kind)
    def read(code: Emitter, address: Int) -> Value:
        return address.convert("inttoptr", code.context.get_value_type(kind))

    return read


def array_reader(dtype: np.dtype | type, rank: int = 1) -> Kernel:
    """Returns `read(address, shape)` for kernels, which gives the contiguous array there."""
    kind = types.Array(numba.from_dtype(np.dtype(dtype)), rank, "C")
    shape_type = types.UniTuple(types.int64, rank)

    @intrinsic(returns=kind)
    def read(code: Emitter, address: Int, shape: Annotated[Value, shape_type]) -> Value:
        return code.array_at(kind, address, shape.fields())

    return read


def strided_array_reader(dtype: np.dtype | type, rank: int = 1) -> Kernel:
    """Returns `read(address, shape, stride)`. The array's rows start `stride` bytes apart."""
    kind = types.Array(numba.from_dtype(np.dtype(dtype)), rank, "A")
    shape_type = types.UniTuple(types.int64, rank)

    @intrinsic(returns=kind)
    def read(code: Emitter, address: Int, shape: Annotated[Value, shape_type], step: Int) -> Value:
        return code.array_at(kind, address, shape.fields(), step)

    return read


class Global(NamedTuple):
    """Records that are never freed, so that threads may use them while Python shuts down."""

    records: np.ndarray
    address: Kernel  # Kernels call it. They are cached on disk, so they cannot hold the number.


def new_global(name: str, dtype: np.dtype, count: int = 1) -> Global:
    """Allocates zeroed records, which the linker knows by `name`."""
    start = _allocate_zeros(count, dtype.itemsize)
    binding.add_symbol(name, start)

    @intrinsic(returns=types.int64)
    def address(code: Emitter) -> Value:
        module = code.builder.module
        symbol = module.globals.get(name) or ir.GlobalVariable(module, I64, name)
        return code.value(symbol).convert("ptrtoint", I64)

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


def _load_words(code: Emitter, address: Value) -> Iterator[Value]:
    while True:
        pointer = address.convert("inttoptr", I64.as_pointer())
        yield code.value(code.builder.load(pointer.raw, typ=I64))
        address += 8


def _unpack(code: Emitter, kind: types.Type, words: Iterator[Value]) -> Value:
    """Emits the code that undoes `_words_of`."""
    if isinstance(kind, types.Array):
        address = next(words)
        return code.array_at(kind, address, [next(words) for _ in range(kind.ndim)])
    if isinstance(kind, types.BaseTuple):
        fields = [_unpack(code, field, words).raw for field in kind]
        return code.value(code.context.make_tuple(code.builder, kind, fields))
    if kind == types.float64:
        return next(words).convert("bitcast", ir.DoubleType())
    return code.value(code.context.cast(code.builder, next(words).raw, types.int64, kind))
