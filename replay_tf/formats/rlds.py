"""Reads RLDS: a TFDS dataset with an episode in each record.

| In a step | Becomes |
|---|---|
| `observation`, `action` | the same |
| `reward`, `discount` | the same as float32, or 0 and 1 if the dataset has none |
| `is_terminal` | a discount of 0 on the step before, unless the final step is an action |
| `is_first` | nothing, since each record is one episode whatever it says |
| other fields, and the episode's own | keys of `policy_info`, such as `episode_metadata` |

A reward or discount that is text or varies in shape is skipped, which leaves `()` in its place.

An episode's final step is read in one of three ways:

- If it is terminal and has a reward, as in much of Open X-Embodiment, it is an action with a
  discount of 0, followed by a cut. The steps before it keep their own discounts.
- If it lacks `is_last`, it is an action followed by a cut. Its discount is 0 if it is terminal.
  Otherwise no transition sees its reward, and there is a warning.
- Any other is the boundary step. A reward there is stored, but no transition sees it, and there
  is a warning.

Some things are left out, each with a warning:

- Episodes that are marked `invalid`, at their top or in `episode_metadata`. A slice in `split`
  still counts them, as TFDS does.
- An episode's own field of 1,024 bytes or more, which every step would repeat, unless `fields`
  names it or its nest.
- An `Image()` that declares no size and whose frames differ in size, unless you pass `resize`.
- Video, audio, and a dataset's own feature classes.

The files must be TFRecords, with images as JPEG, PNG, GIF or BMP. Only the shards that `split`
needs must be there. They are read one after another, as TFDS reads them with
`interleave_cycle_length=1`.

In TFDS's copies of D4RL, every episode ends in the last observation of the whole file. Load D4RL's
own HDF5 files instead.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from replay_tf.core.errors import logger
from replay_tf.core.limits import readable_bytes
from replay_tf.core.paths import is_file, join
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.nests import Nest
from replay_tf.formats.decoding import PLAIN, Feature, check_image_bytes, image_size, read_images
from replay_tf.formats.errors import SpecChanged, dataset_error, parsing, read_json
from replay_tf.formats.images import Size, resize_images, resized_spec
from replay_tf.formats.reader import (
    FLOAT_SPEC,
    Episode,
    LazyColumn,
    Leaves,
    Reader,
    Values,
    by_path,
    is_under,
    step_types_and_discounts,
    trajectory_spec,
)
from replay_tf.formats.rlds_exports import ExportReader
from replay_tf.formats.rlds_metadata import (
    FEATURES_FILE,
    MANIFEST_FILE,
    STEP_FLAGS,
    VARIABLE_SHAPE,
    Manifest,
    Shards,
    parse_features,
)
from replay_tf.formats.rlds_records import Record, RecordReader

_MIN_LARGE_FIELD_BYTES = 1024
_INVALID_KEYS = "invalid", "episode_metadata/invalid"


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
        return ExportReader(shards, episode["steps"], Manifest.read(manifest_file), history)


class _ForeignReader(RecordReader):
    """Reads a dataset that another program wrote, and maps its fields to a `Trajectory`.

    An image that declares no size gets that of the first frame which the loader asks for, and is
    skipped if a later one differs. Each time the reader corrects its spec and raises `SpecChanged`.
    """

    def __init__(self, shards: Shards, episode: dict) -> None:
        step = _as_trajectory(episode)
        leaves = by_path(step)
        self._nest = Nest.of(step, [])
        self._specs = {path: _spec_of(leaf) for path, leaf in leaves.items()}
        self.spec = self._nest.pack(self._specs.values())
        leaves |= {flag: episode["steps"].get(flag) for flag in ("is_last", "is_terminal")}
        features = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Feature)}
        super().__init__(shards, episode["steps"], features)
        self.optional = {
            path: f"{readable_bytes(feature.spec.nbytes)} that every step would repeat"
            for path, feature in features.items()
            if not feature.is_of_steps and feature.spec.nbytes >= _MIN_LARGE_FIELD_BYTES
        }
        self._reward_paths = [path for path in features if is_under(path, "reward")]
        self._discount_paths = [path for path in features if is_under(path, "discount")]
        self._invalid_paths = [
            path
            for path, feature in features.items()
            if feature.key in _INVALID_KEYS and not feature.spec.is_string
        ]
        self._invalid_episodes: set[tuple[str, int]] = set()
        self._episodes_with_unseen_rewards: set[tuple[str, int]] = set()
        self._unsized_paths = [path for path, feature in features.items() if not feature.has_size]
        self._found_sizes: dict[str, Size] = {}
        self._is_resizing = False

    def expect_resize(self, size: Size) -> None:
        self._is_resizing = True
        for path in self._unsized_paths:
            self._set_size(path, size)

    def episodes(self, split: str, numbers: range, paths: Collection[str]) -> Iterator[Episode]:
        decoded_paths = [*self._invalid_paths]
        if paths:
            decoded_paths += ["is_last", "is_terminal", *self._reward_paths, *self._discount_paths]
        unsized_paths = [path for path in self._unsized_paths if path in paths]
        for record, columns in self.records(split, numbers, paths, decoded_paths):
            if any(record.decoded[path].any() for path in self._invalid_paths):
                self._invalid_episodes.add((split, record.number))
                continue
            for path in unsized_paths:
                read = functools.partial(self._read_unsized, path, record, unsized_paths)
                columns[path] = LazyColumn(np.arange(record.num_steps), read)
            if paths:
                columns |= self._implied_leaves(record)
            else:
                columns["step_type"] = np.empty(record.num_steps)
            yield Episode(record.file, record.number, columns)

    def log_notes(self) -> None:
        if self._invalid_episodes:
            message = "Left out %d of the dataset's episodes, which it marks as invalid."
            logger.warning(message, len(self._invalid_episodes))
        if self._episodes_with_unseen_rewards:
            logger.warning(
                "%d of the dataset's episodes end with a reward, on a step that is neither last "
                "nor terminal. No observation follows it, so no transition will see that reward.",
                len(self._episodes_with_unseen_rewards),
            )

    def _implied_leaves(self, record: Record) -> Leaves:
        """Returns the step types and the discounts that follow from RLDS's flags.

        RLDS says that the action and the reward of a step with `is_last` mean nothing, so that is a
        boundary step. But many datasets have their only reward there, on a terminal step.
        """
        decoded = record.decoded
        discounts = {path: decoded[path] for path in self._discount_paths}
        is_terminal = _flags(record, "is_terminal")
        final_rewards = (one for path in self._reward_paths for one in decoded[path][-1:].flat)
        is_rewarded = any(abs(one) > 0 for one in final_rewards)  # NaN is none.
        if _flags(record, "is_last")[-1] and not (is_rewarded and is_terminal[-1]):
            return step_types_and_discounts(is_terminal[1:], discounts)
        if is_rewarded and not is_terminal[-1]:
            self._episodes_with_unseen_rewards.add((record.file, record.number))
        # The final step is an action. Some datasets mark several steps at the end as terminal, and
        # only the last of those gets a discount of 0, so that returns reach the final reward.
        is_at_end = np.logical_and.accumulate(is_terminal[::-1])[::-1]
        terminates = np.append((is_terminal & ~is_at_end)[1:], is_terminal[-1])
        return step_types_and_discounts(terminates, discounts, has_boundary=False)

    def _read_unsized(
        self, path: str, record: Record, unsized_paths: list[str], steps: np.ndarray
    ) -> Values:
        """Returns these steps of an image that declares no size."""
        feature = self._features[path]
        files = _files_by_step(record, feature)[steps]
        sizes = _sizes_of(files, feature)
        if sizes == {feature.shape[-3:-1]} and (self._is_resizing or path in self._found_sizes):
            return feature.decode(files)
        if self._is_resizing:
            return _resize_singly(feature, files)
        if path in self._found_sizes:
            self._specs[path] = VARIABLE_SHAPE
        # The other cameras get their sizes too, so that the loader starts again only once.
        for other in set(unsized_paths) - self._found_sizes.keys():
            first_file = _files_by_step(record, self._features[other])[0, :1]
            (self._found_sizes[other],) = _sizes_of(first_file, self._features[other])
            self._set_size(other, self._found_sizes[other])
        self.spec = self._nest.pack(self._specs.values())
        raise SpecChanged

    def _set_size(self, path: str, size: Size) -> None:
        self._features[path] = _with_size(self._features[path], size)
        self._specs[path] = self._features[path].spec
        self.spec = self._nest.pack(self._specs.values())


def _as_trajectory(episode: dict) -> Any:
    """Returns an episode's features in the nest of one step."""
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
    return trajectory_spec(observation, action, infos, reward, discount)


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


def _flags(record: Record, name: str) -> np.ndarray:
    """Returns one of RLDS's flags for each step, which is false if the dataset lacks it."""
    if name not in record.decoded:
        return np.zeros(record.num_steps, bool)
    return record.decoded[name].reshape(record.num_steps).astype(bool, copy=False)


def _files_by_step(record: Record, feature: Feature) -> np.ndarray:
    files = record.values[feature.key].reshape(-1, feature.values_per_step)
    return np.broadcast_to(files, (record.num_steps, feature.values_per_step))


def _sizes_of(files: np.ndarray, feature: Feature) -> set[Size]:
    """Returns the sizes that these files claim, or raises ValueError if one is past the limit."""
    sizes = set(map(image_size, files.flat))
    for size in sizes:
        check_image_bytes((*size, feature.shape[-1]), feature.dtype)
    return sizes


def _with_size(feature: Feature, size: Size) -> Feature:
    return dataclasses.replace(feature, shape=resized_spec(feature.spec, -3, size).shape)


def _resize_singly(feature: Feature, files: np.ndarray) -> np.ndarray:
    """Decodes files of any sizes, and gives them the size in the feature's shape."""
    height, width, channels = feature.shape[-3:]
    images = []
    for file in files.reshape(-1, 1):
        image = read_images(file, ArraySpec((*image_size(file[0]), channels), feature.dtype))
        images.append(resize_images(image, -3, (height, width)))
    return np.concatenate(images).reshape(len(files), *feature.shape)
