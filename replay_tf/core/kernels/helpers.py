"""Threads that join in a kernel's work without the GIL. `support/cores.py` starts them."""

from numba import types

from replay_tf.core.kernels.callbacks import Callbacks
from replay_tf.core.kernels.jit import nogil_kernel, record, subroutine
from replay_tf.core.kernels.structs import new_global, record_reader
from replay_tf.core.kernels.system import (
    acquire_lock,
    atomic_load,
    atomic_swap,
    back_off,
    compare_and_swap,
    release_lock,
)

MOST_HELPERS = 7  # More would wait for memory, and a learner wants some cores too.
# The first fields of a job. Its function gets the job's address, and returns whether it succeeded.
JOB_FIELDS = {"function": "i8", "has_failed": "i8"}
JOBS = Callbacks(types.boolean(types.int64))

_MAILBOX = record(
    job="i8",  # 0, the address of a job that is on offer, or its negative while the helper works.
    is_asleep="i8",
    alarm="i8",  # A lock whose release wakes the helper, or 0 if it has not started.
    padding="5i8",  # So that no two mailboxes share a cache line.
)
MAILBOXES = new_global("replay_tf_mailboxes", _MAILBOX, MOST_HELPERS)
_MAILBOX_BYTES = _MAILBOX.itemsize
_mailboxes, _mailbox_at = MAILBOXES.address, record_reader(_MAILBOX)
_job_at, _run = record_reader(record(**JOB_FIELDS)), JOBS.caller(on_error=False)
_LOOKS_BEFORE_YIELDING = 100_000  # Tens of microseconds, in which a helper mostly finishes.


@subroutine
def _work_on(address: int) -> None:
    job = _job_at(address)
    if not _run(job.function, (address,)):
        job.has_failed = True


@subroutine
def work_together(address: int, helpers: int) -> bool:
    """Runs the job at an address on this thread, and on up to so many helpers that are free.

    It waits only for helpers that have begun. Returns whether all succeeded.
    """
    offered = 0
    for number in range(MOST_HELPERS):
        mailbox = _mailbox_at(_mailboxes() + number * _MAILBOX_BYTES)
        if offered < helpers and mailbox.alarm and compare_and_swap(mailbox, "job", 0, address):
            offered += 1
            if atomic_swap(mailbox, "is_asleep", 0):
                release_lock(mailbox.alarm)
    _work_on(address)
    for number in range(MOST_HELPERS if offered else 0):
        mailbox = _mailbox_at(_mailboxes() + number * _MAILBOX_BYTES)
        compare_and_swap(mailbox, "job", address, 0)
        looks = waited = 0
        while atomic_load(mailbox, "job") == -address:
            looks += 1
            if looks > _LOOKS_BEFORE_YIELDING:
                waited = back_off(waited)
    return not _job_at(address).has_failed


@nogil_kernel
def serve(number: int, alarm: int) -> None:
    """Is the life of one helper thread. `alarm` is a new lock of its own.

    It sleeps between jobs. To spin would gain little, and lose its core to any busy thread.
    """
    mailbox = _mailbox_at(_mailboxes() + number * _MAILBOX_BYTES)
    acquire_lock(alarm, 1)
    atomic_swap(mailbox, "alarm", alarm)
    while True:
        address = atomic_load(mailbox, "job")
        if address and compare_and_swap(mailbox, "job", address, -address):
            _work_on(address)
            atomic_swap(mailbox, "job", 0)
        else:
            atomic_swap(mailbox, "is_asleep", 1)
            # A job may have come meanwhile. If its owner has seen the flag, it rings the alarm.
            if not (atomic_load(mailbox, "job") and atomic_swap(mailbox, "is_asleep", 0)):
                acquire_lock(alarm, 1)
