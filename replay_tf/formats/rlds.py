"""Reads RLDS: a TFDS dataset with an episode in each record."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from replay_tf.core.errors import logger
from replay_tf.core.paths import is_file, join
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.nests import Nest
from replay_tf.formats.decoding import IMAGE, PLAIN, RECORD_MISMATCH, Feature, make_parser
from replay_tf.formats.errors import dataset_error, parsing, read_json
from replay_tf.formats.reader import (
    FLOAT_SPEC,
    Column,
    Episode,
    LazyColumn,
    Leaves,
    Reader,
    by_path,
    is_under,
    step_types_and_discounts,
    trajectory_spec,
)
from replay_tf.formats.rlds_metadata import (
    FEATURES_FILE,
    MANIFEST_FILE,
    STEP_FLAGS,
    Manifest,
    Shards,
    parse_features,
)

_MIN_SHARED_FRAME_BYTES = 128


def open_rlds(folder: str, history: int | None) -> Reader:
    """Opens a dataset, for a buffer that will have this `history`."""
    shards = Shards(folder)
    features_file = join(folder, FEATURES_FILE)
    manifest_file = join(folder, MANIFEST_FILE)
    with parsing(features_file, "it does not describe features"):
        episode = parse_features(read_json(features_file))
        if not isinstance(episode, dict) or not isinstance(episode.get("steps"), dict):
            cause = "the dataset is not RLDS, as it has no sequence named 'steps'"
            raise dataset_error(features_file, cause)
        if not is_file(manifest_file):
            return _ForeignReader(shards, episode)
    with parsing(manifest_file, f"it is damaged, or does not match {FEATURES_FILE}"):
        return _ExportReader(shards, episode, Manifest.read(manifest_file), history)


class _RldsReader(Reader):
    """Decodes records into episodes. A subclass says which feature each leaf comes from."""

    mismatch = RECORD_MISMATCH

    def __init__(self, shards: Shards, episode: dict, features: dict[str, Feature]) -> None:
        self.splits = {name: sum(lengths) for name, lengths in shards.lengths.items()}
        self.images = {path for path, feature in features.items() if feature.encoding == IMAGE}
        self._shards = shards
        self._features = features
        # A record does not say how many steps it has, so the cheapest feature is counted.
        step_features = by_path(episode["steps"]).values()
        self._counted = min(
            (one for one in step_features if isinstance(one, Feature) and one.spec.nbytes),
            key=lambda feature: (feature.encoding != PLAIN, feature.spec.nbytes),
        )

    def shard_lengths(self, split: str) -> Sequence[int]:
        return self._shards.lengths[split]

    def _read(
        self, split: str, numbers: range, paths: Collection[str], small_paths: Collection[str]
    ) -> Iterator[tuple[str, int, Leaves, dict[str, Column]]]:
        """Yields each record's file, its number, its small leaves decoded, and all its columns."""
        wanted = {*paths, *small_paths}
        features = {path: feature for path, feature in self._features.items() if path in wanted}
        for file, number, record in self._records(split, numbers, features.values()):
            with parsing(file, RECORD_MISMATCH, number):
                num_steps = len(record[self._counted.key]) // self._counted.values_per_step
                if not num_steps:
                    if any(len(record[key]) for key in record if key.startswith("steps/")):
                        raise ValueError(f"it has steps, but no {self._counted.key}")
                    continue
                columns = {
                    path: _column(feature, record[feature.key], num_steps)
                    for path, feature in features.items()
                }
                small = {path: columns[path][:] for path in small_paths if path in columns}
            yield file, number, small, columns

    def _records(
        self, split: str, numbers: range, features: Iterable[Feature]
    ) -> Iterator[tuple[str, int, dict[str, np.ndarray]]]:
        """Yields each record's file, its number, and the flat values of these features by key."""
        parse = make_parser([self._counted, *features])
        for file, batch_numbers, batch in self._shards.batches(split, numbers):
            with parsing(file, RECORD_MISMATCH):
                per_record = {
                    key: [
                        values[start:stop] for start, stop in itertools.pairwise(offsets.tolist())
                    ]
                    for key, (values, offsets) in parse(batch).items()
                }
            for number, record in zip(batch_numbers, zip(*per_record.values())):
                yield file, number, dict(zip(per_record, record))


class _ForeignReader(_RldsReader):
    """Reads a dataset that another program wrote, and maps its fields to a `Trajectory`."""

    def __init__(self, shards: Shards, episode: dict) -> None:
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
        super().__init__(shards, episode, features)

    def episodes(self, split: str, numbers: range, paths: Collection[str]) -> Iterator[Episode]:
        small_paths = [path for path in self._features if is_under(path, "reward", "discount")]
        for file, number, small, columns in self._read(
            split, numbers, paths, [*small_paths, "is_terminal"]
        ):
            num_steps = len(next(iter(columns.values())))
            is_terminal = small.pop("is_terminal", np.zeros(num_steps)).reshape(num_steps) != 0
            discounts = {path: one for path, one in small.items() if is_under(path, "discount")}
            implied = step_types_and_discounts(is_terminal[1:], discounts)
            yield Episode(file, number, {**columns, **small, **implied})


class _ExportReader(_RldsReader):
    """Reads what `export_dataset` wrote, which has every leaf as the buffer had it.

    A buffer with `history` exports whole stacks. They become single frames again if the new buffer
    has the same history.
    """

    def __init__(
        self, shards: Shards, episode: dict, manifest: Manifest, history: int | None
    ) -> None:
        stored = by_path({"steps": episode["steps"]})
        self._continued = set(manifest.continued)
        self._unstacked_paths = set()
        self._losing_frames: set[int] = set()  # These episodes begin with older frames.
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
        super().__init__(shards, episode, features)

    def episodes(self, split: str, numbers: range, paths: Collection[str]) -> Iterator[Episode]:
        unstacked = self._unstacked_paths.intersection(paths)
        for file, number, small, columns in self._read(split, numbers, paths, ["step_type"]):
            continues = number in self._continued and number > numbers.start
            for path in unstacked:
                columns[path] = _NewestFrames(
                    columns[path], functools.partial(self._note_older_frames, number, continues)
                )
            yield Episode(file, number, {**columns, **small}, continues)

    def _note_older_frames(self, number: int, continues: bool) -> None:
        if not continues:
            self._losing_frames.add(number)

    def log_notes(self) -> None:
        if self._losing_frames:
            logger.warning(
                "%d of the dataset's episodes begin with stacks that show frames of evicted steps. "
                "With history= those frames become padding; load without it to keep them.",
                len(self._losing_frames),
            )


class _NewestFrames:
    """A `Column` of the newest frame of each stack. It reports a first stack that has others."""

    def __init__(self, stacks: Column, report_older_frames: Callable[[], None]) -> None:
        self._stacks = stacks
        self._report_older_frames = report_older_frames

    def __len__(self) -> int:
        return len(self._stacks)

    def __getitem__(self, steps: slice, /) -> np.ndarray:
        stacks = np.asarray(self._stacks[steps])
        if not steps.start and stacks[0, ..., :-1].any():
            self._report_older_frames()
        return stacks[..., -1]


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


def _column(feature: Feature, values: np.ndarray, num_steps: int) -> Column:
    """Returns a feature's values in one record as a column. The episode's own are repeated."""
    if feature.key.startswith("steps/"):
        return LazyColumn(values.reshape(num_steps, feature.values_per_step), feature.decode)

    def repeat(steps: np.ndarray) -> np.ndarray:
        if not len(values) and feature.default is not None:
            value = np.asarray(feature.default, feature.dtype)
        else:
            value = feature.decode(values.reshape(1, feature.values_per_step))
        return np.broadcast_to(value, (len(steps), *feature.shape))

    return LazyColumn(np.empty((num_steps, 0)), repeat)
