"""Python's side of sharing memory with ops, which run without the GIL."""

import _thread
import contextlib
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from replay_tf.core.jit.structs import new_record, record_in_place
from replay_tf.core.jit.system import COUNTER
from replay_tf.core.threads.gate_kernels import FORK, GATE, OP, PYTHON, set_holder
from replay_tf.core.threads.locks import new_lock

_POLL_SECONDS = 0.005
_Result = TypeVar("_Result")


class Lease:
    """A count of the ops that read `owner`'s memory, which keeps that alive.

    The ops count themselves at `address`. That is a new COUNTER, or the lasting one at `counter`.
    """

    def __init__(self, owner: object = None, counter: int | None = None) -> None:
        self.owner = owner
        self.readers = new_record(COUNTER) if counter is None else record_in_place(COUNTER, counter)
        self.address = ctypes.addressof(self.readers)


_retired: dict[Lease, None] = {}


def retire(lease: Lease) -> None:
    """Keeps a lease that can get no new readers, until its last reader is done."""
    _retired[lease] = None
    drop_unread()


def drop_unread() -> None:
    """Frees what the retired leases keep, where no op reads it any more."""
    for lease in list(_retired):
        if not lease.readers.value:
            _retired.pop(lease, None)


def retire_at_last(lease: Lease) -> None:
    """Retires a lease that no later call may come to free, so a thread waits for its readers."""
    retire(lease)
    if lease in _retired:
        with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
            _thread.start_new_thread(_drop_when_unread, (lease,))


def _drop_when_unread(lease: Lease) -> None:
    while lease in _retired:
        time.sleep(_POLL_SECONDS)
        drop_unread()


class GateMemory:
    """What an op reads of a gate. It refers to no buffer, so an op can keep it and not that."""

    def __init__(self) -> None:
        self.record = new_record(GATE)
        self.address = ctypes.addressof(self.record)
        self.lease = Lease()  # It keeps alive the tables that ops see.

    def publish(self, address: int, lease: Lease) -> None:
        """Has ops read the tables at an address from now on. Python must hold the gate."""
        retire(self.lease)
        self.record.tables, self.lease = address, lease


class Gate:
    """A lock against both Python's threads and ops. `threads/gate_kernels.py` has the ops' side.

    An exception at the wrong moment leaves ops locked out. One that has waited in vain calls into
    Python, which frees the gate.
    """

    def __init__(self) -> None:
        self.lock = new_lock()  # It is enough alone for reading what no op changes.
        self.memory = GateMemory()
        self._has_ops = False

    def admit_ops(self) -> None:
        """Makes Python take the gate from now on. Until then it saves itself that cost."""
        with self.lock:
            set_holder(self.memory.address, PYTHON, True)
            _gates_with_ops.add(self.memory)
            self._has_ops = True
        self.exclusively(drop_unread)

    def exclusively(self, action: Callable[..., _Result], *arguments: object) -> _Result:
        """Calls `action` while no other thread and no op holds the gate. It is re-entrant."""
        is_nested = self.lock._is_owned()
        with self.lock:
            if not self._has_ops:
                return action(*arguments)
            address = self.memory.address
            set_holder(address, PYTHON, True)
            try:
                return action(*arguments)
            finally:
                if not is_nested:
                    self._before_release()
                    set_holder(address, PYTHON, False)
                    if _retired:
                        drop_unread()

    def _before_release(self) -> None:
        """Lets a subclass show the ops what Python has changed."""


_gates_with_ops: weakref.WeakSet[GateMemory] = weakref.WeakSet()
_forking = threading.Lock()  # A gate has one bit for forks, so they take turns.


def _before_fork() -> None:
    """Keeps ops out, since the child would get what one had half changed."""
    _forking.acquire()
    for gate in list(_gates_with_ops):
        set_holder(gate.address, FORK, True)


def _after_fork() -> None:
    for gate in list(_gates_with_ops):
        set_holder(gate.address, FORK, False)
    _forking.release()


def _start_child() -> None:
    _retired.clear()  # The threads that were reading are gone.
    for gate in list(_gates_with_ops):
        gate.lease.readers.value = 0
        gate.record.holders &= ~OP
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_start_child
    )
