"""Reads RLDS: a TFDS dataset with an episode in each record."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from replay_tf.core.errors import logger
from replay_tf.core.paths import is_file, join
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.nests import Nest
from replay_tf.formats.decoding import PLAIN, RECORD_MISMATCH, Feature, make_parser
from replay_tf.formats.errors import dataset_error, parsing, read_json
from replay_tf.formats.reader import (
    FLOAT_SPEC,
    Block,
    Leaves,
    Reader,
    by_path,
    is_under,
    step_types_and_discounts,
    steps_per_block,
    trajectory_spec,
)
from replay_tf.formats.rlds_metadata import (
    FEATURES_FILE,
    MANIFEST_FILE,
    STEP_FLAGS,
    Manifest,
    Split,
    parse_features,
)

_MIN_SHARED_FRAME_BYTES = 128


def open_rlds(folder: str, split_name: str | None, history: int | None) -> Reader:
    """Opens one split, for a buffer that will have this `history`."""
    split = Split(folder, split_name)
    features_file = join(folder, FEATURES_FILE)
    manifest_file = join(folder, MANIFEST_FILE)
    with parsing(features_file, "it does not describe features"):
        episode = parse_features(read_json(features_file))
        if not isinstance(episode, dict) or not isinstance(episode.get("steps"), dict):
            cause = "the dataset is not RLDS, as it has no sequence named 'steps'"
            raise dataset_error(features_file, cause)
        if not is_file(manifest_file):
            return _ForeignReader(split, episode)
    with parsing(manifest_file, f"it is damaged, or does not match {FEATURES_FILE}"):
        return _ExportReader(split, episode, Manifest.read(manifest_file), history)


class _RldsReader(Reader):
    """Decodes records into blocks. A subclass says which feature each leaf comes from."""

    def __init__(self, split: Split, episode: dict, features: dict[str, Feature]) -> None:
        self._split = split
        self._features = features
        # A record does not say how many steps it has, so the cheapest feature is counted.
        step_features = by_path(episode["steps"]).values()
        self._counted = min(
            (one for one in step_features if isinstance(one, Feature) and one.spec.nbytes),
            key=lambda feature: (feature.encoding != PLAIN, feature.spec.nbytes),
        )

    def _read(self, paths: Collection[str], small_paths: Collection[str]) -> Iterator[Block]:
        """Decodes the small leaves for a whole episode at once, and the others block by block."""
        wanted = {*paths, *small_paths}
        features = {path: feature for path, feature in self._features.items() if path in wanted}
        block_size = steps_per_block(feature.spec for feature in features.values())
        for number, (file, record) in enumerate(self._records(features.values())):
            with parsing(file, RECORD_MISMATCH):
                num_steps = len(record[self._counted.key]) // self._counted.values_per_step
                if not num_steps:
                    if any(len(record[key]) for key in record if key.startswith("steps/")):
                        raise ValueError(f"it has steps, but no {self._counted.key}")
                    continue
                decoded: Leaves = {}
                encoded: Leaves = {}
                for path, feature in features.items():
                    values = record[feature.key]
                    if not feature.key.startswith("steps/"):
                        decoded[path] = _repeat_for_steps(feature, values, num_steps)
                    elif path in small_paths:
                        decoded[path] = feature.decode(
                            values.reshape(num_steps, feature.values_per_step)
                        )
                    else:
                        encoded[path] = values.reshape(num_steps, feature.values_per_step)
                episode = self._make_episode(number, num_steps, decoded)
                for start in range(0, num_steps, block_size):
                    block = episode.slice(start, start + block_size)
                    for path, values in encoded.items():
                        block.leaves[path] = features[path].decode(values[start:][:block_size])
                    yield block

    def _records(self, features: Iterable[Feature]) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        """Yields each record's file, and the flat values of these features by their keys."""
        parse = make_parser([self._counted, *features])
        for file, batch in self._split.batches():
            with parsing(file, RECORD_MISMATCH):
                per_record = {
                    key: [
                        values[start:stop] for start, stop in itertools.pairwise(offsets.tolist())
                    ]
                    for key, (values, offsets) in parse(batch).items()
                }
            for record in zip(*per_record.values()):
                yield file, dict(zip(per_record, record))

    def _make_episode(self, record_number: int, num_steps: int, small_leaves: Leaves) -> Block:
        """Returns one block for a whole record, with its small leaves and those that they imply."""
        raise NotImplementedError


class _ForeignReader(_RldsReader):
    """Reads a dataset that another program wrote, and maps its fields to a `Trajectory`."""

    def __init__(self, split: Split, episode: dict) -> None:
        # The fields that remain in `infos` become the policy_info.
        infos = {name: part for name, part in episode["steps"].items() if name not in STEP_FLAGS}
        observation = infos.pop("observation", ())
        action = infos.pop("action", ())
        reward = _pop_numbers(infos, "reward", default=0)
        discount = _pop_numbers(infos, "discount", default=1)
        for name in sorted(episode.keys() - {"steps"}):
            free_name = name
            while free_name in infos:
                free_name = f"episode_{free_name}"
            infos[free_name] = episode[name]
        step = trajectory_spec(observation, action, infos, reward, discount)
        leaves = by_path(step)
        self.spec = Nest.of(step, []).pack(map(_spec_of, leaves.values()))
        leaves["is_terminal"] = episode["steps"].get("is_terminal")
        features = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Feature)}
        super().__init__(split, episode, features)

    def read(self, paths: Collection[str]) -> Iterator[Block]:
        small_paths = [path for path in self._features if is_under(path, "reward", "discount")]
        return self._read(paths, [*small_paths, "is_terminal"])

    def _make_episode(self, record_number: int, num_steps: int, small_leaves: Leaves) -> Block:
        is_terminal = small_leaves.pop("is_terminal", np.zeros(num_steps)).reshape(num_steps) != 0
        discounts = {path: one for path, one in small_leaves.items() if is_under(path, "discount")}
        implied = step_types_and_discounts(is_terminal[1:], discounts)
        return Block(small_leaves | implied, continues=False)


class _ExportReader(_RldsReader):
    """Reads what `export_dataset` wrote, which has every leaf as the buffer had it.

    A buffer with `history` exports whole stacks. They become single frames again if the new buffer
    has the same history.
    """

    def __init__(
        self, split: Split, episode: dict, manifest: Manifest, history: int | None
    ) -> None:
        stored = by_path({"steps": episode["steps"]})
        self._continued = set(manifest.continued)
        self._unstacked_paths = set()
        self.frames = frames = manifest.layout.frames_argument()
        features = {}
        specs = []
        for leaf in manifest.layout.leaves:
            spec = leaf.sampled_spec
            # An empty leaf is not written, so it is read from a key that no record has.
            empty = Feature(f"steps/?{leaf.path}", spec.shape, spec.dtype, PLAIN, values_per_step=0)
            features[leaf.path] = stored[manifest.keys[leaf.path]] if spec.nbytes else empty
            if features[leaf.path].spec != spec:
                raise ValueError(f"{leaf.path} is {features[leaf.path].spec}, not {spec}")
            if leaf.history and leaf.history == history:
                self._unstacked_paths.add(leaf.path)
                spec = leaf.spec
            elif leaf.history and not spec.is_string:
                frames[leaf.path] = -1 if leaf.spec.nbytes >= _MIN_SHARED_FRAME_BYTES else None
            if history and is_under(leaf.path, "observation"):
                frames[leaf.path] = None
            specs.append(spec)
        self.spec = manifest.layout.nest.pack(specs)
        super().__init__(split, episode, features)

    def read(self, paths: Collection[str]) -> Iterator[Block]:
        unstacked = self._unstacked_paths.intersection(paths)
        episodes_losing_frames = 0
        for block in self._read(paths, ["step_type"]):
            older_frames = (block.leaves[path][0, ..., :-1] for path in unstacked)
            if not block.continues and any(frames.any() for frames in older_frames):
                episodes_losing_frames += 1
            for path in unstacked:
                block.leaves[path] = block.leaves[path][..., -1]
            yield block
        if episodes_losing_frames:
            logger.warning(
                "%d of the dataset's episodes begin with stacks that show frames of evicted steps. "
                "With history= those frames become padding; load without it to keep them.",
                episodes_losing_frames,
            )

    def _make_episode(self, record_number: int, num_steps: int, small_leaves: Leaves) -> Block:
        return Block(small_leaves, continues=record_number in self._continued)


def _pop_numbers(fields: dict[str, Any], name: str, default: float) -> Any:
    """Takes the reward or the discount out of `fields`, or returns a constant if there is none.

    A field that is not numbers stays where it is, and the reason for that is returned. It gets no
    default, because an agent would train on the made-up numbers.
    """
    leaves = by_path(fields.get(name, ())).values()
    if not leaves:
        return Feature(f"?{name}", (), FLOAT_SPEC.dtype, PLAIN, 1, default)  # No record has it.
    if all(isinstance(leaf, Feature) and not leaf.spec.is_string for leaf in leaves):
        return fields.pop(name)
    return "it is not numbers of one shape"


def _spec_of(leaf: Feature | ArraySpec | str) -> ArraySpec | str:
    if not isinstance(leaf, Feature):
        return leaf
    if is_under(leaf.key, "steps/reward", "steps/discount") and not leaf.spec.is_string:
        return ArraySpec(leaf.shape, FLOAT_SPEC.dtype)  # Agents and online buffers have float32.
    return leaf.spec


def _repeat_for_steps(feature: Feature, values: np.ndarray, num_steps: int) -> np.ndarray:
    """Decodes a field of the episode itself, and repeats it for each of the steps."""
    if not len(values) and feature.default is not None:
        value = np.asarray(feature.default, feature.dtype)
    else:
        value = feature.decode(values.reshape(1, feature.values_per_step))
    return np.broadcast_to(value, (num_steps, *feature.shape))
