"""Selections on their way from shards to the learner, with their frames still compressed."""

import collections
from typing import NamedTuple

import numpy as np

from replay_tf.core.codecs import packing
from replay_tf.core.codecs.choice import CodecChoice
from replay_tf.core.codecs.codec import Dictionary
from replay_tf.core.codecs.payload_refs import JOINED
from replay_tf.core.sampling.samples import SampleLayout, Selection
from replay_tf.core.snapshots.saving import as_bytes

_KEPT_DICTIONARY_BYTES = 1 << 30


class PackedSelection(NamedTuple):
    """A `Selection` that holds no addresses, and so can cross to another process."""

    layout: SampleLayout
    samples: bytes  # This is the selection's memory.
    frame_numbers: np.ndarray  # As int32 [sample, time, slot], they index the packed frames.
    is_joined: np.ndarray  # For each packed frame, it says whether that stands for JOINED.
    codecs: list
    packed_frames: bytes

    @classmethod
    def of(cls, selection: Selection, known: dict[str, int]) -> "PackedSelection":
        """Packs a selection. `known` counts the learner's references of each dictionary."""
        frames, frame_numbers = selection.frames.distinct()
        codecs, parts = packing.pack(frames, known)
        return cls(
            layout=selection.layout,
            samples=selection.data.tobytes(),
            frame_numbers=frame_numbers.astype(np.int32),
            is_joined=frames.payload_refs["address"] == JOINED,
            codecs=codecs,
            packed_frames=b"".join(as_bytes(chunk) for part in parts for chunk in part.chunks),
        )


class Unpacker:
    """The learner's copies of one shard's dictionaries, by which each reference crosses once."""

    def __init__(self, codecs: CodecChoice, num_shards: int) -> None:
        self._codecs = codecs
        self._max_bytes = _KEPT_DICTIONARY_BYTES // num_shards
        self.dictionaries: collections.OrderedDict[str, Dictionary] = collections.OrderedDict()

    def unpack(self, packed: PackedSelection, held: dict[str, Dictionary]) -> Selection:
        """Unpacks a selection. `held` are the dictionaries that were here when it was asked for."""
        frames = packing.unpack_message(
            packed.codecs,
            len(packed.is_joined),
            packed.packed_frames,
            self._codecs.named,
            self.dictionaries | held,
        )
        for codec in frames.codecs:
            if codec.dictionary:
                self.dictionaries[codec.dictionary.id] = codec.dictionary
                self.dictionaries.move_to_end(codec.dictionary.id)
        while sum(kept.nbytes for kept in self.dictionaries.values()) > self._max_bytes:
            self.dictionaries.popitem(last=False)
        frames.payload_refs["address"][packed.is_joined] = JOINED
        samples = np.frombuffer(bytearray(packed.samples), np.uint8)
        selection = Selection(packed.layout, len(packed.frame_numbers), samples)
        selection.frames = frames.at(packed.frame_numbers)
        return selection
