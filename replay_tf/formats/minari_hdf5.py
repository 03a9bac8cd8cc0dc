"""Reads Minari's episodes from one HDF5 file."""

from collections.abc import Iterator

from replay_tf.formats.errors import dataset_error, needing_extra, parsing
from replay_tf.formats.hdf5 import arrays_in, open_for_each

with needing_extra():
    import h5py


def hdf5_episodes(file: str, numbers: range) -> Iterator["Hdf5Episode"]:
    """Yields these episodes. Each can be read until the next is asked for."""
    for number, root in open_for_each(file, numbers):
        with parsing(file, episode=number):
            episode = Hdf5Episode(file, _group_without_links(file, root, number))
        yield episode


class Hdf5Episode:
    """A `minari.StoredEpisode` in an HDF5 group, where item N of a tuple is named `_index_N`."""

    def __init__(self, file: str, group: h5py.Group) -> None:
        self.file = file
        self._arrays = arrays_in(file, group)
        self.num_actions = len(self.column("rewards"))

    def column(self, *keys: str | int) -> h5py.Dataset:
        names = (f"_index_{key}" if isinstance(key, int) else key for key in keys)
        return self._arrays["/".join(names)]

    def count_observations(self, *keys: str | int) -> int:
        return len(self.column("observations", *keys))

    def infos(self) -> dict[tuple[str, ...], h5py.Dataset]:
        return {
            tuple(key.removeprefix("_index_") for key in name.split("/")[1:]): array
            for name, array in self._arrays.items()
            if name.startswith("infos/")
        }


def _group_without_links(file: str, root: h5py.File, number: int) -> h5py.Group:
    """Opens an episode's group, unless it is a link or holds one, which might lead to another file.

    To check the whole file at once would take too much memory if it has many episodes.
    """

    def is_link(_: bytes, link: h5py.h5l.LinkInfo) -> bool | None:
        return link.type != h5py.h5l.TYPE_HARD or None  # The search goes on only after None.

    name = f"episode_{number}"
    if not root.id.links.exists(name.encode()):
        raise dataset_error(file, f"it has no group {name!r}", number)
    if not is_link(b"", root.id.links.get_info(name.encode())):
        group = root[name]
        if not group.id.links.visit(is_link, info=True):
            return group
    raise dataset_error(file, "it has a link, which might lead to another file", number)
