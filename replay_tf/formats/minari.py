"""Reads Minari's datasets, without making the environment that they name.

HDF5, Arrow and Parquet all load. The dataset needs its `metadata.json`, with both spaces.
Observations and actions get the spec that `gymnasium_spec` gives for those, and rewards are
float32. The discount is 0 where a step terminated, and any other end is a truncation. An episode
that lacks its final observation keeps all its actions, and ends with a cut.

The infos become `policy_info`, each on the step whose observation it came with:

- An info that some episode lacks is skipped.
- One that has a value for each action, and none for the final observation, is 0 or empty text on
  the boundary step.
- One that was a list in every step becomes an array, if the lists all have one shape.

Seeds and other attributes of episodes are not loaded. An HDF5 episode that holds a link, or whose
values lie in another file, is refused.
"""

import functools
import json
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

import numpy as np

from replay_tf.core import limits
from replay_tf.core.paths import join
from replay_tf.core.spec.arrays import ArraySpec, blank
from replay_tf.core.spec.nests import Nest
from replay_tf.formats.decoding import read_images
from replay_tf.formats.errors import SpecChanged, dataset_error, parsing, read_json
from replay_tf.formats.images import as_pixels
from replay_tf.formats.reader import (
    DEFAULT_SPLIT,
    FLOAT_SPEC,
    IRREGULAR,
    Column,
    Episode,
    Leaves,
    Reader,
    Values,
    by_path,
    common_spec,
    is_under,
    step_types_and_discounts,
    trajectory_spec,
    unflatten,
)

# Values as a file has them: an array, or anything else with a length whose slices are arrays.
StoredColumn = Any


class StoredEpisode(Protocol):
    """One episode in any of Minari's file formats.

    Strings and encoded images are objects in its columns.
    """

    file: str
    num_actions: int

    def column(self, *keys: str | int) -> StoredColumn:
        """Returns the column that these keys lead to, such as "observations", "camera"."""

    def count_observations(self, *keys: str | int) -> int:
        """Returns the length of the column that these keys lead to within the observations."""

    def infos(self) -> dict[tuple[str, ...], Any]:
        """Returns each info as an array or the like, under its keys within the infos."""


class MinariReader(Reader):
    """Reads the folder that holds a Minari dataset's metadata.json.

    No space describes the infos, so their spec is taken from the first episode. If a later episode
    differs, the reader corrects its spec and raises `SpecChanged`.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        file = join(folder, "metadata.json")
        with parsing(file, "it does not describe a Minari dataset"):
            metadata = read_json(file)
            if not {"observation_space", "action_space"} <= metadata.keys():
                raise dataset_error(file, "it lacks the observation_space or the action_space")
            observation = _space_spec(json.loads(metadata["observation_space"]))
            action = _space_spec(json.loads(metadata["action_space"]))
            self._data_format = metadata["data_format"]
            num_episodes = int(metadata["total_episodes"])
            num_steps = int(metadata["total_steps"]) + num_episodes
        if self._data_format not in ("hdf5", "arrow", "parquet"):
            raise dataset_error(file, f"its data_format, {self._data_format!r}, is unknown")
        self.splits = {DEFAULT_SPLIT: max(num_episodes, 0)}
        self.num_steps = num_steps if 0 < num_steps <= limits.MAX_CAPACITY else None
        self._info_specs: dict[tuple[str, ...], ArraySpec | str] = {}
        reward = FLOAT_SPEC
        for first in self._open(range(num_episodes)[:1]):
            with parsing(first.file, episode=0):
                self._info_specs = _info_specs(first.infos(), first.num_actions)
                reward_shape = first.column("rewards")[:1].shape[1:]
                if math.prod(reward_shape) > 1:
                    reward = ArraySpec(reward_shape, FLOAT_SPEC.dtype)
        self.spec = trajectory_spec(observation, action, unflatten(self._info_specs), reward)

    def episodes(self, split: str, numbers: range, paths: Collection[str]) -> Iterator[Episode]:
        specs = by_path(self.spec)
        routes = {
            path: keys
            for path, keys in zip(specs, Nest.of(self.spec, []).routes())
            if isinstance(specs[path], ArraySpec)
        }
        observed = [keys for field, *keys in routes.values() if field == "observation"]
        wanted = {path: keys for path, keys in routes.items() if path in paths}
        # Whoever loads every field is also warned of infos that only later episodes have.
        needs_infos = wanted == routes or any(is_under(path, "policy_info") for path in wanted)
        steps_read = 0
        for episode, number in zip(self._open(numbers), numbers):
            with parsing(episode.file, episode=number):
                # An episode that lacks its final observation has no boundary step.
                counts = [episode.count_observations(*keys) for keys in observed]
                num_steps = episode.num_actions + all(n > episode.num_actions for n in counts)
                if not num_steps:
                    continue
                infos = self._checked_infos(episode) if needs_infos else {}
                outcomes = _read_outcomes(episode, num_steps, self.spec.reward.shape)
            steps_read += num_steps
            if self.num_steps and steps_read > self.num_steps:
                self.num_steps = None  # The metadata is stale, so the loader must count.
                raise SpecChanged
            leaves: dict[str, Column] = {**outcomes}
            for path, (field, *keys) in wanted.items():
                if field == "policy_info":
                    find = functools.partial(infos.__getitem__, tuple(keys))
                elif field in ("observation", "action"):  # Minari has these in the plural.
                    find = functools.partial(episode.column, f"{field}s", *keys)
                else:
                    continue
                leaves[path] = _PaddedColumn(
                    find, path, specs[path], episode.num_actions, num_steps
                )
            yield Episode(episode.file, number, leaves)

    def _open(self, numbers: range) -> Iterator[StoredEpisode]:
        """Opens these episodes in turn. It imports only the library that they need."""
        if self._data_format == "hdf5":
            from replay_tf.formats.minari_hdf5 import hdf5_episodes

            return hdf5_episodes(join(self._folder, "main_data.hdf5"), numbers)
        from replay_tf.formats.minari_arrow import ArrowEpisode

        return (ArrowEpisode(self._folder, number, self._data_format) for number in numbers)

    def _checked_infos(self, episode: StoredEpisode) -> dict[tuple[str, ...], Any]:
        """Returns the episode's infos, or raises `SpecChanged` if they do not fit the spec."""
        infos = episode.infos()
        found = _info_specs(infos, episode.num_actions)
        common = {
            keys: common_spec(spec, found.get(keys)) for keys, spec in self._info_specs.items()
        }
        new_paths = sorted("/".join(["policy_info", *keys]) for keys in found.keys() - common)
        self.skipped = {**self.skipped, **dict.fromkeys(new_paths, IRREGULAR)}
        if common != self._info_specs:
            self._info_specs = common
            self.spec = self.spec._replace(policy_info=unflatten(common))
            raise SpecChanged
        return infos


def _space_spec(space: dict) -> Any:
    """Returns the nest of specs for a Gymnasium space, as Minari describes one in JSON."""
    kind = space["type"]
    if kind == "Dict":
        return {name: _space_spec(part) for name, part in space["subspaces"].items()}
    if kind == "Tuple":
        return tuple(map(_space_spec, space["subspaces"]))
    if kind == "Text":
        return ArraySpec((), bytes)
    if kind == "MultiBinary":
        return ArraySpec(space["n"], np.int8)
    if kind in ("Box", "Discrete", "MultiDiscrete"):
        shape = space.get("shape", np.shape(space.get("nvec", 0)))
        return ArraySpec(shape, space.get("dtype", "int64"))
    return f"it is a {kind!r} space"


def _info_specs(infos: dict[tuple, Any], num_actions: int) -> dict[tuple, ArraySpec | str]:
    """Returns the spec of each of an episode's infos, or the reason that it has none."""

    def spec_of(column: Any) -> ArraySpec | str:
        # Some datasets have no info for the final observation.
        if not column.shape or column.shape[0] not in (num_actions, num_actions + 1):
            return IRREGULAR
        if column.dtype.kind in "biufc":
            return ArraySpec(column.shape[1:], column.dtype)
        values = column[:].ravel()
        if all(isinstance(value, str | bytes) for value in values):
            return ArraySpec(column.shape[1:], bytes)
        is_ragged = any(value is None or isinstance(value, np.ndarray) for value in values)
        return IRREGULAR if is_ragged else "it is neither numbers nor text"

    return {keys: spec_of(column) for keys, column in infos.items()}


def _read_outcomes(episode: StoredEpisode, num_steps: int, reward_shape: tuple[int, ...]) -> Leaves:
    """Returns the episode's step types, rewards and discounts."""
    num_actions = episode.num_actions
    rewards = episode.column("rewards")[:num_actions].reshape(num_actions, *reward_shape)
    terminates = episode.column("terminations")[:num_actions].reshape(num_actions) != 0
    discounts = {"discount": np.ones(num_steps)}
    leaves = step_types_and_discounts(terminates, discounts, has_boundary=num_steps > num_actions)
    return {**leaves, "reward": _padded(rewards, num_steps)}


class _PaddedColumn:
    """A `Column` of stored values, with a blank for the boundary step where they have none.

    It calls `find` for the values when it is first sliced, since that may read them from the file.
    """

    def __init__(
        self,
        find: Callable[[], StoredColumn],
        path: str,
        spec: ArraySpec,
        num_actions: int,
        length: int,
    ) -> None:
        self._find = find
        self._path = path
        self._spec = spec
        self._num_actions = num_actions
        self._length = length
        self._stored: StoredColumn = None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, steps: slice, /) -> Values:
        if self._stored is None:
            self._stored = self._find()
        if len(self._stored) > self._num_actions + 1:
            raise ValueError(f"it has more steps of {self._path} than of rewards")
        if len(self._stored) < self._num_actions:
            raise ValueError(f"it has fewer steps of {self._path} than of rewards")
        start, stop, _ = steps.indices(self._length)
        num_values = self._num_actions if is_under(self._path, "action") else self._length
        values = _decode(self._stored[start : min(stop, num_values)], self._spec)
        return values if len(values) == stop - start else _padded(as_pixels(values), stop - start)


def _decode(values: np.ndarray, spec: ArraySpec) -> Values:
    """Returns a slice of a column in the spec's shape. If it holds JPEGs, they stay files."""
    shape = (len(values), *spec.shape)
    if not len(values):
        return blank(shape, spec.dtype)
    # Minari's versions differ in which arrays they keep as JPEG, so only the data can tell.
    has_other_size = values.dtype == np.uint8 and values.size != math.prod(shape)
    if spec.dtype != np.uint8 or not (values.dtype == object or has_other_size):
        return values.reshape(shape)
    files = np.array([bytes(file) for file in values], object)
    if len(spec.shape) > 1:
        return read_images(files, spec, like_pillow=True)
    # In HDF5, Minari 0.5.3 makes an image even of a vector, one pixel wide.
    images = read_images(files, ArraySpec((*spec.shape, 1), spec.dtype), like_pillow=True)
    return as_pixels(images).reshape(shape)


def _padded(values: np.ndarray, num_steps: int) -> np.ndarray:
    """Appends a blank value if there is none for the boundary step, as actions have none."""
    return np.concatenate(
        [values, blank((num_steps - len(values), *values.shape[1:]), values.dtype)]
    )
