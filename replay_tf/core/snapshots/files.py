"""Snapshots as single files."""

import contextlib
import os
import re
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from replay_tf.core.errors import SnapshotError
from replay_tf.core.snapshots.stream import MAGIC, Loader, Snapshot

PathLike = str | bytes | os.PathLike

_READ_BYTES = 1 << 22
_ABANDONED_SECONDS = 3600


def as_path(path: PathLike) -> Path:
    return Path(os.fsdecode(path)).expanduser()


def write(snapshot: Snapshot, path: PathLike, progress: bool) -> None:
    """Replaces the file at `path` all at once, or not at all."""
    target = as_path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"cannot save to {target}: it is a folder; name a file in it")
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target)
    unfinished = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        with unfinished.open("xb") as file, _bar("saving", snapshot.size, progress) as bar:
            for chunk in snapshot:
                bar.update(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Windows cannot sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read(path: PathLike, new_loader: Callable[[int], Loader], progress: bool) -> Any:
    source = as_path(path)
    if source.exists() and not source.is_file():
        raise SnapshotError(f"{source} is not a file that `save` wrote")
    with source.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        loader = new_loader(size)
        with _bar("loading", size, progress) as bar:
            while data := file.read(_READ_BYTES):
                loader.feed(data)
                bar.update(len(data))
            return loader.result()


def is_snapshot(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _remove_abandoned(target: Path) -> None:
    """Removes what killed saves left behind. A save in progress keeps its file fresh."""
    pattern = re.compile(rf"\.{re.escape(target.name)}\.[0-9a-f]{{8}}\.tmp")
    with contextlib.suppress(OSError):
        for other in target.parent.iterdir():
            if pattern.fullmatch(other.name):
                if time.time() - other.stat().st_mtime > _ABANDONED_SECONDS:
                    other.unlink()


def _bar(verb: str, size: int, shown: bool) -> Any:
    from tqdm import tqdm

    return tqdm(desc=verb, total=size, unit="B", unit_scale=True, disable=not shown)
