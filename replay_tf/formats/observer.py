"""Reads what TF-Agents' `TFRecordObserver` writes: a record for each step, and a spec file.

A folder's files load as one dataset, in the order of their numbers, with a cut between them.
Compressed images are recognised. A spec with an outer axis, from a batched environment, gives a
stream for each environment. For `split` and `where`, an episode begins with each file, at each
FIRST step, and after each LAST step.

A file that ends within a record raises `DatasetError`. One that was cut off between two records
cannot be told from a shorter file.

A record is either a `Trajectory`, which is stored as it is, or a `Transition`. Transitions are
converted to steps, from which `NStep(1, 1.0)` gives back each record's observations, action, info,
reward and discount:

- Two records belong to one episode only if the step type between them is MID, and the first's next
  observation is the second's observation, bit for bit. Otherwise the first ends in a LAST step.
- A driver's reset, from LAST to FIRST with reward 0 and discount 1, is left out. Any other record
  that starts at LAST starts at FIRST instead.
- The policy's state is skipped.
"""

import functools
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.struct_pb2 import StructuredValue

from replay_tf.core.codecs.jpeg.files import is_jpeg
from replay_tf.core.paths import is_folder, join, names_in
from replay_tf.core.spec import nests
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.trajectories import PolicyStep, TimeStep, Trajectory
from replay_tf.core.steps.rows import FIRST, LAST
from replay_tf.formats.decoding import (
    BYTES,
    PLAIN,
    RECORD_MISMATCH,
    Feature,
    ParsedBatch,
    make_parser,
    read_images,
    read_records,
)
from replay_tf.formats.errors import dataset_error, parsing, require_file
from replay_tf.formats.images import as_pixels
from replay_tf.formats.observer_transitions import transitions_to_steps
from replay_tf.formats.reader import (
    DEFAULT_SPLIT,
    Block,
    Column,
    Episode,
    LazyColumn,
    Leaves,
    Reader,
    Values,
    by_path,
    is_under,
    natural_order,
    steps_per_block,
    trajectory_class,
)

SPEC_SUFFIX = ".spec"
_MAX_BATCH_RECORDS = 4096
_JPEG_END = b"\xff\xd9"
_FRAMING_BYTES = 16  # A TFRecord file has a length and two checksums around each record.
# These fields decide which steps come of transitions, so they are read even if they are not wanted.
_DECIDING_FIELDS = "step_type", "next_step_type", "observation", "next", "reward", "discount"


class ObserverReader(Reader):
    """Reads one observer's file, or a folder of them as one dataset.

    The files have no index of episodes. One begins with each file, at each FIRST step and after
    each LAST step.
    """

    mismatch = RECORD_MISMATCH

    def __init__(self, path: str) -> None:
        self.splits = _CountedOnDemand(lambda: sum(not part.continues for part in self._parts(())))
        self._files = _files_in(path) if is_folder(path) else [path]
        spec_file, *other_spec_files = (file + SPEC_SUFFIX for file in self._files)
        recorded = _read_spec(spec_file)
        specs = by_path(recorded)
        for other in other_spec_files:
            if by_path(_read_spec(other)) != specs:
                name = os.path.basename(spec_file)
                raise dataset_error(other, f"its spec differs from that of {name}; name one file")
        self._batch_size = min(steps_per_block(specs.values()), _MAX_BATCH_RECORDS)
        features = nests.Nest.of(recorded, []).pack(map(_feature_of, specs, specs.values()))
        self._next_observation: dict[str, Feature] = {}  # Only a transition has one.
        if _has_fields(features, Trajectory):
            step = trajectory_class()(*features)
        elif _is_transition(features):
            time_step, action_step, next_time_step = features
            step = trajectory_class()(
                step_type=time_step.step_type,
                observation=time_step.observation,
                action=action_step.action,
                policy_info=action_step.info,
                next_step_type=next_time_step.step_type,
                reward=next_time_step.reward,
                discount=next_time_step.discount,
            )
            self._next_observation = by_path({"next": {"observation": next_time_step.observation}})
            state_paths = by_path({"action_step": {"state": action_step.state}})
            self.skipped = dict.fromkeys(state_paths, "a Trajectory has no place for it")
        else:
            raise dataset_error(spec_file, "its spec is neither a Trajectory nor a Transition")
        self._features = by_path(step)
        # A batched environment's spec has outer axes, even for its step type.
        outer_shape = getattr(step.step_type, "shape", ())
        self._outer_rank = len(outer_shape)
        if "step_type" not in self._features or any(
            feature.shape[: self._outer_rank] != outer_shape for feature in self._features.values()
        ):
            cause = "not every field of its spec has the step type's outer axes"
            raise dataset_error(spec_file, cause)
        self.num_streams = math.prod(outer_shape)
        self._specs = {
            path: ArraySpec(feature.shape[self._outer_rank :], feature.dtype)
            for path, feature in self._features.items()
        }
        self.spec = nests.Nest.of(step, []).pack(self._specs.values())

    def episodes(self, split: str, numbers: range, paths: Collection[str]) -> Iterator[Episode]:
        number_in_stream: dict[int, int] = {}
        for part in self._parts(paths):
            assert isinstance(part.name, int)
            number_in_stream[part.stream] = part.name
            if part.name in numbers:
                yield part
            elif part.name >= numbers.stop and len(number_in_stream) == self.num_streams:
                if min(number_in_stream.values()) >= numbers.stop:
                    return

    def all_steps(self, split: str, paths: Collection[str]) -> Iterator[Episode]:
        if any(_may_be_compressed(self._features[path]) for path in paths):
            return self._parts(paths)  # The error for a damaged image names its episode.
        return (
            self._episode(file, None, block)
            for file, blocks in self._batches(paths)
            for block in blocks
        )

    def _parts(self, paths: Collection[str]) -> Iterator[Episode]:
        """Yields each episode's part of each batch. Episodes are numbered as they begin."""
        numbers = itertools.count()
        number_in_stream: dict[int, int] = {}
        has_ended: dict[int, bool] = {}  # It says by stream whether the latest step was LAST.
        for file, blocks in self._batches(paths):
            parts: list[tuple[int, Block]] = []
            for block in blocks:
                continues = block.continues and not has_ended[block.stream]
                parts += _split_into_episodes(block._replace(continues=continues))
                has_ended[block.stream] = block.leaves["step_type"][-1] == LAST
            parts.sort(key=lambda part: part[0])  # The streams are interleaved in time.
            for _, block in parts:
                if not block.continues:
                    number_in_stream[block.stream] = next(numbers)
                yield self._episode(file, number_in_stream[block.stream], block)

    def _episode(self, file: str, number: int | None, block: Block) -> Episode:
        leaves: dict[str, Column] = {**block.leaves}
        for path in filter(self._is_decoded_late, block.leaves):
            decode = functools.partial(_decode, self._features[path], self._specs[path])
            leaves[path] = LazyColumn(block.leaves[path], decode)
        return Episode(file, number, leaves, block.continues, block.stream)

    def _batches(self, paths: Collection[str]) -> Iterator[tuple[str, list[Block]]]:
        """Yields the file of each batch of records, and a block for each stream that has steps."""
        wanted = {"step_type", *paths}
        features = {
            path: feature
            for path, feature in (self._features | self._next_observation).items()
            if path in wanted or (self._next_observation and is_under(path, *_DECIDING_FIELDS))
        }
        parse = make_parser(features.values())
        for file in self._files:
            with parsing(file, RECORD_MISMATCH):
                batches = (
                    {path: self._column(path, features[path], parsed) for path in features}
                    for parsed in map(parse, _read_whole_records(file, self._batch_size))
                )
                for blocks in self._blocks_of_file(batches, wanted):
                    yield file, blocks

    def _blocks_of_file(self, batches: Iterator[Leaves], wanted: set[str]) -> Iterator[list[Block]]:
        """Yields a block for each stream of each batch, whose leaves are [record, stream, ...]."""
        with_next = itertools.pairwise(itertools.chain(batches, [{}]))
        begun_streams = set()
        for batch, next_batch in with_next:
            blocks = []
            for stream in range(self.num_streams):
                leaves = {path: array[:, stream] for path, array in batch.items()}
                if self._next_observation:
                    next_record = {path: array[:1, stream] for path, array in next_batch.items()}
                    steps = transitions_to_steps(leaves, next_record)
                    if not steps:
                        continue
                    leaves = {path: steps[path] for path in wanted}
                blocks.append(Block(leaves, continues=stream in begun_streams, stream=stream))
                begun_streams.add(stream)
            yield blocks

    def _is_decoded_late(self, path: str) -> bool:
        """Returns whether a leaf stays encoded until the loader asks for it.

        Transitions hold each observation twice, and this way it is decoded only once, or not at all
        if its episode is left out. It is not possible where one value holds several streams.
        """
        is_observation = is_under(path, "observation", "next/observation")
        return is_observation and self.num_streams == 1

    def _column(self, path: str, feature: Feature, parsed: ParsedBatch) -> np.ndarray:
        """Returns one leaf of a batch of records, as [record, stream, ...]."""
        values, offsets = parsed[feature.key]
        if (np.diff(offsets) != feature.values_per_step).any():
            raise ValueError(f"{feature.key} is missing, or has another size")
        values = values.reshape(-1, feature.values_per_step)
        if self._is_decoded_late(path):
            return values[:, None]
        shape = feature.shape[self._outer_rank :]
        decoded = as_pixels(_decode(feature, feature.spec, values))
        return decoded.reshape(len(values), self.num_streams, *shape)


class _CountedOnDemand(Mapping[str, int]):
    """The one split of a format that needs a pass to count its episodes."""

    def __init__(self, count: Callable[[], int]) -> None:
        self._count = functools.cache(count)

    def __getitem__(self, split: str) -> int:
        return {DEFAULT_SPLIT: self._count}[split]()

    def __iter__(self) -> Iterator[str]:
        return iter([DEFAULT_SPLIT])

    def __len__(self) -> int:
        return 1


def _split_into_episodes(block: Block) -> Iterator[tuple[int, Block]]:
    """Yields each episode's part of a block, with the index at which it starts."""
    step_types = block.leaves["step_type"]
    begins = step_types == FIRST
    begins[1:] |= step_types[:-1] == LAST
    edges = np.union1d([0, block.num_steps], np.flatnonzero(begins)).tolist()
    for start, stop in itertools.pairwise(edges):
        leaves = {path: array[start:stop] for path, array in block.leaves.items()}
        yield start, Block(leaves, block.continues and not begins[start], block.stream)


def _files_in(folder: str) -> list[str]:
    """Returns a folder's record files in the order of their numbers, where 10 comes after 9."""
    names = [name for name in names_in(folder) if name.endswith(SPEC_SUFFIX)]
    names.sort(key=natural_order)
    return [join(folder, name.removesuffix(SPEC_SUFFIX)) for name in names]


def _read_whole_records(file: str, batch_size: int) -> Iterator[tf.Tensor]:
    """Yields a file's records in batches, and raises if it ends within the header of another.

    TensorFlow takes that for the end of the file, and nothing else says how many records it has.
    """
    unread_bytes = tf.io.gfile.stat(require_file(file)).length
    num_records = 0
    for records in read_records(file, batch_size):
        unread_bytes -= (tf.strings.length(records).numpy() + _FRAMING_BYTES).sum(dtype=np.int64)
        num_records += len(records)
        yield records
    if unread_bytes > 0:  # It is negative if the observer has written more meanwhile.
        raise dataset_error(file, f"it is cut short, after {num_records:,} whole records")


def _read_spec(file: str) -> Any:
    with parsing(file, "it is not a TFRecordObserver's spec"):
        ((record,),) = read_records(file, batch_size=1)
        description = _to_dict(StructuredValue.FromString(record.numpy()))
        return nests.rebuilt(description, ArraySpec.from_dict, known=False)


def _to_dict(value: StructuredValue) -> dict:
    """Translates TensorFlow's description of a nest of specs into that of `Nest.to_dict`."""
    kind = value.WhichOneof("kind")
    content = getattr(value, kind)
    if kind.endswith("tensor_spec_value"):
        shape = [axis.size for axis in content.shape.dim]
        return {"leaf": ArraySpec(tuple(shape), tf.as_dtype(content.dtype)).to_dict()}
    if kind == "named_tuple_value":
        children = [[field.key, _to_dict(field.value)] for field in content.values]
        return {"kind": "named", "type": ["tf_agents", content.name], "children": children}
    kind = {"dict_value": "dict", "list_value": "list", "tuple_value": "tuple"}[kind]
    items = sorted(content.fields.items()) if kind == "dict" else enumerate(content.values)
    children = [[key, _to_dict(child)] for key, child in items]
    return {"kind": kind, "type": ["builtins", kind], "children": children}


def _has_fields(value: object, named_tuple: Any) -> bool:
    return getattr(value, "_fields", None) == named_tuple._fields


def _is_transition(value: object) -> bool:
    """Returns whether it is a `Transition`, or the plain tuple that a driver passes for one."""
    parts = TimeStep, PolicyStep, TimeStep
    return isinstance(value, tuple) and len(value) == 3 and all(map(_has_fields, value, parts))


def _feature_of(path: str, spec: ArraySpec) -> Feature:
    if spec.dtype in (np.float32, np.int64):
        return Feature(path, spec.shape, spec.dtype, PLAIN, values_per_step=math.prod(spec.shape))
    return Feature(path, spec.shape, spec.dtype, BYTES, values_per_step=1)


def _may_be_compressed(feature: Feature) -> bool:
    return feature.dtype == np.uint8 and len(feature.shape) == 3


def _decode(feature: Feature, spec: ArraySpec, values: np.ndarray) -> Values:
    """Turns a feature's values of [time, values_per_step] into steps of `spec`, or into JPEGs."""

    def is_compressed(data: bytes) -> bool:
        # Pixels may begin as a JPEG does, and a JPEG may be as long as its pixels.
        return is_jpeg(data) and (len(data) != spec.nbytes or data.endswith(_JPEG_END))

    # The spec does not say whether the observer compressed its images, so the bytes must.
    is_image = _may_be_compressed(feature) and all(map(is_compressed, values.flat))
    decoded = read_images(values.ravel(), feature.spec) if is_image else feature.decode(values)
    if spec == feature.spec:
        return decoded
    return as_pixels(decoded).reshape(len(values), *spec.shape)  # It loses the outer axes.
