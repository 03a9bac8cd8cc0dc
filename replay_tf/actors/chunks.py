"""The steps of one stream on their way from an actor: hashed, compressed, each frame once.

A chunk is a header, a table of the books in use, their new references and the rows (compressed
together), an entry for each frame that the rows use, and the payloads. A frame that crossed
recently has an entry but no payload; both ends remember the same ones.
"""

import itertools
import struct
from typing import Any, NamedTuple

import numpy as np
import zstandard

from replay_tf.core.compression.codec import CodecSet
from replay_tf.core.compression.copy_runs import Book
from replay_tf.core.compression.encoder import FrameEncoder, Scheme
from replay_tf.core.errors import ReplayError
from replay_tf.core.kernels import runs, stacks
from replay_tf.core.kernels.rows import CARRIED, TOP_PRIORITY
from replay_tf.core.spec.layout import Layout
from replay_tf.core.store.staging import (
    PRIORITY_BYTES,
    Stage,
    added_slots,
    frame_ids_in,
    priorities_in,
)
from replay_tf.core.support import limits

_MAX_STEPS, _MAX_BYTES = 128, 1 << 20  # A chunk is full at either.
MAX_CHUNK_BYTES = limits.MAX_ADD_BYTES * 3

_HEADER = struct.Struct("<4I")  # Steps, frames, book updates, bytes to decompress.
_UPDATE = struct.Struct("<4I")  # The book's number, frame bytes, capacity, bytes appended.
_ENTRY = np.dtype([("digest", np.int64, 2), ("length", np.int32), ("scheme", np.int32)])
_RAW, _CODEC, _FIRST_BOOK = 0, 1, 2  # As a scheme. An entry of length 0 crossed before.


class Parcel(NamedTuple):
    """The arguments of `Buffer.add_encoded`, and what their addresses point into."""

    rows: np.ndarray
    digests: np.ndarray
    payloads: np.ndarray
    schemes: list[Scheme]
    owner: np.ndarray

    def add_to(self, buffer: Any, stream: int) -> None:
        rows = self.rows
        while len(rows):
            rows = rows[
                buffer.add_encoded(stream, rows, self.digests, self.payloads, self.schemes) :
            ]


class _Recent(dict):
    """The frames of the latest chunks, by digest, least recently used first."""

    def __init__(self, layout: Layout) -> None:
        largest = int(layout.slot_sizes().max(initial=1))
        self._room = max(2 * layout.slots, min(1024, (1 << 23) // largest))

    def use(self, digest: bytes, value: Any) -> None:
        self.pop(digest, None)
        self[digest] = value

    def trim(self) -> None:
        for digest in list(itertools.islice(self, max(len(self) - self._room, 0))):
            del self[digest]


class ChunkEncoder:
    """One end of a connection. Not thread-safe, and useless once a chunk of it is lost."""

    def __init__(self, layout: Layout, codec: Any) -> None:
        self._layout = layout
        self._stage = Stage(layout, 1)
        self._encoder = FrameEncoder(CodecSet(codec))
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._slots = added_slots(layout)
        self._sent = _Recent(layout)
        self._books: dict[Book, list[int]] = {}  # Its number, and how many bytes have crossed.
        self._book_numbers = itertools.count(_FIRST_BOOK)
        self._rows: list[bytes] = []
        self._used: list[bytes] = []  # The digest in each added slot of each row.
        self._new: dict[bytes, tuple[bytes, Scheme]] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def is_full(self) -> bool:
        return len(self._rows) >= _MAX_STEPS or self._bytes >= _MAX_BYTES

    def add(self, leaves: list, priority: float = TOP_PRIORITY) -> None:
        stage = self._stage
        stage.fill(leaves)
        stage.priorities[0] = priority
        joined = stage.digests.tobytes()
        digests = [joined[at : at + 16] for at in range(0, len(joined), 16)]
        for digest, frame in zip(digests, stage.frames):
            if digest not in self._new and digest not in self._sent:
                _, length, scheme = self._encoder.encode(frame)
                payload = bytes(frame.data if scheme is None else frame.payload[:length])
                self._new[digest] = payload, scheme
                self._bytes += length
        # In this order, so that an interruption leaves at most some digests too many.
        self._used[len(self._rows) * len(digests) :] = digests
        self._rows.append(stage.rows.tobytes())
        self._bytes += stage.rows.nbytes

    def take(self) -> bytes:
        """The steps added since the last call, as one chunk."""
        used = self._used[: len(self._rows) * len(self._slots)]
        numbers = {digest: number for number, digest in enumerate(dict.fromkeys(used))}
        rows = np.frombuffer(bytearray().join(self._rows), np.uint8).reshape(len(self._rows), -1)
        ids = np.array([numbers[digest] for digest in used], np.int32)
        frame_ids_in(rows, self._layout)[:, self._slots] = ids.reshape(len(rows), len(self._slots))
        frames = [self._new.get(digest, (b"", None)) for digest in numbers]
        entries = np.zeros(len(numbers), _ENTRY)
        entries["digest"] = np.frombuffer(b"".join(numbers), np.int64).reshape(-1, 2)
        entries["length"] = [len(payload) for payload, _ in frames]
        entries["scheme"] = [self._number_of(scheme) for _, scheme in frames]
        updates, references = self._book_updates()
        packed = b"".join([*references, rows.tobytes()])
        squeezed = self._compressor.compress(packed)
        header = _HEADER.pack(len(rows), len(entries), len(updates), len(squeezed))
        for digest in numbers:
            self._sent.use(digest, None)
        self._sent.trim()
        self._rows, self._used, self._new, self._bytes = [], [], {}, 0
        payloads = (payload for payload, _ in frames)
        return b"".join([header, *updates, squeezed, entries.tobytes(), *payloads])

    def _number_of(self, scheme: Scheme) -> int:
        if not isinstance(scheme, Book):
            return _RAW if scheme is None else _CODEC
        if scheme not in self._books:
            self._books[scheme] = [next(self._book_numbers), 0]
        return self._books[scheme][0]

    def _book_updates(self) -> tuple[list[bytes], list[bytes]]:
        """Every book that this chunk or a later one may use. The receiver forgets the others."""
        updates, references = [], []
        for book, (number, sent) in self._books.items():
            updates.append(
                _UPDATE.pack(number, book.frame_bytes, book.capacity, book.nbytes - sent)
            )
            references.append(book.array[sent : book.nbytes].tobytes())
        self._books = {
            book: [self._books[book][0], book.nbytes]
            for book in self._encoder.open_books()
            if book in self._books
        }
        return updates, references


class ChunkDecoder:
    """The other end. It checks that nothing in a chunk could make a kernel leave its bounds."""

    def __init__(self, layout: Layout, codecs: CodecSet) -> None:
        self._layout = layout
        self._slots = added_slots(layout)
        self._carried = np.setdiff1d(np.arange(layout.slots), self._slots)
        self._sizes = layout.slot_sizes()[self._slots]
        self._codec = codecs.general
        self._decompressor = zstandard.ZstdDecompressor()
        self._books: dict[int, Book] = {}
        self._received = _Recent(layout)

    def decode(self, chunk: bytes) -> Parcel:
        try:
            return self._decode(chunk)
        except (LookupError, ValueError, struct.error, zstandard.ZstdError) as error:
            raise ReplayError(f"an actor sent a malformed chunk: {error!r}") from error

    def _decode(self, chunk: bytes) -> Parcel:
        steps, count, update_count, squeezed = _HEADER.unpack_from(chunk)
        at = _HEADER.size + update_count * _UPDATE.size
        updates = list(_UPDATE.iter_unpack(chunk[_HEADER.size : at]))
        packed = self._decompressor.decompress(chunk[at : at + squeezed])
        entries = np.frombuffer(chunk, _ENTRY, count, at + squeezed)
        flat = np.frombuffer(bytearray(packed[self._update_books(updates, packed) :]), np.uint8)
        rows = flat.reshape(steps, self._layout.row_bytes + PRIORITY_BYTES)
        digests = np.array(entries["digest"], order="C")
        frames = self._frames(chunk, at + squeezed + entries.nbytes, entries, digests.tobytes())
        schemes = list(dict.fromkeys(scheme for _, scheme in frames))
        owner = np.frombuffer(
            bytearray().join([*(f[0] for f in frames), bytes(runs.SLACK)]), np.uint8
        )
        payloads = np.empty((count, stacks.SOURCE_FIELDS), np.int64)
        payloads[:, stacks.LENGTH] = lengths = np.array([len(f[0]) for f in frames], np.int64)
        payloads[:, stacks.ADDRESS] = stacks.locate_array(owner) + np.cumsum(lengths) - lengths
        payloads[:, stacks.BOOK] = [schemes.index(scheme) for _, scheme in frames]
        self._check(rows, payloads, schemes)
        return Parcel(rows, digests, payloads, schemes, owner)

    def _update_books(self, updates: list[tuple], packed: bytes) -> int:
        """Returns how many bytes of `packed` were references."""
        books, at = {}, 0
        for number, frame_bytes, capacity, size in updates:
            if (
                not 0 < frame_bytes * capacity <= runs.MAX_BOOK_BYTES
                or capacity > runs.MAX_REFERENCES
            ):
                raise ValueError("a book is too large")
            books[number] = book = self._books.get(number) or Book(frame_bytes, capacity)
            if book.nbytes + size > book.frame_bytes * book.capacity or size % book.frame_bytes:
                raise ValueError("a book overflows")
            book.extend(packed[at : at + size])
            at += size
        self._books = books
        return at

    def _frames(self, chunk: bytes, at: int, entries: np.ndarray, digests: bytes) -> list[tuple]:
        schemes: dict[int, Scheme] = {**self._books, _RAW: None, _CODEC: self._codec}
        frames = []
        for number, (length, scheme) in enumerate(entries[["length", "scheme"]].tolist()):
            digest = digests[16 * number : 16 * number + 16]
            frame = (chunk[at : at + length], schemes[scheme]) if length else self._received[digest]
            self._received.use(digest, frame)
            frames.append(frame)
            at += length
        if at != len(chunk):
            raise ValueError("its length is wrong")
        self._received.trim()
        return frames

    def _check(self, rows: np.ndarray, payloads: np.ndarray, schemes: list[Scheme]) -> None:
        ids, priorities = frame_ids_in(rows, self._layout), priorities_in(rows)
        added = ids[:, self._slots]
        sizes = np.zeros(len(payloads), np.int64)
        sizes[added] = self._sizes
        is_priority = (priorities == TOP_PRIORITY) | (0 <= priorities) & (
            priorities <= limits.MAX_PRIORITY
        )
        if (added < 0).any() or (ids[:, self._carried] != CARRIED).any() or not is_priority.all():
            raise ValueError("a row is out of range")
        is_sound = (sizes[added] == self._sizes).all() and payloads[:, stacks.LENGTH].all()
        for number, scheme in enumerate(schemes):
            own = payloads[:, stacks.BOOK] == number
            if isinstance(scheme, Book):
                is_sound &= (sizes[own] == scheme.frame_bytes).all()
                is_sound &= not stacks.count_invalid(
                    payloads[own], scheme.nbytes, scheme.frame_bytes
                )
            elif scheme is None:
                is_sound &= (sizes[own] == payloads[own, stacks.LENGTH]).all()
        if not is_sound:
            raise ValueError("a payload does not fit its frame")
