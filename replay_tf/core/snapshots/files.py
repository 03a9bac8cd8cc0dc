"""Writes and reads a snapshot as a file of its own, or as a part of an open file."""

import contextlib
import errno
import io
import os
from collections.abc import Generator, Iterable, Iterator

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
        return _read_rest(path, size - len(header), loader, progress)
    location = paths.locate(path)
    if not paths.exists(location):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), location)
    if not paths.is_file(location):
        raise SnapshotError(f"{location} is not a file that `save` wrote")
    with paths.open_to_read(location) as file:
        size = file.size() if paths.is_url(location) else os.fstat(file.fileno()).st_size
        return _read_rest(file, size, Loader(size, reader), progress)


def is_snapshot(path: str) -> bool:
    return paths.is_file(path) and paths.read_bytes(path, len(MAGIC)) == MAGIC


def _read_rest(file: paths.BinaryFile, size: int, loader: Loader[Result], progress: bool) -> Result:
    chunks = _with_progress(_read_chunks(file, size), size, "loading", progress)
    with contextlib.closing(chunks):
        for chunk in chunks:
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
