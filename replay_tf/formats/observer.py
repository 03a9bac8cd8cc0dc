"""Reads what TF-Agents' `TFRecordObserver` writes: a record for each step, and a spec file."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.struct_pb2 import StructuredValue

from replay_tf.core.paths import is_folder, join, names_in
from replay_tf.core.spec import nests
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.trajectories import PolicyStep, TimeStep, Trajectory
from replay_tf.formats import transitions
from replay_tf.formats.episodes import trajectory_class
from replay_tf.formats.errors import blaming, fault
from replay_tf.formats.reader import Leaves, Piece, Reader, by_path, is_under, steps_per_piece
from replay_tf.formats.records import BYTES, IMAGE, MISMATCH, PLAIN, Feature, parser, records_in

SPEC_ENDING = ".spec"
_MOST_RECORDS = 4096
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"


class ObserverReader(Reader):
    def __init__(self, place: str) -> None:
        self._files = _files_in(place) if is_folder(place) else [place]
        first, *others = (file + SPEC_ENDING for file in self._files)
        recorded = _read_spec(first)
        for other in others:
            if by_path(_read_spec(other)) != by_path(recorded):
                name = os.path.basename(first)
                raise fault(other, f"its spec differs from that of {name}; name one file")
        nest = nests.Nest.of(recorded, [])
        features = nest.pack(_feature(*item) for item in by_path(recorded).items())
        self._batch_size = min(steps_per_piece(by_path(recorded).values()), _MOST_RECORDS)
        self._following: dict[str, Feature] = {}
        if _has_fields(features, Trajectory):
            step = trajectory_class()(*features)
        elif _is_transition(features):
            now, acted, then = features
            fields = acted.action, acted.info, then.step_type, then.reward, then.discount
            step = trajectory_class()(now.step_type, now.observation, *fields)
            self._following = by_path({"next": {"observation": then.observation}})
            states = by_path({"action_step": {"state": acted.state}})
            self.skipped = dict.fromkeys(states, "a Trajectory has no place for it")
        else:
            raise fault(first, "its spec is neither a Trajectory nor a Transition")
        self._features = by_path(step)
        # A batched environment's spec has an outer axis, even for its step type.
        self._outer = getattr(step.step_type, "shape", ())
        if "step_type" not in self._features or any(
            feature.shape[: len(self._outer)] != self._outer for feature in self._features.values()
        ):
            raise fault(first, "not every field of its spec has the step type's outer axes")
        self.num_streams = math.prod(self._outer)
        self.spec = nests.Nest.of(step, []).pack(
            ArraySpec(feature.shape[len(self._outer) :], feature.dtype)
            for feature in self._features.values()
        )

    def read(self, paths: Collection[str]) -> Iterator[Piece]:
        wanted = {"step_type", *paths}
        features = {
            path: feature
            for path, feature in (self._features | self._following).items()
            if path in wanted or self._following and transitions.is_needed(path)
        }
        parse = parser(features.values())
        for file in self._files:
            with blaming(file, MISMATCH):
                batches = (
                    {
                        path: _by_record(feature, *parsed[feature.key])
                        for path, feature in features.items()
                    }
                    for parsed in map(parse, records_in(file, self._batch_size))
                )
                yield from self._pieces(batches, features, wanted)

    def _pieces(
        self, batches: Iterator[Leaves], features: dict[str, Feature], wanted: set[str]
    ) -> Iterator[Piece]:
        """Of one file."""
        streams = self.num_streams

        def is_late(path: str) -> bool:
            """Observations are compared as they are, so that each is decoded only once."""
            is_observed = is_under(path.removeprefix("next/"), "observation")
            return is_observed and streams == 1 and bool(self._following)

        def decoded(path: str, values: np.ndarray) -> np.ndarray:
            shape = features[path].shape[len(self._outer) :]
            return _decoded(features[path], values).reshape(len(values), streams, *shape)

        arrays = (
            {
                path: values[:, None] if is_late(path) else decoded(path, values)
                for path, values in batch.items()
            }
            for batch in batches
        )
        continues = False
        for batch, coming in itertools.pairwise(itertools.chain(arrays, [{}])):
            for stream in range(streams):
                leaves = {path: array[:, stream] for path, array in batch.items()}
                if self._following:
                    after = {path: array[:1, stream] for path, array in coming.items()}
                    if not (steps := transitions.as_steps(leaves, after)):
                        continue
                    leaves = {
                        path: decoded(path, steps[path])[:, 0] if is_late(path) else steps[path]
                        for path in wanted
                    }
                yield Piece(leaves, continues, stream)
            continues = True


def _files_in(folder: str) -> list[str]:
    """In the order of their numbers, where 10 comes after 9."""
    names = [name for name in names_in(folder) if name.endswith(SPEC_ENDING)]
    names.sort(key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))
    return [join(folder, name.removesuffix(SPEC_ENDING)) for name in names]


def _read_spec(file: str) -> Any:
    with blaming(file, "it is not a TFRecordObserver's spec"):
        ((record,),) = records_in(file, 1)
        description = _described(StructuredValue.FromString(record.numpy()))
        return nests.rebuilt(description, _array_spec, known=False)


def _described(value: Any) -> dict:
    """As `Nest.to_dict` would."""
    kind = value.WhichOneof("kind")
    content = getattr(value, kind)
    if kind.endswith("tensor_spec_value"):
        return {"leaf": content}
    if kind == "named_tuple_value":
        kind, name, items = "named", content.name, [(one.key, one.value) for one in content.values]
    elif kind == "dict_value":
        kind, name, items = "dict", "dict", sorted(content.fields.items())
    else:
        kind = name = {"list_value": "list", "tuple_value": "tuple"}[kind]
        items = list(enumerate(content.values))
    children = [[key, _described(child)] for key, child in items]
    return {"kind": kind, "type": ["tf_agents", name], "children": children}


def _array_spec(spec: Any) -> ArraySpec:
    return ArraySpec(tuple(axis.size for axis in spec.shape.dim), tf.as_dtype(spec.dtype))


def _has_fields(value: Any, kind: Any) -> bool:
    return getattr(value, "_fields", None) == kind._fields


def _is_transition(value: Any) -> bool:
    """A driver hands its observers a plain tuple."""
    kinds = TimeStep, PolicyStep, TimeStep
    return isinstance(value, tuple) and len(value) == 3 and all(map(_has_fields, value, kinds))


def _feature(path: str, spec: ArraySpec) -> Feature:
    if spec.dtype in (np.float32, np.int64):
        return Feature(path, spec.shape, spec.dtype, PLAIN, math.prod(spec.shape))
    return Feature(path, spec.shape, spec.dtype, BYTES, 1)


def _by_record(feature: Feature, values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    if (np.diff(starts) != feature.values).any():
        raise ValueError(f"{feature.key} is missing, or has another size")
    return values.reshape(-1, feature.values)


def _decoded(feature: Feature, values: np.ndarray) -> np.ndarray:
    """The spec does not say whether the observer compressed its images."""
    is_image = feature.dtype == np.uint8 and len(feature.shape) == 3
    if is_image and all(one[:3] == _JPEG_START and one[-2:] == _JPEG_END for one in values.flat):
        feature = dataclasses.replace(feature, encoding=IMAGE)
    return feature.decoded(values)
