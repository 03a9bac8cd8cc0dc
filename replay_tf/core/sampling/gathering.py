"""The second step of a batch: copies each sample's rows, and looks up where its frames are."""

from typing import NamedTuple

import numba
import numpy as np
from numba import types

from replay_tf.core.frames import index_kernels
from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import inline_subroutine, kernel, record
from replay_tf.core.jit.structs import Struct, array_reader
from replay_tf.core.jit.vectors import LINE, address_of, bytes_at, prefetch
from replay_tf.core.sampling.generators import Random
from replay_tf.core.sampling.packed_tables import counters_at, tables_at, use_table
from replay_tf.core.sampling.rings import CACHE
from replay_tf.core.sampling.samples import EMPTY_LAYOUT, SAMPLES_TYPE, SampleLayout, samples_at
from replay_tf.core.sampling.starts import StartRule
from replay_tf.core.steps.blocks import ROWS_TYPE, Rows, row_at
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.core.steps.rows import BLANK, copy_row, frame_ids

# The signatures of `View.copy_rows`, `Lookup.function` and `gather`.
ROW_COPIERS = Callbacks(
    types.UniTuple(types.int64, 2)(
        ROWS_TYPE, types.int64, types.int64, types.int64, types.uint8[:, ::1]
    )
)
LOOKUPS = Callbacks(
    types.void(ROWS_TYPE, CACHE.type, numba.typeof(Random(0, 0)), types.int64, SAMPLES_TYPE)
)
GATHERERS = Callbacks(types.void(types.int64, types.int64, types.int64, types.int64))
_copy_rows = ROW_COPIERS.caller()
_look_up = LOOKUPS.caller()
_cache_at = CACHE.reader()
_rows_at = array_reader(np.uint8, 2)

UNUSED_SLOTS = record(time="i8", first="i8", count="i8")  # Those of one leaf, in one row.


class DrawArguments(NamedTuple):
    """What `draw` and `gather` need to know of a view. A function is an address, or 0 for none."""

    layout: SampleLayout = EMPTY_LAYOUT
    start_rule: StartRule = StartRule(0, 0, 0, 0, False, False)
    table_id: int = 0  # It names the table of the view's starts.
    plan_id: int = 0  # It names the queue of its samples, if those are drawn in other processes.
    gather: int = 0  # `draw` calls it by its address, so that it is compiled only once.
    copy_rows: int = 0
    copy_setting: int = 0
    look_up: int = 0
    look_up_setting: int = 0
    cache_id: int = 0
    # The rows whose frames are wanted. If it is empty, that is the first `layout.frame_rows`.
    frame_times: np.ndarray = np.zeros(0, np.int64)
    # The slots of those rows that no output reads. They are blanked, so that their frames are not
    # read from disk, sent from a shard or decompressed in Python.
    unused_slots: np.ndarray = np.zeros(0, UNUSED_SLOTS)


DRAW_ARGUMENTS = Struct(DrawArguments())
draw_arguments_at = DRAW_ARGUMENTS.reader()


@inline_subroutine
def locate(rows: Rows, key: int) -> tuple[int, int]:
    """Returns a key's stream and position, without a slow division where there is one stream."""
    return (0, key) if len(rows.cursors) == 1 else stream_and_position(key, len(rows.cursors))


@kernel
def gather(tables_address: int, arguments_address: int, samples_address: int, count: int) -> None:
    """Fills in samples that have their keys and probabilities. The view's cache must be built.

    It goes over the batch several times, and each pass prefetches what the next one reads.
    """
    tables = tables_at(tables_address)
    view = draw_arguments_at(arguments_address)
    rows = tables.rows
    layout = view.layout
    samples = samples_at(samples_address, count, layout)
    for header in samples.headers:
        stream, position = locate(rows, header.key)
        first_row = address_of(row_at(rows, stream, position))
        for offset in range(0, min(layout.width * rows.row_bytes, 3 * LINE) + LINE, LINE):
            prefetch(first_row + offset)

    for sample, header in enumerate(samples.headers):
        header.num_streams = len(rows.cursors)
        header.codecs = address_of(tables.frames.codecs)
        header.batch_number = counters_at(tables.counters).batches_drawn
        header.relative_probability = header.probability
        header.beta = 0
        stream, position = locate(rows, header.key)
        out = _rows_at(address_of(samples.rows[sample]), (layout.width, layout.row_bytes))
        if view.copy_rows:
            bytes_at(address_of(out), out.size)[:] = 0
            for row in out:
                frame_ids(rows, row)[:] = BLANK
            header.first_time, header.stop_time = _copy_rows(
                view.copy_rows, (rows, stream, position, view.copy_setting, out)
            )
        else:
            header.first_time, header.stop_time = 0, layout.width
            for time in range(layout.width):
                copy_row(rows, stream, position + time, out[time])
        if rows.slots:  # A stream's frames mostly have consecutive ids, so these two lead to all.
            index_kernels.prefetch_place(tables.frames, frame_ids(rows, out[0])[0])
            index_kernels.prefetch_place(tables.frames, frame_ids(rows, out[-1])[-1])

    if view.look_up:
        cache = _cache_at(tables.entries[use_table(tables, view.cache_id)].address)
        _look_up(view.look_up, (rows, cache, tables.random, view.look_up_setting, samples))

    if rows.slots:
        for sample in range(count):
            for unused in view.unused_slots:
                ids = frame_ids(rows, samples.rows[sample, unused.time])
                ids[unused.first : unused.first + unused.count] = BLANK
            for number in range(layout.frame_rows):
                time = view.frame_times[number] if len(view.frame_times) else number
                for slot, frame in enumerate(frame_ids(rows, samples.rows[sample, time])):
                    index_kernels.fill_payload_ref(
                        tables.frames, frame, samples.payload_refs[sample, number, slot]
                    )
