"""Frames as runs copied from a dictionary, or from earlier in themselves."""

import numpy as np

from replay_tf.core import memory
from replay_tf.core.codecs import copy_run_kernels
from replay_tf.core.codecs.codec import Codec, Dictionary, StagedFrame
from replay_tf.core.jit.vectors import SLACK

_MOST_RECENT = 1 << 13


class CopyRuns(Codec):
    """The side that reads, which outlives its dictionary's `RunFinder`."""

    name = "runs"
    dictionary: Dictionary
    decode = staticmethod(copy_run_kernels.decode)

    def __init__(self, dictionary: Dictionary) -> None:
        self.dictionary = dictionary

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        dictionary = self.dictionary
        return dictionary.frame_bytes == size and not copy_run_kernels.count_invalid(
            payload_refs, dictionary.nbytes, size
        )


class RunFinder:
    """Encodes frames against one dictionary, with tables of 5/8 of its size at most, and two frames."""

    def __init__(self, dictionary: Dictionary) -> None:
        self.codec, size = dictionary.codec(CopyRuns), dictionary.frame_bytes
        self._cells = memory.lazy_zeros(size // copy_run_kernels.CELL * dictionary.capacity + SLACK)
        buckets = memory.power_of_two(max(size * dictionary.capacity // 16, 64))
        self._offsets = memory.lazy_zeros(buckets, np.int32)
        self._recent = np.zeros(0, np.uint16)
        self.table_bytes = self._cells.nbytes + self._offsets.nbytes

    def search_frames_too(self) -> None:
        """From now on. It takes time, and pays where pictures are made of tiles."""
        if not len(self._recent):
            places = min(memory.power_of_two(self.codec.dictionary.frame_bytes // 2), _MOST_RECENT)
            self._recent = np.zeros(places, np.uint16)
            self.table_bytes += self._recent.nbytes

    def study(self, references: np.ndarray) -> None:
        """Takes in the dictionary's newest reference."""
        dictionary = self.codec.dictionary
        copy_run_kernels.study(
            references, dictionary.count - 1, dictionary.frame_bytes, self._cells, self._offsets
        )

    def encode(self, frame: StagedFrame, references: np.ndarray, limit: int) -> int:
        """As `Codec.encode`."""
        tables = references, self._cells, self._offsets, self._recent
        return copy_run_kernels.encode(
            frame.address, frame.size, *tables, frame.payload_address, limit
        )
