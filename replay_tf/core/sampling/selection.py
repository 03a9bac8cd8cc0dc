"""The samples of a batch as Python holds them, between their draw and their decoding."""

from collections.abc import Sequence

import numpy as np

from replay_tf.core.compression.payloads import Payloads, codec_table
from replay_tf.core.kernels.samples import HEADER, SampleLayout
from replay_tf.core.kernels.stacks import SOURCE, locate_array
from replay_tf.core.kernels.structs import address_of_array
from replay_tf.core.sampling.samplers import Prioritized, Sampler


class Selection:
    """All that is read under a buffer's lock. `kernels/samples.py` describes its memory.

    Its properties are views of that memory, which can be written to.
    """

    def __init__(self, layout: SampleLayout, data: np.ndarray) -> None:
        self.layout = layout
        self.data = data  # uint8 [byte]
        self.address = locate_array(data)
        self.count = len(data) // layout.size
        # For each frame store that the samples come from, its codecs and what keeps its payloads.
        self.stores: list[Payloads] = []

    @classmethod
    def empty(cls, layout: SampleLayout, count: int) -> "Selection":
        """Returns room for so many samples."""
        return cls(layout, np.empty(count * layout.size, np.uint8))

    @classmethod
    def zeros(cls, layout: SampleLayout, count: int) -> "Selection":
        """Returns so many samples, with no key and no frames."""
        return cls(layout, np.zeros(count * layout.size, np.uint8))

    @classmethod
    def merged(cls, parts: Sequence["Selection"], places: np.ndarray) -> "Selection":
        """Returns the samples of the parts, which go to `places` in turn."""
        merged = cls.empty(parts[0].layout, len(places))
        merged._by_sample()[places] = np.concatenate([part._by_sample() for part in parts])
        merged.stores = [store for part in parts for store in part.stores]
        return merged

    @property
    def headers(self) -> np.ndarray:
        """HEADER [sample]."""
        return np.ndarray(self.count, HEADER, self.data, 0, self.layout.size)

    @property
    def found(self) -> np.ndarray:
        """What the view's `look_up` gave: float64 [sample, number]."""
        return self._by_sample()[:, HEADER.itemsize : self.layout.sources_offset].view(np.float64)

    @property
    def sources(self) -> np.ndarray:
        """SOURCE [sample, time, slot]."""
        layout = self.layout
        sources = self._by_sample()[:, layout.sources_offset : layout.rows_offset].view(SOURCE)
        return sources.reshape(self.count, layout.frame_rows, layout.slots)

    @property
    def rows(self) -> np.ndarray:
        """uint8 [sample, time, byte]."""
        layout = self.layout
        rows = self._by_sample()[:, layout.rows_offset :][:, : layout.width * layout.row_bytes]
        return rows.reshape(self.count, layout.width, layout.row_bytes)

    @property
    def frames(self) -> Payloads:
        """The frames of samples that all come from one store, as [sample, time, slot]."""
        [store] = self.stores
        return store._replace(sources=self.sources)

    @frames.setter
    def frames(self, frames: Payloads) -> None:
        table = codec_table(frames.codecs) if frames.table is None else frames.table
        self.sources[...] = frames.sources
        self.headers["codecs"] = address_of_array(table)
        self.stores = [frames._replace(table=table)]

    def weigh_by(self, sampler: Sampler) -> None:
        """Sets the importance weights by the probabilities, for samples of a single sampler."""
        if isinstance(sampler, Prioritized) and self.count:
            headers = self.headers
            headers["beta"] = sampler.beta_at(int(headers["batch_number"].max()))
            with np.errstate(divide="ignore"):
                headers["log_boost"] = np.log(headers["probability"])

    def _by_sample(self) -> np.ndarray:
        return self.data.reshape(self.count, self.layout.size)
