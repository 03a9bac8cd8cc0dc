"""Threads that join in a kernel's work without the GIL. `threads/helpers.py` starts them."""

from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import Record, nogil_kernel, record, subroutine
from replay_tf.core.jit.structs import new_global, record_reader
from replay_tf.core.jit.system import (
    acquire_lock,
    atomic_load,
    atomic_swap,
    back_off,
    compare_and_swap,
    release_lock,
    yield_core,
)

MOST_HELPERS = 63
USUAL_HELPERS = 7  # Unless a task is slow, more would wait for memory. A learner wants cores too.
# The first fields of a task. Its function gets the task's address, and returns False on failure.
TASK_FIELDS = {"function": "i8", "has_failed": "i8"}
TASKS = Callbacks(types.boolean(types.int64))

_MAILBOX = record(
    task="i8",  # 0, the address of a task that is on offer, or its negative while the helper works.
    is_asleep="i8",
    alarm="i8",  # A lock whose release wakes the helper, or 0 if it has not started.
    offers="i8",  # How many tasks it has been offered.
    padding="4i8",  # So that no two mailboxes share a cache line.
)
MAILBOXES = new_global("replay_tf_mailboxes", _MAILBOX, MOST_HELPERS)
_MAILBOX_BYTES = _MAILBOX.itemsize
_mailboxes = MAILBOXES.address
_mailbox_at = record_reader(_MAILBOX)
_task_at = record_reader(record(**TASK_FIELDS))
_run = TASKS.caller(on_error=False)
_LOOKS_BEFORE_YIELDING = 100_000  # That takes tens of microseconds, in which helpers mostly finish.
_YIELDS_BEFORE_SLEEPING = 400
_MOST_OFFERS_IN_A_WATCH = 3  # More than that means that the helper lost its core as it watched.
_SLEEPS_BETWEEN_WATCHES = 48


@subroutine
def _work_on(address: int) -> None:
    task = _task_at(address)
    if not _run(task.function, (address,)):
        task.has_failed = True


@subroutine
def work_together(address: int, helpers: int) -> bool:
    """Runs the task at an address on this thread, and on up to so many helpers that are free.

    It waits only for helpers that have begun. Returns whether all succeeded.
    """
    offered = 0
    candidates = max(helpers, USUAL_HELPERS)
    for number in range(candidates):
        mailbox = _mailbox_at(_mailboxes() + number * _MAILBOX_BYTES)
        if offered < helpers and mailbox.alarm and compare_and_swap(mailbox, "task", 0, address):
            offered += 1
            mailbox.offers += 1
            if atomic_swap(mailbox, "is_asleep", 0):
                release_lock(mailbox.alarm)
    _work_on(address)
    for number in range(candidates if offered else 0):
        mailbox = _mailbox_at(_mailboxes() + number * _MAILBOX_BYTES)
        compare_and_swap(mailbox, "task", address, 0)
        looks = waited = 0
        while atomic_load(mailbox, "task") == -address:
            looks += 1
            if looks > _LOOKS_BEFORE_YIELDING:
                waited = back_off(waited)
    return not _task_at(address).has_failed


@subroutine
def _watch_for_task(mailbox: Record) -> bool:
    """Stays awake for a moment. Returns whether that paid: a task came, and few were missed."""
    offers = atomic_load(mailbox, "offers")
    for _ in range(_YIELDS_BEFORE_SLEEPING):
        if atomic_load(mailbox, "task"):
            return atomic_load(mailbox, "offers") - offers <= _MOST_OFFERS_IN_A_WATCH
        yield_core()
    return False


@subroutine
def _sleep(mailbox: Record) -> None:
    atomic_swap(mailbox, "is_asleep", 1)
    # A task may have come meanwhile. If its owner has seen the flag, it rings the alarm.
    if not (atomic_load(mailbox, "task") and atomic_swap(mailbox, "is_asleep", 0)):
        acquire_lock(mailbox.alarm, 1)


@nogil_kernel
def serve(number: int, alarm: int) -> None:
    """Runs one helper thread, for ever. `alarm` is a new lock of its own.

    To wake takes as long as its part of a small batch, so it stays awake between tasks that come
    back to back. It sleeps if they come seldom, or if a busy thread takes its core meanwhile.
    """
    mailbox = _mailbox_at(_mailboxes() + number * _MAILBOX_BYTES)
    acquire_lock(alarm, 1)
    atomic_swap(mailbox, "alarm", alarm)
    sleeps_due = 0
    while True:
        address = atomic_load(mailbox, "task")
        if address and compare_and_swap(mailbox, "task", address, -address):
            _work_on(address)
            atomic_swap(mailbox, "task", 0)
        elif sleeps_due:
            sleeps_due -= 1
            _sleep(mailbox)
        elif not _watch_for_task(mailbox):
            sleeps_due = _SLEEPS_BETWEEN_WATCHES
