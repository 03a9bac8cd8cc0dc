"""What kernels use of the processor and the system: atomics, locks, sleep and memory.

None of it needs the GIL.
"""

import ctypes
import sys

from llvmlite import binding, ir
from numba import types
from numba.core.typing import Signature

from replay_tf.core.jit.decorators import Kernel, nogil_kernel, record, subroutine
from replay_tf.core.jit.intrinsics import Emitter, Int, intrinsic
from replay_tf.core.jit.ir_values import I64, Value
from replay_tf.core.jit.structs import record_reader

_SYMBOL_PREFIX = "replay_tf_"  # The process may hold other copies of a library.
_IS_WINDOWS = sys.platform == "win32"
_YIELDS_BEFORE_SLEEPING = 64
_SHORTEST_SLEEP_MICROSECONDS = 20
_LONGEST_SLEEP_MICROSECONDS = 1000


def declare_c_function(name: str, signature: Signature) -> Kernel:
    """Returns a C function for kernels to call. Link it before any of them is compiled or loaded.

    Kernels are cached on disk, so they know the function only by its name.
    """
    return types.ExternalFunction(_SYMBOL_PREFIX + name, signature)


def link_c_function(library: ctypes.CDLL, name: str) -> None:
    """Tells the linker where a declared function is, or raises AttributeError if it is missing."""
    address = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    binding.add_symbol(_SYMBOL_PREFIX + name, address)


def c_function(library: ctypes.CDLL, name: str, signature: Signature) -> Kernel:
    """Links and returns a library's function, or raises AttributeError if it is missing."""
    link_c_function(library, name)
    return declare_c_function(name, signature)


_system = ctypes.CDLL("kernel32" if _IS_WINDOWS else None)
_c_library = ctypes.CDLL("msvcrt" if _IS_WINDOWS else None)
_SLEEP_UNIT_MICROSECONDS = 1000 if _IS_WINDOWS else 1
_sleep = c_function(_system, "Sleep" if _IS_WINDOWS else "usleep", types.void(types.uint32))
yield_core = c_function(_system, "SwitchToThread" if _IS_WINDOWS else "sched_yield", types.intc())
malloc = c_function(_c_library, "malloc", types.int64(types.int64))
free = c_function(_c_library, "free", types.void(types.int64))
thread_id = c_function(ctypes.pythonapi, "PyThread_get_thread_ident", types.ulong())

# These are Python's own portable locks, which any thread may release.
new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
acquire_lock = c_function(
    ctypes.pythonapi, "PyThread_acquire_lock", types.intc(types.int64, types.intc)
)
release_lock = c_function(ctypes.pythonapi, "PyThread_release_lock", types.void(types.int64))


def _field_pointer(code: Emitter, fields: Value, name: str) -> ir.Value:
    """Returns a pointer to an int64 field of the record that is an intrinsic's first argument."""
    address = fields.convert("ptrtoint", I64) + code.argument_types[0].offset(name)
    return address.convert("inttoptr", I64.as_pointer()).raw


def _atomic(operation: str) -> Kernel:
    """Returns `change(record, "field", operand)`, which gives what the int64 field held before."""

    @intrinsic(returns=types.int64)
    def change(code: Emitter, fields: Value, name: str, operand: Int) -> Value:
        field = _field_pointer(code, fields, name)
        return code.value(code.builder.atomic_rmw(operation, field, operand.raw, "seq_cst"))

    return change


atomic_add, atomic_and, atomic_or, atomic_swap = map(_atomic, ("add", "and", "or", "xchg"))


@intrinsic(returns=types.int64)
def atomic_load(code: Emitter, fields: Value, name: str) -> Value:
    """Reads an int64 field of a record that other threads change."""
    field = _field_pointer(code, fields, name)
    return code.value(code.builder.load_atomic(field, "seq_cst", 8, typ=I64))


@intrinsic(returns=types.boolean)
def compare_and_swap(code: Emitter, fields: Value, name: str, expected: Int, new: Int) -> Value:
    """Sets an int64 field of a record if it holds what is expected. Returns whether it did."""
    field = _field_pointer(code, fields, name)
    outcome = code.builder.cmpxchg(field, expected.raw, new.raw, "seq_cst")
    return code.value(code.builder.extract_value(outcome, 1))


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
