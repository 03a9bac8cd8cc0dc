"""The samples of a batch between their draw and their decoding, one after another in memory.

Each has a header, then the numbers that its view looked up, where its frames are, and its rows.
"""

from typing import NamedTuple

import numba
import numpy as np
from numba import types

from replay_tf.core.codecs.payload_refs import PAYLOAD_REF
from replay_tf.core.jit.decorators import per_row, record
from replay_tf.core.jit.structs import strided_array_reader

HEADER = record(
    key="i8",
    probability="f8",
    # Its importance weight is in proportion to boost ** -beta. A boost is its probability in its
    # own buffer and, so that a mixture's buffers compare, times that buffer's number of starts.
    boost="f8",
    beta="f8",
    length="i8",  # What the view's `copy_rows` returned.
    num_streams="i8",  # That its key was made with.
    batch_number="i8",  # How many batches its buffer had drawn, with this one.
    codecs="i8",  # The address of the CODEC table that its payload_refs refer to.
)
CODECS_OFFSET = HEADER.itemsize - 8
_FOUND_OFFSET = HEADER.itemsize


class SampleLayout(NamedTuple):
    """The sizes of the parts of one sample, and where they start in it."""

    found: int  # How many numbers its view looks up.
    frame_rows: int  # How many of its rows have their frames looked up.
    slots: int
    width: int  # How many rows it has.
    row_bytes: int
    payload_refs_offset: int
    rows_offset: int
    size: int


def sample_layout(
    found: int, frame_rows: int, slots: int, width: int, row_bytes: int
) -> SampleLayout:
    """Lays out a sample with parts of these sizes."""
    payload_refs_offset = _FOUND_OFFSET + 8 * found
    rows_offset = payload_refs_offset + frame_rows * slots * PAYLOAD_REF.itemsize
    end = rows_offset + width * row_bytes
    sizes = found, frame_rows, slots, width, row_bytes
    return SampleLayout(*sizes, payload_refs_offset, rows_offset, end + -end % 8)


EMPTY_LAYOUT = sample_layout(0, 0, 0, 0, 0)


class Samples(NamedTuple):
    """The samples as a kernel sees them."""

    headers: np.ndarray  # HEADER [sample]
    found: np.ndarray  # float64 [sample, number]
    payload_refs: (
        np.ndarray
    )  # PAYLOAD_REF [sample, time, slot], for the times whose frames are wanted.
    rows: np.ndarray  # uint8 [sample, time, byte]


_PARTS = (HEADER, 1), (np.dtype(np.float64), 2), (PAYLOAD_REF, 3), (np.dtype(np.uint8), 3)
SAMPLES_TYPE = types.NamedTuple(
    [types.Array(numba.from_dtype(dtype), rank, "A") for dtype, rank in _PARTS], Samples
)
_headers_at, _found_at, _payload_refs_at, _rows_at = (
    strided_array_reader(*part) for part in _PARTS
)


@per_row
def samples_at(address: int, count: int, layout: SampleLayout) -> Samples:
    """Returns the `count` samples at an address."""
    payload_refs_shape = count, layout.frame_rows, layout.slots
    rows_shape = count, layout.width, layout.row_bytes
    return Samples(
        _headers_at(address, (count,), layout.size),
        _found_at(address + _FOUND_OFFSET, (count, layout.found), layout.size),
        _payload_refs_at(address + layout.payload_refs_offset, payload_refs_shape, layout.size),
        _rows_at(address + layout.rows_offset, rows_shape, layout.size),
    )
