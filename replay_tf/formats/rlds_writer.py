"""Writes steps as RLDS, in encodings that TFDS gives back bit for bit."""

import contextlib
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf
from google.protobuf import json_format

from replay_tf.core import paths
from replay_tf.core.errors import InvalidArgumentError, logger
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.steps.rows import FIRST, LAST
from replay_tf.formats.decoding import BYTES, IMAGE, PLAIN, ZLIB
from replay_tf.formats.errors import needing_extra
from replay_tf.formats.example_builder import ExampleBuilder
from replay_tf.formats.exported_images import COMPRESSION_LEVEL, encode_pngs
from replay_tf.formats.reader import Block, unflatten
from replay_tf.formats.rlds_metadata import (
    FEATURES_FILE,
    FILE_FORMAT,
    INFO_FILE,
    STEP_FLAGS,
    Manifest,
    shard_name,
)

with needing_extra():
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.proto import dataset_info_pb2

_SHARD_BYTES = 256 << 20
_RECORD_BYTES = 256 << 20  # A record is built in memory, and cannot exceed 2 GB.
_FILES = "files"  # The encoding of a leaf that holds JPEGs, whose steps come as files already.
# TFDS's usual names include the number of shards, which is not known while they are written.
_SHARD_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"
_MAX_NAME_LENGTH = 100  # The name of each shard begins with the dataset's.
_VERSION = re.compile(r"(0|[1-9]\d*)(\.(0|[1-9]\d*)){2}")


class RldsWriter:
    """Writes one dataset of steps with this layout.

    Args:
        layout: The layout of the steps.
        target: The folder that the dataset is named after.
        jpeg_leaves: The leaves that come as image files, and for each whether its JPEGs are
            decoded with Pillow's rounding.
    """

    def __init__(self, layout: Layout, target: str, jpeg_leaves: Mapping[Leaf, bool]) -> None:
        layout.require("RLDS", "step_type", "observation", "action", "reward", "discount")
        self._folder_name, self._version = _name_and_version_in(paths.resolved(target))
        self._info = dataset_info_pb2.DatasetInfo(
            name=_tfds_name(self._folder_name)[:_MAX_NAME_LENGTH],
            version=self._version or "1.0.0",
            file_format=FILE_FORMAT,
        )
        self._discount_paths = [leaf.path for leaf in layout.discounts()]
        like_pillow = [leaf.path for leaf in layout.leaves if jpeg_leaves.get(leaf)]
        self._manifest = Manifest(layout, keys={}, continued=[], like_pillow=like_pillow)
        self._encodings: dict[str, str] = {}
        connectors: dict[tuple[str, ...], tfds.features.FeatureConnector] = {
            (flag,): _connector_for(ArraySpec((), bool), PLAIN) for flag in STEP_FLAGS
        }
        for leaf, keys in zip(layout.leaves, _keys_in_step(layout)):
            if leaf.spec.nbytes:  # TFDS cannot count the steps of an empty leaf.
                encoding = _FILES if leaf in jpeg_leaves else _encoding_for(leaf)
                self._manifest.keys[leaf.path] = "/".join(["steps", *keys])
                self._encodings[leaf.path] = encoding
                connectors[keys] = _connector_for(leaf.sampled_spec, encoding)
        steps = tfds.features.Dataset(unflatten(connectors))
        self._features = tfds.features.FeaturesDict({"steps": steps})

    def write(self, blocks: Iterable[Block], folder: str) -> int:
        """Writes all of the dataset's files into `folder`, and returns the number of records."""
        split = self._info.splits.add(name="train", filepath_template=_SHARD_TEMPLATE)
        self._write_shards(self._records(blocks), split, folder)
        for name, message in {
            FEATURES_FILE: self._features.to_proto(),
            INFO_FILE: self._info,
        }.items():
            text = json_format.MessageToJson(message, sort_keys=True)
            paths.write(paths.join(folder, name), [text.encode()])
        self._manifest.write(folder)
        return sum(split.shard_lengths)

    def warn_of_limits(self) -> None:
        """Says what other programs will not make of the dataset that was written."""
        if self._manifest.continued:
            logger.warning(
                "%d of the records go on with an episode that was too large for one. load_dataset "
                "joins them again, but other readers will see separate episodes.",
                len(self._manifest.continued),
            )
        name = _tfds_name(self._folder_name)
        if self._version and name != self._folder_name:
            logger.warning(
                "tfds.load finds no dataset by the name %r. Rename that folder to %r and load "
                "'%s:%s', or use tfds.builder_from_directory.",
                self._folder_name,
                name,
                name,
                self._version,
            )

    def _write_shards(
        self, records: Iterable[bytearray], split: dataset_info_pb2.SplitInfo, folder: str
    ) -> None:
        """Writes the records to as many files as they need, and counts them in `split`."""
        full_at = 0
        with contextlib.ExitStack() as open_shard:
            for record in records:
                if split.num_bytes >= full_at:
                    open_shard.close()
                    name = shard_name(self._info, split, len(split.shard_lengths), num_shards=None)
                    file = paths.join(folder, name)
                    open_shard.enter_context(paths.using_gfile(file))
                    writer = open_shard.enter_context(tf.io.TFRecordWriter(file))
                    split.shard_lengths.append(0)
                    full_at = split.num_bytes + _SHARD_BYTES
                writer.write(record)
                split.shard_lengths[-1] += 1
                split.num_bytes += len(record)
                del record  # Otherwise it would stay in memory while the next is built.

    def _records(self, blocks: Iterable[Block]) -> Iterator[bytearray]:
        """Yields a serialized example for each episode, or several for a very large one."""
        example = ExampleBuilder()
        record_number = 0
        has_terminated = False  # It says whether the previous block ended with a discount of 0.
        for block in blocks:
            if example.nbytes and (not block.continues or example.nbytes > _RECORD_BYTES):
                yield example.take()
                record_number += 1
                if block.continues:
                    self._manifest.continued.append(record_number)
            terminates = self._has_zero_discount(block)
            follows_termination = np.append(has_terminated and block.continues, terminates[:-1])
            has_terminated = terminates[-1]
            step_types = block.leaves["step_type"].ravel()
            is_last = step_types == LAST
            is_terminal = is_last & follows_termination
            if block.ends and not is_last[-1] and _last_next_step_type(block) == LAST:
                # The episode is over, but has no boundary step, as in much of Open X-Embodiment.
                is_last[-1] = True
                is_terminal[-1] = terminates[-1]
            flags = {
                "steps/is_first": step_types == FIRST,
                "steps/is_last": is_last,
                "steps/is_terminal": is_terminal,
            }
            for key, array in flags.items():
                example.add_integers(key, array)
            for path, key in self._manifest.keys.items():
                _append(example, key, block.leaves[path], self._encodings[path])
        yield example.take()

    def _has_zero_discount(self, block: Block) -> np.ndarray:
        columns = [block.leaves[path].reshape(block.num_steps, -1) for path in self._discount_paths]
        return (np.hstack(columns) == 0).all(axis=1)


def _last_next_step_type(block: Block) -> int | None:
    types = block.leaves.get("next_step_type")
    return None if types is None else types.ravel()[-1]


def _keys_in_step(layout: Layout) -> list[tuple[str, ...]]:
    """Returns the keys that lead to each leaf within an RLDS step.

    The entries of a policy_info dict go beside the other fields, where RLDS has such things, unless
    one of their names is taken.
    """
    all_keys = [tuple(map(str, keys)) for keys in layout.nest.routes()]
    fields = {keys[0].partition("/")[0] for keys in all_keys}
    if taken := fields.intersection(STEP_FLAGS):
        raise InvalidArgumentError(
            f"RLDS has its own field {min(taken)!r}, so data_spec cannot have one at its top"
        )
    info = layout.nest.children.get("policy_info")
    if info is None or info.is_leaf or not issubclass(info.container, dict):
        return all_keys
    if {str(key).partition("/")[0] for key in info.children} & {*fields, *STEP_FLAGS}:
        return all_keys
    return [keys[1:] if keys[0] == "policy_info" else keys for keys in all_keys]


def _name_and_version_in(folder: str) -> tuple[str, str | None]:
    """Returns the two parts of a path that ends in NAME/1.0.0, or else its last part and None."""
    last_part = os.path.basename(folder)
    if _VERSION.fullmatch(last_part):
        return os.path.basename(paths.parent(folder)), last_part
    return last_part, None


def _tfds_name(name: str) -> str:
    """Returns the name if `tfds.load` looks for a folder of that name, or else a similar one."""
    if not re.fullmatch(r"[a-z]\w*", name) or name != name.lower():
        name = "_".join(re.findall("[a-z0-9]+", name.lower()))
    return name if name[:1].isalpha() else f"replay_{name}"


def _encoding_for(leaf: Leaf) -> str:
    spec = leaf.sampled_spec
    is_large = not leaf.is_column
    if spec.is_string or spec.dtype == np.uint32:  # TensorFlow decodes no uint32 from bytes.
        return PLAIN
    if is_large and spec.dtype == np.uint8 and spec.shape[2:] in ((1,), (3,)):
        return IMAGE
    if is_large and (len(spec.shape) > 1 or spec.dtype != np.float32):
        return ZLIB
    # Plain lists hold float32 and int64. TFDS would round other floats to fit them.
    return PLAIN if spec.dtype == np.float32 or spec.dtype.kind in "biu" else BYTES


def _connector_for(spec: ArraySpec, encoding: str) -> tfds.features.FeatureConnector:
    if encoding == _FILES:  # TFDS goes by each file's own bytes, so some may be PNGs.
        shape = spec.shape if len(spec.shape) == 3 else (*spec.shape, 1)
        return tfds.features.Image(shape=shape, encoding_format="jpeg")
    if encoding == IMAGE:
        return tfds.features.Image(shape=spec.shape, encoding_format="png")
    if spec.is_string and not spec.shape:
        return tfds.features.Text()
    return tfds.features.Tensor(shape=spec.shape, dtype=spec.dtype, encoding=encoding)


def _append(example: ExampleBuilder, key: str, array: np.ndarray, encoding: str) -> None:
    """Appends one leaf's steps to the feature with this key."""
    if encoding == _FILES:
        example.add_strings(key, array)
    elif encoding == IMAGE:
        example.add_strings(key, encode_pngs(array))
    elif encoding != PLAIN:
        strings = [array[time : time + 1].tobytes() for time in range(len(array))]
        if encoding == ZLIB:
            strings = [zlib.compress(string, COMPRESSION_LEVEL) for string in strings]
        example.add_strings(key, strings)
    elif array.dtype == object:
        example.add_strings(key, array.flat)
    elif array.dtype == np.float32:
        example.add_floats(key, array)
    else:
        example.add_integers(key, array)
