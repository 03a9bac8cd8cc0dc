"""Saves TensorFlow's threads from becoming Python threads anew for every callback.

Python makes a state for such a thread when it takes the GIL, and frees it afterwards. From 3.11
on that maps and unmaps memory, which takes longer than drawing a batch.
"""

import collections
import ctypes
import threading

# A kept state outlives its thread, at some 20 KB. So only busy threads keep theirs, and the more
# have done so, the busier the next must be: a billion calls keep no more than 2,300.
_CALLS_BEFORE_KEEPING = 16
_MOST_COUNTED = 4096


class _Local(threading.local):
    is_kept = False  # Like any thread-local value, it is lost when the state is freed.


_local = _Local()
_calls: collections.Counter[int] = collections.Counter()
_kept: list[int] = []


def keep_thread_state() -> None:
    """Counts a callback on this thread, and keeps the thread's state once it has had enough."""
    if _local.is_kept:
        return
    if len(_calls) > _MOST_COUNTED:
        _calls.clear()
    thread = threading.get_native_id()
    _calls[thread] += 1
    if _calls[thread] > _CALLS_BEFORE_KEEPING + len(_kept) ** 2 // 4:
        ctypes.pythonapi.PyGILState_Ensure()  # Never released, so its count never falls to 0.
        _local.is_kept = True
        _kept.append(thread)
