"""The copy-run codec, which suits the screens of games, and its encoder's tables."""

import numpy as np

from replay_tf.core import memory
from replay_tf.core.codecs.codec import Codec, Dictionary, StagedFrame
from replay_tf.core.codecs.copy_runs import search, tokens
from replay_tf.core.jit.vectors import SLACK

_MOST_RECENT_ENTRIES = 1 << 13


class CopyRuns(Codec):
    """Decodes the payloads of a `RunFinder`, which it outlives."""

    name = "runs"
    dictionary: Dictionary
    decode = staticmethod(tokens.decode)

    def __init__(self, dictionary: Dictionary) -> None:
        self.dictionary = dictionary

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        fits = self.dictionary.frame_bytes == size
        return fits and tokens.are_valid(payload_refs, self.dictionary.nbytes, size)


class RunFinder:
    """Encodes frames as runs from one dictionary.

    Its tables, which `search.py` describes, take at most 5/8 of a full dictionary plus two frames.
    """

    def __init__(self, dictionary: Dictionary) -> None:
        self.codec = dictionary.codec(CopyRuns)
        size, capacity = dictionary.frame_bytes, dictionary.capacity
        self._cells = memory.lazy_zeros(size // search.CELL * capacity + SLACK)
        entries = memory.power_of_two(max(size * capacity // 16, 64))
        self._offsets = memory.lazy_zeros(entries, np.int32)
        self._recent = np.zeros(0, np.uint16)
        self.table_bytes = self._cells.nbytes + self._offsets.nbytes

    def search_frames_too(self) -> None:
        """Starts to look for runs within each frame as well. That is slower, and pays for tiles."""
        if not len(self._recent):
            entries = memory.power_of_two(self.codec.dictionary.frame_bytes // 2)
            self._recent = np.zeros(min(entries, _MOST_RECENT_ENTRIES), np.uint16)
            self.table_bytes += self._recent.nbytes

    def index_newest(self, references: np.ndarray) -> None:
        """Enters the dictionary's newest reference in the tables."""
        dictionary = self.codec.dictionary
        search.index_reference(
            references, dictionary.count - 1, dictionary.frame_bytes, self._cells, self._offsets
        )

    def encode(self, frame: StagedFrame, references: np.ndarray, limit: int) -> int:
        """Writes the frame's payload and returns its length, or TOO_LONG if that passes `limit`."""
        return search.encode(
            frame.address,
            frame.size,
            references,
            self._cells,
            self._offsets,
            self._recent,
            frame.payload_address,
            limit,
        )
