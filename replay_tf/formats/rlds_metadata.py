"""Reads the three JSON files that describe an RLDS dataset.

dataset_info.json lists the shards of each split, and features.json says how a record stores each
field. Our own exports also have replay_tf.json, with what RLDS cannot say about the buffer.

No TFDS builder is made, and TFDS is handed only leaves of its own classes, so loading a dataset
imports and fetches nothing.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf import json_format

from replay_tf.core import paths
from replay_tf.core.errors import DatasetError
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout
from replay_tf.formats.decoding import IMAGE, PLAIN, UNREADABLE_RECORD, Feature, read_records
from replay_tf.formats.errors import dataset_error, needing_extra, parsing, read_json, require_file

with needing_extra():
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.proto import dataset_info_pb2

INFO_FILE = "dataset_info.json"
FEATURES_FILE = "features.json"
MANIFEST_FILE = "replay_tf.json"
FILE_FORMAT = "tfrecord"
STEP_FLAGS = "is_first", "is_last", "is_terminal"
_MANIFEST_VERSION = 1
_BATCH_BYTES = 1 << 20
_MAX_BATCH_RECORDS = 128
_FEATURES_PACKAGE = "tensorflow_datasets.core.features."
_LEAF_CLASSES = (
    "bounding_boxes.BBoxFeature",
    "class_label_feature.ClassLabel",
    "feature.Tensor",
    "image_feature.Image",
    "labeled_image.LabeledImage",
    "scalar.Scalar",
    "tensor_feature.Tensor",
    "text_feature.Text",
)
VARIABLE_SHAPE = "its shape varies"
_GUESSED_SIZE = 64, 64  # An image that declares no size has this one until a frame is read.


class Shards:
    """The record files of a dataset's splits, as dataset_info.json lists them."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._info_file = file = paths.join(folder, INFO_FILE)
        with parsing(file, "it does not describe a dataset"):
            self._info = info = json_format.ParseDict(
                read_json(file), dataset_info_pb2.DatasetInfo(), ignore_unknown_fields=True
            )
        if FILE_FORMAT not in (info.file_format or FILE_FORMAT, *info.alternative_file_formats):
            cause = f"its files are {info.file_format}; only {FILE_FORMAT} can be read"
            raise dataset_error(file, cause)
        self._splits = {split.name: split for split in info.splits}
        self.lengths = {split.name: list(split.shard_lengths) for split in info.splits}
        if not self.lengths:
            raise dataset_error(file, "it lists no splits")
        if any(length < 0 for lengths in self.lengths.values() for length in lengths):
            raise dataset_error(file, "it gives a shard a negative length")

    def batches(self, split: str, numbers: range) -> Iterator[tuple[str, range, tf.Tensor]]:
        """Yields these records of a split in batches, each with its file and its records' numbers.

        Only the shards that hold them are opened. A short episode is not worth an op of its own.
        """
        num_bytes = self._splits[split].num_bytes
        fitting = _BATCH_BYTES * sum(self.lengths[split]) // num_bytes if num_bytes else 1
        batch_size = min(max(fitting, 1), _MAX_BATCH_RECORDS)
        for file, held in self._shards_with(split, numbers):
            wanted = range(max(numbers.start, held.start), min(numbers.stop, held.stop))
            # A shard that is wanted to its end is read to its end, in case it has too many records.
            count = len(wanted) if wanted.stop < held.stop else -1
            number = wanted.start
            with contextlib.suppress(DatasetError):
                for records in read_records(file, batch_size, wanted.start - held.start, count):
                    batch = range(number, number + len(records))
                    number = batch.stop
                    if number <= held.stop:
                        yield file, batch, records
                if number == wanted.stop:
                    continue
            raise _shard_error(file, held)

    def _shards_with(self, split: str, numbers: range) -> Sequence[tuple[str, range]]:
        """Returns the file of each shard with any of these records, and the numbers of its own."""
        lengths = self.lengths[split]
        shards = []
        held = range(0)
        for shard, length in enumerate(lengths):
            held = range(held.stop, held.stop + length)
            if max(numbers.start, held.start) < min(numbers.stop, held.stop):
                with parsing(self._info_file, "it does not name its files"):
                    name = shard_name(self._info, self._splits[split], shard, len(lengths))
                if re.search(r"^[/\\]|:|(^|[/\\])\.\.[/\\]", name):
                    raise dataset_error(self._info_file, f"it names {name}, outside its folder")
                shards.append((require_file(paths.join(self._folder, name)), held))
        return shards


def _shard_error(file: str, held: range) -> DatasetError:
    """Reads a shard that has failed once more, a record at a time, to say where it goes wrong."""
    found = 0
    try:
        for _ in read_records(file, batch_size=1):
            found += 1
    except DatasetError:
        return dataset_error(file, UNREADABLE_RECORD, episode=held.start + found)
    if found == len(held):
        return dataset_error(file, "it could be read only at the second attempt; try again")
    return dataset_error(file, f"it has {found} episodes, but {INFO_FILE} says {len(held)}")


def shard_name(
    info: dataset_info_pb2.DatasetInfo,
    split: dataset_info_pb2.SplitInfo,
    number: int,
    num_shards: int | None,
) -> str:
    """Returns the name that TFDS gives to one of a split's files."""
    template = tfds.core.ShardedFileTemplate(
        data_dir=".",
        template=split.filepath_template,
        dataset_name=info.name,
        split=split.name,
        filetype_suffix=FILE_FORMAT,
    )
    return template.relative_filepath(shard_index=number, num_shards=num_shards)


def parse_features(
    node: dict, keys: tuple[str, ...] = (), lengths: tuple[int, ...] = (), depth: int = 0
) -> Any:
    """Turns features.json into nested dicts of `Feature`s. Those under "steps" describe one step.

    A string takes the place of each feature that cannot be read, and says why. TFDS would import
    every class that the file names, so the containers are walked here, and TFDS is handed only
    leaves of its own classes.

    Args:
        node: The description of the whole episode, or in a recursive call of a part of it.
        keys: The keys that lead to the node.
        lengths: The lengths of the sequences around the node, other than the one of the steps.
        depth: How many sequences are around the node, including the one of the steps.
    """
    if "type" in node:  # This is the layout before TFDS 4.5, whose content may be JSON text.
        class_name = node["type"]
        content = node["content"]
        content = json.loads(content) if isinstance(content, str) else content
    else:
        class_name = node["pythonClassName"]
        content = next(value for value in node.values() if isinstance(value, dict))
    is_of_tfds = class_name.startswith(_FEATURES_PACKAGE)
    kind = class_name.removeprefix(_FEATURES_PACKAGE) if is_of_tfds else None
    is_steps = keys == ("steps",) and depth == 0
    if kind in ("sequence_feature.Sequence", "dataset_feature.Dataset"):
        if not is_steps:
            length = content.get("length", 0)
            if length is None or int(length) < 0:
                return VARIABLE_SHAPE
            lengths = (*lengths, int(length))
        return parse_features(content["feature"], keys, lengths, depth + 1)
    if is_steps:
        return "it is no sequence"
    if kind == "features_dict.FeaturesDict":
        is_proto = "type" not in node or node.get("proto_cls")
        children = content.get("features", {}) if is_proto else content
        return {
            key: parse_features(child, (*keys, key), lengths, depth)
            for key, child in children.items()
        }
    if kind not in _LEAF_CLASSES:
        return f"it is a {class_name!r}"
    key = "/".join([*keys, "ragged_flat_values"] if depth > 1 else keys)
    return _parse_leaf(node, key, lengths)


def _parse_leaf(node: dict, key: str, lengths: tuple[int, ...]) -> Feature | str:
    connector = tfds.features.FeatureConnector.from_json(node)
    info = connector.get_tensor_info()
    is_image = isinstance(connector, tfds.features.Image)
    has_size = not (is_image and None in info.shape[:2])
    shape = info.shape if has_size else (*_GUESSED_SIZE, *info.shape[2:])
    if None in shape:
        return VARIABLE_SHAPE
    spec = ArraySpec((*lengths, *shape), np.dtype(info.np_dtype))
    if is_image:
        encoding = IMAGE
    else:
        encoding = getattr(connector.to_json_content(), "encoding", PLAIN)
    values_per_step = math.prod(spec.shape if encoding == PLAIN else lengths)
    return Feature(
        key,
        spec.shape,
        spec.dtype,
        encoding,
        values_per_step,
        info.default_value,
        has_size=has_size,
    )


class Manifest(NamedTuple):
    """The content of replay_tf.json, from which an export is loaded as the buffer had it."""

    layout: Layout
    keys: dict[str, str]  # It maps the path of each leaf that is not empty to its key in a record.
    continued: list[int]  # These records continue an episode that was too large for one.
    like_pillow: Sequence[str] = ()  # The JPEGs of these leaves are decoded as Pillow does it.

    def write(self, folder: str) -> None:
        content = {"version": _MANIFEST_VERSION, **self._asdict(), "layout": self.layout.to_dict()}
        paths.write(paths.join(folder, MANIFEST_FILE), [json.dumps(content).encode()])

    @classmethod
    def read(cls, file: str) -> "Manifest":
        content = read_json(file)
        if content["version"] != _MANIFEST_VERSION:
            raise dataset_error(file, "a later version of replay_tf wrote it")
        layout = Layout.from_dict(content["layout"], known=True)
        layout.require("a dataset", "step_type")
        return cls(layout, content["keys"], content["continued"], content.get("like_pillow", ()))
