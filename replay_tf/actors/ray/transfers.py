"""Selections on their way from shards to the learner, with their frames still compressed."""

import collections
from typing import NamedTuple

import numpy as np

from replay_tf.core.codecs import packing
from replay_tf.core.codecs.choice import CodecChoice
from replay_tf.core.codecs.codec import Dictionary
from replay_tf.core.codecs.payload_refs import JOINED
from replay_tf.core.sampling.samples import SampleLayout
from replay_tf.core.sampling.selection import Selection
from replay_tf.core.snapshots.saving import as_bytes

_KEPT_DICTIONARY_BYTES = 1 << 30


class PackedSelection(NamedTuple):
    layout: SampleLayout
    samples: bytes  # The selection's memory. Its addresses mean nothing in another process.
    numbers: np.ndarray  # int32 [sample, time, slot]: which of the packed frames each one is.
    joined: np.ndarray  # The number of the packed frame, if any, that stands for JOINED.
    codecs: list
    frame_count: int
    data: bytes

    @classmethod
    def of(cls, selection: Selection, known: dict[str, int]) -> "PackedSelection":
        frames, numbers = selection.frames.distinct()
        codecs, parts = packing.pack(frames, known)
        data = b"".join(as_bytes(chunk) for part in parts for chunk in part.chunks)
        joined = np.flatnonzero(frames.payload_refs["address"] == JOINED)
        samples = selection.layout, selection.data.tobytes()
        return cls(
            *samples, numbers.astype(np.int32), joined, codecs, len(frames.payload_refs), data
        )


class Unpacker:
    """Keeps copies of one shard's dictionaries, so that each reference crosses once."""

    def __init__(self, choice: CodecChoice, shards: int) -> None:
        self._named, self._room = choice.named, _KEPT_DICTIONARY_BYTES // shards
        self._dictionaries: collections.OrderedDict[str, Dictionary] = collections.OrderedDict()

    def lend(self) -> dict[str, Dictionary]:
        """The dictionaries by their ids. Give them back with the answer that relies on them."""
        return dict(self._dictionaries)

    def unpack(self, packed: PackedSelection, lent: dict[str, Dictionary]) -> Selection:
        layout, samples, numbers, joined, codecs, count, data = packed
        frames = packing.unpack_message(codecs, count, data, self._named, self._dictionaries | lent)
        frames.payload_refs["address"][joined] = JOINED
        for codec in frames.codecs:
            if codec.dictionary:
                self._dictionaries[codec.dictionary.id] = codec.dictionary
                self._dictionaries.move_to_end(codec.dictionary.id)
        while sum(kept.nbytes for kept in self._dictionaries.values()) > self._room:
            self._dictionaries.popitem(last=False)
        selection = Selection(layout, len(numbers), np.frombuffer(bytearray(samples), np.uint8))
        selection.frames = frames.at(numbers)
        return selection
