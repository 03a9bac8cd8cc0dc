"""The interface that each format implements, and the helpers that the readers share."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from replay_tf.core.codecs.jpeg.files import JpegFiles
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.nests import Nest, known_type
from replay_tf.core.spec.trajectories import Trajectory
from replay_tf.core.steps.rows import FIRST, LAST, MID
from replay_tf.formats.errors import DAMAGED

BLOCK_BYTES = 8 << 20
DEFAULT_SPLIT = "train"
FLOAT_SPEC = ArraySpec((), np.float32)
IRREGULAR = "not every step has it in one shape"
_STEP_TYPE_SPEC = ArraySpec((), np.int32)
_ASSUMED_STRING_BYTES = 16 << 10  # This is generous, since a string may be an encoded image.

_Stored = TypeVar("_Stored", np.ndarray, range)
LeafSpec = ArraySpec | str  # A string says why a buffer cannot hold the leaf.
Values = np.ndarray | JpegFiles  # These are some steps of one leaf.
Leaves = dict[str, np.ndarray]  # It maps each leaf's path to an array of [time, ...].


class Block(NamedTuple):
    """One or more consecutive steps of a stream, on their way into or out of a buffer."""

    leaves: Leaves
    continues: bool  # If this is false, no episode runs on from the stream's previous block.
    stream: int = 0
    ends: bool = False  # In an export, this says that no step of its episode follows.

    @property
    def num_steps(self) -> int:
        return len(self.leaves["step_type"])


class Column(Protocol):
    """One leaf of an episode, as [time, ...]. A NumPy array is one. Others decode when sliced.

    The loader asks for consecutive slices in order, before it takes the next episode, and for none
    if it leaves the episode out. Each slice must have the shape that the leaf's spec says.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, steps: slice, /) -> Values: ...


class LazyColumn(Generic[_Stored]):
    """A `Column` that decodes each slice on demand, from stored values or the numbers of rows."""

    def __init__(self, stored: _Stored, decode: Callable[[_Stored], Values]) -> None:
        self._stored: _Stored = stored
        self._decode: Callable[[_Stored], Values] = decode

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, steps: slice, /) -> Values:
        return self._decode(self._stored[steps])


class Episode(NamedTuple):
    """One episode of a dataset, or a part of one that is too long to hold at once.

    Attributes:
        file: The file that holds it. With `name`, it goes into the error if a column fails.
        name: What the dataset calls the episode, or None if these are steps of several.
        leaves: The column of each leaf by its path. "step_type" is always there, as an array.
        continues: Whether it is a further part of its stream's previous episode. If not, a cut
            comes before it, so an episode without a boundary step ends with a cut.
        stream: The number of the environment that it was recorded from.
    """

    file: str
    name: int | str | None
    leaves: Mapping[str, Column]
    continues: bool = False
    stream: int = 0

    @property
    def num_steps(self) -> int:
        return len(self.leaves["step_type"])


class Reader:
    """An open dataset. A subclass sets `spec` and `splits`, and implements `episodes`.

    Attributes:
        spec: The nest of one step, usually from `trajectory_spec`. Each leaf is an `ArraySpec`, or
            else a string that says why a buffer cannot hold that field.
        splits: The number of episodes in each split. A format without splits has only "train". A
            name with a slash is for a split that repeats episodes of another, and is not in "all".
        skipped: The reason, by path, for leaving out each field that has no place in `spec`.
        optional: The reason, by path, for leaving out a leaf of `spec` unless `fields` names it.
        images: The paths that the format itself calls images, of [..., height, width, channels].
            Other leaves count as images if their spec looks like one.
        num_streams: How many environments were recorded side by side.
        num_steps: The total of steps in "train", or None if the loader must count them.
        frames: The buffer's `frames=` by path, if the dataset says how its leaves were stored.
        mismatch: What an error says about the file if one of its columns cannot be read.
    """

    spec: Any
    splits: Mapping[str, int]
    skipped: Mapping[str, str] = {}
    optional: Mapping[str, str] = {}
    images: Collection[str] = ()
    num_streams = 1
    num_steps: int | None = None
    frames: Mapping[str, Any] = {}
    mismatch = DAMAGED

    def episodes(self, split: str, numbers: range, paths: Collection[str]) -> Iterator[Episode]:
        """Yields the split's episodes with these numbers, with at least the leaves at `paths`.

        The loader may call it several times, such as once with no paths to count the steps. That
        must be cheap, and only the length of "step_type" matters then. Episodes may be passed over,
        but the same ones whatever the paths.
        """
        raise NotImplementedError

    def all_steps(self, split: str, paths: Collection[str]) -> Iterator[Episode]:
        """Yields a whole split, for a loader that need not know where its episodes begin.

        A format that has no index of episodes can be faster by yielding the steps of many as one.
        """
        return self.episodes(split, range(self.splits[split]), paths)

    def shard_lengths(self, split: str) -> Sequence[int]:
        """Returns the number of episodes in each shard of a split, for "train[:2shard]"."""
        return [self.splits[split]]

    def expect_resize(self, size: tuple[int, int]) -> None:
        """Says that images will be resized, so that those which vary in size can be loaded too."""

    def log_notes(self) -> None:
        """Logs what the user should know about the episodes, once they have all been loaded."""


def trajectory_class() -> type:
    """Returns TF-Agents' `Trajectory` if that is installed, and otherwise ours."""
    return known_type("tf_agents", "Trajectory") or Trajectory


def trajectory_spec(
    observation: Any, action: Any, policy_info: Any, reward: Any, discount: Any = FLOAT_SPEC
) -> Any:
    """Returns a `Trajectory` of these nests and the specs of the two step types."""
    return trajectory_class()(
        step_type=_STEP_TYPE_SPEC,
        observation=observation,
        action=action,
        policy_info=policy_info or (),
        next_step_type=_STEP_TYPE_SPEC,
        reward=reward,
        discount=discount,
    )


def step_types_and_discounts(
    terminates: np.ndarray, discounts: Leaves, has_boundary: bool = True
) -> Leaves:
    """Returns the step types and the float32 discounts of an episode.

    Args:
        terminates: For each action, whether it led to a terminal state. Its discounts become 0.
        discounts: The discounts of all steps, by path.
        has_boundary: Whether a boundary step follows the actions. If not, a cut will.
    """
    num_actions = len(terminates)
    step_types = np.full(num_actions + has_boundary, MID, _STEP_TYPE_SPEC.dtype)
    next_step_types = step_types.copy()
    step_types[0] = FIRST
    if has_boundary:
        step_types[-1] = LAST  # A lone step has no outcome, so it is LAST rather than FIRST.
        next_step_types[-2:] = LAST
        next_step_types[-1] = FIRST
    elif terminates[-1]:
        next_step_types[-1] = LAST
    discounts = {path: array.astype(FLOAT_SPEC.dtype) for path, array in discounts.items()}
    for array in discounts.values():
        array[:num_actions][terminates] = 0
    return {"step_type": step_types, "next_step_type": next_step_types, **discounts}


def common_spec(known: LeafSpec, found: LeafSpec | None) -> LeafSpec:
    """Returns a spec that fits both: a leaf may be 0 all through one episode, and 0.5 later."""
    if isinstance(known, str) or known == found:
        return known
    if isinstance(found, ArraySpec) and found.shape == known.shape:
        if not (known.is_string or found.is_string):
            return ArraySpec(known.shape, np.promote_types(known.dtype, found.dtype))
    return IRREGULAR


def steps_per_block(specs: Iterable[ArraySpec]) -> int:
    """Returns how many steps with these leaves take about `BLOCK_BYTES` once they are decoded."""
    step_bytes = sum(
        math.prod(spec.shape) * _ASSUMED_STRING_BYTES if spec.is_string else spec.nbytes
        for spec in specs
    )
    return max(BLOCK_BYTES // max(step_bytes, 1), 1)


def by_path(nest: Any) -> dict[str, Any]:
    """Returns a nest's leaves by their paths, such as "observation/image"."""
    leaves: list = []
    return dict(zip(Nest.of(nest, leaves).paths(), leaves))


def unflatten(leaves: Mapping[tuple[str, ...], Any]) -> dict[str, Any]:
    """Returns nested dicts of leaves, each of which is given under the keys that lead to it."""
    root: dict[str, Any] = {}
    for (*parents, name), leaf in leaves.items():
        node = root
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = leaf
    return root


def natural_order(name: str) -> str:
    """Returns a key for sorting by which "demo_2" comes before "demo_10"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def is_under(path: str, *fields: str) -> bool:
    """Returns whether the path is one of these fields, or lies inside one."""
    return any(path == field or path.startswith(f"{field}/") for field in fields)
