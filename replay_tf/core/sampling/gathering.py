"""Copies the rows of a batch's samples, and looks up where their frames are."""

from typing import NamedTuple

import numba
import numpy as np
from numba import types

from replay_tf.core.frames import index_kernels
from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import kernel, per_row
from replay_tf.core.jit.structs import Struct, array_reader
from replay_tf.core.jit.vectors import LINE, address_of, bytes_at, prefetch
from replay_tf.core.sampling.generators import Random
from replay_tf.core.sampling.packed_tables import counters_at, find_listed, tables_at
from replay_tf.core.sampling.samples import EMPTY_LAYOUT, SAMPLES_TYPE, SampleLayout, samples_at
from replay_tf.core.sampling.sum_tree import CACHE, cache_at
from replay_tf.core.steps.blocks import ROWS_TYPE, Rows, row_at
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.core.steps.rows import BLANK, copy_row, frame_ids

_NUMBER = types.int64
# As `View.copy_rows`, `View.look_up` and `gather`.
ROW_COPIERS = Callbacks(_NUMBER(ROWS_TYPE, _NUMBER, _NUMBER, _NUMBER, types.uint8[:, ::1]))
LOOKUPS = Callbacks(
    types.void(ROWS_TYPE, CACHE.type, numba.typeof(Random(0, 0)), _NUMBER, SAMPLES_TYPE)
)
GATHERERS = Callbacks(types.void(_NUMBER, _NUMBER, _NUMBER, _NUMBER))
_copy_rows, _look_up = ROW_COPIERS.caller(), LOOKUPS.caller()
_rows_at = array_reader(np.uint8, 2)


class Reading(NamedTuple):
    """How the samples of one view are drawn and read."""

    layout: SampleLayout
    table_id: int  # Of the table that lists the view's starts.
    copier: int  # The address of the view's `copy_rows`, or 0.
    setting: int
    look_up: int  # The address of the view's `look_up`, or 0.
    look_up_setting: int
    cache_id: int
    frame_times: np.ndarray  # int64: the rows whose frames are wanted. Empty stands for all.
    gather: int  # The address of `gather`.


READING = Struct(Reading(EMPTY_LAYOUT, 0, 0, 0, 0, 0, 0, np.zeros(0, np.int64), 0))
reading_at = READING.reader()


@per_row
def place_of(rows: Rows, key: int) -> tuple[int, int]:
    """Returns a key's stream and position, without a slow division where there is one stream."""
    return (0, key) if len(rows.cursors) == 1 else stream_and_position(key, len(rows.cursors))


@kernel
def gather(tables_address: int, reading_address: int, samples_address: int, count: int) -> None:
    """Fills in the samples, which have keys and probabilities. The view's cache must be listed."""
    tables, reading = tables_at(tables_address), reading_at(reading_address)
    rows, index, layout = tables.rows, tables.frames, reading.layout
    samples = samples_at(samples_address, count, layout)
    batches_drawn = counters_at(tables.counters).batches_drawn
    for header in samples.headers:
        stream, position = place_of(rows, header.key)
        first = address_of(row_at(rows, stream, position))
        for at in range(0, min(layout.width * rows.row_bytes, 3 * LINE) + LINE, LINE):
            prefetch(first + at)

    for sample, header in enumerate(samples.headers):
        header.num_streams, header.codecs = len(rows.cursors), address_of(index.codecs)
        header.batch_number = batches_drawn
        header.boost, header.beta = header.probability, 0
        stream, position = place_of(rows, header.key)
        out = _rows_at(address_of(samples.rows[sample]), (layout.width, layout.row_bytes))
        if reading.copier:
            bytes_at(address_of(out), out.size)[:] = 0
            for row in out:
                frame_ids(rows, row)[:] = BLANK
            arguments = rows, stream, position, reading.setting, out
            header.length = _copy_rows(reading.copier, arguments)
        else:
            header.length = layout.width
            for time in range(layout.width):
                copy_row(rows, stream, position + time, out[time])
        if rows.slots:  # A stream's frames mostly have consecutive ids, so these two lead to all.
            index_kernels.prefetch_place(index, frame_ids(rows, out[0])[0])
            index_kernels.prefetch_place(index, frame_ids(rows, out[-1])[-1])

    if reading.look_up:
        listed = tables.listed[find_listed(tables.listed, reading.cache_id)]
        listed.last_use = batches_drawn + 1
        cache = cache_at(listed.address)
        _look_up(reading.look_up, (rows, cache, tables.random, reading.look_up_setting, samples))

    for sample in range(count if rows.slots else 0):
        for number in range(layout.frame_rows):
            time = reading.frame_times[number] if len(reading.frame_times) else number
            for slot, frame in enumerate(frame_ids(rows, samples.rows[sample, time])):
                index_kernels.fill_payload_ref(
                    index, frame, samples.payload_refs[sample, number, slot]
                )
