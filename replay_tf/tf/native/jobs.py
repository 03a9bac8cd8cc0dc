"""Python's side of an op: it gives a job its id, answers its calls, and takes the id back."""

import ctypes
import os
import secrets
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar

import numpy as np
import tensorflow as tf
from llvmlite import binding

from replay_tf.core.errors import ReplayError
from replay_tf.core.jit.decorators import Kernel, Record
from replay_tf.core.jit.structs import Packed, record_in_place
from replay_tf.core.local_source import LocalSource
from replay_tf.core.sampling import output_pool
from replay_tf.core.threads.gate import Lease, retire_at_last
from replay_tf.core.threads.locks import new_lock
from replay_tf.tf import ops
from replay_tf.tf.native import c_api, dispatch
from replay_tf.tf.native.dispatch import CALL, JOBS, MOST_JOBS


class Job:
    """What an op does for one source. It outlives that source, and must not refer to it."""

    op_name: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]] = ()  # The declarations of the op's inputs after the id.
    run: ClassVar[Kernel]  # It has the signature of `dispatch.RUNNERS`.
    arguments: Packed  # They are passed to `run`, and keep alive all that it reads.
    # Starting the job sets this to a weak reference.
    source: Callable[[], LocalSource | None] = staticmethod(lambda: None)

    def answer(self, source: LocalSource, call: Record) -> None:
        """Does what the kernel has called back for."""
        raise NotImplementedError


_lock = new_lock()
_jobs: dict[int, Job] = {}  # By id.
_ids_of: weakref.WeakKeyDictionary[LocalSource, dict[Hashable, int]] = weakref.WeakKeyDictionary()
_registered_ops: set[str] = set()


def can_run_natively() -> bool:
    """Tells whether a native op can be made now: that takes a graph, and the C interface."""
    has_room = len(_jobs) < MOST_JOBS // 2
    return not tf.executing_eagerly() and has_room and c_api.is_available()


def native_op(
    source: LocalSource,
    key: Hashable,
    new_job: Callable[[], Job],
    inputs: Sequence[tf.Tensor],
    outputs: ops.Outputs,
    name: str,
) -> list[tf.Tensor]:
    """Adds an op to the graph. All the source's ops with one `key` share a job."""
    ops.register_core(source)
    with _lock:
        if source not in _ids_of:
            _ids_of[source] = {}
            weakref.finalize(source, _end_jobs, _ids_of[source]).atexit = False
        ids = _ids_of[source]
        if key not in ids:
            ids[key] = _start_job(source, new_job())
    dtypes = [tf.as_dtype(dtype) for _, dtype in outputs]
    listed = tf.compat.v1.AttrValue.ListValue(type=[dtype.as_datatype_enum for dtype in dtypes])
    op = tf.compat.v1.get_default_graph().create_op(
        _jobs[ids[key]].op_name,
        [tf.constant(ids[key], tf.int64), *inputs],
        dtypes,
        name=name,
        attrs={"Tout": tf.compat.v1.AttrValue(list=listed)},
    )
    for tensor, (shape, _) in zip(op.outputs, outputs):
        tensor.set_shape(shape)
    return list(op.outputs)


def _start_job(source: LocalSource, job: Job) -> int:
    """Lists a job where `dispatch.compute` finds it, and returns its id."""
    if job.op_name not in _registered_ops:
        compute = dispatch.OP_KERNELS.address_of(dispatch.compute)
        _registered_ops.add(job.op_name)  # First, since to register it twice ends the process.
        c_api.register_op(job.op_name, ["job: int64", *job.inputs], compute)
    for gate in source.gates:
        gate.admit_ops()
    index = int(np.argmin(JOBS.records["id"] | JOBS.records["users"]))  # Both are 0 if it is free.
    job_id = (1 + secrets.randbits(48)) * MOST_JOBS + index
    job.source = weakref.ref(source)
    _jobs[job_id] = job
    JOBS.records["run"][index] = dispatch.RUNNERS.address_of(type(job).run)
    JOBS.records["arguments"][index] = job.arguments.address
    JOBS.records["id"][index] = job_id
    return job_id


def _withdraw(job_id: int) -> None:
    """Makes the ops that start from now on fail. A finalizer calls it, so it waits for no lock."""
    with threading.Lock():  # This is a memory barrier before the count of users is read.
        JOBS.records["id"][job_id % MOST_JOBS] = 0


def _end_jobs(ids: dict[Hashable, int]) -> None:
    """Keeps new ops away from a deleted source, and frees its memory once the others are done."""
    for job_id in ids.values():
        _withdraw(job_id)
        users_address = JOBS.records[job_id % MOST_JOBS :].ctypes.data
        retire_at_last(Lease(_jobs[job_id], users_address))
        del _jobs[job_id]
    output_pool.release()


@ctypes.CFUNCTYPE(None, ctypes.c_int64)
def _call_back(call_address: int) -> None:
    """Runs a job's `answer` for `dispatch.ask_python`, and puts the outcome in the status."""
    call = record_in_place(CALL, call_address)
    try:
        job = _jobs.get(call.job_id) or Job()  # One that has ended has no source, which raises.
        ops.run_callback(job.source, job.answer, call)
    except BaseException as error:
        message = f"{type(error).__name__}: {error}"
        if not isinstance(error, ReplayError):
            message += f"\n{traceback.format_exc()}"
        c_api.call("SetStatus", call.status, _code_of(error), message.encode(errors="replace"))
    else:
        c_api.call("SetStatus", call.status, tf.errors.OK, b"")


def _code_of(error: BaseException) -> int:
    """Returns the code that `tf.numpy_function` gives such an error, unless that ends a dataset."""
    if isinstance(error, ValueError | TypeError):
        return tf.errors.INVALID_ARGUMENT
    if isinstance(error, NotImplementedError):
        return tf.errors.UNIMPLEMENTED
    return tf.errors.RESOURCE_EXHAUSTED if isinstance(error, MemoryError) else tf.errors.UNKNOWN


def _end_all_jobs(deadline: float) -> None:
    """Waits for the ops that are running, since Python is about to free what they read."""
    for job_id in list(_jobs):
        _withdraw(job_id)
    while JOBS.records["users"].any() and time.monotonic() < deadline:
        time.sleep(0.001)


def _forget_other_threads() -> None:
    users = JOBS.records["users"]
    users[users != 0] = 0  # To write to every record would copy all of their pages.


binding.add_symbol(dispatch.CALLBACK_SYMBOL, ctypes.cast(_call_back, ctypes.c_void_p).value)
ops.after_the_last_callback.append(_end_all_jobs)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
