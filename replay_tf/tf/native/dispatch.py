"""The kernel that TensorFlow calls for each of our ops. It finds the op's job, and runs it.

A *job* is what an op does for one buffer or mixture: a compiled function and its arguments. A graph
can outlive its buffer, or be loaded in another process. So it holds the job's id, which is checked
here, and never an address.
"""

import numpy as np
import tensorflow as tf
from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import Record, record, subroutine
from replay_tf.core.jit.structs import array_reader, new_global, record_reader
from replay_tf.core.jit.system import atomic_add, atomic_load
from replay_tf.core.jit.vectors import address_of, bytes_at, local_words
from replay_tf.tf.native.c_api import TF

JOB = record(
    users="i8",  # How many ops are running it. It comes first, so that a JOB is also a COUNTER.
    id="i8",  # It is 0 in a free record. Otherwise `id % MOST_JOBS` is the record's index.
    run="i8",  # The address of a function of RUNNERS.
    arguments="i8",  # The address of what that function needs.
)
MOST_JOBS = 1 << 14
JOBS = new_global("replay_tf_job_slots", JOB, MOST_JOBS)

# One run of an op. Python gets its address in a callback.
CALL = record(
    job_id="i8",
    context="i8",  # The addresses of TensorFlow's context and status.
    status="i8",
    request="i8",  # What a callback is asked to do. The job gives this and the rest their meaning.
    inputs="i8",
    samples="i8",
    count="i8",
    outputs="i8",
    lease="i8",
)
# A runner takes the addresses of its arguments and of the CALL. It returns True, since False
# stands for an exception.
RUNNERS = Callbacks(types.boolean(types.int64, types.int64))
OP_KERNELS = Callbacks(types.void(types.int64, types.int64), is_for_c=True)
CALLBACK_SYMBOL = "replay_tf_callback"

_MESSAGES = (
    b"ClosedError: the buffer has been deleted, or is another process's; keep a reference to it",
    b"a signal interrupted the op's call into Python",
    b"MemoryError: there is no memory left for a batch",
    b"IndexError: a kernel of replay_tf failed a bounds check",
)
GONE, INTERRUPTED, NO_MEMORY, OUT_OF_BOUNDS = range(len(_MESSAGES))
_MESSAGE_BYTES = 128
_message_table = new_global("replay_tf_messages", np.dtype(f"S{_MESSAGE_BYTES}"), len(_MESSAGES))
_message_table.records[:] = _MESSAGES

# A kernel cannot read the attributes of Python objects, so it gets these as globals.
_BOOL = tf.bool.as_datatype_enum
_INT64 = tf.int64.as_datatype_enum
_JOB_BYTES = JOB.itemsize
_CALL_WORDS = CALL.itemsize // 8
_jobs_address = JOBS.address
_messages_address = _message_table.address
_job_at = record_reader(JOB)
call_at = record_reader(CALL)
words_at = array_reader(np.int64)
_run = RUNNERS.caller(on_error=False)
_call_back = types.ExternalFunction(CALLBACK_SYMBOL, types.void(types.int64))


@subroutine
def fail(call: Record, message: int) -> None:
    """Makes the op fail with one of the messages above."""
    code = tf.errors.RESOURCE_EXHAUSTED if message == NO_MEMORY else tf.errors.UNKNOWN
    TF.SetStatus(call.status, code, _messages_address() + message * _MESSAGE_BYTES)


@subroutine
def ask_python(call_address: int, request: int) -> None:
    """Takes the GIL and runs the job's `answer`, which leaves any error in the call's status."""
    call = call_at(call_address)
    call.request = request
    fail(call, INTERRUPTED)  # It stands if a signal's handler raises before Python can catch that.
    _call_back(call_address)


@subroutine
def input_tensor(call: Record, index: int) -> int:
    """Returns the address of an input's TF_Tensor, which the caller must delete."""
    tensor = local_words(1)
    TF.GetInput(call.context, index, address_of(tensor), call.status)
    return tensor[0]


@subroutine
def allocate_output(call: Record, index: int, dtype: int, shape: int, rank: int, size: int) -> int:
    """Has TensorFlow allocate an output, and returns its address. Check the status before use."""
    tensor = TF.AllocateOutput(call.context, index, dtype, shape, rank, size, call.status)
    if not tensor:
        return 0
    address = TF.TensorData(tensor)
    TF.DeleteTensor(tensor)
    return address


@subroutine
def output_flag(call: Record, index: int, value: bool) -> None:
    """Sets an output that is one boolean, unless the op has failed."""
    if not TF.GetCode(call.status):
        address = allocate_output(call, index, _BOOL, 0, 0, 1)
        if address:
            bytes_at(address, 1)[0] = value


@subroutine
def output_number(call: Record, index: int, value: int) -> None:
    """Sets an output that is one int64, unless the op has failed."""
    if not TF.GetCode(call.status):
        address = allocate_output(call, index, _INT64, 0, 0, 8)
        if address:
            words_at(address, (1,))[0] = value


def compute(_kernel: int, context: int) -> None:
    """Runs the job whose id is the op's first input."""
    call_address = address_of(local_words(_CALL_WORDS))
    call = call_at(call_address)
    call.context = context
    call.status = TF.NewStatus()
    ids = input_tensor(call, 0)
    call.job_id = words_at(TF.TensorData(ids), (1,))[0] if TF.TensorElementCount(ids) == 1 else 0
    TF.DeleteTensor(ids)

    job = _job_at(_jobs_address() + call.job_id % MOST_JOBS * _JOB_BYTES)
    atomic_add(job, "users", 1)  # This comes before the check, so that the job's memory stays.
    if not call.job_id or atomic_load(job, "id") != call.job_id:
        fail(call, GONE)
    elif not _run(job.run, (job.arguments, call_address)) and not TF.GetCode(call.status):
        fail(call, OUT_OF_BOUNDS)
    atomic_add(job, "users", -1)

    if TF.GetCode(call.status):
        TF.OpKernelContext_Failure(context, call.status)
    TF.DeleteStatus(call.status)
