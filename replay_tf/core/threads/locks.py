"""Locks that a forked child can take, whichever of its parent's threads held them.

To the child, those threads were interrupted, which leaves a buffer sound wherever it happens.
"""

import os
import threading
import weakref
from typing import Any, Protocol

from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock


class _ForkListener(Protocol):
    def forget_other_threads(self) -> None: ...


Lock = Any  # A `threading.Lock` or `RLock`, of which we use methods that their stubs leave out.
_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_listeners: weakref.WeakSet[_ForkListener] = weakref.WeakSet()


def new_lock() -> Lock:
    """Returns a lock that is re-entrant, so that a signal handler can save a buffer."""
    return freed_in_forks(threading.RLock())


def freed_in_forks(lock: Lock) -> Lock:
    _locks.add(lock)
    return lock


def tell_of_forks(listener: _ForkListener) -> None:
    """Has `listener.forget_other_threads()` called in every forked child. It may take locks."""
    _listeners.add(listener)


def _start_child() -> None:
    for lock in list(_locks):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    for listener in list(_listeners):
        listener.forget_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_child)
    # The compiler cannot be interrupted, so a fork waits for the kernel that it is at. LLVM is also
    # called outside the compiler's lock, under its own. The last to be registered is taken first.
    for _lock in (ffi.lib._lock._lock, global_compiler_lock):
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
        )
