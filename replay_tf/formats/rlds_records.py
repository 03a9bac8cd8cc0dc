"""Turns the records of an RLDS dataset into columns, for both of its readers."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from replay_tf.core.codecs.jpeg.files import JpegFiles
from replay_tf.formats.decoding import (
    IMAGE,
    PLAIN,
    RECORD_MISMATCH,
    Feature,
    ParsedBatch,
    make_parser,
)
from replay_tf.formats.errors import parsing
from replay_tf.formats.reader import Column, LazyColumn, Leaves, Reader, Values, by_path
from replay_tf.formats.rlds_metadata import Shards


class Record(NamedTuple):
    """One record that has steps."""

    file: str
    number: int  # It counts the records of the whole split.
    num_steps: int
    values: dict[str, np.ndarray]  # The flat values of each feature that was parsed, by its key.
    decoded: Leaves  # The leaves that the reader itself needs, by path.

    def column(self, feature: Feature) -> Column:
        """Returns a feature as a column. One of the episode itself is repeated for each step."""
        values = self.values[feature.key]
        if not feature.is_of_steps:
            repeat = functools.partial(_repeated, feature, values)
            return LazyColumn(np.empty(self.num_steps), repeat)
        if feature.encoding == PLAIN and feature.values_per_step:  # There is nothing to put off.
            return values.astype(feature.dtype, copy=False).reshape(self.num_steps, *feature.shape)
        return LazyColumn(values.reshape(self.num_steps, feature.values_per_step), feature.decode)


class RecordReader(Reader):
    """The part of an RLDS reader that parses records. It is told each path's feature."""

    mismatch = RECORD_MISMATCH

    def __init__(self, shards: Shards, steps: dict, features: dict[str, Feature]) -> None:
        self.splits = {name: sum(lengths) for name, lengths in shards.lengths.items()}
        self.images = {path for path, feature in features.items() if feature.encoding == IMAGE}
        self._shards = shards
        self._features = features
        # A record does not say how many steps it has, so the cheapest feature is counted.
        self._counted = min(
            (
                one
                for one in by_path(steps).values()
                if isinstance(one, Feature) and one.spec.nbytes
            ),
            key=lambda feature: (feature.encoding != PLAIN, feature.spec.nbytes),
        )

    def shard_lengths(self, split: str) -> Sequence[int]:
        return self._shards.lengths[split]

    def records(
        self, split: str, numbers: range, paths: Collection[str], decoded_paths: Collection[str]
    ) -> Iterator[tuple[Record, dict[str, Column]]]:
        """Yields each record that has steps, with the columns at `paths` and `decoded_paths`."""
        wanted = {*paths, *decoded_paths}
        features = {path: feature for path, feature in self._features.items() if path in wanted}
        decoded_paths = features.keys() & decoded_paths
        counted = self._counted
        for file, number, values in self._parsed(split, numbers, [counted, *features.values()]):
            with parsing(file, RECORD_MISMATCH, number):
                num_steps = len(values[counted.key]) // counted.values_per_step
                if not num_steps:
                    if any(len(values[key]) for key in values if key.startswith("steps/")):
                        raise ValueError(f"it has steps, but no {counted.key}")
                    continue
                record = Record(file, number, num_steps, values, decoded={})
                columns = {path: record.column(feature) for path, feature in features.items()}
                for path in decoded_paths:
                    record.decoded[path] = np.asarray(columns[path][:])
            yield record, columns | record.decoded

    def _parsed(
        self, split: str, numbers: range, features: Iterable[Feature]
    ) -> Iterator[tuple[str, int, dict[str, np.ndarray]]]:
        """Yields each record's file, its number, and the flat values of these features by key."""
        parse = make_parser(features)
        for file, batch_numbers, batch in self._shards.batches(split, numbers):
            parsed = _parse_batch(parse, file, batch_numbers, batch)
            per_record = [
                [values[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]
                for values, offsets in parsed.values()
            ]
            for number, values_of_record in zip(batch_numbers, zip(*per_record)):
                yield file, number, dict(zip(parsed, values_of_record))


def _parse_batch(
    parse: Callable[[tf.Tensor], ParsedBatch], file: str, numbers: range, batch: tf.Tensor
) -> ParsedBatch:
    try:
        return parse(batch)
    except Exception:  # TensorFlow fails to make its own error if the record is not UTF-8.
        for index, number in enumerate(numbers):  # Parsing them singly finds the one at fault.
            with parsing(file, RECORD_MISMATCH, number):
                parse(batch[index : index + 1])
        raise


def _repeated(feature: Feature, values: np.ndarray, steps: np.ndarray) -> Values:
    """Decodes a field of the episode itself, and repeats it as often as `steps` is long."""
    value: Values
    if not len(values) and feature.default is not None:
        value = np.full((1, *feature.shape), feature.default, feature.dtype)
    else:
        value = feature.decode(values.reshape(1, feature.values_per_step))
    if isinstance(value, JpegFiles):
        return value.with_files(value.files.repeat(len(steps), axis=0))
    return np.broadcast_to(value, (len(steps), *feature.shape))
