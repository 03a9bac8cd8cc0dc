"""Saves TensorFlow's threads from becoming Python threads anew for every callback.

Python makes a state for such a thread when it takes the GIL, and frees it afterwards. From 3.11
on that maps and unmaps memory, which takes longer than drawing a batch.
"""

import collections
import ctypes
import threading

# A state that is kept outlives its thread, at some 20 KB. So only busy threads keep theirs.
_CALLS_BEFORE_KEEPING, _MOST_KEPT = 16, 256
_MOST_COUNTED = 4096


class _Local(threading.local):
    is_kept = False  # It goes with the state.


_local = _Local()
_calls: collections.Counter[int] = collections.Counter()
_kept: list[int] = []


def keep_thread_state() -> None:
    if _local.is_kept or len(_kept) >= _MOST_KEPT:
        return
    if len(_calls) > _MOST_COUNTED:
        _calls.clear()
    _calls[thread := threading.get_native_id()] += 1
    if _calls[thread] > _CALLS_BEFORE_KEEPING:
        ctypes.pythonapi.PyGILState_Ensure()  # Never released, so its count never falls to 0.
        _local.is_kept = True
        _kept.append(thread)
