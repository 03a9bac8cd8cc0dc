"""An op that updates the priorities of a buffer or a mixture in this process."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from replay_tf.core.jit.decorators import Record
from replay_tf.core.jit.structs import Struct, array_reader, memory_at
from replay_tf.core.jit.vectors import address_of, local_words
from replay_tf.core.local_source import LocalSource
from replay_tf.core.sampling import priorities
from replay_tf.core.sampling.members import UPDATERS, members_at
from replay_tf.core.threads.gate_kernels import enter_gates, leave_gates
from replay_tf.tf import ops
from replay_tf.tf.native import c_api
from replay_tf.tf.native.dispatch import (
    ask_python,
    call_at,
    delete_tensor,
    give_flag,
    input_tensor,
    tensor_data,
    tensor_size,
)
from replay_tf.tf.native.jobs import Job, can_run_natively, native_op


class _Updating(NamedTuple):
    """The addresses of `priorities.update`, and of the buffers' `Members`."""

    update: int
    members: int


_UPDATING = Struct(_Updating(0, 0))
_updating_at, _update = _UPDATING.reader(), UPDATERS.caller(on_error=False)
_keys_at, _priorities_at = array_reader(np.int64), array_reader(np.float64)


def priority_op(source: LocalSource, keys: object, new_priorities: object) -> tf.Tensor:
    """Adds an op that calls `update_priorities`, natively unless it can only raise an error."""
    key_tensor = tf.convert_to_tensor(keys)
    values = tf.convert_to_tensor(new_priorities, dtype_hint=tf.float64)
    are_numbers = key_tensor.dtype.is_integer and (
        values.dtype.is_floating or values.dtype.is_integer
    )
    if not (are_numbers and can_run_natively()):
        update = type(source).update_priorities
        return ops.effect_op(source, update, [key_tensor, values], "update_priorities")
    if values.shape.rank == 0:
        values = tf.fill(tf.shape(key_tensor), values)
    inputs = [tf.cast(key_tensor, tf.int64), tf.cast(values, tf.float64)]
    outputs, name = [((), tf.bool)], "update_priorities"
    return native_op(source, name, lambda: _PriorityJob(source), inputs, outputs, name)[0]


def _run(arguments: int, call_address: int) -> bool:
    """Leaves it to Python only to say what is wrong, or after a long wait for a gate."""
    job, call, tensors = _updating_at(arguments), call_at(call_address), local_words(2)
    tensors[0], tensors[1] = input_tensor(call, 1), input_tensor(call, 2)
    keys = _keys_at(tensor_data(tensors[0]), (tensor_size(tensors[0]),))
    values = _priorities_at(tensor_data(tensors[1]), (tensor_size(tensors[1]),))
    gates, is_done = members_at(job.members).gates, False
    if len(keys) == len(values) and enter_gates(gates):
        is_done = _update(job.update, (job.members, keys, values))
        leave_gates(gates, len(gates))
    if not is_done:
        call.inputs = address_of(tensors)
        ask_python(call_address, 0)
    for tensor in tensors:
        delete_tensor(tensor)
    give_flag(call, 0, True)
    return True


class _PriorityJob(Job):
    op_name = "ReplayUpdatePriorities"
    inputs = "keys: int64", "priorities: double"
    run = _run

    def __init__(self, source: LocalSource) -> None:
        updating = _Updating(UPDATERS.address_of(priorities.update), source.members.address)
        self.arguments = _UPDATING.pack(updating, source.members)

    def answer(self, source: LocalSource, call: Record) -> None:
        keys, values = memory_at(call.inputs, 2 * 8).view(np.int64).tolist()
        source.update_priorities(_copy_of(keys, np.int64), _copy_of(values, np.float64))


def _copy_of(tensor: int, dtype: type[np.number]) -> np.ndarray:
    shape = [c_api.call("Dim", tensor, axis) for axis in range(c_api.call("NumDims", tensor))]
    data = memory_at(c_api.call("TensorData", tensor), math.prod(shape) * np.dtype(dtype).itemsize)
    return data.view(dtype).reshape(shape).copy()
