"""A snapshot as a stream of bytes: a header, the manifest as JSON, the body and a checksum.

`Snapshot` produces the stream from a saved state, and `Loader` feeds it to a `read_state`. Neither
holds all of it in memory. This package's docstring describes the format.
"""

import json
import struct
from collections.abc import Callable, Iterator
from typing import Generic

import numpy as np
import xxhash

from replay_tf.core.errors import InvalidArgumentError, SnapshotError
from replay_tf.core.snapshots.saving import (
    CHECKSUM_BYTES,
    CHECKSUM_SO_FAR,
    MALFORMED,
    Body,
    BytesLike,
    Manifest,
    Part,
    Reader,
    Reading,
    Result,
    as_bytes,
    damaged,
)

MAGIC = b"REPLAYTF"
VERSION = 3
# The magic, the version, the manifest's size, the whole snapshot's size, and the manifest's hash.
HEADER = struct.Struct("<8sIIQQ")
_MAX_MANIFEST_BYTES = 1 << 24
_COPY_BYTES = 1 << 20
_NOTHING = memoryview(b"")


class Snapshot:
    """The `size` bytes of a snapshot, which are produced as they are asked for.

    They can be had only once: either by iterating over their chunks, or through `read`.
    """

    def __init__(self, manifest: Manifest, parts: list[Part]) -> None:
        text = json.dumps(manifest, allow_nan=False).encode()
        self.size = HEADER.size + len(text) + sum(part.size for part in parts) + CHECKSUM_BYTES
        header = HEADER.pack(MAGIC, VERSION, len(text), self.size, xxhash.xxh3_64_intdigest(text))
        self._chunks = _with_checksum([Part(len(header) + len(text), [header, text]), *parts])
        self._rest = _NOTHING  # What `read` has left of the current chunk.

    def __iter__(self) -> Iterator[memoryview]:
        return self._chunks

    def read(self, size: int) -> list[bytes]:
        """Returns the next `size` bytes, or all that are left, as a list of small copies.

        They are copies because `bytes.join` lets other threads run only while it joins `bytes`.
        """
        copies = []
        while size and (chunk := self._rest or next(self._chunks, _NOTHING)):
            count = min(size, len(chunk), _COPY_BYTES)
            copies.append(bytes(chunk[:count]))
            self._rest = chunk[count:]
            size -= count
        return copies


class Loader(Generic[Result]):
    """A sink for a snapshot of `size` bytes, which fills the arrays that a reader yields."""

    def __init__(self, size: int, read: Reader[Result]) -> None:
        self._checksum = xxhash.xxh3_128()
        self._reading = _read_snapshot(size, read, self._checksum.digest)
        self._unfilled = _NOTHING  # The rest of the reader's latest array. Empty once it returns.
        self._advance()

    @property
    def wanted(self) -> int:
        """How many more bytes the reader has asked for. It is 0 once the reader has returned."""
        return len(self._unfilled)

    def feed(self, data: BytesLike) -> None:
        rest = as_bytes(data)
        while rest:
            if not self._unfilled:
                raise damaged("it is longer than it says")
            count = min(len(rest), len(self._unfilled))
            self._unfilled[:count] = rest[:count]
            self._checksum.update(rest[:count])
            self._unfilled = self._unfilled[count:]
            rest = rest[count:]
            self._advance()

    def result(self) -> Result:
        """Returns what the reader returned, once all of the snapshot has been fed."""
        if self._unfilled:
            raise SnapshotError("the snapshot is truncated")
        return self._result

    def _advance(self) -> None:
        """Resumes the reader if its array is full, until it wants more bytes or returns."""
        try:
            while not self._unfilled:
                self._unfilled = as_bytes(next(self._reading))
        except StopIteration as returned:
            self._result: Result = returned.value


def loaded(read: Reader[Result], *chunks: BytesLike) -> Result:
    """Reads a snapshot that is all in memory, and returns what the reader returns."""
    loader = Loader(sum(map(len, chunks)), read)
    for chunk in chunks:
        loader.feed(chunk)
    return loader.result()


def size_from_header(header: bytes) -> int:
    """Returns the size of a snapshot in a stream of unknown length. The loader checks the rest."""
    if len(header) < HEADER.size:
        return len(header)
    _, _, _, size, _ = HEADER.unpack(header)
    return max(size, HEADER.size + CHECKSUM_BYTES)


def _with_checksum(parts: list[Part]) -> Iterator[memoryview]:
    checksum = xxhash.xxh3_128()
    for part in [*parts, CHECKSUM_SO_FAR]:
        chunks = [checksum.digest()] if part is CHECKSUM_SO_FAR else part.chunks
        for chunk in filter(None, map(as_bytes, chunks)):  # An empty one would end a `read`.
            checksum.update(chunk)
            yield chunk


def _read_snapshot(size: int, read: Reader[Result], digest: Callable[[], bytes]) -> Reading[Result]:
    """Reads and checks the header and the manifest, and leaves the rest to `read`."""
    if size < HEADER.size + CHECKSUM_BYTES:
        raise SnapshotError(f"the snapshot is truncated: it has only {size} bytes")
    header = np.empty(HEADER.size, np.uint8)
    yield header
    magic, version, manifest_bytes, stated_size, manifest_hash = HEADER.unpack(header.data)
    if magic != MAGIC:
        raise SnapshotError("this is not a replay_tf snapshot, or its start is damaged")
    if version > VERSION:
        raise SnapshotError(
            f"the snapshot has format version {version}, which is newer than this replay_tf's "
            f"{VERSION}; upgrade replay_tf"
        )
    if size < stated_size:
        raise SnapshotError(f"the snapshot is truncated: it has {size:,} of {stated_size:,} bytes")
    if size > stated_size or version < 1 or manifest_bytes > _MAX_MANIFEST_BYTES:
        raise damaged("its header does not fit it")
    body = Body(size - HEADER.size - CHECKSUM_BYTES, digest)
    text = body.array((manifest_bytes,), np.uint8, "manifest")
    yield text
    if xxhash.xxh3_64_intdigest(text.data) != manifest_hash:
        raise damaged("its manifest fails its checksum")
    # A manifest can hold anything, so the errors that it causes in the reader count as damage.
    try:
        result = yield from read(json.loads(text.tobytes()), body)
        assert body.is_verified, "a reader must end with verify_checksum"
        return result
    except SnapshotError:
        raise
    except InvalidArgumentError as error:
        raise SnapshotError(f"the snapshot cannot be loaded: {error}") from None
    except MALFORMED as error:
        raise damaged(f"{type(error).__name__}: {error!s:.200}") from error
