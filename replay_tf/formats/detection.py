"""Recognises the dataset that a path means, and opens it with its format's reader."""

import os
import re
from collections.abc import Iterator

from replay_tf.core import paths
from replay_tf.core.errors import DatasetError
from replay_tf.formats.errors import dataset_error
from replay_tf.formats.minari import MinariReader
from replay_tf.formats.observer import SPEC_SUFFIX, ObserverReader
from replay_tf.formats.reader import Reader

_RLDS_FILES = {"dataset_info.json", "features.json"}
_HDF5_SUFFIXES = ".hdf5", ".h5"
_HDF5_START = b"\x89HDF"
_MAX_DEPTH = 4  # Minari's root, two namespaces and an id lie above its `data`.
_IGNORED_NAMES = re.compile(r"\..*|downloads|(.*\.)?incomplete.*")  # Hidden, or TFDS's scratch.
_MAX_LISTED = 5


def open_dataset(path: str, history: int | None) -> Reader:
    """Opens the one dataset at or below `path`, for a buffer that will have this `history`."""
    found = _datasets_at(path)
    if not found:
        raise dataset_error(
            path,
            "found no dataset; expected a folder of RLDS (with dataset_info.json), of Minari "
            "(with data/metadata.json) or of LeRobot (with meta/info.json), an HDF5 file of D4RL "
            f"or robomimic, or a TFRecordObserver's file with its {SPEC_SUFFIX}",
        )
    if len(found) > 1:
        names = [f"its {name} files" if location == path else location for name, location in found]
        listed = ", ".join([*names[:_MAX_LISTED], "..."] if len(names) > _MAX_LISTED else names)
        raise dataset_error(path, f"it holds {len(found)} datasets; name one of {listed}")
    return _open(*found[0], history)


def _open(format_name: str, location: str, history: int | None) -> Reader:
    """Opens a dataset, and imports only the libraries that its format needs."""
    if format_name == "RLDS":
        from replay_tf.formats.rlds import open_rlds

        return open_rlds(location, history)
    if format_name == "LeRobot":
        from replay_tf.formats.lerobot import LeRobotReader

        return LeRobotReader(location)
    if format_name == "HDF5":
        return _open_hdf5(location)
    return MinariReader(location) if format_name == "Minari" else ObserverReader(location)


def _open_hdf5(file: str) -> Reader:
    from replay_tf.formats.d4rl import D4rlReader
    from replay_tf.formats.hdf5 import format_of
    from replay_tf.formats.robomimic import RobomimicReader

    format_name = format_of(file)
    if format_name is None:
        raise dataset_error(
            file,
            "it is an HDF5 file of neither D4RL (with observations and actions) nor robomimic "
            "(with data/demo_0 and so on)",
        )
    return D4rlReader(file) if format_name == "D4RL" else RobomimicReader(file)


def _may_be_dataset(file: str) -> bool:
    """Tells an HDF5 dataset, even a damaged one, from such things as a model's weights."""
    from replay_tf.formats.hdf5 import format_of

    try:
        return format_of(file) is not None
    except DatasetError:
        return True


def _datasets_at(path: str) -> list[tuple[str, str]]:
    """Returns the format and the location of each dataset that a file or folder could mean."""
    if paths.is_folder(path):
        return list(_datasets_in(path, _MAX_DEPTH))
    if not paths.is_file(path):
        raise dataset_error(path, "there is no such file or folder, and nothing is downloaded")
    folder = paths.parent(path)
    name = os.path.basename(path)
    if name.endswith(SPEC_SUFFIX) or paths.is_file(path + SPEC_SUFFIX):
        return [("TFRecordObserver", path.removesuffix(SPEC_SUFFIX))]
    if name in (*_RLDS_FILES, "metadata.json", "main_data.hdf5", "info.json"):
        return list(_datasets_in(folder, depth=0))
    if name.endswith(_HDF5_SUFFIXES) or paths.read_bytes(path, 4) == _HDF5_START:
        return [("HDF5", path)]
    if ".tfrecord" in name and any(paths.is_file(paths.join(folder, one)) for one in _RLDS_FILES):
        raise dataset_error(path, f"it is one shard of an RLDS dataset; name its folder, {folder}")
    return []


def _datasets_in(folder: str, depth: int) -> Iterator[tuple[str, str]]:
    """Yields the format and the location of each dataset in a folder, or `depth` levels below."""
    names = set(paths.names_in(folder))
    # Other things have a metadata.json too. Minari's is in `data`, or beside numbered episodes.
    may_be_minari = os.path.basename(folder) == "data" or "0" in names
    if names & _RLDS_FILES:
        yield "RLDS", folder
    elif "main_data.hdf5" in names or ("metadata.json" in names and may_be_minari):
        yield "Minari", folder
    elif "meta" in names and paths.is_file(paths.join(folder, "meta", "info.json")):
        yield "LeRobot", folder
    elif "info.json" in names and os.path.basename(folder) == "meta":
        yield "LeRobot", paths.parent(folder)
    else:
        if any(name.endswith(SPEC_SUFFIX) for name in names):
            yield "TFRecordObserver", folder
        for name in sorted(names):
            child = paths.join(folder, name)
            if _IGNORED_NAMES.fullmatch(name):
                continue
            if depth > 0 and paths.is_folder(child):
                yield from _datasets_in(child, depth - 1)
            elif name.endswith(_HDF5_SUFFIXES) and _may_be_dataset(child):
                yield "HDF5", child
