"""Finds out from its files whether a TensorFlow checkpoint was written, and is still there.

TensorFlow writes `PREFIX.index` last, and that file differs from one save to the next. It works in
a folder `PREFIX_temp`, which only a save that fails leaves behind.
"""

import contextlib
import enum
import itertools
import os
from collections.abc import Iterator, Set
from typing import NamedTuple

import xxhash

from replay_tf.core import paths
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.frames.disk.saves import Place, Save


class Status(enum.Enum):
    """What has become of a checkpoint."""

    PRESENT = enum.auto()
    UNREADABLE = enum.auto()  # Its file system gives errors, or is not registered.
    DISK_AWAY = enum.auto()  # Nothing is mounted where its disk was.
    FOLDER_MISSING = enum.auto()  # Or another folder has taken that one's name.
    ABSENT = enum.auto()  # Its folder is there without it.
    FAILED = enum.auto()  # It has never been seen, and there are signs that its save failed.


class Finding(NamedTuple):
    """The result of a search."""

    status: Status
    save: Save  # The record, with whatever the search has learnt.


def place_of(prefix: str, directory: str) -> Place:
    """Describes where a checkpoint is about to be written, or has just been read."""
    given = paths.locate(prefix if "://" in prefix else os.path.abspath(prefix))
    checkpoint = paths.join(paths.resolved(paths.parent(given)), os.path.basename(given))
    try:
        paths.make_folder(paths.parent(checkpoint))
        return _place_on_disk(checkpoint, directory)._replace(
            found_checksum=_checksum(checkpoint), found_leftovers=_has_leftovers(checkpoint)
        )
    except OSError:  # The save will fail too, and should do so with TensorFlow's own error.
        return Place(checkpoint, checkpoint, is_usable=False)


def prefixes_of(place: Place, directory: str) -> list[str]:
    """Returns where a checkpoint may be: moved along with the directory, or where it was."""
    if place.relative_prefix == place.prefix:
        return [place.prefix]
    moved = os.path.normpath(os.path.join(directory, place.relative_prefix))
    return list(dict.fromkeys([moved, place.prefix]))


def search(save: Save, directory: str, later_prefixes: Set[str]) -> Finding:
    """Looks for the checkpoint of a record.

    Args:
        save: the record.
        directory: where its directory is now.
        later_prefixes: where later checkpoints, of other files, were saved.

    Returns:
        What has become of it. If it is found, its record then says where.
    """
    if save.place is None:
        return Finding(Status.ABSENT, save)
    try:
        prefixes = [paths.locate(path) for path in prefixes_of(save.place, directory)]
        if found := _find(save, save.place, prefixes, later_prefixes):
            prefix, checksum = found
            place = _place_on_disk(prefix, directory)
            return Finding(Status.PRESENT, save._replace(place=place, checksum=checksum))
        return Finding(_why_not_found(save, save.place, prefixes), save)
    except (InvalidArgumentError, OSError):
        return Finding(Status.UNREADABLE, save)


def _find(
    save: Save, place: Place, prefixes: list[str], later_prefixes: Set[str]
) -> tuple[str, str] | None:
    """Returns where the checkpoint is, and its checksum, if it can be found.

    One that has been seen before is known by its checksum. Otherwise any new index is taken for it.
    """
    for prefix in itertools.chain(prefixes, _in_renamed_folders(prefixes, place)):
        checksum = _checksum(prefix)
        if save.checksum:
            is_ours = checksum == save.checksum
        elif checksum in ("", place.found_checksum):
            is_ours = False
        elif prefix in later_prefixes:
            # In another folder, the index is the later save's. In ours, that save may have failed.
            is_ours = prefix in prefixes and _is_own_folder(paths.parent(prefix), place)
        else:
            is_ours = True
        if is_ours:
            return prefix, checksum
    return None


def _why_not_found(save: Save, place: Place, prefixes: list[str]) -> Status:
    if not save.checksum:
        has_new_leftovers = any(map(_has_leftovers, prefixes)) and not place.found_leftovers
        if has_new_leftovers or not place.is_usable:
            return Status.FAILED
    for prefix in prefixes:
        folder = paths.parent(prefix)
        # A copy of the run has new folders. One that is empty may only be a mount point.
        is_copy = (
            prefix != place.prefix and paths.is_folder(folder) and bool(paths.names_in(folder))
        )
        if is_copy or _is_own_folder(folder, place):
            return Status.ABSENT
    if place.mount_point and not os.path.ismount(place.mount_point):
        return Status.DISK_AWAY
    return Status.FOLDER_MISSING


def _in_renamed_folders(prefixes: list[str], place: Place) -> Iterator[str]:
    """Yields the prefix that a checkpoint has if its folder has been renamed in place."""
    for prefix in prefixes:
        folder = paths.parent(prefix)
        if not paths.is_url(folder) and not _is_own_folder(folder, place):
            with contextlib.suppress(OSError), os.scandir(paths.parent(folder)) as entries:
                for entry in entries:
                    if entry.inode() == place.folder_inode:
                        yield paths.join(entry.path, os.path.basename(prefix))


def _place_on_disk(prefix: str, directory: str) -> Place:
    if paths.is_url(prefix):
        return Place(prefix, prefix)
    mount_point = folder = paths.parent(prefix)
    while not os.path.ismount(mount_point):
        mount_point = paths.parent(mount_point)
    return Place(
        prefix,
        os.path.relpath(prefix, directory),
        mount_point,
        disk_id=os.statvfs(folder).f_fsid,
        folder_inode=os.stat(folder).st_ino,
    )


def _is_own_folder(folder: str, place: Place) -> bool:
    """Tells whether this is the very folder that the checkpoint was in. A URL has only its name."""
    if not paths.is_folder(folder):
        return False
    if paths.is_url(folder):
        return True
    identity = os.statvfs(folder).f_fsid, os.stat(folder).st_ino
    return identity == (place.disk_id, place.folder_inode)


def _checksum(prefix: str) -> str:
    index = f"{prefix}.index"
    return xxhash.xxh3_128_hexdigest(paths.read_bytes(index)) if paths.is_file(index) else ""


def _has_leftovers(prefix: str) -> bool:
    return paths.is_folder(f"{prefix}_temp")
