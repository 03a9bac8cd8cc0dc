"""The chunks in which an actor sends one stream's steps: hashed, compressed, each frame once.

A chunk has four sections:

1. A header.
2. Compressed together: a JSON manifest, the rows, and the packed frames without their payloads.
3. Each frame's digest.
4. The payloads. A frame that has crossed recently has none, since both ends remember it.
"""

import ctypes
import io
import json
import secrets
import struct
import time
from typing import NamedTuple

import numpy as np
import zstandard

from replay_tf.core import limits
from replay_tf.core.codecs import packing
from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec, Dictionary
from replay_tf.core.codecs.encoder import encoder_for
from replay_tf.core.codecs.jpeg.stored import STORED_JPEGS
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.errors import ReplayError
from replay_tf.core.frames.frame_index import salts
from replay_tf.core.options import Options
from replay_tf.core.snapshots.saving import MALFORMED, as_bytes
from replay_tf.core.spec.layout import PRIORITY_BYTES, Layout
from replay_tf.core.steps.rows import BLANK, CARRIED, TOP_PRIORITY, count_staged
from replay_tf.core.steps.staging import EncodedSteps, Stage, frame_ids_in, priorities_in

_FULL_STEPS = 128
_FULL_BYTES = 1 << 20
_RECENT_BYTES = 1 << 23

# It holds the numbers of steps and of frames, and the sizes of the manifest and of section 2.
_HEADER = struct.Struct("<4I")

_Frame = tuple[bytes, Codec]  # It is a payload and its codec, as `Payloads.of` takes them.
_NO_PAYLOAD: _Frame = b"", UNCOMPRESSED


class ChunkContents(NamedTuple):
    """A chunk's steps and all of their frames, whatever has crossed a connection before."""

    steps: list[tuple[bytes, list[bytes]]]  # They are as in `ChunkEncoder.waiting`.
    frames: dict[bytes, _Frame]  # By their digests.


class _RecentFrames(dict[bytes, _Frame]):
    """The frames of the latest chunks by their digests, the least recently used first.

    Both ends of a connection call `use` alike, and so forget the same frames.
    """

    def __init__(self, layout: Layout) -> None:
        largest = max(layout.largest_frame_sizes(), default=1)
        self._min_count = 2 * layout.slots
        self._max_count = min(1024, _RECENT_BYTES // largest)
        self._bytes = 0  # They are counted too, since the layout does not limit a string's length.

    def use(self, digests: list[bytes], new: dict[bytes, _Frame]) -> list[_Frame]:
        """Returns a chunk's frames, each new or remembered, and forgets those that do not fit."""
        for digest in new.keys() & digests:
            payload, _ = new[digest]
            self._bytes += len(payload) - len(self.pop(digest, _NO_PAYLOAD)[0])
        frames = [new.get(digest) or self.pop(digest) for digest in digests]
        self.update(zip(digests, frames))
        for digest in list(self)[: max(len(self) - self._min_count, 0)]:
            if len(self) <= self._max_count and self._bytes <= _RECENT_BYTES:
                break
            self._bytes -= len(self.pop(digest)[0])
        return frames


class ChunkEncoder:
    """The actor's end of a connection. It is not thread-safe.

    Once a chunk is lost, it has to `start_over`, for a new `ChunkDecoder`.

    Attributes:
        waiting: For each step that has not been taken, its row and the digests of its frames.
    """

    waiting: list[tuple[bytes, list[bytes]]]
    _new: dict[bytes, _Frame]  # These are the waiting steps' frames that the other end lacks.

    def __init__(self, options: Options) -> None:
        self._layout = layout = options.layout
        self._stage = Stage(layout, 1, jpeg_quality=options.codecs.jpeg_quality)
        self._encoder = encoder_for(layout, options.codecs)
        # The checksum keeps a damaged chunk from a palette that stored frames rely on.
        self._compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self._sent = _RecentFrames(layout)
        # It says how many references of each open dictionary have crossed, by the dictionary's id.
        self._references_sent: dict[str, int] = {}
        self._first_added_at = 0.0
        self._begin_chunk()

    def is_full(self) -> bool:
        return len(self.waiting) >= _FULL_STEPS or self._bytes >= _FULL_BYTES

    def is_due(self, max_seconds: float) -> bool:
        """Returns whether the waiting steps fill a chunk, or the first has waited too long."""
        return self.is_full() or time.monotonic() - self._first_added_at > max_seconds

    def add(self, leaves: list, priority: float = TOP_PRIORITY) -> None:
        """Checks a step, and compresses those of its frames that the other end lacks."""
        stage = self._stage
        frames = stage.fill(leaves)
        stage.priorities[0] = priority
        for number, (digest, frame) in enumerate(zip(frames.unsalted_digests, frames.staged)):
            if digest not in self._new and digest not in self._sent:
                address, length, _ = frames.ready.item(number)
                codec: Codec = UNCOMPRESSED
                if not length:
                    address, length, codec = self._encoder.encode(frame)
                self._new[digest] = ctypes.string_at(address, length), codec
                self._bytes += length
        if not self.waiting:
            self._first_added_at = time.monotonic()
        self.waiting.append((stage.rows.tobytes(), frames.unsalted_digests))
        self._bytes += stage.rows.nbytes

    def take(self) -> bytes:
        """Returns the waiting steps as one chunk."""
        used = [digest for _, digests in self.waiting for digest in digests]
        numbers = {digest: number for number, digest in enumerate(dict.fromkeys(used))}
        joined = bytearray().join([row for row, _ in self.waiting])
        rows = np.frombuffer(joined, np.uint8).reshape(len(self.waiting), -1)
        ids = frame_ids_in(rows, self._layout)
        ids[ids >= 0] = [numbers[digest] for digest in used]

        frames = Payloads.of([self._new.get(digest, _NO_PAYLOAD) for digest in numbers])
        codecs, (*tables, payloads) = packing.pack(frames, self._references_sent)
        sent = self._references_sent | {
            codec.dictionary.id: codec.dictionary.count
            for codec in frames.codecs
            if codec.dictionary
        }
        open_ids = {dictionary.id for dictionary in self._encoder.open_dictionaries()}
        self._references_sent = {id: count for id, count in sent.items() if id in open_ids}

        manifest = json.dumps([codecs, list(self._references_sent)], separators=(",", ":")).encode()
        table_bytes = (as_bytes(chunk) for table in tables for chunk in table.chunks)
        compressed = self._compressor.compress(b"".join([manifest, rows.data, *table_bytes]))
        header = _HEADER.pack(len(rows), len(numbers), len(manifest), len(compressed))
        self._sent.use(list(numbers), self._new)
        self._begin_chunk()
        return b"".join([header, compressed, *numbers, *payloads.chunks])

    def contents(self) -> ChunkContents:
        """Returns what the next chunk holds, which `start_over` can put back once it is taken."""
        frames = {
            digest: self._new.get(digest) or self._sent[digest]
            for _, digests in self.waiting
            for digest in digests
        }
        return ChunkContents(self.waiting.copy(), frames)

    def start_over(self, undelivered: list[ChunkContents]) -> None:
        """Forgets what has crossed, and puts these chunks' steps before the waiting ones."""
        chunks = [*undelivered, self.contents()]
        self.waiting = [step for chunk in chunks for step in chunk.steps]
        self._new = {digest: frame for chunk in chunks for digest, frame in chunk.frames.items()}
        self._sent = _RecentFrames(self._layout)
        self._references_sent = {}
        # The buffer may still have copies from the old connection, which will no longer grow.
        in_use = {codec.dictionary for _, codec in self._new.values() if codec.dictionary}
        for dictionary in in_use.union(self._encoder.open_dictionaries()):
            dictionary.id = secrets.token_hex(8)

    def _begin_chunk(self) -> None:
        self.waiting = []
        self._new = {}
        self._bytes = 0


class ChunkDecoder:
    """The learner's end. It checks that nothing in a chunk could make a kernel leave its bounds."""

    def __init__(self, options: Options) -> None:
        self._layout = layout = options.layout
        self._carried_slots = np.setdiff1d(np.arange(layout.slots), layout.added_slots)
        self._slot_ranges = layout.slot_ranges()
        # Other names are ignored, since the actor's copy of a user's codec may have another.
        self._codec_named = lambda name: STORED_JPEGS.get(name, options.codecs.general_codec)
        self._decompressor = zstandard.ZstdDecompressor()
        self._dictionaries: dict[str, Dictionary] = {}
        self._received = _RecentFrames(layout)

    def decode(self, chunk: bytes) -> EncodedSteps:
        try:
            return self._checked(self._parsed(chunk))
        except (*MALFORMED, struct.error, zstandard.ZstdError) as error:
            raise ReplayError(f"an actor sent a malformed chunk: {error!r}") from error

    def _parsed(self, chunk: bytes) -> EncodedSteps:
        step_count, frame_count, manifest_bytes, compressed_bytes = _HEADER.unpack_from(chunk)
        digests_at = _HEADER.size + compressed_bytes
        # It is read as a stream, since the one-shot call allocates whatever size the bytes claim.
        plain = self._decompressor.decompressobj().decompress(chunk[_HEADER.size : digests_at])
        codecs, open_ids = json.loads(plain[:manifest_bytes])
        row_bytes = self._layout.row_bytes + PRIORITY_BYTES
        rows = np.frombuffer(plain, np.uint8, step_count * row_bytes, manifest_bytes)
        rows = rows.reshape(step_count, row_bytes)
        digests = np.frombuffer(chunk, np.int64, 2 * frame_count, digests_at).reshape(-1, 2)

        packed = plain[manifest_bytes + rows.nbytes :] + chunk[digests_at + digests.nbytes :]
        arrived = packing.unpack_message(
            codecs, frame_count, packed, self._codec_named, self._dictionaries
        )
        self._dictionaries = {id: self._dictionaries[id] for id in open_ids}
        payloads = io.BytesIO(arrived.owners)
        digest_list = digests.view("V16")[:, 0].tolist()
        new = {
            digest: (payloads.read(length), arrived.codecs[codec])
            for digest, (_, length, codec) in zip(digest_list, arrived.payload_refs.tolist())
            if length
        }
        return EncodedSteps(rows, digests, Payloads.of(self._received.use(digest_list, new)))

    def _checked(self, steps: EncodedSteps) -> EncodedSteps:
        """Raises unless the steps are sound, and returns them with the digests that we index by."""
        ids = frame_ids_in(steps.rows, self._layout).copy()
        priorities = priorities_in(steps.rows)
        is_in_range = (0 <= priorities) & (priorities <= limits.MAX_PRIORITY)
        if (
            (ids == BLANK).any()
            or (ids[:, self._carried_slots] != CARRIED).any()
            or not (is_in_range | (priorities == TOP_PRIORITY)).all()
        ):
            raise ValueError("a row is out of range")
        ids[:, self._carried_slots] = BLANK
        sizes = checked_frame_sizes(ids, self._slot_ranges, steps.frames)
        return steps._replace(digests=steps.digests ^ salts(sizes))


def checked_frame_sizes(ids: np.ndarray, slot_ranges: np.ndarray, frames: Payloads) -> np.ndarray:
    """Returns the size of each of a list of frames, to which the slots ids[time, slot] refer.

    Raises:
        ValueError: A kernel could leave its bounds if it decoded those frames for those slots.
    """
    references, sizes = np.zeros((2, len(frames.payload_refs)), np.int64)
    if not count_staged(ids, slot_ranges, references, sizes):
        raise ValueError("a row's slots do not fit its frames")
    if not all(frames.at(own).is_sound(size) for own, size in frames.by_codec_and_size(sizes)):
        raise ValueError("a payload does not fit its frame")
    return sizes
