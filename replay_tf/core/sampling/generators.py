"""Lets kernels draw from a NumPy generator, through its C interface."""

import ctypes
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic


class Random(NamedTuple):
    """The addresses of a generator's function and state. Its owner must keep it alive."""

    next_double: int
    state: int


def random_of(generator: np.random.Generator) -> Random:
    """Returns the generator as kernels take it."""
    interface = generator.bit_generator.ctypes
    function = ctypes.cast(interface.next_double, ctypes.c_void_p)
    return Random(function.value or 0, interface.state_address)


@intrinsic
def uniform(_, random):  # type: ignore[no-untyped-def]
    """Returns the number from 0 to 1 that `Generator.random` would give next."""

    def emit(_, builder, signature, arguments):  # type: ignore[no-untyped-def]
        address, state = (builder.extract_value(arguments[0], field) for field in range(2))
        kind = ir.FunctionType(ir.DoubleType(), [state.type])
        return builder.call(builder.inttoptr(address, kind.as_pointer()), [state])

    return types.float64(random), emit
