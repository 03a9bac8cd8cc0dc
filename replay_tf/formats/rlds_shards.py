"""The files of one split of a TFDS dataset, as its dataset_info.json lists them."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from google.protobuf import json_format

from replay_tf.core import paths
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.formats.errors import blaming, fault, needing_extra
from replay_tf.formats.reader import existing, read_json
from replay_tf.formats.records import records_in

with needing_extra():
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.proto import dataset_info_pb2

INFO_FILE, FEATURES_FILE, FILE_FORMAT = "dataset_info.json", "features.json", "tfrecord"
_BATCH_BYTES, _MOST_RECORDS = 1 << 20, 128


class Shards:
    def __init__(self, folder: str, split: str | None) -> None:
        file = paths.join(folder, INFO_FILE)
        with blaming(file, "it does not describe a dataset"):
            info = json_format.ParseDict(
                read_json(file), dataset_info_pb2.DatasetInfo(), ignore_unknown_fields=True
            )
        if FILE_FORMAT not in (info.file_format or FILE_FORMAT, *info.alternative_file_formats):
            raise fault(file, f"its files are {info.file_format}; only {FILE_FORMAT} can be read")
        chosen = _chosen_split(file, {one.name: one for one in info.splits}, split)
        self._lengths = list(chosen.shard_lengths)
        fitting = _BATCH_BYTES * sum(self._lengths) // chosen.num_bytes if chosen.num_bytes else 1
        self._batch_size = min(max(fitting, 1), _MOST_RECORDS)
        with blaming(file, "it does not name its files"):
            names = shard_template(info.name, chosen.name, chosen.filepath_template)
            count = len(self._lengths)
            self._files = [
                existing(
                    paths.join(
                        folder, names.relative_filepath(shard_index=number, num_shards=count)
                    )
                )
                for number in range(count)
            ]

    def batches(self) -> Iterator[tuple[str, tf.Tensor]]:
        """Of records: short episodes are not worth an op each."""
        for file, expected in zip(self._files, self._lengths):
            found = 0
            for records in records_in(file, self._batch_size):
                found += len(records)
                yield file, records
            if found != expected:
                raise fault(file, f"it has {found} episodes, but {INFO_FILE} says {expected}")


def shard_template(name: str, split: str, template: str) -> Any:
    return tfds.core.ShardedFileTemplate(
        data_dir=".", template=template, dataset_name=name, split=split, filetype_suffix=FILE_FORMAT
    )


def _chosen_split(file: str, splits: dict[str, Any], name: str | None) -> Any:
    if not splits:
        raise fault(file, "it lists no splits")
    if name is None:
        if len(splits) > 1 and "train" not in splits:
            raise fault(file, f"it has no split 'train'; choose a split from {list(splits)}")
        name = "train" if "train" in splits else next(iter(splits))
    if name not in list(splits):
        raise InvalidArgumentError(f"{file} has no split {name!r}, only {list(splits)}")
    return splits[name]
