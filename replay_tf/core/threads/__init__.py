"""Locks, the gate between Python and the native ops, and helper threads.

An exception at any line must leave a buffer sound, which `tests/core/test_interruptions.py` tries.
So the core uses only bare locks: a Ctrl-C inside a Python wrapper, such as a `Condition` or an
executor, can leave one held.
"""
