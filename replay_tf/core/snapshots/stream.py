"""A snapshot as a stream of bytes: header, JSON manifest, body and checksum."""

import json
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xxhash

from replay_tf.core.errors import InvalidArgumentError, SnapshotError
from replay_tf.core.snapshots import saving
from replay_tf.core.snapshots.saving import (
    CHECKSUM_BYTES,
    Manifest,
    Part,
    Reader,
    Reading,
    as_bytes,
    damaged,
)

MAGIC = b"REPLAYTF"
VERSION = 3
HEADER = struct.Struct("<8sIIQQ")  # Magic, version, manifest bytes, all bytes, manifest's hash.
_MAX_MANIFEST_BYTES = 1 << 24
_COPY_BYTES = 1 << 20
_NOTHING = memoryview(b"")


class Snapshot:
    """The bytes of a snapshot, produced as they are read. It can be read once."""

    def __init__(self, manifest: Manifest, parts: list[Part]) -> None:
        text = json.dumps(manifest, allow_nan=False).encode()
        self.size = HEADER.size + len(text) + sum(part.size for part in parts) + CHECKSUM_BYTES
        header = HEADER.pack(MAGIC, VERSION, len(text), self.size, xxhash.xxh3_64_intdigest(text))
        self._chunks = _checksummed([Part(0, [header, text]), *parts])
        self._rest = _NOTHING

    def __iter__(self) -> Iterator[memoryview]:
        return self._chunks

    def read(self, size: int) -> list[bytes]:
        """The next `size` bytes, or all that are left, in small pieces.

        They are copies, since `bytes.join` lets other threads run only while it joins real bytes.
        """
        pieces = []
        while size and (chunk := self._rest or next(self._chunks, _NOTHING)):
            pieces.append(bytes(chunk[: min(size, _COPY_BYTES)]))
            self._rest = chunk[len(pieces[-1]) :]
            size -= len(pieces[-1])
        return pieces


class Loader:
    """Reads a snapshot of `size` bytes as they arrive, straight into their final places."""

    def __init__(self, size: int, read: Reader) -> None:
        self._checksum = xxhash.xxh3_128()
        self._steps = _parse(size, read, self._checksum)
        self._is_finished = False
        self._wanted = _NOTHING
        self._advance()

    def feed(self, data: Any) -> None:
        data = as_bytes(data)
        while data:
            if not self._wanted:
                raise damaged("it is longer than it says")
            count = min(len(data), len(self._wanted))
            self._wanted[:count] = data[:count]
            self._checksum.update(data[:count])
            self._wanted, data = self._wanted[count:], data[count:]
            self._advance()

    def result(self) -> Any:
        if not self._is_finished:
            raise SnapshotError("the snapshot is truncated")
        return self._result

    def _advance(self) -> None:
        try:
            while not self._wanted and not self._is_finished:
                self._wanted = as_bytes(_as_snapshot_errors(self._steps.__next__))
        except StopIteration as stop:
            self._is_finished = True
            self._result = stop.value


def loaded(read: Reader, *pieces: Any) -> Any:
    """The result of reading a snapshot that is all in memory."""
    loader = Loader(sum(map(len, pieces)), read)
    for piece in pieces:
        loader.feed(piece)
    return loader.result()


def stated_size(header: bytes) -> int:
    """For a stream of unknown length. The loader refuses a header that is short, or is none."""
    if len(header) < HEADER.size:
        return len(header)
    return max(HEADER.unpack(header)[3], HEADER.size + CHECKSUM_BYTES)


def _checksummed(parts: list[Part]) -> Iterator[memoryview]:
    checksum = xxhash.xxh3_128()
    for part in parts:
        for chunk in filter(None, map(as_bytes, part.chunks)):
            checksum.update(chunk)
            yield chunk
    yield memoryview(checksum.digest())


def _parse(size: int, read: Reader, checksum: Any) -> Reading:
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
    body = saving.Body(size - HEADER.size - CHECKSUM_BYTES, checksum.digest)
    text = body.array((manifest_bytes,), np.uint8, "manifest")
    yield text
    if xxhash.xxh3_64_intdigest(text.data) != manifest_hash:
        raise damaged("its manifest fails its checksum")
    return (yield from read(json.loads(text.tobytes()), body))


def _as_snapshot_errors(step: Callable[[], Any]) -> Any:
    """A manifest can hold anything, and what it makes the reading code raise is damage."""
    try:
        return step()
    except SnapshotError:
        raise
    except InvalidArgumentError as error:
        raise SnapshotError(f"the snapshot cannot be loaded: {error}") from None
    except saving.MALFORMED as error:
        raise damaged(f"{type(error).__name__}: {error!s:.200}") from error
