"""Minari's episodes in one HDF5 file."""

import contextlib
from collections.abc import Iterator
from typing import Any

from replay_tf.core import paths
from replay_tf.formats.errors import DAMAGED, blaming, needing_extra

with needing_extra():
    import h5py

_EPISODES_PER_OPENING = 500  # HDF5 holds on to memory for every group that it has seen.


def hdf5_episodes(file: str, count: int) -> Iterator["Hdf5Episode"]:
    for first in range(0, count, _EPISODES_PER_OPENING):
        with blaming(file, DAMAGED), contextlib.ExitStack() as stack:
            source = stack.enter_context(paths.open_to_read(file)) if paths.is_url(file) else file
            root = stack.enter_context(h5py.File(source, "r"))
            for number in range(first, count)[:_EPISODES_PER_OPENING]:
                yield Hdf5Episode(file, root[f"episode_{number}"])


class Hdf5Episode:
    def __init__(self, file: str, group: Any) -> None:
        self.file, self._group = file, group
        self._rewards = group["rewards"]
        self.steps = len(self._rewards) + 1

    def column(self, route: tuple) -> Any:
        if route == ("rewards",):
            return self._rewards
        return self._group["/".join(f"_index_{k}" if isinstance(k, int) else k for k in route)]

    def infos(self) -> dict[tuple, Any]:
        def walk(node: Any, route: tuple) -> Iterator[tuple[tuple, Any]]:
            if isinstance(node, h5py.Group):
                for name in node:
                    yield from walk(node[name], (*route, name.removeprefix("_index_")))
            else:
                yield route, node

        return dict(walk(self._group["infos"], ())) if "infos" in self._group else {}
