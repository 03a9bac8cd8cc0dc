"""The steps of one stream on their way from an actor: hashed, compressed, each frame once.

A chunk is a header; then, compressed together, a JSON manifest, the rows, and all of the packed
frames but their payloads; each frame's digest; and the payloads. A frame that crossed recently has
no payload: both ends remember the same ones.
"""

import ctypes
import io
import json
import struct

import numpy as np
import zstandard

from replay_tf.core import limits
from replay_tf.core.codecs import packing
from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec, Dictionary
from replay_tf.core.codecs.encoder import encoder_for
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.errors import ReplayError
from replay_tf.core.frames.frame_index import salts
from replay_tf.core.options import Options
from replay_tf.core.snapshots.saving import MALFORMED, as_bytes
from replay_tf.core.spec.layout import PRIORITY_BYTES, Layout
from replay_tf.core.steps.colour import ColourDetector
from replay_tf.core.steps.rows import BLANK, CARRIED, TOP_PRIORITY, count_staged
from replay_tf.core.steps.staging import EncodedSteps, Stage, frame_ids_in, priorities_in

_MAX_STEPS, _MAX_BYTES = 128, 1 << 20  # A chunk is full at either.
_RECENT_BYTES = 1 << 23
MAX_CHUNK_BYTES = limits.MAX_ADD_BYTES * 3

_HEADER = struct.Struct("<4I")  # Steps, frames, bytes of manifest, bytes to decompress.


class _Recent(dict):
    """The frames of the latest chunks, by digest, least recently used first, with their codecs."""

    def __init__(self, layout: Layout) -> None:
        largest = max(layout.sizes_at_once(), default=1)
        self._fewest, self._most = 2 * layout.slots, min(1024, _RECENT_BYTES // largest)
        self._bytes = 0  # A string's length is not known from the layout.

    def use(self, digest: bytes, new: tuple[bytes, Codec] | None) -> tuple[bytes, Codec]:
        if new:
            self._bytes += len(new[0]) - len(self.pop(digest, [b""])[0])
        self[digest] = frame = new or self.pop(digest)
        return frame

    def trim(self) -> None:
        for digest in list(self)[: max(len(self) - self._fewest, 0)]:
            if len(self) <= self._most and self._bytes <= _RECENT_BYTES:
                break
            self._bytes -= len(self.pop(digest)[0])


class ChunkEncoder:
    """One end of a connection. Not thread-safe, and useless once a chunk of it is lost."""

    def __init__(self, options: Options) -> None:
        self._layout = layout = options.layout
        self._stage = Stage(layout, 1, ColourDetector(layout, 1))
        self._encoder = encoder_for(layout, options.codecs)
        # The checksum keeps a damaged chunk from a palette that stored frames rely on.
        self._compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self._sent = _Recent(layout)
        self._known: dict[
            str, int
        ] = {}  # How many references of each open dictionary have crossed.
        self._steps: list[tuple[bytes, list[bytes]]] = []  # Each row, and its frames' digests.
        self._new: dict[bytes, tuple[bytes, Codec]] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def is_full(self) -> bool:
        return len(self._steps) >= _MAX_STEPS or self._bytes >= _MAX_BYTES

    def add(self, leaves: list, priority: float = TOP_PRIORITY) -> None:
        stage = self._stage
        frames = stage.fill(leaves)
        stage.priorities[0] = priority
        for number, (digest, frame) in enumerate(zip(frames.names, frames.staged)):
            if digest not in self._new and digest not in self._sent:
                address, length, _ = frames.ready.item(number)
                codec: Codec = UNCOMPRESSED
                if not length:
                    address, length, codec = self._encoder.encode(frame)
                self._new[digest] = ctypes.string_at(address, length), codec
                self._bytes += length
        self._steps.append((stage.rows.tobytes(), frames.names))
        self._bytes += stage.rows.nbytes

    def take(self) -> bytes:
        """The steps added since the last call, as one chunk."""
        used = [digest for _, digests in self._steps for digest in digests]
        numbers = {digest: number for number, digest in enumerate(dict.fromkeys(used))}
        joined = bytearray().join([row for row, _ in self._steps])
        rows = np.frombuffer(joined, np.uint8).reshape(len(self._steps), -1)
        ids = frame_ids_in(rows, self._layout)
        ids[ids >= 0] = [numbers[digest] for digest in used]
        frames = Payloads.of([self._new.get(digest, (b"", UNCOMPRESSED)) for digest in numbers])
        codecs, parts = packing.pack(frames, self._known)
        self._known |= {
            codec.dictionary.id: codec.dictionary.count
            for codec in frames.codecs
            if codec.dictionary
        }
        open_dictionaries = {dictionary.id for dictionary in self._encoder.open_dictionaries()}
        self._known = {id: count for id, count in self._known.items() if id in open_dictionaries}
        manifest = json.dumps([codecs, list(self._known)], separators=(",", ":")).encode()
        tables = (as_bytes(chunk) for part in parts[:-1] for chunk in part.chunks)
        squeezed = self._compressor.compress(b"".join([manifest, rows.data, *tables]))
        header = _HEADER.pack(len(rows), len(numbers), len(manifest), len(squeezed))
        for digest in numbers:
            self._sent.use(digest, self._new.get(digest))
        self._sent.trim()
        self._steps, self._new, self._bytes = [], {}, 0
        return b"".join([header, squeezed, *numbers, *parts[-1].chunks])


class ChunkDecoder:
    """The other end. It checks that nothing in a chunk could make a kernel leave its bounds."""

    def __init__(self, options: Options) -> None:
        self._layout = layout = options.layout
        self._carried = np.setdiff1d(np.arange(layout.slots), layout.added_slots)
        self._leaves = layout.slot_ranges()
        self._named = lambda _: options.codecs.general  # A copy's name may differ.
        self._decompressor = zstandard.ZstdDecompressor()
        self._held: dict[str, Dictionary] = {}
        self._received = _Recent(layout)

    def decode(self, chunk: bytes) -> EncodedSteps:
        try:
            return self._decode(chunk)
        except (*MALFORMED, struct.error, zstandard.ZstdError) as error:
            raise ReplayError(f"an actor sent a malformed chunk: {error!r}") from error

    def _decode(self, chunk: bytes) -> EncodedSteps:
        steps, count, manifest_bytes, squeezed_bytes = _HEADER.unpack_from(chunk)
        at, width = _HEADER.size + squeezed_bytes, self._layout.row_bytes + PRIORITY_BYTES
        # As a stream, since the one-shot call allocates whatever size the bytes claim.
        plain = self._decompressor.decompressobj().decompress(chunk[_HEADER.size : at])
        codecs, open_dictionaries = json.loads(plain[:manifest_bytes])
        rows = np.frombuffer(plain, np.uint8, steps * width, manifest_bytes).reshape(steps, width)
        digests = np.frombuffer(chunk, np.int64, 2 * count, at).reshape(count, 2)
        packed = plain[manifest_bytes + rows.nbytes :] + chunk[at + digests.nbytes :]
        new = packing.unpack_message(codecs, count, packed, self._named, self._held)
        self._held = {id: self._held[id] for id in open_dictionaries}
        frames, read, names = [], io.BytesIO(new.owners).read, digests.view("V16")[:, 0].tolist()
        for digest, (_, length, codec) in zip(names, new.payload_refs.tolist()):
            arrived = (read(length), new.codecs[codec]) if length else None
            frames.append(self._received.use(digest, arrived))
        self._received.trim()
        return self._checked(EncodedSteps(rows, digests, Payloads.of(frames)))

    def _checked(self, steps: EncodedSteps) -> EncodedSteps:
        ids, priorities = frame_ids_in(steps.rows, self._layout), priorities_in(steps.rows)
        frames, counted = steps.frames, np.zeros((2, len(steps.digests)), np.int64)
        is_priority = (0 <= priorities) & (priorities <= limits.MAX_PRIORITY)
        is_priority |= priorities == TOP_PRIORITY
        if (
            (ids == BLANK).any()
            or (ids[:, self._carried] != CARRIED).any()
            or not is_priority.all()
        ):
            raise ValueError("a row is out of range")
        (added := ids.copy())[:, self._carried] = BLANK
        if not count_staged(added, self._leaves, *counted):
            raise ValueError("a row's slots do not fit its frames")
        if not all(frames.at(own).is_sound(size) for own, size in frames.groups(counted[1])):
            raise ValueError("a payload does not fit its frame")
        return steps._replace(digests=steps.digests ^ salts(counted[1]))
