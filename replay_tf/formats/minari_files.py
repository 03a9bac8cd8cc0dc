"""Minari's ways to keep episodes: one HDF5 file, or a folder of Arrow or Parquet for each."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from replay_tf.core.support.file_system import LocalLocation, Location
from replay_tf.formats.errors import blaming, fault, needing_extra
from replay_tf.formats.reader import existing

with needing_extra():
    import h5py
    import pyarrow as pa
    import pyarrow.parquet

Route = tuple[str | int, ...]  # The keys that lead to a leaf. A tuple's are numbers.
UNREADABLE = "it is damaged"
_EPISODES_PER_OPENING = 500  # HDF5 holds on to memory for every group that it has seen.


class Episode(Protocol):
    file: Location
    steps: int  # The final observation counts as one.

    def column(self, route: Route) -> Any:
        """Its slices are arrays. Strings and encoded images are objects in them."""

    def infos(self) -> dict[Route, Any]:
        """As columns."""


def episodes_in(folder: Location, data_format: str, count: int) -> Iterator[Episode]:
    if data_format == "hdf5":
        return _hdf5_episodes(existing(folder / "main_data.hdf5"), count)
    if data_format in ("arrow", "parquet"):
        return (_ArrowEpisode(folder / str(number), data_format) for number in range(count))
    raise fault(folder / "metadata.json", f"its data_format, {data_format!r}, is unknown")


def _hdf5_episodes(file: Location, count: int) -> Iterator[Episode]:
    for first in range(0, count, _EPISODES_PER_OPENING):
        with blaming(file, UNREADABLE), contextlib.ExitStack() as stack:
            is_local = isinstance(file, LocalLocation)
            source = file.path if is_local else stack.enter_context(file.opened())[0]
            root = stack.enter_context(h5py.File(source, "r"))
            for number in itertools.islice(range(first, count), _EPISODES_PER_OPENING):
                yield _Hdf5Episode(file, root[f"episode_{number}"])


class _Hdf5Episode:
    def __init__(self, file: Location, group: Any) -> None:
        self.file, self._group = file, group
        self._rewards = group["rewards"]
        self.steps = len(self._rewards) + 1

    def column(self, route: Route) -> Any:
        if route == ("rewards",):
            return self._rewards
        return self._group["/".join(f"_index_{k}" if isinstance(k, int) else k for k in route)]

    def infos(self) -> dict[Route, Any]:
        def walk(node: Any, route: Route) -> Iterator[tuple[Route, Any]]:
            if isinstance(node, h5py.Group):
                for name in node:
                    yield from walk(node[name], (*route, name.removeprefix("_index_")))
            else:
                yield route, node

        return dict(walk(self._group["infos"], ())) if "infos" in self._group else {}


class _ArrowEpisode:
    def __init__(self, folder: Location, data_format: str) -> None:
        self.file = existing(folder / f"part-0.{data_format}")
        with blaming(self.file, UNREADABLE):
            if isinstance(self.file, LocalLocation):
                source = pa.memory_map(self.file.path)
            else:
                with self.file.opened() as (opened, _):
                    source = pa.BufferReader(opened.read())
            if data_format == "arrow":
                self._table = pa.ipc.open_file(source).read_all()
            else:
                self._table = pa.parquet.ParquetFile(source).read()
            self._table.validate(full=True)  # Arrow trusts a file's offsets otherwise.
        self.steps = len(self._table)

    def column(self, route: Route) -> Any:
        values = self._whole(str(route[0]))
        for key in route[1:]:
            values = values.field(str(key))
        return _as_numpy(values)

    def infos(self) -> dict[Route, Any]:
        def walk(values: Any, route: Route) -> Iterator[tuple[Route, Any]]:
            for number, field in enumerate(values.type):
                if pa.types.is_struct(field.type):
                    yield from walk(values.field(number), (*route, field.name))
                else:
                    shape = (field.metadata or {}).get(b"shape")
                    yield (*route, field.name), _as_numpy(values.field(number), shape)

        return dict(walk(self._whole("infos"), ())) if "infos" in self._table.column_names else {}

    def _whole(self, name: str) -> Any:
        column = self._table[name]
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _as_numpy(values: Any, shape: bytes | None = None) -> np.ndarray:
    """Numbers are not copied."""
    sizes = [len(values)]
    if pa.types.is_fixed_size_list(values.type):
        given = [values.type.list_size] if shape is None else shape.split(b",")
        values, sizes = values.flatten(), sizes + [int(size) for size in given if size]
    return values.to_numpy(zero_copy_only=False).reshape(sizes)
