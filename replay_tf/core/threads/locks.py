"""Locks that a forked child can take, whichever of its parent's threads held them.

To the child, those threads were interrupted, which leaves a buffer sound wherever it happens.
"""

import os
import threading
import weakref
from typing import Any

from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock as _compiling

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()
_keepers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def new_lock() -> Any:
    """Re-entrant, so that a signal handler can save a buffer."""
    return freed_in_forks(threading.RLock())


def freed_in_forks(lock: Any) -> Any:
    _locks.add(lock)
    return lock


def tell_of_forks(keeper: Any) -> None:
    """Has `keeper.forget_other_threads()` called in every forked child."""
    _keepers.add(keeper)


def _free_orphans() -> None:
    for keeper in list(_keepers):
        keeper.forget_other_threads()
    for lock in list(_locks):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_orphans)
    # The compiler cannot be interrupted, so a fork waits for the kernel that it is at. LLVM is also
    # called outside the compiler's lock, under its own. The last to be registered is taken first.
    for _lock in (ffi.lib._lock._lock, _compiling):
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
        )
