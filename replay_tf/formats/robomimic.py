"""Reads robomimic's HDF5 files, which have a group of arrays for each demonstration.

| In a demonstration | Becomes |
|---|---|
| `obs/object`, `actions`, `rewards` | `observation/object`, `action`, `reward` |
| `next_obs` | the boundary step's observation. Without it, the episode ends with a cut |
| `dones` | a discount of 0. It does not end the demonstration |
| all others, such as `states`, and `dones` | keys of `policy_info` |

Demonstrations load in the order of their numbers. The split `train` has them all. Each mask is a
further split, such as `mask/train` or `mask/valid`, without any demonstrations that the file lacks.
An array that differs in shape between demonstrations is skipped. Attributes, such as `env_args`,
are not loaded.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from replay_tf.formats import hdf5
from replay_tf.formats.action_rows import outcomes_of_rows, spec_of_rows
from replay_tf.formats.errors import dataset_error, parsing
from replay_tf.formats.reader import (
    DEFAULT_SPLIT,
    IRREGULAR,
    Column,
    Episode,
    LeafSpec,
    Reader,
    common_spec,
    is_under,
    natural_order,
)

if TYPE_CHECKING:
    import h5py

_FIELDS = {"obs": "observation", "actions": "action"}


class _Demo(NamedTuple):
    name: str
    num_rows: int
    has_boundary: bool  # That is so if `next_obs` has all that `obs` has.


class RobomimicReader(Reader):
    """Reads one file, with a split for each of its masks.

    The file does not describe its arrays, so the reader looks at the shapes in every demonstration.
    """

    def __init__(self, file: str) -> None:
        self._file = file
        with hdf5.open_hdf5(file) as root:
            names = sorted(root["data"], key=natural_order)
            masks = hdf5.arrays_in(file, root["mask"]) if "mask" in root else {}
            members = {mask: set(array.asstr()[:]) for mask, array in masks.items() if array.size}
        self._specs: dict[str, LeafSpec] = {}  # By the name of the array.
        demos: list[_Demo] = []
        for name, group in zip(names, self._groups(names)):
            with parsing(file, episode=name):
                demos += self._survey(name, group)
        self._demos = {DEFAULT_SPLIT: demos}
        for mask in masks:
            chosen = members.get(mask, ())
            self._demos[f"mask/{mask}"] = [demo for demo in demos if demo.name in chosen]
        self.splits = {split: len(chosen) for split, chosen in self._demos.items()}
        self.num_steps = sum(demo.num_rows + demo.has_boundary for demo in demos)
        self.spec = spec_of_rows(file, {_path_of(name): spec for name, spec in self._specs.items()})

    def episodes(self, split: str, numbers: range, paths: Collection[str]) -> Iterator[Episode]:
        demos = [self._demos[split][number] for number in numbers]
        names = [name for name in self._specs if _path_of(name) in paths]
        for demo, group in zip(demos, self._groups([demo.name for demo in demos])):
            with parsing(self._file, episode=demo.name):
                leaves = self._leaves(demo, group, names)
            yield Episode(self._file, demo.name, leaves)

    def _groups(self, names: Sequence[str]) -> Iterator["h5py.Group"]:
        """Yields the groups of these demonstrations. Each can be read until the next is taken."""
        for name, root in hdf5.open_for_each(self._file, names):
            with parsing(self._file, episode=name):
                group = root["data"][name]
            yield group

    def _survey(self, name: str, group: "h5py.Group") -> list[_Demo]:
        """Makes the specs fit a demonstration too, and returns it unless it is empty."""
        arrays = hdf5.arrays_in(self._file, group)
        if "actions" not in arrays:
            raise dataset_error(self._file, "there are no actions", name)
        num_rows = len(arrays["actions"])
        if not num_rows:
            return []
        # An observation with other rows than the actions is damage, which `_leaves` reports.
        found = {
            key: hdf5.row_spec(array, len(array) if is_under(key, "obs") else num_rows)
            for key, array in arrays.items()
            if not is_under(key, "next_obs", "rewards")
        }
        known = self._specs or found
        self._specs = {
            key: common_spec(known.get(key, IRREGULAR), found.get(key)) for key in known | found
        }
        has_next = [f"next_{key}" in arrays for key in arrays if is_under(key, "obs")]
        return [_Demo(name, num_rows, has_boundary=bool(has_next) and all(has_next))]

    def _leaves(self, demo: _Demo, group: "h5py.Group", names: list[str]) -> dict[str, Column]:
        def checked(name: str) -> "h5py.Dataset":
            array = group[name]
            hdf5.require_rows(self._file, array, demo.num_rows, demo.name)
            return array

        rewards, dones = (
            checked(name)[:].reshape(demo.num_rows) if name in group else np.zeros(demo.num_rows)
            for name in ("rewards", "dones")
        )
        leaves: dict[str, Column] = {**outcomes_of_rows(rewards, dones != 0, demo.has_boundary)}
        for name in names:
            has_next = demo.has_boundary and is_under(name, "obs")
            next_array = checked(f"next_{name}") if has_next else None
            leaves[_path_of(name)] = hdf5.column_of(
                checked(name), range(demo.num_rows), demo.has_boundary, next_array
            )
        return leaves


def _path_of(name: str) -> str:
    """Returns the path in a step of an array's rows, such as "observation/object"."""
    top, slash, rest = name.partition("/")
    return _FIELDS[top] + slash + rest if top in _FIELDS else f"policy_info/{name}"
