"""Reads Minari's episodes from one HDF5 file."""

import contextlib
from collections.abc import Iterator

from replay_tf.core import paths
from replay_tf.formats.errors import needing_extra, parsing, require_file

with needing_extra():
    import h5py

_EPISODES_PER_OPENING = 500  # Until a file is closed, HDF5 keeps memory for each group it has seen.


def hdf5_episodes(file: str, numbers: range) -> Iterator["Hdf5Episode"]:
    """Yields these episodes. Each can be read until the next is asked for."""
    require_file(file)
    for first in range(0, len(numbers), _EPISODES_PER_OPENING):
        with parsing(file), contextlib.ExitStack() as stack:
            source = stack.enter_context(paths.open_to_read(file)) if paths.is_url(file) else file
            root = stack.enter_context(h5py.File(source, "r"))
            for number in numbers[first : first + _EPISODES_PER_OPENING]:
                with parsing(file, episode=number):
                    episode = Hdf5Episode(file, root[f"episode_{number}"])
                yield episode


class Hdf5Episode:
    """A `minari.StoredEpisode` in an HDF5 group, where item N of a tuple is named `_index_N`."""

    def __init__(self, file: str, group: h5py.Group) -> None:
        self.file = file
        self._group = group
        self._columns: dict[tuple, h5py.Dataset] = {}  # A look-up is slow, and some come twice.
        self.num_actions = len(self.column("rewards"))

    def column(self, *keys: str | int) -> h5py.Dataset:
        if keys not in self._columns:
            names = (f"_index_{key}" if isinstance(key, int) else key for key in keys)
            self._columns[keys] = self._group["/".join(names)]
        return self._columns[keys]

    def count_observations(self, *keys: str | int) -> int:
        return len(self.column("observations", *keys))

    def infos(self) -> dict[tuple[str, ...], h5py.Dataset]:
        return dict(_columns_in(self._group["infos"], ())) if "infos" in self._group else {}


def _columns_in(node: h5py.Group | h5py.Dataset, keys: tuple) -> Iterator[tuple]:
    """Yields each column at or below the node, with the keys that lead to it."""
    if isinstance(node, h5py.Group):
        for name in node:
            yield from _columns_in(node[name], (*keys, name.removeprefix("_index_")))
    else:
        yield keys, node
