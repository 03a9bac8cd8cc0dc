"""Finds out from its files whether a TensorFlow checkpoint was written, and is still there.

TensorFlow writes `PREFIX.index` last, and that file differs from one save to the next. It works in
a folder `PREFIX_temp`, which only a save that fails leaves behind.
"""

import contextlib
import enum
import os
from typing import NamedTuple

import xxhash

from replay_tf.core.disk.saves import Place, Save
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.support.file_system import LocalLocation, Location, locate


class Status(enum.Enum):
    """What has become of a checkpoint."""

    PRESENT = enum.auto()  # Or its disk is away, or cannot be read.
    ABSENT = enum.auto()  # Its folder is there without it.
    FOLDER_MISSING = enum.auto()  # Or another folder has taken that one's name.
    FAILED = enum.auto()  # It has never been seen, and there are signs that its save failed.


class Finding(NamedTuple):
    """The result of a search."""

    status: Status
    save: Save  # The record, with whatever the search has learnt.


def place_of(prefix: str, directory: str) -> Place:
    """Describes where a checkpoint is about to be written, or has just been read."""
    given = locate(prefix if "://" in prefix else os.path.abspath(prefix))
    folder = given.parent.resolved()
    checkpoint = folder / given.name
    place = Place(checkpoint.path, relative_prefix=checkpoint.path)
    if isinstance(checkpoint, LocalLocation):
        place = place._replace(relative_prefix=os.path.relpath(checkpoint, directory))
    # If this fails, so will the save, and the caller should get TensorFlow's own error for it.
    with contextlib.suppress(OSError):
        folder.make_folder()
        place = place._replace(
            mount_point=_mount_point(folder),
            folder_inode=_inode(folder),
            found_checksum=_checksum(checkpoint),
            found_leftovers=_has_leftovers(checkpoint),
        )
    return place


def prefixes_of(place: Place, directory: str) -> list[str]:
    """Returns where a checkpoint may be: moved along with the directory, or where it was."""
    if place.relative_prefix == place.prefix:
        return [place.prefix]
    moved = os.path.normpath(os.path.join(directory, place.relative_prefix))
    return list(dict.fromkeys([moved, place.prefix]))


def search(save: Save, directory: str) -> Finding:
    """Looks for the checkpoint of a record."""
    if save.place is None:
        return Finding(Status.ABSENT, save)
    try:
        return _search(save, save.place, directory)
    except (InvalidArgumentError, OSError):  # Its file system is not registered, or not readable.
        return Finding(Status.PRESENT, save)


def _search(save: Save, place: Place, directory: str) -> Finding:
    original = locate(place.prefix)
    if save.checksum and _checksum(original) == save.checksum:
        # These change if the folder has come back from a backup, or is on another machine.
        folder = original.parent
        place = place._replace(mount_point=_mount_point(folder), folder_inode=_inode(folder))
        return Finding(Status.PRESENT, save._replace(place=place))

    moved = [locate(path) for path in prefixes_of(place, directory) if path != place.prefix]
    candidates = [prefix for prefix in moved if prefix.parent.is_folder()]
    is_disk_away = bool(place.mount_point) and not os.path.ismount(place.mount_point)
    if not is_disk_away:
        candidates += [folder / original.name for folder in _same_folder(original.parent, place)]

    for checksum in map(_checksum, candidates):
        is_new = checksum not in ("", place.found_checksum)
        is_ours = checksum == save.checksum if save.checksum else is_new
        if is_ours:
            return Finding(Status.PRESENT, save._replace(checksum=checksum))
    if not save.checksum:
        has_new_leftovers = any(map(_has_leftovers, candidates)) and not place.found_leftovers
        if has_new_leftovers or place.folder_inode is None:
            return Finding(Status.FAILED, save)
    if candidates:
        return Finding(Status.ABSENT, save)
    return Finding(Status.PRESENT if is_disk_away else Status.FOLDER_MISSING, save)


def _same_folder(folder: Location, place: Place) -> list[Location]:
    """Returns the checkpoint's own folder, which may have been renamed, if it is still there."""
    if folder.is_folder() and place.folder_inode in (None, _inode(folder)):
        return [folder]
    if not isinstance(folder, LocalLocation) or not folder.parent.is_folder():
        return []
    with os.scandir(folder.parent) as entries:
        same = [one for one in entries if one.inode() == place.folder_inode and one.is_dir()]
    return [LocalLocation(entry.path) for entry in same]


def _inode(folder: Location) -> int:
    return os.stat(folder).st_ino if isinstance(folder, LocalLocation) else 0


def _mount_point(folder: Location) -> str:
    if not isinstance(folder, LocalLocation):
        return ""
    while not os.path.ismount(folder):
        folder = folder.parent
    return folder.path


def _checksum(prefix: Location) -> str:
    index = prefix.with_ending(".index")
    if not index.is_file():
        return ""
    with index.opened() as (file, _):
        return xxhash.xxh3_128_hexdigest(file.read())


def _has_leftovers(prefix: Location) -> bool:
    return prefix.with_ending("_temp").is_folder()
