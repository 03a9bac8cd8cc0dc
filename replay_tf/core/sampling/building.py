"""The last step of a batch: turns its samples into arrays, wherever the caller has put those."""

from typing import NamedTuple

import numpy as np
from numba import types

from replay_tf.core.codecs.payload_refs import READERS_AHEAD
from replay_tf.core.codecs.rebuilding import REBUILDERS
from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import (
    Record,
    inline_subroutine,
    kernel,
    nogil_kernel,
    record,
    subroutine,
)
from replay_tf.core.jit.structs import Struct, array_reader, record_reader
from replay_tf.core.jit.vectors import address_of, bytes_at, copy4, copy8, copy_bytes
from replay_tf.core.sampling.samples import (
    CODECS_OFFSET,
    EMPTY_LAYOUT,
    SAMPLES_TYPE,
    SampleLayout,
    samples_at,
)

# The signatures of `build` and of `Output.compute`.
BUILDERS = Callbacks(types.boolean(*[types.int64] * 6))
COMPUTERS = Callbacks(types.void(SAMPLES_TYPE, types.int64, types.uint8[:, ::1]))

# An output that is `size` bytes, from `offset` on, of so many of each sample's rows.
COLUMN = record(first_time="i8", times="i8", offset="i8", size="i8")
COMPUTED = record(function="i8", setting="i8", size="i8")  # The size is one sample's, in bytes.
_INFO_OUTPUTS = 3  # They are the keys, the probabilities and the importance weights.

_build = BUILDERS.caller()
_compute = COMPUTERS.caller()
_rebuild = REBUILDERS.caller()
_read_ahead = READERS_AHEAD.caller()
_reader_at = record_reader(record(function="i8"))
_words_at = array_reader(np.int64)
_floats_at = array_reader(np.float32)
_bytes_by_sample_at = array_reader(np.uint8, 2)


class BuildArguments(NamedTuple):
    """What `build` needs to know of a view's outputs."""

    layout: SampleLayout = EMPTY_LAYOUT
    stacks: int = 0  # How many outputs are made of frames.
    rebuild: int = 0  # The address of `rebuild_all`, which decodes those.
    rebuilding: int = 0  # The address of its own arguments.
    columns: np.ndarray = np.zeros(0, COLUMN)
    computed: np.ndarray = np.zeros(0, COMPUTED)


BUILD_ARGUMENTS = Struct(BuildArguments())
build_arguments_at = BUILD_ARGUMENTS.reader()


@kernel
def build(
    arguments_address: int,
    samples_address: int,
    count: int,
    outputs_address: int,
    read_ahead: int,
    helpers: int,
) -> bool:
    """Fills the outputs from `count` samples. Returns False if `rebuild_all` fails.

    At `outputs_address` is the address of each output: the stacks, the columns, the computed ones,
    and then the info. `read_ahead` is the address of a `ReadAhead`'s state, or 0. Up to `helpers`
    threads join in the decoding.
    """
    view = build_arguments_at(arguments_address)
    layout = view.layout
    samples = samples_at(samples_address, count, layout)
    refs = address_of(samples.payload_refs)
    if read_ahead:
        refs_each = layout.frame_rows * layout.slots
        _read_ahead(
            _reader_at(read_ahead).function, (read_ahead, refs, count, refs_each, layout.size)
        )

    first_computed = view.stacks + len(view.columns)
    first_info = first_computed + len(view.computed)
    outputs = _words_at(outputs_address, (first_info + _INFO_OUTPUTS,))
    for number, column in enumerate(view.columns):
        _copy_column(samples.rows, column, outputs[view.stacks + number])
    for number, computed in enumerate(view.computed):
        out = _bytes_by_sample_at(outputs[first_computed + number], (count, computed.size))
        _compute(computed.function, (samples, computed.setting, out))

    keys = _words_at(outputs[first_info], (count,))
    probabilities = _floats_at(outputs[first_info + 1], (count,))
    for sample, header in enumerate(samples.headers):
        keys[sample] = header.key
        probabilities[sample] = header.probability
    _importance_weights(samples.headers, _floats_at(outputs[first_info + 2], (count,)))

    codecs = samples_address + CODECS_OFFSET
    return not view.stacks or _rebuild(
        view.rebuild, (view.rebuilding, refs, codecs, layout.size, count, outputs_address, helpers)
    )


@nogil_kernel
def build_without_gil(
    function: int,
    arguments: int,
    samples: int,
    count: int,
    outputs: int,
    read_ahead: int,
    helpers: int,
) -> bool:
    """Calls `build` by its address, `function`, so that it is compiled only once."""
    return _build(function, (arguments, samples, count, outputs, read_ahead, helpers))


@subroutine
def _copy_column(rows: np.ndarray, column: Record, address: int) -> None:
    # Read once, since the compiler must assume that a write to the output changes `column`.
    offset, size = column.offset, column.size
    out = bytes_at(address, len(rows) * column.times * size)
    written = 0
    for sample in range(len(rows)):
        for time in range(column.first_time, column.first_time + column.times):
            if size == 4:
                copy4(out, written, rows[sample, time], offset)
            elif size == 8:
                copy8(out, written, rows[sample, time], offset)
            else:
                copy_bytes(out, written, rows[sample, time], offset, size)
            written += size


@inline_subroutine
def _log_weight(header: Record) -> float:
    return -header.beta * np.log(header.relative_probability) if header.beta else 0.0


@subroutine
def _importance_weights(headers: np.ndarray, out: np.ndarray) -> None:
    """Writes weights, the largest of which is 1. A start that could not be drawn gets 0."""
    largest = -np.inf
    for header in headers:
        if header.relative_probability:
            largest = max(largest, _log_weight(header))
    for sample, header in enumerate(headers):
        exponent = _log_weight(header) - largest
        if not header.relative_probability:
            out[sample] = 0
        else:
            out[sample] = np.exp(exponent) if exponent else 1  # Uniform draws need no `exp`.
