"""Reads Minari's datasets, without making the environment that they name."""

import json
import math
from collections.abc import Collection, Iterator
from typing import Any, Protocol

import numpy as np

from replay_tf.core import limits
from replay_tf.core.paths import join
from replay_tf.core.spec.arrays import ArraySpec, blank
from replay_tf.core.spec.nests import Nest
from replay_tf.formats.episodes import NUMBER, episode_fields, trajectory_spec
from replay_tf.formats.errors import DAMAGED, SpecChanged, blaming, fault
from replay_tf.formats.images import decoded_images
from replay_tf.formats.reader import (
    Piece,
    Reader,
    by_path,
    existing,
    is_under,
    read_json,
    steps_per_piece,
)

Route = tuple[str | int, ...]  # The keys that lead to a leaf. A tuple's are numbers.

_COLUMNS = {"observation": "observations", "action": "actions"}
_IRREGULAR = "not every step has it in one shape"


class Episode(Protocol):
    file: str
    steps: int  # The final observation counts as one.

    def column(self, route: Route) -> Any:
        """Its slices are arrays. Strings and encoded images are objects in them."""

    def infos(self) -> dict[Route, Any]:
        """As columns."""


class MinariReader(Reader):
    def __init__(self, folder: str) -> None:
        file = join(folder, "metadata.json")
        with blaming(file, "it does not describe a Minari dataset"):
            metadata = read_json(file)
            if not {"observation_space", "action_space"} <= metadata.keys():
                raise fault(file, "it lacks the observation_space or the action_space")
            self._spaces = [_spec_of(json.loads(metadata[f"{name}_space"])) for name in _COLUMNS]
            self._source = folder, metadata["data_format"], int(metadata["total_episodes"])
            steps = int(metadata["total_steps"]) + self._source[2]
        self.steps = steps if 0 < steps <= limits.MAX_CAPACITY else None
        self._reward = NUMBER
        # No space describes the infos, so the episodes must.
        self._infos: dict[Route, ArraySpec | str] = {}
        for episode in _episodes_in(*self._source[:2], min(self._source[2], 1)):
            with blaming(episode.file, DAMAGED):
                self._infos = _specs_of(episode.infos(), episode.steps)
                if math.prod(shape := episode.column(("rewards",)).shape[1:]) > 1:
                    self._reward = ArraySpec(shape, NUMBER.dtype)
        self._make_spec()

    def read(self, paths: Collection[str]) -> Iterator[Piece]:
        specs = by_path(self.spec)
        routes = {
            path: route
            for path, route in zip(specs, Nest.of(self.spec, []).routes())
            if path in paths and route[0] in (*_COLUMNS, "policy_info")
        }
        # Infos that only later episodes have are looked for too, for the warning.
        has_infos = len(paths) > 0 and (
            any(route[0] == "policy_info" for route in routes.values())
            or all(path in paths for path, spec in specs.items() if isinstance(spec, ArraySpec))
        )
        size, steps = steps_per_piece(specs[path] for path in routes), 0
        for episode in _episodes_in(*self._source):
            steps += episode.steps
            if self.steps and steps > self.steps:  # The total is stale, so they need counting.
                self.steps = None
                raise SpecChanged
            with blaming(episode.file, DAMAGED):
                infos = self._checked_infos(episode) if has_infos else {}
                whole = _numbers(episode, self._reward.shape)
                columns = {
                    path: episode.column((_COLUMNS[field], *rest))
                    if field in _COLUMNS
                    else infos[tuple(rest)]
                    for path, (field, *rest) in routes.items()
                }
                yield from _pieces(whole, columns, specs, size)

    def _make_spec(self) -> None:
        infos: dict = {}
        for (*parents, name), spec in self._infos.items():
            inner = infos
            for parent in parents:
                inner = inner.setdefault(parent, {})
            inner[name] = spec
        observation, action = self._spaces
        self.spec = trajectory_spec(observation, action, infos, self._reward)

    def _checked_infos(self, episode: Episode) -> dict[Route, Any]:
        infos = episode.infos()
        found = _specs_of(infos, episode.steps)
        common = {route: _common(spec, found.get(route)) for route, spec in self._infos.items()}
        late = ("/".join(map(str, ["policy_info", *route])) for route in found.keys() - common)
        self.skipped = {**self.skipped, **dict.fromkeys(sorted(late), _IRREGULAR)}
        if common != self._infos:
            self._infos = common
            self._make_spec()
            raise SpecChanged
        return infos


def _episodes_in(folder: str, data_format: str, count: int) -> Iterator[Episode]:
    if data_format == "hdf5":
        from replay_tf.formats.minari_hdf5 import hdf5_episodes

        return hdf5_episodes(existing(join(folder, "main_data.hdf5")), count)
    if data_format in ("arrow", "parquet"):
        from replay_tf.formats.minari_arrow import ArrowEpisode

        return (ArrowEpisode(join(folder, str(number)), data_format) for number in range(count))
    raise fault(join(folder, "metadata.json"), f"its data_format, {data_format!r}, is unknown")


def _spec_of(space: dict) -> Any:
    kind = space["type"]
    if kind == "Dict":
        return {name: _spec_of(part) for name, part in space["subspaces"].items()}
    if kind == "Tuple":
        return tuple(map(_spec_of, space["subspaces"]))
    if kind == "Text":
        return ArraySpec((), bytes)
    if kind == "MultiBinary":
        return ArraySpec(space["n"], np.int8)
    if kind in ("Box", "Discrete", "MultiDiscrete"):
        shape = space.get("shape", np.shape(space.get("nvec", 0)))
        return ArraySpec(shape, space.get("dtype", "int64"))
    return f"it is a {kind!r} space"


def _specs_of(infos: dict[Route, Any], steps: int) -> dict[Route, ArraySpec | str]:
    """Some datasets have no info for the final observation."""

    def spec_of(column: Any) -> ArraySpec | str:
        if not column.shape or column.shape[0] not in (steps - 1, steps):
            return _IRREGULAR
        if column.dtype.kind in "biufc":
            return ArraySpec(column.shape[1:], column.dtype)
        is_text = all(isinstance(value, str | bytes) for value in column[:].flat)
        return ArraySpec(column.shape[1:], bytes) if is_text else _IRREGULAR

    return {route: spec_of(column) for route, column in infos.items()}


def _common(known: ArraySpec | str, found: ArraySpec | str | None) -> ArraySpec | str:
    """An info may be 0 throughout one episode, and 0.5 in the next."""
    if isinstance(known, str) or known == found:
        return known
    if isinstance(found, ArraySpec) and found.shape == known.shape:
        if not (known.is_string or found.is_string):
            return ArraySpec(known.shape, np.promote_types(known.dtype, found.dtype))
    return _IRREGULAR


def _numbers(episode: Episode, reward_shape: tuple[int, ...]) -> Piece:
    """The episode's step types, rewards and discounts."""
    actions = episode.steps - 1
    rewards = episode.column(("rewards",))[:actions].reshape(actions, *reward_shape)
    terminations = episode.column(("terminations",))[:actions].reshape(actions)
    leaves = episode_fields(episode.steps, terminations != 0, {"discount": np.ones(episode.steps)})
    return Piece({**leaves, "reward": _padded(rewards, episode.steps)}, continues=False)


def _pieces(whole: Piece, columns: dict[str, Any], specs: dict, size: int) -> Iterator[Piece]:
    """Parts of the episode, each with its share of the columns."""
    for path, column in columns.items():
        if len(column) > whole.steps:
            raise ValueError(f"an episode has more steps of {path} than of rewards")
    for start in range(0, whole.steps, size):
        stop = min(start + size, whole.steps)
        piece = whole.part(start, stop, continues=start > 0)
        for path, column in columns.items():
            end = min(stop, whole.steps - is_under(path, "action"))
            array = _decoded(column[start:end], specs[path])
            if len(array) < end - start and not is_under(path, "policy_info"):
                raise ValueError(f"an episode has too few steps of {path}")
            piece.leaves[path] = _padded(array, stop - start)
        yield piece


def _decoded(values: np.ndarray, spec: ArraySpec) -> np.ndarray:
    """Which arrays are kept as JPEG differs between Minari's versions, so the data must say."""
    shape = (len(values), *spec.shape)
    is_resized = values.dtype == np.uint8 and values.size != np.prod(shape)
    if not len(values):
        return blank(shape, spec.dtype)
    if spec.dtype != np.uint8 or not (values.dtype == object or is_resized):
        return values.reshape(shape)
    files = [file if isinstance(file, bytes) else file.tobytes() for file in values]
    channels = spec.shape[-1] if len(spec.shape) == 3 else 1
    return decoded_images(files, channels, np.uint8, as_pillow=True).reshape(shape)


def _padded(array: np.ndarray, steps: int) -> np.ndarray:
    """The boundary step has no action and no reward."""
    if len(array) == steps:
        return array
    return np.concatenate([array, blank((1, *array.shape[1:]), array.dtype)])
