"""Writes and reads a snapshot as a file of its own, or as a part of an open file."""

import contextlib
import errno
import io
import os
from collections.abc import Generator, Iterable, Iterator
from typing import BinaryIO

from replay_tf.core import paths
from replay_tf.core.errors import InvalidArgumentError, SnapshotError
from replay_tf.core.snapshots.saving import Reader, Result
from replay_tf.core.snapshots.stream import HEADER, MAGIC, Loader, Snapshot, size_from_header

_READ_BYTES = 1 << 22


def write(snapshot: Snapshot, path: paths.PathLike | paths.BinaryFile, progress: bool) -> None:
    """Replaces the file at a path all at once, or not at all. An open file stays open."""
    with contextlib.closing(_with_progress(snapshot, snapshot.size, "saving", progress)) as chunks:
        if isinstance(path, str | bytes | os.PathLike):
            paths.write(paths.locate(path), chunks)
        else:
            _check_binary(path, "write")
            paths.write_to_open_file(path, chunks)


def read(path: paths.PathLike | paths.BinaryFile, reader: Reader[Result], progress: bool) -> Result:
    """Returns what a reader makes of a snapshot. An open file is read no further."""
    if not isinstance(path, str | bytes | os.PathLike):
        _check_binary(path, "read")
        header = b"".join(_read_chunks(path, HEADER.size))
        size = size_from_header(header)
        loader = Loader(size, reader)
        loader.feed(header)
        size -= len(header)
        return _feed(loader, _read_chunks(path, size), size, progress)
    location = locate_file(path)
    with paths.open_to_read(location) as file:
        size = file.size() if paths.is_url(location) else os.fstat(file.fileno()).st_size
        return _feed(Loader(size, reader), _read_chunks(file, size), size, progress)


def read_as_asked(file: BinaryIO, reader: Reader[Result], progress: bool) -> Result:
    """Reads a local file no further than the reader asks, so that the rest can be mapped."""
    size = os.fstat(file.fileno()).st_size
    loader = Loader(size, reader)

    def chunks() -> Iterator[bytes]:
        while loader.wanted and (chunk := file.read(min(loader.wanted, _READ_BYTES))):
            yield chunk

    return _feed(loader, chunks(), size, progress)


def locate_file(path: paths.PathLike) -> str:
    """Returns a user's path as a string, and raises unless there is a file."""
    location = paths.locate(path)
    if not paths.exists(location):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), location)
    if not paths.is_file(location):
        raise SnapshotError(f"{location} is not a file that `save` wrote")
    return location


def is_snapshot(path: str) -> bool:
    return paths.is_file(path) and paths.read_bytes(path, len(MAGIC)) == MAGIC


def _feed(loader: Loader[Result], chunks: Iterable[bytes], size: int, progress: bool) -> Result:
    with contextlib.closing(_with_progress(chunks, size, "loading", progress)) as counted:
        for chunk in counted:
            loader.feed(chunk)
    return loader.result()


def _read_chunks(file: paths.BinaryFile, size: int) -> Iterator[bytes]:
    """Yields the next `size` bytes of a file, or as many as it has."""
    while size > 0 and (chunk := file.read(min(size, _READ_BYTES))) != b"":
        if chunk is None:
            raise BlockingIOError(errno.EAGAIN, "the file gives no more now; pass one that blocks")
        size -= len(chunk)
        yield chunk


def _check_binary(file: object, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise InvalidArgumentError(
            f"expected a path, or a file that is open in binary mode; got {file!r:.200}"
        )


def _with_progress(
    chunks: Iterable[bytes | memoryview], size: int, verb: str, is_shown: bool
) -> Generator[bytes | memoryview, None, None]:
    """Passes the chunks on, and counts them in a progress bar, which ends when this is closed."""
    from tqdm import tqdm

    with tqdm(desc=verb, total=size, unit="B", unit_scale=True, disable=not is_shown) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk))
