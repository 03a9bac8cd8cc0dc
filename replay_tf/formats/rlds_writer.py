"""Writes steps as RLDS: the records, and the files that describe them."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import json_format

from replay_tf.core import paths
from replay_tf.core.errors import InvalidArgumentError, logger
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout
from replay_tf.core.steps.rows import FIRST, LAST
from replay_tf.formats.errors import needing_extra
from replay_tf.formats.manifest import FLAGS, Manifest
from replay_tf.formats.reader import Piece
from replay_tf.formats.records import PLAIN
from replay_tf.formats.rlds_encoding import append, connector_of, encoding_of
from replay_tf.formats.rlds_shards import FEATURES_FILE, FILE_FORMAT, INFO_FILE, shard_template

with needing_extra():
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.proto import dataset_info_pb2

_SHARD_BYTES = 256 << 20
_RECORD_BYTES = 256 << 20  # A record is built in memory, and cannot exceed 2 GB.
_SPLIT = "train"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"  # The shards are not counted ahead.
_VERSION = re.compile(r"(0|[1-9]\d*)(\.(0|[1-9]\d*)){2}")


class RldsWriter:
    def __init__(self, layout: Layout, target: str) -> None:
        layout.require("RLDS", "step_type", "observation", "action", "reward", "discount")
        self._layout, self._info = layout, _named_after(paths.resolved(target))
        self._discounts = [leaf.path for leaf in layout.discounts()]
        self._keys: dict[str, str] = {}
        self._encodings: dict[str, str] = {}
        self._connectors = dict.fromkeys(FLAGS, connector_of(ArraySpec((), bool), PLAIN))
        for leaf, route in zip(layout.leaves, _routes(layout)):
            if leaf.spec.nbytes:  # TFDS cannot count the steps of an empty one.
                encoding = encoding_of(leaf.sampled_spec, is_large=not leaf.is_column)
                self._keys[leaf.path] = "/".join(["steps", *route])
                self._encodings[leaf.path] = encoding
                parent = self._connectors
                for key in route[:-1]:
                    parent = parent.setdefault(key, {})
                parent[route[-1]] = connector_of(leaf.sampled_spec, encoding)

    def write(self, pieces: Iterable[Piece], folder: str) -> int:
        """Returns how many records there are."""
        continued: list[int] = []
        records = self._records(pieces, continued)
        split = self._info.splits.add(name=_SPLIT, filepath_template=_TEMPLATE)
        names = shard_template(self._info.name, _SPLIT, _TEMPLATE)
        for number in itertools.count():
            if (record := next(records, None)) is None:
                break
            file = paths.join(folder, names.relative_filepath(shard_index=number, num_shards=None))
            count, size = _write_shard(file, record, records)
            split.shard_lengths.append(count)
            split.num_bytes += size
        features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(self._connectors)})
        for name, message in ((FEATURES_FILE, features.to_proto()), (INFO_FILE, self._info)):
            text = json_format.MessageToJson(message, sort_keys=True)
            paths.write(paths.join(folder, name), [text.encode()])
        Manifest(self._layout, self._keys, continued).write(folder)
        if continued:
            logger.warning(
                "%d of the records go on with an episode that was too large for one. load_dataset "
                "joins them again, but other readers will see separate episodes.",
                len(continued),
            )
        return sum(split.shard_lengths)

    def _records(self, pieces: Iterable[Piece], continued: list[int]) -> Iterator[bytes]:
        example, size, number, terminates = tf.train.Example(), 0, 0, np.zeros(1, bool)
        for piece in pieces:
            if size and (not piece.continues or size > _RECORD_BYTES):
                yield example.SerializeToString()
                example, size, number = tf.train.Example(), 0, number + 1
                continued += [number] * piece.continues
            before = terminates[-1] and piece.continues
            terminates = self._terminates(piece)
            step_types = piece.leaves["step_type"].ravel()
            is_last = step_types == LAST
            flags = step_types == FIRST, is_last, is_last & np.append(before, terminates[:-1])
            features = example.features.feature
            for name, array in zip(FLAGS, flags):
                size += append(features[f"steps/{name}"], array, PLAIN)
            for path, key in self._keys.items():
                size += append(features[key], piece.leaves[path], self._encodings[path])
        if size:
            yield example.SerializeToString()

    def _terminates(self, piece: Piece) -> np.ndarray:
        numbers = [piece.leaves[path].reshape(piece.steps, -1) for path in self._discounts]
        return (np.hstack(numbers) == 0).all(1)


def _write_shard(file: str, first: bytes, rest: Iterator[bytes]) -> tuple[int, int]:
    """Takes records until it is full, and returns their number and size."""
    count = size = 0
    with paths.using_gfile(file), tf.io.TFRecordWriter(file) as writer:
        for record in itertools.chain([first], rest):
            writer.write(record)
            count, size = count + 1, size + len(record)
            if size >= _SHARD_BYTES:
                break
    return count, size


def _routes(layout: Layout) -> list[tuple[str, ...]]:
    """What a policy_info dict holds goes beside the other fields, where RLDS has it, if it can."""
    routes = [tuple(map(str, route)) for route in layout.nest.routes()]
    fields = {route[0].partition("/")[0] for route in routes}
    if taken := fields.intersection(FLAGS):
        raise InvalidArgumentError(
            f"RLDS has its own field {min(taken)!r}, so data_spec cannot have one at its top"
        )
    info = layout.nest.children.get("policy_info")
    if info is None or info.is_leaf or not issubclass(info.container, dict):
        return routes
    if {str(key).partition("/")[0] for key in info.children} & {*fields, *FLAGS}:
        return routes
    return [route[1:] if route[0] == "policy_info" else route for route in routes]


def _named_after(folder: str) -> Any:
    """With NAME/VERSION as the folder, `tfds.load` finds it too."""
    version = "1.0.0"
    if _VERSION.fullmatch(os.path.basename(folder)):
        version = os.path.basename(folder)
        folder = paths.parent(folder)
    name = "_".join(re.findall("[a-z0-9]+", os.path.basename(folder).lower()))[:100]
    name = name if name[:1].isalpha() else f"replay_{name}"
    return dataset_info_pb2.DatasetInfo(name=name, version=version, file_format=FILE_FORMAT)
