"""The record that a directory has of each checkpoint: where it is, and which files it needs."""

import json
import secrets
from pathlib import Path
from typing import NamedTuple, Protocol

from replay_tf.core import paths


class Place(NamedTuple):
    """Where a checkpoint was saved or restored."""

    prefix: str  # As TensorFlow names a checkpoint, but absolute.
    relative_prefix: str  # The same from the directory, in case the two move together.
    # On a local disk, these tell its own folder from an empty mount point or a new folder.
    mount_point: str = ""
    disk_id: int = 0
    folder_inode: int = 0
    # How things stood before the save, by which to tell afterwards whether it was written.
    is_usable: bool = True  # Its folder could be made and read.
    found_checksum: str = ""
    found_leftovers: bool = False


class Save(NamedTuple):
    """The record of one checkpoint. The files that it lists are not deleted."""

    name: str  # The name of the record's own file.
    files: list[str]
    place: Place | None = None  # Without one, it is no checkpoint that can be looked for.
    checksum: str = ""  # The hash of the checkpoint's index file, once that has been seen.
    number: int = 0  # A directory's records count up from 1, as they are first written.
    missing_since: int = 0  # The newest number when its folder or disk was first missed, or 0.


class SaveStore(Protocol):
    """The records of a directory, which may belong to another process."""

    def saves(self) -> list[Save]:
        """Returns the records, oldest first."""

    def record(self, save: Save) -> None:
        """Writes a record, or what has been learnt of one. Its files then outlast a crash."""

    def drop(self, names: list[str]) -> None:
        """Deletes these records, and gives up the files that only they list."""


def new_save_name() -> str:
    return f"replay_tf-{secrets.token_hex(8)}.save"


def read_save(file: Path) -> Save | None:
    """Returns the record in a file, or None if it is damaged."""
    text = file.read_bytes()
    try:
        fields = json.loads(text)
        place = None if fields["place"] is None else Place(**fields["place"])
        save = Save(name=file.name, **{**fields, "place": place})
        texts = [*save.files, save.checksum]
        if place:
            texts += [place.prefix, place.relative_prefix, place.mount_point]
        has_numbers = type(save.number) is int and type(save.missing_since) is int
        return save if has_numbers and all(isinstance(text, str) for text in texts) else None
    except (LookupError, RecursionError, TypeError, ValueError):
        return None


def write_save(folder: Path, save: Save) -> None:
    """Writes a record all at once, or not at all."""
    fields = {**save._asdict(), "place": save.place._asdict() if save.place else None}
    del fields["name"]
    paths.write(str(folder / save.name), [json.dumps(fields).encode()])
