"""Snapshots as single files, or as a part of an open one."""

import errno
import io
import itertools
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from replay_tf.core import paths
from replay_tf.core.errors import InvalidArgumentError, SnapshotError
from replay_tf.core.paths import PathLike
from replay_tf.core.snapshots.saving import Reader
from replay_tf.core.snapshots.stream import HEADER, MAGIC, Loader, Snapshot, stated_size

_READ_BYTES = 1 << 22


def write(snapshot: Snapshot, path: PathLike | BinaryIO, progress: bool) -> None:
    """Replaces the file at a path all at once, or not at all. An open file stays open."""

    def counted_chunks() -> Iterator[memoryview]:
        for chunk in snapshot:
            yield chunk
            bar.update(len(chunk))

    with _bar("saving", snapshot.size, progress) as bar:
        if isinstance(path, str | bytes | os.PathLike):
            return paths.write(paths.locate(path), counted_chunks())
        _check_binary(path, "write")
        while pieces := snapshot.read(_READ_BYTES):
            for piece in pieces:
                bar.update(len(piece))
                while piece:  # An unbuffered file may take only a part.
                    piece = piece[_put(path, piece) :]


def read(path: PathLike | BinaryIO, reader: Reader, progress: bool) -> Any:
    """Of an open file it reads no more than the snapshot."""
    if not isinstance(path, str | bytes | os.PathLike):
        _check_binary(path, "read")
        header = b"".join(_pieces(path, HEADER.size))
        return _load(header, path, stated_size(header), reader, progress)
    source = paths.locate(path)
    if not paths.is_file(source):
        if paths.exists(source):
            raise SnapshotError(f"{source} is not a file that `save` wrote")
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), source)
    with paths.open_to_read(source) as file:
        size = file.size() if paths.is_url(source) else os.fstat(file.fileno()).st_size
        return _load(b"", file, size, reader, progress)


def is_snapshot(path: str) -> bool:
    return paths.is_file(path) and paths.read_bytes(path, len(MAGIC)) == MAGIC


def _load(start: bytes, file: BinaryIO, size: int, reader: Reader, progress: bool) -> Any:
    loader = Loader(size, reader)
    with _bar("loading", size, progress) as bar:
        for data in itertools.chain([start], _pieces(file, size - len(start))):
            loader.feed(data)
            bar.update(len(data))
        return loader.result()


def _put(file: BinaryIO, data: Any) -> int:
    """How much of it the file took."""
    taken = file.write(data)
    if not taken and isinstance(file, io.RawIOBase):
        raise BlockingIOError(errno.EAGAIN, "the file takes no more now; pass one that blocks")
    return taken or len(data)  # Others, such as a GFile, take all and may return nothing.


def _pieces(file: BinaryIO, size: int) -> Iterator[bytes]:
    while size > 0 and (data := file.read(min(size, _READ_BYTES))) != b"":
        if data is None:
            raise BlockingIOError(errno.EAGAIN, "the file gives no more now; pass one that blocks")
        size -= len(data)
        yield data


def _check_binary(file: Any, verb: str) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, verb):
        raise InvalidArgumentError(
            f"expected a path, or a file that is open in binary mode; got {file!r:.200}"
        )


def _bar(verb: str, size: int, shown: bool) -> Any:
    from tqdm import tqdm

    return tqdm(desc=verb, total=size, unit="B", unit_scale=True, disable=not shown)
