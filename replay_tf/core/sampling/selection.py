"""The samples of a batch as Python holds them, between their draw and their decoding."""

from collections.abc import Sequence

import numpy as np

from replay_tf.core.codecs.payload_refs import PAYLOAD_REF
from replay_tf.core.codecs.payloads import Payloads, codec_table
from replay_tf.core.jit.structs import locate_array
from replay_tf.core.sampling.samplers import Prioritized, Sampler
from replay_tf.core.sampling.samples import HEADER, SampleLayout

_BYTE, _FLOAT = np.dtype(np.uint8), np.dtype(np.float64)


class Selection:
    """All that is read under a buffer's lock. `sampling/samples.py` describes its memory.

    Its properties are views of that memory, which can be written to.
    """

    def __init__(self, layout: SampleLayout, count: int, data: np.ndarray | None = None) -> None:
        """`data` is bytes that hold the samples already, with room for at least one."""
        self.layout = layout
        self.count = count
        self.data = np.empty((count or 1) * layout.size, _BYTE) if data is None else data
        self.address = locate_array(self.data)
        # For each frame store that the samples come from, its codecs and what keeps its payloads.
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
    def merged(cls, parts: Sequence["Selection"], places: np.ndarray) -> "Selection":
        """Returns the samples of the parts, which go to `places` in turn."""
        merged = cls(parts[0].layout, len(places))
        merged._by_sample()[places] = np.concatenate([part._by_sample() for part in parts])
        merged.stores = [store for part in parts for store in part.stores]
        return merged

    @property
    def headers(self) -> np.ndarray:
        """HEADER [sample]."""
        return np.ndarray(self.count, HEADER, self.data, 0, (self.layout.size,))

    @property
    def found(self) -> np.ndarray:
        """What the view's `look_up` gave: float64 [sample, number]."""
        return self._part(_FLOAT, 1, self.layout.found, HEADER.itemsize)[:, 0]

    @property
    def payload_refs(self) -> np.ndarray:
        """PAYLOAD_REF [sample, time, slot]."""
        layout = self.layout
        return self._part(PAYLOAD_REF, layout.frame_rows, layout.slots, layout.payload_refs_offset)

    @property
    def frames(self) -> Payloads:
        """The frames of samples that all come from one store, as [sample, time, slot]."""
        [store] = self.stores
        return store._replace(payload_refs=self.payload_refs)

    @frames.setter
    def frames(self, frames: Payloads) -> None:
        table = frames.table
        if table is None:
            frames = frames._replace(table=(table := codec_table(frames.codecs)))
        layout, size = self.layout, PAYLOAD_REF.itemsize
        payload_refs = self._part(
            _BYTE, layout.frame_rows, layout.slots * size, layout.payload_refs_offset
        )
        payload_refs[...] = frames.payload_refs.view(
            _BYTE
        )  # As bytes, since NumPy copies records slowly.
        self.headers["codecs"] = locate_array(table.view(_BYTE))
        self.stores = [frames]

    def weigh_by(self, sampler: Sampler) -> None:
        """Gives the samples the sampler's beta, for their importance weights."""
        if isinstance(sampler, Prioritized) and self.count:
            headers = self.headers
            headers["beta"] = sampler.beta_at(max(headers["batch_number"].tolist()))

    def _part(self, dtype: np.dtype, times: int, each: int, offset: int) -> np.ndarray:
        """Returns the part of every sample that starts at `offset`, as [sample, times, each]."""
        strides = self.layout.size, each * dtype.itemsize, dtype.itemsize
        return np.ndarray((self.count, times, each), dtype, self.data, offset, strides)

    def _by_sample(self) -> np.ndarray:
        return self._part(_BYTE, 1, self.layout.size, 0)
