"""Selections on their way from shards to the learner, with their frames still compressed."""

import collections
from typing import NamedTuple

import numpy as np

from replay_tf.core import memory
from replay_tf.core.codecs import packing
from replay_tf.core.codecs.choice import CodecChoice
from replay_tf.core.codecs.codec import Dictionary
from replay_tf.core.codecs.payload_refs import JOINED, PAYLOAD_REF, RAW
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.jit.decorators import kernel
from replay_tf.core.sampling.samples import SampleLayout, Selection
from replay_tf.core.snapshots.saving import as_bytes

_KEPT_DICTIONARY_BYTES = 1 << 30
_GOLDEN_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # It spreads addresses over a hash table.


class PackedSelection(NamedTuple):
    """A `Selection` that holds no addresses, and so can cross to another process.

    Its bytes are in arrays, which Ray passes on with fewer copies.
    """

    layout: SampleLayout
    samples: np.ndarray  # This is the selection's memory.
    frame_numbers: np.ndarray  # As int32 [sample, time, slot], they index the packed frames.
    is_joined: np.ndarray  # For each packed frame, it says whether that stands for JOINED.
    codecs: list
    packed_frames: np.ndarray

    @classmethod
    def of(cls, selection: Selection, known: dict[str, int]) -> "PackedSelection":
        """Packs a selection. `known` counts the learner's references of each dictionary."""
        frames, frame_numbers = _distinct(selection.frames)
        codecs, parts = packing.pack(frames, known)
        packed = b"".join(as_bytes(chunk) for part in parts for chunk in part.chunks)
        return cls(
            layout=selection.layout,
            samples=selection.data,
            frame_numbers=frame_numbers,
            is_joined=frames.payload_refs["address"] == JOINED,
            codecs=codecs,
            packed_frames=np.frombuffer(packed, np.uint8),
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
        selection = Selection(packed.layout, len(packed.frame_numbers), packed.samples.copy())
        selection.frames = frames.at(packed.frame_numbers)
        return selection


def _distinct(frames: Payloads) -> tuple[Payloads, np.ndarray]:
    """Returns a list of each payload once, without unused codecs, and each frame's index in it."""
    refs = frames.payload_refs
    listed = np.empty(refs.size, PAYLOAD_REF)
    numbers = np.empty(refs.shape, np.int32)
    table = np.full(memory.power_of_two(2 * refs.size), -1, np.int32)
    listed = listed[: _list_each_once(refs, table, listed, numbers)]
    is_used = np.zeros(len(frames.codecs), bool)
    is_used[RAW] = is_used[listed["codec"]] = True
    listed["codec"] = (np.cumsum(is_used) - 1)[listed["codec"]]
    codecs = [codec for codec, used in zip(frames.codecs, is_used) if used]
    return frames._replace(payload_refs=listed, codecs=codecs, table=None), numbers


@kernel
def _list_each_once(
    refs: np.ndarray, table: np.ndarray, listed_out: np.ndarray, numbers_out: np.ndarray
) -> int:
    """Lists the distinct refs of [sample, time, slot] in order, and returns how many there are.

    `table` is an empty hash table, which gets each listed ref's index by its address.
    """
    count = 0
    last_cell = len(table) - 1
    for index in np.ndindex(refs.shape):
        ref = refs[index]
        cell = np.int64(np.uint64(ref.address) * _GOLDEN_MULTIPLIER >> np.uint64(32)) & last_cell
        while table[cell] >= 0 and listed_out[table[cell]].address != ref.address:
            cell = (cell + 1) & last_cell
        if table[cell] < 0:
            table[cell] = count
            listed_out[count] = ref
            count += 1
        numbers_out[index] = table[cell]
    return count
