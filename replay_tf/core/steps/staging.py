"""Copies steps into the arrays that the kernel `commit` takes: rows, and the digests of frames.

A *digest* is a frame's 128-bit hash. A staged row is like a stored one, but its slots hold frame
*numbers*, which count the staged frames from 0. `commit` replaces them by the store's frame ids.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from replay_tf.core import limits, memory
from replay_tf.core.codecs import stacks, strings
from replay_tf.core.codecs.codec import StagedFrame
from replay_tf.core.codecs.jpeg.staged import StagedFile, StagedImage, StagedJpeg, image_shape
from replay_tf.core.codecs.jpeg.stored import StoredJpeg
from replay_tf.core.codecs.payload_refs import JOINED, PAYLOAD_REF, RAW
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.errors import InvalidStepError
from replay_tf.core.frames.frame_index import salts
from replay_tf.core.frames.frame_store import FrameStore
from replay_tf.core.jit.vectors import SLACK
from replay_tf.core.spec.arrays import blank, conformed
from replay_tf.core.spec.layout import PRIORITY_BYTES, Layout, Leaf
from replay_tf.core.spec.row_format import IDS_OFFSET, STRING
from replay_tf.core.spec.storage import SHARED, STRINGS
from replay_tf.core.steps.colour import ColourDetector, Planes
from replay_tf.core.steps.rows import CARRIED, TOP_PRIORITY


class EncodedSteps(NamedTuple):
    """Steps of one stream that an actor has staged, hashed and compressed."""

    rows: np.ndarray  # uint8 [time, byte], whose slots hold numbers into the other two.
    digests: np.ndarray
    frames: Payloads


@dataclasses.dataclass(slots=True)  # Every add makes one, and a NamedTuple is slower to make.
class StagedSteps:
    """Steps that are checked and compressed, so that one kernel can store them."""

    streams: np.ndarray  # int64 [stream]
    rows: np.ndarray  # uint8 [stream, time, byte], whose slots hold numbers into the next two.
    digests: np.ndarray  # int64 [frame, 2]
    payload_refs: np.ndarray  # PAYLOAD_REF [frame]. A frame that is already stored needs none.
    owners: object = None  # It keeps the payloads alive, where no `Stage` does.


class _LeafInput:
    """The array that one leaf's values are copied to, and what values need no further check."""

    def __init__(self, leaf: Leaf, array: np.ndarray) -> None:
        self.leaf = leaf
        self.array = array  # [step, ...]
        # An array of objects can hold anything, so strings have no dtype that is safe. JPEG files
        # are objects too, but have been checked.
        self.safe_dtype = None if leaf.spec.is_string else array.dtype
        # A lone step may come without the axis of steps.
        self.safe_shapes = (leaf.spec.shape, array.shape) if len(array) == 1 else (array.shape,)
        scalar_type = bytes if leaf.spec.is_string else leaf.spec.dtype.type
        self.safe_scalar_type = scalar_type if () in self.safe_shapes else None


class _LeafFrames:
    """One leaf's values[step, ...], divided into frames of `channels` slices each.

    With a `jpeg_quality`, frames that are images become JPEGs. With a `file_codec`, the values are
    JPEG files already, as [step, frame].
    """

    def __init__(
        self,
        leaf: Leaf,
        values: np.ndarray,
        channels: int,
        jpeg_quality: int | None,
        file_codec: StoredJpeg | None = None,
    ) -> None:
        self.leaf = leaf
        self.values = values
        self.slots = leaf.added_slots[::channels]  # The first slot of each frame.
        self.frame_bytes = size = leaf.frame_bytes * channels
        self.split = None  # It copies the frames of interleaved stacks to `frame_data`.
        per_step = len(self.slots)
        if leaf.storage == STRINGS:
            # Strings are hashed where they lie. These empty frames only hold their places.
            frames = [StagedFrame.blank(0)] * values.size
        elif file_codec:
            frames = [StagedFile(values.ravel(), at, file_codec) for at in range(values.size)]
        else:
            self.frame_data = stacked = values.reshape(-1).view(np.uint8)
            if per_step > 1 and leaf.piece_bytes < leaf.frame_bytes:
                self.frame_data = _bytes_with_slack(len(stacked))
                split = stacks.splitter(per_step, size, leaf.piece_bytes * channels)
                self.split = functools.partial(split, stacked, self.frame_data, size)
            new_frame: Callable[[np.ndarray, np.ndarray], StagedFrame] = StagedFrame
            if jpeg_quality and leaf.is_image and (shape := image_shape(leaf.frame_spec(channels))):
                new_frame = functools.partial(StagedImage, shape=shape, quality=jpeg_quality)
            payloads = memory.lazy_zeros((len(stacked) // size, size + SLACK))
            frames = list(map(new_frame, self.frame_data.reshape(-1, size), payloads))
        self.by_step = [frames[at : at + per_step] for at in range(0, len(frames), per_step)]


class Frames:
    """The frames and digests of a stage, for one way of dividing its leaves into frames.

    Frames are numbered step by step and slot by slot. `commit` meets them in that order, which
    matters because only the first of several equal frames gets a payload.
    """

    def __init__(self, layout: Layout, steps: int, parts: list[_LeafFrames]) -> None:
        self._layout = layout
        self.staged = [
            frame for step in range(steps) for part in parts for frame in part.by_step[step]
        ]
        count = len(self.staged)
        self.numbers = np.full((steps, layout.slots), CARRIED, np.int32)  # For the rows' slots.
        self.numbers[:, layout.added_slots] = JOINED
        slots = [slot for part in parts for slot in part.slots]
        self.numbers[:, slots] = np.arange(count).reshape(steps, len(slots))

        self.payload_refs = np.zeros(count, PAYLOAD_REF)  # `compress_missing` fills them.
        self.ready = np.zeros(count, PAYLOAD_REF)  # The payloads of strings and shared vectors.
        self.compressible = 0  # How many of the frames are neither of those.
        sizes = np.zeros(count, np.int64)
        for part in parts:
            numbers = self.numbers[:, part.slots].ravel()
            sizes[numbers] = part.frame_bytes
            if part.leaf.is_compressed:
                self.compressible += len(numbers)
            elif part.leaf.storage == SHARED:
                self.ready[numbers] = [
                    (self.staged[number].address, part.frame_bytes, RAW) for number in numbers
                ]
        self._ready_if_any = self.ready if self.compressible < count else None

        self.unsalted_digests: list[bytes] = []  # As actors send them.
        self._digest_bytes = bytearray(16 * count)
        self.digests = np.frombuffer(self._digest_bytes, np.int64).reshape(-1, 2)
        self._salts = salts(sizes)
        self._splits = [part.split for part in parts if part.split]
        self._data = [frame.data for frame in self.staged]
        self._jpegs = [
            (number, frame)
            for number, frame in enumerate(self.staged)
            if isinstance(frame, StagedJpeg)
        ]
        self._string_parts = [part for part in parts if part.leaf.storage == STRINGS]
        self._string_numbers = np.flatnonzero(sizes == STRING)

    def split_and_hash(self) -> None:
        """Brings the frames and their digests up to date with the leaves' values."""
        for split in self._splits:
            split()
        self.unsalted_digests = list(map(xxh3_128_digest, self._data))
        for number, frame in self._jpegs:
            self.unsalted_digests[number] = frame.digest()
        if self._string_parts:
            self._stage_strings()
        self._digest_bytes[:] = b"".join(self.unsalted_digests)
        self.digests ^= self._salts

    def compress_missing(self, store: FrameStore) -> int:
        """Gives payloads to the frames that the store lacks, and returns how many it compressed."""
        return store.encode_missing(
            self.staged, self.digests, self.payload_refs, self._ready_if_any
        )

    def _stage_strings(self) -> None:
        """Checks the strings' lengths, and gives them their digests and payloads."""
        for part in self._string_parts:
            self._layout.check_lengths(part.leaf, part.values)
        by_step = [part.values.reshape(len(part.values), -1) for part in self._string_parts]
        texts = np.concatenate(by_step, axis=1).ravel().tolist()
        size = sum(map(len, texts))
        if size > limits.MAX_ADD_BYTES:
            raise InvalidStepError(
                f"these strings take {size:,} bytes; the limit is {limits.MAX_ADD_BYTES:,}"
            )
        for number, digest in zip(self._string_numbers.tolist(), strings.digests_of(texts)):
            self.unsalted_digests[number] = digest
        self._string_payloads = strings.lay_out(texts, self._string_numbers, self.ready)


class Stage:
    """Reusable memory for `count` steps on their way into a store. It is not thread-safe.

    All that depends only on the layout is worked out here once, so that `fill` has little to do.

    Args:
        layout: The layout of the steps.
        count: How many steps it holds.
        detector: Stages that feed one buffer should share its `ColourDetector`.
        jpeg_quality: The quality of the JPEGs that images become, if they do.
        file_codecs: The codec of each leaf that is given as JPEG files, as [step, frame].
    """

    def __init__(
        self,
        layout: Layout,
        count: int,
        detector: ColourDetector | None = None,
        jpeg_quality: int | None = None,
        file_codecs: Mapping[Leaf, StoredJpeg] | None = None,
    ) -> None:
        self.count = count
        self._layout = layout
        self._detector = detector or ColourDetector(layout, count)
        self._jpeg_quality = jpeg_quality
        self._file_codecs = file_codecs or {}
        self.rows = np.zeros((count, 1, layout.row_bytes + PRIORITY_BYTES), np.uint8)
        self.priorities = priorities_in(self.rows)[:, 0]
        self.priorities[:] = TOP_PRIORITY
        self._inputs = [_LeafInput(leaf, self._array_for(leaf)) for leaf in layout.leaves]

        self._parts = [self._part_for(one) for one in self._inputs if not one.leaf.is_column]
        self._frames = frames = Frames(layout, count, self._parts)
        self._slots = frame_ids_in(self.rows, layout)[:, 0]
        self._slots[:] = frames.numbers
        digests = frames.digests.reshape(count, len(frames.digests) // count, 2)
        self._maybe_colour = [
            Planes(at, part.frame_data, digests, frames.numbers[0, part.slots].astype(np.int64))
            for at, part in enumerate(self._parts)
            if part.leaf.detects_colour and part.leaf not in self._file_codecs
        ]
        self._colour_frames: dict[tuple[int, ...], Frames] = {}  # Only the latest are kept.

    def fill(self, values: list) -> Frames:
        """Checks and copies the steps' leaves, and returns the frames that `rows` now refer to."""
        for value, target in zip(values, self._inputs):
            if type(value) is target.safe_scalar_type:
                target.array[0] = value
            elif (
                type(value) is np.ndarray
                and value.dtype is target.safe_dtype
                and value.shape in target.safe_shapes
            ):
                target.array[...] = value
            else:
                leaf = target.leaf
                target.array[...] = conformed(
                    leaf.path, leaf.spec, value, self.count, leaf.is_image
                )
        frames = self._frames
        if frames.staged:
            frames.split_and_hash()
        if self._maybe_colour:
            colour = [one.leaf for one in self._maybe_colour if self._detector.is_colour(one)]
            if colour:
                frames = self._frames_with_colour(tuple(colour))
                frames.split_and_hash()
            self._slots[:] = frames.numbers
        return frames

    def _array_for(self, leaf: Leaf) -> np.ndarray:
        """Returns the array that a leaf's values are copied to. A column's lies in the rows."""
        shape = (self.count, *leaf.spec.shape)
        if leaf.spec.is_string:
            return blank(shape, object)
        if leaf in self._file_codecs:
            return blank((self.count, leaf.added_slices // leaf.channels), object)
        if leaf.is_column:
            return self._layout.column_in(self.rows[:, 0], leaf)
        return _bytes_with_slack(self.count * leaf.spec.nbytes).view(leaf.spec.dtype).reshape(shape)

    def _part_for(self, values: _LeafInput) -> _LeafFrames:
        """Divides a leaf into frames. Pixels that may be colour become planes, for the detector."""
        leaf = values.leaf
        file_codec = self._file_codecs.get(leaf)
        channels = 1 if leaf.detects_colour and not file_codec else leaf.channels
        return _LeafFrames(leaf, values.array, channels, self._jpeg_quality, file_codec)

    def _frames_with_colour(self, colour: tuple[int, ...]) -> Frames:
        """Returns frames in which the frame leaves with these numbers are whole colour images."""
        if colour not in self._colour_frames:
            parts = list(self._parts)
            for at in colour:
                leaf = parts[at].leaf
                parts[at] = _LeafFrames(leaf, parts[at].values, leaf.channels, self._jpeg_quality)
            self._colour_frames = {colour: Frames(self._layout, self.count, parts)}
        return self._colour_frames[colour]


def _bytes_with_slack(size: int) -> np.ndarray:
    """Returns zeros with room after them, since vector code may run past an array's end."""
    return memory.lazy_zeros(size + SLACK)[:size]


def frame_ids_in(rows: np.ndarray, layout: Layout) -> np.ndarray:
    """Returns a view of the slots of rows[..., byte]."""
    return rows[..., IDS_OFFSET : IDS_OFFSET + 4 * layout.slots].view(np.int32)


def priorities_in(rows: np.ndarray) -> np.ndarray:
    """Returns a view of the priorities of staged rows[..., byte], which always end with one."""
    return rows[..., -PRIORITY_BYTES:].view(np.float64)[..., 0]
