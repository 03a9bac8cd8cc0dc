"""A folder's list of saves, oldest first, with the page files that each one needs."""

import json
from typing import NamedTuple

from replay_tf.core.support.file_system import Location

_MOST_BYTES = 1 << 31


class Save(NamedTuple):
    id: str
    files: list[str]
    is_checkpoint: bool  # Otherwise it is to go back to: a shard's snapshot, or a restored one.
    # It is listed before it is written, so until more is known it displaces no other.
    is_confirmed: bool = False


def confirmed(saves: list[Save], id: str) -> list[Save]:
    return [save._replace(is_confirmed=True) if save.id == id else save for save in saves]


def restored(saves: list[Save], id: str, files: list[str]) -> list[Save]:
    """That save is complete, and however old it is, its files stay until a later one is too."""
    others = [save for save in confirmed(saves, id) if save.is_checkpoint or save.id != id]
    return [*others, Save(id, files, is_checkpoint=False)]


def trimmed(saves: list[Save], keep: int | None) -> list[Save]:
    """Without checkpoints that `keep` later ones displace, and other saves that any one does."""
    kept, checkpoints, any_kind = [], 0, 0
    for save in reversed(saves):
        if (keep is None or checkpoints < keep) if save.is_checkpoint else not any_kind:
            kept.append(save)
        checkpoints += save.is_confirmed and save.is_checkpoint
        any_kind += save.is_confirmed
    return kept[::-1]


def read(file: Location) -> list[Save] | None:
    """None if it is damaged."""
    with file.opened() as (opened, size):
        text = opened.read(min(size, _MOST_BYTES))
    try:
        saves = [Save(**save) for save in json.loads(text)["saves"]]
        return [save._replace(files=[*map(str, save.files)]) for save in saves]
    except (LookupError, RecursionError, TypeError, ValueError):
        return None


def write(file: Location, saves: list[Save]) -> None:
    file.write([json.dumps({"saves": [save._asdict() for save in saves]}).encode()])
