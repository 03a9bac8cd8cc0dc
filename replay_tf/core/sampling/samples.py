"""The samples of a batch, from their draw until the batch is built.

They lie one after another in one block of memory. Each has a header, the numbers that its view
looked up, the payload refs of its frames, and copies of its rows. Kernels see that block as
`Samples`. Python owns it as a `Selection`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
from numba import types

from replay_tf.core.codecs.payload_refs import PAYLOAD_REF
from replay_tf.core.codecs.payloads import Payloads, codec_table
from replay_tf.core.jit.decorators import inline_subroutine, record
from replay_tf.core.jit.structs import locate_array, strided_array_reader
from replay_tf.core.sampling.samplers import Prioritized, Sampler

HEADER = record(
    fraction="f8",  # Where along the total weight of all starts it is drawn, from 0 to 1.
    key="i8",  # The key of its start.
    probability="f8",
    # Its importance weight is in proportion to this to the power of -beta. It is the probability
    # within its own buffer. In a mixture, that is multiplied by the buffer's number of starts.
    relative_probability="f8",
    beta="f8",
    first_time="i4",  # The range of its rows that `View.copy_rows` returned.
    stop_time="i4",
    num_streams="i8",  # The number of streams that its key was made with.
    batch_number="i8",  # How many batches its buffer had drawn, counting this one.
    codecs="i8",  # The address of the CODEC table that its payload refs refer to.
)
CODECS_OFFSET = HEADER.itemsize - 8
_HEADER_BYTES = HEADER.itemsize
_BYTE = np.dtype(np.uint8)


class SampleLayout(NamedTuple):
    """The sizes of the parts of one sample, and where they start in it."""

    looked_up: int  # How many numbers its view looks up.
    frame_rows: int  # How many of its rows have their frames looked up.
    slots: int  # How many frames a row has.
    width: int  # How many rows it has.
    row_bytes: int
    payload_refs_offset: int
    rows_offset: int
    size: int


def sample_layout(
    looked_up: int, frame_rows: int, slots: int, width: int, row_bytes: int
) -> SampleLayout:
    """Lays out a sample with parts of these sizes. Its own size is a multiple of 8 bytes."""
    refs_offset = _HEADER_BYTES + 8 * looked_up
    rows_offset = refs_offset + frame_rows * slots * PAYLOAD_REF.itemsize
    end = rows_offset + width * row_bytes
    return SampleLayout(
        looked_up, frame_rows, slots, width, row_bytes, refs_offset, rows_offset, end + -end % 8
    )


EMPTY_LAYOUT = sample_layout(0, 0, 0, 0, 0)


class Samples(NamedTuple):
    """The parts of the samples, as arrays for a kernel."""

    headers: np.ndarray  # HEADER [sample]
    looked_up: np.ndarray  # float64 [sample, number]
    payload_refs: np.ndarray  # PAYLOAD_REF [sample, frame row, slot]
    rows: np.ndarray  # uint8 [sample, time, byte]


_DTYPES_AND_RANKS = (HEADER, 1), (np.dtype(np.float64), 2), (PAYLOAD_REF, 3), (_BYTE, 3)
SAMPLES_TYPE = types.NamedTuple(
    [types.Array(numba.from_dtype(dtype), rank, "A") for dtype, rank in _DTYPES_AND_RANKS], Samples
)
_headers_at, _looked_up_at, _payload_refs_at, _rows_at = (
    strided_array_reader(dtype, rank) for dtype, rank in _DTYPES_AND_RANKS
)


@inline_subroutine
def samples_at(address: int, count: int, layout: SampleLayout) -> Samples:
    """Returns the `count` samples at an address."""
    refs_shape = count, layout.frame_rows, layout.slots
    return Samples(
        _headers_at(address, (count,), layout.size),
        _looked_up_at(address + _HEADER_BYTES, (count, layout.looked_up), layout.size),
        _payload_refs_at(address + layout.payload_refs_offset, refs_shape, layout.size),
        _rows_at(
            address + layout.rows_offset, (count, layout.width, layout.row_bytes), layout.size
        ),
    )


class Selection:
    """Owns the memory of a batch's samples, and keeps their frames alive until it is built.

    Its properties are writable views of that memory. If `data` is given, it already holds the
    samples, and has room for at least one.
    """

    def __init__(self, layout: SampleLayout, count: int, data: np.ndarray | None = None) -> None:
        self.layout = layout
        self.count = count
        self.data = np.empty((count or 1) * layout.size, _BYTE) if data is None else data
        self.address = locate_array(self.data)
        # The codecs and pages of each frame store that the samples come from.
        self.stores: list[Payloads] = []

    @classmethod
    def of_rows(cls, layout: SampleLayout, rows: np.ndarray, frames: Payloads) -> "Selection":
        """Returns samples that were not drawn from a buffer, and so have no keys."""
        selection = cls(layout, len(rows))
        selection.data.fill(0)
        selection._part(_BYTE, layout.width, layout.row_bytes, layout.rows_offset)[...] = rows
        selection.frames = frames
        return selection

    @classmethod
    def merged(
        cls, layout: SampleLayout, parts: Sequence["Selection"], places: np.ndarray
    ) -> "Selection":
        """Returns the samples of all the parts, where the n-th of them is at `places[n]`."""
        merged = cls(layout, len(places))
        first = 0
        for part in parts:
            merged._bytes_by_sample()[places[first : first + part.count]] = part._bytes_by_sample()
            merged.stores += part.stores
            first += part.count
        return merged

    @property
    def headers(self) -> np.ndarray:
        return np.ndarray(self.count, HEADER, self.data, 0, (self.layout.size,))

    @property
    def looked_up(self) -> np.ndarray:
        return self._part(np.dtype(np.float64), 1, self.layout.looked_up, _HEADER_BYTES)[:, 0]

    @property
    def payload_refs(self) -> np.ndarray:
        layout = self.layout
        return self._part(PAYLOAD_REF, layout.frame_rows, layout.slots, layout.payload_refs_offset)

    @property
    def frames(self) -> Payloads:
        """The frames as [sample, frame row, slot]. They must all come from one store."""
        [store] = self.stores
        return store._replace(payload_refs=self.payload_refs)

    @frames.setter
    def frames(self, frames: Payloads) -> None:
        table = codec_table(frames.codecs) if frames.table is None else frames.table
        layout = self.layout
        # They are copied as bytes, since NumPy copies records slowly.
        row_bytes = layout.slots * PAYLOAD_REF.itemsize
        ref_bytes = self._part(_BYTE, layout.frame_rows, row_bytes, layout.payload_refs_offset)
        ref_bytes[...] = frames.payload_refs.view(_BYTE)
        self.headers["codecs"] = locate_array(table.view(_BYTE))
        self.stores = [frames._replace(table=table)]

    def set_beta(self, sampler: Sampler) -> None:
        """Gives the samples the sampler's beta, for their importance weights."""
        if isinstance(sampler, Prioritized) and self.count:
            headers = self.headers
            headers["beta"] = sampler.beta_at(max(headers["batch_number"].tolist()))

    def _part(self, dtype: np.dtype, rows: int, columns: int, offset: int) -> np.ndarray:
        """Returns the part of every sample that starts at `offset`, as [sample, row, column]."""
        strides = self.layout.size, columns * dtype.itemsize, dtype.itemsize
        return np.ndarray((self.count, rows, columns), dtype, self.data, offset, strides)

    def _bytes_by_sample(self) -> np.ndarray:
        return self._part(_BYTE, 1, self.layout.size, 0)
