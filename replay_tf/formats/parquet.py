"""Reads rows of a Parquet file's columns, without holding a whole row group."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from replay_tf.core import paths
from replay_tf.formats.errors import needing_extra

with needing_extra():
    import pyarrow as pa
    from pyarrow import parquet

_BUFFER_BYTES = 1 << 20
_MAX_BATCH_SIZE = 1 << 16


class ParquetFile:
    """An open file, which decodes `batch_size` rows of a column at a time.

    A row group can only be decoded from its start, so rows are fastest to read in order.
    """

    def __init__(self, file: str, batch_size: int = _MAX_BATCH_SIZE) -> None:
        self.file = file
        source = pa.BufferReader(paths.read_bytes(file)) if paths.is_url(file) else pa.OSFile(file)
        with contextlib.ExitStack() as stack:
            stack.enter_context(source)
            self._file = parquet.ParquetFile(
                source, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            self.names: list[str] = self._file.schema_arrow.names
            self.close = stack.pop_all().close
        metadata = self._file.metadata
        sizes = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
        self._group_starts = [0, *itertools.accumulate(sizes)]
        self.num_rows = self._group_starts[-1]
        self._batch_size = min(batch_size, _MAX_BATCH_SIZE)
        # For each column: the number of its current batch's first row, that batch, and the others.
        self._cursors: dict[str, tuple[int, pa.Array, Iterator[pa.Array]]] = {}

    def read(self, name: str, rows: range) -> pa.Array:
        """Returns one or more consecutive rows of a column."""
        if name not in self.names:
            raise ValueError(f"it has no column {name!r}")
        group = bisect.bisect_right(self._group_starts, rows.start) - 1
        start, batch, batches = self._cursors.pop(name, (-1, (), None))
        if batches is None or start > rows.start or start + len(batch) < self._group_starts[group]:
            start, batch, batches = self._group_starts[group], (), self._batches(name, group)
        parts = []
        while True:
            if start + len(batch) > rows.start:
                parts.append(batch[max(rows.start - start, 0) : rows.stop - start])
            if start + len(batch) >= rows.stop:
                break
            start += len(batch)
            batch = next(batches)
        self._cursors[name] = start, batch, batches
        return pa.concat_arrays(parts)

    def read_all(self, name: str) -> pa.ChunkedArray:
        """Returns a whole column, which must be small."""
        return self._file.read([name], use_threads=False).column(name)

    def _batches(self, name: str, first_group: int) -> Iterator[pa.Array]:
        """Yields a column from the start of a row group. No batch spans two groups."""
        for group in range(first_group, len(self._group_starts) - 1):
            batches = self._file.iter_batches(self._batch_size, [group], [name], use_threads=False)
            for batch in batches:
                column = batch.column(name)
                yield column.storage if isinstance(column, pa.ExtensionArray) else column
        raise ValueError(f"its column {name!r} has too few rows")


def as_numpy(values: pa.Array) -> np.ndarray | None:
    """Returns rows of numbers, of text or of lists of either as one array.

    It returns None if the lists differ in length, or if a value is null or of another type.
    """
    shape = [len(values)]
    while _is_list(values.type) and not values.null_count:
        lengths = np.unique(values.value_lengths().to_numpy())
        if len(lengths) != 1:
            return None
        shape.append(int(lengths[0]))
        values = values.flatten()
    if values.null_count or not _is_scalar(values.type):
        return None
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_scalar(kind: pa.DataType) -> bool:
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    others = pa.bool_(), pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
    return is_number or kind in others
