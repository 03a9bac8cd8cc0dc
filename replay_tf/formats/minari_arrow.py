"""Minari's episodes as a folder each, with an Arrow or a Parquet file."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from replay_tf.core import paths
from replay_tf.formats.errors import DAMAGED, blaming, needing_extra
from replay_tf.formats.reader import existing

with needing_extra():
    import pyarrow as pa
    from pyarrow import parquet


class ArrowEpisode:
    def __init__(self, folder: str, data_format: str) -> None:
        self.file = existing(paths.join(folder, f"part-0.{data_format}"))
        with blaming(self.file, DAMAGED):
            if paths.is_url(self.file):
                source = pa.BufferReader(paths.read_bytes(self.file))
            else:
                source = pa.memory_map(self.file)
            if data_format == "arrow":
                self._table = pa.ipc.open_file(source).read_all()
            else:
                self._table = parquet.ParquetFile(source).read()
            self._table.validate(full=True)  # Arrow trusts a file's offsets otherwise.
        self.steps = len(self._table)

    def column(self, route: tuple) -> Any:
        values = self._whole(str(route[0]))
        for key in route[1:]:
            values = values.field(str(key))
        return _as_numpy(values)

    def infos(self) -> dict[tuple, Any]:
        def walk(values: Any, route: tuple) -> Iterator[tuple[tuple, Any]]:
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
