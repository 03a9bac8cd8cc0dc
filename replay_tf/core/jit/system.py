"""What kernels use of the processor and the system: atomics, locks, sleep and memory.

None of it needs the GIL.
"""

import ctypes
import sys

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from replay_tf.core.jit.decorators import Kernel, nogil_kernel, record, subroutine
from replay_tf.core.jit.structs import record_reader

_WORD = ir.IntType(64)
_IS_WINDOWS = sys.platform == "win32"
_YIELDS_BEFORE_SLEEPING = 64
_SHORTEST_SLEEP_MICROSECONDS, _LONGEST_SLEEP_MICROSECONDS = 20, 1000


def c_function(library: ctypes.CDLL, name: str, signature: types.Type) -> Kernel:
    """Returns a library's function for kernels to call.

    Raises:
        AttributeError: The library has no such function.
    """
    symbol = f"replay_tf_{name}"
    binding.add_symbol(symbol, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
    return types.ExternalFunction(symbol, signature)


_system = ctypes.CDLL("kernel32" if _IS_WINDOWS else None)
_c_library = ctypes.CDLL("msvcrt" if _IS_WINDOWS else None)
_SLEEP_UNIT_MICROSECONDS = 1000 if _IS_WINDOWS else 1
_sleep = c_function(_system, "Sleep" if _IS_WINDOWS else "usleep", types.void(types.uint32))
yield_core = c_function(_system, "SwitchToThread" if _IS_WINDOWS else "sched_yield", types.intc())
malloc = c_function(_c_library, "malloc", types.int64(types.int64))
free = c_function(_c_library, "free", types.void(types.int64))
thread_id = c_function(ctypes.pythonapi, "PyThread_get_thread_ident", types.ulong())

# Python's own portable locks, which any thread may release.
new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
acquire_lock = c_function(
    ctypes.pythonapi, "PyThread_acquire_lock", types.intc(types.int64, types.intc)
)
release_lock = c_function(ctypes.pythonapi, "PyThread_release_lock", types.void(types.int64))


def _emit_field(builder: ir.IRBuilder, fields: ir.Value, offset: int) -> ir.Value:
    address = builder.add(builder.ptrtoint(fields, _WORD), _WORD(offset))
    return builder.inttoptr(address, _WORD.as_pointer())


def _atomic(operation: str) -> Kernel:
    """Returns `change(record, "field", operand)`, which gives what the int64 field held before."""

    @intrinsic(prefer_literal=True)
    def change(_, fields, name, operand):  # type: ignore[no-untyped-def]
        def emit(_, builder, signature, arguments):  # type: ignore[no-untyped-def]
            field = _emit_field(builder, arguments[0], fields.offset(name.literal_value))
            return builder.atomic_rmw(operation, field, arguments[2], "seq_cst")

        return types.int64(fields, name, types.int64), emit

    return change


atomic_add, atomic_and, atomic_or, atomic_swap = map(_atomic, ("add", "and", "or", "xchg"))


@intrinsic(prefer_literal=True)
def atomic_load(_, fields, name):  # type: ignore[no-untyped-def]
    """Reads an int64 field of a record that other threads change."""

    def emit(_, builder, signature, arguments):  # type: ignore[no-untyped-def]
        field = _emit_field(builder, arguments[0], fields.offset(name.literal_value))
        return builder.load_atomic(field, "seq_cst", 8, typ=_WORD)

    return types.int64(fields, name), emit


@intrinsic(prefer_literal=True)
def compare_and_swap(_, fields, name, expected, new):  # type: ignore[no-untyped-def]
    """Sets an int64 field of a record if it holds what is expected. Returns whether it did."""

    def emit(_, builder, signature, arguments):  # type: ignore[no-untyped-def]
        field = _emit_field(builder, arguments[0], fields.offset(name.literal_value))
        return builder.extract_value(builder.cmpxchg(field, *arguments[2:], "seq_cst"), 1)

    return types.boolean(fields, name, types.int64, types.int64), emit


@subroutine
def back_off(waited: int) -> int:
    """Waits a little for another thread. Takes and returns roughly how many µs a wait has lasted.

    At first it only yields the core. Then it sleeps, for a small share of the wait so far.
    """
    if waited < _YIELDS_BEFORE_SLEEPING:
        yield_core()
        return waited + 1
    pause = min(max(waited // 16, _SHORTEST_SLEEP_MICROSECONDS), _LONGEST_SLEEP_MICROSECONDS)
    units = max(pause // _SLEEP_UNIT_MICROSECONDS, 1)
    _sleep(units)
    return waited + units * _SLEEP_UNIT_MICROSECONDS


COUNTER = record(value="i8")
counter_at = record_reader(COUNTER)


@nogil_kernel
def await_change(counter: int, seen: int, microseconds: int) -> None:
    """Waits until the COUNTER at an address no longer holds `seen`, or the time is up."""
    waited = 0
    while atomic_load(counter_at(counter), "value") == seen and waited < microseconds:
        waited = back_off(waited)
