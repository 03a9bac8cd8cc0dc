"""Checks new values for stored steps, and stages them as an add would."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError, nearest
from replay_tf.core.spec.arrays import as_values, cast_to
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.spec.nests import named
from replay_tf.core.steps.staging import Frames, Stage

_LARGEST_KEPT = 1 << 25  # A stage of up to so many bytes of values is kept for the next update.


class StagedChange(NamedTuple):
    """New values of some leaves, which are checked and ready for the kernel `rewrite`."""

    leaves: tuple[Leaf, ...]
    moves: np.ndarray  # MOVEs from these rows to the stored ones.
    rows: np.ndarray  # uint8 [key, byte], with these leaves alone.
    frames: Frames


class _ChangeStage(Stage):
    """A stage for some leaves of a layout, which stores each of them as that layout does."""

    def __init__(
        self, layout: Layout, leaves: tuple[Leaf, ...], count: int, jpeg_quality: int | None
    ) -> None:
        frames = {str(at): leaf.frames_argument for at, leaf in enumerate(leaves)}
        own = Layout([leaf.spec for leaf in leaves], frames)
        super().__init__(own, count, jpeg_quality=jpeg_quality)
        self.leaves = leaves
        self.moves = layout.moves(own, list(zip(own.leaves, leaves)))


class Changes:
    """Reads and stages the updates of one layout. All but `staged` is thread-safe."""

    def __init__(self, layout: Layout, jpeg_quality: int | None = None) -> None:
        self._layout = layout
        self._jpeg_quality = jpeg_quality
        self._leaves = {leaf.path: leaf for leaf in layout.leaves}
        self._nests = {nest.path: nest for nest in layout.nest.descendants()}
        self._step_types = {*layout.under("step_type"), *layout.under("next_step_type")}
        self._latest_stage: _ChangeStage | None = None

    def by_leaf(self, values: Mapping[str, Any]) -> dict[Leaf, Any]:
        """Turns a user's dict by path, where a path may name a whole nest, into one by leaf."""
        if not isinstance(values, Mapping) or not values:
            raise InvalidArgumentError(
                f'update takes a dict such as {{"policy_info/state": values}}; got {values!r:.80}'
            )
        found: dict[Leaf, Any] = {}
        for path, value in self._flattened(values, ""):
            leaf = self._leaves[path]
            if leaf in found:
                raise InvalidArgumentError(f"update names {named(path)} twice")
            if leaf in self._step_types or leaf.history:
                why = "it has history" if leaf.history else "episodes are told apart by it"
                raise InvalidArgumentError(f"{named(path)} cannot be updated: {why}")
            found[leaf] = value
        return found

    def staged(self, arrays: dict[Leaf, np.ndarray], count: int) -> StagedChange:
        """Stages what `checked_values` returned, in memory that the next call may reuse."""
        leaves = tuple(arrays)
        stage = self._latest_stage
        if stage is None or stage.leaves != leaves or stage.count != count:
            stage = _ChangeStage(self._layout, leaves, count, self._jpeg_quality)
            is_small = sum(array.nbytes for array in arrays.values()) <= _LARGEST_KEPT
            self._latest_stage = stage if is_small else None
        frames = stage.fill(list(arrays.values()))
        return StagedChange(leaves, stage.moves, stage.rows[:, 0], frames)

    def _flattened(self, values: Mapping, prefix: str) -> list[tuple[str, Any]]:
        """Returns the path and the value of each leaf that a dict names below `prefix`."""
        pairs = []
        for key, value in values.items():
            path = f"{prefix}{key}"
            nest = self._nests.get(path)
            if nest is None:
                raise InvalidArgumentError(
                    f"update names {path!r}, which is not in data_spec; "
                    f"did you mean {nearest(path, self._nests)!r}?"
                )
            if isinstance(value, Mapping) and not nest.is_leaf:
                pairs += self._flattened(value, f"{path}/" if path else "")
            else:
                pairs += zip(nest.paths(), nest.flatten(value))
        return pairs


def check_shape(leaf: Leaf, shape: tuple, keys_shape: tuple) -> None:
    expected = (*keys_shape, *leaf.spec.shape)
    if shape != expected:
        raise InvalidStepError(
            f"for keys of shape {keys_shape}, {named(leaf.path)} must have shape {expected}; "
            f"got {shape}"
        )


def checked_values(
    values: dict[Leaf, Any], keys_shape: tuple, layouts: list[Layout]
) -> dict[Leaf, np.ndarray]:
    """Returns each value as [key, ...] in its leaf's dtype, if buffers of all layouts take it."""
    count = math.prod(keys_shape)
    size = count * sum(leaf.spec.nbytes for leaf in values)
    if size > limits.MAX_ADD_BYTES:
        raise InvalidArgumentError(
            f"this update takes {size:,} bytes; the limit is {limits.MAX_ADD_BYTES:,}"
        )
    arrays = {}
    for leaf, value in values.items():
        array = as_values(leaf.path, leaf.spec, value)
        check_shape(leaf, array.shape, keys_shape)
        array = cast_to(leaf.path, leaf.spec, array, leaf.is_image)
        for layout in layouts:
            layout.check_lengths(leaf, array)
        arrays[leaf] = array.reshape(count, *leaf.spec.shape)
    return arrays
