"""Reads D4RL's HDF5 files, whose arrays hold the rows of all episodes, one after another.

| In the file | Becomes |
|---|---|
| `observations`, `actions`, `rewards` | `observation`, `action`, `reward` |
| `terminals` | a discount of 0, and the end of an episode |
| `timeouts` | the end of an episode |
| `next_observations` | the boundary step's observation. Without them, an episode ends with a cut |
| `infos/qpos`, and any other array with the same rows | `policy_info/qpos`, and so on |
| `metadata` | nothing |

AntMaze sets `terminals` on every row at the goal, so each of those after the first is an episode of
one step. In a file without `timeouts`, an episode also ends where `next_observations` differs from
the next row's observation. A file with neither cannot show its time limits, and gets a warning.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from replay_tf.core.errors import logger
from replay_tf.formats import hdf5
from replay_tf.formats.action_rows import outcomes_of_rows, spec_of_rows
from replay_tf.formats.errors import dataset_error
from replay_tf.formats.reader import BLOCK_BYTES, DEFAULT_SPLIT, Column, Episode, Reader, is_under

if TYPE_CHECKING:
    import h5py

_REQUIRED = "observations", "actions", "rewards", "terminals"
_FIELDS = {"observations": "observation", "actions": "action", "infos": "policy_info"}
# The metadata describes the policy that was recorded, and has no rows.
_NOT_LEAVES = "rewards", "terminals", "timeouts", "next_observations", "metadata"


class D4rlReader(Reader):
    """Reads one file. An episode ends at each row of `terminals` or of `timeouts` that is set."""

    def __init__(self, file: str) -> None:
        self._file = file
        with hdf5.open_hdf5(file) as root:
            for name in _REQUIRED:
                if name not in root:
                    raise dataset_error(file, f"it lacks {name!r}, which every D4RL file has")
            arrays = hdf5.arrays_in(file, root)
            num_rows = len(arrays["rewards"])
            for name, array in arrays.items():
                if is_under(name, *_REQUIRED, "timeouts", "next_observations"):
                    hdf5.require_rows(file, array, num_rows)
            names = [name for name in arrays if not is_under(name, *_NOT_LEAVES)]
            self._names = {_path_of(name): name for name in names}
            specs = {
                path: hdf5.row_spec(arrays[name], num_rows) for path, name in self._names.items()
            }
            self.spec = spec_of_rows(file, specs)
            observations = [name for name in arrays if is_under(name, "observations")]
            self._has_boundaries = all(f"next_{name}" in arrays for name in observations)
            self._knows_timeouts = "timeouts" in arrays or self._has_boundaries
            # Some files have these three as floats, or as (rows, 1).
            self._rewards = arrays["rewards"][:].reshape(num_rows)
            self._terminals = arrays["terminals"][:].reshape(num_rows) != 0
            is_end = self._terminals.copy()
            if "timeouts" in arrays:
                is_end |= arrays["timeouts"][:].reshape(num_rows) != 0
            elif self._has_boundaries:
                for name in observations:
                    is_end[:-1] |= _resets(arrays[name], arrays[f"next_{name}"])
        is_end[-1:] = True
        self._edges = [0, *(np.flatnonzero(is_end) + 1).tolist()]
        num_episodes = len(self._edges) - 1
        self.splits = {DEFAULT_SPLIT: num_episodes}
        self.num_steps = num_rows + num_episodes * self._has_boundaries

    def episodes(self, split: str, numbers: range, paths: Collection[str]) -> Iterator[Episode]:
        with hdf5.open_hdf5(self._file) as root:
            names = {path: name for path, name in self._names.items() if path in paths}
            arrays = {path: root[name] for path, name in names.items()}
            next_arrays = {
                path: root[f"next_{name}"]
                for path, name in names.items()
                if self._has_boundaries and is_under(name, "observations")
            }
            for number in numbers:
                yield Episode(self._file, number, self._leaves(number, arrays, next_arrays))

    def log_notes(self) -> None:
        if not self._knows_timeouts:
            logger.warning(
                "%s has neither timeouts nor next_observations, so an episode that reached a time "
                "limit runs on into the next.",
                self._file,
            )

    def _leaves(
        self,
        number: int,
        arrays: Mapping[str, "h5py.Dataset"],
        next_arrays: Mapping[str, "h5py.Dataset"],
    ) -> dict[str, Column]:
        start, stop = self._edges[number : number + 2]
        has_boundary = self._has_boundaries
        columns = {
            path: hdf5.column_of(array, range(start, stop), has_boundary, next_arrays.get(path))
            for path, array in arrays.items()
        }
        rewards, terminals = self._rewards[start:stop], self._terminals[start:stop]
        return {**columns, **outcomes_of_rows(rewards, terminals, has_boundary)}


def _path_of(name: str) -> str:
    """Returns the path in a step of an array's rows, such as "policy_info/qpos"."""
    top, slash, rest = name.partition("/")
    is_field = top in _FIELDS and name != "infos"
    return _FIELDS[top] + slash + rest if is_field else f"policy_info/{name}"


def _resets(observations: "h5py.Dataset", next_observations: "h5py.Dataset") -> np.ndarray:
    """Says of each row but the last whether the next row starts from another observation.

    This is how a file without `timeouts`, such as one of D4RL's `qlearning_dataset`, shows them.
    """
    num_pairs = len(observations) - 1
    differs = np.zeros(max(num_pairs, 0), bool)
    block_size = BLOCK_BYTES // (observations[:1].nbytes + 1) + 1
    for start in range(0, num_pairs, block_size):
        stop = min(start + block_size, num_pairs)
        reached, following = next_observations[start:stop], observations[start + 1 : stop + 1]
        is_nan_in_both = (reached != reached) & (following != following)
        is_other = (reached != following) & ~is_nan_in_both
        differs[start:stop] = is_other.reshape(stop - start, -1).any(axis=1)
    return differs
