"""Shares the rebuilding of a batch's stacks among threads, each with scratch space of its own."""

from typing import NamedTuple

import numpy as np
from numba import types

from replay_tf.core.codecs import stacks
from replay_tf.core.codecs.payload_refs import PAYLOAD_REF
from replay_tf.core.codecs.stacks import HELD_FRAME, TARGET
from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import nogil_kernel, record
from replay_tf.core.jit.structs import Struct, array_reader, record_reader, strided_array_reader
from replay_tf.core.jit.system import free, malloc
from replay_tf.core.jit.vectors import LINE, address_of, bytes_at, local_words
from replay_tf.core.threads.helper_kernels import TASK_FIELDS, work_together


class Rebuilding(NamedTuple):
    """How the frames of each sample become stacks."""

    targets: np.ndarray  # TARGET [target]
    times: int  # The shape of a sample's payload_refs.
    slots: int
    places: int  # How many decoded frames a thread keeps.
    scratch_bytes: int  # For all of those, in whole cache lines.
    work: int  # The address of `rebuild_some`.


REBUILDING = Struct(Rebuilding(np.zeros(0, TARGET), 0, 0, 0, 0, 0))
REBUILDERS = Callbacks(types.boolean(*[types.int64] * 7))  # As `rebuild_all`.
_TASK = record(
    **TASK_FIELDS,
    rebuilding="i8",
    payload_refs="i8",
    codecs="i8",
    stride="i8",
    count="i8",
    outputs="i8",
    threads="i8",
    claimed="(1,)i8",
)
_TASK_WORDS = _TASK.itemsize // 8
_PLACE_BYTES = HELD_FRAME.itemsize + 8
_task_at, _rebuilding_at = record_reader(_TASK), REBUILDING.reader()
_payload_refs_at, _codecs_at = strided_array_reader(PAYLOAD_REF, 3), strided_array_reader(np.int64)
_held_at, _words_at = array_reader(HELD_FRAME), array_reader(np.int64)


@nogil_kernel
def rebuild_all(
    rebuilding: int,
    payload_refs: int,
    codecs: int,
    stride: int,
    count: int,
    outputs: int,
    helpers: int,
) -> bool:
    """Builds the stacks of `count` samples. Returns False if there was no memory for that.

    The first sample has its payload_refs at one address, and the address of its CODEC table at another.
    Those of the next are `stride` bytes further on. `outputs` lists the address of each target.
    """
    address = address_of(local_words(_TASK_WORDS))
    task = _task_at(address)
    task.function, task.has_failed = _rebuilding_at(rebuilding).work, False
    task.rebuilding, task.outputs = rebuilding, outputs
    task.payload_refs, task.codecs, task.stride, task.count = payload_refs, codecs, stride, count
    task.threads, task.claimed[0] = 1 + helpers, 0
    return work_together(address, helpers)


def rebuild_some(address: int) -> bool:
    """Does one thread's part of `rebuild_all`."""
    task = _task_at(address)
    rebuilding = _rebuilding_at(task.rebuilding)
    places, targets = rebuilding.places, rebuilding.targets
    memory = malloc(LINE + rebuilding.scratch_bytes + places * _PLACE_BYTES)
    if not memory:
        return False
    scratch = bytes_at(memory + -memory % LINE, rebuilding.scratch_bytes)
    held = _held_at(address_of(scratch) + len(scratch), (places,))
    planes = _words_at(address_of(held) + places * held.itemsize, (places,))
    payload_refs = _payload_refs_at(
        task.payload_refs, (task.count, rebuilding.times, rebuilding.slots), task.stride
    )
    codecs = _codecs_at(task.codecs, (task.count,), task.stride)
    outputs = _words_at(task.outputs, (len(targets),))
    progress = task.claimed, task.threads
    stacks.rebuild(payload_refs, codecs, targets, outputs, *progress, scratch, held, planes)
    free(memory)
    return True
