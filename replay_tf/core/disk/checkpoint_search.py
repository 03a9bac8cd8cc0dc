"""Finds out from its files whether a TensorFlow checkpoint was written, and is still there.

TensorFlow writes `PREFIX.index` last, and that file differs from one save to the next. It works in
a folder `PREFIX_temp`, which only a save that fails leaves behind.
"""

import contextlib
import enum
import os
import secrets
from typing import NamedTuple

import xxhash

from replay_tf.core.disk.saves import Place, Save
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.support.file_system import LocalLocation, Location, locate

# By this file, a folder that has lost a checkpoint is told from another folder at the same path,
# such as the mount point of a disk that is away.
_FOLDER_ID_FILE = ".replay_tf-folder-id"


class Status(enum.Enum):
    """What has become of a checkpoint."""

    PRESENT = enum.auto()  # Or it cannot be looked for just now.
    ABSENT = enum.auto()  # Its folder is there without it.
    FOLDER_MISSING = enum.auto()
    FAILED = enum.auto()  # It has never been seen, and there are signs of a failure.


class Finding(NamedTuple):
    """The result of a search."""

    status: Status
    checksum: str  # Of its index file, or "" if that has never been seen.


def place_of(prefix: str, directory: str) -> Place:
    """Describes where a checkpoint is about to be written, or has just been read."""
    given = locate(prefix if "://" in prefix else os.path.abspath(prefix))
    checkpoint = given.parent.resolved() / given.name
    relative = checkpoint.path
    if isinstance(checkpoint, LocalLocation):
        relative = os.path.relpath(checkpoint, directory)
    folder_id, checksum, has_leftovers = "", "", False
    # If this fails, so will the save, and the caller should get TensorFlow's own error for it.
    with contextlib.suppress(OSError):
        checksum, has_leftovers = _checksum(checkpoint), _has_leftovers(checkpoint)
        if not _folder_id(checkpoint):
            (checkpoint.parent / _FOLDER_ID_FILE).write([secrets.token_hex(8).encode()])
        folder_id = _folder_id(checkpoint)
    return Place(checkpoint.path, relative, folder_id, checksum, has_leftovers)


def prefixes_of(place: Place, directory: str) -> list[str]:
    """Returns where a checkpoint may be: moved along with the directory, or where it was."""
    if place.relative_prefix == place.prefix:
        return [place.prefix]
    moved = os.path.normpath(os.path.join(directory, place.relative_prefix))
    return list(dict.fromkeys([moved, place.prefix]))


def search(save: Save, directory: str) -> Finding:
    """Looks for the checkpoint of a record."""
    if save.place is None:
        return Finding(Status.ABSENT, "")
    try:
        candidates = [locate(prefix) for prefix in prefixes_of(save.place, directory)]
        if save.checksum:
            return Finding(_search_again(save.place, save.checksum, candidates), save.checksum)
        return _search_first(save.place, candidates)
    except (InvalidArgumentError, OSError):  # Its file system is not registered, or not readable.
        return Finding(Status.PRESENT, save.checksum)


def missing_folder(place: Place) -> tuple[str, str]:
    """Returns the nearest folder that is there, and what has gone from it with this checkpoint."""
    folder = locate(place.prefix).parent
    if folder.is_folder():
        return folder.parent.path, place.folder_id  # Another folder has taken its name.
    while folder.parent != folder and not folder.parent.is_folder():
        folder = folder.parent
    return folder.parent.path, folder.name


def _search_first(place: Place, candidates: list[Location]) -> Finding:
    at_home = [prefix for prefix in candidates if _folder_id(prefix) == place.folder_id]
    for prefix in at_home:
        if (checksum := _checksum(prefix)) not in ("", place.earlier_checksum):
            return Finding(Status.PRESENT, checksum)
    has_new_leftovers = any(map(_has_leftovers, at_home)) and not place.had_leftovers
    if has_new_leftovers or not place.folder_id:
        return Finding(Status.FAILED, "")
    return Finding(Status.ABSENT if at_home else Status.FOLDER_MISSING, "")


def _search_again(place: Place, checksum: str, candidates: list[Location]) -> Status:
    if checksum in map(_checksum, candidates):
        return Status.PRESENT
    if place.folder_id and place.folder_id in map(_folder_id, candidates):
        return Status.ABSENT
    return Status.FOLDER_MISSING


def _checksum(prefix: Location) -> str:
    index = _content(prefix.with_ending(".index"))
    return xxhash.xxh3_128_hexdigest(index) if index else ""


def _folder_id(prefix: Location) -> str:
    return _content(prefix.parent / _FOLDER_ID_FILE).decode(errors="replace")


def _has_leftovers(prefix: Location) -> bool:
    return prefix.with_ending("_temp").is_folder()


def _content(file: Location) -> bytes:
    if not file.is_file():
        return b""
    with file.opened() as (opened, _):
        return opened.read()
