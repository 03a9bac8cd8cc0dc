"""Reads RLDS: a TFDS dataset with an episode in each record."""

import abc
import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from replay_tf.core.errors import logger
from replay_tf.core.paths import is_file, join
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.nests import Nest
from replay_tf.formats.episodes import NUMBER, episode_fields, trajectory_spec
from replay_tf.formats.errors import blaming, fault
from replay_tf.formats.manifest import FLAGS, MANIFEST_FILE, Manifest
from replay_tf.formats.reader import (
    Leaves,
    Piece,
    Reader,
    by_path,
    is_under,
    read_json,
    steps_per_piece,
)
from replay_tf.formats.records import MISMATCH, PLAIN, Feature, parser
from replay_tf.formats.rlds_features import episode_features
from replay_tf.formats.rlds_shards import FEATURES_FILE, Shards

_SMALLEST_SHARED_FRAME = 128
_ASSUMED = {"reward": 0, "discount": 1}


def open_rlds(folder: str, split: str | None, history: int | None) -> Reader:
    shards, file = Shards(folder, split), join(folder, FEATURES_FILE)
    with blaming(file, "it does not describe features"):
        episode = episode_features(read_json(file))
        if not isinstance(episode, dict) or not isinstance(episode.get("steps"), dict):
            raise fault(file, "the dataset is not RLDS, as it has no sequence named 'steps'")
        if not is_file(join(folder, MANIFEST_FILE)):
            return _Recorded(shards, episode)
    with blaming(join(folder, MANIFEST_FILE), f"it is damaged, or does not match {FEATURES_FILE}"):
        return _Exported(shards, episode, Manifest.read(folder), history)


class _RldsReader(Reader):
    def __init__(self, shards: Shards, episode: dict, features: dict[str, Feature]) -> None:
        self._shards, self._features = shards, features
        per_step = (one for one in by_path(episode["steps"]).values() if isinstance(one, Feature))
        self._counted = min(
            (feature for feature in per_step if feature.spec.nbytes),
            key=lambda feature: (feature.encoding != PLAIN, feature.spec.nbytes),
        )

    def _read(self, paths: Collection[str], small: Collection[str]) -> Iterator[Piece]:
        """The `small` leaves are decoded for a whole episode, and the others piece by piece."""
        features = {path: one for path, one in self._features.items() if path in {*paths, *small}}
        size = steps_per_piece(feature.spec for feature in features.values())
        for number, (file, record) in enumerate(self._records(features.values())):
            with blaming(file, MISMATCH):
                if not (steps := len(record[self._counted.key]) // self._counted.values):
                    if any(len(record[key]) for key in record if key.startswith("steps/")):
                        raise ValueError(f"it has steps, but no {self._counted.key}")
                    continue
                whole, encoded = {}, {}
                for path, feature in features.items():
                    values = record[feature.key]
                    if not feature.key.startswith("steps/"):
                        whole[path] = _repeated(feature, values, steps)
                    elif path in small:
                        whole[path] = feature.decoded(values.reshape(steps, feature.values))
                    else:
                        encoded[path] = values.reshape(steps, feature.values)
                episode = self._episode(number, steps, whole)
                for start in range(0, steps, size):
                    piece = episode.part(start, start + size, episode.continues or start > 0)
                    for path, values in encoded.items():
                        piece.leaves[path] = features[path].decoded(values[start : start + size])
                    yield piece

    def _records(self, features: Iterable[Feature]) -> Iterator[tuple[str, Leaves]]:
        """Each one's file, and its flat values by key."""
        parse = parser([self._counted, *features])
        for file, records in self._shards.batches():
            with blaming(file, MISMATCH):
                parsed = [
                    (key, values, at.tolist()) for key, (values, at) in parse(records).items()
                ]
            for n in range(len(records)):
                yield file, {key: values[at[n] : at[n + 1]] for key, values, at in parsed}

    @abc.abstractmethod
    def _episode(self, number: int, steps: int, leaves: Leaves) -> Piece:
        """Completes a record's small leaves."""


class _Recorded(_RldsReader):
    """Anyone's dataset."""

    def __init__(self, shards: Shards, episode: dict) -> None:
        others = {name: part for name, part in episode["steps"].items() if name not in FLAGS}
        observation, action = (others.pop(name, ()) for name in ("observation", "action"))
        numbers = [_as_numbers(name, others) for name in _ASSUMED]
        for name in sorted(episode.keys() - {"steps"}):
            unused = name
            while unused in others:
                unused = f"episode_{unused}"
            others[unused] = episode[name]
        described = trajectory_spec(observation, action, others, *numbers)
        leaves = by_path(described)
        self.spec = Nest.of(described, []).pack(map(_spec_of, leaves.values()))
        self._numbers = {
            path: _spec_of(leaf)
            for path, leaf in leaves.items()
            if not isinstance(leaf, str)
            and (is_under(path, "reward") or is_under(path, "discount"))
        }
        leaves["is_terminal"] = episode["steps"].get("is_terminal")
        features = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Feature)}
        super().__init__(shards, episode, features)

    def read(self, paths: Collection[str]) -> Iterator[Piece]:
        return self._read(paths, [*self._numbers, "is_terminal"])

    def _episode(self, number: int, steps: int, leaves: Leaves) -> Piece:
        is_terminal = leaves.pop("is_terminal", np.zeros(steps)).reshape(steps) != 0
        for name in _ASSUMED.keys() & self._numbers:
            leaves.setdefault(name, np.full(steps, _ASSUMED[name], NUMBER.dtype))
        discounts = {path: array for path, array in leaves.items() if is_under(path, "discount")}
        return Piece(leaves | episode_fields(steps, is_terminal[1:], discounts), continues=False)


class _Exported(_RldsReader):
    """Ours, which has every leaf as the buffer had it."""

    def __init__(
        self, shards: Shards, episode: dict, manifest: Manifest, history: int | None
    ) -> None:
        layout, stored = manifest.layout, by_path({"steps": episode["steps"]})
        self._continued = set(manifest.continued)
        self._unstacked = set()
        self.frames = frames = layout.frames_argument()
        features, specs = {}, []
        for leaf in layout.leaves:
            spec = leaf.sampled_spec
            absent = Feature(f"steps/?{leaf.path}", spec.shape, spec.dtype, PLAIN, 0)
            features[leaf.path] = stored[manifest.keys[leaf.path]] if spec.nbytes else absent
            if features[leaf.path].spec != spec:
                raise ValueError(f"{leaf.path} is {features[leaf.path].spec}, not {spec}")
            if leaf.history and leaf.history == history:
                self._unstacked.add(leaf.path)
                spec = leaf.spec
            elif leaf.history and not spec.is_string:
                frames[leaf.path] = -1 if leaf.spec.nbytes >= _SMALLEST_SHARED_FRAME else None
            if history and is_under(leaf.path, "observation"):
                frames[leaf.path] = None
            specs.append(spec)
        self.spec = layout.nest.pack(specs)
        super().__init__(shards, episode, features)

    def read(self, paths: Collection[str]) -> Iterator[Piece]:
        unstacked, shortened = self._unstacked.intersection(paths), 0
        for piece in self._read(paths, ["step_type"]):
            if not piece.continues:
                shortened += any(piece.leaves[path][0, ..., :-1].any() for path in unstacked)
            for path in unstacked:
                piece.leaves[path] = piece.leaves[path][..., -1]
            yield piece
        if shortened:
            logger.warning(
                "%d of the dataset's episodes begin with stacks that show frames of evicted steps. "
                "With history= those frames become padding; load without it to keep them.",
                shortened,
            )

    def _episode(self, number: int, steps: int, leaves: Leaves) -> Piece:
        return Piece(leaves, continues=number in self._continued)


def _as_numbers(name: str, fields: dict[str, Any]) -> Any:
    """Takes the reward or the discount out of `fields`.

    One that is not numbers stays there, and the reason takes its place: a made-up number would be
    trained on. Only where the dataset has none at all is one assumed.
    """
    leaves = by_path(fields.get(name, ())).values()
    if not leaves:
        return NUMBER
    if all(isinstance(one, Feature) and not one.spec.is_string for one in leaves):
        return fields.pop(name)
    return "it is not numbers of one shape"


def _spec_of(leaf: Any) -> ArraySpec | str:
    if not isinstance(leaf, Feature):
        return leaf
    is_number = is_under(leaf.key, "steps/reward") or is_under(leaf.key, "steps/discount")
    if is_number and not leaf.spec.is_string:  # Agents, and online buffers, have float32.
        return dataclasses.replace(leaf.spec, dtype=NUMBER.dtype)
    return leaf.spec


def _repeated(feature: Feature, values: np.ndarray, steps: int) -> np.ndarray:
    """An episode's own field, for each of its steps."""
    if not len(values) and feature.default is not None:
        value = np.asarray(feature.default, feature.dtype)
    else:
        value = feature.decoded(values.reshape(1, feature.values))
    return np.broadcast_to(value, (steps, *feature.shape))
