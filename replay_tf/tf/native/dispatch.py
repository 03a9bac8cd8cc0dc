"""The kernel that TensorFlow calls. It finds a job by its id, and runs it.

A graph can outlive its buffer, or be loaded in another process. So it holds an id that is checked,
and never an address.
"""

import numpy as np
import tensorflow as tf
from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import Record, record, subroutine
from replay_tf.core.jit.structs import array_reader, new_global, record_reader
from replay_tf.core.jit.system import atomic_add, atomic_load
from replay_tf.core.jit.vectors import address_of, bytes_at, local_words
from replay_tf.tf.native.c_api import for_kernels

SLOT = record(
    users="i8",  # How many ops are using it. It comes first, so that a slot is also a COUNTER.
    id="i8",  # Or 0. An id leaves the slot's number when it is divided by MOST_JOBS.
    run="i8",  # The address of a function of RUNNERS.
    arguments="i8",  # The address of what that function needs.
)
MOST_JOBS = 1 << 14
SLOTS = new_global("replay_tf_job_slots", SLOT, MOST_JOBS)

# One run of an op. Python gets its address in a callback.
CALL = record(
    job="i8",
    context="i8",  # The addresses of TensorFlow's context and status.
    status="i8",
    request="i8",  # What a callback is asked to do. The job gives this and the rest their meaning.
    inputs="i8",
    samples="i8",
    outputs="i8",
    lease="i8",
)
RUNNERS = Callbacks(types.boolean(types.int64, types.int64))  # The arguments, and the CALL.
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
_UNKNOWN, _EXHAUSTED = tf.errors.UNKNOWN, tf.errors.RESOURCE_EXHAUSTED
_BOOL = tf.bool.as_datatype_enum

_SLOT_BYTES, _CALL_WORDS = SLOT.itemsize, CALL.itemsize // 8
_slots, _messages = SLOTS.address, _message_table.address
_slot_at, call_at, _words_at = record_reader(SLOT), record_reader(CALL), array_reader(np.int64)
_run = RUNNERS.caller(on_error=False)
_call_back = types.ExternalFunction(CALLBACK_SYMBOL, types.void(types.int64))
_new_status, _delete_status = for_kernels("NewStatus"), for_kernels("DeleteStatus")
_set_status, _report = for_kernels("SetStatus"), for_kernels("OpKernelContext_Failure")
get_code, _get_input = for_kernels("GetCode"), for_kernels("GetInput")
tensor_data, tensor_size = for_kernels("TensorData"), for_kernels("TensorElementCount")
delete_tensor, _allocate_output = for_kernels("DeleteTensor"), for_kernels("AllocateOutput")


@subroutine
def fail(call: Record, message: int) -> None:
    """Makes the op fail with one of the messages above."""
    code = _EXHAUSTED if message == NO_MEMORY else _UNKNOWN
    _set_status(call.status, code, _messages() + message * _MESSAGE_BYTES)


@subroutine
def ask_python(call_address: int, request: int) -> bool:
    """Takes the GIL, for the job's `answer`. Returns False if that has made the op fail."""
    call = call_at(call_address)
    call.request = request
    fail(call, INTERRUPTED)  # It stands if a signal's handler raises before Python can catch that.
    _call_back(call_address)
    return not get_code(call.status)


@subroutine
def input_tensor(call: Record, index: int) -> int:
    """Returns the address of an input's TF_Tensor, which the caller must delete."""
    tensor = local_words(1)
    _get_input(call.context, index, address_of(tensor), call.status)
    return tensor[0]


@subroutine
def allocate_output(call: Record, index: int, dtype: int, shape: int, rank: int, size: int) -> int:
    """Has TensorFlow allocate an output, and returns its address. Check the status before use."""
    tensor = _allocate_output(call.context, index, dtype, shape, rank, size, call.status)
    if not tensor:
        return 0
    address = tensor_data(tensor)
    delete_tensor(tensor)
    return address


@subroutine
def give_flag(call: Record, index: int, value: bool) -> None:
    """Sets an output that is one boolean, unless the op has failed."""
    if not get_code(call.status):
        address = allocate_output(call, index, _BOOL, 0, 0, 1)
        if address:
            bytes_at(address, 1)[0] = value


def compute(_kernel: int, context: int) -> None:
    """Runs the job whose id is the op's first input."""
    call_address = address_of(local_words(_CALL_WORDS))
    call = call_at(call_address)
    call.context, call.status = context, _new_status()
    ids = input_tensor(call, 0)
    call.job = _words_at(tensor_data(ids), (1,))[0] if tensor_size(ids) == 1 else 0
    delete_tensor(ids)

    slot = _slot_at(_slots() + call.job % MOST_JOBS * _SLOT_BYTES)
    atomic_add(slot, "users", 1)
    if not call.job or atomic_load(slot, "id") != call.job:
        fail(call, GONE)
    elif not _run(slot.run, (slot.arguments, call_address)) and not get_code(call.status):
        fail(call, OUT_OF_BOUNDS)
    atomic_add(slot, "users", -1)

    if get_code(call.status):
        _report(context, call.status)
    _delete_status(call.status)
