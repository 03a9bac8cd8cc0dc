"""Makes a fork wait for kernels that are in a C library, whose locks a child cannot free."""

import os
import threading
import time

from replay_tf.core.jit.decorators import record, subroutine
from replay_tf.core.jit.structs import new_global, record_reader
from replay_tf.core.jit.system import atomic_add, atomic_load, back_off

_COUNTS = record(calls="i8", forks="i8")  # They count those that are under way.
_POLL_SECONDS = 1e-4

_counts = new_global("replay_tf_calls_and_forks", _COUNTS)
_counts_address = _counts.address
_counts_at = record_reader(_COUNTS)


@subroutine
def hold_up_forks() -> None:
    """Waits for any fork, and keeps the next waiting until `allow_forks`. Use no Python between."""
    counts = _counts_at(_counts_address())
    waited = 0
    atomic_add(counts, "calls", 1)
    while atomic_load(counts, "forks"):
        atomic_add(counts, "calls", -1)
        waited = back_off(waited)
        atomic_add(counts, "calls", 1)


@subroutine
def allow_forks() -> None:
    atomic_add(_counts_at(_counts_address()), "calls", -1)


def _before_fork() -> None:
    with threading.Lock():  # This is a memory barrier before the count of calls is read.
        _counts.records["forks"] += 1
    while _counts.records["calls"][0]:
        time.sleep(_POLL_SECONDS)


def _after_fork() -> None:
    _counts.records["forks"] -= 1


def _start_child() -> None:
    _counts.records.fill(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_start_child
    )
