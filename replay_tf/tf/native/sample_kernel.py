"""The kernel of the sampling op. It runs the same `draw` and `build` as NumPy's `sample` does."""

from typing import NamedTuple

import numpy as np

from replay_tf.core.jit.decorators import Record, record, subroutine
from replay_tf.core.jit.structs import Struct, array_reader
from replay_tf.core.jit.system import atomic_add, counter_at, free, malloc, thread_id
from replay_tf.core.jit.vectors import address_of, local_words
from replay_tf.core.sampling.building import BUILDERS, building_at
from replay_tf.core.sampling.members import DRAWERS, DRAWN, members_at
from replay_tf.core.sampling.output_blocks import SMALLEST_BLOCK, lent_bytes, take_block
from replay_tf.core.sampling.packed_tables import tables_at
from replay_tf.core.sampling.samples import samples_at
from replay_tf.core.threads.gate_kernels import enter_gates, gate_at, leave_gates
from replay_tf.tf.native.c_api import STRING_BYTES, for_kernels
from replay_tf.tf.native.dispatch import (
    NO_MEMORY,
    allocate_output,
    ask_python,
    call_at,
    delete_tensor,
    fail,
    get_code,
    give_flag,
)

# What it may ask of Python. DRAW sets the call's `samples` and `lease`, or neither after a short
# wait. COMPLETE reads the call's `samples` and `outputs`.
DRAW, COMPLETE = range(2)
# On the main thread it lets Python draw now and then, so that Ctrl-C can end a long `reduce`.
_BATCHES_BETWEEN_SIGNALS = 256

OUTPUT = record(
    dtype="i8",
    rank="i8",
    shape="i8",  # The address of its int64 sizes.
    bytes="i8",
    place="i8",  # In the list of outputs that `build` takes, or else -1.
    # For strings: which of each sample's payload_refs they are.
    first_time="i8",
    times="i8",
    first_slot="i8",
    slots="i8",
)


class Sampling(NamedTuple):
    """The arguments of the kernel. Those without a comment are addresses."""

    draw: int
    members: int
    reading: int
    build: int
    building: int
    building_past_cache: int
    most_cached_bytes: (
        int  # While the outputs in use take more, it builds with `building_past_cache`.
    )
    read_ahead: int
    return_block: int
    batch_size: int  # A number of samples.
    helpers: int  # How many may join in.
    outputs: np.ndarray  # OUTPUT [output]
    has_flag: bool  # A last output says whether there is a batch.
    main_thread: int  # Its identifier.
    draws_in_python: bool
    completes_in_python: bool
    delivered: np.ndarray  # int64 [1]: it changes with each batch.


SAMPLING = Struct(
    Sampling._make([*[0] * 11, np.zeros(0, OUTPUT), False, 0, False, False, np.zeros(1, "i8")])
)
_sampling_at, _words_at = SAMPLING.reader(), array_reader(np.int64)
_draw, _build = DRAWERS.caller(on_error=-1), BUILDERS.caller(on_error=False)
_set_output = for_kernels("SetOutput")
_new_tensor, _copy_string = for_kernels("NewTensor"), for_kernels("StringCopy")


@subroutine
def _draw_without_python(job: Sampling, samples: int, leases: np.ndarray) -> bool:
    """Draws if nothing stands in the way, and takes a lease on the frames of each buffer."""
    members = members_at(job.members)
    if job.draws_in_python:
        return False
    if job.delivered[0] % _BATCHES_BETWEEN_SIGNALS == _BATCHES_BETWEEN_SIGNALS - 1:
        if thread_id() == job.main_thread:
            return False
    if not enter_gates(members.gates):
        return False
    is_drawn = True
    for member in members.buffers:
        is_drawn &= tables_at(gate_at(member.gate).tables).is_compiled
    if is_drawn:
        is_drawn = (
            _draw(job.draw, (job.members, job.reading, samples, job.batch_size, False)) == DRAWN
        )
    for number in range(len(leases) if is_drawn else 0):
        leases[number] = tables_at(gate_at(members.buffers[number].gate).tables).readers
        atomic_add(counter_at(leases[number]), "value", 1)
    leave_gates(members.gates, len(members.gates))
    return is_drawn


@subroutine
def _new_output(job: Sampling, call: Record, index: int) -> int:
    """As `allocate_output`. A large output gets memory that was used before."""
    output = job.outputs[index]
    dtype, shape, rank, size = output.dtype, output.shape, output.rank, output.bytes
    if output.place < 0 or size < SMALLEST_BLOCK:
        return allocate_output(call, index, dtype, shape, rank, size)
    address = take_block(size)
    if not address:
        fail(call, NO_MEMORY)
        return 0
    tensor = _new_tensor(dtype, shape, rank, address, size, job.return_block, 0)
    _set_output(call.context, index, tensor, call.status)
    delete_tensor(tensor)
    return address


@subroutine
def _copy_strings(payload_refs: np.ndarray, output: Record, address: int) -> None:
    for sample in range(len(payload_refs)):
        for time in range(output.first_time, output.first_time + output.times):
            for slot in range(output.first_slot, output.first_slot + output.slots):
                source = payload_refs[sample, time, slot]
                if source.length:  # A payload ends in a zero.
                    _copy_string(address, source.address, source.length - 1)
                address += STRING_BYTES


@subroutine
def _give_batch(job: Sampling, call_address: int, addresses: np.ndarray) -> None:
    """Builds the outputs from the call's samples, or else leaves an error in its status."""
    call = call_at(call_address)
    payload_refs = samples_at(
        call.samples, job.batch_size, building_at(job.building).layout
    ).payload_refs
    for index, output in enumerate(job.outputs):
        address = _new_output(job, call, index)
        if get_code(call.status):
            return
        if output.place >= 0:
            addresses[output.place] = address
        if output.slots:
            _copy_strings(payload_refs, output, address)
    call.outputs = address_of(addresses)
    building = job.building_past_cache if lent_bytes() > job.most_cached_bytes else job.building
    arguments = building, call.samples, job.batch_size, call.outputs, job.read_ahead, job.helpers
    if not _build(job.build, arguments):
        fail(call, NO_MEMORY)
    elif job.completes_in_python:
        ask_python(call_address, COMPLETE)
    job.delivered[0] += 1


@subroutine
def _give_no_batch(job: Sampling, call: Record) -> None:
    shape = local_words(1)
    shape[0] = 0
    for index, output in enumerate(job.outputs):
        allocate_output(call, index, output.dtype, address_of(shape), 1, 0)


def run(arguments: int, call_address: int) -> bool:
    """Gives one batch, or leaves an error in the call's status."""
    job, call = _sampling_at(arguments), call_at(call_address)
    buffers, outputs = len(members_at(job.members).buffers), len(job.outputs)
    memory = malloc(
        8 * (buffers + outputs) + job.batch_size * building_at(job.building).layout.size
    )
    if not memory:
        fail(call, NO_MEMORY)
        return True
    leases, addresses = _words_at(memory, (buffers,)), _words_at(memory + 8 * buffers, (outputs,))
    leases[:] = 0
    call.samples = memory + 8 * (buffers + outputs)
    if not _draw_without_python(job, call.samples, leases):
        call.samples = call.lease = 0
        ask_python(call_address, DRAW)
        leases[0] = call.lease

    if not get_code(call.status):
        if call.samples:
            _give_batch(job, call_address, addresses)
        else:
            _give_no_batch(job, call)
    if job.has_flag:
        give_flag(call, outputs, call.samples != 0)

    for lease in leases:
        if lease:
            atomic_add(counter_at(lease), "value", -1)
    free(memory)
    return True
