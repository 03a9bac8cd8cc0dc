"""Reads Minari's episodes from a folder each, which holds an Arrow or a Parquet file."""

import math

import numpy as np

from replay_tf.core import paths
from replay_tf.formats.errors import needing_extra, parsing, read_json, require_file
from replay_tf.formats.reader import Column, LazyColumn

with needing_extra():
    import pyarrow as pa
    from pyarrow import parquet


class ArrowEpisode:
    """A `minari.StoredEpisode` in a table, whose nests are columns of structs.

    The table has a row for each observation. In the final observation's, the rest is padding.
    """

    def __init__(self, dataset_folder: str, number: int, data_format: str) -> None:
        folder = paths.join(dataset_folder, str(number))
        self.file = require_file(paths.join(folder, f"part-0.{data_format}"), number)
        self._fields: dict[str, pa.Array] = {}
        with parsing(self.file, episode=number):
            if paths.is_url(self.file):
                source = pa.BufferReader(paths.read_bytes(self.file))
            else:
                source = pa.memory_map(self.file)
            if data_format == "arrow":
                table = pa.ipc.open_file(source).read_all()  # It only points into the source.
                self._num_rows, self._names = len(table), table.column_names
                self._read_field = table.column
            else:
                file = parquet.ParquetFile(source, page_checksum_verification=True)
                self._num_rows, self._names = file.metadata.num_rows, file.schema_arrow.names
                self._read_field = lambda name: file.read([name], use_threads=False).column(name)
        # Nothing in the table says whether its last row is the final observation's.
        metadata_file = paths.join(folder, "metadata.json")
        with parsing(metadata_file, "it does not describe an episode", number):
            metadata = read_json(metadata_file) if paths.is_file(metadata_file) else {}
            has_final_observation = metadata.get("total_steps") != self._num_rows
        self.num_actions = max(self._num_rows - has_final_observation, 0)

    def column(self, *keys: str | int) -> Column:
        values = self._field(str(keys[0]))
        for key in keys[1:]:
            values = values.field(str(key))
        return LazyColumn(values, _as_numpy)

    def count_observations(self, *keys: str | int) -> int:
        return self._num_rows

    def infos(self) -> dict[tuple[str, ...], np.ndarray]:
        return _columns_in(self._field("infos"), ()) if "infos" in self._names else {}

    def _field(self, name: str) -> pa.Array:
        """Returns one of the table's own columns, which is read when it is first needed."""
        if name not in self._fields:
            chunks = self._read_field(name)
            chunks.validate(full=True)  # Otherwise Arrow trusts the file's offsets.
            is_contiguous = chunks.num_chunks == 1
            self._fields[name] = chunks.chunk(0) if is_contiguous else chunks.combine_chunks()
        return self._fields[name]


def _columns_in(struct: pa.StructArray, keys: tuple) -> dict[tuple, np.ndarray]:
    columns = {}
    for number, field in enumerate(struct.type):
        if pa.types.is_struct(field.type):
            columns.update(_columns_in(struct.field(number), (*keys, field.name)))
            continue
        values = _as_numpy(struct.field(number))
        shape = (field.metadata or {}).get(b"shape")
        if shape is not None:
            values = values.reshape(len(values), *_parse_shape(shape, field.type.list_size))
        columns[(*keys, field.name)] = values
    return columns


def _parse_shape(written: bytes, size: int) -> list[int]:
    """Returns the shape of an info that has `size` values in each step.

    Minari writes it like b"2,3", but before 0.5.2 as one byte for each axis. Only the right reading
    can give the size, since the code of a digit is far larger than the digit.
    """
    if math.prod(written) == size:
        return list(written)
    return [int(length) for length in written.split(b",")]


def _as_numpy(values: pa.Array) -> np.ndarray:
    """Converts values without copying numbers. Lists become axes, unless their lengths differ."""
    shape = [len(values)]
    while pa.types.is_fixed_size_list(values.type) or pa.types.is_list(values.type):
        lengths = _distinct_lengths(values)
        if values.null_count or len(lengths) != 1:
            break
        shape += lengths
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _distinct_lengths(lists: pa.Array) -> list[int]:
    if pa.types.is_fixed_size_list(lists.type):
        return [lists.type.list_size]
    return np.unique(np.diff(lists.offsets.to_numpy())).tolist()
