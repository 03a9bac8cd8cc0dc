"""Finds the dataset that a path means, and opens it with its format's reader."""

import os
import re
from collections.abc import Iterator

from replay_tf.core import paths
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.formats.errors import fault
from replay_tf.formats.observer import SPEC_ENDING, ObserverReader
from replay_tf.formats.reader import Reader

_RLDS, _MINARI, _OBSERVER = "RLDS", "Minari", "TFRecordObserver"
_RLDS_FILES = {"dataset_info.json", "features.json"}
_DEEPEST = 4  # Minari's root, two namespaces and an id lie above its `data`.
_PASSED_OVER = re.compile(r"\..*|downloads|(.*\.)?incomplete.*")  # TFDS's work in progress too.
_MOST_LISTED = 5


def open_dataset(path: str, split: str | None, history: int | None) -> Reader:
    kind, place = _find(path)
    # A format's libraries are imported only for a dataset that needs them.
    if kind == _RLDS:
        from replay_tf.formats.rlds import open_rlds

        return open_rlds(place, split, history)
    if split not in (None, "train"):
        raise InvalidArgumentError(f"{place} has no split {split!r}: {kind} has no splits")
    if kind == _MINARI:
        from replay_tf.formats.minari import MinariReader

        return MinariReader(place)
    return ObserverReader(place)


def _find(path: str) -> tuple[str, str]:
    folder = paths.parent(path)
    name = os.path.basename(path)
    if paths.is_folder(path):
        found = list(_datasets_in(path, _DEEPEST))
    elif not paths.is_file(path):
        raise fault(path, "there is no such file or folder")
    elif name.endswith(SPEC_ENDING):
        found = [(_OBSERVER, path.removesuffix(SPEC_ENDING))]
    elif paths.is_file(path + SPEC_ENDING):
        found = [(_OBSERVER, path)]
    elif name in (*_RLDS_FILES, "metadata.json", "main_data.hdf5"):
        found = list(_datasets_in(folder, 0))
    elif ".tfrecord" in name and any(paths.is_file(paths.join(folder, one)) for one in _RLDS_FILES):
        raise fault(path, f"it is one shard of an RLDS dataset; name its folder, {folder}")
    else:
        found = []
    if not found:
        raise fault(
            path,
            "found no dataset; expected a folder of RLDS (with dataset_info.json) or of Minari "
            f"(with data/metadata.json), or a TFRecordObserver's file with its {SPEC_ENDING}",
        )
    if len(found) > 1:
        places = (f"its {kind} files" if at == path else at for kind, at in found)
        listed = ", ".join(list(places)[:_MOST_LISTED])
        more = ", ..." * (len(found) > _MOST_LISTED)
        raise fault(path, f"it holds {len(found)} datasets; name one of {listed}{more}")
    return found[0]


def _datasets_in(folder: str, depth: int) -> Iterator[tuple[str, str]]:
    names = set(paths.names_in(folder))
    if names & _RLDS_FILES:
        yield _RLDS, folder
    elif "main_data.hdf5" in names or "metadata.json" in names and _may_be_minari(folder, names):
        yield _MINARI, folder
    else:
        if any(name.endswith(SPEC_ENDING) for name in names):
            yield _OBSERVER, folder
        for name in sorted(names) if depth else ():
            child = paths.join(folder, name)
            if not _PASSED_OVER.fullmatch(name) and paths.is_folder(child):
                yield from _datasets_in(child, depth - 1)


def _may_be_minari(folder: str, names: set[str]) -> bool:
    """Other things have a metadata.json too."""
    return os.path.basename(folder) == "data" or "0" in names
