"""Snapshots as single files."""

import errno
import os
from collections.abc import Iterator
from typing import Any

from replay_tf.core.errors import SnapshotError
from replay_tf.core.snapshots.stream import MAGIC, Loader, Snapshot
from replay_tf.core.support.file_system import Location, PathLike, locate
from replay_tf.core.support.saving import Reader

_READ_BYTES = 1 << 22


def write(snapshot: Snapshot, path: PathLike, progress: bool) -> None:
    """Replaces the file at `path` all at once, or not at all."""

    def counted_chunks() -> Iterator[memoryview]:
        for chunk in snapshot:
            yield chunk
            bar.update(len(chunk))

    target = locate(path)
    with _bar("saving", snapshot.size, progress) as bar:
        target.write(counted_chunks())


def read(path: PathLike, reader: Reader, progress: bool) -> Any:
    source = locate(path)
    if not source.is_file():
        if source.exists():
            raise SnapshotError(f"{source} is not a file that `save` wrote")
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), source.path)
    with source.opened() as (file, size):
        loader = Loader(size, reader)
        with _bar("loading", size, progress) as bar:
            while data := file.read(_READ_BYTES):
                loader.feed(data)
                bar.update(len(data))
            return loader.result()


def is_snapshot(path: Location) -> bool:
    return path.is_file() and path.read_bytes(len(MAGIC)) == MAGIC


def _bar(verb: str, size: int, shown: bool) -> Any:
    from tqdm import tqdm

    return tqdm(desc=verb, total=size, unit="B", unit_scale=True, disable=not shown)
