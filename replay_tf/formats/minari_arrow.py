"""Reads Minari's episodes from a folder each, which holds an Arrow or a Parquet file."""

import numpy as np

from replay_tf.core import paths
from replay_tf.formats.errors import needing_extra, parsing, require_file

with needing_extra():
    import pyarrow as pa
    from pyarrow import parquet


class ArrowEpisode:
    """A `minari.StoredEpisode` in a table, whose nests are columns of structs."""

    def __init__(self, folder: str, data_format: str) -> None:
        self.file = require_file(paths.join(folder, f"part-0.{data_format}"))
        with parsing(self.file):
            if paths.is_url(self.file):
                source = pa.BufferReader(paths.read_bytes(self.file))
            else:
                source = pa.memory_map(self.file)
            if data_format == "arrow":
                self._table = pa.ipc.open_file(source).read_all()
            else:
                self._table = parquet.ParquetFile(source).read()
            self._table.validate(full=True)  # Otherwise Arrow trusts the file's offsets.
        self.num_steps = len(self._table)

    def column(self, *keys: str | int) -> np.ndarray:
        values = self._contiguous(str(keys[0]))
        for key in keys[1:]:
            values = values.field(str(key))
        return _as_numpy(values)

    def infos(self) -> dict[tuple[str, ...], np.ndarray]:
        has_infos = "infos" in self._table.column_names
        return _columns_in(self._contiguous("infos"), ()) if has_infos else {}

    def _contiguous(self, name: str) -> pa.Array:
        column = self._table[name]
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _columns_in(struct: pa.StructArray, keys: tuple) -> dict[tuple, np.ndarray]:
    columns = {}
    for number, field in enumerate(struct.type):
        if pa.types.is_struct(field.type):
            columns.update(_columns_in(struct.field(number), (*keys, field.name)))
        else:
            shape = (field.metadata or {}).get(b"shape")
            columns[(*keys, field.name)] = _as_numpy(struct.field(number), shape)
    return columns


def _as_numpy(values: pa.Array, shape: bytes | None = None) -> np.ndarray:
    """Converts a column without copying numbers. `shape` is one step's, written like b"2,3"."""
    sizes = [len(values)]
    if pa.types.is_fixed_size_list(values.type):
        step_shape = [values.type.list_size] if shape is None else shape.split(b",")
        sizes += [int(size) for size in step_shape if size]
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(sizes)
