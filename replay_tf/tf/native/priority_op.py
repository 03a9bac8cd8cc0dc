"""The op that updates priorities."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from replay_tf.core.jit.decorators import Record
from replay_tf.core.jit.structs import Struct, array_reader, memory_at
from replay_tf.core.jit.vectors import address_of, local_words
from replay_tf.core.local_source import LocalSource
from replay_tf.core.sampling import priorities
from replay_tf.core.sampling.draws import members_at
from replay_tf.core.sampling.priorities import UPDATERS
from replay_tf.core.threads.gate_kernels import enter_gates, leave_gates
from replay_tf.tf import ops
from replay_tf.tf.native import c_api
from replay_tf.tf.native.c_api import TF
from replay_tf.tf.native.dispatch import ask_python, call_at, input_tensor, output_flag, words_at
from replay_tf.tf.native.jobs import Job, can_run_natively, native_op

_NAME = "update_priorities"


class _Arguments(NamedTuple):
    """The addresses of `priorities.update`, and of the buffers' `Members`."""

    update: int
    members: int


_ARGUMENTS = Struct(_Arguments(0, 0))
_arguments_at = _ARGUMENTS.reader()
_floats_at = array_reader(np.float64)
_update = UPDATERS.caller(on_error=False)


def priority_op(source: LocalSource, keys: ArrayLike, new_priorities: ArrayLike) -> tf.Tensor:
    """Adds an op that calls `update_priorities`. Python words the error for the wrong dtypes."""
    key_tensor = tf.convert_to_tensor(keys)
    values = tf.convert_to_tensor(new_priorities, dtype_hint=tf.float64)
    are_numbers = values.dtype.is_floating or values.dtype.is_integer
    has_valid_dtypes = key_tensor.dtype.is_integer and are_numbers
    if not (has_valid_dtypes and can_run_natively()):
        return ops.effect_op(source, type(source).update_priorities, [key_tensor, values], _NAME)
    if values.shape.rank == 0:
        values = tf.fill(tf.shape(key_tensor), values)
    inputs = [tf.cast(key_tensor, tf.int64), tf.cast(values, tf.float64)]
    return native_op(source, _NAME, lambda: _PriorityJob(source), inputs, [((), tf.bool)], _NAME)[0]


def _run(arguments_address: int, call_address: int) -> bool:
    """Updates priorities. It calls Python only if the kernel fails, or a gate stays held."""
    job = _arguments_at(arguments_address)
    call = call_at(call_address)
    tensors = local_words(2)
    tensors[0] = input_tensor(call, 1)
    tensors[1] = input_tensor(call, 2)
    keys = words_at(TF.TensorData(tensors[0]), (TF.TensorElementCount(tensors[0]),))
    values = _floats_at(TF.TensorData(tensors[1]), (TF.TensorElementCount(tensors[1]),))
    gates = members_at(job.members).gates
    is_done = False
    if len(keys) == len(values) and enter_gates(gates):
        is_done = _update(job.update, (job.members, keys, values))
        leave_gates(gates, len(gates))
    if not is_done:
        call.inputs = address_of(tensors)
        ask_python(call_address, 0)
    for tensor in tensors:
        TF.DeleteTensor(tensor)
    output_flag(call, 0, True)
    return True


class _PriorityJob(Job):
    op_name = "ReplayUpdatePriorities"
    inputs = "keys: int64", "priorities: double"
    run = _run

    def __init__(self, source: LocalSource) -> None:
        arguments = _Arguments(UPDATERS.address_of(priorities.update), source.members.address)
        self.arguments = _ARGUMENTS.pack(arguments, source.members)

    def answer(self, source: LocalSource, call: Record) -> None:
        keys, values = memory_at(call.inputs, 2 * 8).view(np.int64).tolist()
        source.update_priorities(_copy_of(keys, np.int64), _copy_of(values, np.float64))


def _copy_of(tensor: int, dtype: type[np.number]) -> np.ndarray:
    """Returns a copy of the TF_Tensor at an address."""
    shape = [c_api.call("Dim", tensor, axis) for axis in range(c_api.call("NumDims", tensor))]
    data = memory_at(c_api.call("TensorData", tensor), math.prod(shape) * np.dtype(dtype).itemsize)
    return data.view(dtype).reshape(shape).copy()
