"""Turns samples into the arrays of a batch, wherever the caller has put those."""

from typing import NamedTuple

import numpy as np
from numba import types

from replay_tf.core.codecs.payload_refs import READERS_AHEAD
from replay_tf.core.codecs.rebuilding import REBUILDERS
from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import Record, kernel, nogil_kernel, per_row, record, subroutine
from replay_tf.core.jit.structs import Struct, array_reader, record_reader
from replay_tf.core.jit.vectors import address_of, bytes_at, copy4, copy8, copy_bytes
from replay_tf.core.sampling.samples import (
    CODECS_OFFSET,
    EMPTY_LAYOUT,
    SAMPLES_TYPE,
    SampleLayout,
    samples_at,
)

_NUMBER = types.int64
BUILDERS = Callbacks(types.boolean(*[_NUMBER] * 6))  # As `build`.
COMPUTERS = Callbacks(types.void(SAMPLES_TYPE, _NUMBER, types.uint8[:, ::1]))  # `Output.compute`.

COLUMN = record(first_time="i8", times="i8", offset="i8", size="i8")
COMPUTED = record(function="i8", setting="i8", size="i8")  # The size is one sample's, in bytes.
INFO_OUTPUTS = 3  # Keys, probabilities and weights.

_build, _compute = BUILDERS.caller(), COMPUTERS.caller()
_rebuild, _read_ahead = REBUILDERS.caller(), READERS_AHEAD.caller()
_reader_at = record_reader(record(function="i8"))
_words_at, _floats_at = array_reader(np.int64), array_reader(np.float32)
_bytes_by_sample_at = array_reader(np.uint8, 2)


class Building(NamedTuple):
    """The outputs of one view. They are listed in this order, and then come those of the info."""

    layout: SampleLayout
    stacks: int  # How many outputs are made of frames.
    rebuild: int  # The addresses of `rebuild_all` and of its `Rebuilding`.
    rebuilding: int
    columns: np.ndarray  # COLUMN [output]
    computed: np.ndarray  # COMPUTED [output]


BUILDING = Struct(Building(EMPTY_LAYOUT, 0, 0, 0, np.zeros(0, COLUMN), np.zeros(0, COMPUTED)))
building_at = BUILDING.reader()


@subroutine
def _copy_column(rows: np.ndarray, column: Record, address: int) -> None:
    size, offset, to = column.size, column.offset, 0
    out = bytes_at(address, len(rows) * column.times * size)
    for sample in range(len(rows)):
        for time in range(column.first_time, column.first_time + column.times):
            if size == 4:
                copy4(out, to, rows[sample, time], offset)
            elif size == 8:
                copy8(out, to, rows[sample, time], offset)
            else:
                copy_bytes(out, to, rows[sample, time], offset, size)
            to += size


@per_row
def _log_weight(header: Record) -> float:
    return -header.beta * np.log(header.boost) if header.beta else 0.0


@subroutine
def _weigh(headers: np.ndarray, weights: np.ndarray) -> None:
    """Gives importance weights, the largest of which is 1. A start with no chance gets 0."""
    largest = -np.inf
    for header in headers:
        if header.boost:
            largest = max(largest, _log_weight(header))
    for sample, header in enumerate(headers):
        exponent = _log_weight(header) - largest
        if not header.boost:
            weights[sample] = 0
        else:
            weights[sample] = np.exp(exponent) if exponent else 1


@kernel
def build(
    building_address: int,
    samples_address: int,
    count: int,
    outputs_address: int,
    read_ahead: int,
    helpers: int,
) -> bool:
    """Fills the outputs, whose addresses are listed. Returns False if it ran out of memory.

    `read_ahead` is the address of a `ReadAhead`'s state, or 0. Up to so many `helpers` join in.
    """
    building = building_at(building_address)
    layout = building.layout
    samples = samples_at(samples_address, count, layout)
    payload_refs = address_of(samples.payload_refs)
    if read_ahead:
        payload_refs_each = layout.frame_rows * layout.slots
        _read_ahead(
            _reader_at(read_ahead).function,
            (read_ahead, payload_refs, count, payload_refs_each, layout.size),
        )

    output = building.stacks
    total = output + len(building.columns) + len(building.computed) + INFO_OUTPUTS
    outputs = _words_at(outputs_address, (total,))
    for column in building.columns:
        _copy_column(samples.rows, column, outputs[output])
        output += 1
    for computed in building.computed:
        out = _bytes_by_sample_at(outputs[output], (count, computed.size))
        _compute(computed.function, (samples, computed.setting, out))
        output += 1

    keys = _words_at(outputs[output], (count,))
    probabilities = _floats_at(outputs[output + 1], (count,))
    for sample, header in enumerate(samples.headers):
        keys[sample], probabilities[sample] = header.key, header.probability
    _weigh(samples.headers, _floats_at(outputs[output + 2], (count,)))

    if not building.stacks:
        return True
    frames = payload_refs, samples_address + CODECS_OFFSET, layout.size, count
    return _rebuild(building.rebuild, (building.rebuilding, *frames, outputs_address, helpers))


@nogil_kernel
def build_without_gil(
    function: int,
    building: int,
    samples: int,
    count: int,
    outputs: int,
    read_ahead: int,
    helpers: int,
) -> bool:
    """Calls `build` by its address, so that it is compiled once."""
    return _build(function, (building, samples, count, outputs, read_ahead, helpers))
