"""The kernel of the sampling op. It runs the same `draw` and `build` as NumPy's `sample` does.

The op of `epoch_op.py` has this kernel too, which there runs `take_next` in place of `draw`.
"""

from typing import NamedTuple

import numpy as np

from replay_tf.core.frames.disk.mapped_file import unchecked_region
from replay_tf.core.jit.decorators import Record, record, subroutine
from replay_tf.core.jit.structs import Struct
from replay_tf.core.jit.system import atomic_add, counter_at, free, malloc, thread_id
from replay_tf.core.jit.vectors import address_of, local_words
from replay_tf.core.sampling.building import BUILDERS, build_arguments_at
from replay_tf.core.sampling.draws import DRAWERS, DRAWN, members_at
from replay_tf.core.sampling.epochs import EPOCH, NEEDS_PYTHON, TAKERS, epoch_at
from replay_tf.core.sampling.output_pool import SMALLEST_BLOCK, bytes_in_use, take_block
from replay_tf.core.sampling.packed_tables import tables_at
from replay_tf.core.sampling.samples import samples_at
from replay_tf.core.threads.gate_kernels import enter_gates, gate_at, leave_gates
from replay_tf.tf.native.c_api import STRING_BYTES, TF
from replay_tf.tf.native.dispatch import (
    NO_MEMORY,
    allocate_output,
    ask_python,
    call_at,
    fail,
    input_tensor,
    output_flag,
    output_number,
    words_at,
)

# These are the requests that it makes of Python. DRAW sets the call's `samples`, their `count` and
# a `lease`, or nothing while a wait goes on. In an epoch, the call's `inputs` is the EPOCH.
# COMPLETE reads the call's `samples` and `outputs`. The other two read its `samples`: CHECK checks
# their parts of mapped files, and EXPLAIN raises the reason why they could not be built.
DRAW, COMPLETE, CHECK, EXPLAIN = range(4)
# On the main thread it lets Python draw now and then, so that Ctrl-C can end a long `reduce`.
# That does not help an epoch, whose op tf.data runs on another thread.
_BATCHES_BETWEEN_SIGNALS = 256
_MOST_AXES = 32  # An output has a leaf's 16 at most, and those of batch, time and history.
_EPOCH_WORDS = EPOCH.itemsize // 8

OUTPUT = record(
    dtype="i8",
    rank="i8",
    shape="i8",  # The address of its int64 sizes, in a full batch.
    item_bytes="i8",
    build_index="i8",  # Its index among the outputs that `build` fills, or -1 if it is not one.
    # For an output of strings, these say which of each sample's payloads it has.
    first_time="i8",
    times="i8",
    first_slot="i8",
    slots="i8",
)


class Arguments(NamedTuple):
    """What the kernel needs to sample one source. The first nine fields are addresses."""

    draw: int  # The function `draws.draw`, and then the two tuples that it takes.
    members: int
    draw_arguments: int
    take_next: int  # The function `epochs.take_next` in an epoch, and otherwise 0.
    build: int  # The function `building.build`, and then two choices of the tuple that it takes.
    build_arguments: int
    build_arguments_past_cache: int
    read_ahead: int  # The state of what reads a directory's files ahead, or 0.
    return_block: int  # The function that TensorFlow calls when it frees a large output.
    most_cached_bytes: (
        int  # While the outputs in use take more, `build_arguments_past_cache` is chosen.
    )
    batch_size: int
    helpers: int  # How many threads may help to build a batch.
    main_thread: int
    has_ready_flag: bool  # One more output says whether there is a batch.
    draws_in_python: bool
    completes_in_python: bool
    outputs: np.ndarray  # An OUTPUT for each array of the batch.
    mapped_files: np.ndarray  # The `regions_address` of each.
    delivered: np.ndarray  # Its one element counts the batches.


_ZEROS = Arguments._make(0 for _ in Arguments._fields)
_WORDS = np.zeros(1, np.int64)
ARGUMENTS = Struct(
    _ZEROS._replace(outputs=np.zeros(0, OUTPUT), mapped_files=_WORDS, delivered=_WORDS)
)
_arguments_at = ARGUMENTS.reader()
_draw = DRAWERS.caller(on_error=-1)
_take_next = TAKERS.caller(on_error=NEEDS_PYTHON)
_build = BUILDERS.caller(on_error=False)


def run(arguments_address: int, call_address: int) -> bool:
    """Outputs one batch, or leaves an error in the call's status."""
    job = _arguments_at(arguments_address)
    if not job.take_next:
        _give_batch(job, call_address)
        return True

    call = call_at(call_address)
    keys = input_tensor(call, 1)
    offset = input_tensor(call, 2)
    call.inputs = address_of(local_words(_EPOCH_WORDS))
    epoch = epoch_at(call.inputs)
    epoch.keys = TF.TensorData(keys)
    epoch.num_keys = TF.TensorElementCount(keys)
    epoch.offset = words_at(TF.TensorData(offset), (1,))[0]
    _give_batch(job, call_address)
    output_number(call, len(job.outputs), epoch.offset)
    TF.DeleteTensor(keys)
    TF.DeleteTensor(offset)
    return True


@subroutine
def _give_batch(job: Arguments, call_address: int) -> None:
    """Gets the samples, with Python's help if need be, and builds the outputs from them."""
    call = call_at(call_address)

    # One allocation holds a lease for each buffer, an address for each output, and the samples.
    buffers = len(members_at(job.members).buffers)
    words = buffers + len(job.outputs)
    memory = malloc(
        8 * words + job.batch_size * build_arguments_at(job.build_arguments).layout.size
    )
    if not memory:
        fail(call, NO_MEMORY)
        return
    leases = words_at(memory, (buffers,))
    leases[:] = 0
    addresses = words_at(memory + 8 * buffers, (len(job.outputs),))
    call.samples = memory + 8 * words

    if not _draw_without_python(job, call, leases):
        call.samples = call.lease = 0
        ask_python(call_address, DRAW)
        leases[0] = call.lease

    if not TF.GetCode(call.status):
        if call.samples:
            _output_batch(job, call_address, addresses)
        else:
            _output_empty_batch(job, call)
    if job.has_ready_flag:
        output_flag(call, len(job.outputs), call.samples != 0)

    for lease in leases:
        if lease:
            atomic_add(counter_at(lease), "value", -1)
    free(memory)


@subroutine
def _draw_without_python(job: Arguments, call: Record, leases: np.ndarray) -> bool:
    """Draws the samples if that needs no Python, and tells whether it did.

    Frames are decoded after the gates are left. So it takes a *lease* on each buffer: it adds one
    to a count of readers, which keeps their memory. The counts' addresses go into `leases`.
    """
    members = members_at(job.members)
    is_time_for_signals = (job.delivered[0] + 1) % _BATCHES_BETWEEN_SIGNALS == 0
    if job.draws_in_python or (is_time_for_signals and thread_id() == job.main_thread):
        return False
    if not enter_gates(members.gates):
        return False
    are_codecs_compiled = True
    for member in members.buffers:
        are_codecs_compiled &= tables_at(gate_at(member.gate).tables).is_compiled
    is_drawn = are_codecs_compiled and _fill_samples(job, call)
    if is_drawn:
        for number, member in enumerate(members.buffers):
            leases[number] = tables_at(gate_at(member.gate).tables).readers
            atomic_add(counter_at(leases[number]), "value", 1)
    leave_gates(members.gates, len(members.gates))
    return is_drawn


@subroutine
def _fill_samples(job: Arguments, call: Record) -> bool:
    """Fills in the call's samples and their count, and tells whether it could."""
    arguments = job.members, job.draw_arguments, call.samples, job.batch_size
    if job.take_next:
        call.count = _take_next(job.take_next, (*arguments, call.inputs))
        return call.count != NEEDS_PYTHON
    call.count = job.batch_size
    return _draw(job.draw, (*arguments, False)) == DRAWN


@subroutine
def _output_batch(job: Arguments, call_address: int, addresses: np.ndarray) -> None:
    """Builds the outputs from the call's samples, or else leaves an error in its status."""
    call = call_at(call_address)
    samples = samples_at(call.samples, call.count, build_arguments_at(job.build_arguments).layout)
    for regions_address in job.mapped_files:
        if unchecked_region(regions_address, samples.payload_refs) >= 0:
            ask_python(call_address, CHECK)
            if TF.GetCode(call.status):
                return
    for index, output in enumerate(job.outputs):
        address = _new_output(job, call, index)
        if TF.GetCode(call.status):
            return
        if output.build_index >= 0:
            addresses[output.build_index] = address
        if output.slots:
            _copy_strings(samples.payload_refs, output, address)
    call.outputs = address_of(addresses)
    building = (
        job.build_arguments_past_cache
        if bytes_in_use() > job.most_cached_bytes
        else job.build_arguments
    )
    arguments = building, call.samples, call.count, call.outputs, job.read_ahead, job.helpers
    if not _build(job.build, arguments):
        ask_python(call_address, EXPLAIN)
    elif job.completes_in_python:
        ask_python(call_address, COMPLETE)
    job.delivered[0] += 1


@subroutine
def _output_empty_batch(job: Arguments, call: Record) -> None:
    shape = local_words(1)
    shape[0] = 0
    for index, output in enumerate(job.outputs):
        allocate_output(call, index, output.dtype, address_of(shape), 1, 0)


@subroutine
def _new_output(job: Arguments, call: Record, index: int) -> int:
    """Allocates an output, and returns its address. A large one reuses a block from the pool."""
    output = job.outputs[index]
    size = call.count * output.item_bytes
    shape = local_words(_MOST_AXES)
    for axis, length in enumerate(words_at(output.shape, (output.rank,))):
        shape[axis] = length
    if job.take_next:  # An epoch's last batch can be short.
        shape[0] = call.count
    if output.build_index < 0 or size < SMALLEST_BLOCK:
        return allocate_output(call, index, output.dtype, address_of(shape), output.rank, size)
    address = take_block(size)
    if not address:
        fail(call, NO_MEMORY)
        return 0
    tensor = TF.NewTensor(
        output.dtype, address_of(shape), output.rank, address, size, job.return_block, 0
    )
    TF.SetOutput(call.context, index, tensor, call.status)
    TF.DeleteTensor(tensor)
    return address


@subroutine
def _copy_strings(payload_refs: np.ndarray, output: Record, address: int) -> None:
    """Fills the output of strings that is at `address`."""
    for sample in range(len(payload_refs)):
        for time in range(output.first_time, output.first_time + output.times):
            for slot in range(output.first_slot, output.first_slot + output.slots):
                payload = payload_refs[sample, time, slot]
                if payload.length:  # A payload ends in a zero, which is not part of the string.
                    TF.StringCopy(address, payload.address, payload.length - 1)
                address += STRING_BYTES
