"""Checks a step and copies it into the form that is committed: rows, frames and digests."""

import functools
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from replay_tf.core import limits, memory
from replay_tf.core.codecs import stacks, strings
from replay_tf.core.codecs.codec import StagedFrame
from replay_tf.core.codecs.payload_refs import JOINED, PAYLOAD_REF, RAW
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.errors import InvalidStepError
from replay_tf.core.frames.frame_index import salts
from replay_tf.core.jit.vectors import SLACK
from replay_tf.core.spec.arrays import blank, conformed
from replay_tf.core.spec.layout import PRIORITY_BYTES, Layout, Leaf
from replay_tf.core.spec.row_format import IDS_OFFSET, STRING
from replay_tf.core.spec.storage import SHARED, STRINGS
from replay_tf.core.steps.colour import ColourDetector
from replay_tf.core.steps.rows import CARRIED, TOP_PRIORITY


class EncodedSteps(NamedTuple):
    """Steps of one stream that were staged, hashed and compressed elsewhere."""

    rows: np.ndarray  # uint8 [time, byte], whose slots hold numbers into the other two.
    digests: np.ndarray
    frames: Payloads


class StagedSteps(NamedTuple):
    """Steps that are checked and compressed, so that one kernel can store them."""

    streams: np.ndarray  # int64 [stream]
    rows: np.ndarray  # uint8 [stream, time, byte], whose slots hold numbers into the next two.
    digests: np.ndarray  # int64 [frame, 2]
    payload_refs: np.ndarray  # PAYLOAD_REF [frame]. A frame that is already stored needs none.
    owners: object = None  # It keeps the payloads alive, where no `Stage` does.


class _StagedString(StagedFrame):
    """It only keeps a string's place among the frames."""

    def __init__(self) -> None:
        self.size, self.data = STRING, memoryview(b"")


class _Slicing:
    """One leaf of each stream, as frames of `channels` slices. `interleaved` is its bytes, or strings."""

    def __init__(self, leaf: Leaf, channels: int, interleaved: np.ndarray) -> None:
        self.leaf, self.channels, self.interleaved = leaf, channels, interleaved
        size, count = leaf.frame_bytes * channels, leaf.added_frames // channels
        self.bytes, self.split = interleaved, None
        if size == STRING:
            self.by_stream: list[list[StagedFrame]] = [[_StagedString()] * count] * len(interleaved)
            return
        if count > 1 and leaf.piece_bytes < leaf.frame_bytes:
            self.bytes = _space(len(interleaved))
            split = stacks.splitter(count, size, leaf.piece_bytes * channels)
            self.split = functools.partial(split, interleaved, self.bytes, size)
        payloads = memory.lazy_zeros((len(interleaved) // size, size + SLACK))
        frames = [*map(StagedFrame, self.bytes.reshape(-1, size), payloads)]
        self.by_stream = [frames[first : first + count] for first in range(0, len(frames), count)]


class Frames:
    """The frames of a staged step, with one way of slicing each leaf."""

    def __init__(self, layout: Layout, count: int, slicings: list[_Slicing]) -> None:
        self.slicings, self._layout = slicings, layout
        # In the order of the rows' slots, since only the first of equal frames gets a payload.
        streams = zip(*(slicing.by_stream for slicing in slicings))
        self.staged = [frame for stream in streams for leaf in stream for frame in leaf]
        self._splits = [slicing.split for slicing in slicings if slicing.split]
        self._data = [frame.data for frame in self.staged]
        self._digest_bytes = bytearray(16 * len(self.staged))
        self.digests = np.frombuffer(self._digest_bytes, np.int64).reshape(-1, 2)
        self._salts = salts([frame.size for frame in self.staged])
        self.payload_refs = np.zeros(len(self.staged), PAYLOAD_REF)
        self.names: list[bytes] = []  # The digests without their salts.
        self.ids = np.full((count, layout.slots), CARRIED, np.int32)
        for slicing in slicings:
            self.ids[:, slicing.leaf.added_slots] = JOINED
            self.ids[:, slicing.leaf.added_slots[:: slicing.channels]] = 0
        self.ids[self.ids == 0] = np.arange(len(self.staged))
        self._strings = [slicing for slicing in slicings if slicing.leaf.storage == STRINGS]
        self._string_numbers = np.flatnonzero([frame.size == STRING for frame in self.staged])
        self.ready = np.zeros(len(self.staged), PAYLOAD_REF)  # For what is never compressed.
        for leaf in (leaf for leaf in layout.leaves if leaf.storage == SHARED):
            for number in self.ids[:, leaf.first_slot]:
                self.ready[number] = self.staged[number].address, leaf.frame_bytes, RAW
        self.compressible = len(self.staged) - len(self._string_numbers)
        self.compressible -= np.count_nonzero(self.ready["length"])
        ready = self.ready if self.compressible < len(self.staged) else None
        self.to_encode = (
            self.staged,
            self.digests,
            self.payload_refs,
            ready,
        )  # For `encode_missing`.

    def take_in(self) -> None:
        """Splits and hashes what has been put in the leaves."""
        for split in self._splits:
            split()
        self.names = [*map(xxh3_128_digest, self._data)]
        if self._strings:
            self._take_in_strings()
        self._digest_bytes[:] = b"".join(self.names)
        self.digests ^= self._salts

    def _take_in_strings(self) -> None:
        for slicing in self._strings:
            self._layout.check_lengths(slicing.leaf, slicing.interleaved)
        found = (
            np.concatenate([slicing.interleaved for slicing in self._strings], 1).ravel().tolist()
        )
        if (size := sum(map(len, found))) > limits.MAX_ADD_BYTES:
            raise InvalidStepError(
                f"these strings take {size:,} bytes; the limit is {limits.MAX_ADD_BYTES:,}"
            )
        for number, name in zip(self._string_numbers.tolist(), strings.digests_of(found)):
            self.names[number] = name
        self._payloads = strings.lay_out(found, self._string_numbers, self.ready)


class Stage:
    """Reusable space for one step of each of `count` streams. Not thread-safe."""

    def __init__(self, layout: Layout, count: int, judge: ColourDetector) -> None:
        self._layout, self._count, self._colour_detector = layout, count, judge
        self.rows = np.zeros((count, 1, layout.row_bytes + PRIORITY_BYTES), np.uint8)
        self.priorities = priorities_in(self.rows)[:, 0]
        self.priorities[:] = TOP_PRIORITY
        columns = self.rows.view(layout.row_dtype(with_priority=True))[:, 0, 0]
        self._inlets: list[tuple] = []
        slicings = []
        for leaf in layout.leaves:
            if leaf.is_column:
                inlet = columns[leaf.field]
            elif leaf.storage == STRINGS:
                inlet = blank((count, *leaf.spec.shape), object)
                slicings.append(_Slicing(leaf, 1, inlet.reshape(count, -1)))
            else:
                interleaved = _space(count * leaf.spec.nbytes)
                slicings.append(_Slicing(leaf, 1 if leaf.is_judged else leaf.channels, interleaved))
                inlet = interleaved.view(leaf.spec.dtype).reshape(count, *leaf.spec.shape)
            plain = leaf.spec.shape if count == 1 else None
            # An array of objects can hold anything, and so is always checked.
            dtype, scalar_type = leaf.spec.dtype, leaf.spec.dtype.type
            trusted = (None, bytes) if leaf.spec.is_string else (dtype, scalar_type)
            scalar_type = trusted[1] if plain == () else None
            self._inlets.append((inlet, trusted[0], inlet.shape, plain, scalar_type, leaf))
        self._first = first = Frames(layout, count, slicings)
        self._ids = frame_ids_in(self.rows, layout)[:, 0]
        self._ids[:] = first.ids
        digests = first.digests.reshape(count, len(first.digests) // count, 2)
        self._judged = [
            (number, digests, int(first.ids[0, slicing.leaf.first_slot]), slicing.bytes)
            for number, slicing in enumerate(slicings)
            if slicing.leaf.is_judged
        ]
        self._latest: tuple[list[int], Frames] = [], first  # With its colour leaves' numbers.

    def fill(self, values: list) -> Frames:
        """Takes the leaves of a step, in order. The slots of `rows` get its frames' numbers."""
        for value, (inlet, dtype, batched, plain, scalar_type, leaf) in zip(values, self._inlets):
            kind = type(value)
            if kind is not scalar_type and not (
                kind is np.ndarray
                and value.dtype is dtype
                and (value.shape == plain or value.shape == batched)
            ):
                value = conformed(leaf.path, leaf.spec, value, self._count, leaf.is_image)
            inlet[...] = value
        frames = self._first
        frames.take_in()
        if self._judged:
            if colour := [
                leaf[0] for leaf in self._judged if self._colour_detector.is_colour(*leaf)
            ]:
                (frames := self._in_colour(colour)).take_in()
            self._ids[:] = frames.ids
        return frames

    def _in_colour(self, numbers: list[int]) -> Frames:
        if numbers != self._latest[0]:
            slicings = [
                _Slicing(slicing.leaf, slicing.leaf.channels, slicing.interleaved)
                if number in numbers
                else slicing
                for number, slicing in enumerate(self._first.slicings)
            ]
            self._latest = numbers, Frames(self._layout, self._count, slicings)
        return self._latest[1]


def _space(size: int) -> np.ndarray:
    return memory.lazy_zeros(size + SLACK)[:size]


def frame_ids_in(rows: np.ndarray, layout: Layout) -> np.ndarray:
    return rows[..., IDS_OFFSET : IDS_OFFSET + 4 * layout.slots].view(np.int32)


def priorities_in(rows: np.ndarray) -> np.ndarray:
    return rows[..., -PRIORITY_BYTES:].view(np.float64)[..., 0]
