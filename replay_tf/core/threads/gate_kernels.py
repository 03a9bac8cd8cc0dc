"""The lock between Python and the ops that read a buffer without the GIL.

An op holds it for microseconds and never needs the GIL meanwhile, so Python can wait for one
without letting go of the GIL. Python's threads exclude each other with an ordinary lock.
"""

import numpy as np

from replay_tf.core.jit.decorators import kernel, record, subroutine
from replay_tf.core.jit.structs import record_reader
from replay_tf.core.jit.system import (
    atomic_and,
    atomic_load,
    atomic_or,
    back_off,
    compare_and_swap,
)

GATE = record(
    holders="i8",  # The bits below.
    tables="i8",  # The address of the buffer's packed `Tables`.
    is_ended="i8",  # The buffer has been closed.
)
OP, PYTHON, FORK = 1, 2, 4
gate_at = record_reader(GATE)
# Python holds a gate for longer only in rare work, or if an exception has left it held.
_MOST_MICROSECONDS = 50_000


@kernel
def set_holder(address: int, holder: int, holds: bool) -> None:
    """Takes or frees a gate for Python or a fork. To take it waits for an op that has it."""
    gate = gate_at(address)
    if not holds:
        atomic_and(gate, "holders", ~holder)
        return
    atomic_or(gate, "holders", holder)
    waited = 0
    while atomic_load(gate, "holders") & OP:
        waited = back_off(waited)


@subroutine
def enter_gates(gates: np.ndarray) -> bool:
    """Takes all the gates at these addresses for an op, or none if that takes too long."""
    waited = 0
    while waited < _MOST_MICROSECONDS:
        taken = 0
        while taken < len(gates) and compare_and_swap(gate_at(gates[taken]), "holders", 0, OP):
            taken += 1
        if taken == len(gates):
            return True
        leave_gates(gates, taken)
        waited = back_off(waited)
    return False


@subroutine
def leave_gates(gates: np.ndarray, count: int) -> None:
    """Frees the first `count` gates, which an op has taken."""
    for number in range(count):
        atomic_and(gate_at(gates[number]), "holders", ~OP)
