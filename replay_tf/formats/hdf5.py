"""Opens the HDF5 files of D4RL, robomimic and Minari, and reads rows of their arrays."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from replay_tf.core import paths
from replay_tf.core.errors import DatasetError
from replay_tf.core.spec.arrays import ArraySpec, blank
from replay_tf.formats.errors import dataset_error, needing_extra, parsing
from replay_tf.formats.git_lfs import require_downloaded
from replay_tf.formats.reader import IRREGULAR, LazyColumn, LeafSpec

with needing_extra():
    import h5py

# D4RL compresses each array in chunks that span many episodes. Unless all the chunks of a row fit
# in the array's cache, they are decompressed again for every episode.
_CHUNK_CACHE_BYTES = 32 << 20
_EPISODES_PER_OPENING = 500  # Until a file is closed, HDF5 keeps memory for each group it has seen.
_Episode = TypeVar("_Episode")


@contextlib.contextmanager
def open_hdf5(file: str) -> Iterator[h5py.File]:
    """Opens a file to read, and reports any error in the block as a `DatasetError`."""
    require_downloaded(file)
    with parsing(file), contextlib.ExitStack() as stack:
        source = stack.enter_context(paths.open_to_read(file)) if paths.is_url(file) else file
        yield stack.enter_context(h5py.File(source, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES))


def open_for_each(file: str, episodes: Sequence[_Episode]) -> Iterator[tuple[_Episode, h5py.File]]:
    """Yields each episode with the open file, which can be read until the next is taken."""
    for first in range(0, len(episodes), _EPISODES_PER_OPENING):
        with open_hdf5(file) as root:
            for episode in episodes[first : first + _EPISODES_PER_OPENING]:
                yield episode, root


def format_of(file: str) -> str | None:
    """Returns "D4RL", "robomimic" or None. A reader may follow the links of a file that has passed.

    Raises:
        DatasetError: If the file is damaged, or a link anywhere in it leads to another file.
    """

    def name_if_external(name: bytes, link: h5py.h5l.LinkInfo) -> bytes | None:
        return None if link.type in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT) else name

    with open_hdf5(file) as root:
        if external := root.id.links.visit(name_if_external, info=True):
            raise _outside_error(file, external.decode())
        if "observations" in root and "actions" in root:
            return "D4RL"
        demos = root["data"] if isinstance(root.get("data"), h5py.Group) else ()
        return "robomimic" if any(name.startswith("demo") for name in demos) else None


def arrays_in(file: str, group: h5py.Group) -> dict[str, h5py.Dataset]:
    """Returns every array in or below a group, by a name such as "obs/object".

    Raises:
        DatasetError: If an array keeps its values in other files.
    """
    names: list[bytes] = []
    group.id.links.visit(names.append)
    nodes = {name.decode(): group[name] for name in names}
    arrays = {name: node for name, node in nodes.items() if isinstance(node, h5py.Dataset)}
    for array in arrays.values():
        if array.external or array.is_virtual:
            raise _outside_error(file, array.name)
    return arrays


def _has_rows(array: h5py.Dataset, count: int) -> bool:
    return bool(array.shape) and len(array) == count


def require_rows(file: str, array: h5py.Dataset, count: int, episode: str | None = None) -> None:
    """Raises `DatasetError` unless the array has this many rows."""
    if not _has_rows(array, count):
        cause = f"{array.name} should have {count} rows, but its shape is {array.shape}"
        raise dataset_error(file, cause, episode)


def row_spec(array: h5py.Dataset, num_rows: int) -> LeafSpec:
    """Returns the spec of one of the array's rows, or the reason that it has none."""
    if not _has_rows(array, num_rows):
        return IRREGULAR
    if array.dtype.kind in "biufc" or h5py.check_string_dtype(array.dtype):
        return ArraySpec(array.shape[1:], array.dtype)
    return "it holds neither numbers of one shape nor text"


def column_of(
    array: h5py.Dataset, rows: range, has_boundary: bool, next_array: h5py.Dataset | None
) -> LazyColumn:
    """Returns an episode's rows of an array, with one more value if it has a boundary step.

    That value is the last of these rows in `next_array`, which an observation has, or else blank.
    """
    steps = range(rows.start, rows.stop + has_boundary)
    return LazyColumn(steps, functools.partial(_read, array, rows.stop, next_array))


def _read(
    array: h5py.Dataset, end: int, next_array: h5py.Dataset | None, steps: range
) -> np.ndarray:
    values = array[steps.start : min(steps.stop, end)]
    if steps.stop <= end:
        return values
    if next_array is None:
        return np.concatenate([values, blank((1, *values.shape[1:]), values.dtype)])
    return np.concatenate([values, next_array[end - 1 : end]])


def _outside_error(file: str, name: str) -> DatasetError:
    return dataset_error(file, f"{name} refers to another file, which a dataset may not do")
